"""The local optimiser, and the state that a shard carries from one task to the next.

AdamW is the fused kernel, which unlike the unfused one rounds alike on AMD and Intel. It is called
directly, since `torch.optim` would add over a second of imports to every worker's start.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from market.errors import TaskError
from market.work.compression import MAX_CHANGE
from market.work.interpreter import to_tensor
from market.work.learning import Optimizer
from market.work.plan import Training
from market.work.rounds import MAX_STEPS
from market.work.tensors import Array, pack, unpack, vector, within

BETAS = (0.9, 0.999)
EPSILON = 1e-8
SGD_MOMENTUM = 0.9
MAX_GRADIENT_NORM = 1e15

DIVERGED = "Training diverged: {} is not finite, or is far too large. Try a lower lr."


def learning_rate(training: Training, step: int) -> float:
    warmup, peak = training.schedule.warmup_steps, training.optimizer.lr
    if step < warmup:
        return peak * (step + 1) / (warmup + 1)
    done = (step - warmup) / max(training.steps - warmup, 1)
    if training.schedule.name == "linear":
        return peak * (1 - done)
    if training.schedule.name == "cosine":
        # Rounded, because the last bit of a cosine depends on the C library.
        return peak * round((1 + math.cos(math.pi * done)) / 2, 7)
    return peak


def _moment_limits(optimizer: Optimizer) -> dict[str, tuple[float, float]]:
    """The range that each moment cannot leave, with room for rounding."""
    gradient = 2 * (optimizer.clip or MAX_GRADIENT_NORM)
    if optimizer.name == "sgd":
        return {"velocity": (-gradient / (1 - SGD_MOMENTUM), gradient / (1 - SGD_MOMENTUM))}
    return {"mean": (-gradient, gradient), "square": (0, gradient * gradient)}


@dataclass
class State:
    steps: int
    """Taken since the state was fresh."""
    moments: dict[str, Tensor]
    residual: Array
    """The change that compression has held back so far."""

    @classmethod
    def fresh(cls, training: Training, device: torch.device) -> Self:
        size = training.layout.parameters
        moments = {
            name: torch.zeros(size, dtype=torch.float32, device=device)
            for name in _moment_limits(training.optimizer)
        }
        return cls(0, moments, np.zeros(size, np.float32))

    @classmethod
    def decode(cls, training: Training, blob: bytes, device: torch.device) -> Self:
        limits = _moment_limits(training.optimizer)
        vectors = [vector(name, training.layout.parameters) for name in ("residual", *limits)]
        arrays = unpack("state", blob, [vector("steps", 1, "int64"), *vectors])
        steps = int(arrays["steps"][0])
        in_range = all(
            low <= float(arrays[name].min()) and float(arrays[name].max()) <= high
            for name, (low, high) in limits.items()
        )
        # One lease may take every shard's steps, and take them again after a rollback.
        if not (in_range and within(arrays["residual"], MAX_CHANGE) and 0 < steps <= MAX_STEPS**2):
            raise TaskError("the carried state is out of range")
        moments = {name: to_tensor(arrays[name], device) for name in limits}
        return cls(steps, moments, arrays["residual"])

    def encode(self) -> bytes:
        arrays = {name: moment.cpu().numpy() for name, moment in self.moments.items()}
        steps = np.array([self.steps], np.int64)
        return pack("state", {"steps": steps, "residual": self.residual, **arrays})


def apply_gradient(
    optimizer: Optimizer, lr: float, weights: Tensor, gradient: Tensor, state: State
) -> None:
    """Clip `gradient` and take one step, changing `weights` and `state` in place."""
    norm = math.sqrt(float((gradient * gradient).sum()))
    if not norm <= MAX_GRADIENT_NORM:
        raise TaskError(DIVERGED.format("the gradient"))
    if 0 < optimizer.clip < norm:
        gradient *= optimizer.clip / norm
    state.steps += 1
    if optimizer.name == "sgd":
        _sgd(optimizer, lr, weights, gradient, state)
    else:
        _adamw(optimizer, lr, weights, gradient, state)


def _sgd(optimizer: Optimizer, lr: float, weights: Tensor, gradient: Tensor, state: State) -> None:
    velocity = state.moments["velocity"].mul_(SGD_MOMENTUM).add_(gradient)
    weights.mul_(1 - lr * optimizer.weight_decay).sub_(velocity * lr)


def _adamw(
    optimizer: Optimizer, lr: float, weights: Tensor, gradient: Tensor, state: State
) -> None:
    torch._fused_adamw_(
        [weights],
        [gradient],
        [state.moments["mean"]],
        [state.moments["square"]],
        [],
        [torch.tensor(state.steps, dtype=torch.float32, device=weights.device)],
        lr=lr,
        beta1=BETAS[0],
        beta2=BETAS[1],
        weight_decay=optimizer.weight_decay,
        eps=EPSILON,
        amsgrad=False,
        maximize=False,
    )
