"""How long a job will take, from what its rehearsal took on this machine."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import psutil

from market.compute.training.plan import Training
from market.protocol.auction import Prospect
from node.poster.records.prepared import Prepared

TASK_OVERHEAD_SECONDS = 0.15
"""Signing, delivering and collecting a round's results take this long on fast links."""
# The slowdown is bounded, since a speed is the miner's own claim from one small matrix product.
_LEAST_SLOWDOWN = 0.5
_MOST_SLOWDOWN = 4.0


@dataclass(frozen=True)
class Durations:
    """How long the parts of a job take on this machine, in seconds."""

    shard: float
    """The time for all of one shard's computing, on one thread."""
    overhead: float
    """The time that a faster miner does not shorten."""
    local: float
    """The time for the same work on this machine, with no market."""

    @classmethod
    def of(cls, prepared: Prepared, training: Training) -> Self:
        rounds = len(training.rounds)
        first_task = len(training.rounds[0]) * prepared.step_seconds + prepared.round_seconds
        # The first round waits while a verifier replays its tasks, one after the other.
        first_audits = prepared.start_seconds + training.shards * first_task
        return cls(
            shard=training.steps * prepared.step_seconds + rounds * prepared.round_seconds,
            overhead=prepared.start_seconds + first_audits + rounds * TASK_OVERHEAD_SECONDS,
            local=prepared.local_seconds,
        )

    @property
    def on_equals(self) -> float:
        """The job's time if each shard has a miner as fast as this machine."""
        return self.overhead + self.shard

    def on_miners(self, miners: Sequence[Prospect], own_speed: int | None) -> float:
        """Return the job's time. Rounds wait for the last miner, which runs its shards in turn."""
        loads = (shards * _slowdown(own_speed, m.speed) for m, shards in Counter(miners).items())
        return self.overhead + self.shard * max(loads)


def count_cores() -> int:
    return psutil.cpu_count(logical=False) or 1


def measure_own_speed() -> int:
    """Measure this machine's speed in the way that a miner's worker does."""
    from node.poster.models.rehearsal import one_thread
    from node.worker.arithmetic import measure_speed

    with one_thread():
        return measure_speed("cpu")


def _slowdown(own_speed: int | None, claimed: int) -> float:
    if own_speed is None:
        return 1
    return min(_MOST_SLOWDOWN, max(_LEAST_SLOWDOWN, own_speed / max(1, claimed)))
