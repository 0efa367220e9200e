"""Write a step of each optimiser, as in `torch.optim`, as a program on the vector of weights."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import accumulate, compress
from typing import Literal

import numpy as np

from market.base.errors import TaskError
from market.compute.program.building.builder import Builder
from market.compute.program.building.functions import absolute, clamp, maximum, sqrt
from market.compute.program.building.indexing import concatenate
from market.compute.program.building.products import dot_rows, mix_rows
from market.compute.program.building.tensor import Tensor, finish, placeholder, where
from market.compute.program.machines.interface import Buffer, Fixed, Machine
from market.compute.program.primitives import FLOAT, Shape
from market.compute.program.tensors import Arrays
from market.compute.training.learning import Optimizer, power
from market.settings.jobfile import OptimizerName

PARAMETER = 300
"""This is the cost of clipping one gradient entry and applying the optimiser to it."""
RMSPROP_ALPHA = 0.99
ADADELTA_RHO = 0.9
NADAM_DECAY = 0.004
NADAM_MEMORY = 64
"""Early momenta are about a half, so a product of more than these is zero beside 1."""
ADAFACTOR_DECAY = -0.8
ADAFACTOR_LEAST_SCALE = 1e-3
MUON_COEFFICIENTS, MUON_ITERATIONS = (3.4445, -4.775, 2.0315), 5
MUON_SIZE = 0.2
"""Muon's steps are scaled to this root mean square, like AdamW's, so one rate suits both."""
LARGE_WEIGHT = 100
"""Weight decay adds to the gradient. The moments' ranges leave room for weights of this size."""

Shapes = tuple[Shape, ...]
"""These are the shapes of the weights that lie end to end in one vector."""


@dataclass(frozen=True)
class Moment:
    size: int
    low: float
    high: float


def moments_of(
    optimizer: Optimizer, shapes: Shapes, largest_gradient: float, steps: int
) -> dict[str, Moment]:
    """Return what the optimiser keeps, and the range of each after so many steps."""
    gradient = 2 * (largest_gradient + optimizer.added_decay * LARGE_WEIGHT)
    size = sum(map(math.prod, shapes))
    mean, square = Moment(size, -gradient, gradient), Moment(size, 0, gradient * gradient)
    push = gradient if optimizer.name == "sgd" else 2 / math.sqrt(1 - RMSPROP_ALPHA)
    speed = push / (1 - optimizer.momentum)
    velocity = {"velocity": Moment(size, -speed, speed)} if optimizer.momentum else {}
    match optimizer.name:
        case "sgd":
            return velocity
        case "adam" | "adamw" if optimizer.amsgrad:
            return {"mean": mean, "square": square, "peak": square}
        case "adam" | "adamw" | "nadam" | "radam" | "muon":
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
            return {"square": Moment(sum(_factor_sizes(shapes)), 0, square.high)}


class Descent:
    """This takes an optimiser's steps on a machine."""

    def __init__(self, machine: Machine, optimizer: Optimizer, shapes: Shapes) -> None:
        if {*map(len, (optimizer.rates, optimizer.decays, optimizer.matrices))} - {0, len(shapes)}:
            raise TaskError("the optimiser's groups do not match the weights")
        self._machine = machine
        step = _Step(optimizer, shapes)
        _RULES[optimizer.name](step)
        self._formulas = step.formulas
        program = finish({"weights": step.weights, **step.moments})
        self._step = machine.load(program, Fixed(step.fixed))
        # Divided by their unit, the entries have squares below 4, whatever their size.
        unit = step.unscaled.unit()
        scaled = step.unscaled * (1 / unit)
        self._norm = machine.load(finish({"": sqrt((scaled * scaled).sum(unit=2.0)) * unit}))

    def norm(self, gradient: Buffer) -> float:
        """Return the length of a gradient, which is NaN if an entry is not finite."""
        return float(self._machine.get(self._norm({"gradient": gradient})[""])[0])

    def take(
        self,
        weights: Buffer,
        gradient: Buffer,
        moments: Mapping[str, Buffer],
        lr: float,
        number: int,
        scale: float = 1.0,
    ) -> None:
        """Change the vectors of weights and moments, by step `number` along `scale * gradient`.

        The first step has the number 1.
        """
        numbers = [scale, *(formula(lr, number) for formula in self._formulas)]
        inputs = {str(place): np.array(each) for place, each in enumerate(numbers)}
        changed = {"weights": weights, **moments}
        self._step({"gradient": gradient, **changed, **inputs}, changed)


