"""Define elementwise functions as fixed sequences of primitives, each good to a few last bits."""

import math
from collections.abc import Sequence

from market.compute.program.building.tensor import Operand, Tensor, alike, apply, where
from market.compute.program.primitives import FLOAT

_SMALLEST = 2.0**-149
_SMALLEST_NORMAL = 2.0**-126
_LN_2 = 0.6931471805599453
_HALF_PI = (1.5703125, 4.825592041015625e-4, 1.2665987014770508e-6, 9.920936294705029e-10)
"""All parts but the last have eight bits, so their products with 65,536 turns are exact."""
_TAIL = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_TAIL_SLOPE = 0.3275911
"""With `_TAIL`, this gives erfc to 1.5e-7: formula 7.1.26 of Abramowitz and Stegun."""
_ERF_SLOPE = 2 / math.sqrt(math.pi)
_MOST_MULTIPLIED = 16


def polynomial(x: Tensor, factors: Sequence[float]) -> Tensor:
    """Return `factors[0] + factors[1] * x + ...` by Horner's rule."""
    total = x * factors[-1]
    for factor in reversed(factors[1:-1]):
        total = (total + factor) * x
    return total + factors[0]


def is_nan(x: Tensor) -> Tensor:
    return ~x.equals(x)


def sign(x: Tensor) -> Tensor:
    return (x > 0).to(x.type) - (x < 0).to(x.type)


def absolute(x: Tensor) -> Tensor:
    plain = x.detach()
    return where(plain < 0, -plain, plain + 0).with_gradient([x], lambda g: [g * sign(x)])


def maximum(first: Tensor, second: Operand) -> Tensor:
    """Return the larger, or NaN if either is. Operands that tie share the gradient."""
    a, b = alike(first, second)
    larger = where((a > b) | is_nan(a), a, b)

    def backward(g: Tensor) -> list[Tensor]:
        g = where(a.equals(b), g * 0.5, g)
        return [where(a < b, 0.0, g), where(b < a, 0.0, g)]

    return larger.with_gradient([a, b], backward)


def minimum(first: Tensor, second: Operand) -> Tensor:
    return -maximum(-first, -second)


