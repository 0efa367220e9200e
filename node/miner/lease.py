"""Drives a miner's state machine for one lease, with the node's worker, blobs and books."""

import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import trio

from market.base.errors import OutOfMemoryError, PeerError
from market.base.files import writing
from market.base.record import Digest
from market.protocol import miner_lease
from market.protocol.delivering import DropStates, StoreVoucher
from market.protocol.lease import Order, Worklog
from market.protocol.messages import Voucher
from market.protocol.miner_lease import MEMORY_MARGIN, MINER_LEASE, MinerLease
from market.protocol.signing import Signed
from market.protocol.spec import show_memory
from market.protocol.task import ANTICIPATES, Computed, Task
from market.protocol.wire import ASSIGN, Traffic
from node.net.host import Contact
from node.runtime.context import NodeContext
from node.runtime.driver import MachineDriver
from node.runtime.job_computer import JobComputer
from node.system.waiting import Signal, blocking
from node.worker.calls import Ask
from node.worker.client import Worker
from node.worker.pool import Slot

log = logging.getLogger(__name__)

_DORMANT_TASKS = 2


class MinerLeaseDriver(MachineDriver[MinerLease]):
    def __init__(
        self,
        node: NodeContext,
        computer: JobComputer,
        worklog: Worklog,
        vouchers: Mapping[str, Signed[Voucher]],
        slot: Slot,
        avoid_class: Callable[[], None],
        avoid_job: Callable[[], None],
    ) -> None:
        """The last two arguments keep the miner from bidding on the job as it did."""
        self.computer, self.blobs, self.slot = computer, computer.blobs, slot
        self.lease, self.spec = worklog.lease, worklog.spec
        self.started = trio.current_time()
        party, posting = node.party(self.lease), self.blobs.posting
        state = miner_lease.take_up(party, posting, worklog, vouchers, self.started)
        super().__init__(node, MINER_LEASE, state)
        poster = Contact.from_card(posting.card, node.domain)
        self.sources = [poster, *node.committee(posting.terms)]
        self._avoid_class, self._avoid_job = avoid_class, avoid_job
        self.seal_calls: Callable[[], Awaitable[None]] | None = None
        """A live lease's server of calls sets this."""
        self._in_hand: Task | None = None
        self._upcoming: Task | None = None
        self._has_upcoming = Signal()
        for delivery in worklog.deliveries:
            self.blobs.remember(delivery.order.task)
            self.blobs.hold(delivery.result.message.state)

    @property
    def worklog(self) -> Worklog:
        return self.state.log

    @property
    def is_leaving(self) -> bool:
        return bool(self.state.leaving)

    @property
    def is_dormant(self) -> bool:
        """Whether the lease has had no work for twice the network's task time.

        The job's own task time can be hours, so it is not used.
        """
        patience = _DORMANT_TASKS * self.node.network.timing.task
        if trio.current_time() < max(self.started, self.state.last_result_at) + patience:
            return False
        task, store = self._in_hand, self.blobs.store
        return task is None or not all(blob in store for blob in (self.spec.work, *task.inputs))

    @property
    def _is_only_lease(self) -> bool:
        """Whether the miner has no other lease, so that its worker is idle between two tasks."""
        leases = self.node.watch.open_leases.values()
        return sum(lease.bid.miner == self.node.address for lease in leases) == 1

    async def run(self) -> None:
        """Work until the lease is closed."""
        async with self.running() as nursery:
            nursery.start_soon(self._fetch_ahead)
            await self.follow(self.lease)
        self.act(DropStates(self.worklog.deliveries[self.state.dropped_states :]))

    def leave(self, reason: str) -> None:
        """Finish the task in hand, deliver it, and have the lease closed."""
        if not self.is_leaving:
            self.demand(miner_lease.Leave(reason))

    def refuse_job(self, reason: str) -> None:
        """Leave the lease, and bid on its job no more."""
        self._avoid_job()
        self.leave(reason)

    async def assign(self, caller: str, order: Order) -> Traffic:
        await self._look_again()
        await self.ask(order, caller, ASSIGN)
        return self.blobs.traffic

    async def admit(self, order: Order | None) -> None:
        """Wait until a live call, or else the lease's first, is sure to be paid for."""
        await self._look_again()
        self.computer.memory = await self.ask(miner_lease.Admit(order))

    async def commit(self, order: Order, computed: Computed) -> None:
        with trio.CancelScope(shield=True):
            await self.ask(miner_lease.Commit(order, computed))

    async def carry_out(self, work: object) -> object:
        match work:
            case miner_lease.Probe():
                with self.minding_memory():
                    return await self.computer.probe(await self.worker(), self.sources, "data")
            case miner_lease.Compute(order, memory):
                self.computer.memory = memory
                self._upcoming = self._in_hand = order.task
                self._has_upcoming.notify()
                try:
                    with self.minding_memory():
                        computed = await self.compute(order)
                finally:
                    self._in_hand = None
                if ANTICIPATES in order.task.parameters and self._is_only_lease:
                    ahead = await self.worker(), order.task, computed.state
                    self.node.nursery.start_soon(self.computer.anticipate, *ahead)
                return computed
            case miner_lease.StoreResult(delivery):
                self.blobs.hold(delivery.result.message.state)
                with writing(self.blobs.store.folder):
                    await blocking(self.blobs.store.flush, delivery.result.message.output)
                await blocking(self.node.books.store_delivery, delivery)
            case StoreVoucher(signer, voucher):
                await blocking(self.node.books.store_voucher, signer, voucher)
            case miner_lease.SealCalls() if self.seal_calls:
                await self.seal_calls()
        return None

    def act(self, action: DropStates | miner_lease.AvoidClass) -> None:
        if isinstance(action, DropStates):
            for delivery in action.deliveries:
                self.blobs.let_go(delivery.result.message.state)
        else:
            self._avoid_class()

    async def worker(self) -> Worker:
        return self.slot.of_class(self.lease.bid.arithmetic)

    async def compute(self, order: Order) -> Computed:
        state = order.assignment.message.state
        return await self.computer.run(await self.worker(), order.task, state, self.sources, "data")

    async def answer(self, blobs: Sequence[Digest], call: bytes, units: int) -> bytes | None:
        """Return the reply to a live call, or None if the worker has lost the lease's session."""
        ask = Ask(session=self.lease.id, units=units)
        return (await self.computer.attend(await self.worker(), ask, blobs, call)).reply

    @contextmanager
    def minding_memory(self) -> Iterator[None]:
        """Refuse the job if a task runs out of memory, and say whose limit it met."""
        try:
            yield
        except OutOfMemoryError as error:
            if (most := self.computer.memory) and most < self.slot.memory * MEMORY_MARGIN - 1:
                reason = f"a task needs more memory than the verifiers' {show_memory(most)}"
                self.refuse_job(reason)
                raise PeerError(reason) from None
            log.warning(
                "A task of job %.10s needs more than a worker's %d MiB. To take such jobs, raise "
                "limits.memory and set limits.workers.",
                self.lease.bid.job,
                self.slot.memory >> 20,
            )
            self.refuse_job(str(error))
            raise

    async def _look_again(self) -> None:
        if self.node.watch.trouble:
            await self.node.watch.refresh()
        self.look_at_chain(self.lease)

    async def _fetch_ahead(self) -> None:
        while True:
            await self._has_upcoming.until(lambda: self._upcoming)
            task, self._upcoming = self._upcoming, None
            assert task is not None
            with trio.move_on_after(self.spec.task_seconds):
                await self.computer.prefetch(task, self.sources[:1])
