"""Choose the rows that each step trains on.

A shard reads its rows as an endless stream. Each epoch visits its chunks in a new order and each
chunk's rows in a new order, so a task needs few chunks and a batch may cross an epoch's end.
Orders come from BLAKE3, so they do not depend on any library's random numbers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from blake3 import blake3
from pydantic import Field

from market.base.record import Digest, Record
from market.compute.program.tensors import Array, Arrays, TensorSpec

MAX_CHUNKS = 4000
"""One shard has at most this many chunks, so that a task can name all of them."""
MAX_CHUNK_ROWS = 1 << 24


class Chunk(Record):
    digest: Digest
    rows: Annotated[int, Field(ge=1, le=MAX_CHUNK_ROWS)]


def with_rows(columns: Iterable[TensorSpec], rows: int) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(name=c.name, dtype=c.dtype, shape=(rows, *c.shape)) for c in columns)


def random_words(count: int, *key: int | str, start: int = 0) -> Array:
    text = "/".join(str(part) for part in key).encode()
    hasher = blake3(text, derive_key_context="tensorbid order 1")
    return np.frombuffer(hasher.digest(length=8 * count, seek=8 * start), "<u8")


def permutation(count: int, *key: int | str) -> Array:
    return np.argsort(random_words(count, *key), kind="stable")


def joined(pieces: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def count_rows(rows: Arrays) -> int:
    return len(next(iter(rows.values())))


def cut(rows: Arrays, size: int) -> Iterator[Arrays]:
    for start in range(0, count_rows(rows), size):
        yield {name: array[start : start + size] for name, array in rows.items()}


@dataclass(frozen=True)
class Stream:
    """A stream gives one shard's batches and random seeds."""

    key: str
    chunks: tuple[Chunk, ...]
    batch_size: int
    """One step reads this many rows."""

    def seed(self, step: int) -> int:
        return int(random_words(1, self.key, "step", step)[0]) >> 1

    def digests(self, steps: range) -> tuple[Digest, ...]:
        """Return the digests of the chunks that `steps` read."""
        if len(steps) * self.batch_size >= 2 * sum(chunk.rows for chunk in self.chunks):
            numbers = set(range(len(self.chunks)))
        else:
            numbers = {number for _, number, _ in self._visits(steps)}
        return tuple(sorted({self.chunks[number].digest for number in numbers}))

    def batches(self, steps: range, load: Callable[[Chunk], Arrays]) -> Iterator[Arrays]:
        pieces: list[Arrays] = []
        missing = self.batch_size
        for epoch, number, part in self._visits(steps):
            chunk = self.chunks[number]
            arrays = load(chunk)
            rows = permutation(chunk.rows, self.key, "rows", epoch, number)[part]
            while len(rows):
                taken, rows = rows[:missing], rows[missing:]
                pieces.append({name: array[taken] for name, array in arrays.items()})
                missing -= len(taken)
                if not missing:
                    yield joined(pieces)
                    pieces, missing = [], self.batch_size

    def _visits(self, steps: range) -> Iterator[tuple[int, int, slice]]:
        """Yield each epoch, chunk number and slice of shuffled rows, in reading order."""
        start, stop = steps.start * self.batch_size, steps.stop * self.batch_size
        rows = sum(chunk.rows for chunk in self.chunks)
        for epoch in range(start // rows, -(-stop // rows)):
            position = epoch * rows
            for number in permutation(len(self.chunks), self.key, "chunks", epoch).tolist():
                end = position + self.chunks[number].rows
                if start < end and position < stop:
                    yield epoch, number, slice(max(start - position, 0), min(stop, end) - position)
                position = end
