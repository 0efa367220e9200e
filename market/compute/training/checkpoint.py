"""Read checkpoints, and compute the merge that leads from one to the next.

The merge uses exact products, and separate multiplies and adds in a fixed order. IEEE 754 fixes the
result of each, so every party derives the same bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from market.base.blobs import ReadBlob, digest_of
from market.base.errors import TaskError
from market.compute.program.tensors import Array, Arrays, pack, unpack, vector, within
from market.compute.training.plan import Training, WeightLayout, pooled_step
from market.compute.training.pooling import Mean
from market.compute.training.rounds import MAX_ROUND_STEPS
from market.compute.training.spreading import spread
from market.compute.training.updates import MAX_BUFFER
from market.protocol.bound import Bound
from market.protocol.pacing import most_units
from market.protocol.task import Step

MAX_WEIGHT = 1e30
MAX_SHARE = most_units(MAX_ROUND_STEPS)
SMALLEST_MOMENTUM = np.float32(1e-20)
"""Smaller momentum becomes zero before it can decay into subnormals, which some processes flush."""


@dataclass(frozen=True)
class Checkpoint:
    weights: Array
    momentum: Array | None
    """This is None until a merge uses it, which halves the size of the first checkpoints."""
    buffers: Arrays

    @classmethod
    def first(cls, layout: WeightLayout, tensors: Arrays) -> Self:
        weights = np.concatenate([tensors[spec.name].reshape(-1) for spec in layout.weights])
        buffers = {spec.name: tensors[spec.name] for spec in layout.buffers}
        return cls(weights, None, buffers)

    @classmethod
    def decode(cls, layout: WeightLayout, blob: bytes) -> Self:
        size = layout.parameters
        specs = (vector(".weights", size), vector(".momentum", size), *layout.buffers)
        arrays = unpack("checkpoint", blob, specs, optional=".momentum")
        limits = {".weights": MAX_WEIGHT, ".momentum": MAX_WEIGHT}
        if not all(within(array, limits.get(name, MAX_BUFFER)) for name, array in arrays.items()):
            raise TaskError("the checkpoint has a value that is not finite, or is far too large")
        return cls(arrays.pop(".weights"), arrays.pop(".momentum", None), arrays)

    def encode(self) -> bytes:
        moving = {} if self.momentum is None else {".momentum": self.momentum}
        return pack("checkpoint", {".weights": self.weights, **moving, **self.buffers})

    def tensors(self, layout: WeightLayout) -> Arrays:
        places = layout.places()
        return {s.name: self.weights[place].reshape(s.shape) for s, place in places} | self.buffers


def derive(training: Training, base: bytes, steps: Sequence[Step], read_blob: ReadBlob) -> bytes:
    checkpoint = Checkpoint.decode(training.layout, base)
    for step in steps:
        checkpoint = _advance(training, checkpoint, *_read_step(training, step, read_blob))
    return checkpoint.encode()


def pool(training: Training, step: Step, read_blob: ReadBlob) -> bytes:
    """Return the blob of the mean, with which `pooled_step` can stand for `step`."""
    return _read_step(training, step, read_blob)[1].encode(training)


def merge(training: Training, base: bytes, step: Step, read_blob: ReadBlob) -> tuple[Step, bytes]:
    """Return the step that a job publishes for a round's updates, and the resulting checkpoint."""
    if training.merge.is_pooled:
        index, mean = _read_step(training, step, read_blob)
        part = mean.encode(training)
        step = pooled_step(index, digest_of(part), bound_of(training, step))
        return step, derive(training, base, (step,), lambda _: part)
    return step, derive(training, base, (step,), read_blob)


def bound_of(training: Training, step: Step) -> Bound:
    shards = len(step.parts) if "weights" in step.parameters else training.shards
    return Bound.of(step.parameters, shards, len(training.layout.weights))


def _advance(training: Training, base: Checkpoint, index: int, mean: Mean) -> Checkpoint:
    decay, buffers = np.float32(training.momentum(index)), mean.buffers or base.buffers
    if not decay:
        return Checkpoint(mean.change + base.weights, None, buffers)
    momentum = np.zeros_like(mean.change) if base.momentum is None else base.momentum * decay
    momentum += mean.change
    momentum *= np.abs(momentum) >= SMALLEST_MOMENTUM
    weights = momentum.copy()
    if (push := training.merge.push) is not None:
        for spec, place in training.layout.places():
            spread(weights[place].reshape(spec.shape))
        decay *= np.float32(push)
    weights *= decay
    weights += mean.change
    weights += base.weights
    return Checkpoint(weights, momentum, buffers)


def _read_step(training: Training, step: Step, read_blob: ReadBlob) -> tuple[int, Mean]:
    """Return the step's round, and the mean of that round's updates."""
    bound = bound_of(training, step)
    match {key: value for key, value in step.parameters.items() if key not in bound.parameters}:
        case {"round": int(index), **rest} if 0 <= index < len(training.rounds):
            if not rest and len(step.parts) == 1:
                return index, Mean.decode(training, read_blob(step.parts[0]))
            shares = rest.pop("weights", None)
            if (
                not rest
                and isinstance(shares, tuple)
                and 0 < len(shares) == len(step.parts)
                and all(1 <= share <= MAX_SHARE for share in shares)
            ):
                return index, Mean.of(training, map(read_blob, step.parts), shares, bound)
    raise TaskError(f"a merge needs a round, and updates with weights from 1 to {MAX_SHARE}")
