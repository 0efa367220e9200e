"""The first rank takes the node's calls, and the others follow it through each task.

All run one `Trainer` in step. What it reads, the first rank reads and passes on, so the others
need no files.
"""

import sys
import time
from functools import lru_cache
from pathlib import Path
from typing import NoReturn

import numpy as np
from blake3 import blake3

from market.base.blobs import ReadBlob
from market.base.record import Digest, Record
from market.compute.program.devices import open_machine
from market.compute.training.trainer import Trainer
from market.protocol.kinds import TRAINING
from market.protocol.rigs import Pace
from market.protocol.task import Finished
from node.system.cores import count_cores
from node.worker.calls import (
    RANKS_USED,
    Answer,
    Anticipate,
    Formed,
    Measure,
    Ready,
    RigPlace,
    Run,
    WorkerCall,
)
from node.worker.dispatch import Dispatcher
from node.worker.rig.group import Introduce, LostRankError, RankGroup

_KEPT_JOBS = 4
_TIMED_FLOATS = 1 << 20
_TIMINGS = 4


class _SharedTask(Record):
    work: Digest
    run: Run


class _Build(Record):
    """All ranks must have the same class and code. Their devices and speeds may differ."""

    arithmetic: str
    code: str
    speed: int


class Rank:
    def __init__(self, place: RigPlace, device: str, own: Ready, introduce: Introduce) -> None:
        """Meet the other ranks, or raise `LostRankError`."""
        self.is_first = place.rank == 0
        self._place = place
        self._device = device
        self._group = RankGroup(place, device, introduce)
        self.ready = Formed(**dict(own), pace=self._measure(own))
        self._is_whole = True
        self._read: ReadBlob = lambda _: b""
        self._trainer = lru_cache(_KEPT_JOBS)(self._build)

    def follow(self) -> NoReturn:
        """Follow the first rank until any failure. If the task is at fault, it finds that alone."""
        while True:
            task = _SharedTask.decode(self._group.share(b""))
            self._trainer(task.work).advance(task.run.task, self._state(task.run), self._group)

    def lead(self, trainer: Trainer, work: Digest, read: ReadBlob, run: Run) -> Finished | None:
        """Return the finished task, or None if the first rank is to compute it alone."""
        split = trainer.split(run.task) if self._is_whole else None
        if split is None or not self.ready.gains(split, self._place.min_gain):
            return None
        self._read, self._is_whole = read, False
        try:
            self._group.begin()
            self._group.share(_SharedTask(work=work, run=run).encode())
            result = self._trainer(work).run(run.task, self._state(run), self._group)
            self._is_whole = True
        except (LostRankError, MemoryError):
            return None
        finally:
            if not self._is_whole:
                self._group.disband()
                self._trainer.cache_clear()
        return result

    def _state(self, run: Run) -> bytes | None:
        return self._pass_on(run.state) if run.state else None

    def _build(self, work: Digest) -> Trainer:
        return Trainer(self._pass_on(work), self._pass_on, self._device)

    def _pass_on(self, blob: Digest) -> bytes:
        return self._group.share(self._read(blob))

    def _measure(self, own: Ready) -> Pace:
        """Measure the pace. This also makes all connections and threads, before the sandbox."""
        place, group = self._place, self._group
        crowding = max(place.neighbours / count_cores(), 1)
        build = _Build(arithmetic=own.arithmetic, code=_code(), speed=int(own.speed / crowding))
        builds = [_Build.decode(group.share(build.encode(), rank)) for rank in range(place.ranks)]
        latency, large = (self._time_exchange(size) for size in (place.ranks, _TIMED_FLOATS))
        for number, other in enumerate(builds * self.is_first):
            if other.arithmetic != build.arithmetic:
                raise LostRankError(f"rank {number} computes with {other.arithmetic}, unlike it")
            if other.code != build.code:
                raise LostRankError(f"rank {number} has another release of Tensorbid")
        return Pace(
            ranks=place.ranks,
            speed=min(each.speed for each in builds),
            latency=latency,
            byte_seconds=max(large - latency, 0) / (4 * _TIMED_FLOATS),
        )

    def _time_exchange(self, size: int) -> float:
        """Return the seconds of one exchange, which is half of a sum with one wave."""
        machine = open_machine(self._device)
        vector, seconds = machine.put(np.zeros(size, np.float32)), []
        for _ in range(_TIMINGS):
            start = time.perf_counter()
            machine.get(self._group.add_up(lambda _: vector, self._place.ranks, size)[:1])
            seconds.append(time.perf_counter() - start)
        return min(seconds) / 2


class Leader(Dispatcher):
    def __init__(self, folder: Path, device: str, rank: Rank) -> None:
        super().__init__(folder, device)
        self._rank = rank

    def _perform(self, call: WorkerCall) -> Answer:
        if isinstance(call.action, Anticipate):
            return Answer()  # The other ranks would not have those steps.
        if call.kind != TRAINING or not isinstance(action := call.action, Run):
            return super()._perform(call)
        # Whatever one process would refuse at once is refused before the others hear of it.
        super()._perform(call.model_copy(update={"action": Measure(task=action.task)}))
        trainer = self._runner(call.kind, call.work)
        result = self._rank.lead(trainer, call.work, self._read, action)
        if result is None:
            return super()._perform(call)
        return self._hand_over(result, **{RANKS_USED: self._rank.ready.pace.ranks})


def _code() -> str:
    """Hash the code by which ranks keep in step, since a version's number may outlive a change."""
    hasher = blake3()
    for package in ("market.compute.training", "node.worker.rig"):
        for file in sorted(Path(sys.modules[package].__path__[0]).glob("*.py")):
            hasher.update(file.read_bytes())
    return hasher.hexdigest(8)