class _Step:
    """A rule replaces `weights` and `moments` with their new values."""

    def __init__(self, optimizer: Optimizer, shapes: Shapes) -> None:
        self.optimizer, self.shapes = optimizer, shapes
        self.formulas: list[Callable[[float, int], float]] = []
        self.fixed: Arrays = {}
        self._builder, size = Builder(), sum(map(math.prod, shapes))
        self.weights, self.unscaled = self._input("weights", size), self._input("gradient", size)
        kept = moments_of(optimizer, shapes, 1, 1)
        self.moments = {name: self._input(name, moment.size) for name, moment in kept.items()}
        self.gradient = self.unscaled * self._input("0")
        if optimizer.added_decay:
            self.gradient += self._in_groups(self.weights * optimizer.added_decay, "decays")

    def each_step(self, formula: Callable[[float, int], float]) -> Tensor:
        """Return a number that follows from a step's learning rate and number."""
        self.formulas.append(lambda lr, number: float(formula(lr, number)))
        return self._input(str(len(self.formulas)))

    @cached_property
    def square_correction(self) -> Tensor:
        beta = self.optimizer.betas[1]
        return self.each_step(lambda _, number: 1 / math.sqrt(_reached(beta, number)))

    def average(self, name: str, latest: Tensor, decay: float) -> Tensor:
        self.moments[name] = self.moments[name] * decay + latest * (1 - decay)
        return self.moments[name]

    def average_gradient(self) -> Tensor:
        return self.average("mean", self.gradient, self.optimizer.betas[0])

    def average_square(self, decay: float) -> Tensor:
        return self.average("square", self.gradient * self.gradient, decay)

    def decay_weights(self) -> None:
        decay = self.optimizer.weight_decay - self.optimizer.added_decay
        if decay and (self.optimizer.rates or self.optimizer.decays):
            lost = self.weights * self.each_step(lambda lr, _: lr * decay)
            self.weights -= self._in_groups(self._in_groups(lost, "rates"), "decays")
        elif decay:
            self.weights *= self.each_step(lambda lr, _: 1 - lr * decay)

    def descend(self, direction: Tensor, share: Callable[[int], float] = lambda _: 1) -> None:
        """Move by the learning rate, or by a `share` of it that follows from the step's number."""
        change = direction * self.each_step(lambda lr, number: lr * share(number))
        self.weights -= self._in_groups(change, "rates")

    def descend_with_momentum(self, direction: Tensor) -> None:
        if momentum := self.optimizer.momentum:
            velocity = self.moments["velocity"] = self.moments["velocity"] * momentum + direction
            direction = direction + velocity * momentum if self.optimizer.nesterov else velocity
        self.descend(direction)

    def _in_groups(self, vector: Tensor, kind: Literal["rates", "decays"]) -> Tensor:
        """Scale each weight's part of a vector by its share, if the optimiser has groups."""
        if not (shares := getattr(self.optimizer, kind)):
            return vector
        sizes = [math.prod(shape) for shape in self.shapes]
        self.fixed[kind] = np.repeat(np.array(shares, np.float32), sizes)
        return vector * self._input(kind, sum(sizes))

    def _input(self, name: str, *shape: int) -> Tensor:
        return placeholder(self._builder, name, FLOAT, shape)


@lru_cache(maxsize=64)
def _reached(beta: float, steps: int) -> float:
    """Return the share of its true value that an average which began at zero has reached."""
    return 1 - power(beta, steps)


def _corrected_root(step: _Step, square: Tensor) -> Tensor:
    return sqrt(square) * step.square_correction + step.optimizer.eps


def _adam(step: _Step) -> None:
    beta1, beta2 = step.optimizer.betas
    mean, square = step.average_gradient(), step.average_square(beta2)
    if step.optimizer.amsgrad:
        square = step.moments["peak"] = maximum(step.moments["peak"], square)
    step.decay_weights()
    step.descend(mean / _corrected_root(step, square), lambda n: 1 / _reached(beta1, n))


