"""Reads a map-style dataset from Python, an item at a time."""

import pickle
import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from market.base.errors import InputError
from market.compute.program.tensors import DTYPE_CODES, Array, Arrays
from market.compute.training.batches import count_rows
from market.compute.training.columns import INPUT, LABEL
from node.poster.data.arrays import MAX_AXES, check_label_kind
from node.poster.data.classes import SpooledLabels
from node.poster.data.examples import BLOCK_BYTES, Examples
from node.poster.data.faults import MAX_EXAMPLE_BYTES, DataError, quote_all
from node.poster.data.spool import Spool, spooled
from node.poster.usercode import user_errors

_LABEL_KEYS = ("labels", "label", "y", "target")
_MAX_BLOCK_ITEMS = 4096
_REREAD_ITEMS = 256


@dataclass(frozen=True, eq=False)
class RandomExamples(Examples):
    """One draw from a dataset whose items differ each time that they are read."""

    redraw: Callable[[Array], Examples] = field(kw_only=True)
    """This reads the items with the given indices afresh. An index may be given many times."""


def read_items(dataset: Any, scratch: Path, like: Examples | None) -> Examples:
    """Read a dataset. Held-out data is drawn once, so that every score is of the same rows."""
    generators = generator_states()
    examples = _read(dataset, np.arange(length_of(dataset)), scratch, like)
    if like is not None or not _is_random(dataset, examples, generators != generator_states()):
        return examples

    def redraw(indices: Array) -> Examples:
        try:
            drawn = _read(dataset, indices, scratch, examples)
            if drawn.columns != examples.columns:
                raise DataError("Its items change shape or type. Pad, resize or convert all alike.")
        except DataError as error:
            raise InputError(f"The dataset, when it is read again: {error}") from None
        return drawn

    return RandomExamples(**vars(examples), redraw=redraw)


def generator_states() -> bytes:
    torch = sys.modules.get("torch")
    of_torch = torch.get_rng_state().numpy() if torch else None
    return pickle.dumps((random.getstate(), np.random.get_state(), of_torch))


def set_generator_states(states: bytes) -> None:
    of_python, of_numpy, of_torch = pickle.loads(states)
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    if torch := sys.modules.get("torch"):
        torch.set_rng_state(torch.from_numpy(of_torch))


