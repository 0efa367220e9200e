"""A caller's side of one lease: orders calls, has them sealed, and checks with the committee."""

import math
from collections import deque
from dataclasses import dataclass

import trio

from market.base.blobs import digest_of
from market.base.errors import PeerError, TensorbidError
from market.base.record import Digest
from market.protocol.attestation import attestation
from market.protocol.lease import MAX_LEASE_TASKS, Delivery, Order
from market.protocol.messages import Result
from market.protocol.poster_lease import GRACE_SECONDS
from market.protocol.runs import (
    INLINE_BYTES,
    MAX_CALL_BYTES,
    MAX_RUN_CALLS,
    RUN_BYTES,
    SEATING_TASKS,
    UPKEEP_SHARE,
    Tally,
    log_entry,
    log_header,
    reply_digest,
)
from market.protocol.signing import Signed
from market.protocol.spec import FULL_COVERAGE
from market.protocol.wire import CALL, SEAL, SEAT, LiveCall, LiveReply, RunName, Seat
from node.blobs.call_log import CallLog
from node.poster.driver import JobContext
from node.poster.hiring.lease import PosterLeaseDriver
from node.poster.stages.history import Chapter, ShardHistory, Snapshot
from node.poster.stages.interface import Plan, ShardCall
from node.system.waiting import Signal, blocking

LEASE_BYTES = 4 << 30
"""Of a lease's logs, which its caller and its miner keep until it is closed."""
_LEAST_CALL_BYTES = 4096
"""Counted for any call, which bounds how many a lease has."""
RUN_SECONDS = 1.0
_EARLY_TASKS = 20
"""These are replayed most often, so they start short. That also exposes a cheat sooner."""
_TASKS_A_SECOND_MORE = 32
"""Later ones grow longer, so that a lease lasts."""
_MAX_UNCONFIRMED = 15
"""A miner waits once the committee is 16 tasks behind. The caller waits first, with no time-out."""
SNAPSHOT_SECONDS = 10.0
_SEALS_A_SNAPSHOT = 8
"""A guess at how much longer a state takes to fetch than to save, until one has been fetched."""


class DisputedError(PeerError):
    """The committee does not stand behind the lease's work."""


@dataclass(eq=False)
class PendingCall:
    call: ShardCall
    order: Order
    tally: Tally
    after: Digest | None
    outcome: LiveReply | TensorbidError | None = None


@dataclass
class _Task:
    """One that is sealed."""

    number: int
    units: int
    """The lease's, up to and including this task."""
    positions: range
    result: Result


