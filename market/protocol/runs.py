"""Treats a run of live calls as an ordinary task.

Its first input is the log of its calls, and its output is a transcript of their replies' digests.
Both name their lease and number, so no two tasks share either.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from blake3 import blake3

from market.base.blobs import CHUNK_BYTES, Manifest, ReadBlob
from market.base.errors import TaskError
from market.base.record import Digest
from market.protocol.task import Finished, Foreseeing, LiveRunner, Session, Task

MAX_RUN_CALLS = 4096
RUN_BYTES = 16 << 20
"""A task's log is at most this long, unless it has one call. A replay holds it in memory."""
MAX_STAGE_BLOBS = 512
MAX_CALL_BYTES = 1 << 30
"""This limits a call or a reply, which a node holds in memory."""
INLINE_BYTES = 1 << 20
"""A larger call or reply travels as a blob."""
CALLS_IN_FLIGHT = 4
MAX_REJECTIONS = 16
"""A miner leaves a lease after so many bad calls. Each costs it the session, and nobody pays."""
SEATING_TASKS = 3
"""A miner has this many task times to fetch and load its stage. A lease goes quiet in four."""
UPKEEP_SHARE = 1 / 60
"""Sealing may take this share of a stage's time, and so may snapshots."""
LEAST_BLOB_LIMIT = 1 << 20
"""A job's `max_blob_bytes` must hold the longest transcript."""

_LOG = b"tensorbid calls 1\n"
_TRANSCRIPT = b"tensorbid replies 1\n"
_HEADER_BYTES = len(_LOG) + 32 + 8
_LENGTH_BYTES = 4
_MOST_KEPT_SESSIONS = 64


def log_header(lease: Digest, number: int) -> bytes:
    return _LOG + bytes.fromhex(lease[2:]) + number.to_bytes(8)


def log_entry(call: bytes) -> bytes:
    return len(call).to_bytes(_LENGTH_BYTES) + call


def read_log(log: bytes) -> Iterator[bytes]:
    if not log.startswith(_LOG) or len(log) < _HEADER_BYTES:
        raise TaskError("the task's first input is not a log of calls")
    at = _HEADER_BYTES
    while at < len(log):
        start = at + _LENGTH_BYTES
        at = start + int.from_bytes(log[at:start])
        if at > len(log):
            raise TaskError("the log of calls is cut short")
        yield log[start:at]


def reply_digest(reply: bytes) -> bytes:
    return blake3(reply).digest()


def transcript(log: Digest, replies: Iterable[bytes]) -> bytes:
    """Return the transcript of a log, given the digests of its `replies`."""
    return b"".join((_TRANSCRIPT, bytes.fromhex(log[2:]), *replies))


class RunSecret:
    """A run's secret hashes its replies' own bytes, of which a transcript has only the digests."""

    def __init__(self) -> None:
        self._hasher = blake3(derive_key_context="tensorbid stage secret 1")

    def add(self, reply: bytes) -> None:
        self._hasher.update(len(reply).to_bytes(8)).update(reply)

    def digest(self) -> bytes:
        return self._hasher.digest()