def _adamax(step: _Step) -> None:
    (beta1, beta2), size = step.optimizer.betas, absolute(step.gradient) + step.optimizer.eps
    peak = step.moments["peak"] = maximum(step.moments["peak"] * beta2, size)
    step.descend(step.average_gradient() / peak, lambda n: 1 / _reached(beta1, n))


@lru_cache(maxsize=4 * NADAM_MEMORY)
def _nadam_momentum(beta: float, number: int) -> float:
    return beta * (1 - power(0.96, number * NADAM_DECAY) / 2)


def nadam_product(beta: float, steps: int) -> float:
    return math.prod(_nadam_momentum(beta, n) for n in range(1, min(steps, NADAM_MEMORY) + 1))


def _nadam(step: _Step) -> None:
    beta1, beta2 = step.optimizer.betas

    def of_gradient(number: int) -> float:
        return (1 - _nadam_momentum(beta1, number)) / (1 - nadam_product(beta1, number))

    def of_mean(number: int) -> float:
        ahead = _nadam_momentum(beta1, number + 1)
        return ahead / (1 - nadam_product(beta1, number) * ahead)

    scale = _corrected_root(step, step.average_square(beta2))
    step.descend(step.gradient / scale, of_gradient)
    step.descend(step.average_gradient() / scale, of_mean)


def _radam(step: _Step) -> None:
    beta1, beta2 = step.optimizer.betas

    def trust(_lr: float, number: int) -> float:
        """Return zero while too few gradients are in the average to trust its variance."""
        reached, limit = _reached(beta2, number), 2 / (1 - beta2) - 1
        length = limit - 2 * number * (1 - reached) / reached
        if length <= 5:
            return 0
        share = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        return math.sqrt(share * reached)

    mean, trusted = step.average_gradient(), step.each_step(trust)
    scale = sqrt(step.average_square(beta2)) + step.optimizer.eps
    step.descend(where(trusted > 0, mean / scale * trusted, mean), lambda n: 1 / _reached(beta1, n))


def _adagrad(step: _Step) -> None:
    total = step.moments["square"] = step.moments["square"] + step.gradient * step.gradient
    step.descend(step.gradient / (sqrt(total) + step.optimizer.eps))


def _adadelta(step: _Step) -> None:
    eps = step.optimizer.eps
    ratio = (step.moments["change"] + eps) / (step.average_square(ADADELTA_RHO) + eps)
    change = sqrt(ratio) * step.gradient
    step.average("change", change * change, ADADELTA_RHO)
    step.descend(change)


def _rmsprop(step: _Step) -> None:
    scale = sqrt(step.average_square(RMSPROP_ALPHA)) + step.optimizer.eps
    step.descend_with_momentum(step.gradient / scale)


def _factor_sizes(shapes: Shapes) -> Iterator[int]:
    """Yield how many squares Adafactor keeps for each weight.

    A matrix has one for each row and each column, and a vector has one for each entry.
    """
    for shape in shapes:
        size = math.prod(shape)
        yield math.prod(shape[:-2]) * sum(shape[-2:]) if len(shape) > 1 and size else size


def _adafactor(step: _Step) -> None:
    eps, share = step.optimizer.eps, step.each_step(lambda _, n: power(n, ADAFACTOR_DECAY))
    rates = step.optimizer.rates or (1,) * len(step.shapes)

    @cache
    def rate_of(share: float) -> Tensor:
        return step.each_step(lambda lr, number: min(lr * share, 1 / math.sqrt(number)))

    starts = accumulate(map(math.prod, step.shapes), initial=0)
    square_starts = accumulate(_factor_sizes(step.shapes), initial=0)
    changes, squares = [], []
    for shape, start, first, rate in zip(step.shapes, starts, square_starts, rates, strict=False):
        if not (size := math.prod(shape)):
            continue
        weights, gradient = (x[start : start + size] for x in (step.weights, step.gradient))
        earlier = step.moments["square"][first:][: next(_factor_sizes((shape,)))]
        square, variance = _factored((gradient * gradient).reshape(shape), earlier, share, eps)
        direction = gradient / sqrt(clamp(variance.reshape([size]), eps * eps))
        scale = clamp(_root_mean_square(weights), ADAFACTOR_LEAST_SCALE)
        length = rate_of(rate) * scale / clamp(_root_mean_square(direction), 1.0)
        changes.append(direction * length)
        squares.append(square)
    step.decay_weights()
    step.weights -= concatenate(changes, 0)
    step.moments["square"] = concatenate(squares, 0)


