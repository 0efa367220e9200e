"""Average a round's updates, and pack the mean as one blob for a large job's miners.

Sent one by one, the updates would cost the poster the square of their number.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from market.base.errors import TaskError
from market.compute.program.tensors import Array, Arrays, TensorSpec, pack, unpack, vector, within
from market.compute.training.compression import MAX_CHANGE, Codec, is_usable, length
from market.compute.training.plan import Training, end_to_end
from market.protocol.bound import UNBOUNDED, Bound

_BLOCK = 256
"""This many entries share a scale."""
_LARGEST_CODE = np.float32(127)
_SMALLEST_SCALE = np.float32(1e-30)
"""This floor keeps every product clear of subnormals, which some processes flush."""


@dataclass(frozen=True)
class Mean:
    change: Array
    buffers: Arrays
    """There are none if the bound leaves out those of every update."""

    @classmethod
    def of(
        cls,
        training: Training,
        updates: Iterable[bytes],
        shares: Sequence[int],
        bound: Bound = UNBOUNDED,
    ) -> Self:
        codec = Codec.of(training)
        change = np.zeros(training.layout.parameters, np.float32)
        limits = np.array(bound.limits, np.int32).view(np.float32)
        total = sum(shares) - sum(shares[shard] for shard in bound.dropped)
        buffers = []
        for shard, (blob, share) in enumerate(zip(updates, shares, strict=True)):
            update = codec.decode(blob)
            buffers.append(update.buffers)
            if shard in bound.clipped:
                update = update.clipped(training.layout, limits)
            for place, entries, values in () if shard in bound.dropped else update.changes:
                change[place][entries] += values * np.float32(share / total)
        kept = sorted({*range(len(shares))} - {*bound.shards})
        if not kept and training.merge.is_pooled:
            kept = list(range(len(shares)))  # A pooled mean cannot say "as they were".
        names, kept_shares = buffers[0] if kept else (), [shares[shard] for shard in kept]
        return cls(
            change, {n: _mean_buffer([buffers[s][n] for s in kept], kept_shares) for n in names}
        )

    def encode(self, training: Training) -> bytes:
        """Round each entry to eight bits, except in the tensors that updates carry exactly."""
        exact, rounded = training.compression.places(training.layout)
        counts = list(map(_blocks, rounded))
        blocks = np.zeros((sum(counts), _BLOCK), np.float32)
        for place, rows in zip(rounded, end_to_end(counts), strict=True):
            blocks[rows].reshape(-1)[: length(place)] = self.change[place]
        scales = np.maximum(np.abs(blocks).max(1, keepdims=True) / _LARGEST_CODE, _SMALLEST_SCALE)
        arrays = {
            ".exact": np.concatenate([self.change[:0], *(self.change[place] for place in exact)]),
            ".codes": np.rint(blocks / scales).astype(np.int8),
            ".scales": scales,
        }
        return pack("mean", arrays | self.buffers)

    @classmethod
    def decode(cls, training: Training, blob: bytes) -> Self:
        exact, rounded = training.compression.places(training.layout)
        counts = list(map(_blocks, rounded))
        specs = (
            vector(".exact", sum(map(length, exact))),
            TensorSpec(name=".codes", dtype="int8", shape=(sum(counts), _BLOCK)),
            TensorSpec(name=".scales", dtype="float32", shape=(sum(counts), 1)),
            *training.layout.buffers,
        )
        buffers = unpack("mean", blob, specs)
        values, codes, scales = (buffers.pop(name) for name in (".exact", ".codes", ".scales"))
        # Rounding can leave a mean a little over the limit on its updates.
        if not (is_usable(values / 2, buffers) and within(scales, MAX_CHANGE)):
            raise TaskError("the mean has a value that is not finite, or is far too large")
        change, blocks = np.empty(training.layout.parameters, np.float32), codes * scales
        for place, rows in zip(rounded, end_to_end(counts), strict=True):
            change[place] = blocks[rows].reshape(-1)[: length(place)]
        for place in exact:
            change[place], values = np.split(values, [length(place)])
        return cls(change, buffers)


def _blocks(place: slice) -> int:
    """Count a weight's blocks. Weights share none, since their changes differ in size."""
    return -(-length(place) // _BLOCK)


def _mean_buffer(values: list[Array], shares: Sequence[int]) -> Array:
    """Return a weighted mean that is exact where all agree. Integers round to the nearest."""
    dtype, shape, total = values[0].dtype, values[0].shape, sum(shares)
    is_float = dtype.kind == "f"
    wide = np.float64 if is_float else np.int64
    flat: list[Array] = [value.reshape(-1).astype(wide) for value in values]
    offset = np.zeros_like(flat[0])
    for value, share in zip(flat, shares, strict=True):
        offset += (value - flat[0]) * share
    mean: Array = flat[0] + (offset / total if is_float else (offset + total // 2) // total)
    return mean.astype(dtype).reshape(shape)
