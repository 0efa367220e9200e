"""A caller's side of one lease: orders calls, has them sealed, and checks with the committee."""

import math
from collections import deque
from dataclasses import dataclass

import trio

from market.base.blobs import digest_of
from market.base.errors import PeerError, TensorbidError
from market.base.record import Digest
from market.protocol import runs
from market.protocol.attestation import attestation
from market.protocol.lease import Delivery, Order
from market.protocol.messages import MAX_LEASE_TASKS, Result
from market.protocol.poster_lease import GRACE_SECONDS
from market.protocol.runs import MAX_RUN_CALLS, UPKEEP_SHARE, Tally
from market.protocol.signing import Signed
from market.protocol.spec import FULL_COVERAGE
from market.protocol.wire import CALL, SEAL, SEAT, LiveCall, LiveReply, RunName, Seat
from node.blobs.call_log import CallLog
from node.poster.hiring.lease import PosterLeaseDriver
from node.poster.scheduler import JobContext
from node.poster.stages.history import LoggedTask, ShardHistory, StageSnapshot
from node.poster.stages.interface import PipelinePlan, ShardCall
from node.system.waiting import Signal, blocking

LEASE_BYTES = 4 << 30
"""A lease's logs may take this many bytes. Caller and miner keep them until it is closed."""
_LEAST_CALL_BYTES = 4096
"""Every call counts as at least this many bytes, which bounds how many a lease has."""
RUN_SECONDS = 1.0
_EARLY_TASKS = 20
"""A lease's first tasks are replayed most often, so they are short. That exposes cheats sooner."""
_TASKS_A_SECOND_MORE = 32
"""A task stays open for one second per this many earlier tasks, so that a lease lasts."""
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
class _SealedTask:
    number: int
    units: int
    """The lease's units up to and including this task."""
    positions: range
    result: Result


