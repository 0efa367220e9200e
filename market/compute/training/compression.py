"""An update is a task's weight change, cut down to its largest entries at a few bits each.

Only comparisons, selection and sums in a fixed order are used, so the bytes do not depend on the
processor or on numpy's version. What is left out stays in a residual and is sent later.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError, safe_open

from market.base.errors import TaskError
from market.compute.program.tensors import Array, Arrays, TensorSpec, pack, unpack, vector, within
from market.compute.training.plan import Compression, Training, WeightLayout, end_to_end

MAX_CHANGE = 1e9
"""No usable update comes near this, and merging updates below it cannot overflow."""
MAX_BUFFER = 1e30
STAMP_BYTES = 32
_SMALLEST_CHANGE = 1e-20
"""Clipping makes a smaller change zero, and not a subnormal, which some processes flush."""
_LOSS = vector(".loss", 1, "float64")
_SMALLEST_LOSS, _LARGEST_LOSS = 1e-30, 1e30


@dataclass(frozen=True)
class Update:
    changes: list[tuple[slice, Array | slice, Array]]
    """Each weight has its place in the vector, the entries that change, and their changes."""
    buffers: Arrays

    def dense(self, size: int) -> Array:
        change = np.zeros(size, np.float32)
        for place, entries, values in self.changes:
            change[place][entries] = values
        return change

    def clipped(self, layout: WeightLayout, limits: Array) -> "Update":
        """Scale down each weight's change whose norm is over its limit, and keep no buffers."""
        places = ((place.start, place.stop) for _, place in layout.places())
        limit_of = dict(zip(places, limits.tolist(), strict=True))
        changes = [
            (place, entries, _clipped(values, limit_of[place.start, place.stop]))
            for place, entries, values in self.changes
        ]
        return Update(changes, {})


class Codec:
    def __init__(self, layout: WeightLayout, settings: Compression, is_old: bool = False) -> None:
        """A job that `is_old` may have updates of the first release, which state no loss."""
        self._optional = _LOSS.name if is_old else ""
        self._layout = layout
        self._bits = settings.bits
        exact, sparse = settings.places(layout)
        mask_bytes = [-(-length(place) // 8) for place in sparse]
        counts = [math.ceil(length(place) * settings.density) for place in sparse]
        # Each weight's place in the vector is paired with its places in the update's arrays.
        self._exact = list(zip(exact, end_to_end(map(length, exact)), strict=True))
        self._sparse = list(zip(sparse, end_to_end(mask_bytes), end_to_end(counts), strict=True))
        self._specs = (
            vector(".stamp", STAMP_BYTES, "uint8"),
            _LOSS,
            vector(".exact", sum(map(length, exact))),
            vector(".mask", sum(mask_bytes), "uint8"),
            vector(".codes", -(-sum(counts) * self._bits // 8), "uint8"),
            TensorSpec(name=".levels", dtype="float32", shape=(len(sparse), 1 << (self._bits - 1))),
            *layout.buffers,
        )

    @classmethod
    def of(cls, training: Training) -> Self:
        return cls(training.layout, training.compression, is_old=training.version == 1)

    def encode(
        self, change: Array, buffers: Arrays, stamp: bytes, losses: Sequence[float] = ()
    ) -> bytes:
        """Take what is sent out of `change`, which is left holding the residual.

        The update also carries the mean of `losses`, which are those of the task's batches.
        """
        arrays = {spec.name: np.zeros(spec.shape, spec.dtype) for spec in self._specs}
        arrays |= {".stamp": np.frombuffer(stamp, np.uint8), **buffers}
        arrays[_LOSS.name][0] = _mean_loss(losses)
        for place, in_exact in self._exact:
            arrays[".exact"][in_exact] = change[place]
            change[place] = 0
        codes = np.zeros(len(arrays[".codes"]) * 8 // self._bits, np.uint8)
        for (place, in_mask, in_codes), levels in zip(self._sparse, arrays[".levels"], strict=True):
            values = change[place]
            mask = _largest(values, length(in_codes))
            chosen = np.flatnonzero(mask)
            levels[:], found = _quantize(values[chosen], self._bits)
            values[chosen] -= _signed(levels).take(found)
            arrays[".mask"][in_mask] = np.packbits(mask)
            codes[in_codes][: len(found)] = found
        arrays[".codes"] = _pack_codes(codes, self._bits)
        return pack("update", arrays)

    def decode(self, blob: bytes) -> Update:
        arrays = unpack("update", blob, self._specs, optional=self._optional)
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


def stated_loss(update: Path) -> float | None:
    """Return the training loss that an update states, unless it is lost or cannot be shown.

    It is the miner's word, so it decides nothing. The rest of the file is not read.
    """
    try:
        with safe_open(update, "numpy") as file:
            (loss,) = file.get_tensor(_LOSS.name).tolist()
    except (OSError, SafetensorError):
        return None
    return float(loss) if abs(loss) < _LARGEST_LOSS else None


def is_usable(change: Array, buffers: Arrays) -> bool:
    return within(change, MAX_CHANGE) and all(within(b, MAX_BUFFER) for b in buffers.values())


def length(place: slice) -> int:
    return int(place.stop - place.start)


def exact_dot(first: Array, second: Array) -> float:
    """Add the products one after another, where the order of `dot` depends on the processor."""
    products = np.multiply(first, second, dtype=np.float64).reshape(-1)
    return float(np.cumsum(products, out=products)[-1]) if products.size else 0.0


def exact_norm(values: Array) -> float:
    return math.sqrt(exact_dot(values, values))


def _mean_loss(losses: Sequence[float]) -> float:
    """Give the same bits everywhere: infinity for any NaN, and zero for any subnormal."""
    if not losses or not all(map(math.isfinite, losses)):
        return math.inf
    return math.fsum(loss for loss in losses if abs(loss) >= _SMALLEST_LOSS) / len(losses)


def _clipped(values: Array, limit: float) -> Array:
    limit = max(limit, _SMALLEST_CHANGE)
    if (norm := exact_norm(values)) <= limit:
        return values
    scaled = values.astype(np.float64) * (limit / norm)
    return np.where(np.abs(scaled) < _SMALLEST_CHANGE, 0, scaled).astype(np.float32)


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