class LiveLease:
    """After a `PeerError` from any method but `fly`, the lease is of no more use."""

    def __init__(
        self,
        context: JobContext,
        hire: PosterLeaseDriver,
        plan: Plan,
        shard: int,
        history: ShardHistory,
        signal: Signal,
    ) -> None:
        self.hire = hire
        self.lease = hire.lease.id
        self._origin = history.begin(hire.lease)
        self.position = self._origin.position
        """Of the next call that it will answer."""
        self.is_full = False
        """The next call does not fit in the open task."""
        self.last_used = trio.current_time()
        self._context = context
        self._plan = plan
        self._shard = shard
        self._stage = plan.stages[shard]
        self._history = history
        self._signal = signal
        self._spec = context.blobs.spec
        self._seconds = self._spec.task_seconds + GRACE_SECONDS
        self._log = CallLog(context.blobs.store, self.lease, 0)
        self._owed: Order | None = None
        self._attested: Delivery | None = None
        """The miner's word for the replies that no sealed result covers."""
        self._shown: dict[str, Digest | None] = {}
        """The verifiers that have asked for the evidence, each with the open task's log then."""
        self._ahead: tuple[Tally, Order | None] = self._log.tally, None
        """Counting the calls in flight too."""
        self._bytes = 0
        self._opened = 0.0
        self._sealed: _Task | None = None
        self._unconfirmed: deque[_Task] = deque()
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
    def sealed_position(self) -> int:
        """The position of the first call that no sealed task covers."""
        return self.position - self._log.tally.calls

    @property
    def is_too_far_ahead(self) -> bool:
        """Whether it must wait for the committee before it makes another call."""
        return len(self._unconfirmed) >= _MAX_UNCONFIRMED

    @property
    def evidence(self) -> tuple[Delivery, ...]:
        """All that the miner has signed for the caller and the committee has not confirmed."""
        sealed = (self.hire.worklog.deliveries[task.number] for task in self._unconfirmed)
        return (*sealed, self._attested) if self._attested else tuple(sealed)

    @property
    def is_heard(self) -> bool:
        """Whether enough verifiers have had the evidence to close the lease and free its bond."""
        return len(self._shown) >= self.hire.lease.terms.threshold

    @property
    def seal_at(self) -> float:
        worklog = self.hire.worklog
        if self._owed is None:
            return math.inf
        if self.is_full or not worklog:
            return -math.inf
        # Both limits are half of what a miner allows.
        usual = max(RUN_SECONDS, len(worklog) / _TASKS_A_SECOND_MORE)
        usual = min(usual, self._context.node.network.timing.task / 2)
        # A verifier takes the shards' replays in turn, and each must come up within its time.
        replayed = max(1, len(self._plan.stages) * self._spec.coverage / FULL_COVERAGE / 4)
        longest = self._spec.task_seconds / 2 / replayed
        seconds = min(max(usual, self._sealing / UPKEEP_SHARE), longest)
        return self._opened + seconds * min(1, len(worklog) / _EARLY_TASKS) ** 3

    @property
    def wear(self) -> float:
        """How much of the lease is used, from 0 to 1."""
        worklog = self.hire.worklog
        units = (worklog.units + self._log.tally.units) / self.hire.lease.bid.units
        return max(units, len(worklog) / MAX_LEASE_TASKS, self._bytes / LEASE_BYTES)

    async def sit(self) -> None:
        self.hire.grant(filter(None, (*self._stage.blobs, self._origin.state)))
        seat = Seat(
            lease=self.lease,
            shard=self._shard,
            snapshot=self._origin.state,
            blobs=self._stage.blobs,
            memory=self._stage.memory,
            worker_memory=self._plan.worker_memory,
        )
        await self._context.node.peers.call(
            self.hire.miner, SEAT, seat, SEATING_TASKS * self._seconds
        )
        self.last_used = trio.current_time()

    def order(self, call: ShardCall) -> PendingCall | None:
        """None, and `is_full`, if the call does not fit. A first task has one call."""
        worklog, (before, earlier) = self.hire.worklog, self._ahead
        tally = before.with_call(call.data, call.units)
        task = tally.task(None if worklog else self._origin.state, self._stage.blobs)
        is_long = not worklog or tally.calls > MAX_RUN_CALLS or tally.size > RUN_BYTES
        self.is_full = (
            (earlier is not None and is_long)
            or task.units > min(self._plan.call_units, self._spec.task_units)
            or self._bytes > LEASE_BYTES
            or not worklog.has_room(task)
        )
        if self.is_full:
            return None
        self._ahead = tally, (order := self.hire.order(task))
        return PendingCall(call, order, tally, earlier.assignment.message.task if earlier else None)

    async def fly(self, flight: PendingCall) -> LiveReply:
        """Make the call, and return its reply with the data in it."""
        blobs, data = self._context.blobs, flight.call.data
        blob = await blobs.lend(data) if len(data) > INLINE_BYTES else None
        call = LiveCall(
            order=flight.order, after=flight.after, blob=blob, data=b"" if blob else data
        )
        try:
            reply = await self._context.node.peers.call(self.hire.miner, CALL, call, self._seconds)
        finally:
            if blob:
                blobs.let_go(blob)
        if reply.blob is None:
            return reply
        limit = min(self._spec.max_blob_bytes, MAX_CALL_BYTES)
        with trio.move_on_after(self._seconds):
            async with blobs.borrowing(reply.blob, self.hire.miner, limit):
                data = await blocking(blobs.store.read, reply.blob)
                return LiveReply(data=data, signature=reply.signature)
        raise PeerError(f"its reply took over {self._seconds} s to fetch")

    async def accept(self, flight: PendingCall, reply: LiveReply) -> bytes:
        """Take the replies in the order of their calls, and return each one's digest.

        A reply is taken only if the miner has staked its bond on it.
        """
        domain, digest = self._context.node.domain, reply_digest(reply.data)
        claim = attestation(flight.order, self._log.transcript_with(flight.tally, digest), domain)
        signed = Signed[Result](message=claim, signature=reply.signature)
        if signed.signer(domain) != self.hire.lease.bid.miner:
            raise PeerError("it did not sign the reply that it sent")
        await self._log.add(flight.call.data, flight.tally, digest)
        self._attested = Delivery(order=flight.order, result=signed)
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
        sealed = await self._context.node.peers.call(self.hire.miner, SEAL, name, self._seconds)
        delivery = Delivery(order=order, result=sealed.result)
        self.hire.worklog.validate_delivery(delivery)
        if sealed.result.message.output != output:
            self._history.doubt(self.lease, positions.start, "its miner signed other replies")
            raise PeerError("it signed other replies than it sent")
        self.hire.append(delivery)
        self._context.tracker.note_traffic(self.hire.miner.address, sealed.traffic)
        self._sealed = _Task(number, self.hire.worklog.units, positions, sealed.result.message)
        self._unconfirmed.append(self._sealed)
        self._attested = None
        self._to_save = self._sealed if saves else self._to_save
        self._sealing = trio.current_time() - start
        self._log = CallLog(self._context.blobs.store, self.lease, number + 1)
        self.rewind()
        self._signal.notify()

    async def finish(self, *, saves: bool) -> None:
        """Seal, and wait until the committee has passed it all. Perhaps fetch the last state."""
        await self.seal(may_save=False)
        await self._signal.until(lambda: not self._unconfirmed)
        while saves and self._saved < self.position:
            self._to_save = self._to_save or self._sealed
            self._signal.notify()
            await self._signal.until(lambda: self._to_save is None)

    async def confirm_refusal(self, call: ShardCall) -> str:
        """Return why the committee cannot answer a call that the miner has rejected.

        All earlier calls must be sealed and confirmed. Raises `PeerError` if it can answer it.
        """
        blobs, flight = self._context.blobs, self.order(call)
        self.rewind()
        if flight:
            header = log_header(self.lease, len(self.hire.worklog))
            log = await blobs.lend(header + log_entry(call.data))
            try:
                if reason := await self.hire.confirm_refusal(flight.order):
                    return reason
            finally:
                blobs.let_go(log)
        raise PeerError("it rejected a call, and the verifiers do not bear that out")

    def show_evidence(self, verifier: str) -> tuple[Delivery, ...]:
        """Return the evidence, and serve the calls that it covers, since a cheat will not."""
        blobs, earlier = self._context.blobs, self._shown.get(verifier)
        self._shown[verifier] = log = self._log.copy() if self.has_open_task else None
        if log:
            blobs.hold(log)
        if earlier:
            blobs.let_go(earlier)
        return self.evidence

    def drop_evidence(self) -> None:
        """Stop serving what was shown, once the lease is closed."""
        for log in filter(None, self._shown.values()):
            self._context.blobs.let_go(log)

    def abandon(self) -> None:
        if self._owed is not None:
            self._close_log()
        self._history.end()

    async def keep_confirming(self) -> None:
        """Take the tasks one by one, so that a committee that makes progress is never late."""
        while True:
            await self._signal.until(lambda: self._unconfirmed)
            await self._confirm(task := self._unconfirmed[0])
            self._history.confirm(self.lease, task.positions.stop)
            self._confirmed = self._unconfirmed.popleft()
            self._signal.notify()

    async def keep_saving(self) -> None:
        """Only a state that the committee has passed is fetched."""
        blobs, spec = self._context.blobs, self._spec
        while True:
            await self._signal.until(self._can_save)
            task = self._to_save
            assert task is not None
            start, state = trio.current_time(), task.result.state
            blobs.hold(state)
            try:
                with trio.fail_after(spec.quiet_seconds):
                    await blobs.fetch(state, [self.hire.miner], "updates")
                rests_on = {**self._history.rests_on(self.lease), self.lease: task.units}
                self._history.save(Snapshot(state, task.positions.stop, rests_on))
            except trio.TooSlowError:
                raise PeerError(f"its state took over {spec.quiet_seconds} s to fetch") from None
            finally:
                blobs.let_go(state)
            self._context.tracker.note_traffic("poster", blobs.traffic)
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
                await trio.sleep(self._context.node.network.timing.poll)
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
            reason = "its miner showed the verifiers other replies"
            self._history.doubt(self.lease, task.positions.start, reason)
            raise PeerError("it gave the verifiers another result")
        return True