@dataclass(eq=False)
class LiveLease:
    """After a `PeerError` from any method but `send`, the lease is of no more use."""

    _context: JobContext
    driver: PosterLeaseDriver
    _plan: PipelinePlan
    _shard: int
    _history: ShardHistory
    _signal: Signal

    def __post_init__(self) -> None:
        self.lease = self.driver.lease.id
        self._origin = self._history.begin(self.driver.lease)
        self.position = self._origin.position
        """The position of the next call that the lease will answer."""
        self.is_full = False
        """Whether the next call does not fit in the open task."""
        self.last_used = trio.current_time()
        self._node, self._blobs = self._context.node, self._context.blobs
        self._stage = self._plan.stages[self._shard]
        self._spec = self._blobs.spec
        self._seconds = self._spec.task_seconds + GRACE_SECONDS
        self._log = CallLog(self._blobs.store, self.lease, 0)
        self._open_order: Order | None = None
        self._attested: Delivery | None = None
        """The miner's attestation of the replies that no sealed result covers."""
        self._shown: dict[str, Digest | None] = {}
        """Each verifier that has asked for the evidence, with the open task's log at that time."""
        self._ahead: tuple[Tally, Order | None] = self._log.tally, None
        """The open task's tally and latest order, counting the calls in flight too."""
        self._bytes = 0
        self._opened = 0.0
        self._sealed: _SealedTask | None = None
        self._unconfirmed: deque[_SealedTask] = deque()
        self._to_save: _SealedTask | None = None
        self._saved = self._origin.position
        self._seal_seconds = self._save_seconds = 0.0
        """How long the last sealing and the last fetch of a state took."""
        self._saved_at = trio.current_time()

    @property
    def has_open_task(self) -> bool:
        return self._open_order is not None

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
        sealed = (self.driver.worklog.deliveries[task.number] for task in self._unconfirmed)
        return (*sealed, self._attested) if self._attested else tuple(sealed)

    @property
    def is_heard(self) -> bool:
        """Whether enough verifiers have had the evidence to close the lease and free its bond."""
        return len(self._shown) >= self.driver.lease.terms.threshold

    @property
    def seal_at(self) -> float:
        """The time at which the open task should be sealed."""
        worklog = self.driver.worklog
        if self._open_order is None:
            return math.inf
        if self.is_full or not worklog:
            return -math.inf
        # Both limits are half of what a miner allows.
        usual = max(RUN_SECONDS, len(worklog) / _TASKS_A_SECOND_MORE)
        usual = min(usual, self._node.network.timing.task / 2)
        # A verifier takes the shards' replays in turn, and each must come up within its time.
        replayed = max(1, len(self._plan.stages) * self._spec.coverage / FULL_COVERAGE / 4)
        longest = self._spec.task_seconds / 2 / replayed
        seconds = min(max(usual, self._seal_seconds / UPKEEP_SHARE), longest)
        return self._opened + seconds * min(1, len(worklog) / _EARLY_TASKS) ** 3

    @property
    def used_share(self) -> float:
        """How much of the lease is used, from 0 to 1."""
        worklog = self.driver.worklog
        units = (worklog.units + self._log.tally.units) / self.driver.lease.bid.units
        return max(units, len(worklog) / MAX_LEASE_TASKS, self._bytes / LEASE_BYTES)

    async def seat(self) -> None:
        self.driver.grant(filter(None, (*self._stage.blobs, self._origin.state)))
        request = Seat(
            lease=self.lease,
            shard=self._shard,
            snapshot=self._origin.state,
            blobs=self._stage.blobs,
            memory=self._stage.memory,
            worker_memory=self._plan.worker_memory,
        )
        seconds = runs.SEATING_TASKS * self._seconds
        await self._node.peers.call(self.driver.miner, SEAT, request, seconds)
        self.last_used = trio.current_time()

    def order(self, call: ShardCall) -> PendingCall | None:
        """Order a call, or set `is_full` and return None if it does not fit in the open task.

        The first task of a lease has only one call.
        """
        worklog, (before, earlier) = self.driver.worklog, self._ahead
        tally = before.with_call(call.data, call.units)
        task = tally.task(None if worklog else self._origin.state, self._stage.blobs)
        is_long = not worklog or tally.calls > MAX_RUN_CALLS or tally.size > runs.RUN_BYTES
        self.is_full = (
            (earlier is not None and is_long)
            or task.units > min(self._plan.call_units, self._spec.task_units)
            or self._bytes > LEASE_BYTES
            or not worklog.has_room(task)
        )
        if self.is_full:
            return None
        self._ahead = tally, (order := self.driver.order(task))
        return PendingCall(call, order, tally, earlier.assignment.message.task if earlier else None)

    async def send(self, pending: PendingCall) -> LiveReply:
        """Make the call, and return its reply with the data in it."""
        blobs, data = self._blobs, pending.call.data
        blob = await blobs.lend(data) if len(data) > runs.INLINE_BYTES else None
        call = LiveCall(
            order=pending.order, after=pending.after, blob=blob, data=b"" if blob else data
        )
        try:
            reply = await self._node.peers.call(self.driver.miner, CALL, call, self._seconds)
        finally:
            if blob:
                blobs.let_go(blob)
        if reply.blob is None:
            return reply
        limit = min(self._spec.max_blob_bytes, runs.MAX_CALL_BYTES)
        with trio.move_on_after(self._seconds):
            async with blobs.borrowing(reply.blob, self.driver.miner, limit):
                data = await blocking(blobs.store.read, reply.blob)
                return LiveReply(data=data, signature=reply.signature)
        raise PeerError(f"its reply took over {self._seconds} s to fetch")

    async def accept(self, pending: PendingCall, reply: LiveReply) -> bytes:
        """Take the replies in the order of their calls, and return each one's digest.

        A reply is taken only if the miner has staked its bond on it.
        """
        domain, digest = self._node.domain, runs.reply_digest(reply.data)
        claim = attestation(pending.order, self._log.transcript_with(pending.tally, digest), domain)
        signed = Signed[Result](message=claim, signature=reply.signature)
        if signed.signer(domain) != self.driver.lease.bid.miner:
            raise PeerError("it did not sign the reply that it sent")
        await self._log.add(pending.call.data, pending.tally, digest)
        self._attested = Delivery(order=pending.order, result=signed)
        self.last_used = trio.current_time()
        if self._open_order is None:
            self._opened = self.last_used
        self._open_order = pending.order
        self._bytes += max(len(pending.call.data), _LEAST_CALL_BYTES)
        self.position += 1
        return digest

    def rewind(self) -> None:
        """Take back the calls that got no reply."""
        self._ahead, self.is_full = (self._log.tally, self._open_order), False

    async def seal(self, *, may_save: bool = True) -> None:
        """Have the miner sign the open task's result. No call may be in flight."""
        if (order := self._open_order) is None:
            return
        start, number = trio.current_time(), len(self.driver.worklog)
        save_seconds = self._save_seconds or _SEALS_A_SNAPSHOT * self._seal_seconds
        save_at = self._saved_at + max(SNAPSHOT_SECONDS, save_seconds / UPKEEP_SHARE)
        saves = may_save and self._to_save is None and start >= save_at
        name = RunName(lease=self.lease, number=number, keeps_state=saves)
        output, positions = digest_of(self._log.transcript), self._close_log()
        sealed = await self._node.peers.call(self.driver.miner, SEAL, name, self._seconds)
        delivery, result = Delivery(order=order, result=sealed.result), sealed.result.message
        self.driver.worklog.validate_delivery(delivery)
        if result.output != output:
            self._history.doubt(self.lease, positions.start, "its miner signed other replies")
            raise PeerError("it signed other replies than it sent")
        self.driver.append(delivery)
        self._context.tracker.note_traffic(self.driver.miner.address, sealed.traffic)
        self._sealed = _SealedTask(number, self.driver.worklog.units, positions, result)
        self._unconfirmed.append(self._sealed)
        self._attested = None
        self._to_save = self._sealed if saves else self._to_save
        self._seal_seconds = trio.current_time() - start
        self._log = CallLog(self._blobs.store, self.lease, number + 1)
        self.rewind()
        self._signal.notify()

    async def finish(self, *, saves: bool) -> None:
        """Seal, wait until the committee has passed every task, and fetch the state if `saves`."""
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
        blobs, pending = self._blobs, self.order(call)
        self.rewind()
        if pending:
            header = runs.log_header(self.lease, len(self.driver.worklog))
            log = await blobs.lend(header + runs.log_entry(call.data))
            try:
                if reason := await self.driver.confirm_refusal(pending.order):
                    return reason
            finally:
                blobs.let_go(log)
        raise PeerError("it rejected a call, and the verifiers do not bear that out")

    def show_evidence(self, verifier: str) -> tuple[Delivery, ...]:
        """Return the evidence, and serve the calls that it covers, since a cheat will not."""
        blobs, earlier = self._blobs, self._shown.get(verifier)
        self._shown[verifier] = log = self._log.copy() if self.has_open_task else None
        if log:
            blobs.hold(log)
        if earlier:
            blobs.let_go(earlier)
        return self.evidence

    def drop_evidence(self) -> None:
        """Stop serving what was shown, once the lease is closed."""
        for log in filter(None, self._shown.values()):
            self._blobs.let_go(log)

    def abandon(self) -> None:
        if self._open_order is not None:
            self._close_log()
        self._history.end()

    async def keep_confirming(self) -> None:
        """Confirm the tasks one by one, so that a committee that makes progress is never late."""
        while True:
            await self._signal.until(lambda: self._unconfirmed)
            await self._confirm(task := self._unconfirmed[0])
            self._history.confirm(self.lease, task.positions.stop)
            self._unconfirmed.popleft()
            self._signal.notify()

    async def keep_saving(self) -> None:
        """Fetch each state that is due as a snapshot, once the committee has passed its task."""
        blobs, spec = self._blobs, self._spec
        while True:
            await self._signal.until(lambda: self._to_save not in (None, *self._unconfirmed))
            task = self._to_save
            assert task is not None
            start, state = trio.current_time(), task.result.state
            blobs.hold(state)
            try:
                with trio.fail_after(spec.quiet_seconds):
                    await blobs.fetch(state, [self.driver.miner], "updates")
                rests_on = {**self._history.rests_on(self.lease), self.lease: task.units}
                self._history.save(StageSnapshot(state, task.positions.stop, rests_on))
            except trio.TooSlowError:
                raise PeerError(f"its state took over {spec.quiet_seconds} s to fetch") from None
            finally:
                blobs.let_go(state)
            self._context.tracker.note_traffic("poster", blobs.traffic)
            self._saved, self._saved_at = task.positions.stop, trio.current_time()
            self._to_save, self._save_seconds = None, self._saved_at - start
            self._signal.notify()

    def _close_log(self) -> range:
        """Give the history the open task's calls first, since the miner may never seal them."""
        self._open_order = None
        positions = range(self.sealed_position, self.position)
        units = self.driver.worklog.units + self._log.tally.units
        self._history.add(LoggedTask(self.lease, units, positions, self._log.finish()))
        return positions

    async def _confirm(self, task: _SealedTask) -> None:
        """Wait for the task to pass. A committee that holds the result is only slow."""
        with trio.move_on_after(self._spec.quiet_seconds):
            while not await self._is_held(task, passed=True):
                await self._is_held(task, passed=False)
                await trio.sleep(self._node.network.timing.poll)
            return
        raise DisputedError("the verifiers have not passed its work")

    async def _is_held(self, task: _SealedTask, *, passed: bool) -> bool:
        try:
            result, _ = await self.driver.collect(task.number, task.units, passed=passed)
        except PeerError as error:
            if passed:
                return False
            raise DisputedError(str(error)) from None
        if result.message != task.result:
            reason = "its miner showed the verifiers other replies"
            self._history.doubt(self.lease, task.positions.start, reason)
            raise PeerError("it gave the verifiers another result")
        return True
