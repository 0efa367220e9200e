"""Copies the market's confirmed events into the books, and notices when the chain disowns them."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from sqlmodel import Session, delete

from ledger.books.database import Database
from ledger.books.entry import enter
from ledger.books.tables import CHAIN_TABLES, CursorRow
from ledger.chain import BehindError, Block
from ledger.contracts import Event, MarketView

log = logging.getLogger(__name__)

_FRESH_BLOCKS = 8
"""The servers behind one URL may differ on this many of the newest, so they are read by hash."""


@dataclass(frozen=True)
class Position:
    """The last block in the books. It has no hash until they hold one."""

    block: int
    hash: str | None = None


@dataclass(frozen=True)
class _Page:
    events: list[Event]
    end: Position


class _ForkedError(Exception):
    """The chain no longer holds the block that a page was to follow."""


class Follower:
    def __init__(self, view: MarketView, database: Database) -> None:
        self._view = view
        self._chain = view.chain
        self._network = view.network
        self._database = database
        self._origin = Position(view.network.first_block - 1)

    def catch_up(self) -> Position:
        """As far as the endpoint has got. Several processes may do so at once."""
        head = self._chain.block()
        with suppress(BehindError, _ForkedError):
            while (position := self._advance(head)) is None:
                log.debug("Another process wrote to the books first.")
            return position
        return self._position()

    def _advance(self, head: Block) -> Position | None:
        position = self._position()
        try:
            for page in self._pages(position, head):
                if not self._write(position, [page]):
                    return None
                position = page.end
        except _ForkedError:
            log.warning(
                "The chain reorganised past its %d confirmations. Rebuilding the books from its "
                "events. Raise confirmations in network.toml.",
                self._network.confirmations,
            )
            # All in one write, so that no reader sees the books half rebuilt.
            pages = [_Page([], self._origin), *self._pages(self._origin, head)]
            return pages[-1].end if self._write(position, pages, afresh=True) else None
        return position

    def _pages(self, position: Position, head: Block) -> Iterator[_Page]:
        confirmed = head.number - self._network.confirmations
        settled = min(confirmed, head.number - _FRESH_BLOCKS)
        if position.hash and confirmed <= position.block <= head.number:
            _validate_link(position, self._block(position.block, head).hash)
        while (first := position.block + 1) <= confirmed:
            end = self._block(max(first, self._view.page_end(first, settled)), head)
            start = end if end.number == first else self._chain.block(first)
            _validate_link(position, start.parent)
            events = self._view.events_in(end) if start is end else self._events(first, end)
            position = Position(end.number, end.hash)
            yield _Page([_dated(event, start, end) for event in events], position)

    def _events(self, first: int, end: Block) -> list[Event]:
        events = self._view.events(first, end.number)
        if self._chain.block(end.number).hash != end.hash:
            raise BehindError(self._chain.name)
        return events

    def _block(self, number: int, head: Block) -> Block:
        return head if number == head.number else self._chain.block(number)

    def _write(self, expected: Position, pages: list[_Page], *, afresh: bool = False) -> bool:
        """Does nothing unless the books still stand at `expected`."""
        with self._database.writing() as session:
            if self._stored(session) != expected:
                return False
            if afresh:
                for table in CHAIN_TABLES:
                    session.exec(delete(table))
            for page in pages:
                enter(session, page.events, self._network)
            end, market = pages[-1].end, self._network.market
            session.merge(CursorRow(market=market, next_block=end.block + 1, last_hash=end.hash))
        return True

    def _position(self) -> Position:
        with self._database.reading() as session:
            return self._stored(session)

    def _stored(self, session: Session) -> Position:
        row = session.get(CursorRow, self._network.market)
        return self._origin if row is None else Position(row.next_block - 1, row.last_hash)


def _dated(event: Event, start: Block, end: Block) -> Event:
    """Asking for every block would slow a node down, so a missing time is estimated."""
    if event.time is not None:
        return event
    blocks = max(1, end.number - start.number)
    elapsed = (end.time - start.time) * (event.block - start.number) // blocks
    return replace(event, time=start.time + elapsed)


def _validate_link(position: Position, found: str) -> None:
    if position.hash not in (None, found):
        raise _ForkedError
