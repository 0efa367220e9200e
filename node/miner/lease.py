"""A miner's work on one lease."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import trio

from market.base.errors import PeerError, TensorbidError
from market.base.record import Digest
from market.protocol.lease import Delivery, Order, Worklog
from market.protocol.messages import Result
from market.protocol.signing import sign
from market.protocol.spec import show_memory
from market.protocol.task import Task
from market.protocol.wire import Traffic
from node.miner.committee import Committee
from node.miner.live_calls import LiveCallServer
from node.net.host import Contact
from node.runtime.closing import keep_finishing
from node.runtime.context import NodeContext
from node.runtime.job_computer import JobComputer
from node.system.waiting import Signal, blocking
from node.worker.calls import Ask
from node.worker.client import OutOfMemoryError, Worker
from node.worker.pool import Slot

log = logging.getLogger(__name__)

_POLLS_FOR_THE_POSTER = 5
_DORMANT_TASKS = 2
_MEMORY_MARGIN = 15 / 16
"""A task may use this share of the verifiers' memory, since no two heaps are alike."""


class MinerLeaseDriver:
    committee_class: type[Committee] = Committee

    def __init__(
        self,
        node: NodeContext,
        computer: JobComputer,
        worklog: Worklog,
        slot: Slot,
        on_other_bits: Callable[[], None],
        on_too_large: Callable[[], None],
    ) -> None:
        """`on_other_bits` is called if the probe shows that the bid's class does not hold."""
        self.started = self._delivered = trio.current_time()
        self.computer = computer
        self.blobs = blobs = computer.blobs
        self.worklog = worklog
        self.slot = slot
        self._on_other_bits = on_other_bits
        self._on_too_large = on_too_large
        self._node = node
        self._lease = worklog.lease
        self._spec = worklog.spec
        self._signal = Signal()
        self.committee = self.committee_class(
            node, blobs.posting, worklog, self._signal, self._prune
        )
        poster = Contact.from_card(blobs.posting.card, node.domain)
        self.sources = [poster, *node.committee(self._lease.terms)]
        self._released_by: set[str] = set()
        self._leaving: str | None = None
        """Why the task in hand is to be the last."""
        self._stopped: str | None = None
        """Why the lease takes no more assignments."""
        self._upcoming: Task | None = None
        self._in_hand: Task | None = None
        self._pruned = 0
        self.computing = trio.Lock()
        for delivery in worklog.deliveries:
            blobs.remember(delivery.order.task)
            blobs.hold(delivery.result.message.state)
        is_live = self._spec.traits.is_live
        self.desk = LiveCallServer(self, node.key, node.network.timing.task) if is_live else None
        if self.desk and (worklog or self.desk.is_owed):
            self.leave("its session was lost in a restart")

    @property
    def is_leaving(self) -> bool:
        return bool(self._leaving or self._stopped)

    @property
    def is_dormant(self) -> bool:
        """By the network's clock. By the job's own, a lease can go days with no work."""
        patience = _DORMANT_TASKS * self._node.network.timing.task
        if trio.current_time() < self._delivered + patience:
            return False
        task, store = self._in_hand, self.blobs.store
        return task is None or not all(blob in store for blob in (self._spec.work, *task.inputs))

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            if self.worklog or not self.is_leaving or (self.desk and self.desk.is_owed):
                nursery.start_soon(self.committee.run)
            if not self.is_leaving:
                nursery.start_soon(self.desk.run if self.desk else self._fetch_ahead)
                nursery.start_soon(self._start_or_leave)
            await self._signal.until(lambda: self.is_leaving)
            await self._hand_over()
            await keep_finishing(self._node, self._lease, self.blobs.posting)

    def leave(self, reason: str) -> None:
        """Finish the task in hand, deliver it, and have the lease closed."""
        if not self.is_leaving:
            log.info("Leaving lease %.10s: %s.", self._lease.id, reason)
            self._leaving = reason
            self._signal.notify()

    def refuse_job(self, reason: str) -> None:
        """Leave, and bid on it no more."""
        self._on_too_large()
        self.leave(reason)

    async def until_stopped(self) -> None:
        await self._signal.until(lambda: self._stopped)

    async def until_ready(self) -> None:
        await self._signal.until(lambda: self.is_leaving or self.committee.holds(0))
        self._validate_staying()
        self._keep_to_replay_memory()

    async def worker(self) -> Worker:
        return await self._node.workers.of_class(self._lease.bid.arithmetic, [self.slot])

    async def compute(self, order: Order) -> tuple[Digest, Digest]:
        """A task's output and carried state, both in the store."""
        state = order.assignment.message.state
        return await self.computer.run(await self.worker(), order.task, state, self.sources, "data")

    async def answer(self, blobs: Sequence[Digest], call: bytes, units: int) -> bytes | None:
        """None if the worker has lost the lease's session."""
        ask = Ask(session=self._lease.id, units=units)
        return (await self.computer.attend(await self.worker(), ask, blobs, call)).reply

    async def assign(self, order: Order) -> Traffic:
        """The reply names no digest, so a poster can get the work only from a verifier."""
        if self.desk:
            raise PeerError(f"{self._spec.kind} tasks are made of live calls")
        number = order.assignment.message.number
        with trio.move_on_after(self._spec.task_seconds):
            async with self.computing:
                is_repeat = number < len(self.worklog)
                if not is_repeat or self.worklog.deliveries[number].order != order:
                    await self._perform(order)
            await self._signal.until(lambda: self._stopped or self.committee.holds(number + 1))
            if not self.committee.holds(number + 1):
                raise PeerError(f"the miner has stopped: {self._stopped}")
            return self.blobs.traffic
        if number < len(self.worklog):
            # The reason may quote the output's digest, so it is not for the poster.
            log.warning("Cannot deliver on lease %.10s: %s", self._lease.id, self.committee.trouble)
            raise PeerError("too few verifiers took the result")
        raise PeerError(f"the task took the miner over {self._spec.task_seconds} s")

    async def release(self, verifier: str, tasks: int) -> None:
        """Once a threshold asks, finish the task in hand, deliver it and take no more.

        `tasks` is how many results the verifier holds.
        """
        if verifier not in self.committee.members:
            raise PeerError("only the committee ends a lease")
        self._released_by.add(verifier)
        self._signal.notify()
        threshold = self._lease.terms.threshold
        with trio.move_on_after(self._spec.task_seconds):
            await self._signal.until(lambda: self._stopped or len(self._released_by) >= threshold)
            async with self.computing:
                await self._clear_desk()
                self._stop("the lease is ending")
            await self.committee.bring_level(verifier, tasks)
            return
        raise PeerError("the miner is not done with the lease")

    async def close(self) -> None:
        """The lease is closed. Wait until nothing is using the blobs on its behalf."""
        self._stop("the lease is closed")
        async with self.computing:
            self._prune(len(self.worklog))
            if self.desk:
                await self.desk.vacate()
                self.desk.close()

    async def make_way(self) -> None:
        """For a later lease on the same shard, which needs the memory."""
        self.leave("another lease takes over its shard")
        async with self.computing:
            await self._clear_desk()

    async def _clear_desk(self) -> None:
        if self.desk:
            await self.desk.seal_or_give_up()
            await self.desk.vacate()

    async def _hand_over(self) -> None:
        with trio.move_on_after(self._spec.task_seconds):
            async with self.computing:
                await self._clear_desk()
                tasks = len(self.worklog)
            if tasks:
                await self._signal.until(lambda: self._stopped or self.committee.holds(tasks))
                # The poster collects from an open lease. Its next assignment shows that it has.
                with trio.move_on_after(_POLLS_FOR_THE_POSTER * self._node.network.timing.poll):
                    await self.until_stopped()
        self._stop(str(self._leaving))

    async def _start_or_leave(self) -> None:
        try:
            with self.minding_memory():
                await self._start()
        except TensorbidError as error:
            if not self.is_leaving:
                log.warning("Leaving lease %.10s: %s", self._lease.id, error)
            self._stop(str(error))

    @contextmanager
    def minding_memory(self) -> Iterator[None]:
        try:
            yield
        except OutOfMemoryError as error:
            if (most := self.computer.memory) and most < self.slot.memory * _MEMORY_MARGIN - 1:
                reason = f"a task needs more memory than the verifiers' {show_memory(most)}"
                self.refuse_job(reason)
                raise PeerError(reason) from None
            log.warning(
                "A task of job %.10s needs more than a worker's %d MiB. To take such jobs, raise "
                "limits.memory or lower limits.threads.",
                self._lease.bid.job,
                self.slot.memory >> 20,
            )
            self.refuse_job(str(error))
            raise

    async def _start(self) -> None:
        """Risk the bond only where a threshold of the committee computes the same bits."""
        committee = self.committee
        with trio.move_on_after(self._spec.quiet_seconds):
            committee.probed = await self.computer.probe(await self.worker(), self.sources, "data")
            self._signal.notify()
            await self._signal.until(lambda: committee.holds(0) or committee.is_unwilling)
        if not committee.holds(0):
            if committee.has_other_bits:
                self._on_other_bits()
            raise PeerError(committee.trouble)

    def _keep_to_replay_memory(self) -> None:
        """Work that the verifiers lack the memory to replay would never be paid."""
        self.computer.memory = int(self.committee.replay_memory * _MEMORY_MARGIN)

    async def _perform(self, order: Order) -> None:
        await self.admit(order)
        self._upcoming = self._in_hand = order.task
        self._signal.notify()
        try:
            with self.minding_memory():
                output, state = await self.compute(order)
        finally:
            self._in_hand = None
        await self.commit(order, output, state)

    async def admit(self, order: Order) -> None:
        """Raises unless the work would be paid."""
        node = self._node
        self.worklog.validate_order(order)
        await self._signal.until(lambda: self.is_leaving or self.committee.is_vouching)
        self._validate_staying()
        self._keep_to_replay_memory()
        if node.watch.trouble:
            await node.watch.refresh()
        if node.watch.trouble:
            raise PeerError("the miner cannot see the chain, so it cannot be sure of its pay")
        if node.watch.now() > self._lease.terms.deadline:
            raise PeerError("the job's deadline has passed")

    async def commit(self, order: Order, output: Digest, state: Digest) -> None:
        """Stake the bond on a result, and have it delivered."""
        node = self._node
        self._delivered = trio.current_time()
        self.blobs.hold(state)
        await blocking(self.blobs.store.flush, output)
        assignment = order.assignment.message.digest(node.domain)
        result = Result(lease=self._lease.id, assignment=assignment, output=output, state=state)
        delivery = Delivery(order=order, result=sign(result, node.key, node.domain))
        with trio.CancelScope(shield=True):
            await blocking(node.books.store_delivery, delivery)
            self.worklog.append(delivery)
        self._signal.notify()

    def _validate_staying(self) -> None:
        if self.is_leaving:
            self._stop(str(self._leaving))
            raise PeerError(f"the miner has stopped: {self._stopped}")

    async def _fetch_ahead(self) -> None:
        while True:
            await self._signal.until(lambda: self._upcoming)
            task, self._upcoming = self._upcoming, None
            assert task is not None
            with trio.move_on_after(self._spec.task_seconds):
                await self.computer.prefetch(task, self.sources[:1])

    def _prune(self, stop: int) -> None:
        """Drop the carried states of the tasks before `stop`, which nobody will ask for again."""
        for delivery in self.worklog.deliveries[self._pruned : max(stop, 0)]:
            self.blobs.let_go(delivery.result.message.state)
        self._pruned = max(self._pruned, stop)

    def _stop(self, reason: str) -> None:
        self._stopped = self._stopped or reason
        self._signal.notify()
