"""Compute a program slowly and plainly, with Python's integers and fractions.

This is the specification of the exact class. A float32 is held in a Python float, which only
stores it: every finite result is worked out exactly and then rounded by `to_float32`.
"""

import itertools
import math
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from market.compute.program import composites
from market.compute.program.primitives import (
    BOOL,
    ELEMENTWISE,
    FLOAT,
    LARGEST_DIGIT,
    LARGEST_INTEGER,
    LARGEST_TERM,
    RANDOM_STEPS,
    REDUCTIONS,
    SCATTERS,
    SMALLEST_UNIT,
    Node,
    Program,
    View,
    product_shapes,
)
from market.compute.program.views import reduced_strides

Elements = list[Any]


def run(program: Program, inputs: Mapping[str, Sequence[Any]]) -> dict[str, Elements]:
    """Return the elements of each output, from the elements of each input."""
    values: list[Elements] = []

    def read(view: View) -> Elements:
        return [values[view.value][place] for place in _places(view)]

    for node in program.nodes:
        operands = [read(view) for view in node.operands]
        values.append(list(inputs[node.name]) if node.name else _compute(node, operands))
    return {name: read(view) for name, view in program.outputs.items()}


def to_float32(exact: Fraction | int) -> float:
    """Round to 24 bits, with ties to even, subnormal numbers, and overflow to infinity."""
    size = abs(Fraction(exact))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    last_bit = Fraction(2) ** (max(exponent, -126) - 23)
    rounded = round(size / last_bit) * last_bit
    return math.copysign(math.inf if rounded >= 2**128 else float(rounded), -1 if exact < 0 else 1)


def _places(view: View) -> list[int]:
    positions = itertools.product(*map(range, view.shape))
    return [view.offset + sum(map(operator.mul, each, view.strides)) for each in positions]


def _compute(node: Node, operands: list[Elements]) -> Elements:
    primitive = node.primitive
    if primitive in ELEMENTWISE:
        return [_apply(primitive, *elements) for elements in zip(*operands, strict=True)]
    if primitive in REDUCTIONS:
        shape = node.operands[0].shape
        targets = _places(View(0, shape, reduced_strides(shape, node.numbers)))
        return _combine(node, operands[0], targets)
    if primitive in SCATTERS:
        return _combine(node, *operands)
    return _OTHERS[primitive](node, *operands)


def _apply(primitive: str, *elements: Any) -> Any:
    is_float = isinstance(elements[-1], float)
    return (_ON_FLOATS if is_float else _ON_INTEGERS)[primitive](*elements)


def _rounding(function: Callable[[Any, Any], Any]) -> Callable[[float, float], float]:
    """Make an operation of IEEE 754. Zeros, infinities and NaN arise as they do in any width."""

    def operation(a: float, b: float) -> float:
        if function is operator.truediv and b == 0:
            return a * math.copysign(math.inf, b)
        rough: float = function(a, b)
        is_special = rough == 0 or not math.isfinite(rough)
        return rough if is_special else to_float32(function(Fraction(a), Fraction(b)))

    return operation


def _sqrt(x: float) -> float:
    if not 0 < x < math.inf:
        return math.nan if x < 0 else x
    scaled = int(Fraction(x) * 4**200)
    root = math.isqrt(scaled)
    return to_float32(Fraction(2 * root + (root * root < scaled), 2**201))


def _to_whole(function: Callable[[float], int]) -> Callable[[float], float]:
    return lambda x: math.copysign(function(x), x) if math.isfinite(x) else x


def _exponent(x: float) -> float:
    if not math.isfinite(x):
        return 128.0
    return float(math.frexp(max(abs(x), 2.0**-127))[1] - 1)


def _power_of_two(x: float) -> float:
    return math.inf if x >= 128 else 2.0 ** math.trunc(x) if x > -127 else 0.0


def _clamped(x: float, largest: int, to_whole: Callable[[float], int] = round) -> int:
    return 0 if math.isnan(x) else to_whole(min(max(x, -largest), largest))


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _random(counter: int) -> float:
    bits = counter % 2**64
    for shift, factor in RANDOM_STEPS:
        bits = (bits ^ (bits >> shift) if shift else bits) * factor % 2**64
    return (bits >> 40) / 2**24


