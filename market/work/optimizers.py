"""The local optimiser, and the state that a shard carries from one task to the next."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from market.errors import TaskError
from market.work.compression import MAX_CHANGE
from market.work.descent import Descent, moments_of
from market.work.interpreter import to_tensor
from market.work.learning import Optimizer
from market.work.plan import Training
from market.work.tensors import Array, pack, unpack, vector, within

MAX_GRADIENT_NORM = 1e15
_LARGEST_MOMENT = 1e38

DIVERGED = "Training diverged: {} is not finite, or is far too large. Try a lower lr."


def learning_rate(training: Training, step: int) -> float:
    return training.optimizer.lr * training.schedule.share(step, training.steps)


def _most_steps(training: Training) -> int:
    """One lease may take every shard's steps. Past that, as after a rollback, the count stops."""
    return training.steps * training.shards


def _ranges(training: Training) -> dict[str, tuple[int, np.float32, np.float32]]:
    """Each moment's size and bounds."""
    optimizer = training.optimizer
    gradient = optimizer.clip or MAX_GRADIENT_NORM
    moments = moments_of(optimizer, training.layout, gradient, _most_steps(training))
    return {
        name: (moment.size, np.float32(moment.low), np.float32(min(moment.high, _LARGEST_MOMENT)))
        for name, moment in moments.items()
    }


@dataclass
class State:
    """Huge moments or a huge count would make later tasks free, so both have a range."""

    training: Training
    steps: int
    """Taken since the state was fresh."""
    moments: dict[str, Tensor]
    residual: Array
    """The change that compression has held back so far."""

    @classmethod
    def fresh(cls, training: Training, device: torch.device) -> Self:
        moments = {
            name: torch.zeros(size, dtype=torch.float32, device=device)
            for name, (size, _, _) in _ranges(training).items()
        }
        return cls(training, 0, moments, np.zeros(training.layout.parameters, np.float32))

    @classmethod
    def decode(cls, training: Training, blob: bytes, device: torch.device) -> Self:
        ranges = _ranges(training)
        specs = [vector("steps", 1, "int64"), vector("residual", training.layout.parameters)]
        specs += [vector(name, size) for name, (size, _, _) in ranges.items()]
        arrays = unpack("state", blob, specs)
        steps = int(arrays["steps"][0])
        in_range = 0 < steps <= _most_steps(training) and all(
            low <= arrays[name].min() and arrays[name].max() <= high
            for name, (_, low, high) in ranges.items()
        )
        if not (in_range and within(arrays["residual"], MAX_CHANGE)):
            raise TaskError("the carried state is out of range")
        moments = {name: to_tensor(arrays[name], device) for name in ranges}
        return cls(training, steps, moments, arrays["residual"])

    def encode(self) -> bytes:
        """Clamps first, so that an honest state is in range whatever its weights were."""
        arrays = {
            name: self.moments[name].clamp_(float(low), float(high)).cpu().numpy()
            for name, (_, low, high) in _ranges(self.training).items()
        }
        steps = np.array([min(self.steps, _most_steps(self.training))], np.int64)
        return pack("state", {"steps": steps, "residual": self.residual, **arrays})


def apply_gradient(
    optimizer: Optimizer, lr: float, weights: Tensor, gradient: Tensor, state: State
) -> None:
    """Clip `gradient` and take one step, changing it, `weights` and `state` in place."""
    norm = math.sqrt(float((gradient * gradient).sum()))
    if not norm <= MAX_GRADIENT_NORM:
        raise TaskError(DIVERGED.format("the gradient"))
    if 0 < optimizer.clip < norm:
        gradient *= optimizer.clip / norm
    state.steps += 1
    layout = state.training.layout
    Descent(optimizer, layout, lr, state.steps, weights, gradient, state.moments).take()
