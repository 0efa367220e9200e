"""Reads IDX, the format of MNIST, in which an images file has a labels file beside it."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from market.compute.program.tensors import Array
from market.compute.training.columns import INPUT, LABEL
from node.poster.data.arrays import MAX_AXES, StoredArray, stream_blocks
from node.poster.data.faults import DataError, quote
from node.poster.data.files import unpacked

_TYPES = {
    b"\0\0\x08": "u1",
    b"\0\0\x09": "i1",
    b"\0\0\x0b": ">i2",
    b"\0\0\x0c": ">i4",
    b"\0\0\x0d": ">f4",
    b"\0\0\x0e": ">f8",
}

MAGIC = tuple(_TYPES)


def open_idx(images: Path) -> tuple[dict[str, StoredArray], StoredArray]:
    return {INPUT: _stored(INPUT, images)}, _stored(LABEL, _labels_beside(images))


def open_columns(images: Path) -> dict[str, StoredArray]:
    """Return the images, and the labels if they are beside them."""
    columns = {INPUT: _stored(INPUT, images)}
    try:
        labels = _labels_beside(images)
    except DataError:
        return columns
    return columns | {LABEL: _stored(LABEL, labels)}


def _labels_beside(images: Path) -> Path:
    before, found, after = images.name.removesuffix(".gz").rpartition("images")
    if not found:
        raise DataError(
            "The name does not say 'images', so the labels cannot be found. "
            "Give the images file, named like train-images-idx3-ubyte.gz."
        )
    name = before + "labels" + re.sub(r"idx\d", "idx1", after)
    choices = [images.with_name(name), images.with_name(name + ".gz")]
    if images.suffix == ".gz":
        choices.reverse()
    for choice in choices:
        if choice.is_file():
            return choice
    raise DataError(f"The labels are missing. Put {choices[0].name!r} in the same folder.")


def _stored(name: str, path: Path) -> StoredArray:
    with unpacked(path) as file:
        start = file.read(4)
        if len(start) < 4 or start[:3] not in _TYPES or not 1 <= start[3] <= MAX_AXES:
            raise DataError(f"{quote(path.name)} is not an IDX file. Download it again.")
        sizes = file.read(4 * start[3])
        if len(sizes) < 4 * start[3]:
            raise EOFError
    dtype, shape = np.dtype(_TYPES[start[:3]]), struct.unpack(f">{start[3]}I", sizes)

    def blocks() -> Iterator[Array]:
        with unpacked(path) as file:
            file.seek(len(start + sizes))
            yield from stream_blocks(file, shape, dtype)

    return StoredArray(name, shape, dtype, blocks)
