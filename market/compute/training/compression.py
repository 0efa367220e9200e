"""Cut a task's weight change down to a low-rank part of each large matrix and its largest entries.

Only single IEEE operations, exact products and sums in a fixed order are used, so the bytes depend
neither on the processor nor on NumPy's version.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from market.base.errors import TaskError
from market.compute.program.tensors import Array, Arrays, TensorSpec, pack, unpack, vector, within
from market.compute.training import rice
from market.compute.training.batches import random_words
from market.compute.training.low_rank import LARGEST_ENTRY, LARGEST_WEIGHT, Factors, factorise
from market.compute.training.masked import MaskCodec
from market.compute.training.plan import Coding, MaskCoding, Training, WeightLayout, end_to_end
from market.compute.training.updates import (
    MAX_CHANGE,
    SMALLEST_CHANGE,
    STAMP,
    STATED_LOSS,
    Codec,
    Update,
    exact_norm,
    is_usable,
    largest,
    length,
    mean_loss,
)

_VERSION = 2
_CODES = ".codes"
_MOST_STEPS = 1024
"""A tensor's largest change is at most this many steps of its quantiser."""


class _Coded(NamedTuple):
    place: slice
    rows: int
    columns: int
    rank: int
    most: int
    """At most this many single entries are sent."""


def codec_of(training: Training) -> Codec:
    layout, settings = training.layout, training.compression
    if isinstance(settings, MaskCoding):
        return MaskCodec(layout, settings)
    return SparseCodec(layout, settings)


