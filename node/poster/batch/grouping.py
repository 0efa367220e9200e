"""Cuts a job's inputs into the groups that are its tasks, and deals them to whoever is free."""

from collections.abc import Iterable, Sequence

from market.compute.batch.work import Work

_MOST_INPUTS = 128
_MOST_INPUT_BYTES = 4 << 20
_MOST_OUTPUT_BYTES = 16 << 20


def largest_group(work: Work, seconds: float) -> int:
    """It takes at most `seconds` on a slow machine, even if each input uses all that it may."""
    fitting = (seconds // work.longest_seconds, _MOST_OUTPUT_BYTES // work.output)
    return max(1, int(min(_MOST_INPUTS, *fitting)))


def cut_groups(sizes: Sequence[int], shards: int, most: int) -> list[tuple[int, ...]]:
    """Each group holds indices of `sizes`. The largest inputs go first, so that none ends last.

    Groups start small, since a lease's early tasks are the likeliest to be replayed. They end
    small, so that the miners finish together.
    """
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    groups, start = [], 0
    while start < len(order):
        count = min(most, 1 + start // shards, (len(order) - start) // (3 * shards))
        count = max(1, min(count, _MOST_INPUT_BYTES // max(1, sizes[order[start]])))
        groups.append(tuple(order[start : start + count]))
        start += count
    return groups


class Backlog:
    """The groups that nobody is working on. Each shard's next is set aside, to be fetched early."""

    def __init__(self, units: Sequence[int], groups: Iterable[int]) -> None:
        self.units = 0
        self._sizes = units
        self._open: list[int] = []
        self._aside: dict[int, int] = {}
        self.put_back(groups)

    def __len__(self) -> int:
        return len(self._open) + len(self._aside)

    def put_back(self, groups: Iterable[int]) -> None:
        """They come first."""
        returned = sorted(groups, reverse=True)
        self._open += returned
        self.units += sum(self._sizes[group] for group in returned)

    def take(self, shard: int) -> tuple[int, int | None]:
        """A group, and the one that the shard will get next unless another runs out first."""
        if shard in self._aside:
            group = self._aside.pop(shard)
        else:
            group = self._open.pop() if self._open else self._aside.pop(next(iter(self._aside)))
        self.units -= self._sizes[group]
        if self._open:
            self._aside[shard] = self._open.pop()
        return group, self._aside.get(shard)
