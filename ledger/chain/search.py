"""Finds the blocks in which some of the chain's state changed, without reading those between."""

from collections.abc import Callable, Iterator
from functools import cache


def changes(read: Callable[[int], object], first: int, last: int) -> Iterator[int]:
    """Yield blocks from `last` back to `first` in which `read` differs from the block before.

    A change is missed if it is undone before the next block that is read, so only a value that
    never returns to an earlier one shows them all. Each takes about two reads for every doubling
    of its age. The newest blocks are read first, since many endpoints keep no older state.
    """
    value = cache(read)

    def between(before: int, after: int) -> Iterator[int]:
        if value(after) == value(before):
            return
        if after == before + 1:
            yield after
        else:
            middle = (before + after) // 2
            yield from between(middle, after)
            yield from between(before, middle)

    floor, step = max(0, first - 1), 8
    while last > floor:
        yield from between(before := max(floor, last - step), last)
        last, step = before, 4 * step
