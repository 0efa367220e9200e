"""Decides which miner holds which stage, so that none holds more than its memory."""

from collections import Counter
from collections.abc import Mapping

_MAX_TRIES = 20_000


def seat_stages(
    needs: Mapping[int, int], rooms: Mapping[str, int], burdens: Mapping[str, int]
) -> dict[int, str] | None:
    """Return a miner for each shard in `needs`, or None if no way is found.

    `rooms` has each miner's free bytes, the best bidder first. Less burdened miners come before
    that, and a seat adds one to a burden, since stages on one machine take turns.
    """
    shards = sorted(needs, key=lambda shard: -needs[shard])
    free, loads, seats = dict(rooms), Counter(burdens), dict[int, str]()
    tries = iter(range(_MAX_TRIES))

    def fill(index: int) -> bool:
        if index == len(shards):
            return True
        need, tried = needs[shards[index]], set[int]()
        for miner in sorted(free, key=loads.__getitem__):
            # A miner with the same room as one that did not work out would not work either.
            if free[miner] < need or free[miner] in tried or next(tries, None) is None:
                continue
            tried.add(free[miner])
            seats[shards[index]] = miner
            free[miner], loads[miner] = free[miner] - need, loads[miner] + 1
            if fill(index + 1):
                return True
            free[miner], loads[miner] = free[miner] + need, loads[miner] - 1
        return False

    return seats if fill(0) else None
