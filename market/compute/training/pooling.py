"""Average a round's updates, and pack the mean as one blob for a large job's miners.

Sent one by one, the updates would cost the poster the square of their number.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from market.compute.program.tensors import Array, Arrays
from market.compute.training.compression import SparseCodec, codec_of
from market.compute.training.masked import decode_mean, encode_mean
from market.compute.training.plan import MaskCoding, Training
from market.compute.training.updates import MAX_CHANGE, STAMP_BYTES
from market.protocol.bound import UNBOUNDED, Bound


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
        codec = codec_of(training)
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
        """Round the mean finely. No party keeps what that leaves out."""
        layout, settings = training.layout, training.compression
        if isinstance(settings, MaskCoding):
            return encode_mean(layout, settings, self.change, self.buffers)
        codec = SparseCodec(layout, settings.for_means)
        return codec.encode(self.change.copy(), self.buffers, bytes(STAMP_BYTES))

    @classmethod
    def decode(cls, training: Training, blob: bytes) -> Self:
        layout, settings = training.layout, training.compression
        if isinstance(settings, MaskCoding):
            return cls(*decode_mean(layout, settings, blob))
        # Rounding can leave a mean a little over the limit on its updates.
        mean = SparseCodec(layout, settings.for_means, 2 * MAX_CHANGE).decode(blob)
        return cls(mean.dense(layout.parameters), mean.buffers)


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
