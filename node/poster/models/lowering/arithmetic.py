"""Lower elementwise arithmetic, comparisons and logic."""

import math
import operator
from functools import cache

import numpy as np
import torch

from market.compute.program.building import functions
from market.compute.program.building.functions import absolute, clamp, floor, is_nan, log, nearest
from market.compute.program.building.tensor import Operand, Tensor, alike, apply, full, where
from market.compute.program.primitives import BOOL, FLOAT, INTEGER
from node.poster.models.lowering.rules import Call, Rules

rule = Rules()
comparison = Rules()

for _name in ("cos", "erf", "exp", "expm1", "floor", "log", "log1p", "maximum", "minimum"):
    rule.plain(_name, getattr(functions, _name))
for _name in ("rsqrt", "sign", "sin", "sqrt"):
    rule.plain(_name, getattr(functions, _name))
for _name in ("ge", "gt", "le", "lt"):
    comparison.plain(f"{_name}.Scalar {_name}.Tensor", getattr(operator, _name))

comparison.plain("eq.Scalar eq.Tensor", Tensor.equals)
comparison.plain("ne.Scalar ne.Tensor", lambda a, b: ~a.equals(b))
comparison.plain("isnan", is_nan)
comparison.plain("__and__.Tensor bitwise_and.Tensor", operator.and_)
comparison.plain("__or__.Tensor bitwise_or.Tensor", operator.or_)
comparison.plain("bitwise_xor.Tensor", operator.xor)
comparison.plain("bitwise_not", operator.invert)
comparison.plain("logical_and", lambda a, b: a.to(BOOL) & b.to(BOOL))
comparison.plain("logical_or", lambda a, b: a.to(BOOL) | b.to(BOOL))
comparison.plain("logical_not", lambda x: ~x.to(BOOL))


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


rule.plain("add.Tensor", lambda a, b, alpha: a + scaled(b, alpha))
rule.plain("sub.Tensor", lambda a, b, alpha: a - scaled(b, alpha))
rule.plain("rsub.Scalar", lambda x, number, alpha: number - scaled(x, alpha))
rule.plain("mul.Tensor", operator.mul)
rule.plain("div.Tensor", operator.truediv)
rule.plain("neg", operator.neg)
rule.plain("abs", absolute)
rule.plain("reciprocal", lambda x: 1 / x)
rule.plain("square", lambda x: functions.power(x.to(INTEGER) if x.type == BOOL else x, 2))
rule.plain("lerp.Scalar", lambda start, end, weight: start + (end - start) * weight)


@cache
def _clamp_passes_at_bounds() -> bool:
    """Return whether this release of torch gives a gradient to a value that lies on a bound."""
    with torch.enable_grad():
        x = torch.zeros((), requires_grad=True, device="cpu")
        return bool(torch.autograd.grad(x.clamp(0), x)[0])


