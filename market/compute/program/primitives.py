"""A program is a list of primitives, each of which makes one flat array from views of earlier ones.

`docs/arithmetic.md` defines them, and `reference.py` computes them. This package needs only NumPy.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

Type = Literal["float32", "int64", "bool", "digit"]
Shape = tuple[int, ...]

FLOAT: Final = "float32"
INTEGER: Final = "int64"
BOOL: Final = "bool"
DIGIT: Final = "digit"
"""A digit is an integer of at most `LARGEST_DIGIT`. Only digits are multiplied as matrices."""

LARGEST_DIGIT = 2**14 - 1
LARGEST_TERM = 2**30
"""A sum of floats first rounds each to an integer of at most this size."""
LARGEST_INTEGER = 2**62
"""A float becomes an integer of at most this size."""
SMALLEST_UNIT = 2.0**-80
CANONICAL_NAN = 0x7FC00000
"""Every NaN that a program returns has these bits."""
RANDOM_STEPS = ((0, 0x9E3779B97F4A7C15), (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
"""These are the shifts and factors of SplitMix64, whose top 24 bits `random` returns."""

Signatures = Mapping[tuple[Type, ...], Type]
"""This maps the types of a primitive's operands to the type of its result."""

_OF_FLOAT: Signatures = {(FLOAT,): FLOAT}
_OF_NUMBER: Signatures = {(FLOAT,): FLOAT, (INTEGER,): INTEGER}
_ARITHMETIC: Signatures = {(FLOAT, FLOAT): FLOAT, (INTEGER, INTEGER): INTEGER}
_COMPARISON: Signatures = {(FLOAT, FLOAT): BOOL, (INTEGER, INTEGER): BOOL}
_LOGIC: Signatures = {(BOOL, BOOL): BOOL, (INTEGER, INTEGER): INTEGER}
_INDEXED: Signatures = {(FLOAT, INTEGER): FLOAT, (INTEGER, INTEGER): INTEGER}

ELEMENTWISE: dict[str, Signatures] = {
    "copy": {**_OF_NUMBER, (BOOL,): BOOL},
    **dict.fromkeys(("add", "subtract", "multiply", "divide"), _ARITHMETIC),
    **dict.fromkeys(("sqrt", "round", "floor", "exponent", "power_of_two", "exp"), _OF_FLOAT),
    **dict.fromkeys(("less", "equal"), _COMPARISON),
    **dict.fromkeys(("and", "or", "xor"), _LOGIC),
    "select": {(BOOL, FLOAT, FLOAT): FLOAT, (BOOL, INTEGER, INTEGER): INTEGER},
    "to_float": {(INTEGER,): FLOAT, (BOOL,): FLOAT, (DIGIT,): FLOAT},
    "to_integer": {(FLOAT,): INTEGER, (BOOL,): INTEGER},
    "to_digit": {(FLOAT,): DIGIT},
    "random": {(INTEGER,): FLOAT},
}
REDUCTIONS: dict[str, Signatures] = {"sum": _OF_NUMBER, "max": _OF_NUMBER, "unit": _OF_FLOAT}
SCATTERS: dict[str, Signatures] = {"scatter_sum": _INDEXED, "scatter_max": _INDEXED}
SIGNATURES: dict[str, Signatures] = {
    **ELEMENTWISE,
    **REDUCTIONS,
    **SCATTERS,
    "take": {**_INDEXED, (BOOL, INTEGER): BOOL},
    "argsort": {(FLOAT,): INTEGER, (INTEGER,): INTEGER},
    "product": {(DIGIT, DIGIT): FLOAT},
}
SOURCES = ("input", "constant", "iota")
PRIMITIVES = (*SOURCES, *SIGNATURES, "assemble")


class ProgramError(ValueError):
    """A program breaks the definition, or is given arrays that it does not take."""


class View(NamedTuple):
    """Element (i, j, ...) of a view is element `offset + i * strides[0] + ...` of a value."""

    value: int
    """This is the number of the node that makes the value."""
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Node(NamedTuple):
    """A node applies one primitive. The checker derives its `type` and `size`, and compares."""

    primitive: str
    type: Type
    size: int
    operands: tuple[View, ...] = ()
    numbers: tuple[int, ...] = ()
    """These are an input's shape, a constant's elements, a reduction's axes, or a product's counts
    of batch axes and inner axes. A constant float is given by its bits."""
    places: tuple[View, ...] = ()
    """`assemble` writes each operand to one of these views of its result. Their `value` is 0."""
    name: str = ""
    """Only an input has a name."""


@dataclass(frozen=True)
class Program:
    nodes: tuple[Node, ...]
    outputs: Mapping[str, View]

    @property
    def inputs(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes if node.primitive == "input"}


def product_shapes(node: Node) -> tuple[Shape, Shape, Shape, Shape]:
    """Return the axes of a product's batch, rows, columns and inner sum."""
    (left, right), (batch, inner) = node.operands, node.numbers
    return (
        left.shape[:batch],
        left.shape[batch:-inner],
        right.shape[batch:-inner],
        left.shape[-inner:],
    )
