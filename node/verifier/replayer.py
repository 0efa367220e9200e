"""Gives the auditor a worker, and the blobs that a replay needs."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from random import SystemRandom

import trio

from market.base.errors import PeerError, WorkerError
from market.base.record import Digest
from market.compute.batch.groups import validate_outcomes
from market.compute.batch.work import read_work
from market.protocol.arithmetic import TOLERANCE
from market.protocol.lease import Delivery, Lease, Order
from market.protocol.messages import FRESH_STATE, Result
from market.protocol.screens import MAX_HARM, trial_chance
from market.protocol.task import Computed, Task
from market.protocol.wire import Probed
from node.net.host import Contact
from node.runtime.context import NodeContext
from node.runtime.job_computer import JobComputer
from node.system.waiting import blocking
from node.worker.client import Worker

_KEPT_STATES = 4


@dataclass
class WorkerReplayer:
    node: NodeContext
    computer: JobComputer
    lease: Lease
    contacts: Mapping[str, Contact]
    """This has the poster, and the miner once that has called."""
    needed_state: Callable[[], Digest | None]

    def __post_init__(self) -> None:
        self._blobs = self.computer.blobs
        self._states: deque[Digest] = deque()
        self._is_batch = self._blobs.spec.traits.is_batch

    async def worker(self) -> Worker:
        return self.node.workers.first.of_class(self.lease.bid.arithmetic)

    async def probe(self) -> Probed:
        return await self.computer.probe(await self.worker(), self._sources, "audits")

    async def looks_odd(self, delivery: Delivery) -> bool:
        computer, task = self.computer, delivery.order.task
        output = delivery.result.message.output
        await self._blobs.fetch_inputs(self._sources)
        if self._is_batch:
            await blocking(self._validate_outcomes, output, task.units)
            return False
        if not (sizes := await computer.screen(output)):
            return False
        is_odd = computer.peer_sizes.is_unusual(task.units, sizes)
        computer.peer_sizes.note(self.lease.id, task.units, sizes)
        if is_odd or SystemRandom().random() >= trial_chance(task.units):
            return is_odd
        try:
            return await computer.harm(task, output, self._sources) > MAX_HARM
        except PeerError:
            return False

    async def open_state(self, state: Digest) -> None:
        # A miner can name any blob as its state, so one that is already here is not ours to drop.
        if state == FRESH_STATE or state in self._blobs.store:
            return
        # Without a deadline, a cheat could trickle its state until the lease expires.
        with trio.move_on_after(seconds := self._blobs.spec.quiet_seconds):
            await self._blobs.fetch(state, self._miner_if_known, "audits")
            self._keep(state)
            return
        raise PeerError(f"the miner took over {seconds} s to open its state")

    async def fetch_task(self, task: Task) -> None:
        """Get a task's inputs ahead of its replay."""
        self._blobs.remember(task)
        for blob in task.inputs:
            await self._blobs.fetch(blob, self._sources, "audits")

    async def replay(self, order: Order, *, afresh: bool = False) -> Computed:
        slot = self.node.workers.least_busy()
        with slot.bound():
            worker = slot.of_class(self.lease.bid.arithmetic)
            return await self._run(worker.fresh if afresh else worker, order)

    async def is_near(self, delivery: Delivery, replayed: Result) -> bool:
        output = delivery.result.message.output
        return await self.computer.distance(output, replayed.output) <= TOLERANCE

    async def record(self, delivery: Delivery, replayed: Result, secret: Digest) -> None:
        await blocking(self.node.books.store_audit, delivery, replayed, secret)

    def close(self) -> None:
        while self._states:
            self._blobs.let_go(self._states.pop())

    def _validate_outcomes(self, output: Digest, units: int) -> None:
        """Check an output's header. This needs no worker, so it never waits behind a replay."""
        spec, store = self._blobs.spec, self._blobs.store
        try:
            work = read_work(spec.kind, store.chunk(spec.work, 0))
            validate_outcomes(store.chunk(output, 0), store.manifest(output).size, work, units)
        except OSError as error:
            raise WorkerError(f"cannot read an output: {error.strerror}") from None

    @property
    def _sources(self) -> list[Contact]:
        """Return who serves inputs. The miner is first, to spare the poster's uplink."""
        terms = self.lease.terms
        return [*self._miner_if_known, self.contacts[terms.poster], *self.node.committee(terms)]

    @property
    def _miner_if_known(self) -> list[Contact]:
        miner = self.contacts.get(self.lease.bid.miner)
        return [miner] if miner else []

    async def _run(self, worker: Worker, order: Order) -> Computed:
        await self._blobs.fetch_inputs(self._sources)
        start = order.assignment.message.state
        computed = await self.computer.run(worker, order.task, start, self._sources, "audits")
        self._keep(computed.state)
        return computed

    def _keep(self, state: Digest) -> None:
        if state in self._states:
            self._states.remove(state)
        else:
            self._blobs.hold(state)
        self._states.append(state)
        if len(self._states) > _KEPT_STATES:
            oldest = next(s for s in self._states if s != self.needed_state())
            self._states.remove(oldest)
            self._blobs.let_go(oldest)
