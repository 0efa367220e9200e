"""A caller's side of one lease: orders calls, has them sealed, and checks with the committee."""

import math
from dataclasses import dataclass

import trio

from market.blobs import digest_of
from market.errors import PeerError, TensorbidError
from market.lease import MAX_LEASE_TASKS, Delivery, Order
from market.messages import Result
from market.record import Digest
from market.runs import (
    INLINE_BYTES,
    MAX_CALL_BYTES,
    MAX_RUN_CALLS,
    SEATING_TASKS,
    UPKEEP_SHARE,
    Tally,
    reply_digest,
)
from node.calllog import CallLog
from node.net.wire import CALL, SEAL, SEAT, LiveCall, RunName, Seat
from node.pipeline.history import Chapter, History, Snapshot
from node.pipeline.interface import Call, Stage
from node.poster.driver import Site
from node.poster.hire import GRACE_SECONDS, Hire
from node.waiting import Signal, blocking

RUN_BYTES = 16 << 20
"""Of a task's log, unless it has only one call."""
LEASE_BYTES = 4 << 30
"""Of a lease's logs, which its caller and its miner keep until it is closed."""
_LEAST_CALL_BYTES = 4096
"""Counted for any call, which bounds how many a lease has."""
RUN_SECONDS = 1.0
_EARLY_TASKS = 20
"""These are replayed most often, so they start short. That also exposes a cheat sooner."""
_TASKS_A_SECOND_MORE = 32
"""Later ones grow longer, so that a lease lasts."""
SNAPSHOT_SECONDS = 10.0
_SEALS_A_SNAPSHOT = 8
"""A guess at how much longer a state takes to fetch than to save, until one has been fetched."""


class DisputedError(PeerError):
    """The committee does not stand behind the lease's work."""


@dataclass
class Flight:
    call: Call
    order: Order
    tally: Tally
    after: Digest | None
    outcome: bytes | TensorbidError | None = None


@dataclass
class _Task:
    """One that is sealed."""

    number: int
    units: int
    """The lease's, up to and including this task."""
    positions: range
    result: Result