class SparseCodec:
    """This codes a weight's change as a low-rank part and its largest remaining entries.

    Each coded tensor has a count of entries, three scales and up to four sequences of Rice codes.
    """

    def __init__(self, layout: WeightLayout, coding: Coding, limit: float = MAX_CHANGE) -> None:
        self._layout, self._limit, self._least_step = layout, limit, coding.least_step
        exact = [place for spec, place in layout.places() if coding.is_exact(spec)]
        self._exact = list(zip(exact, end_to_end(map(length, exact)), strict=True))
        self._coded = [
            _Coded(place, spec.shape[0], spec.size // spec.shape[0], *coding.rank_and_entries(spec))
            for spec, place in layout.places()
            if not coding.is_exact(spec)
        ]
        self._specs = (
            STAMP,
            STATED_LOSS,
            vector(".exact", sum(map(length, exact))),
            vector(".counts", len(self._coded), "int32"),
            TensorSpec(name=".scales", dtype="float32", shape=(len(self._coded), 3)),
            *layout.buffers,
        )

    def encode(
        self, change: Array, buffers: Arrays, stamp: bytes, losses: Sequence[float] = ()
    ) -> bytes:
        arrays = {spec.name: np.zeros(spec.shape, spec.dtype) for spec in self._specs}
        arrays |= {STAMP.name: np.frombuffer(stamp, np.uint8), **buffers}
        arrays[STATED_LOSS.name][0] = mean_loss(losses)
        for place, in_exact in self._exact:
            arrays[".exact"][in_exact] = change[place]
            change[place] = 0
        sequences: list[Array] = []
        for number, (coded, scales) in enumerate(zip(self._coded, arrays[".scales"], strict=True)):
            values = change[coded.place]
            if coded.rank:
                words = random_words(-(-coded.rank * coded.columns // 64), stamp.hex(), number)
                signs = np.unpackbits(words.view(np.uint8), count=coded.rank * coded.columns)
                matrix = values.reshape(coded.rows, coded.columns)
                factors = factorise(matrix, signs.reshape(coded.rank, -1) * 2.0 - 1)
                matrix -= factors.product()
                sides = np.concatenate([factors.left, factors.right], 1).reshape(-1)
                sequences += factors.weights, 2 * np.abs(sides) - (sides > 0)
                scales[2] = factors.unit
            chosen, codes, scales[0], scales[1] = _quantize(values, coded.most, self._least_step)
            values[chosen] -= _values(codes, scales[0], scales[1])
            sequences += np.diff(chosen, prepend=-1) - 1, codes
            arrays[".counts"][number] = len(chosen)
        return pack("update", arrays | {_CODES: rice.encode(sequences)}, _VERSION)

    def decode(self, blob: bytes) -> Update:
        arrays = unpack("update", blob, self._specs, version=_VERSION, of_any_length=_CODES)
        buffers = {spec.name: arrays[spec.name] for spec in self._layout.buffers}
        counts, lengths = arrays[".counts"].tolist(), list[int]()
        for coded, count in zip(self._coded, counts, strict=True):
            if not 0 <= count <= coded.most:
                raise TaskError("the update changes more entries than this job allows")
            sides = (coded.rank, coded.rank * (coded.rows + coded.columns)) if coded.rank else ()
            lengths += *sides, count, count
        sequences = iter(rice.decode(arrays[_CODES], lengths))
        update = Update([(p, slice(None), arrays[".exact"][at]) for p, at in self._exact], buffers)
        with np.errstate(all="ignore"):
            for coded, scales in zip(self._coded, arrays[".scales"], strict=True):
                update.changes.append((coded.place, *_read_tensor(coded, scales, sequences)))
        is_within = all(within(values, self._limit) for _, _, values in update.changes)
        if not (is_within and is_usable(np.zeros(0), buffers)):
            raise TaskError("the update has a value that is not finite, or is far too large")
        return update


def _quantize(
    values: Array, most: int, least_step: float
) -> tuple[Array, Array, np.float32, np.float32]:
    """Return the places and codes of the largest entries, their step and their mean remainder.

    The smallest of them is one step. A code is twice the further steps, plus one if it is negative.
    """
    chosen = np.flatnonzero(largest(values, most))
    sizes = np.abs(values[chosen]).astype(np.float64)
    least = max(sizes.min(), sizes.max() / _MOST_STEPS) if len(sizes) else 0
    floor = least_step and least_step * exact_norm(values) / math.sqrt(len(values))
    step = np.float32(max(least, floor, SMALLEST_CHANGE))
    chosen, steps = chosen[sizes >= step], sizes[sizes >= step] / np.float64(step)
    whole = np.floor(steps)
    rest = np.cumsum(steps - whole)[-1] / len(steps) if len(steps) else 0
    return chosen, 2 * (whole.astype(np.int64) - 1) + (values[chosen] < 0), step, np.float32(rest)


def _values(codes: Array, step: np.float32, rest: np.float32) -> Array:
    sizes: Array = (((codes >> 1) + 1).astype(np.float32) + rest) * step
    return np.where(codes & 1, -sizes, sizes)


def _read_tensor(
    coded: _Coded, scales: Array, sequences: Iterator[Array]
) -> tuple[Array | slice, Array]:
    """Return the entries of one tensor that change, and their changes."""
    step, rest, unit = scales
    # A smaller scale could give subnormals, which some processes flush.
    least = SMALLEST_CHANGE / 2
    if not (step >= least and 0 <= rest <= 1 and (unit >= least or not coded.rank)):
        raise TaskError("the update has a scale that is out of range")
    dense = _read_factors(coded, unit, sequences).product().reshape(-1) if coded.rank else None
    gaps, values = next(sequences), _values(next(sequences), step, rest)
    chosen = np.cumsum(np.minimum(gaps, length(coded.place)) + 1) - 1
    if len(chosen) and chosen[-1] >= length(coded.place):
        raise TaskError("the update changes an entry that its tensor does not have")
    if dense is None:
        return chosen, values
    dense[chosen] += values
    return slice(None), dense


def _read_factors(coded: _Coded, unit: np.float32, sequences: Iterator[Array]) -> Factors:
    weights, codes = next(sequences), next(sequences).reshape(coded.rank, -1)
    if weights.max() > LARGEST_WEIGHT or codes.max() > 2 * LARGEST_ENTRY:
        raise TaskError("the update has a factor that is out of range")
    sides = np.where(codes & 1, (codes + 1) >> 1, -(codes >> 1))
    return Factors(sides[:, : coded.rows], sides[:, coded.rows :], weights, unit)
