"""Checkpoints, and the merge that leads from one to the next. Needs no torch.

The merge uses separate float32 multiplies and adds in a fixed order. IEEE 754 fixes the result of
each, so every party derives the same bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from market.blobs import ReadBlob
from market.errors import TaskError
from market.pacing import most_units
from market.task import Step
from market.work.compression import MAX_BUFFER, Codec
from market.work.plan import Layout, Training
from market.work.rounds import MAX_ROUND_STEPS
from market.work.tensors import Array, Arrays, pack, unpack, vector, within

MAX_WEIGHT = 1e30
MAX_SHARE = most_units(MAX_ROUND_STEPS)
SMALLEST_MOMENTUM = np.float32(1e-20)
"""Anything less becomes zero before it can decay into subnormals, which some processes flush."""


@dataclass(frozen=True)
class Checkpoint:
    weights: Array
    momentum: Array | None
    """None until a merge uses it, which halves the first checkpoints."""
    buffers: Arrays

    @classmethod
    def first(cls, layout: Layout, tensors: Arrays) -> Self:
        weights = np.concatenate([tensors[spec.name].reshape(-1) for spec in layout.weights])
        buffers = {spec.name: tensors[spec.name] for spec in layout.buffers}
        return cls(weights, None, buffers)

    @classmethod
    def decode(cls, layout: Layout, blob: bytes) -> Self:
        size = layout.parameters
        specs = (vector(".weights", size), vector(".momentum", size), *layout.buffers)
        arrays = unpack("checkpoint", blob, specs, optional=".momentum")
        checkpoint = cls(arrays.pop(".weights"), arrays.pop(".momentum", None), arrays)
        if not checkpoint.is_usable():
            raise TaskError("the checkpoint has a value that is not finite, or is far too large")
        return checkpoint

    def encode(self) -> bytes:
        moving = {} if self.momentum is None else {".momentum": self.momentum}
        return pack("checkpoint", {".weights": self.weights, **moving, **self.buffers})

    def is_usable(self) -> bool:
        return (
            within(self.weights, MAX_WEIGHT)
            and (self.momentum is None or within(self.momentum, MAX_WEIGHT))
            and all(within(buffer, MAX_BUFFER) for buffer in self.buffers.values())
        )

    def tensors(self, layout: Layout) -> Arrays:
        places = layout.places()
        return {s.name: self.weights[place].reshape(s.shape) for s, place in places} | self.buffers


def derive(training: Training, base: bytes, steps: Sequence[Step], read_blob: ReadBlob) -> bytes:
    checkpoint = Checkpoint.decode(training.layout, base)
    for step in steps:
        checkpoint = _merge(training, checkpoint, step, read_blob)
    return checkpoint.encode()


def _merge(training: Training, base: Checkpoint, step: Step, read_blob: ReadBlob) -> Checkpoint:
    index, shares = _read_step(training, step)
    codec = Codec(training.layout, training.compression)
    mean = np.zeros_like(base.weights)
    all_buffers = []
    for part, share in zip(step.parts, shares, strict=True):
        update = codec.decode(read_blob(part))
        for place, entries, values in update.changes:
            mean[place][entries] += values * np.float32(share / sum(shares))
        all_buffers.append(update.buffers)
    buffers = {name: _mean_buffer([b[name] for b in all_buffers], shares) for name in base.buffers}
    decay = np.float32(training.momentum(index))
    if not decay:
        return Checkpoint(mean + base.weights, None, buffers)
    momentum = np.zeros_like(mean) if base.momentum is None else base.momentum * decay
    momentum += mean
    momentum *= np.abs(momentum) >= SMALLEST_MOMENTUM
    weights = momentum * decay
    weights += mean
    weights += base.weights
    return Checkpoint(weights, momentum, buffers)


def _read_step(training: Training, step: Step) -> tuple[int, tuple[int, ...]]:
    match step.parameters:
        case {"round": int(index), "weights": tuple(shares), **rest} if (
            not rest
            and 0 <= index < len(training.rounds)
            and 0 < len(shares) == len(step.parts)
            and all(1 <= share <= MAX_SHARE for share in shares)
        ):
            return index, shares
    raise TaskError(f"a merge needs a round, and updates with weights from 1 to {MAX_SHARE}")


def _mean_buffer(values: list[Array], shares: tuple[int, ...]) -> Array:
    """A weighted mean that is exact where all agree. Integers are rounded to the nearest."""
    dtype, shape, total = values[0].dtype, values[0].shape, sum(shares)
    is_float = dtype.kind == "f"
    wide = np.float64 if is_float else np.int64
    flat: list[Array] = [value.reshape(-1).astype(wide) for value in values]
    offset = np.zeros_like(flat[0])
    for value, share in zip(flat, shares, strict=True):
        offset += (value - flat[0]) * share
    mean: Array = flat[0] + (offset / total if is_float else (offset + total // 2) // total)
    return mean.astype(dtype).reshape(shape)
