"""The local optimiser, and the state that a shard carries from one task to the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from market.base.errors import TaskError
from market.compute.program.tensors import Array, DType, pack, unpack, vector
from market.compute.training.compression import MAX_CHANGE
from market.compute.training.descent import Descent, moments_of
from market.compute.training.learning import Optimizer
from market.compute.training.plan import Training

MAX_GRADIENT_NORM = 1e15
_LARGEST_MOMENT = 1e38
_RESIDUAL = "residual"

DIVERGED = "Training diverged: {} is not finite, or is far too large. Try a lower lr."


class _Stored(NamedTuple):
    dtype: torch.dtype
    holder: torch.dtype
    """Of the same width, and known to numpy."""
    code: DType


_STORED = {
    16: _Stored(torch.bfloat16, torch.int16, "int16"),
    32: _Stored(torch.float32, torch.float32, "float32"),
}


def learning_rate(training: Training, step: int) -> float:
    return training.optimizer.lr * training.schedule.share(step, training.steps)


def _most_steps(training: Training) -> int:
    """One lease may take every shard's steps. Past that, as after a rollback, the count stops."""
    return training.steps * training.shards


def _ranges(training: Training) -> dict[str, tuple[int, float, float]]:
    """The size and bounds of each moment, and of the residual."""
    optimizer = training.optimizer
    gradient = optimizer.clip or MAX_GRADIENT_NORM
    moments = moments_of(optimizer, training.layout, gradient, _most_steps(training))
    return {
        name: (moment.size, float(moment.low), float(min(moment.high, _LARGEST_MOMENT)))
        for name, moment in moments.items()
    } | {_RESIDUAL: (training.layout.parameters, -MAX_CHANGE, MAX_CHANGE)}


@dataclass
class State:
    """A miner states its own, so the moments and the count must lie in their honest ranges."""

    training: Training
    steps: int
    """Taken since the state was fresh."""
    moments: dict[str, Tensor]
    residual: Array
    """The change that compression has held back so far."""
    gradient_norms: list[float] = field(default_factory=list)
    """One for each step of the current task. They go into its update's stamp, and no further."""

    @classmethod
    def fresh(cls, training: Training, device: torch.device) -> Self:
        moments = {
            name: torch.zeros(size, dtype=torch.float32, device=device)
            for name, (size, _, _) in _ranges(training).items()
        }
        residual = moments.pop(_RESIDUAL).cpu().numpy()
        return cls(training, 0, moments, residual)

    @classmethod
    def decode(cls, training: Training, blob: bytes, device: torch.device) -> Self:
        ranges = _ranges(training)
        kind = _STORED[training.compression.state_bits]
        specs = [vector(name, size, kind.code) for name, (size, _, _) in ranges.items()]
        arrays = unpack("state", blob, [vector("steps", 1, "int64"), *specs])
        steps = int(arrays.pop("steps")[0])
        stored = {name: torch.from_numpy(a).view(kind.dtype) for name, a in arrays.items()}
        moments = {name: tensor.to(torch.float32, copy=True) for name, tensor in stored.items()}
        for name, (_, *bounds) in ranges.items():
            low, high = torch.tensor(bounds).to(kind.dtype).tolist()
            least, most = moments[name].aminmax()
            if not (low <= least and most <= high and 0 < steps <= _most_steps(training)):
                raise TaskError("the carried state is out of range")
        residual = moments.pop(_RESIDUAL).numpy()
        return cls(training, steps, {n: m.to(device) for n, m in moments.items()}, residual)

    def encode(self) -> bytes:
        """Clamps first, so that an honest state is in range whatever its weights were."""
        kind = _STORED[self.training.compression.state_bits]
        tensors = self.moments | {_RESIDUAL: torch.from_numpy(self.residual)}
        arrays = {
            name: tensors[name].clamp_(low, high).to("cpu", kind.dtype).view(kind.holder).numpy()
            for name, (_, low, high) in _ranges(self.training).items()
        }
        steps = np.array([min(self.steps, _most_steps(self.training))], np.int64)
        return pack("state", {"steps": steps, **arrays})


def apply_gradient(
    optimizer: Optimizer, lr: float, weights: Tensor, pieces: Sequence[Tensor], state: State
) -> None:
    """Clip the gradient and take one step, changing its `pieces`, `weights` and `state`."""
    norm = math.sqrt(math.fsum(float(piece.dot(piece)) for piece in pieces))
    if not norm <= MAX_GRADIENT_NORM:
        raise TaskError(DIVERGED.format("the gradient"))
    excess = norm / optimizer.clip if 0 < optimizer.clip < norm else 1
    state.steps += 1
    state.gradient_norms.append(norm)
    layout = state.training.layout
    Descent(optimizer, layout, lr, state.steps, weights, pieces, excess, state.moments).take()
