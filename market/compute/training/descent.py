"""One step of each optimiser, as in `torch.optim`, on the vector of all weights.

`torch.optim` itself would add over a second of imports to every worker's start, and its square
roots round differently on AMD and Intel. Those of the fused Adam kernels do not.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from market.compute.training.learning import Optimizer, power
from market.compute.training.plan import WeightLayout
from market.settings.jobfile import OptimizerName

RMSPROP_ALPHA = 0.99
ADADELTA_RHO = 0.9
NADAM_DECAY = 0.004
NADAM_MEMORY = 64
"""Early momenta are about a half, so a product of more than these is zero beside 1."""
ADAFACTOR_DECAY = -0.8
ADAFACTOR_LEAST_SCALE = 1e-3
LARGE_WEIGHT = 100
"""Weight decay adds to the gradient. The moments' ranges leave room for weights of this size."""


@dataclass(frozen=True)
class Moment:
    size: int
    low: float
    high: float


def moments_of(
    optimizer: Optimizer, layout: WeightLayout, largest_gradient: float, steps: int
) -> dict[str, Moment]:
    """What the optimiser keeps, and the range of each for so many steps, with room for rounding."""
    gradient = 2 * (largest_gradient + optimizer.added_decay * LARGE_WEIGHT)
    size = layout.parameters
    mean, square = Moment(size, -gradient, gradient), Moment(size, 0, gradient * gradient)
    push = gradient if optimizer.name == "sgd" else 2 / math.sqrt(1 - RMSPROP_ALPHA)
    speed = push / (1 - optimizer.momentum)
    velocity = {"velocity": Moment(size, -speed, speed)} if optimizer.momentum else {}
    match optimizer.name:
        case "sgd":
            return velocity
        case "adam" | "adamw" if optimizer.amsgrad:
            return {"mean": mean, "square": square, "peak": square}
        case "adam" | "adamw" | "nadam" | "radam":
            return {"mean": mean, "square": square}
        case "adamax":
            return {"mean": mean, "peak": Moment(size, 0, gradient + optimizer.eps)}
        case "adagrad":
            return {"square": Moment(size, 0, square.high * steps)}
        case "adadelta":
            return {"square": square, "change": square}
        case "rmsprop":
            return {"square": square, **velocity}
        case "adafactor":
            return {"square": Moment(sum(_factor_sizes(layout)), 0, square.high)}


@dataclass(frozen=True)
class Descent:
    """One step. Taking it changes the three kinds of tensor in place."""

    optimizer: Optimizer
    layout: WeightLayout
    lr: float
    number: int
    """From 1."""
    weights: Tensor
    pieces: Sequence[Tensor]
    """Of the gradient, in order and not yet clipped."""
    excess: float
    """What clipping divides the gradient by."""
    moments: dict[str, Tensor]

    @cached_property
    def gradient(self) -> Tensor:
        whole = torch.cat(list(self.pieces)) if len(self.pieces) > 1 else self.pieces[0]
        if self.excess > 1:
            whole /= self.excess
        decay = self.optimizer.added_decay
        return whole.add_(self.weights, alpha=decay) if decay else whole

    def take(self) -> None:
        _RULES[self.optimizer.name](self)

    def average_gradient(self) -> Tensor:
        return self.moments["mean"].lerp_(self.gradient, 1 - self.optimizer.betas[0])

    def average_square(self, decay: float) -> Tensor:
        square = self.moments["square"].mul_(decay)
        return square.addcmul_(self.gradient, self.gradient, value=1 - decay)

    def correction(self, beta: float) -> float:
        """What an average that began at zero has reached of its true value."""
        return 1 - power(beta, self.number)

    def move(self, direction: Tensor) -> None:
        """Descend, with momentum if the optimiser has any."""
        if momentum := self.optimizer.momentum:
            velocity = self.moments["velocity"].mul_(momentum).add_(direction)
            is_ahead = self.optimizer.nesterov
            direction = direction.add_(velocity, alpha=momentum) if is_ahead else velocity
        self.weights.sub_(direction, alpha=self.lr)


def _root(tensor: Tensor) -> Tensor:
    """Unlike `sqrt`, both are exact operations on every processor."""
    return tensor.rsqrt().reciprocal_()


def _adam(step: Descent) -> None:
    """The kernel clips the pieces where they lie, which saves two passes over the gradient."""
    optimizer, moments = step.optimizer, step.moments
    pieces, excess = ([step.gradient], 1.0) if optimizer.added_decay else (step.pieces, step.excess)

    def cut(vector: Tensor) -> tuple[Tensor, ...]:
        return torch.split(vector, [len(piece) for piece in pieces])

    torch._fused_adamw_(
        cut(step.weights),
        list(pieces),
        cut(moments["mean"]),
        cut(moments["square"]),
        cut(moments["peak"]) if optimizer.amsgrad else [],
        [step.weights.new_tensor(step.number)] * len(pieces),
        lr=step.lr,
        beta1=optimizer.betas[0],
        beta2=optimizer.betas[1],
        weight_decay=optimizer.weight_decay - optimizer.added_decay,
        eps=optimizer.eps,
        amsgrad=optimizer.amsgrad,
        maximize=False,
        grad_scale=step.weights.new_tensor(excess) if excess > 1 else None,
    )


