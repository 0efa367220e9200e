"""Lower dropout and the other random operators. `draws.py` mirrors what each one draws."""

import math
from collections.abc import Sequence

from market.compute.program import views
from market.compute.program.building.functions import clamp, log1p
from market.compute.program.building.indexing import argsort
from market.compute.program.building.randomness import normal, uniform
from market.compute.program.building.tensor import Tensor, where
from market.compute.program.primitives import INTEGER, Shape
from node.poster.models.lowering.rules import Call, Rules

rule = Rules()
_BITS = 24
_SELU_FLOOR = 1.7580993408473766


def _noted(call: Call, draw: Tensor) -> Tensor:
    call.draws.append(draw)
    return draw


def _uniform(call: Call, shape: Shape, order: Sequence[int] | None = None) -> Tensor:
    return _noted(call, uniform(call.builder, shape, order))


def _normal(call: Call) -> Tensor:
    return _noted(call, normal(call.builder, call.shape))


def dropout(call: Call, x: Tensor, rate: float, shape: Shape | None = None) -> Tensor:
    """Drop elements, or whole stretches where the draws have a smaller `shape`."""
    if rate in (0, 1) or not x.size:
        return x * (1 - rate)
    is_dropped = _uniform(call, shape or x.shape, views.memory_order(x.view)) < rate
    return where(is_dropped, 0.0, x * (1 / (1 - rate)))


@rule("dropout")
def _dropout(call: Call, x: Tensor, rate: float, is_on: bool) -> Tensor:
    return dropout(call, x, rate) if is_on and rate else x


@rule("feature_dropout")
def _feature_dropout(call: Call, x: Tensor, rate: float, is_on: bool) -> Tensor:
    return dropout(call, x, rate, x.shape[:2] + (1,) * (x.ndim - 2)) if is_on and rate else x


@rule("alpha_dropout")
def _alpha_dropout(call: Call, x: Tensor, rate: float, is_on: bool) -> Tensor:
    if not is_on or rate in (0, 1) or not x.size:
        return _dropout(call, x, rate, is_on)
    scale = 1 / math.sqrt((_SELU_FLOOR**2 * rate + 1) * (1 - rate))
    return (where(_uniform(call, x.shape) < rate, -_SELU_FLOOR, x) + _SELU_FLOOR * rate) * scale


rule("rand rand_like")(lambda call, *_: _uniform(call, call.shape))
rule("uniform")(lambda call, x, low, high, _: _uniform(call, x.shape) * (high - low) + low)
rule("randn randn_like")(lambda call, *_: _normal(call))
rule("normal_functional")(lambda call, _x, mean, spread, _: _normal(call) * spread + mean)
rule("bernoulli")(lambda call, x, _: _noted(call, (uniform(x.builder, x.shape) < x).to(x.type)))


@rule("bernoulli.p")
def _bernoulli(call: Call, x: Tensor, chance: float | None, _generator: None) -> Tensor:
    """Only the in-place form has the default chance."""
    return ~(_uniform(call, x.shape) < (0.5 if chance is None else 1 - chance))


@rule("exponential")
def _exponential(call: Call, x: Tensor, rate: float, _generator: None) -> Tensor:
    """The result is never zero, since `gumbel_softmax` takes its logarithm."""
    above_zero = clamp(uniform(call.builder, x.shape), 2.0 ** -(_BITS + 1))
    return _noted(call, -log1p(-above_zero)) / rate


def _integers(call: Call, bits: int) -> Tensor:
    first, *others = (
        (uniform(call.builder, call.shape) * 2.0**_BITS).to(INTEGER)
        for _ in range(math.ceil(bits / _BITS))
    )
    for more in others:
        first = first * 2**_BITS + more
    return first


@rule("randint.low")
def _randint(call: Call, low: int, high: int, *_: object) -> Tensor:
    count = min(high - low, 2**63 - 1)
    drawn = _integers(call, min(count.bit_length() + _BITS, 64))
    return _noted(call, drawn - drawn // count * count) + low


rule("randint")(lambda call, high, *_: _randint(call, 0, high))
rule("randperm")(lambda call, *_: _noted(call, argsort(_integers(call, 2 * _BITS), 0)))
