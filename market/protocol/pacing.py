"""Shares a round's work so that a slow miner does not hold up the rest."""

from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from statistics import median

SAMPLES = 5
"""A miner's pace is the median of this many tasks, so one hiccup changes nothing."""
_LEAST_SAMPLES = 3
_SLOW = 1.5
"""Below this ratio of paces every shard does the same, and a job's result follows from its seed."""
_LEAST_SAVING_SECONDS = 0.1


def most_units(units: int) -> int:
    """The most that a fast miner is given, in a round of `units` a shard."""
    return units + -(-units // 4)


def share_units(units: int, paces: Sequence[Sequence[float]], spare: Sequence[int]) -> list[int]:
    """Each shard's part of `units` a shard, such that the last miner finishes soonest.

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
