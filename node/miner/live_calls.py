"""Answers a lease's live calls from a session in the worker, and seals them into tasks."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Literal

import trio

from market.base.blobs import digest_of
from market.base.errors import PeerError, TaskError, TensorbidError, WorkerError
from market.base.record import Digest, Record
from market.protocol import runs
from market.protocol.attestation import attestation
from market.protocol.lease import Order, Worklog
from market.protocol.messages import FRESH_STATE
from market.protocol.signing import sign
from market.protocol.task import Computed
from market.protocol.wire import LiveCall, LiveReply, RunName, Sealed, Seat
from node.blobs.call_log import CallLog, log_path, write_at
from node.miner.lease import MinerLeaseDriver
from node.system.waiting import Signal, blocking
from node.worker.calls import Drop, Live, Open, Save
from node.worker.process import Product

log = logging.getLogger(__name__)

_MAX_WAITING = 2 * runs.CALLS_IN_FLIGHT
_SLOWER_CALLER = 4
"""A caller's time for a seal includes the network's, and it should be the one to ask to seal."""


class _Owed(Record):
    """This is the order for every call answered so far, and the size of the log that it covers."""

    version: Literal[1] = 1
    order: Order
    size: int


class LiveCallServer:
    """A result or an attestation is signed only for a session that has answered exactly the log.

    If there is any doubt of that, the task is run again from its state, as a verifier would.
    """

    def __init__(self, driver: MinerLeaseDriver) -> None:
        self._seal_seconds = 0.0
        """The last seal took this many seconds."""
        self.seat: Seat | None = None
        """The seat is set for as long as its stage takes up memory."""
        self.driver = driver
        self._blobs = driver.computer.blobs
        self._store = self._blobs.store
        self._computing = trio.Lock()
        self._lease = driver.worklog.lease.id
        self._spec = driver.worklog.spec
        self._log = self._new_log()
        self._secret = runs.RunSecret()
        """This hashes the log's replies. It is never stored, so a restart replays the calls."""
        self._journal = self._store.folder / f"{self._lease}.owed"
        self._owed = self._read_journal()
        self._is_seated = False
        """This is true once the seat's blobs are here and the committee agrees on the probe."""
        self._is_in_sync = False
        """This is true while the worker's session has answered exactly what the log holds."""
        self._run_started = 0.0
        self._replies: dict[Digest, LiveReply] = {}
        """The latest replies are kept by task, for a caller that asks again."""
        self._failed: deque[Digest] = deque(maxlen=_MAX_WAITING)
        self._held: list[Digest] = []
        self._kept: Digest | None = None
        self._rejections = 0
        self._waiting = 0
        self._signal = Signal()
        driver.seal_calls = self.finish
        if driver.worklog or self._owed:
            driver.leave("its session was lost in a restart")

    @property
    def _worklog(self) -> Worklog:
        return self.driver.worklog

    async def run(self) -> None:
        """Seal what a caller leaves open, and make sealed logs outlast a power cut."""
        flushed = len(self._worklog)
        while True:
            due = self._run_started + self._longest_run if self._owed else float("inf")
            if flushed < len(self._worklog):
                with suppress(OSError, TensorbidError):
                    task = self._worklog.deliveries[flushed].order.task
                    await blocking(self._store.flush, task.inputs[0])
                flushed += 1
            elif trio.current_time() >= due:
                async with self._computing:
                    await self._seal_or_give_up()
            else:
                with trio.move_on_at(due):
                    await self._signal.changed()

    async def take_seat(self, seat: Seat) -> None:
        if self._spec.max_blob_bytes < runs.LEAST_BLOB_LIMIT:
            raise PeerError("the job's limit on blobs is too small for a transcript")
        if self.seat not in (None, seat) or self.driver.is_leaving:
            raise PeerError("the lease has another seat, or the miner is leaving it")
        if self.seat is None:
            self.seat = seat
            if seat.snapshot:
                self._hold(seat.snapshot)
        with self._in_time(runs.SEATING_TASKS):
            await self._blobs.fetch_stage(seat.blobs, seat.snapshot, self.driver.sources)
            await self.driver.admit(None)
            async with self._computing:
                with self.driver.minding_memory():
                    await self._sync_session()
        self._is_seated = True

    async def call(self, call: LiveCall) -> LiveReply:
        task = call.order.assignment.message.task
        if self._waiting >= _MAX_WAITING:
            raise PeerError(f"over the limit of {runs.CALLS_IN_FLIGHT} calls at once")
        self._waiting += 1
        try:
            with self._in_time():
                return self._replies.get(task) or await self._take_turn(call, task)
        except TensorbidError:
            self._failed.append(task)
            raise
        finally:
            self._waiting -= 1
            self._signal.notify()

    async def seal_for(self, name: RunName) -> Sealed:
        with self._in_time():
            async with self._computing:
                if name.number == len(self._worklog):
                    await self._seal()
        if name.number >= len(self._worklog):
            raise PeerError("no call of that task was answered")
        result = self._worklog.deliveries[name.number].result
        if name.keeps_state:
            self._blobs.hold(result.message.state)
            self._keep(result.message.state)
        return Sealed(result=result, traffic=self._blobs.traffic)

    async def finish(self) -> None:
        """Seal the calls that have been answered, and end the session."""
        async with self._computing:
            await self._seal_or_give_up()
            await self._vacate()

    async def _seal_or_give_up(self) -> None:
        try:
            await self._seal()
        except TensorbidError as error:
            log.warning("Cannot seal the last calls of lease %.10s: %s", self._lease, error)
            self._owed = None
            self.driver.refuse_job(str(error))

    async def _vacate(self) -> None:
        """Give the worker its memory back."""
        seat, self.seat, self._is_in_sync = self.seat, None, False
        if seat is not None:
            with suppress(TensorbidError):
                await self._attend(Drop(session=self._lease))

    async def close(self) -> None:
        async with self._computing:
            await self._vacate()
        self._keep(None)
        for blob in (*self._held, *(each.blob for each in self._replies.values() if each.blob)):
            self._blobs.let_go(blob)
        self._blobs.forget(self._worklog.deliveries)
        for path in (self._journal, log_path(self._store, self._lease)):
            path.unlink(missing_ok=True)

    async def _take_turn(self, call: LiveCall, task: Digest) -> LiveReply:
        if not self._is_seated:
            raise PeerError("the miner holds no stage for the lease")
        limit = min(runs.MAX_CALL_BYTES, self.driver.slot.memory // 2)
        poster = self.driver.sources[0]
        lent = self._blobs.borrowing(call.blob, poster, limit) if call.blob else nullcontext()
        async with lent:
            await self._signal.until(lambda: call.after in (None, *self._replies, *self._failed))
            async with self._computing:
                if task not in self._replies:
                    data = await blocking(self._store.read, call.blob) if call.blob else call.data
                    await self._remember(call.order, await self._answer(call.order, data))
                return self._replies[task]

    async def _answer(self, order: Order, data: bytes) -> bytes:
        await self.driver.admit(order)
        tally = self._count(order, data)
        try:
            with self.driver.minding_memory():
                reply = await self._ask(data, tally.units - self._log.tally.units)
        except TaskError:
            self._rejections += 1
            if self._rejections >= runs.MAX_REJECTIONS:
                self.driver.leave("its caller sends too many bad calls")
            raise
        await self._log.add(data, tally, runs.reply_digest(reply))
        self._secret.add(reply)
        if self._owed is None:
            self._run_started = trio.current_time()
        self._owed, self._is_in_sync = _Owed(order=order, size=tally.size), True
        write_at(self._journal, 0, self._owed.encode() + b"\n")
        return reply

    def _count(self, order: Order, data: bytes) -> runs.Tally:
        """Return the log's tally with this call added, if the order pays for exactly that."""
        before = self._log.tally
        tally = before.with_call(data, order.task.units - before.units)
        snapshot = None if self._worklog else self._start_state
        if tally.units <= before.units or order.task != tally.task(snapshot, self._seat_blobs):
            raise PeerError("the order is not for the task's calls so far")
        if order.assignment.message.state != self._worklog.state:
            raise PeerError("the order does not start from the lease's last state")
        is_long = tally.calls > runs.MAX_RUN_CALLS or (
            tally.calls > 1 and tally.size > runs.RUN_BYTES
        )
        if is_long or tally.size > self._spec.max_blob_bytes:
            raise PeerError("the task's log would be too long")
        return tally

    async def _ask(self, data: bytes, units: int) -> bytes:
        if self._owed and not self._is_in_sync:
            raise PeerError("the task must be sealed first")
        # The second try is for a worker that was replaced between two tasks.
        for _ in range(1 if self._owed else 2):
            await self._sync_session()
            self._is_in_sync = False
            if (reply := await self.driver.answer(self._seat_blobs, data, units)) is not None:
                return reply
        raise WorkerError("the worker has lost the session")

    @property
    def _longest_run(self) -> float:
        """Return when to seal. An unsealed run may go unpaid, so only slow saves lengthen it."""
        usual = self.driver.node.network.timing.task
        seconds = max(usual, _SLOWER_CALLER * self._seal_seconds / runs.UPKEEP_SHARE)
        return min(seconds, self._spec.task_seconds)

    @property
    def _seat_blobs(self) -> tuple[Digest, ...]:
        return self.seat.blobs if self.seat else ()

    @property
    def _start_state(self) -> Digest | None:
        """Return the state that the current task starts from."""
        if self._worklog.state != FRESH_STATE:
            return self._worklog.state
        return self.seat.snapshot if self.seat else None

    async def _sync_session(self) -> None:
        if self.seat is None:
            raise PeerError("the miner has left the lease")
        if not self._is_in_sync and not self._owed:
            await self._attend(
                Open(session=self._lease, state=self._start_state), self._start_state
            )
            self._is_in_sync = True

    async def _seal(self) -> None:
        if (owed := self._owed) is None:
            return
        start, is_in_sync, self._is_in_sync = trio.current_time(), self._is_in_sync, False
        self._blobs.remember(owed.order.task)
        await self._store_log(owed)
        state = await self._save() if is_in_sync else None
        if state is None:
            computed = await self.driver.compute(owed.order)
        else:
            output = await blocking(self._store.write, self._log.transcript)
            computed = Computed(output, state, "0x" + self._secret.digest().hex())
        self._hold(computed.output)
        await self.driver.commit(owed.order, computed)
        self._owed, self._log, self._is_in_sync = None, self._new_log(), state is not None
        self._secret = runs.RunSecret()
        self._seal_seconds = 0 if state is None else trio.current_time() - start
        self._signal.notify()

    async def _store_log(self, owed: _Owed) -> None:
        if not (path := log_path(self._store, self._lease)).exists():
            return
        if self._log.tally.size == owed.size:
            self._log.finish()
            return
        # The log is from before a restart, so it is hashed again.
        with suppress(OSError):
            os.truncate(path, owed.size)
            await blocking(self._store.adopt, path)

    async def _save(self) -> Digest | None:
        try:
            return (await self._attend(Save(session=self._lease))).blobs.get("state")
        except (TaskError, WorkerError):
            return None

    async def _attend(self, action: Live, state: Digest | None = None) -> Product:
        blobs = (*self._seat_blobs, state) if state else self._seat_blobs
        return await self.driver.computer.attend(await self.driver.worker(), action, blobs)

    async def _remember(self, order: Order, reply: bytes) -> None:
        """Attest the log's replies, of which `reply` is the last, and keep it for its caller."""
        task, domain = order.assignment.message.task, self._worklog.domain
        claim = attestation(order, digest_of(self._log.transcript), domain)
        signature = sign(claim, self.driver.node.key, domain).signature
        if len(reply) <= runs.INLINE_BYTES:
            self._replies[task] = LiveReply(data=reply, signature=signature)
        else:
            blob = await self._blobs.lend(reply)
            self._replies[task] = LiveReply(blob=blob, signature=signature)
        if len(self._replies) > runs.CALLS_IN_FLIGHT:
            oldest = self._replies.pop(next(iter(self._replies)))
            if oldest.blob:
                self._blobs.let_go(oldest.blob)

    def _hold(self, blob: Digest) -> None:
        self._blobs.hold(blob)
        self._held.append(blob)

    def _keep(self, state: Digest | None) -> None:
        earlier, self._kept = self._kept, state
        if earlier:
            self._blobs.let_go(earlier)

    def _new_log(self) -> CallLog:
        return CallLog(self._store, self._lease, len(self._worklog))

    def _read_journal(self) -> _Owed | None:
        try:
            owed = _Owed.decode(self._journal.read_bytes().partition(b"\n")[0])
            self._worklog.validate_order(owed.order)
        except (OSError, PeerError):
            return None
        return owed

    @contextmanager
    def _in_time(self, tasks: int = 1) -> Iterator[None]:
        with trio.move_on_after(seconds := tasks * self._spec.task_seconds) as scope:
            yield
        if scope.cancelled_caught:
            raise PeerError(f"it took the miner over {seconds} s")