def clamp(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def floor(x: Tensor) -> Tensor:
    return apply("floor", x) if x.type == FLOAT else x


def nearest(x: Tensor) -> Tensor:
    """Round to a whole number, with ties to even."""
    return apply("round", x) if x.type == FLOAT else x


def sqrt(x: Tensor) -> Tensor:
    root = apply("sqrt", x.to(FLOAT))
    return root.with_gradient([x], lambda g: [g / (root * 2)])


def rsqrt(x: Tensor) -> Tensor:
    result = 1 / sqrt(x.detach())
    return result.with_gradient([x], lambda g: [g * (result * result * result * -0.5)])


def exp(x: Tensor) -> Tensor:
    result = apply("exp", x.to(FLOAT))
    return result.with_gradient([x], lambda g: [g * result])


def expm1(x: Tensor) -> Tensor:
    plain = x.detach().to(FLOAT)
    series = plain * polynomial(plain, [1 / math.factorial(n) for n in range(1, 9)])
    result = where(plain * plain < 0.25, series, exp(plain) - 1)
    return result.with_gradient([x], lambda g: [g * exp(plain)])


def log(x: Tensor) -> Tensor:
    plain = x.detach().to(FLOAT)
    is_tiny = plain < _SMALLEST_NORMAL
    normal = where(is_tiny, plain * 2.0**24, plain)
    exponent = apply("exponent", normal)
    mantissa = normal / apply("power_of_two", exponent)
    is_high = mantissa > math.sqrt(2)
    mantissa = where(is_high, mantissa * 0.5, mantissa)
    exponent = exponent + is_high.to(FLOAT) - is_tiny.to(FLOAT) * 24
    ratio = (mantissa - 1) / (mantissa + 1)
    result = exponent * _LN_2 + ratio * polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    result = where(plain > 0, result, where(plain.equals(0), -math.inf, math.nan))
    return where(plain.equals(math.inf), plain, result).with_gradient([x], lambda g: [g / x])


def log1p(x: Tensor) -> Tensor:
    plain = x.detach().to(FLOAT)
    whole = plain + 1
    lost = where((whole > 0) & (whole < 2), (plain - (whole - 1)) / whole, 0)
    return (log(whole) + lost).with_gradient([x], lambda g: [g / whole])


def power(x: Tensor, exponent: float) -> Tensor:
    """Raise to a fixed power."""
    if exponent == 0:
        return where(is_nan(x), 1, 1).to(x.type)
    if exponent < 0:
        return 1 / power(x, -exponent)
    plain, is_whole = x.detach(), float(exponent).is_integer()
    if exponent == 0.5:
        result = sqrt(plain)
    elif is_whole and (exponent <= _MOST_MULTIPLIED or x.type != FLOAT):
        result = plain
        for bit in f"{int(exponent):b}"[1:]:
            result = result * result * plain if bit == "1" else result * result
    else:
        result = exp(log(absolute(plain) if is_whole else plain) * exponent)
        result = result * sign(plain) if is_whole and exponent % 2 else result
    return result.with_gradient([x], lambda g: [g * (power(plain, exponent - 1) * exponent)])


def sigmoid(x: Tensor) -> Tensor:
    result = 1 / (exp(-x.detach()) + 1)
    return result.with_gradient([x], lambda g: [g * (result * (1 - result))])


def tanh(x: Tensor) -> Tensor:
    plain = x.detach().to(FLOAT)
    square = plain * plain
    series = plain * polynomial(square, (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
    result = where(square < 0.09, series, 1 - 2 / (exp(plain * 2) + 1))
    return result.with_gradient([x], lambda g: [g * (1 - result * result)])


def _tail(x: Tensor) -> Tensor:
    """Return erfc(|x|)."""
    near = 1 / (where(x < 0, -x, x) * _TAIL_SLOPE + 1)
    return near * polynomial(near, _TAIL) * exp(-(x * x))


def erf(x: Tensor) -> Tensor:
    plain = x.detach().to(FLOAT)
    square = plain * plain
    factors = [_ERF_SLOPE * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)]
    far = (1 - _tail(plain)) * sign(plain)
    result = where(square < 0.25, plain * polynomial(square, factors), far)
    return result.with_gradient([x], lambda g: [g * (exp(-square) * _ERF_SLOPE)])


def _sine(x: Tensor, quarter_turns: int) -> Tensor:
    """Return sin(x + `quarter_turns` * pi / 2)."""
    rest = x.detach().to(FLOAT)
    turns = nearest(rest * (2 / math.pi))
    for part in _HALF_PI:
        rest = rest - turns * part
    rest = clamp(rest, -1.0, 1.0)
    square, turns = rest * rest, turns + quarter_turns
    sine = rest * polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)])
    cosine = polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(6)])
    halves = floor(turns * 0.5)
    result = where(turns.equals(halves * 2), sine, cosine)
    result = where(halves.equals(floor(halves * 0.5) * 2), result, -result)
    return result.with_gradient([x], lambda g: [g * _sine(x, quarter_turns + 1)])


def sin(x: Tensor) -> Tensor:
    return _sine(x, 0)


def cos(x: Tensor) -> Tensor:
    return _sine(x, 1)


def relu(x: Tensor) -> Tensor:
    return where(x < (_SMALLEST if x.type == FLOAT else 1), 0, x)


def silu(x: Tensor) -> Tensor:
    plain = x.detach()
    gate = sigmoid(plain)
    result = plain * gate
    return result.with_gradient([x], lambda g: [g * (gate + result * (1 - gate))])


def gelu(x: Tensor, *, by_tanh: bool = False) -> Tensor:
    plain = x.detach()
    if by_tanh:
        linear, cubic = 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715
        square = plain * plain
        gate = sigmoid(plain * (square * cubic + linear))
        slope = gate * (1 - gate) * (square * (3 * cubic) + linear)
    else:
        scaled = plain * math.sqrt(0.5)
        tail = _tail(scaled) * 0.5
        gate = where(scaled < 0, tail, 1 - tail)
        slope = exp(-(scaled * scaled)) * (1 / math.sqrt(2 * math.pi))
    # Computed beside the result, the derivative is the only array that the backward pass reads.
    derivative = gate + plain * slope
    return (plain * gate).with_gradient([x], lambda g: [g * derivative])
