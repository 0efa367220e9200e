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
from node.net.limits import REQUESTS_A_SECOND, Bucket
from node.poster.hiring.auctioneer import ShortageError
from node.poster.hiring.lease import PosterLeaseDriver
from node.poster.scheduler import JobContext
from node.poster.stages.history import FalseStartError, Report, ShardHistory
from node.poster.stages.interface import PipelinePlan, ShardCall
from node.poster.stages.live_lease import DisputedError, LiveLease, PendingCall
from node.poster.stages.recruiter import StageRecruiter
from node.system.waiting import Signal, blocking, ungrouped

log = logging.getLogger(__name__)

IDLE_TASKS = 2.0
"""A shard gives up its lease after this many task times with no call."""
_RENEWAL_POINT = 0.75
"""A successor is hired once this share of a lease is used."""
_MAX_FAILURES = 6
"""A shard gives up after this many leases in a row have failed and answered nothing new."""
_CALLS_TO_A_MINER = 6


@dataclass
class KnownMiner:
    """What the shards share about one miner. Together they keep within its quota for a peer."""

    is_proven: bool = False
    """Whether the verifiers have replayed one of its tasks for this job."""
    room: trio.Semaphore = field(default_factory=lambda: trio.Semaphore(_CALLS_TO_A_MINER))
    pace: Bucket = field(default_factory=lambda: Bucket(REQUESTS_A_SECOND * 3 // 4))


@dataclass(eq=False)
class ShardQueue:
    _shard: int
    _plan: PipelinePlan
    _context: JobContext
    _recruiter: StageRecruiter
    _miners: dict[str, KnownMiner]
    _report: Report

    def __post_init__(self) -> None:
        blobs, stage = self._context.blobs, self._plan.stages[self._shard]
        self.history = ShardHistory(self._shard, blobs, stage.state, self._report)
        self.is_idle = False
        self.was_seated = trio.Event()
        self._spec = blobs.spec
        self._unanswered: deque[tuple[ShardCall, Future[bytes]]] = deque()
        """The calls that have no reply yet."""
        self._audits: deque[tuple[int, Future[None]]] = deque()
        """Callers that wait for the committee to judge the calls before a position."""
        self._live_leases: dict[Digest, LiveLease] = {}
        """The shard's leases that are still open on the chain."""
        self._replays: tuple[int, list[ShardCall]] = 0, []
        self._pending: deque[PendingCall] = deque()
        self._preparing = trio.CancelScope()
        self._failures = 0
        self._stops: bool | None = None
        """This is None until it is told to stop, and then says whether to save its state first."""
        self._signal = Signal()
        blobs.keep(stage.blobs)

    def submit(self, call: ShardCall, future: Future[bytes]) -> None:
        self._unanswered.append((call, future))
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
        live = self._live_leases.get(lease)
        return live.show_evidence(verifier) if live else ()

    def wake(self) -> None:
        self.is_idle = False
        self._signal.notify()

    def stop(self, *, saves: bool) -> None:
        self._stops = saves
        self._preparing.cancel()
        self._signal.notify()

    def fail(self, error: TensorbidError) -> None:
        for waiting in (self._unanswered, self._audits):
            while waiting:
                waiting.popleft()[1].set_exception(error)

    def settle(self, lease: Lease) -> None:
        if live := self._live_leases.pop(lease.id, None):
            live.drop_evidence()
        self.history.settle(lease)
        self._signal.notify()

    async def run(self) -> None:
        """Serve calls until told to stop. Raise `ShortageError` if no miner can be had."""
        while True:
            driver = None
            with self._unless_stopped():
                await self._signal.until(lambda: not self.is_idle or self._audits)
                self.is_idle = False
                await trio.lowlevel.checkpoint()
                call = await self._call_at(self.history.latest.position)
                driver = await self._recruiter.hire(self._shard, call.units if call else 1)
            if driver is None:
                return
            await self._use(driver)

    @contextmanager
    def _unless_stopped(self) -> Iterator[None]:
        with trio.CancelScope() as self._preparing:
            if self._stops is not None:
                self._preparing.cancel()
            yield

    async def _use(self, driver: PosterLeaseDriver) -> None:
        live = LiveLease(self._context, driver, self._plan, self._shard, self.history, self._signal)
        self._live_leases[live.lease] = live
        try:
            await self._work(live)
        except FalseStartError:
            self._recruiter.release(driver)
        except PeerError as error:
            await self._replace(live, error)
        else:
            self._failures = 0
            self._recruiter.release(driver)
        if self.is_idle:
            log.info("Shard %d is idle, so its lease ends. The next call hires again.", self._shard)
            self._recruiter.withdraw(self._shard)

    async def _replace(self, live: LiveLease, error: PeerError) -> None:
        driver = live.driver
        if await self._context.pool.wait_for_committee():
            self._recruiter.release(driver)  # The verifiers were at fault.
            return
        self._recruiter.release(driver, str(error))
        self._miners.pop(driver.miner.address, None)
        self._failures += 1
        if self._failures >= _MAX_FAILURES:
            raise ShortageError(f"Miners keep failing.{self._context.pool.recruiter.last_failure}")
        if self._failures > 1 and isinstance(error, RefusedError) and error.blames_task:
            self.history.distrust_latest()
        if isinstance(error, DisputedError):
            # Its snapshot may be false, and its closing will tell.
            with self._unless_stopped(), trio.move_on_after(self._spec.quiet_seconds):
                await self._signal.until(lambda: live.lease not in self.history.latest.rests_on)

    async def _work(self, live: LiveLease) -> None:
        with self._unless_stopped():
            await live.seat()
            self.was_seated.set()
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(live.keep_confirming)
                    nursery.start_soon(live.keep_saving)
                    await self._serve(live, nursery)
                    await live.finish(saves=self._stops is not False)
                    nursery.cancel_scope.cancel()
        finally:
            self._pending.clear()
            self._replays = 0, []
            live.abandon()
            self._signal.notify()

    async def _serve(self, live: LiveLease, nursery: trio.Nursery) -> None:
        """Send calls, take replies and seal tasks until the lease should end."""
        miner = self._miners.setdefault(live.driver.miner.address, KnownMiner())
        while True:
            self.history.validate(live.lease)
            now = trio.current_time()
            idle_at = live.last_used + IDLE_TASKS * self._spec.task_seconds
            # A caller may wait for the audit of calls that are in the open task.
            is_awaited = any(live.sealed_position < end <= live.position for end, _ in self._audits)
            is_due = now >= live.seal_at or is_awaited
            is_over = self._stops is not None or self._recruiter.has_successor(self._shard)
            is_open = not (is_due or is_over or live.is_full)
            if self._pending and self._pending[0].outcome is not None:
                await self._take_reply(live, miner)
            elif is_open and live.is_too_far_ahead:
                await self._signal.changed()
            elif is_open and len(self._pending) < CALLS_IN_FLIGHT and self._has_more(live):
                await self._send(live, miner, nursery)
            elif self._pending:
                await self._signal.changed()
            elif is_due and not is_over:
                await live.seal()
            elif now >= idle_at and not self._has_more(live):
                self.is_idle = True
                return
            elif not is_open:
                return
            else:
                with trio.move_on_at(min(live.seal_at, idle_at)):
                    await self._signal.changed()

    def _has_more(self, live: LiveLease) -> bool:
        return live.position + len(self._pending) < self.history.answered + len(self._unanswered)

    async def _call_at(self, position: int) -> ShardCall | None:
        if (waiting := position - self.history.answered) >= 0:
            return self._unanswered[waiting][0] if waiting < len(self._unanswered) else None
        if not 0 <= position - self._replays[0] < len(self._replays[1]):
            self._replays = position, await blocking(self.history.calls_from, position)
        return self._replays[1][position - self._replays[0]]

    async def _send(self, live: LiveLease, miner: KnownMiner, nursery: trio.Nursery) -> None:
        async def exchange(pending: PendingCall) -> None:
            try:
                pending.outcome = await live.send(pending)
            except TensorbidError as error:
                pending.outcome = error
            finally:
                miner.room.release()
            self._signal.notify()

        call = await self._call_at(live.position + len(self._pending))
        if call and (pending := live.order(call)):
            miner.pace.draw(1)
            await miner.pace.refill()
            # Room is taken here, so that a call never waits for it behind a later call.
            await miner.room.acquire()
            self._pending.append(pending)
            nursery.start_soon(exchange, pending)

    async def _take_reply(self, live: LiveLease, miner: KnownMiner) -> None:
        pending, position = self._pending[0], live.position
        if not isinstance(pending.outcome, LiveReply):
            assert pending.outcome is not None
            await self._recover(live, pending.outcome)
            return
        digest = await live.accept(pending, pending.outcome)
        self._pending.popleft()
        if not (miner.is_proven or live.driver.worklog):
            # A first task is always replayed, and waiting for that keeps crude cheats out.
            await live.finish(saves=False)
            miner.is_proven = True
        self.history.validate(live.lease)
        if live.is_heard:
            raise PeerError("the verifiers are closing its lease")
        if position < self.history.answered:
            self.history.compare(position, digest)
        else:
            self.history.record(live.lease, pending.call.units, digest)
            self._failures = 0
            self._unanswered.popleft()[1].set_result(pending.outcome.data)
        if live.used_share >= _RENEWAL_POINT:
            self._recruiter.look_ahead(self._shard)

    async def _recover(self, live: LiveLease, error: TensorbidError) -> None:
        """A miner that has sealed a task itself, or lost its session, can go on with the next."""
        if not isinstance(error, RefusedError):
            raise error
        is_rejected = error.blames_task and live.position >= self.history.answered
        if not (is_rejected or live.has_open_task):
            raise error
        await self._signal.until(lambda: all(each.outcome is not None for each in self._pending))
        self._pending.clear()
        live.rewind()
        await live.seal()
        if is_rejected:
            await live.finish(saves=False)
            reason = await live.confirm_refusal(self._unanswered[0][0])
            self._unanswered.popleft()[1].set_exception(TaskError(reason))
