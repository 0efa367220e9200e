"""A plan is the array of words that the kernels run. `kernels.h` describes its addresses."""

from array import array
from bisect import bisect_left
from collections.abc import Hashable, Iterable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from market.compute.program.machines.economy import ELEMENT_BYTES
from market.compute.program.primitives import Shape, Type

NOWHERE, ABSOLUTE, ARENA, SCRATCH, FIRST_BUFFER = range(-1, 4)
"""These are the bases of addresses. The caller's buffers have one each, from the last on."""
ALIGNMENT = 64


class StepKind(IntEnum):
    LOOP, PRODUCT, PACK, SORT, CLEAR = range(5)


class Address(NamedTuple):
    base: int
    offset: int = 0

    def plus(self, elements: int, kind: Type) -> "Address":
        return Address(self.base, self.offset + elements * ELEMENT_BYTES[kind])


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Plan:
    def __init__(self) -> None:
        self.words = array("q")
        self.steps = array("q")
        self.arena_bytes = 0
        """The values that are alive at one time fit in an arena of this size."""
        self.scratch_bytes = 0
        """Each thread needs this many bytes of its own, beside the arena."""
        self._tables: dict[Hashable, int] = {}
        self._gaps: list[tuple[int, int]] = []
        self._sizes: dict[int, int] = {}

    def add_step(self, kind: StepKind, words: Iterable[int]) -> None:
        self.steps.extend((kind, self.add_words(words)))

    def add_words(self, words: Iterable[int]) -> int:
        """Append words, and return their position."""
        position = len(self.words)
        self.words.extend(words)
        return position

    def add_table(self, words: Shape) -> int:
        if words not in self._tables:
            self._tables[words] = self.add_words(words)
        return self._tables[words]

    def add_offsets(self, shape: Shape, strides: Shape, length: int | None = None) -> int:
        """Add the offset of each element of a view, cut or filled with zeros to any `length`."""
        key = shape, strides, length
        if key not in self._tables:
            offsets = np.zeros((), np.int64)
            for size, stride in zip(shape, strides, strict=True):
                offsets = np.add.outer(offsets, np.arange(size) * stride)
            self._tables[key] = len(self.words)
            self.words.frombytes(offsets.reshape(-1)[:length].tobytes())
            self.words.frombytes(bytes(8 * max((length or 0) - offsets.size, 0)))
        return self._tables[key]

    def scratch(self, size: int, offset: int = 0) -> Address:
        self.scratch_bytes = max(self.scratch_bytes, rounded_up(offset + size, ALIGNMENT))
        return Address(SCRATCH, offset)

    def allocate(self, size: int) -> Address:
        """Take the smallest gap of the arena that has room, or else grow the arena."""
        size = rounded_up(size, ALIGNMENT)
        fitting = [
            (stop - start, n) for n, (start, stop) in enumerate(self._gaps) if stop - start >= size
        ]
        if fitting:
            place = min(fitting)[1]
            start, stop = self._gaps[place]
            self._gaps[place : place + 1] = [(start + size, stop)] * (start + size < stop)
        else:
            is_open_ended = self._gaps and self._gaps[-1][1] == self.arena_bytes
            start = self._gaps.pop()[0] if is_open_ended else self.arena_bytes
            self.arena_bytes = start + size
        self._sizes[start] = size
        return Address(ARENA, start)

    def release(self, address: Address) -> None:
        start, gaps = address.offset, self._gaps
        stop = start + self._sizes.pop(start)
        first = last = bisect_left(gaps, (start, stop))
        if last < len(gaps) and gaps[last][0] == stop:
            stop, last = gaps[last][1], last + 1
        if first and gaps[first - 1][1] == start:
            start, first = gaps[first - 1][0], first - 1
        gaps[first:last] = [(start, stop)]
