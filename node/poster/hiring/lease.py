"""A poster's side of one lease: assigns a task, and gets its result from the committee."""

from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress

import trio

from market.base.blobs import digest_of
from market.base.errors import PeerError
from market.base.record import Digest
from market.protocol.lease import Delivery, Lease, Order, Worklog
from market.protocol.messages import FRESH_STATE, Assignment, Result
from market.protocol.pacing import SAMPLES
from market.protocol.signing import Signed, sign
from market.protocol.task import Task
from market.protocol.wire import ASSIGN, COLLECT, Collected, Report, ResultName
from node.blobs.job_blobs import JobBlobs
from node.net.host import Contact
from node.net.peers import RefusedError
from node.poster.hiring.committee import confirm_refusal
from node.poster.records.folder import Contribution
from node.poster.records.tracker import Tracker
from node.runtime.context import NodeContext
from node.system.waiting import ungrouped

GRACE_SECONDS = 2
"""So that a miner's own account of a time-out arrives before ours."""
_MOST_WAITING = 8
"""Each request that waits at a verifier holds a stream, and only so many are kept open."""
_Held = tuple[Signed[Result], list[Contact]]


def capped(report: Report, tasks: int) -> Report:
    """Return one verifier's report with no count above `tasks`, which others have borne out."""
    counts = {"tasks": min(report.tasks, tasks), "audited": min(report.audited, tasks)}
    return report.model_copy(update=counts)


class PosterLeaseDriver:
    def __init__(
        self,
        node: NodeContext,
        blobs: JobBlobs,
        tracker: Tracker,
        lease: Lease,
        miner: Contact,
    ) -> None:
        self.lease = lease
        self.miner = miner
        self.worklog = Worklog(lease, blobs.spec, node.domain)
        self.starts_fresh = True
        """Whether the next task drops the carried state."""
        self.paces: deque[float] = deque(maxlen=SAMPLES)
        """The seconds a unit of its latest tasks."""
        self._node = node
        self._blobs = blobs
        self._tracker = tracker
        self._committee = node.committee(lease.terms)
        self._seconds = blobs.spec.task_seconds + GRACE_SECONDS

    async def perform(self, task: Task) -> Contribution:
        """On return the output is in the store. After an error, the lease is of no more use."""
        order, start = self.order(task), trio.current_time()
        result, holders = await self._assign(order) or await self._collect_next(order)
        if self.worklog:  # The first also waits for the probe and its audit.
            self.paces.append((trio.current_time() - start) / task.units)
        delivery = Delivery(order=order, result=result)
        self.worklog.validate_delivery(delivery)
        await self._blobs.fetch(result.message.output, holders, "updates")
        self.append(delivery)
        return Contribution(delivery=delivery, units=self.worklog.units)

    def order(self, task: Task) -> Order:
        """For `task` to be the lease's next."""
        node = self._node
        parts = (part for recipe in task.recipes for part in recipe.step.parts)
        self.grant((*task.inputs, *task.upcoming, *parts))
        assignment = Assignment(
            lease=self.lease.id,
            number=len(self.worklog),
            previous=self.worklog.head,
            task=digest_of(task.encode()),
            state=FRESH_STATE if self.starts_fresh else self.worklog.state,
        )
        return Order(assignment=sign(assignment, node.key, node.domain), task=task)

    def grant(self, blobs: Iterable[Digest]) -> None:
        """Let the miner fetch `blobs` from the poster."""
        self._blobs.access.grant(self.miner.address, blobs)

    async def confirm_refusal(self, order: Order) -> str | None:
        """Return why the task cannot be run, if the committee cannot run it either."""
        return await confirm_refusal(self._node, self._blobs.posting, order)

    def append(self, delivery: Delivery) -> None:
        self.worklog.append(delivery)
        self.starts_fresh = False

    async def _assign(self, order: Order) -> _Held | None:
        """The verifiers are asked meanwhile, which saves the round a trip and a half."""
        held: list[_Held] = []

        async def collect_early() -> None:
            with suppress(PeerError):
                held.append(await self._collect_next(order))

        with ungrouped():
            async with trio.open_nursery() as nursery:
                # Until the first result, a verifier may not know of the lease.
                if self.worklog and self.lease.terms.shards <= _MOST_WAITING:
                    nursery.start_soon(collect_early)
                traffic = await self._node.peers.call(self.miner, ASSIGN, order, self._seconds)
                self._tracker.note_traffic(self.miner.address, traffic)
        return held[0] if held else None

    async def _collect_next(self, order: Order) -> _Held:
        """A first task is always replayed, and waiting for that keeps crude cheats out.

        A module's false outputs are cheap to discard and cost a bond, so its miner is not held up.
        """
        number = order.assignment.message.number
        passed = not number and self.worklog.spec.traits.awaits_first_audit
        return await self.collect(number, self.worklog.units + order.task.units, passed=passed)

    async def collect(self, number: int, units: int, *, passed: bool) -> _Held:
        """The result that a threshold holds, so that what is used is what is audited.

        `units` are the lease's up to and including that task.
        """
        name = ResultName(lease=self.lease.id, number=number, passed=passed)
        threshold = self.lease.terms.threshold
        held: dict[Contact, Signed[Result]] = {}
        errors: list[PeerError] = []

        async def ask(verifier: Contact) -> None:
            try:
                collected = await self._ask_patiently(verifier, name)
            except PeerError as error:
                errors.append(error)
                return
            report = capped(collected.report, number + 1)
            self._tracker.note_report(verifier.address, self.lease.id, report, units)
            held[verifier] = collected.result
            if Counter(held.values())[collected.result] >= threshold:
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for verifier in self._committee:
                nursery.start_soon(ask, verifier)
        for result, count in Counter(held.values()).items():
            if count >= threshold:
                return result, [verifier for verifier in held if held[verifier] == result]
        raise errors[0] if errors else PeerError("it gave the verifiers different results")

    async def _ask_patiently(self, verifier: Contact, name: ResultName) -> Collected:
        """A verifier that is restarting is not the miner's fault."""
        give_up = trio.current_time() + self._seconds
        while True:
            try:
                return await self._node.peers.call(verifier, COLLECT, name, self._seconds)
            except PeerError as error:
                if isinstance(error, RefusedError) or trio.current_time() > give_up:
                    raise
            await trio.sleep(self._node.network.timing.poll)
