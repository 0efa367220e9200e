"""The local optimiser, and the state that a shard carries from one task to the next."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from market.base.errors import TaskError
from market.compute.program.machines.interface import BFLOAT16, Buffer, Machine, widened
from market.compute.program.tensors import Array, Arrays, DType, TensorSpec, pack, unpack, vector
from market.compute.training.descent import Descent, moments_of
from market.compute.training.plan import Coding, Training
from market.compute.training.rounding import (
    MOST_GROWTH,
    RATIO_STEP,
    RESIDUAL_STEP,
    restore_evenly,
    restore_moment,
    round_evenly,
    round_moment,
)
from market.compute.training.updates import MAX_CHANGE

MAX_GRADIENT_NORM = 1e15
_LARGEST_MOMENT = 1e38
_RESIDUAL, _SENT, _SCALE = "residual", "sent", ".scale"
_MEAN, _SQUARE = "mean", "square"
_DIVIDING = ("adam", "adamw", "nadam", "radam")
"""These divide the mean by the square's root, so that a few levels of the ratio are enough."""
_STORED: dict[int, DType] = {16: "int16", 32: "float32"}

DIVERGED = (
    "Training diverged: {} is not finite, or is far too large. Try a lower lr, and check that no "
    "label or index is out of range."
)


def learning_rate(training: Training, step: int) -> float:
    return training.optimizer.lr * training.schedule.share(step, training.steps)


def _most_steps(training: Training) -> int:
    """Return the most steps that a state counts, which is all the steps of every shard.

    A lease may take more, as after a rollback, and its count then stays at this number.
    """
    return training.steps * training.shards


def _ranges(training: Training) -> dict[str, tuple[int, float, float]]:
    """Return the size and bounds of each moment, and of the residual."""
    optimizer = training.optimizer
    gradient = optimizer.clip or MAX_GRADIENT_NORM
    moments = moments_of(optimizer, training.layout.shapes, gradient, _most_steps(training))
    return {
        name: (moment.size, float(moment.low), float(min(moment.high, _LARGEST_MOMENT)))
        for name, moment in moments.items()
    } | {_RESIDUAL: (training.layout.parameters, -MAX_CHANGE, MAX_CHANGE)}


def _stored(floats: Array, bits: int) -> Array:
    """Return float32 as it is, or as the bits of the nearest bfloat16, with ties to even."""
    if bits == 32:
        return floats
    words = floats.view(np.uint32)
    rounded = words >> 16
    rounded &= 1
    rounded += words
    rounded += 0x7FFF
    rounded >>= 16
    return rounded.astype(np.int16)


def _restored(stored: Array) -> Array:
    return widened(stored if stored.dtype == np.float32 else stored.view(BFLOAT16), copy=True)


@dataclass
class State:
    """A shard carries this from one task to the next.

    A miner could forge it, so its moments and its count of steps must lie in their honest ranges.
    """

    training: Training
    machine: Machine
    steps: int
    """This many steps were taken since the state was fresh."""
    moments: dict[str, Buffer]
    residual: Array
    """Compression has held back this change so far."""
    sent: bytes = b""
    """This is the last task's update, from which the next one's first steps go on."""
    gradient_norms: list[float] = field(default_factory=list)
    """Each step of the current task has a norm. They go only into its stamp and its secret."""
    last_gradient: Buffer | None = None
    """This goes only into the task's secret."""
    losses: list[float] = field(default_factory=list)
    """Each batch of the current task has a loss. They go only into its update."""

    @classmethod
    def fresh(cls, training: Training, machine: Machine) -> Self:
        zeros = {n: np.zeros(size, np.float32) for n, (size, _, _) in _ranges(training).items()}
        residual = zeros.pop(_RESIDUAL)
        return cls(training, machine, 0, {n: machine.put(a) for n, a in zeros.items()}, residual)

    @classmethod
    def decode(cls, training: Training, blob: bytes, machine: Machine) -> Self:
        ranges, is_rounded = _ranges(training), _is_rounded(training)
        specs = [vector("steps", 1, "int64"), *_stored_specs(training)]
        arrays = unpack(
            "state",
            blob,
            specs,
            version=_version(training),
            of_any_length=_SENT * training.merge.overlaps,
        )
        steps = int(arrays["steps"][0])
        with np.errstate(all="ignore"):
            floats = (_restore_rounded if is_rounded else _restore_stored)(training, arrays)
        for name, (_, *bounds) in ranges.items():
            if not is_rounded:
                low, high = _restored(_stored(np.array(bounds, np.float32), _bits(training)))
            else:
                low, high = np.array(bounds) * MOST_GROWTH
            is_within = low <= floats[name].min() and floats[name].max() <= high
            if not (is_within and 0 < steps <= _most_steps(training)):
                raise TaskError("the carried state is out of range")
        residual, sent = floats.pop(_RESIDUAL), arrays.get(_SENT, np.zeros(0)).tobytes()
        moments = {name: machine.put(floats.pop(name)) for name in list(floats)}
        return cls(training, machine, steps, moments, residual, sent)

    def encode(self) -> bytes:
        """Return the state's blob. Values are clamped, so that an honest state is always valid."""
        training = self.training
        arrays = {"steps": np.array([steps := min(self.steps, _most_steps(training))], np.int64)}
        ranges = _ranges(training)
        for name in sorted(ranges, key=lambda name: name == _MEAN):  # It needs the rounded square.
            _, low, high = ranges[name]
            floats = self.residual if name == _RESIDUAL else self.machine.get(self.moments[name])
            np.clip(floats, np.float32(low), np.float32(high), out=floats)
            floats += 0  # Which zero a clamp keeps depends on the processor.
            if not _is_rounded(training):
                arrays[name] = _stored(floats, _bits(training))
            elif not _is_even(training, name):
                arrays[name], top = round_moment(floats, low < 0, steps)
                arrays[name + _SCALE] = np.array([top], np.int64)
            else:
                is_ratio = name == _MEAN
                floats = _over_root(floats, arrays) if is_ratio else floats
                step = RATIO_STEP if is_ratio else RESIDUAL_STEP
                arrays[name], arrays[name + _SCALE] = round_evenly(floats, _places(training), step)
        if training.merge.overlaps:
            arrays[_SENT] = np.frombuffer(self.sent, np.uint8)
        return pack("state", arrays, _version(training))


