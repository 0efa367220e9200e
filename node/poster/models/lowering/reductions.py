"""Lower sums, extremes, spreads and norms over axes, and running sums and products."""

import math
import operator
from collections.abc import Callable, Sequence

from market.compute.program.building.functions import absolute, exp, log, power, sign, sqrt
from market.compute.program.building.indexing import argmax, concatenate, take_along
from market.compute.program.building.tensor import Tensor, full, where
from market.compute.program.primitives import BOOL, FLOAT, INTEGER
from node.poster.models.lowering.rules import Call, Rules, cut, with_axis

rule = Rules()
Dims = int | Sequence[int] | None


def _axes(x: Tensor, dims: Dims) -> list[int]:
    """Return the axes that `dims` names. In ATen an empty list stands for all of them."""
    return x.axes(None if dims == [] else dims)


def _to_accumulate(call: Call, x: Tensor) -> Tensor:
    x = x.to(call.type_or(x.type))
    return x.to(INTEGER) if x.type == BOOL else x


def _flat(x: Tensor) -> Tensor:
    return x.reshape((x.size,))


def turned_over(x: Tensor) -> Tensor:
    """Reverse the order of values. Unlike a minus sign, this is safe for the least integer."""
    return -x if x.type == FLOAT else ~x


def _least(x: Tensor, dims: Dims = None) -> Tensor:
    return turned_over(turned_over(x).max(_axes(x, dims)))


def _any(x: Tensor, axis: int | None = None, _keepdim: bool = False) -> Tensor:
    return x.to(BOOL).sum(axis) > 0


rule("sum")(lambda call, x, _: _to_accumulate(call, x).sum())
rule("sum.dim_IntList")(lambda call, x, dims, *_: _to_accumulate(call, x).sum(_axes(x, dims)))
rule.plain("mean", lambda x, _: x.to(FLOAT).mean())
rule.plain("mean.dim", lambda x, dims, *_: x.to(FLOAT).mean(_axes(x, dims)))
rule.plain("max", Tensor.max)
rule.plain("min", _least)
rule.plain("amax", lambda x, dims, _: x.max(_axes(x, dims)))
rule.plain("amin", lambda x, dims, _: _least(x, dims))
rule.plain("any any.dim", _any)
rule.plain("all all.dim", lambda x, *rest: ~_any(~x.to(BOOL), *rest))


def _argmax(x: Tensor, axis: int | None) -> Tensor:
    return argmax(_flat(x), 0) if axis is None else argmax(with_axis(x), axis)


def _with_positions(x: Tensor, axis: int, keys: Tensor) -> list[Tensor]:
    positions = _argmax(keys, axis)
    return [take_along(with_axis(x), axis, positions), positions]


rule.plain("argmax", lambda x, axis, _: _argmax(x, axis))
rule.plain("argmin", lambda x, axis, _: _argmax(turned_over(x), axis))
rule.plain("max.dim", lambda x, axis, _: _with_positions(x, axis, x))
rule.plain("min.dim", lambda x, axis, _: _with_positions(x, axis, turned_over(x)))


def product(x: Tensor, axis: int) -> Tensor:
    """Multiply along an axis, half by half. The gradient needs no division, so zeros are safe."""
    axis %= x.ndim
    if not x.shape[axis]:
        return full(x.builder, (*x.shape[:axis], 1, *x.shape[axis + 1 :]), 1, x.type)
    while half := x.shape[axis] // 2:
        paired = cut(x, axis, 0, half) * cut(x, axis, half, 2 * half)
        x = concatenate([paired, cut(x, axis, -1, None)], axis) if x.shape[axis] % 2 else paired
    return x


def _running(call: Call, x: Tensor, axis: int, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Join each element with all before it, in steps that reach twice as far each time."""
    x, reach = with_axis(_to_accumulate(call, x)), 1
    while reach < x.shape[axis]:
        joined = join(cut(x, axis, 0, -reach), cut(x, axis, reach, None))
        x, reach = concatenate([cut(x, axis, 0, reach), joined], axis), 2 * reach
    return x


rule("prod")(lambda call, x, _: product(_flat(_to_accumulate(call, x)), 0))
rule("prod.dim_int")(lambda call, x, axis, *_: product(with_axis(_to_accumulate(call, x)), axis))
rule("cumsum")(lambda call, x, axis, _: _running(call, x, axis, operator.add))
rule("cumprod")(lambda call, x, axis, _: _running(call, x, axis, operator.mul))


@rule("logsumexp")
def _logsumexp(_: Call, x: Tensor, dims: Dims, _keepdim: bool) -> Tensor:
    plain, axes = x.detach().to(FLOAT), _axes(x, dims)
    largest = plain.max(axes)
    result = log(exp(plain - largest).sum(axes, unit=1.0)) + largest
    result = where(absolute(largest).equals(math.inf), largest, result)
    return result.with_gradient([x], lambda g: [g * exp(plain - result)])


def _variance(x: Tensor, dims: Dims, correction: float | None, _keepdim: bool) -> Tensor:
    axes, plain = _axes(x, dims), x.detach()
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    centred, count = plain - plain.mean(axes), max(count, 0)
    result = (centred * centred).sum(axes) / count
    return result.with_gradient([x], lambda g: [centred * (g * 2 / count)])


def _root(x: Tensor) -> Tensor:
    """This square root passes no gradient at zero."""
    root = sqrt(x.detach())
    return root.with_gradient([x], lambda g: [where(root.equals(0), 0.0, g / (root * 2))])


rule.plain("var.correction var.dim", _variance)
rule.plain("std.correction std.dim", lambda *arguments: _root(_variance(*arguments)))


@rule("linalg_vector_norm")
def _norm(_: Call, x: Tensor, order: float, dims: Dims, *_options: object) -> Tensor:
    axes = _axes(x, dims)
    if order == 2:
        return _root(power(x, 2).sum(axes))
    if order == 1:
        return absolute(x).sum(axes)
    if order == 0:
        return x.to(BOOL).sum(axes).to(FLOAT)
    if math.isinf(order):
        return absolute(x).max(axes) if order > 0 else _least(absolute(x), dims)
    sizes = absolute(x.detach())
    result = power(power(sizes, order).sum(axes), 1 / order)
    if order < 0:
        result = where(x.equals(0).sum(axes) > 0, 0.0, result)

    def backward(g: Tensor) -> list[Tensor]:
        slope = sign(x) * power(sizes / result, order - 1)
        return [where(x.equals(0) | result.equals(0), 0.0, g * slope)]

    return result.with_gradient([x], backward)