def _factored(latest: Tensor, square: Tensor, share: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return one weight's new moment, and the variance of each entry that follows from it."""
    if latest.ndim < 2:
        square += (latest - square) * share
        return square, square
    means = concatenate([latest.mean(-1)[..., 0], latest.mean(-2)[..., 0, :]], -1)
    square += (means.reshape([-1]) - square) * share
    factors, height = square.reshape(means.shape), latest.shape[-2]
    rows, columns = factors[..., :height], factors[..., height:]
    return square, (rows / clamp(rows.mean(-1), eps))[..., :, None] * columns[..., None, :]


def _root_mean_square(x: Tensor) -> Tensor:
    return sqrt((x * x).mean())


def _muon(step: _Step) -> None:
    (beta1, beta2), momentum = step.optimizer.betas, step.optimizer.momentum
    correction = step.each_step(lambda _, number: 1 / _reached(beta1, number))
    starts = accumulate(map(math.prod, step.shapes), initial=0)
    matrices = step.optimizer.matrices or (False,) * len(step.shapes)
    means, squares, directions = [], [], []
    for shape, start, is_matrix in zip(step.shapes, starts, matrices, strict=False):
        if not (size := math.prod(shape)):
            continue
        vectors = step.gradient, step.moments["mean"], step.moments["square"]
        gradient, mean, square = (each[start : start + size] for each in vectors)
        if is_matrix and len(shape) > 1:
            mean = mean * momentum + gradient * (1 - momentum)
            ahead = (mean * momentum + gradient * (1 - momentum)).reshape([shape[0], -1])
            direction = _orthogonalised(ahead) * (MUON_SIZE * math.sqrt(max(ahead.shape)))
        else:
            mean = mean * beta1 + gradient * (1 - beta1)
            square = square * beta2 + gradient * gradient * (1 - beta2)
            direction = mean / _corrected_root(step, square) * correction
        means.append(mean)
        squares.append(square)
        directions.append(direction.reshape([size]))
    step.moments = {"mean": concatenate(means, 0), "square": concatenate(squares, 0)}
    step.decay_weights()
    step.descend(concatenate(directions, 0))


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Bring a matrix's singular values near to one, by Newton and Schulz's iteration."""
    is_tall, (a, b, c) = matrix.shape[0] > matrix.shape[1], MUON_COEFFICIENTS
    x = matrix.transposed if is_tall else matrix
    x = x / clamp(sqrt((x * x).sum()), 1e-7)
    for _ in range(MUON_ITERATIONS):
        gram = dot_rows(x, x)
        x = x * a + mix_rows(gram * b + dot_rows(gram, gram) * c, x)
    return x.transposed if is_tall else x


def orthogonalising_effort(optimizer: Optimizer, shapes: Shapes) -> int:
    """Return what Muon adds to the cost of a step."""
    effort = 0
    for shape in compress(shapes, optimizer.matrices if optimizer.name == "muon" else ()):
        if size := math.prod(shape) * (len(shape) > 1):
            short = min(shape[0], size // shape[0])
            effort += MUON_ITERATIONS * (2 * short * size + short**3 + PARAMETER * size)
    return effort


_RULES: dict[OptimizerName, Callable[[_Step], None]] = {
    "sgd": lambda step: step.descend_with_momentum(step.gradient),
    "adam": _adam,
    "adamw": _adam,
    "adamax": _adamax,
    "nadam": _nadam,
    "radam": _radam,
    "adagrad": _adagrad,
    "adadelta": _adadelta,
    "rmsprop": _rmsprop,
    "adafactor": _adafactor,
    "muon": _muon,
}