_ON_EITHER: dict[str, Callable[..., Any]] = {
    "copy": lambda x: x,
    "less": operator.lt,
    "equal": operator.eq,
    "select": lambda condition, chosen, otherwise: chosen if condition else otherwise,
}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    **_ON_EITHER,
    "add": _rounding(operator.add),
    "subtract": _rounding(operator.sub),
    "multiply": _rounding(operator.mul),
    "divide": _rounding(operator.truediv),
    "sqrt": _sqrt,
    "round": _to_whole(round),
    "floor": _to_whole(math.floor),
    "exponent": _exponent,
    "power_of_two": _power_of_two,
    "exp": lambda x: composites.exp(x, _apply, lambda number: to_float32(Fraction(number))),
    "to_integer": lambda x: _clamped(x, LARGEST_INTEGER, math.trunc),
    "to_digit": lambda x: _clamped(x, LARGEST_DIGIT),
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **_ON_EITHER,
    "add": lambda a, b: _wrapped(a + b),
    "subtract": lambda a, b: _wrapped(a - b),
    "multiply": lambda a, b: _wrapped(a * b),
    "divide": lambda a, b: _wrapped(a // b) if b else 0,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "to_float": to_float32,
    "to_integer": int,
    "random": _random,
}


def _combine(node: Node, elements: Elements, targets: list[int]) -> Elements:
    """Reduce the elements that share a target. A target out of range drops its element."""
    groups: list[Elements] = [[] for _ in range(node.size)]
    for element, target in zip(elements, targets, strict=True):
        if 0 <= target < node.size:
            groups[target].append(element)
    return [_REDUCERS[node.primitive.removeprefix("scatter_"), node.type](g) for g in groups]


def _float_max(group: Elements) -> float:
    largest: float = max(group, default=-math.inf)
    return math.nan if any(map(math.isnan, group)) else largest or 0.0


_REDUCERS: dict[tuple[str, str], Callable[[Elements], Any]] = {
    ("sum", "float32"): lambda group: to_float32(sum(_clamped(x, LARGEST_TERM) for x in group)),
    ("sum", "int64"): lambda group: _wrapped(sum(group)),
    ("max", "float32"): _float_max,
    ("max", "int64"): lambda group: max(group, default=-(2**63)),
    ("unit", "float32"): lambda group: max(
        _power_of_two(max(map(_exponent, group))), SMALLEST_UNIT
    ),
}


def _constant(node: Node) -> Elements:
    if node.type == FLOAT:
        return [struct.unpack("<f", bits.to_bytes(4, "little"))[0] for bits in node.numbers]
    return [bool(number) if node.type == BOOL else number for number in node.numbers]


def _zero(node: Node) -> Any:
    return 0.0 if node.type == FLOAT else False if node.type == BOOL else 0


def _take(node: Node, table: Elements, indices: Elements) -> Elements:
    missing = math.nan if node.type == FLOAT else _zero(node)
    return [table[index] if 0 <= index < len(table) else missing for index in indices]


def _rows(elements: Elements, length: int) -> list[Elements]:
    return [elements[start : start + length] for start in range(0, len(elements), length)]


def _argsort(node: Node, elements: Elements) -> Elements:
    keys = [(1, 0) if math.isnan(x) else (0, x) for x in elements]
    rows = _rows(keys, node.operands[0].shape[-1])
    return [index for row in rows for index in sorted(range(len(row)), key=row.__getitem__)]


def _product(node: Node, left: Elements, right: Elements) -> Elements:
    _, rows, columns, inner = map(math.prod, product_shapes(node))
    batches = zip(_rows(_rows(left, inner), rows), _rows(_rows(right, inner), columns), strict=True)
    return [
        to_float32(sum(map(operator.mul, row, column)))
        for own_rows, own_columns in batches
        for row in own_rows
        for column in own_columns
    ]


def _assemble(node: Node, *pieces: Elements) -> Elements:
    result = [_zero(node)] * node.size
    for piece, view in zip(pieces, node.places, strict=True):
        for element, place in zip(piece, _places(view), strict=True):
            result[place] = element
    return result


_OTHERS: dict[str, Callable[..., Elements]] = {
    "constant": _constant,
    "iota": lambda node: list(range(node.size)),
    "take": _take,
    "argsort": _argsort,
    "product": _product,
    "assemble": _assemble,
}
