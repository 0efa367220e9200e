"""Keeps a node's books level with the chain, and lets its tasks wait on what the chain shows."""

import logging
import time

import trio

from ledger.books import BooksError, Position
from ledger.chain import ChainError
from market.errors import PeerError
from market.lease import Lease
from market.record import Digest
from node.connection import Connection
from node.waiting import Signal, blocking

log = logging.getLogger(__name__)

_ALERT_SECONDS = 10
_IDLE_POLL_SECONDS = 2
"""The least, once no lease is open and nothing has happened for `_ALERT_SECONDS`."""


class ChainWatch:
    def __init__(self, connection: Connection) -> None:
        self.block = -1
        self.open_leases: dict[Digest, Lease] = {}
        self.trouble: str | None = None
        """Why the chain cannot be read right now."""
        self.signal = Signal()
        self._connection = connection
        self._timing = connection.network.timing
        self._lead = 0.0
        self._lock = trio.Lock()
        self._looked = -1.0
        self._position: Position | None = None
        self._level_with: str | None = None
        """The hash of the chain's head, if the books held all that it confirms."""
        self._moved = 0.0
        self._asked = 0.0
        self._stirred = Signal()

    def now(self) -> int:
        """Chain time."""
        return int(time.time() + self._lead)

    async def run(self) -> None:
        while True:
            if self._is_idle():
                with trio.move_on_after(max(0, _IDLE_POLL_SECONDS - self._timing.poll)):
                    await self._stirred.changed()
            await trio.sleep(self._timing.poll)
            await self._poll()

    async def refresh(self) -> None:
        """Look at the chain now, and closely for a while."""
        self._asked = trio.current_time()
        self._stirred.notify()
        await self._poll()

    def _is_idle(self) -> bool:
        is_quiet = trio.current_time() > max(self._asked, self._moved) + _ALERT_SECONDS
        return is_quiet and not self.open_leases

    async def _poll(self) -> None:
        """Look at the chain, unless a look has begun since this call did."""
        asked = trio.current_time()
        async with self._lock:
            if self._looked >= asked:
                return
            self._looked = trio.current_time()
            try:
                await self._look()
            except (ChainError, BooksError) as error:
                if self.trouble is None:
                    log.warning("%s Taking no work until it answers.", error)
                self.trouble = str(error)
            else:
                if self.trouble is not None:
                    log.info("It answers again, so this node takes work.")
                self.trouble = None
        self.signal.notify()

    async def reach(self, block: int) -> None:
        """Wait until `block` is confirmed and in the books."""
        with trio.move_on_after(self._timing.chain):
            await self.refresh()
            await self.signal.until(lambda: self.block >= block)
            return
        raise ChainError(self.trouble or f"Block {block} was not confirmed. Check the chain.")

    async def open_lease(self, lease: Digest) -> Lease:
        """A lease that a peer names. The peer may have seen the chain a moment before we do."""
        if lease not in self.open_leases:
            await self.refresh()
        if lease not in self.open_leases and not await blocking(self._is_closed, lease):
            with trio.move_on_after(4 * self._timing.poll):
                await self.signal.until(lambda: lease in self.open_leases)
        if lease not in self.open_leases:
            raise PeerError("the lease is not open")
        return self.open_leases[lease]

    async def closing(self, lease: Digest) -> None:
        """Wait until a lease that was open is closed. Its job's claim window bounds the wait."""
        await self.signal.until(lambda: lease not in self.open_leases)

    def _is_closed(self, lease: Digest) -> bool:
        known = self._connection.books.lease(lease)
        return known is not None and not known.is_open

    async def _look(self) -> None:
        books, view = self._connection.books, self._connection.view
        head = await blocking(view.chain.block)
        level_with, self._level_with = self._level_with, None
        position = self._position
        if position is None or head.hash != level_with:
            position = await blocking(books.catch_up, view)
        if position != self._position:
            self._lead = max(0, head.time - time.time())
            self.open_leases = {lease.id: lease for lease in await blocking(books.open_leases)}
            self.block, self._position, self._moved = position.block, position, trio.current_time()
        # Only a chain that needs no confirmations may rest between transactions.
        elif view.network.confirmations and trio.current_time() > self._moved + self._timing.chain:
            raise ChainError(
                f"{view.chain.name} has shown no new block for {self._timing.chain:g} s. "
                "Check the chain, or use another RPC URL."
            )
        if position.block == head.number - view.network.confirmations:
            self._level_with = head.hash
