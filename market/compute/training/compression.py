"""An update is a task's weight change, cut down to its largest entries at a few bits each.

Only comparisons, selection and sums in a fixed order are used, so the bytes do not depend on the
processor or on numpy's version. What is left out stays in a residual and is sent later.
"""

import math
from dataclasses import dataclass

import numpy as np

from market.base.errors import TaskError
from market.compute.program.tensors import Array, Arrays, TensorSpec, pack, unpack, vector, within
from market.compute.training.plan import Compression, WeightLayout

MAX_CHANGE = 1e9
"""No usable update comes near this, and merging updates below it cannot overflow."""
MAX_BUFFER = 1e30
STAMP_BYTES = 32


@dataclass(frozen=True)
class Update:
    changes: list[tuple[slice, Array | slice, Array]]
    """Each weight has its place in the vector, the entries that change, and their changes."""
    buffers: Arrays


class Codec:
    def __init__(self, layout: WeightLayout, settings: Compression) -> None:
        self._layout = layout
        self._bits = settings.bits
        self._exact: list[slice] = []
        self._sparse: list[tuple[slice, int]] = []
        for spec, place in layout.places():
            if settings.is_exact(spec):
                self._exact.append(place)
            else:
                self._sparse.append((place, math.ceil(spec.size * settings.density)))
        kept = sum(count for _, count in self._sparse)
        levels = (len(self._sparse), 1 << (self._bits - 1))
        self._specs = (
            vector(".stamp", STAMP_BYTES, "uint8"),
            vector(".exact", sum(_length(place) for place in self._exact)),
            vector(".mask", sum(_mask_bytes(place) for place, _ in self._sparse), "uint8"),
            vector(".codes", -(-kept * self._bits // 8), "uint8"),
            TensorSpec(name=".levels", dtype="float32", shape=levels),
            *layout.buffers,
        )

    def encode(self, change: Array, buffers: Arrays, stamp: bytes) -> bytes:
        """Take what is sent out of `change`, which is left holding the residual."""
        arrays = {spec.name: np.zeros(spec.shape, spec.dtype) for spec in self._specs}
        arrays |= {".stamp": np.frombuffer(stamp, np.uint8), **buffers}
        start = 0
        for place in self._exact:
            arrays[".exact"][start : start + _length(place)] = change[place]
            change[place] = 0
            start += _length(place)
        codes = np.zeros(len(arrays[".codes"]) * 8 // self._bits, np.uint8)
        mask_start = code_start = 0
        for (place, count), levels in zip(self._sparse, arrays[".levels"], strict=True):
            values = change[place]
            mask = _largest(values, count)
            chosen = np.flatnonzero(mask)
            levels[:], found = _quantize(values[chosen], self._bits)
            values[chosen] -= _signed(levels).take(found)
            arrays[".mask"][mask_start : mask_start + _mask_bytes(place)] = np.packbits(mask)
            codes[code_start : code_start + len(found)] = found
            mask_start, code_start = mask_start + _mask_bytes(place), code_start + count
        arrays[".codes"] = _pack_codes(codes, self._bits)
        return pack("update", arrays)

    def decode(self, blob: bytes) -> Update:
        arrays = unpack("update", blob, self._specs)
        buffers = {spec.name: arrays[spec.name] for spec in self._layout.buffers}
        if not (is_usable(arrays[".exact"], buffers) and within(arrays[".levels"], MAX_CHANGE)):
            raise TaskError("the update has a value that is not finite, or is far too large")
        changes: list[tuple[slice, Array | slice, Array]] = []
        start = 0
        for place in self._exact:
            changes.append((place, slice(None), arrays[".exact"][start : start + _length(place)]))
            start += _length(place)
        codes = _unpack_codes(arrays[".codes"], self._bits)
        mask_start = code_start = 0
        for (place, count), levels in zip(self._sparse, arrays[".levels"], strict=True):
            packed = arrays[".mask"][mask_start : mask_start + _mask_bytes(place)]
            chosen = np.flatnonzero(np.unpackbits(packed, count=_length(place)).view(bool))
            if len(chosen) > count:
                raise TaskError("the update changes more entries than this job's density allows")
            values = _signed(levels).take(codes[code_start : code_start + len(chosen)])
            changes.append((place, chosen, values))
            mask_start, code_start = mask_start + _mask_bytes(place), code_start + count
        return Update(changes, buffers)


def is_usable(change: Array, buffers: Arrays) -> bool:
    return within(change, MAX_CHANGE) and all(within(b, MAX_BUFFER) for b in buffers.values())


def _length(place: slice) -> int:
    return int(place.stop - place.start)


def _mask_bytes(place: slice) -> int:
    return -(-_length(place) // 8)


def _largest(values: Array, count: int) -> Array:
    """Mark the `count` largest magnitudes, but no zeros. Among equals, the first win."""
    magnitudes = np.abs(values)
    threshold = np.partition(magnitudes, -count)[-count]
    mask: Array = magnitudes > threshold
    if threshold > 0:
        ties = np.flatnonzero(magnitudes == threshold)
        mask[ties[: count - np.count_nonzero(mask)]] = True
    return mask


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
