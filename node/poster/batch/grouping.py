"""Cuts a job's inputs into the groups that are its tasks, and deals them to whoever is free."""

from collections.abc import Iterable, Sequence

from market.compute.batch.work import Work

_MOST_INPUTS = 128
_MOST_INPUT_BYTES = 4 << 20
_MOST_OUTPUT_BYTES = 16 << 20


def largest_group(work: Work, seconds: float) -> int:
    """Return how many inputs a slow machine runs in `seconds`, if each uses all that it may."""
    fitting = (seconds // work.longest_seconds, _MOST_OUTPUT_BYTES // work.output)
    return max(1, int(min(_MOST_INPUTS, *fitting)))


def cut_groups(sizes: Sequence[int], shards: int, most: int) -> list[tuple[int, ...]]:
    """Return groups of indices into `sizes`. The largest inputs go first, so that none ends last.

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
    """The groups that nobody is working on. Each shard's next is reserved, to be fetched early."""

    def __init__(self, units: Sequence[int], groups: Iterable[int]) -> None:
        self.units = 0
        self._sizes = units
        self._open: list[int] = []
        self._reserved: dict[int, int] = {}
        self.put_back(groups)

    def __len__(self) -> int:
        return len(self._open) + len(self._reserved)

    def put_back(self, groups: Iterable[int]) -> None:
        """Return groups to the backlog, ahead of the others."""
        returned = sorted(groups, reverse=True)
        self._open += returned
        self.units += sum(self._sizes[group] for group in returned)

    def take(self, shard: int) -> tuple[int, int | None]:
        """Return a group, and the shard's next one, which an idle shard may still take from it."""
        if shard in self._reserved:
            group = self._reserved.pop(shard)
        else:
            group = (
                self._open.pop() if self._open else self._reserved.pop(next(iter(self._reserved)))
            )
        self.units -= self._sizes[group]
        if self._open:
            self._reserved[shard] = self._open.pop()
        return group, self._reserved.get(shard)
