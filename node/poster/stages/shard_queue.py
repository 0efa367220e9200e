"""Gets one shard's calls answered in order, on as many leases as it takes."""

import logging
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

import trio

from market.base.errors import PeerError, TaskError, TensorbidError
from market.base.record import Digest
from market.protocol.lease import Delivery, Lease
from market.protocol.runs import CALLS_IN_FLIGHT
from market.protocol.wire import LiveReply, RefusedError
from node.net.meter import Bucket
from node.net.quota import REQUESTS_A_SECOND
from node.poster.driver import JobContext
from node.poster.hiring.auctioneer import ShortageError
from node.poster.hiring.lease import PosterLeaseDriver
from node.poster.stages.history import FalseStartError, Report, ShardHistory
from node.poster.stages.interface import Plan, ShardCall
from node.poster.stages.live_lease import DisputedError, LiveLease, PendingCall
from node.poster.stages.recruiter import StageRecruiter
from node.system.waiting import Signal, blocking, ungrouped

log = logging.getLogger(__name__)

IDLE_TASKS = 2.0
"""A shard gives up its lease after this many task times with no call."""
_WORN = 0.75
_MAX_FAILURES = 6
"""Of leases in a row that answered nothing new."""
_CALLS_TO_A_MINER = 6


@dataclass
class Acquaintance:
    """What the lanes share about one miner. Together they keep within its quota for a peer."""

    is_proven: bool = False
    """Whether the verifiers have replayed a task of its for this job."""
    room: trio.Semaphore = field(default_factory=lambda: trio.Semaphore(_CALLS_TO_A_MINER))
    pace: Bucket = field(default_factory=lambda: Bucket(REQUESTS_A_SECOND * 3 // 4))


class ShardQueue:
    def __init__(
        self,
        shard: int,
        plan: Plan,
        context: JobContext,
        recruiter: StageRecruiter,
        miners: dict[str, Acquaintance],
        report: Report,
    ) -> None:
        self.history = ShardHistory(shard, context.blobs, plan.stages[shard].state, report)
        self.is_resting = False
        self.was_seated = trio.Event()
        self._shard = shard
        self._plan = plan
        self._context = context
        self._spec = context.blobs.spec
        self._recruiter = recruiter
        self._miners = miners
        self._queue: deque[tuple[ShardCall, Future[bytes]]] = deque()
        """The calls that have no reply yet."""
        self._audits: deque[tuple[int, Future[None]]] = deque()
        """Callers that wait for the committee to judge the calls before a position."""
        self._tenures: dict[Digest, LiveLease] = {}
        """Those whose lease is still open."""
        self._replays: tuple[int, list[ShardCall]] = 0, []
        self._flights: deque[PendingCall] = deque()
        self._preparing = trio.CancelScope()
        self._failures = 0
        self._stops: bool | None = None
        """Once it is told to stop, whether it saves its state first."""
        self._signal = Signal()
        context.blobs.keep(plan.stages[shard].blobs)

    def submit(self, call: ShardCall, future: Future[bytes]) -> None:
        self._queue.append((call, future))
        self._signal.notify()

    def audit(self, future: Future[None]) -> None:
        """Complete `future` once the committee has judged every call that was answered so far."""
        if self.history.is_judged(self.history.answered):
            future.set_result(None)
        else:
            self._audits.append((self.history.answered, future))
            self._signal.notify()

    async def keep_reporting_audits(self) -> None:
        while True:
            await self._signal.until(
                lambda: self._audits and self.history.is_judged(self._audits[0][0])
            )
            self._audits.popleft()[1].set_result(None)

    def evidence(self, lease: Digest, verifier: str) -> tuple[Delivery, ...]:
        """Return what the miner of `lease` has signed, if that is a lease of this shard's."""
        tenure = self._tenures.get(lease)
        return tenure.show_evidence(verifier) if tenure else ()

    def wake(self) -> None:
        self.is_resting = False
        self._signal.notify()

    def stop(self, *, saves: bool) -> None:
        self._stops = saves
        self._preparing.cancel()
        self._signal.notify()

    def fail(self, error: TensorbidError) -> None:
        while self._queue:
            self._queue.popleft()[1].set_exception(error)
        while self._audits:
            self._audits.popleft()[1].set_exception(error)

    def settle(self, lease: Lease) -> None:
        if tenure := self._tenures.pop(lease.id, None):
            tenure.drop_evidence()
        self.history.settle(lease)
        self._signal.notify()

    async def run(self) -> None:
        """Until it is told to stop. Raises `ShortageError` if no miner can be had."""
        while True:
            hire = None
            with self._unless_stopped():
                await self._signal.until(lambda: not self.is_resting or self._audits)
                self.is_resting = False
                hire = await self._recruiter.hire(self._shard, await self._next_units())
            if hire is None:
                return
            await self._use(hire)

    @contextmanager
    def _unless_stopped(self) -> Iterator[None]:
        with trio.CancelScope() as self._preparing:
            if self._stops is not None:
                self._preparing.cancel()
            yield

    async def _next_units(self) -> int:
        await trio.lowlevel.checkpoint()
        call = await self._call_at(self.history.latest.position)
        return call.units if call else 1

    async def _use(self, hire: PosterLeaseDriver) -> None:
        tenure = LiveLease(self._context, hire, self._plan, self._shard, self.history, self._signal)
        self._tenures[tenure.lease] = tenure
        try:
            await self._work(tenure)
        except FalseStartError:
            self._recruiter.release(hire)
        except PeerError as error:
            await self._replace(hire, error)
        else:
            self._failures = 0
            self._recruiter.release(hire)
        if self.is_resting:
            log.info("Shard %d is idle, so its lease ends. The next call hires again.", self._shard)
            self._recruiter.withdraw(self._shard)

    async def _replace(self, hire: PosterLeaseDriver, error: PeerError) -> None:
        if await self._context.pool.wait_for_committee():
            self._recruiter.release(hire)  # The verifiers were at fault.
            return
        self._recruiter.release(hire, str(error))
        self._miners.pop(hire.miner.address, None)
        self._failures += 1
        if self._failures >= _MAX_FAILURES:
            raise ShortageError(f"Miners keep failing.{self._context.pool.recruiter.last_failure}")
        if self._failures > 1 and isinstance(error, RefusedError) and error.blames_task:
            self.history.distrust_latest()
        if isinstance(error, DisputedError):
            # Its snapshot may be false, and its closing will tell.
            with self._unless_stopped(), trio.move_on_after(self._spec.quiet_seconds):
                await self._signal.until(lambda: hire.lease.id not in self.history.latest.rests_on)

    async def _work(self, tenure: LiveLease) -> None:
        with self._unless_stopped():
            await tenure.sit()
            self.was_seated.set()
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(tenure.keep_confirming)
                    nursery.start_soon(tenure.keep_saving)
                    await self._serve(tenure, nursery)
                    await tenure.finish(saves=self._stops is not False)
                    nursery.cancel_scope.cancel()
        finally:
            self._flights.clear()
            self._replays = 0, []
            tenure.abandon()
            self._signal.notify()

    async def _serve(self, tenure: LiveLease, nursery: trio.Nursery) -> None:
        """Until the lease should end."""
        miner = self._miners.setdefault(tenure.hire.miner.address, Acquaintance())
        while True:
            self.history.validate(tenure.lease)
            now = trio.current_time()
            idle_at = tenure.last_used + IDLE_TASKS * self._spec.task_seconds
            is_due = now >= tenure.seal_at or self._is_awaited(tenure)
            is_over = self._stops is not None or self._recruiter.has_successor(self._shard)
            is_open = not (is_due or is_over or tenure.is_full)
            if self._flights and self._flights[0].outcome is not None:
                await self._land(tenure, miner)
            elif is_open and tenure.is_too_far_ahead:
                await self._signal.changed()
            elif is_open and len(self._flights) < CALLS_IN_FLIGHT and self._has_more(tenure):
                await self._send(tenure, miner, nursery)
            elif self._flights:
                await self._signal.changed()
            elif is_due and not is_over:
                await tenure.seal()
            elif now >= idle_at and not self._has_more(tenure):
                self.is_resting = True
                return
            elif not is_open:
                return
            else:
                with trio.move_on_at(min(tenure.seal_at, idle_at)):
                    await self._signal.changed()

    def _is_awaited(self, tenure: LiveLease) -> bool:
        """Whether a caller waits for the audit of calls that are in the open task."""
        return any(tenure.sealed_position < end <= tenure.position for end, _ in self._audits)

    def _has_more(self, tenure: LiveLease) -> bool:
        return tenure.position + len(self._flights) < self.history.answered + len(self._queue)

    async def _call_at(self, position: int) -> ShardCall | None:
        if (waiting := position - self.history.answered) >= 0:
            return self._queue[waiting][0] if waiting < len(self._queue) else None
        if not 0 <= position - self._replays[0] < len(self._replays[1]):
            self._replays = position, await blocking(self.history.calls_from, position)
        return self._replays[1][position - self._replays[0]]

    async def _send(self, tenure: LiveLease, miner: Acquaintance, nursery: trio.Nursery) -> None:
        async def fly(flight: PendingCall) -> None:
            try:
                flight.outcome = await tenure.fly(flight)
            except TensorbidError as error:
                flight.outcome = error
            finally:
                miner.room.release()
            self._signal.notify()

        call = await self._call_at(tenure.position + len(self._flights))
        if call and (flight := tenure.order(call)):
            miner.pace.draw(1)
            await miner.pace.refill()
            # Here and not in `fly`, so that a call never waits for room behind a later one.
            await miner.room.acquire()
            self._flights.append(flight)
            nursery.start_soon(fly, flight)

    async def _land(self, tenure: LiveLease, miner: Acquaintance) -> None:
        flight, position = self._flights[0], tenure.position
        if not isinstance(flight.outcome, LiveReply):
            assert flight.outcome is not None
            await self._recover(tenure, flight.outcome)
            return
        digest = await tenure.accept(flight, flight.outcome)
        self._flights.popleft()
        if not (miner.is_proven or tenure.hire.worklog):
            # A first task is always replayed, and waiting for that keeps crude cheats out.
            await tenure.finish(saves=False)
            miner.is_proven = True
        self.history.validate(tenure.lease)
        if tenure.is_heard:
            raise PeerError("the verifiers are closing its lease")
        if position < self.history.answered:
            self.history.compare(position, digest)
        else:
            self.history.record(tenure.lease, flight.call.units, digest)
            self._failures = 0
            self._queue.popleft()[1].set_result(flight.outcome.data)
        if tenure.wear >= _WORN:
            self._recruiter.look_ahead(self._shard)

    async def _recover(self, tenure: LiveLease, error: TensorbidError) -> None:
        """A miner that has sealed a task itself, or lost its session, can go on with the next."""
        if not isinstance(error, RefusedError):
            raise error
        is_rejected = error.blames_task and tenure.position >= self.history.answered
        if not (is_rejected or tenure.has_open_task):
            raise error
        await self._signal.until(lambda: all(each.outcome is not None for each in self._flights))
        self._flights.clear()
        tenure.rewind()
        await tenure.seal()
        if is_rejected:
            await tenure.finish(saves=False)
            reason = await tenure.confirm_refusal(self._queue[0][0])
            self._queue.popleft()[1].set_exception(TaskError(reason))