def _is_random(dataset: Any, examples: Examples, has_drawn: bool) -> bool:
    """Whether the items differ when they are read again.

    If reading them drew random numbers, all are compared, since a change may be rare. Otherwise a
    sample is.
    """
    stride = 1 if has_drawn else max(examples.count // _REREAD_ITEMS, 1)
    start = 0
    for block in examples.blocks():
        for place in range(-start % stride, count_rows(block), stride):
            first = {name: array[place] for name, array in block.items()}
            if examples.classes:  # Only the class's number was kept, and not its spelling.
                first[LABEL] = _row(dataset, start + place)[LABEL]
            again = _row(dataset, start + place)
            if not all(np.array_equal(part, again.get(name, ())) for name, part in first.items()):
                return True
        start += count_rows(block)
    return False


def _read(dataset: Any, wanted: Array, scratch: Path, like: Examples | None) -> Examples:
    first = _row(dataset, int(wanted[0]))
    size = min(BLOCK_BYTES // 4 // sum(part.nbytes for part in first.values()), _MAX_BLOCK_ITEMS)
    named = LABEL in first and first[LABEL].dtype.kind == "U"
    check_label_kind(named, like)
    labels = SpooledLabels(scratch, lambda index: f"Item {index}") if named else None
    spools = {name: labels.spool if labels and name == LABEL else Spool(scratch) for name in first}
    for start in range(0, len(wanted), size or 1):
        indices = wanted[start : start + (size or 1)]
        rows = [
            _check_alike(_row(dataset, index), first, index, int(wanted[0])) if place else first
            for place, index in enumerate(indices.tolist(), start)
        ]
        for name, spool in spools.items():
            block = np.stack([row[name] for row in rows])
            if labels and name == LABEL:
                spellings, choices = np.unique(block, return_inverse=True)
                labels.add(spellings.tolist(), choices, indices)
            else:
                spool.add(block)
    return spooled(spools, labels.number(".", like.classes if like else None) if labels else None)


def length_of(dataset: Any) -> int:
    ancestors = {kind.__name__ for kind in type(dataset).__mro__}
    if "DataLoader" in ancestors:
        raise DataError("This is a DataLoader. Pass its dataset: loader.dataset.")
    if isinstance(dataset, Mapping):
        raise DataError("This is a dict. Pass one of its splits, or a list of examples.")
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if "IterableDataset" in ancestors or not indexed:
        raise DataError(
            f"A {type(dataset).__name__} cannot be read by index, as an IterableDataset or a "
            "generator cannot. Give it __len__ and __getitem__, or pass a list of its items."
        )
    with user_errors("Taking the length of the dataset", "Mend its __len__."):
        count = len(dataset)
    if not count:
        raise DataError("It is empty. Add the examples.")
    return count


def item_at(dataset: Any, index: int) -> Any:
    with user_errors(f"Reading item {index} of the dataset", "Mend its __getitem__."):
        return dataset[index]


def _row(dataset: Any, index: int) -> Arrays:
    return row_of(item_at(dataset, index), index)


def row_of(item: object, index: int) -> Arrays:
    try:
        row = {name: _array(name, value) for name, value in _parts(item).items()}
        if sum(part.nbytes for part in row.values()) > MAX_EXAMPLE_BYTES:
            raise DataError(f"it is over the limit of {MAX_EXAMPLE_BYTES:,} bytes. Split it.")
    except DataError as error:
        raise DataError(f"Item {index}: {error}") from None
    return row


def _parts(item: object) -> dict[str, object]:
    if isinstance(item, Mapping):
        keys = [key for key in _LABEL_KEYS if key in item]
        if len(keys) > 1:
            raise DataError(f"{quote_all(keys)} could each be the label. Remove or rename one.")
        inputs = _inputs({key: value for key, value in item.items() if key not in keys})
        return inputs | {LABEL: item[keys[0]]} if keys else inputs
    if not isinstance(item, tuple | list):
        return {INPUT: item}
    if len(item) < 2:
        return {INPUT: item[0] if item else item}
    *given, label = item
    return (_inputs(given[0]) if len(given) == 1 else _numbered(given)) | {LABEL: label}


def _inputs(value: object) -> dict[str, object]:
    if isinstance(value, Mapping):
        if not value or not all(isinstance(key, str) and len(key) <= 200 for key in value):
            raise DataError("its dict needs at least one input, and short strings for keys.")
        return {f"{INPUT}.{key}": value[key] for key in sorted(value)}
    # A list of numbers, or of such lists, is one input.
    if isinstance(value, tuple | list) and any(
        getattr(part, "ndim", 0) > 0 or (isinstance(value, tuple) and isinstance(part, list))
        for part in value
    ):
        return _numbered(list(value))
    return {INPUT: value}


def _numbered(inputs: list[object]) -> dict[str, object]:
    if len(inputs) == 1:
        return {INPUT: inputs[0]}
    return {f"{INPUT}{i}": value for i, value in enumerate(inputs)}


def _array(name: str, value: Any) -> Array:
    """Return a copy, since a dataset may fill the same buffer for its next item."""
    if isinstance(value, str) and name == LABEL:
        return np.array(value)
    array = _numbers(name, value)
    if array.size == 0 or array.ndim >= MAX_AXES:
        raise DataError(f"{name!r} has shape {array.shape}. Give it values, on fewer axes.")
    if array.dtype.kind == "f":
        with np.errstate(over="ignore"):
            array = array.astype(np.float32)
        if not np.isfinite(array).all():
            raise DataError(f"{name!r} holds NaN or a value too large for float32. Replace it.")
        return array
    if array.dtype == np.uint64 and array.max() > np.iinfo(np.int64).max:
        raise DataError(f"{name!r} does not fit int64. Scale the values down.")
    stays = name != LABEL and array.dtype.name in DTYPE_CODES
    return array.astype(array.dtype.name if stays else np.int64)


def _numbers(name: str, value: Any) -> Array:
    if _is_instance(value, "PIL.Image", "Image"):
        raise DataError(f"{name!r} is a PIL image. Return a tensor, or numpy.asarray(image).")
    try:
        if _is_instance(value, "torch", "Tensor"):
            value = (value.float() if value.is_floating_point() else value).numpy(force=True)
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        raise DataError(
            f"{name!r} is not a dense array of one shape. Pad it, or mend it."
        ) from None
    if array.dtype.kind in "US":
        raise DataError(f"{name!r} is text. Tokenize it, or leave it out of the item.")
    if array.dtype.kind not in "biuf":
        kind = array.dtype.name if isinstance(value, np.ndarray) else type(value).__name__
        raise DataError(f"{name!r} is of type {kind}. Return a tensor, an array or numbers.")
    return array


def _is_instance(value: object, module: str, kind: str) -> bool:
    """Check a type without importing its module. If nobody has, no value is of that type."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], kind))


def _check_alike(row: Arrays, first: Arrays, index: int, first_index: int) -> Arrays:
    if row.keys() != first.keys():
        raise DataError(
            f"Item {index} has {quote_all(list(row))}, but item {first_index} has "
            f"{quote_all(list(first))}. Give every item the same parts."
        )
    for name, part in row.items():
        if (found := _describe(part)) != (wanted := _describe(first[name])):
            raise DataError(
                f"Item {index}: {name!r} is {found}, but in item {first_index} it is {wanted}. "
                "Pad, resize or convert all items alike, or pass a collate_fn that pads them."
            )
    return row


def _describe(part: Array) -> str:
    return "text" if part.dtype.kind == "U" else f"{part.dtype}{list(part.shape)}"
