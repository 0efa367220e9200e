"""Keeps what restores a shard: snapshots of its state, and the calls since the oldest.

A call's position is its number among those that were answered. A snapshot is safe once every lease
that it rests on is closed and the committee has opened it. Nothing before the newest safe one is
kept.
"""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import islice

from market.base.errors import PeerError
from market.base.record import Digest
from market.protocol.lease import Lease, LeaseState
from market.protocol.runs import read_log
from node.blobs.job_blobs import JobBlobs
from node.poster.stages.interface import FalseWork, ShardCall

Report = Callable[[FalseWork], None]
_NOTE = struct.Struct(">I32s")
"""A note holds a call's units, and the digest of the reply that its caller got."""


class FalseStartError(PeerError):
    """A lease's state is false through no fault of its miner."""


@dataclass(frozen=True)
class StageSnapshot:
    state: Digest | None
    position: int
    rests_on: Mapping[Digest, int]
    """The open leases that led to it, each with the units for which it must be found sound."""
    was_opened: bool = False
    """Whether verifiers have opened it in a later lease's first task. If not, it may be junk."""

    @property
    def is_safe(self) -> bool:
        return self.was_opened and not self.rests_on

    def falls_with(self, closed: Lease) -> bool:
        return self.rests_on.get(closed.id, 0) > closed.sound

    def without(self, closed: Lease) -> "StageSnapshot":
        return replace(self, rests_on={k: v for k, v in self.rests_on.items() if k != closed.id})


@dataclass(frozen=True)
class LoggedTask:
    lease: Digest
    units: int
    """The lease's units up to and including this task."""
    positions: range
    log: Digest


@dataclass
class _Span:
    """The replies that one lease gave the caller."""

    lease: Lease
    origin: StageSnapshot
    positions: range
    checked: int
    """The committee holds the replies before this position, or a replay gave them too."""
    doubted_from: int | None = None
    is_closed: bool = False

    @property
    def unchecked(self) -> range:
        stop = self.positions.stop if self.doubted_from is None else self.doubted_from
        return range(self.checked, stop)