class Tenure:
    """After a `PeerError` from any method but `fly`, the lease is of no more use."""

    def __init__(
        self, site: Site, hire: Hire, stage: Stage, history: History, signal: Signal
    ) -> None:
        self.hire = hire
        self.lease = hire.lease.id
        self._origin = history.begin(hire.lease)
        self.position = self._origin.position
        """Of the next call that it will answer."""
        self.is_full = False
        """The next call does not fit in the open task."""
        self.last_used = trio.current_time()
        self._site = site
        self._stage = stage
        self._history = history
        self._signal = signal
        self._spec = site.workspace.spec
        self._seconds = self._spec.task_seconds + GRACE_SECONDS
        self._log = CallLog(site.workspace.store, self.lease, 0)
        self._owed: Order | None = None
        self._ahead: tuple[Tally, Order | None] = self._log.tally, None
        """Counting the calls in flight too."""
        self._bytes = 0
        self._opened = 0.0
        self._sealed: _Task | None = None
        self._confirmed: _Task | None = None
        self._to_save: _Task | None = None
        self._saved = self._origin.position
        self._sealing = self._saving = 0.0
        """How long each took the last time."""
        self._saved_at = trio.current_time()

    @property
    def has_open_task(self) -> bool:
        return self._owed is not None

    @property
    def seal_at(self) -> float:
        worklog = self.hire.worklog
        if self._owed is None:
            return math.inf
        if self.is_full or not worklog:
            return -math.inf
        # Both limits are half of what a miner allows.
        usual = max(RUN_SECONDS, len(worklog) / _TASKS_A_SECOND_MORE)
        usual = min(usual, self._site.party.network.timing.task / 2)
        seconds = min(max(usual, self._sealing / UPKEEP_SHARE), self._spec.task_seconds / 2)
        return self._opened + seconds * min(1, len(worklog) / _EARLY_TASKS) ** 3

    @property
    def wear(self) -> float:
        """How much of the lease is used, from 0 to 1."""
        worklog = self.hire.worklog
        units = (worklog.units + self._log.tally.units) / self.hire.lease.bid.units
        return max(units, len(worklog) / MAX_LEASE_TASKS, self._bytes / LEASE_BYTES)

    async def sit(self, shard: int, worker_memory: int) -> None:
        seat = Seat(
            lease=self.lease,
            shard=shard,
            snapshot=self._origin.state,
            blobs=self._stage.blobs,
            memory=self._stage.memory,
            worker_memory=worker_memory,
        )
        await self._site.party.peers.call(
            self.hire.miner, SEAT, seat, SEATING_TASKS * self._seconds
        )
        self.last_used = trio.current_time()

    def order(self, call: Call) -> Flight | None:
        """None, and `is_full`, if the call does not fit. A first task has one call."""
        worklog, (before, earlier) = self.hire.worklog, self._ahead
        tally = before.with_call(call.data, call.units)
        task = tally.task(None if worklog else self._origin.state, self._stage.blobs)
        is_long = not worklog or tally.calls > MAX_RUN_CALLS or tally.size > RUN_BYTES
        self.is_full = (
            (earlier is not None and is_long)
            or task.units > self._spec.task_units
            or self._bytes > LEASE_BYTES
            or not worklog.has_room(task)
        )
        if self.is_full:
            return None
        self._ahead = tally, (order := self.hire.order(task))
        return Flight(call, order, tally, earlier.assignment.message.task if earlier else None)

    async def fly(self, flight: Flight) -> bytes:
        workspace, data = self._site.workspace, flight.call.data
        blob = await workspace.lend(data) if len(data) > INLINE_BYTES else None
        call = LiveCall(
            order=flight.order, after=flight.after, blob=blob, data=b"" if blob else data
        )
        try:
            reply = await self._site.party.peers.call(self.hire.miner, CALL, call, self._seconds)
        finally:
            if blob:
                workspace.let_go(blob)
        if reply.blob is None:
            return reply.data
        limit = min(self._spec.max_blob_bytes, MAX_CALL_BYTES)
        with trio.move_on_after(self._seconds):
            async with workspace.borrowing(reply.blob, self.hire.miner, limit):
                return await blocking(workspace.store.read, reply.blob)
        raise PeerError(f"its reply took over {self._seconds} s to fetch")

    async def accept(self, flight: Flight, reply: bytes) -> bytes:
        """In the order that the calls were made. Returns the reply's digest."""
        await self._log.add(flight.call.data, flight.tally, digest := reply_digest(reply))
        self.last_used = trio.current_time()
        if self._owed is None:
            self._opened = self.last_used
        self._owed = flight.order
        self._bytes += max(len(flight.call.data), _LEAST_CALL_BYTES)
        self.position += 1
        return digest

    def rewind(self) -> None:
        """Take back the calls that got no reply."""
        self._ahead, self.is_full = (self._log.tally, self._owed), False

    async def seal(self, *, may_save: bool = True) -> None:
        """With no call in flight."""
        if (order := self._owed) is None:
            return
        start, number = trio.current_time(), len(self.hire.worklog)
        saves = may_save and self._to_save is None and start >= self._save_at
        name = RunName(lease=self.lease, number=number, keeps_state=saves)
        output, positions = digest_of(self._log.transcript), self._close_log()
        sealed = await self._site.party.peers.call(self.hire.miner, SEAL, name, self._seconds)
        delivery = Delivery(order=order, result=sealed.result)
        self.hire.worklog.validate_delivery(delivery)
        if sealed.result.message.output != output:
            self._history.doubt(self.lease, positions.start, "its miner signed other replies")
            raise PeerError("it signed other replies than it sent")
        self.hire.append(delivery)
        self._site.tracker.note_traffic(self.hire.miner.address, sealed.traffic)
        self._sealed = _Task(number, self.hire.worklog.units, positions, sealed.result.message)
        self._to_save = self._sealed if saves else self._to_save
        self._sealing = trio.current_time() - start
        self._log = CallLog(self._site.workspace.store, self.lease, number + 1)
        self.rewind()
        self._signal.notify()

    async def finish(self, *, saves: bool) -> None:
        """Seal, and wait until the committee has passed it all. Perhaps fetch the last state."""
        await self.seal(may_save=False)
        await self._signal.until(lambda: self._confirmed is self._sealed)
        while saves and self._saved < self.position:
            self._to_save = self._to_save or self._sealed
            self._signal.notify()
            await self._signal.until(lambda: self._to_save is None)

    def abandon(self) -> None:
        if self._owed is not None:
            self._close_log()
        self._history.end()

    async def keep_confirming(self) -> None:
        """Each assignment names the result before it, so the latest confirms them all."""
        while True:
            await self._signal.until(lambda: self._confirmed is not self._sealed)
            task = self._sealed
            assert task is not None
            await self._confirm(task)
            self._history.confirm(self.lease, task.positions.stop)
            self._confirmed = task
            self._signal.notify()

    async def keep_saving(self) -> None:
        """Only a state that the committee has passed is fetched."""
        workspace, spec = self._site.workspace, self._spec
        while True:
            await self._signal.until(self._can_save)
            task = self._to_save
            assert task is not None
            start, state = trio.current_time(), task.result.state
            workspace.hold(state)
            try:
                with trio.fail_after(spec.quiet_seconds):
                    await workspace.fetch(state, [self.hire.miner], "updates")
                rests_on = {**self._history.rests_on(self.lease), self.lease: task.units}
                self._history.save(Snapshot(state, task.positions.stop, rests_on))
            except trio.TooSlowError:
                raise PeerError(f"its state took over {spec.quiet_seconds} s to fetch") from None
            finally:
                workspace.let_go(state)
            self._site.tracker.note_traffic("poster", workspace.traffic)
            self._saved, self._saved_at = task.positions.stop, trio.current_time()
            self._to_save, self._saving = None, self._saved_at - start
            self._signal.notify()

    @property
    def _save_at(self) -> float:
        seconds = self._saving or _SEALS_A_SNAPSHOT * self._sealing
        return self._saved_at + max(SNAPSHOT_SECONDS, seconds / UPKEEP_SHARE)

    def _can_save(self) -> bool:
        wanted, confirmed = self._to_save, self._confirmed
        return wanted is not None and confirmed is not None and wanted.number <= confirmed.number

    def _close_log(self) -> range:
        """The history gets the calls before the miner is asked, since it may never answer."""
        tally, self._owed = self._log.tally, None
        positions = range(self.position - tally.calls, self.position)
        units = self.hire.worklog.units + tally.units
        self._history.add(Chapter(self.lease, units, positions, self._log.finish()))
        return positions

    async def _confirm(self, task: _Task) -> None:
        """A committee that holds the result and is still checking it is only slow."""
        with trio.move_on_after(self._spec.quiet_seconds):
            while not await self._is_held(task, passed=True):
                await self._is_held(task, passed=False)
                await trio.sleep(self._site.party.network.timing.poll)
            return
        raise DisputedError("the verifiers have not passed its work")

    async def _is_held(self, task: _Task, *, passed: bool) -> bool:
        try:
            result, _ = await self.hire.collect(task.number, task.units, passed=passed)
        except PeerError as error:
            if passed:
                return False
            raise DisputedError(str(error)) from None
        if result.message != task.result:
            since = self._confirmed.positions.stop if self._confirmed else 0
            self._history.doubt(self.lease, since, "its miner showed the verifiers other replies")
            raise PeerError("it gave the verifiers another result")
        return True
