"""Turn a job's examples into each shard's shuffled chunks, and the rows that are held out."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from market.base.blobs import WriteBlob
from market.base.errors import InputError
from market.compute.program.tensors import Array, Arrays, TensorSpec, pack
from market.compute.training import batches
from market.compute.training.columns import IGNORED_LABEL, LABEL, MASK, TOKENS
from market.settings.jobfile import TrainSection
from node.poster.data.examples import BLOCK_BYTES, Examples
from node.poster.data.fitting import TableExamples
from node.poster.data.items import RandomExamples
from node.poster.records.model_folder import SPLIT_ORDER

_KEY = ".key"
_KEYS_AT_ONCE = 1 << 20
CHUNK_BYTES = 1_000_000
_LEAST_CHUNK_BYTES, _STEPS_IN_A_CHUNK = 64_000, 4
"""A replay fetches each chunk that its task touches, so a shard's chunks hold only a few steps."""
HELD_OUT_SHARE = 0.2
HELD_OUT_ROWS = (100, 10_000)
"""Within these limits, a quarter of one shard's rows are held out, which keeps scoring cheap."""
SAMPLE_BYTES = 32 << 20
_MOST_FIELDS = 32
"""In a row of up to this many numbers, each may be an index into a table of its own."""
MOST_DRAWN_BYTES = 2 << 30
MOST_DRAWN_ROWS = 2_000_000
"""A random dataset is drawn in advance for every epoch, within these two limits."""


