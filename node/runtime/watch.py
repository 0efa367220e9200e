"""A watch keeps a node's books up to date, and lets its tasks wait for what the chain shows."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence

import trio

from ledger.books import BooksError, Position
from ledger.chain.client import Block, ChainError
from ledger.chain.committee import CommitteeReader
from market.base.errors import PeerError
from market.base.files import WriteError
from market.base.record import Digest
from market.protocol.lease import Lease
from market.protocol.messages import Terms
from market.settings.network import Network, Verifier
from node.runtime.connection import Connection
from node.system.waiting import Signal, blocking

log = logging.getLogger(__name__)

_ALERT_SECONDS = 10
_IDLE_POLL_SECONDS = (2, 60)
_IDLE_CREDITS_A_SECOND = 15
"""An idle node spends 1.3 million RPC credits a day at this rate. Infura gives 3 million free."""
_POLLS_BETWEEN_CHECKS = 15
_IDLE_CHECK_SECONDS = 600
_HISTORY_RETRY_SECONDS = (15, 900)
"""A failure causes the first pause, and the second too unless something waits for the history."""
_BLOCK_TIME_LASTS_SECONDS = 3600
_FAILURES = (ChainError, BooksError, WriteError)


class ChainWatch:
    def __init__(self, connection: Connection) -> None:
        self.block = -1
        self.revision = 0
        """This rises whenever the books may have changed, which can happen with no new block."""
        self.block_seconds = 0.0
        """This is the time between blocks, or 0 if the chain mines each transaction at once."""
        self.open_leases: dict[Digest, Lease] = {}
        self.trouble: str | None = None
        """This says why the chain cannot be read at present."""
        self.signal = Signal()
        """This is notified after every look at the chain, and every few seconds in between."""
        self.on_verifiers: Callable[[Network, Sequence[Verifier]], None] = lambda *_: None
        """This is called with the new `verifiers`, before any task can see what changed them."""
        self._committee = CommitteeReader(connection.view, connection.network)
        self.verifiers: tuple[Network, list[Verifier]] = connection.network, []
        """These are the network with its present verifiers, and the former ones with work left."""
        self._needed_until: dict[str, int] = {}
        """The jobs that this node deals with name these verifiers, and end by these times."""
        self._connection = connection
        self._books = connection.books
        self._view = connection.view
        self._reader = connection.books.reader(connection.view)
        self._timing = connection.network.timing
        self._lead = 0.0
        self._lock = trio.Lock()
        self._position: Position | None = None
        self._head: str | None = None
        """This is the hash of the chain's head at the last look."""
        self._is_level = False
        """This is true if the books held every confirmed block at the last look."""
        self._looked = self._checked = self._timed = self._alert_until = -math.inf
        self._moved = 0.0
        self._idle_seconds = 0.0
        self._followed: set[Digest] = set()
        """This node has asked about these leases, and so has work on them."""

    @property
    def confirmation_seconds(self) -> float:
        """Return how long a transaction is likely to take from being sent to being in the books."""
        blocks = self._connection.network.confirmations + 2
        return min(blocks * self.block_seconds, self._timing.chain)

    @property
    def is_searching(self) -> bool:
        """Return whether the books may still lack one of this node's jobs or leases."""
        return self._reader.lacks_urgently

    def now(self) -> int:
        """Return the chain's time, which may be ahead of this machine's clock."""
        return int(time.time() + self._lead)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._read_history)
            while True:
                await trio.sleep(self._timing.poll)
                is_idle = trio.current_time() > self._alert_until and not self._own_leases()
                is_due = trio.current_time() >= self._looked + self._idle_seconds
                if not is_idle or is_due or self._reader.is_check_due:
                    await self._poll(is_idle=is_idle)
                else:
                    self.signal.notify()

    async def refresh(self) -> None:
        """Look at the chain now, and then at every poll for a while."""
        self.stay_alert(_ALERT_SECONDS)
        await self._poll()

    def stay_alert(self, seconds: float) -> None:
        """Look at the chain at every poll for `seconds`, because an event is expected."""
        self._alert_until = max(self._alert_until, trio.current_time() + seconds)

    async def reach(self, block: int) -> None:
        """Wait until `block` is confirmed and in the books, and they have been checked."""
        with trio.move_on_after(self._timing.chain):
            while True:
                self._reader.is_check_due = True
                await self.refresh()
                if self.block >= block:
                    return
                while self.block < block:
                    self.stay_alert(_ALERT_SECONDS)
                    await self.signal.changed()
        raise ChainError(
            self.trouble
            or f"{self._view.chain.name} has not confirmed block {block} in {self._timing.chain:g} "
            "s. Check that the chain is making blocks, or use another RPC URL."
        )

    async def find_job(self, job: Digest) -> None:
        """Wait until the books hold all of a job's events. The history's length bounds the wait."""
        self._reader.want_job(job)
        patience = min(self._timing.chain, 4 * _POLLS_BETWEEN_CHECKS * self._timing.poll)
        hopeless = trio.current_time() + patience
        await self.refresh()
        while self._reader.lacks(job):
            if self.trouble is None and await blocking(self._reader.is_searching):
                hopeless = trio.current_time() + patience
            elif trio.current_time() > hopeless:
                raise ChainError(self.trouble) if self.trouble else self._reader.missing(job)
            self.stay_alert(_ALERT_SECONDS)
            await self.signal.changed()
        # The look that found it may not have ended yet.
        await self.refresh()

    async def find_verifiers(self, terms: Terms) -> None:
        """Learn where an opened job's verifiers are, since some may have left the committee."""
        for member in terms.committee:
            self._needed_until[member] = max(terms.deadline, self._needed_until.get(member, 0))
        async with self._lock:
            await self._find_former(self.open_leases.values())

    async def is_job_open(self, job: Digest) -> bool:
        """Return whether the job is open at the books' block. If they lack it, ask the chain."""
        known = await blocking(self._books.is_job_open, job)
        network = self._connection.network
        if known is None and network.has_chain and self.block >= network.first_block:
            known = (await blocking(self._view.job_state, job, self.block)).is_open
        return bool(known)

    async def open_lease(self, lease: Digest) -> Lease:
        """Return an open lease that a peer names. Wait briefly, since the peer may be ahead."""
        if lease not in self.open_leases:
            await self.refresh()
        if lease not in self.open_leases and await blocking(self._books.lease, lease) is None:
            seconds = 4 * self._timing.poll
            if await self._is_open_on_chain(lease):
                self._reader.want_lease(lease)
                await self.refresh()
                seconds += self.confirmation_seconds
            self.stay_alert(seconds)
            with trio.move_on_after(seconds):
                await self.signal.until(lambda: lease in self.open_leases)
        if lease not in self.open_leases:
            if self.trouble or self._reader.lacks(lease):
                raise PeerError("this node has not been able to read the lease from the chain yet")
            raise PeerError("the lease is not open")
        self._followed.add(lease)
        return self.open_leases[lease]

    def follow(self, lease: Digest) -> None:
        """Look at the chain at every poll for as long as a lease is open."""
        self._followed.add(lease)

    async def _is_open_on_chain(self, lease: Digest) -> bool:
        try:
            has_chain = self._connection.network.has_chain
            return has_chain and bool(await blocking(self._view.is_lease_open, lease))
        except ChainError:
            return False

    def _own_leases(self) -> list[Lease]:
        address = self._connection.key.address
        return [
            lease
            for lease in self.open_leases.values()
            if lease.id in self._followed or address in (lease.bid.miner, lease.terms.poster)
        ]

    async def _read_history(self) -> None:
        while True:
            try:
                seconds = await blocking(self._reader.read_history)
            except _FAILURES as error:
                if self.trouble is None:
                    log.warning("Cannot read the network's history. %s", error)
                await trio.sleep(_HISTORY_RETRY_SECONDS[0])
                seconds = _HISTORY_RETRY_SECONDS[1]
            await trio.sleep(min(seconds, _IDLE_POLL_SECONDS[0]))
            with trio.move_on_after(max(0, seconds - _IDLE_POLL_SECONDS[0])):
                await self.signal.until(lambda: self.is_searching and self.trouble is None)

    async def _poll(self, *, is_idle: bool = False) -> None:
        """Look at the chain, unless a look has begun since this call did."""
        asked = trio.current_time()
        async with self._lock:
            if self._looked >= asked and not self._reader.is_check_due:
                return
            self._looked, spent = trio.current_time(), self._view.chain.credits_spent
            try:
                await self._look(is_idle=is_idle)
            except _FAILURES as error:
                if self.trouble is None:
                    log.warning("%s Taking no work until that is mended.", error)
                self.trouble, self._reader.is_check_due = str(error), False
            else:
                if self.trouble is not None:
                    log.info("It answers again, so this node takes work.")
                self.trouble = None
            seconds = (self._view.chain.credits_spent - spent) / _IDLE_CREDITS_A_SECOND
            self._idle_seconds = min(max(seconds, _IDLE_POLL_SECONDS[0]), _IDLE_POLL_SECONDS[1])
        self.signal.notify()

    async def _look(self, *, is_idle: bool) -> None:
        reader, now = self._reader, trio.current_time()
        head = await blocking(self._view.chain.block)
        period = _IDLE_CHECK_SECONDS if is_idle else _POLLS_BETWEEN_CHECKS * self._timing.poll
        is_check_due = reader.is_check_due or self.trouble or now >= self._checked + period
        is_resting, self._head = head.hash == self._head, head.hash
        was_level, self._is_level = self._is_level, False
        position = self._position
        if position is None or is_check_due or not (is_resting and was_level):
            position = await blocking(reader.advance, head, is_thrifty=is_idle and not is_resting)
        if is_checking := bool(is_check_due or reader.is_check_due):
            await blocking(reader.check)
            self._checked = now
        if is_reseating := is_checking or self._committee.is_stale:
            await blocking(self._committee.read)
        if position != self._position or is_reseating:
            await self._load_leases()
        if position != self._position or (is_idle and not is_resting):
            self._lead = max(0, head.time - time.time())
            self.block, self._position, self._moved = position.block, position, trio.current_time()
        # Only a chain that needs no confirmations may rest between transactions.
        elif self._connection.network.confirmations and now > self._moved + self._timing.chain:
            raise ChainError(
                f"{self._view.chain.name} has shown no new block for {self._timing.chain:g} s. "
                "Check the chain, or use another RPC URL."
            )
        self._is_level = position.block == head.number - self._connection.network.confirmations
        await self._time_blocks(head)

    async def _load_leases(self) -> None:
        leases = {lease.id: lease for lease in await blocking(self._books.open_leases)}
        # Books that were rebuilt may lack a lease that is still open, and work on it must go on.
        if gone := [lease for lease in self._own_leases() if lease.id not in leases]:
            self.stay_alert(_ALERT_SECONDS)
            for lease in gone:
                if await blocking(self._books.lease, lease.id) is None:
                    await blocking(self._reader.restore_lease, lease)
            leases = {lease.id: lease for lease in await blocking(self._books.open_leases)}
        await self._find_former(leases.values())
        self.open_leases, self.revision = leases, self.revision + 1
        self._followed &= leases.keys()

    async def _find_former(self, leases: Iterable[Lease]) -> None:
        committee, now = self._committee, self.now()
        needed = {member for lease in leases for member in lease.terms.committee}
        needed |= {member for member, until in self._needed_until.items() if until >= now}
        # A private network still lets a verifier in once it is removed, so that it can finish.
        needed |= {self._connection.key.address} if committee.epoch else set()
        if committee.unknown(needed):
            await blocking(committee.look_up, needed)
        if (verifiers := (committee.network, committee.former(needed))) != self.verifiers:
            self.verifiers = verifiers
            self.on_verifiers(*verifiers)

    async def _time_blocks(self, head: Block) -> None:
        network, now = self._connection.network, trio.current_time()
        if network.has_chain and now > self._timed + _BLOCK_TIME_LASTS_SECONDS:
            may_rest = not network.confirmations
            self.block_seconds = await blocking(self._view.chain.block_seconds, head, may_rest)
            self._timed = now