def _adamax(step: Descent) -> None:
    (beta1, beta2), peak = step.optimizer.betas, step.moments["peak"]
    torch.maximum(peak.mul_(beta2), step.gradient.abs().add_(step.optimizer.eps), out=peak)
    step.weights.addcdiv_(step.average_gradient(), peak, value=-step.lr / step.correction(beta1))


@lru_cache(maxsize=4 * NADAM_MEMORY)
def _nadam_momentum(beta: float, number: int) -> float:
    return beta * (1 - power(0.96, number * NADAM_DECAY) / 2)


def nadam_product(beta: float, steps: int) -> float:
    return math.prod(_nadam_momentum(beta, n) for n in range(1, min(steps, NADAM_MEMORY) + 1))


def _nadam(step: Descent) -> None:
    beta1, beta2 = step.optimizer.betas
    now, then = (_nadam_momentum(beta1, step.number + ahead) for ahead in (0, 1))
    product = nadam_product(beta1, step.number)
    scale = _root(step.average_square(beta2) / step.correction(beta2)).add_(step.optimizer.eps)
    mean = step.average_gradient()
    step.weights.addcdiv_(step.gradient, scale, value=-step.lr * (1 - now) / (1 - product))
    step.weights.addcdiv_(mean, scale, value=-step.lr * then / (1 - product * then))


def _radam(step: Descent) -> None:
    beta1, beta2 = step.optimizer.betas
    mean, square = step.average_gradient(), step.average_square(beta2)
    lr, reached = step.lr / step.correction(beta1), step.correction(beta2)
    limit = 2 / (1 - beta2) - 1
    length = limit - 2 * step.number * (1 - reached) / reached
    if length <= 5:  # Too few gradients are in the average to trust its variance.
        step.weights.sub_(mean, alpha=lr)
        return
    trust = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
    scale = _root(square).add_(step.optimizer.eps)
    step.weights.addcdiv_(mean, scale, value=-lr * math.sqrt(trust * reached))


def _adagrad(step: Descent) -> None:
    total = step.moments["square"].addcmul_(step.gradient, step.gradient)
    step.weights.addcdiv_(step.gradient, _root(total).add_(step.optimizer.eps), value=-step.lr)


def _adadelta(step: Descent) -> None:
    eps, changes = step.optimizer.eps, step.moments["change"]
    ratio = (step.average_square(ADADELTA_RHO) + eps).div_(changes + eps)
    change = ratio.rsqrt_().mul_(step.gradient)
    changes.mul_(ADADELTA_RHO).addcmul_(change, change, value=1 - ADADELTA_RHO)
    step.weights.sub_(change, alpha=step.lr)


def _rmsprop(step: Descent) -> None:
    scale = _root(step.average_square(RMSPROP_ALPHA)).add_(step.optimizer.eps)
    step.move(step.gradient.div_(scale))


def _factor_sizes(layout: WeightLayout) -> Iterator[int]:
    """A matrix keeps one square for each row and each column. A vector keeps them all."""
    for spec in layout.weights:
        is_factored = len(spec.shape) > 1 and spec.size
        yield math.prod(spec.shape[:-2]) * sum(spec.shape[-2:]) if is_factored else spec.size


def _adafactor(step: Descent) -> None:
    eps, share = step.optimizer.eps, power(step.number, ADAFACTOR_DECAY)
    lr = min(step.lr, 1 / math.sqrt(step.number))
    squares = torch.split(step.moments["square"], list(_factor_sizes(step.layout)))
    for (spec, place), square in zip(step.layout.places(), squares, strict=True):
        if not spec.size:
            continue
        weights, gradient = (flat[place].view(spec.shape) for flat in (step.weights, step.gradient))
        variance = _factored_variance(gradient * gradient, square, share, eps)
        direction = variance.clamp(min=eps * eps).rsqrt_().mul_(gradient)
        scale = max(_root_mean_square(weights), ADAFACTOR_LEAST_SCALE)
        weights.mul_(1 - step.lr * step.optimizer.weight_decay)
        weights.sub_(direction.mul_(lr * scale / max(_root_mean_square(direction), 1)))


def _factored_variance(latest: Tensor, square: Tensor, share: float, eps: float) -> Tensor:
    if latest.dim() < 2:
        return square.view_as(latest).lerp_(latest, share)
    factors = square.view(*latest.shape[:-2], -1)
    factors.lerp_(torch.cat([latest.mean(-1), latest.mean(-2)], -1), share)
    rows, columns = torch.split(factors, list(latest.shape[-2:]), -1)
    rows = rows / rows.mean(-1, keepdim=True).clamp_(min=eps)
    return rows[..., :, None] * columns[..., None, :]


def _root_mean_square(tensor: Tensor) -> float:
    return math.sqrt(float((tensor * tensor).mean()))


_RULES: dict[OptimizerName, Callable[[Descent], None]] = {
    "sgd": lambda step: step.move(step.gradient),
    "adam": _adam,
    "adamw": _adam,
    "adamax": _adamax,
    "nadam": _nadam,
    "radam": _radam,
    "adagrad": _adagrad,
    "adadelta": _adadelta,
    "rmsprop": _rmsprop,
    "adafactor": _adafactor,
}
