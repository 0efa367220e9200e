"""Reads blocks that the books have already passed: those that were skipped, or seem lost."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence

from ledger.books.database import Database
from ledger.books.entry import enter_batch, prepare_batch
from ledger.books.follower import date_events
from ledger.books.gaps import ALL_GAPS, add_gap, remove_gap
from ledger.books.tables import GapRow
from ledger.chain.client import BehindError, RejectedError
from ledger.chain.contracts import Event, MarketView
from ledger.chain.search import changes

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = (10, 3600)
"""The first applies while something waits for the history, and the second otherwise."""

Probe = Callable[[int], object]
"""A probe reads some of the chain's state as it was at a block."""


class NoOldStateError(Exception):
    """The endpoint keeps too little of the chain's past state to search it."""


class HistoryReader:
    """Enters old blocks in the books. Each `read_` method says whether they gained anything."""

    def __init__(self, view: MarketView, database: Database) -> None:
        self._view = view
        self._database = database
        self._reported: float | None = None

    def gaps(self) -> list[GapRow]:
        return self._database.all(ALL_GAPS)

    def pages_left(self) -> int:
        return sum(self._view.pages_in(len(gap.blocks)) for gap in self.gaps())

    def reopen(self, blocks: range, searched_for: str | None = None) -> None:
        """Make these blocks a gap, so that they are read again."""
        with self._database.writing() as session:
            add_gap(session, blocks, searched_for)

    def note_searched(self, blocks: range, address: str) -> None:
        """Remember that the books hold all that `address` sent in these blocks."""
        with self._database.writing() as session:
            for gap in session.exec(ALL_GAPS).all():
                if gap.first in blocks and gap.last in blocks:
                    gap.searched_for = address

    def read_gap(self, *, newest: bool = False) -> bool:
        """Read one page of the oldest gap's start, or of the newest gap's end."""
        if not (gaps := self.gaps()):
            return False
        return self.read_page(gaps[-1 if newest else 0].blocks, newest=newest)[1]

    def read_page(self, blocks: range, *, newest: bool = False) -> tuple[range, bool]:
        """Read one page. Return its blocks, and whether the books gained anything from it."""
        read, events = self._view.page(blocks, newest=newest)
        if any(event.time is None for event in events):
            events = date_events(events, *map(self._view.chain.block, (read[0], read[-1])))
        return read, self._enter(events, read)

    def read_changes(self, probe: Probe, blocks: range) -> Iterator[tuple[int, bool]]:
        """Read each block in which `probe` changed, newest first. Also yield its number."""
        found = changes(probe, blocks.start, blocks.stop - 1)
        while True:
            try:
                number = next(found, None)
            except (RejectedError, BehindError):
                raise NoOldStateError from None
            if number is None:
                return
            block = self._view.chain.block(number)
            events = date_events(self._view.events_in(block), block, block)
            yield number, self._enter(events, range(0))

    def report(self, sought: str | None) -> None:
        """Log how much history is left, unless that was logged recently."""
        now, period = time.monotonic(), _SECONDS_BETWEEN_REPORTS[sought is None]
        if self._reported is None or now > self._reported + period:
            self._reported = now
            log.info(
                "Reading the network's history %s: %s blocks are left, in about %s requests.",
                f"to find {sought}" if sought else "in the background",
                f"{sum(len(gap.blocks) for gap in self.gaps()):,}",
                f"{self.pages_left():,}",
            )

    def _enter(self, events: Sequence[Event], read: range) -> bool:
        batch = prepare_batch(self._view, self._database, events, is_late=True)
        if not batch.events and not read:
            return False
        with self._database.writing() as session:
            has_gained = enter_batch(session, batch, self._view.network)
            if read:
                remove_gap(session, read)
        return has_gained
