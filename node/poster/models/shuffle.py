"""Shuffle more rows than fit in memory.

Each row gets a random key from the seed and its number, and the rows come out in the order of their
keys. They are first dealt into files by the key's range, so only one file is sorted at a time.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from market.compute.program.tensors import Array, Arrays
from market.compute.training.batches import count_rows, permutation, random_words
from node.poster.data.examples import BLOCK_BYTES, Examples

_KEY = ".key"


def shuffled(examples: Examples, seed: int, scratch: Path) -> Iterator[Arrays]:
    row = np.dtype([(_KEY, "<u8"), *((c.name, c.dtype, c.shape) for c in examples.columns)])
    buckets = -(-examples.count * row.itemsize // BLOCK_BYTES)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        files = [Path(folder, str(number)) for number in range(buckets)]
        start = 0
        for block in examples.blocks():
            keys = random_words(count_rows(block), seed, "split", start=start)
            _deal(block | {_KEY: keys}, row, files)
            start += len(keys)
        for file in filter(Path.exists, files):
            rows = np.fromfile(file, row)
            file.unlink()
            order = np.argsort(rows[_KEY], kind="stable")
            yield {column.name: rows[column.name][order] for column in examples.columns}


def shuffled_order(count: int, seed: int) -> Array:
    """Return the numbers of the rows, in the order in which `shuffled` gives them."""
    return permutation(count, seed, "split")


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
