"""Gives the auditor a worker, and the blobs that a replay needs."""

from collections import deque
from collections.abc import Callable
from random import SystemRandom

import trio

from market.arithmetic import LEAST_TOLERANCE, tolerance
from market.errors import PeerError, WorkerError
from market.lease import Delivery, Lease, Order
from market.messages import FRESH_STATE, Result
from market.programs.groups import validate_outcomes
from market.programs.kinds import PROGRAM_KINDS
from market.programs.work import read_work
from market.record import Digest
from market.screens import MAX_HARM, trial_chance
from market.task import Task
from node.net.host import Contact
from node.net.wire import Probed
from node.party import Party
from node.waiting import blocking
from node.worker.client import Worker
from node.workspace import Workspace

_KEPT_STATES = 4


class ReplayBench:
    def __init__(
        self,
        party: Party,
        workspace: Workspace,
        lease: Lease,
        needed_state: Callable[[], Digest | None],
    ) -> None:
        self.miner: Contact | None = None
        """Known once the miner has called."""
        self.poster = Contact.from_card(workspace.posting.card, party.domain)
        """Replaced when the poster calls, since a miner may have shown an old card."""
        self._party = party
        self._workspace = workspace
        self._lease = lease
        self._needed_state = needed_state
        self._states: deque[Digest] = deque()
        self._is_batch = workspace.spec.kind in PROGRAM_KINDS

    async def worker(self) -> Worker:
        return await self._party.workers.of_class(self._lease.bid.arithmetic)

    async def probe(self) -> Probed:
        return await self._workspace.probe(await self.worker(), self._sources, "audits")

    async def looks_odd(self, delivery: Delivery) -> bool:
        workspace, task = self._workspace, delivery.order.task
        output = delivery.result.message.output
        await workspace.fetch_inputs(self._sources)
        if self._is_batch:
            await blocking(self._validate_outcomes, output, task.units)
            return False
        if not (sizes := await workspace.screen(output)):
            return False
        is_odd = workspace.peer_sizes.is_unusual(task.units, sizes)
        workspace.peer_sizes.note(self._lease.id, task.units, sizes)
        if is_odd or SystemRandom().random() >= trial_chance(task.units):
            return is_odd
        try:
            return await workspace.harm(task, output, self._sources) > MAX_HARM
        except PeerError:
            return False

    async def open_state(self, state: Digest) -> None:
        # A miner can name any blob as its state, so one that is already here is not ours to drop.
        if state == FRESH_STATE or state in self._workspace.store:
            return
        # Or a cheat could drip its state until the lease expires.
        with trio.move_on_after(seconds := self._workspace.spec.quiet_seconds):
            await self._workspace.fetch(state, self._miner_if_known, "audits")
            self._keep(state)
            return
        raise PeerError(f"the miner took over {seconds} s to open its state")

    async def fetch_task(self, task: Task) -> None:
        """Get a task's inputs ahead of its replay."""
        self._workspace.remember(task)
        for blob in task.inputs:
            await self._workspace.fetch(blob, self._sources, "audits")

    async def replay(self, order: Order, *, afresh: bool = False) -> Result:
        workers, arithmetic = self._party.workers, self._lease.bid.arithmetic
        slot = await workers.choose(arithmetic, workers.slots)
        with slot.bound():
            worker = await workers.of_class(arithmetic, [slot])
            output, state = await self._run(worker.fresh if afresh else worker, order)
        assignment = order.assignment.message.digest(self._party.domain)
        return Result(lease=self._lease.id, assignment=assignment, output=output, state=state)

    async def is_near(self, delivery: Delivery, replayed: Result) -> bool:
        """Past the least tolerance, calibrate on this very task with a replay in another class."""
        workspace, other = self._workspace, self._party.workers.other
        distance = await workspace.distance(delivery.result.message.output, replayed.output)
        if distance <= LEAST_TOLERANCE or other is None or self._is_batch:
            return distance <= LEAST_TOLERANCE
        second, _ = await self._run(other, delivery.order)
        return distance <= tolerance(await workspace.distance(second, replayed.output))

    def close(self) -> None:
        while self._states:
            self._workspace.let_go(self._states.pop())

    def _validate_outcomes(self, output: Digest, units: int) -> None:
        """It reads only a header, so it needs no worker and never waits behind a replay."""
        spec, store = self._workspace.spec, self._workspace.store
        try:
            work = read_work(spec.kind, store.chunk(spec.work, 0))
            validate_outcomes(store.chunk(output, 0), store.manifest(output).size, work, units)
        except OSError as error:
            raise WorkerError(f"cannot read an output: {error.strerror}") from None

    @property
    def _sources(self) -> list[Contact]:
        """A poster that withholds inputs cannot stop a check, since the miner serves them too."""
        return [self.poster, *self._miner_if_known, *self._party.committee(self._lease.terms)]

    @property
    def _miner_if_known(self) -> list[Contact]:
        return [self.miner] if self.miner else []

    async def _run(self, worker: Worker, order: Order) -> tuple[Digest, Digest]:
        await self._workspace.fetch_inputs(self._sources)
        start = order.assignment.message.state
        output, state = await self._workspace.run(
            worker, order.task, start, self._sources, "audits"
        )
        self._keep(state)
        return output, state

    def _keep(self, state: Digest) -> None:
        if state in self._states:
            self._states.remove(state)
        else:
            self._workspace.hold(state)
        self._states.append(state)
        if len(self._states) > _KEPT_STATES:
            oldest = next(s for s in self._states if s != self._needed_state())
            self._states.remove(oldest)
            self._workspace.let_go(oldest)
