"""Estimates how long work takes, and shares a round so that a slow miner does not hold it up."""

from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from math import ceil
from statistics import median

from market.protocol.spec import Spec

SAMPLES = 5
"""A miner's pace is the median of this many tasks, so one hiccup changes nothing."""
_LEAST_SAMPLES = 3
_SLOW = 1.5
"""Below this ratio of paces every shard does the same, and a job's result follows from its seed."""
_LEAST_SAVING_SECONDS = 0.1
_EFFICIENCY = 0.25
"""A speed comes from one wide layer, and training may reach only this share of it."""
_TASK_OVERHEAD_SECONDS = 0.5


def lease_seconds(spec: Spec, units: int, speed: int) -> float:
    """Estimate how long a lease takes, at the speed that its miner can give it."""
    computing = units * spec.effort / (_EFFICIENCY * max(1, speed))
    return computing + ceil(units / spec.task_units) * _TASK_OVERHEAD_SECONDS


def most_units(units: int) -> int:
    """Return the most that a fast miner is given, in a round of `units` for each shard."""
    return units + -(-units // 4)


def share_units(units: int, paces: Sequence[Sequence[float]], spare: Sequence[int]) -> list[int]:
    """Share a round of `units` for each shard so that the last miner finishes soonest.

    `paces` has each miner's latest seconds a unit. `spare` is how many units its lease holds beyond
    those that it will need. The total never changes, so neither does the number of samples.
    """
    equal = [units] * len(paces)
    known = {n: median(times) for n, times in enumerate(paces) if len(times) >= _LEAST_SAMPLES}
    if not known or max(known.values()) <= _SLOW * min(known.values()):
        return equal
    seconds = [known.get(shard, median(known.values())) for shard in range(len(paces))]
    limits = [min(most_units(units), units + max(room, 0)) for room in spare]
    # A cheat's bond makes up for its own units, so it must not be able to shed nearly all of them.
    least = -(-units // 3)
    shares = [least] * len(paces)
    finishing = [((least + 1) * pace, n) for n, pace in enumerate(seconds) if limits[n] > least]
    heapify(finishing)
    for _ in range(sum(equal) - sum(shares)):
        shard = heappop(finishing)[1]
        shares[shard] += 1
        if shares[shard] < limits[shard]:
            heappush(finishing, ((shares[shard] + 1) * seconds[shard], shard))
    slowest = max(share * pace for share, pace in zip(shares, seconds, strict=True))
    return shares if units * max(seconds) - slowest >= _LEAST_SAVING_SECONDS else equal