def _clamp(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    if _clamp_passes_at_bounds() or isinstance(low, Tensor) or isinstance(high, Tensor):
        return clamp(x, low, high)
    return strict_clamp(x, low, high)


def strict_clamp(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    """Unlike `clamp`, this passes no gradient at the bounds themselves."""
    x = x if low is None else where(x <= low, low, x)
    return x if high is None else where(x >= high, high, x)


rule.plain("clamp clamp_min", _clamp)
rule.plain("clamp_max", lambda x, high: _clamp(x, None, high))
rule.plain("round", nearest)
rule.plain("ceil", lambda x: -floor(-x))


def _trunc(x: Tensor) -> Tensor:
    return where(x < 0, -floor(-x), floor(x))


rule.plain("trunc", _trunc)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Split into two floats of 12 bits each, whose products are exact."""
    grown = x * 4097.0
    high = grown - (grown - x)
    return high, x - high


def _divmod(first: Tensor, second: Operand) -> tuple[Tensor, Tensor]:
    """Divide as Python does. The rounded quotient alone would make 1 // 0.1 ten, and not nine."""
    a, b = (x.detach() for x in alike(first, second))
    whole = a // b
    if a.type != FLOAT:
        return whole, a - whole * b
    (high, low), (b_high, b_low), rough = _halves(whole), _halves(b), whole * b
    lost = high * b_high - rough + high * b_low + low * b_high + low * b_low
    rest = where(whole.equals(0), a, a - rough - where(is_nan(lost), 0.0, lost))
    is_over = where(b < 0, rest > 0, rest < 0)
    return whole - is_over, where(is_over, rest + b, rest)


rule.plain("floor_divide", lambda a, b: _divmod(a, b)[0])
rule.plain("remainder.Scalar", lambda x, b: _divmod(x, b)[1].with_gradient([x], lambda g: [g]))


@rule("div.Tensor_mode")
def _divide(_: Call, a: Tensor, b: Tensor, rounding: str | None) -> Tensor:
    if rounding is None:
        return a / b
    if rounding == "trunc" and FLOAT in (a.type, b.type):
        return _trunc(a / b)
    whole, rest = _divmod(a, b)
    return whole + ((whole < 0) & ~rest.equals(0)) if rounding == "trunc" else whole


@rule("pow.Tensor_Scalar")
def _power(_: Call, x: Tensor, exponent: float) -> Tensor:
    is_float = x.type == FLOAT or isinstance(exponent, float)
    return functions.power(x.to(FLOAT if is_float else INTEGER), exponent)


@rule("pow.Scalar")
def _exponential(_: Call, base: float, x: Tensor) -> Tensor:
    if x.type != FLOAT and not isinstance(base, float):
        return _integer_power(int(base), x.to(INTEGER))
    plain = x.detach().to(FLOAT)
    if base == 0:
        return where(plain < 0, math.inf, plain.equals(0).to(FLOAT))
    doublings = clamp(plain * math.log2(abs(base)), -200.0, 200.0)
    whole = floor(doublings)  # Powers of two then come out exactly.
    result = functions.exp((doublings - whole) * math.log(2)) * apply("power_of_two", whole)
    is_whole = floor(plain).equals(plain)
    if float(base).is_integer():  # Cast to an integer, 10.0 ** 2 must not give 99.
        result = where(is_whole & (plain > 0), nearest(result), result)
    if base < 0:
        signed = where(floor(plain * 0.5).equals(plain * 0.5), result, -result)
        result = where(is_whole, signed, math.nan)
    slope = math.log(base) if base > 0 else math.nan
    return result.with_gradient([x], lambda g: [g * result * slope])


def _integer_power(base: int, x: Tensor) -> Tensor:
    if base == 0:
        return x.equals(0).to(INTEGER)
    result, factor = full(x.builder, (), 1, INTEGER), full(x.builder, (), base, INTEGER)
    for bit in range(6):  # A larger exponent overflows.
        result, factor = where((x & 2**bit).equals(0), result, result * factor), factor * factor
    return result if abs(base) == 1 else where((x < 0) | (x > 63), 0, result)


def xlogy(first: Tensor, second: Tensor) -> Tensor:
    x, y = alike(first, second, FLOAT)
    is_zero, logarithm = x.equals(0), log(y)
    return where(is_zero & ~is_nan(y), 0.0, x * logarithm).with_gradient(
        [x, y], lambda g: [where(is_zero & (y <= 0), 0.0, g * logarithm), g * x / y]
    )


rule.plain("xlogy.Tensor", xlogy)


@rule("nan_to_num")
def _nan_to_num(
    call: Call, x: Tensor, nan: float | None, high: float | None, low: float | None
) -> Tensor:
    if x.type != FLOAT:
        return x
    largest = float(np.finfo(np.float16 if call.dtype == "float16" else np.float32).max)
    result = where(x.equals(math.inf), largest if high is None else high, x)
    result = where(x.equals(-math.inf), -largest if low is None else low, result)
    return where(is_nan(x), nan or 0.0, result)