@dataclass(frozen=True)
class Dataset:
    source: Examples
    held_out: Examples
    """These are shuffled too, so that the first rows are a fair sample."""
    shards: tuple[tuple[batches.Chunk, ...], ...]
    first_chunk: bytes
    sample: Arrays
    """These are the first of the shuffled rows that are trained on."""
    extremes: Arrays
    """These rows hold the least and the greatest of each kind of number that may be an index."""
    draws: int
    """The shards hold each row this many times. Only a random dataset is drawn more than once."""

    @property
    def rows(self) -> int:
        """One epoch has this many rows."""
        return sum(chunk.rows for chunks in self.shards for chunk in chunks) // self.draws

    @property
    def is_categorical(self) -> bool:
        return TOKENS in self.sample or self.sample.get(LABEL, np.zeros(0)).dtype == np.int64

    @property
    def classes(self) -> int:
        labels = self.extremes[TOKENS if TOKENS in self.sample else LABEL]
        return max(int(labels.max()) + 1, len(self.source.classes or ()))

    def batch(self, size: int, start: Arrays | None = None) -> Arrays:
        """Return exactly `size` rows of `start`, or of the sample, repeating them if need be."""
        rows = start or self.sample
        return {name: array[np.arange(size) % len(array)] for name, array in rows.items()}

    def mean_and_std(self, column: str, *, each: bool) -> tuple[Array, Array]:
        """Measure `each` feature, or all together. A constant gets a standard deviation of one."""
        values, axis = self.sample[column], 0 if each else None
        mean = np.asarray(values.mean(axis, dtype=np.float64), np.float32)
        squares = sum(
            np.square(part - mean, dtype=np.float64).sum(axis)
            for part in np.array_split(values, 16)
        )
        std = np.asarray(np.sqrt(squares / (values.size // mean.size)), np.float32)
        return mean, np.where(std > 0, std, np.float32(1))


class RowQueue:
    """This hands out the rows of a stream of blocks, any number at a time."""

    def __init__(self, blocks: Iterator[Arrays]) -> None:
        self._blocks = blocks
        self._rest: Arrays = {}

    def take(self, count: int) -> Arrays:
        pieces = []
        while count:
            if not self._rest or not batches.count_rows(self._rest):
                self._rest = next(self._blocks)
            pieces.append({name: array[:count] for name, array in self._rest.items()})
            self._rest = {name: array[count:] for name, array in self._rest.items()}
            count -= batches.count_rows(pieces[-1])
        return batches.joined(pieces)


def write_dataset(
    source: Examples,
    held_out: Examples | None,
    train: TrainSection,
    write_blob: WriteBlob,
    scratch: Path,
    *,
    held: int | None = None,
    chunk_bytes: int | None = None,
) -> Dataset:
    """Shuffle the rows, since files often come sorted, and hold some out if none are given.

    A table's recipe is then learnt again, from the rows that are trained on.
    `held` fixes how many, so that a job which goes on for more steps holds out the same rows.
    """
    held = 0 if held_out else held or count_held(source.count, train)
    if (trained_rows := source.count - held) < train.shards:
        raise InputError(
            f"The data has too few rows to train on ({trained_rows}, after any are held out) "
            f"to give each of {train.shards} shards one. Lower [train] shards, or add rows."
        )
    if isinstance(source, TableExamples) and held:
        source = source.fitted_without(held_out_rows(source.count, held, train.seed))
    draws = _count_draws(source, trained_rows, train)
    queue = RowQueue(shuffled(source, train.seed, scratch))
    if held_out:
        unshuffled = held_out
        held_out = replace(held_out, blocks=partial(shuffled, held_out, train.seed, scratch))
    else:
        unshuffled = held_out = _hold_out(queue, held, source.columns, scratch)
    if isinstance(source, RandomExamples) and draws > 1:
        trained = batches.permutation(source.count, train.seed, SPLIT_ORDER)[
            held:
        ]  # `shuffled` has this order.
        queue = RowQueue(shuffled(source.redraw(np.tile(trained, draws)), train.seed, scratch))
    writer = _ChunkWriter()
    shards, step = [], train.batch_size * train.accumulate * sum(c.bytes for c in source.columns)
    size = chunk_bytes or min(max(_STEPS_IN_A_CHUNK * step, _LEAST_CHUNK_BYTES), CHUNK_BYTES)
    for rows in _shares(trained_rows * draws, train.shards):
        count = min(-(-rows // rows_in_a_chunk(source.columns, size)), batches.MAX_CHUNKS)
        shards.append(tuple(writer.write(queue.take(n), write_blob) for n in _shares(rows, count)))
    for block in unshuffled.blocks():
        writer.note_extremes(block)
    sample, extremes = batches.joined(writer.sample), writer.extremes
    return Dataset(source, held_out, tuple(shards), writer.first_chunk, sample, extremes, draws)


def held_out_rows(count: int, held: int, seed: int) -> Array:
    """Return the numbers of the first `held` rows that `shuffled` yields, in that order."""
    rows, keys = np.zeros(0, np.int64), np.zeros(0, np.uint64)
    for start in range(0, count, _KEYS_AT_ONCE):
        size = min(_KEYS_AT_ONCE, count - start)
        rows = np.concatenate([rows, np.arange(start, start + size)])
        keys = np.concatenate([keys, batches.random_words(size, seed, SPLIT_ORDER, start=start)])
        first = np.argsort(keys, kind="stable")[:held]
        rows, keys = rows[first], keys[first]
    return rows


def rows_in_a_chunk(columns: tuple[TensorSpec, ...], size: int = CHUNK_BYTES) -> int:
    return min(max(size // sum(column.bytes for column in columns), 1), batches.MAX_CHUNK_ROWS)


def count_held(rows: int, train: TrainSection) -> int:
    least, most = HELD_OUT_ROWS
    seen = train.count_steps(rows) * train.batch_size * train.accumulate
    return max(min(int(rows * HELD_OUT_SHARE), max(seen // 4, least), most), 1)


def _count_draws(source: Examples, rows: int, train: TrainSection) -> int:
    """Return enough draws of the `rows` that are trained on for every step to have fresh ones."""
    if not isinstance(source, RandomExamples):
        return 1
    seen = train.count_steps(rows) * train.shards * train.batch_size * train.accumulate
    draws = -(-seen // rows)
    row_bytes = sum(column.bytes for column in source.columns)
    most = max(min(MOST_DRAWN_BYTES // row_bytes, MOST_DRAWN_ROWS) // rows, 1)
    # The last step may reach a little past the last epoch, which is no reason to refuse.
    if (train.epochs or draws) > most:
        raise InputError(
            "The dataset gives other values each time that it is read, as a random transform does. "
            f"Fresh draws for {draws:,} epochs would be {draws * rows:,} rows and "
            f"{draws * rows * row_bytes / 2**30:,.1f} GiB, and the limit is {MOST_DRAWN_ROWS:,} "
            f"rows and {MOST_DRAWN_BYTES >> 30} GiB. Remove the transform, and pass crop=4 and "
            "flip=True or draw with torch.rand in forward while self.training. Or give "
            f"epochs={most} and no steps."
        )
    return min(draws, most)


def _shares(total: int, parts: int) -> list[int]:
    return [total // parts + (number < total % parts) for number in range(parts)]


def _hold_out(
    queue: RowQueue, count: int, columns: tuple[TensorSpec, ...], scratch: Path
) -> Examples:
    sizes = _shares(count, -(-count // rows_in_a_chunk(columns)))
    files = [scratch / f"held-out-{number}.npz" for number in range(len(sizes))]
    for file, size in zip(files, sizes, strict=True):
        np.savez(file, *queue.take(size).values())

    def blocks() -> Iterator[Arrays]:
        for file in files:
            with np.load(file) as arrays:
                yield {c.name: array for c, array in zip(columns, arrays.values(), strict=True)}

    return Examples(count, columns, blocks)


class _ChunkWriter:
    """This writes chunks, and keeps the rows that a model is sized from and tried on."""

    def __init__(self) -> None:
        self.first_chunk = b""
        self.sample: list[Arrays] = []
        self.extremes: Arrays = {}
        self._sampled = 0

    def write(self, rows: Arrays, write_blob: WriteBlob) -> batches.Chunk:
        blob = pack("chunk", rows)
        self.first_chunk = self.first_chunk or blob
        if self._sampled < SAMPLE_BYTES:
            self.sample.append(rows)
            self._sampled += len(blob)
        self.note_extremes(rows)
        return batches.Chunk(digest=write_blob(blob), rows=batches.count_rows(rows))

    def note_extremes(self, rows: Arrays) -> None:
        if chosen := _extreme_rows(rows):
            found = {name: array[chosen] for name, array in rows.items()}
            rows = batches.joined([self.extremes, found]) if self.extremes else found
            chosen = _extreme_rows(rows)
            self.extremes = {name: array[chosen] for name, array in rows.items()}


def _extreme_rows(rows: Arrays) -> list[int]:
    """Find the rows to try a model on, since a program gives NaN for an index that is outside."""
    chosen, is_text = set[int](), TOKENS in rows or MASK in rows
    for name, array in rows.items():
        flat = array.reshape(len(array), -1)
        if array.ndim == 2 and array.shape[1] <= _MOST_FIELDS and not is_text:
            chosen.update(flat.argmin(0).tolist(), flat.argmax(0).tolist())
        elif array.dtype.kind == "i" or name == TOKENS:
            chosen.update((int(flat.min(1).argmin()), int(flat.max(1).argmax())))
        if name == LABEL and array.dtype.kind == "i":
            chosen.add(int(np.where(flat == IGNORED_LABEL, 0, flat).min(1).argmin()))
    return sorted(chosen)


def shuffled(examples: Examples, seed: int, scratch: Path) -> Iterator[Arrays]:
    """Shuffle more rows than fit in memory.

    Each row gets a random key from the seed and its number, and the rows come out in the keys'
    order. They are first dealt into files by the key's range, so only one file is sorted at a time.
    """
    row = np.dtype([(_KEY, "<u8"), *((c.name, c.dtype, c.shape) for c in examples.columns)])
    buckets = -(-examples.count * row.itemsize // BLOCK_BYTES)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        files = [Path(folder, str(number)) for number in range(buckets)]
        start = 0
        for block in examples.blocks():
            keys = batches.random_words(batches.count_rows(block), seed, SPLIT_ORDER, start=start)
            _deal(block | {_KEY: keys}, row, files)
            start += len(keys)
        for file in filter(Path.exists, files):
            rows = np.fromfile(file, row)
            file.unlink()
            order = np.argsort(rows[_KEY], kind="stable")
            yield {column.name: rows[column.name][order] for column in examples.columns}


def _deal(block: Arrays, row: np.dtype, files: list[Path]) -> None:
    places: Array = ((block[_KEY] >> 32) * len(files) >> 32).astype(np.int64)
    order = np.argsort(places, kind="stable")
    rows = np.empty(len(order), row)
    for name, array in block.items():
        rows[name] = array[order]
    ends = np.cumsum(np.bincount(places, minlength=len(files)))
    for file, part in zip(files, np.split(rows, ends[:-1]), strict=True):
        if len(part):
            with file.open("ab") as opened:
                opened.write(part.view(np.uint8).data)