@dataclass(frozen=True)
class Tally:
    """A tally gives a growing log's digest without hashing all of it again."""

    calls: int = 0
    units: int = 0
    size: int = 0
    _chunks: tuple[Digest, ...] = ()
    _last: blake3 = field(default_factory=blake3)

    @classmethod
    def start(cls, lease: Digest, number: int) -> Self:
        return cls()._with(log_header(lease, number))

    def with_call(self, call: bytes, units: int) -> Self:
        return replace(self._with(log_entry(call)), calls=self.calls + 1, units=self.units + units)

    @property
    def manifest(self) -> Manifest:
        last = ("0x" + self._last.hexdigest(),) if self.size % CHUNK_BYTES else ()
        return Manifest(size=self.size, chunks=self._chunks + last)

    def task(self, snapshot: Digest | None, blobs: Sequence[Digest]) -> Task:
        """Return the log's task. A lease starts with no state, so its first may name a snapshot."""
        log = self.manifest.digest
        if snapshot is None:
            return Task(units=self.units, inputs=(log, *blobs), parameters={})
        inputs = (log, snapshot, *blobs)
        return Task(units=self.units, inputs=inputs, parameters={"snapshot": snapshot})

    def _with(self, data: bytes) -> Self:
        size, chunks, last, rest = self.size, self._chunks, self._last.copy(), memoryview(data)
        while rest:
            part = rest[: CHUNK_BYTES - size % CHUNK_BYTES]
            last.update(part)
            size, rest = size + len(part), rest[len(part) :]
            if size % CHUNK_BYTES == 0:
                chunks, last = (*chunks, "0x" + last.hexdigest()), blake3()
        return replace(self, size=size, _chunks=chunks, _last=last)


def own_inputs(task: Task) -> tuple[Digest, ...]:
    """Return the task's log and any snapshot, which are of no use once its lease is closed."""
    return task.inputs[: 1 + ("snapshot" in task.parameters)]


def stage_blobs(task: Task) -> tuple[Digest, ...]:
    return task.inputs[len(own_inputs(task)) :]


class KeptSessions:
    """This keeps the session of each stage's last run, since opening one loads all its weights."""

    def __init__(self) -> None:
        self._sessions: dict[Hashable, tuple[bytes, Session]] = {}
        self._room, self._has_kept = _MOST_KEPT_SESSIONS, False

    def take(self, stage: Hashable, state: bytes | None) -> Session | None:
        """Return the stage's session if it is in this state, and in any case forget it."""
        left, session = self._sessions.pop(stage, (None, None))
        return session if state is not None and left == blake3(state).digest() else None

    def keep(self, stage: Hashable, state: bytes, session: Session) -> None:
        self._sessions[stage] = blake3(state).digest(), session
        self._has_kept = self._room > 0
        while len(self._sessions) > self._room:
            del self._sessions[next(iter(self._sessions))]

    def give_up(self) -> bool:
        """Keep none from now on, as memory is short. Return whether any was kept until now."""
        had_any = self._has_kept
        self._room, self._has_kept = 0, False
        self._sessions.clear()
        return had_any


class RunOfCalls:
    """This is the `Runner` of a live kind."""

    def __init__(
        self, live: LiveRunner, read_blob: ReadBlob, kept: KeptSessions | None = None
    ) -> None:
        self.inputs = live.inputs
        self.effort = live.effort
        self.open = live.open
        self._read, self._kept = read_blob, kept or KeptSessions()

    def run(self, task: Task, state: bytes | None, *, takes_shortcuts: bool = True) -> Finished:
        if not task.inputs:
            raise TaskError("the task has no log of calls")
        log, *snapshot = own_inputs(task)
        # Each blob is freed once it is used, so that what fitted in a live session fits here too.
        calls, stage = deque(read_log(self._read(log))), (self, stage_blobs(task))
        state = self._read(snapshot[0]) if snapshot and state is None else state
        session = self._kept.take(stage, state) or self.open(state)
        del state
        if takes_shortcuts and isinstance(session, Foreseeing):
            session.foresee(calls)
        replies, secret, left = [], RunSecret(), task.units
        while calls:
            reply, worth = session.answer(calls.popleft(), left)
            replies.append(reply_digest(reply))
            secret.add(reply)
            left -= worth
            del reply
        self._kept.keep(stage, state := session.state(), session)
        return Finished(transcript(log, replies), state, secret.digest())

    def screen(self, output: bytes) -> tuple[float, ...]:
        if not output.startswith(_TRANSCRIPT):
            raise TaskError("the output is not a transcript")
        return ()

    def distance(self, output: bytes, reference: bytes) -> float:
        """Return 0 or 1, since digests are either equal or wholly apart."""
        return float(output != reference)
