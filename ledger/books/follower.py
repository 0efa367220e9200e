"""Copies the market's confirmed events into the books, and rebuilds them after a deep reorg."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from sqlmodel import Session, delete

from ledger.books.database import Database
from ledger.books.entry import enter_batch, prepare_batch
from ledger.books.gaps import add_gap
from ledger.books.tables import CHAIN_TABLES, CursorRow
from ledger.chain.client import BehindError, Block, RejectedError
from ledger.chain.contracts import Event, MarketView
from market.base.record import Digest
from market.settings.network import Network

log = logging.getLogger(__name__)

_FRESH_BLOCKS = 8
"""This many of the newest blocks are read by hash, since one URL's servers may differ on them."""
PAGES_AT_ONCE = 30
"""Blocks whose logs would take more than this many requests are skipped, and left as a gap."""


@dataclass(frozen=True)
class Position:
    """A position names the last block in the books. It has no hash until they hold a block."""

    block: int
    hash: str | None = None


@dataclass(frozen=True)
class _Segment:
    events: Sequence[Event]
    end: Position
    skipped: range = range(0)


class _ForkedError(Exception):
    """The chain no longer holds the block that the next segment was to follow."""


class Follower:
    """Makes one pass from the books' position to the chain's head."""

    def __init__(self, view: MarketView, database: Database, owner: str | None) -> None:
        self.orphans: set[Digest] = set()
        """These jobs have an event whose job or lease the books never saw opened."""
        self.refunded: set[Digest] = set()
        self.has_skipped = False
        self._view = view
        self._chain = view.chain
        self._network = view.network
        self._database = database
        self._owner = owner

    def advance(self, head: Block, *, is_thrifty: bool = False) -> Position:
        """Go as far as the endpoint has got. Several processes may do so at once.

        A thrifty pass leaves out the newest blocks, which take two requests each.
        """
        confirmed = head.number - self._network.confirmations
        stable = min(confirmed, head.number - _FRESH_BLOCKS)
        last = stable if is_thrifty else confirmed
        with suppress(BehindError, _ForkedError):
            while (position := self._advance(head, stable, last)) is None:
                log.debug("Another process wrote to the books first.")
            return position
        return read_position(self._database, self._network)

    def _advance(self, head: Block, stable: int, last: int) -> Position | None:
        position = read_position(self._database, self._network)
        try:
            for segment in self._segments(position, head, stable, last):
                if not self._write(position, [segment]):
                    return None
                position = segment.end
        except _ForkedError:
            log.warning(
                "The chain reorganised past its %d confirmations. Rebuilding the books from its "
                "events. Raise confirmations in network.toml.",
                self._network.confirmations,
            )
            # This is one write, so that no reader sees the books half rebuilt.
            origin, confirmed = _origin(self._network), head.number - self._network.confirmations
            segments = [_Segment([], origin), *self._segments(origin, head, stable, confirmed)]
            return segments[-1].end if self._write(position, segments, afresh=True) else None
        return position

    def _segments(
        self, position: Position, head: Block, stable: int, last: int
    ) -> Iterator[_Segment]:
        if position.hash and last <= position.block <= head.number:
            _validate_link(position, self._block(position.block, head).hash)
        if stable > position.block + 1:
            end = self._chain.block(stable)
            yield from self._stable_segments(position, end)
            position = Position(end.number, end.hash)
        while position.block < last:
            block = self._block(position.block + 1, head)
            _validate_link(position, block.parent)
            position = Position(block.number, block.hash)
            yield _Segment(date_events(self._view.events_in(block), block, block), position)

    def _stable_segments(self, position: Position, end: Block) -> Iterator[_Segment]:
        """Read up to `end`. It was fetched first, so the next pass notices a reorg in this one."""
        first, start = position.block + 1, None
        if position.hash:
            _validate_link(position, (start := self._chain.block(first)).parent)
        while first <= end.number:
            left = range(first, end.number + 1)
            if self._network.has_chain and self._view.pages_in(len(left)) > PAGES_AT_ONCE:
                yield _Segment([], Position(end.number, end.hash), skipped=left)
                return
            blocks, events = self._view.page(left)
            if events or blocks[-1] == end.number:
                stop = self._block(blocks[-1], end)
                if events:
                    events = date_events(events, start or self._chain.block(first), stop)
                yield _Segment(events, Position(stop.number, stop.hash))
                start = stop
            first = blocks.stop

    def _block(self, number: int, known: Block) -> Block:
        return known if number == known.number else self._chain.block(number)

    def _write(self, expected: Position, segments: list[_Segment], *, afresh: bool = False) -> bool:
        """Enter the segments and return True, unless the books have moved from `expected`."""
        events = [event for segment in segments for event in segment.events]
        skipped = next((segment.skipped for segment in segments if segment.skipped), range(0))
        # What was read before a gap may have been closed in it.
        is_late = afresh and bool(skipped)
        source = None if afresh else self._database
        batch = prepare_batch(self._view, source, events, is_late=is_late)
        searched_for = self._owner if skipped and self._has_never_sent(skipped[-1]) else None
        with self._database.writing() as session:
            if stored_position(session, self._network) != expected:
                return False
            if afresh:
                for table in CHAIN_TABLES:
                    session.exec(delete(table))
            enter_batch(session, batch, self._network)
            add_gap(session, skipped, searched_for)
            end, market = segments[-1].end, self._network.market
            session.merge(CursorRow(market=market, next_block=end.block + 1, last_hash=end.hash))
        self.orphans |= batch.orphans
        self.refunded |= {event.job for event in events if event.name == "Refunded"}
        self.has_skipped |= bool(skipped)
        return True

    def _has_never_sent(self, block: int) -> bool:
        with suppress(RejectedError):
            return self._owner is not None and not self._chain.nonce(self._owner, block)
        return False


def read_position(database: Database, network: Network) -> Position:
    with database.reading() as session:
        return stored_position(session, network)


def stored_position(session: Session, network: Network) -> Position:
    row = session.get(CursorRow, network.market)
    return _origin(network) if row is None else Position(row.next_block - 1, row.last_hash)


def date_events(events: Sequence[Event], start: Block, end: Block) -> list[Event]:
    """Estimate the times that the events lack, since asking for every block would be slow."""
    blocks, seconds = max(1, end.number - start.number), end.time - start.time
    return [
        replace(event, time=start.time + seconds * (event.block - start.number) // blocks)
        if event.time is None
        else event
        for event in events
    ]


def _origin(network: Network) -> Position:
    return Position(network.first_block - 1)


def _validate_link(position: Position, found: str) -> None:
    if position.hash not in (None, found):
        raise _ForkedError
