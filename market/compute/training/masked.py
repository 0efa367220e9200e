"""Read and write the updates and means of a job from the first release, whose version is 1.

Such a job may still be resumed or verified. An update is a bit mask of each tensor's largest
changes, and a few bits for each of those.
"""

import math
from collections.abc import Sequence

import numpy as np

from market.base.errors import TaskError
from market.compute.program.tensors import Array, Arrays, TensorSpec, pack, unpack, vector, within
from market.compute.training.plan import MaskCoding, WeightLayout, end_to_end
from market.compute.training.updates import (
    MAX_CHANGE,
    STAMP,
    STATED_LOSS,
    Update,
    is_usable,
    largest,
    length,
    mean_loss,
)

_BLOCK = 256
"""This many entries share a scale."""
_LARGEST_CODE = np.float32(127)
_SMALLEST_SCALE = np.float32(1e-30)
"""This floor keeps every product clear of subnormals, which some processes flush."""


class MaskCodec:
    def __init__(self, layout: WeightLayout, settings: MaskCoding) -> None:
        self._layout = layout
        self._bits = settings.bits
        exact, sparse = settings.places(layout)
        mask_bytes = [-(-length(place) // 8) for place in sparse]
        counts = [math.ceil(length(place) * settings.density) for place in sparse]
        # Each weight's place in the vector is paired with its places in the update's arrays.
        self._exact = list(zip(exact, end_to_end(map(length, exact)), strict=True))
        self._sparse = list(zip(sparse, end_to_end(mask_bytes), end_to_end(counts), strict=True))
        self._specs = (
            STAMP,
            STATED_LOSS,
            vector(".exact", sum(map(length, exact))),
            vector(".mask", sum(mask_bytes), "uint8"),
            vector(".codes", -(-sum(counts) * self._bits // 8), "uint8"),
            TensorSpec(name=".levels", dtype="float32", shape=(len(sparse), 1 << (self._bits - 1))),
            *layout.buffers,
        )

    def encode(
        self, change: Array, buffers: Arrays, stamp: bytes, losses: Sequence[float] = ()
    ) -> bytes:
        arrays = {spec.name: np.zeros(spec.shape, spec.dtype) for spec in self._specs}
        arrays |= {".stamp": np.frombuffer(stamp, np.uint8), **buffers}
        arrays[STATED_LOSS.name][0] = mean_loss(losses)
        for place, in_exact in self._exact:
            arrays[".exact"][in_exact] = change[place]
            change[place] = 0
        codes = np.zeros(len(arrays[".codes"]) * 8 // self._bits, np.uint8)
        for (place, in_mask, in_codes), levels in zip(self._sparse, arrays[".levels"], strict=True):
            values = change[place]
            mask = largest(values, length(in_codes))
            chosen = np.flatnonzero(mask)
            levels[:], found = _quantize(values[chosen], self._bits)
            values[chosen] -= _signed(levels).take(found)
            arrays[".mask"][in_mask] = np.packbits(mask)
            codes[in_codes][: len(found)] = found
        arrays[".codes"] = _pack_codes(codes, self._bits)
        return pack("update", arrays)

    def decode(self, blob: bytes) -> Update:
        arrays = unpack("update", blob, self._specs, optional=STATED_LOSS.name)
        buffers = {spec.name: arrays[spec.name] for spec in self._layout.buffers}
        if not (is_usable(arrays[".exact"], buffers) and within(arrays[".levels"], MAX_CHANGE)):
            raise TaskError("the update has a value that is not finite, or is far too large")
        update = Update([(p, slice(None), arrays[".exact"][at]) for p, at in self._exact], buffers)
        codes = _unpack_codes(arrays[".codes"], self._bits)
        for (place, in_mask, in_codes), levels in zip(self._sparse, arrays[".levels"], strict=True):
            mask = np.unpackbits(arrays[".mask"][in_mask], count=length(place))
            chosen = np.flatnonzero(mask.view(bool))
            if len(chosen) > length(in_codes):
                raise TaskError("the update changes more entries than this job's density allows")
            values = _signed(levels).take(codes[in_codes][: len(chosen)])
            update.changes.append((place, chosen, values))
        return update


def encode_mean(
    layout: WeightLayout, settings: MaskCoding, change: Array, buffers: Arrays
) -> bytes:
    """Round each entry to eight bits, except in the tensors that updates carry exactly."""
    exact, rounded = settings.places(layout)
    counts = list(map(_blocks, rounded))
    blocks = np.zeros((sum(counts), _BLOCK), np.float32)
    for place, rows in zip(rounded, end_to_end(counts), strict=True):
        blocks[rows].reshape(-1)[: length(place)] = change[place]
    scales = np.maximum(np.abs(blocks).max(1, keepdims=True) / _LARGEST_CODE, _SMALLEST_SCALE)
    arrays = {
        ".exact": np.concatenate([change[:0], *(change[place] for place in exact)]),
        ".codes": np.rint(blocks / scales).astype(np.int8),
        ".scales": scales,
    }
    return pack("mean", arrays | buffers)


def decode_mean(layout: WeightLayout, settings: MaskCoding, blob: bytes) -> tuple[Array, Arrays]:
    exact, rounded = settings.places(layout)
    counts = list(map(_blocks, rounded))
    specs = (
        vector(".exact", sum(map(length, exact))),
        TensorSpec(name=".codes", dtype="int8", shape=(sum(counts), _BLOCK)),
        TensorSpec(name=".scales", dtype="float32", shape=(sum(counts), 1)),
        *layout.buffers,
    )
    buffers = unpack("mean", blob, specs)
    values, codes, scales = (buffers.pop(name) for name in (".exact", ".codes", ".scales"))
    # Rounding can leave a mean a little over the limit on its updates.
    if not (is_usable(values / 2, buffers) and within(scales, MAX_CHANGE)):
        raise TaskError("the mean has a value that is not finite, or is far too large")
    change, blocks = np.empty(layout.parameters, np.float32), codes * scales
    for place, rows in zip(rounded, end_to_end(counts), strict=True):
        change[place] = blocks[rows].reshape(-1)[: length(place)]
    for place in exact:
        change[place], values = np.split(values, [length(place)])
    return change, buffers


def _blocks(place: slice) -> int:
    """Count a weight's blocks. Weights share none, since their changes differ in size."""
    return -(-length(place) // _BLOCK)


def _quantize(values: Array, bits: int) -> tuple[Array, Array]:
    """Return levels and codes. One bit is the sign. Each other splits every group at its mean."""
    magnitudes = np.abs(values).astype(np.float64)
    groups = np.zeros(len(values), np.intp)
    for bit in range(bits - 1):
        groups = 2 * groups + (magnitudes > _means(magnitudes, groups, 1 << bit).take(groups))
    count = 1 << (bits - 1)
    return _means(magnitudes, groups, count), groups + count * (values < 0)


def _means(values: Array, groups: Array, count: int) -> Array:
    # bincount adds one value after another, where the order of `sum` depends on the build.
    totals = np.bincount(groups, values, minlength=count)
    return totals / np.maximum(np.bincount(groups, minlength=count), 1)


def _signed(levels: Array) -> Array:
    return np.concatenate([levels, -levels])


def _pack_codes(codes: Array, bits: int) -> Array:
    packed = np.zeros(len(codes) * bits // 8, np.uint8)
    for number, plane in enumerate(codes.reshape(8 // bits, len(packed))):
        packed |= plane << (number * bits)
    return packed


def _unpack_codes(packed: Array, bits: int) -> Array:
    return np.concatenate([(packed >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)])