class ShardHistory:
    def __init__(self, shard: int, blobs: JobBlobs, state: Digest | None, report: Report) -> None:
        self.answered = 0
        self._passed = 0
        """The committee has passed some lease's replies to the calls before this position."""
        self._report = report
        self._shard = shard
        self._blobs = blobs
        self._snapshots: list[StageSnapshot] = []
        self._tasks: list[LoggedTask] = []
        self._spans: dict[Digest, _Span] = {}
        self._notes = bytearray()
        self._unchecked: list[_Span] = []
        self.save(StageSnapshot(state, 0, {}, was_opened=True))

    @property
    def latest(self) -> StageSnapshot:
        return max(reversed(self._snapshots), key=lambda snapshot: snapshot.position)

    def begin(self, lease: Lease) -> StageSnapshot:
        """Register a new lease, and return the snapshot that it starts from."""
        start = self.answered
        self._spans[lease.id] = _Span(lease, self.latest, range(start, start), start)
        return self.latest

    def rests_on(self, lease: Digest) -> Mapping[Digest, int]:
        self.validate(lease)
        return self._spans[lease].origin.rests_on

    def validate(self, lease: Digest) -> None:
        """Raise if nothing more from `lease` can be used."""
        if (span := self._spans.get(lease)) is None or span.is_closed:
            raise PeerError("its lease is closed")
        if span.doubted_from is not None:
            raise FalseStartError("it started from a state that has failed its audit")

    def record(self, lease: Digest, units: int, reply: bytes) -> None:
        """Note a reply that the caller is given. `reply` is a digest, here and in `compare`."""
        self._notes += _NOTE.pack(units, reply)
        self.answered += 1
        self._spans[lease].positions = range(self._spans[lease].positions.start, self.answered)

    def confirm(self, lease: Digest, position: int) -> None:
        """Note that the committee has passed the very replies that `lease` sent, to `position`."""
        if (span := self._spans.get(lease)) is None:
            return
        span.checked, self._passed = max(span.checked, position), max(self._passed, position)
        if not span.origin.was_opened:
            origin, span.origin = span.origin, replace(span.origin, was_opened=True)
            self._snapshots = [span.origin if each == origin else each for each in self._snapshots]
            self._trim()

    def is_judged(self, position: int) -> bool:
        """Whether the committee has judged every reply that the caller got before `position`.

        Those of a lease that failed count once a replay gave them too, or once it is closed.
        """
        unchecked = (span.unchecked for span in self._spans.values() if not span.is_closed)
        return self._passed >= position and not any(r and r.start < position for r in unchecked)

    def compare(self, position: int, reply: bytes) -> None:
        """Check a call's first reply against the one that a replay has just given.

        A difference proves nothing if the calls since the snapshot met more than one arithmetic.
        """
        source = next(span for span in self._spans.values() if position in span.positions)
        if self._note(position)[1] == reply:
            source.checked += position == source.checked
        elif len({span.lease.bid.arithmetic for span in self._spans.values()}) == 1:
            self.doubt(source.lease.id, position, "another miner's replay gave other replies")

    def conclude(self) -> None:
        """Once every lease is closed, report the replies that no audit and no replay covers."""
        for span in (*self._unchecked, *self._spans.values()):
            if span.unchecked:
                reason = "their lease ended before they could be checked"
                miner, calls = span.lease.bid.miner, span.unchecked
                self._report(FalseWork(self._shard, miner, calls, reason, is_certain=False))

    def distrust_latest(self) -> None:
        """Drop the latest snapshot, which miners cannot open, if an earlier one is still kept."""
        if self.latest is not self._snapshots[0]:
            self._drop([self.latest])

    def doubt(self, lease: Digest, position: int, reason: str, miner: str | None = None) -> None:
        """Report the lease's replies from `position` on, but none of them twice."""
        if (span := self._spans.get(lease)) is None:
            return
        stop = span.positions.stop if span.doubted_from is None else span.doubted_from
        span.doubted_from = min(start := max(position, span.positions.start), stop)
        if start < stop:
            culprit = miner or span.lease.bid.miner
            self._report(FalseWork(self._shard, culprit, range(start, stop), reason))

    def add(self, task: LoggedTask) -> None:
        self._blobs.hold(task.log)
        self._tasks.append(task)

    def end(self) -> None:
        """Note that a lease is over. Calls whose replies were held back go to the next lease."""
        if self._tasks and (last := self._tasks[-1]).positions.stop > self.answered:
            self._tasks[-1] = replace(last, positions=range(last.positions.start, self.answered))

    def calls_from(self, position: int) -> list[ShardCall]:
        """Return at least one of the logged calls from `position` on. This blocks."""
        task = next(each for each in reversed(self._tasks) if position in each.positions)
        logged = read_log(self._blobs.store.read(task.log))
        calls = islice(logged, position - task.positions.start, len(task.positions))
        return [ShardCall(data, self._note(at)[0]) for at, data in enumerate(calls, position)]

    def save(self, snapshot: StageSnapshot) -> None:
        """Keep a snapshot, in place of an earlier one that rests on the same leases."""
        if snapshot.state:
            self._blobs.hold(snapshot.state)
        leases = snapshot.rests_on.keys()
        self._drop([each for each in self._snapshots if leases and each.rests_on.keys() == leases])
        self._snapshots.append(snapshot)

    def settle(self, lease: Lease) -> None:
        """Note that `lease` is closed. It may be another shard's, or known already."""
        if (span := self._spans.get(lease.id)) is None or span.is_closed:
            return
        span.is_closed = True
        miner = lease.bid.miner
        if lease.state is LeaseState.SLASHED:
            own = (each for each in self._tasks if each.lease == lease.id)
            sound = (each.positions.stop for each in own if each.units <= lease.sound)
            self.doubt(lease.id, max(sound, default=0), "the verifiers' replays caught its miner")
        for later in self._spans.values():
            if later.origin.falls_with(lease):
                self.doubt(later.lease.id, 0, "they came from a state that failed its audit", miner)
        self._drop([each for each in self._snapshots if each.falls_with(lease)])
        self._snapshots = [each.without(lease) for each in self._snapshots]
        for each in self._spans.values():
            each.origin = each.origin.without(lease)
        self._trim()

    def _trim(self) -> None:
        start = self._snapshots[0].position
        safe = (each for each in reversed(self._snapshots) if each.is_safe)
        base = max(safe, key=lambda snapshot: snapshot.position)
        others = [each for each in self._snapshots if each is not base]
        self._drop([each for each in others if each.position <= base.position])
        self._snapshots.sort(key=lambda snapshot: snapshot is not base)
        del self._notes[: (base.position - start) * _NOTE.size]
        for name, span in list(self._spans.items()):
            if span.is_closed and span.positions.stop <= base.position:
                del self._spans[name]
                if span.unchecked:
                    self._unchecked.append(span)
        for task in self._tasks:
            if task.lease not in self._spans:
                self._blobs.let_go(task.log)
        self._tasks = [each for each in self._tasks if each.lease in self._spans]

    def _drop(self, snapshots: list[StageSnapshot]) -> None:
        for snapshot in snapshots:
            self._snapshots.remove(snapshot)
            if snapshot.state:
                self._blobs.let_go(snapshot.state)

    def _note(self, position: int) -> tuple[int, bytes]:
        return _NOTE.unpack_from(self._notes, (position - self._snapshots[0].position) * _NOTE.size)
