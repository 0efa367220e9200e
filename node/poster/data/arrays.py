"""Checks stored arrays a block at a time, and brings them to the types that training takes."""

import io
import math
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from market.compute.program.tensors import Array, TensorSpec
from market.compute.training.columns import IGNORED_LABEL, INPUT, LABEL
from node.poster.data.classes import (
    STATE_THE_LOSS,
    SpooledLabels,
    are_quantities,
    class_numbers,
    has_one_row_per_class,
)
from node.poster.data.examples import Examples, Reading
from node.poster.data.faults import MAX_CLASSES, MAX_EXAMPLE_BYTES, DataError
from node.poster.data.spool import Spool, spooled

BLOCK_VALUES = 1 << 21
MAX_AXES = 8


@dataclass(frozen=True)
class StoredArray:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    blocks: Callable[[], Iterator[Array]]


@dataclass(frozen=True)
class _Block:
    stored: StoredArray
    start: int
    values: Array

    def refuse(self, wrong: Array, advice: str) -> None:
        if wrong.any():
            index = int(wrong.argmax())
            place = _place(self.stored, self.start * self.values[0].size + index)
            raise DataError(f"{place} = {self.values.flat[index]} {advice}")


def block_rows(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return max(BLOCK_VALUES // (math.prod(shape[1:]) * math.ceil(dtype.itemsize / 8)), 1)


def stream_blocks(
    file: IO[bytes] | io.BufferedIOBase, shape: tuple[int, ...], dtype: np.dtype
) -> Iterator[Array]:
    """Yield an array in blocks of rows. Raise `EOFError` unless it ends where the file does."""
    size, row_bytes = block_rows(shape, dtype), math.prod(shape[1:]) * dtype.itemsize
    for start in range(0, shape[0], size):
        rows = min(size, shape[0] - start)
        data = file.read(rows * row_bytes)
        if len(data) < rows * row_bytes:
            raise EOFError
        yield np.frombuffer(data, dtype).reshape(rows, *shape[1:])
    if file.read(1):
        raise EOFError


def read_arrays(
    inputs: Mapping[str, StoredArray],
    y: StoredArray,
    reading: Reading,
    scratch: Path,
    like: Examples | None,
) -> Examples:
    categorical = reading.categorical
    for stored in inputs.values():
        _check_shapes(stored, y)
        _check_real(stored)
    _check_sizes([*inputs.values(), y], scratch)
    spools = {
        name: _spool(stored, scratch, _features if name == INPUT else _one_of_several)
        for name, stored in inputs.items()
    }
    named = y.dtype.kind in "US" and categorical is not False
    check_label_kind(named, like)
    if named:
        labels = _named_labels(y, scratch)
        classes = labels.number(".", like.classes if like else None)
        return spooled({**spools, LABEL: labels.spool}, classes)
    _check_real(y)
    if categorical is None:
        categorical = _are_classes(y) if reading.chooses_task else y.dtype.kind != "f"
    known = _known_classes(like, y) if like and categorical else None
    convert = (lambda block: _class_numbers(block, known)) if categorical else _finite_floats
    return spooled({**spools, LABEL: _spool(y, scratch, convert)})


def spool_like(
    stored: Mapping[str, StoredArray],
    columns: Sequence[TensorSpec],
    classes: tuple[str, ...] | None,
    scratch: Path,
) -> Examples:
    """Bring arrays to a job's `columns`. Labels become floats, with NaN for an unknown class."""
    spools, first = {}, next(iter(stored.values()))
    for spec in (spec for spec in columns if spec.name in stored):
        array, is_label = stored[spec.name], spec.name == LABEL
        _check_shapes(first, array)
        size = math.prod(array.shape[1:])
        if array.shape[1:] != spec.shape and not (is_label and size == spec.size):
            raise DataError(
                f"An example of {array.name} has shape {array.shape[1:]}, but in the training "
                f"data it has {spec.shape}. Prepare both in the same way."
            )
        _check_sizes([array], scratch)
        if is_label and classes and array.dtype.kind in "US":
            convert = partial(_numbers_of_names, classes=classes)
        else:
            _check_real(array)
            convert = partial(_converted, dtype="float64" if is_label else spec.dtype)
        spools[spec.name] = _spool(array, scratch, convert)
    return spooled(spools)


def _numbers_of_names(block: _Block, classes: tuple[str, ...]) -> Array:
    names = _decoded(block.values.reshape(-1))
    return class_numbers(names, ".", classes).reshape(block.values.shape)


def _converted(block: _Block, dtype: str) -> Array:
    if dtype == "float32":
        return _finite_floats(block)
    with np.errstate(over="ignore", invalid="ignore"):
        values = block.values.astype(dtype)
    if values.dtype.kind != "f":
        advice = f"does not fit the training data's type, {dtype}. Prepare both in the same way."
        block.refuse(values != block.values, advice)
    return values


def check_label_kind(named: bool, like: Examples | None) -> None:
    if like is not None and named != (like.classes is not None):
        here, there = ("text", "numbers") if named else ("numbers", "text")
        raise DataError(
            f"The labels are {here} here, but {there} in the training data. "
            "Prepare both in the same way."
        )


def _are_classes(y: StoredArray) -> bool:
    """Choose the task of a job that states no loss. Integers are classes, and floats may be."""
    counts: Counter[float] = Counter()
    for values in y.blocks():
        if y.dtype.kind == "f" and (values != np.floor(values)).any():
            return False
        found, times = np.unique(values, return_counts=True)
        counts.update(dict(zip(map(float, found), times.tolist(), strict=True)))
        if len(counts) > MAX_CLASSES:
            break
    if math.prod(y.shape[1:]) > 1:
        return True
    if y.dtype.kind == "f":
        return not are_quantities(counts)
    if has_one_row_per_class(len(counts), counts.total()):
        raise DataError(
            f"y holds {len(counts):,} different integers in {counts.total():,} examples, which "
            f"look like quantities and not classes.\n{STATE_THE_LOSS}"
        )
    return True


def _check_shapes(x: StoredArray, y: StoredArray) -> None:
    shapes = f"{x.name} has shape {x.shape} and {y.name} has shape {y.shape}"
    if not x.shape or not y.shape or x.shape[0] != y.shape[0]:
        raise DataError(f"{shapes}. The first axis of both must count the examples.")
    if min(*x.shape, *y.shape) <= 0:
        raise DataError(f"{shapes}, so the data is empty. Add the examples.")
    if max(len(x.shape), len(y.shape)) > MAX_AXES:
        raise DataError(f"{shapes}. Reshape them to at most {MAX_AXES} axes.")


def _check_sizes(arrays: list[StoredArray], scratch: Path) -> None:
    """Check the sizes that the headers state, before anything is unpacked."""
    row_bytes = sum(math.prod(stored.shape[1:]) * stored.dtype.itemsize for stored in arrays)
    if row_bytes > MAX_EXAMPLE_BYTES:
        raise DataError(
            f"One example takes {row_bytes:,} bytes, over the limit of {MAX_EXAMPLE_BYTES:,}. "
            "The first axis must count the examples."
        )
    size, free = row_bytes * arrays[0].shape[0], shutil.disk_usage(scratch).free
    if size > free:
        raise DataError(
            f"The arrays take {size:,} bytes unpacked, and {scratch} has room for {free:,}. "
            "Free some space, or use fewer examples."
        )


def _check_real(stored: StoredArray) -> None:
    if stored.dtype.kind not in "biuf":
        raise DataError(
            f"{stored.name} holds {stored.dtype.name} values. Save it as integers or floats."
        )


def _spool(stored: StoredArray, scratch: Path, convert: Callable[[_Block], Array]) -> Spool:
    spool = Spool(scratch)
    for values in stored.blocks():
        spool.add(convert(_Block(stored, spool.count, values)))
    return spool


def _features(block: _Block) -> Array:
    x = block.values
    if x.dtype == np.uint8:
        return x
    if x.dtype.kind not in "iu":
        return _finite_floats(block)
    block.refuse(x > np.iinfo(np.int64).max, "does not fit int64. Scale the values down.")
    return x.astype(np.int64)


def _one_of_several(block: _Block) -> Array:
    """Beside other inputs, booleans are a mask and must stay booleans."""
    return block.values != 0 if block.values.dtype == bool else _features(block)


def _finite_floats(block: _Block) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        floats = block.values.astype(np.float32)
    block.refuse(~np.isfinite(floats), "is not a finite float32. Replace it or remove the example.")
    return floats


def _class_numbers(block: _Block, known: Array | None) -> Array:
    y, several = block.values, block.values[0].size > 1
    if y.dtype.kind == "f":
        if several:
            raise DataError(
                f"y holds floats of shape {block.stored.shape}. If they are one-hot, save "
                "y.argmax(1); if they are class numbers, save them as integers.\n"
                'To predict them as quantities, set [model] loss = "mse".'
            )
        advice = 'is not a class number. To predict quantities, set [model] loss = "mse".'
        block.refuse(~np.isfinite(y) | (y != np.floor(y)), advice)
    counted = y != np.int64(IGNORED_LABEL) if several else np.True_
    advice = f"is out of range. Number the classes from 0 to {MAX_CLASSES - 1:,}."
    block.refuse(((y < 0) | (y >= np.int64(MAX_CLASSES))) & counted, advice)
    numbers = y.astype(np.int64)
    if known is not None:
        advice = "is not a class in the training file. Correct it or remove the example."
        block.refuse(~np.isin(numbers, known) & counted, advice)
    return numbers


def _known_classes(like: Examples, y: StoredArray) -> Array:
    known: Array = np.zeros(0, np.int64)
    for block in like.blocks():
        known = np.union1d(known, block[LABEL])
    # Where an example has many labels, such as tokens, a rare one may well be new.
    return np.arange(known[-1] + 1) if math.prod(y.shape[1:]) > 1 else known


def _named_labels(y: StoredArray, scratch: Path) -> SpooledLabels:
    labels, start = SpooledLabels(scratch, lambda index: _place(y, index)), 0
    for values in y.blocks():
        spellings, choices = np.unique(values, return_inverse=True)
        texts = _decoded(spellings)
        labels.add(texts, choices.reshape(values.shape), np.arange(start, start + values.size))
        start += values.size
    return labels


def _decoded(texts: Array) -> list[str]:
    return [
        t if isinstance(t, str) else t.decode(errors="backslashreplace") for t in texts.tolist()
    ]


def _place(stored: StoredArray, index: int) -> str:
    return f"{stored.name}{[int(i) for i in np.unravel_index(index, stored.shape)]}"