def _version(training: Training) -> int:
    return 2 if isinstance(training.compression, Coding) else 1


def _is_rounded(training: Training) -> bool:
    return isinstance(training.compression, Coding) and training.compression.rounds_state


def _is_even(training: Training, name: str) -> bool:
    """Return whether a rounded state has this vector in even levels, and not in powers of two."""
    return name == _RESIDUAL or (name == _MEAN and training.optimizer.name in _DIVIDING)


def _bits(training: Training) -> int:
    return 32 if isinstance(training.compression, Coding) else training.compression.state_bits


def _places(training: Training) -> list[slice]:
    return [place for _, place in training.layout.places()]


def _stored_specs(training: Training) -> Iterator[TensorSpec]:
    for name, (size, _, _) in _ranges(training).items():
        if not _is_rounded(training):
            yield vector(name, size, _STORED[_bits(training)])
        elif _is_even(training, name):
            yield vector(name, size, "int8")
            yield vector(name + _SCALE, len(training.layout.weights))
        else:
            yield vector(name, size, "uint8")
            yield vector(name + _SCALE, 1, "int64")


def _over_root(mean: Array, arrays: Arrays) -> Array:
    """Divide the mean by the root of the square as it is stored, or give zero where that is."""
    square = restore_moment(arrays[_SQUARE], False, int(arrays[_SQUARE + _SCALE][0]))
    root = np.sqrt(square, out=square)
    return np.divide(mean, root, out=root, where=root > 0)


def _restore_stored(training: Training, arrays: Arrays) -> Arrays:
    return {name: _restored(arrays.pop(name)) for name in _ranges(training)}


def _restore_rounded(training: Training, arrays: Arrays) -> Arrays:
    floats = {}
    for name, (_, low, _) in _ranges(training).items():
        codes, scale = arrays[name], arrays[name + _SCALE]
        if not _is_even(training, name):
            floats[name] = restore_moment(codes, low < 0, int(scale[0]))
        else:
            floats[name] = restore_evenly(codes, scale, _places(training))
    if _is_even(training, _MEAN):
        floats[_MEAN] *= np.sqrt(floats[_SQUARE])
    return floats


def apply_gradient(
    descent: Descent, lr: float, weights: Buffer, total: Buffer, batches: int, state: State
) -> None:
    """Clip the mean gradient of so many `batches`, and take one step of `weights` and `state`."""
    norm, clip = descent.norm(total) / batches, state.training.optimizer.clip
    if not norm <= MAX_GRADIENT_NORM:
        raise TaskError(DIVERGED.format("the gradient"))
    state.steps += 1
    state.gradient_norms.append(norm)
    state.last_gradient = total
    scale = (clip / norm if 0 < clip < norm else 1) / batches
    descent.take(weights, total, state.moments, lr, state.steps, float(scale))
