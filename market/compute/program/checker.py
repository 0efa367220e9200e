"""Derive every type, size and bound of a program before it runs. One that passes has one result."""

import math

from market.compute.program.primitives import (
    BOOL,
    DIGIT,
    ELEMENTWISE,
    FLOAT,
    INTEGER,
    PRIMITIVES,
    REDUCTIONS,
    SCATTERS,
    SIGNATURES,
    SOURCES,
    Node,
    Program,
    ProgramError,
    View,
    product_shapes,
)

MAX_NODES = 1_000_000
MAX_ELEMENTS = 1 << 32
"""No value or view is larger, so a sum of `LARGEST_TERM`s fits in 64 bits."""
MAX_AXES = 16
MAX_INNER = 1 << 25
"""A product adds at most this many terms, so that float64 holds its sum exactly."""
MAX_NAME = 600

_RANGES = {FLOAT: range(2**32), INTEGER: range(-(2**63), 2**63), BOOL: range(2)}


def check(program: Program) -> None:
    """Raise `ProgramError` unless the program keeps to the definition."""
    nodes = program.nodes
    _require(len(nodes) <= MAX_NODES, f"the program has over {MAX_NODES:,} nodes")
    for number, node in enumerate(nodes):
        try:
            _check_node(node, nodes, number)
        except ProgramError as error:
            raise ProgramError(f"node {number} of the program {error}") from None
    names = [node.name for node in nodes if node.primitive == "input"]
    _require(len(set(names)) == len(names), "the program names an input twice")
    for name, view in program.outputs.items():
        try:
            _require(0 < len(name) <= MAX_NAME, "has an empty or overlong name")
            _check_operand(view, nodes, len(nodes), may_be_empty=True)
            _require(nodes[view.value].type != DIGIT, "holds digits")
        except ProgramError as error:
            raise ProgramError(f"an output of the program {error}") from None


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ProgramError(fault)


def _check_node(node: Node, nodes: tuple[Node, ...], number: int) -> None:
    primitive = node.primitive
    _require(primitive in PRIMITIVES, "is no primitive")
    _require(1 <= node.size <= MAX_ELEMENTS, "is empty or too large")
    _require(len(node.name) <= MAX_NAME, "has an overlong name")
    _require(bool(node.name) == (primitive == "input"), "has a name but is no input, or lacks one")
    for view in node.operands:
        _check_operand(view, nodes, number)
    types = tuple(nodes[view.value].type for view in node.operands)
    if primitive == "assemble":
        _require(set(types) == {node.type}, "has operands of the wrong types")
        _check_places(node)
        return
    _require(not node.places, "has places but assembles nothing")
    if primitive in SOURCES:
        _require(not types and node.type in _RANGES, "has operands, or the wrong type")
        size = _source_size(node)
    else:
        result = SIGNATURES[primitive].get(types)
        _require(result == node.type, "has operands of the wrong types")
        size = _result_size(node)
    _require(node.size == size, "states another size than its operands give")


def _check_operand(
    view: View, nodes: tuple[Node, ...], made: int, *, may_be_empty: bool = False
) -> None:
    _require(0 <= view.value < made, "reads a value that does not exist yet")
    _check_bounds(view, nodes[view.value].size, 0 if may_be_empty else 1)


def _check_bounds(view: View, size: int, shortest: int = 1) -> None:
    _require(len(view.shape) == len(view.strides) <= MAX_AXES, "has a view with the wrong axes")
    last, count = view.offset, 1
    for length, stride in zip(view.shape, view.strides, strict=True):
        _require(length >= shortest and 0 <= stride <= MAX_ELEMENTS, "has a negative or empty view")
        last += max(length - 1, 0) * stride
        count *= max(length, 1)
    _require(count <= MAX_ELEMENTS, "has too large a view")
    _require(view.offset >= 0 and last < size, "has a view that reaches outside its value")


def _check_places(node: Node) -> None:
    shapes = [view.shape for view in node.operands]
    _require(not node.numbers, "has numbers that it does not take")
    _require([place.shape for place in node.places] == shapes, "has places of the wrong shapes")
    for place in node.places:
        _require(place.value == 0, "has a place in another value")
        _check_bounds(place, node.size)
        reach = 0
        for stride, length in sorted(zip(place.strides, place.shape, strict=True)):
            _require(length == 1 or stride > reach, "has a place that may overlap itself")
            reach += (length - 1) * stride


def _source_size(node: Node) -> int:
    if node.primitive == "iota":
        _require(node.type == INTEGER and not node.numbers, "counts in the wrong type")
        return node.size
    if node.primitive == "constant":
        _require(all(n in _RANGES[node.type] for n in node.numbers), "has a number out of range")
        return len(node.numbers)
    is_shape = len(node.numbers) <= MAX_AXES and all(0 < n <= MAX_ELEMENTS for n in node.numbers)
    _require(is_shape, "is an input of an impossible shape")
    return math.prod(node.numbers)


def _result_size(node: Node) -> int:
    primitive, first, last = node.primitive, node.operands[0], node.operands[-1]
    if primitive in REDUCTIONS:
        axes = range(len(first.shape))
        is_ordered = list(node.numbers) == [axis for axis in axes if axis in node.numbers]
        _require(is_ordered, "reduces axes that it lacks, or lists them out of order")
        return math.prod(first.shape[axis] for axis in axes if axis not in node.numbers)
    if primitive == "product":
        return _product_size(node)
    _require(not node.numbers, "has numbers that it does not take")
    if primitive in ELEMENTWISE or primitive in SCATTERS:
        _require(all(v.shape == first.shape for v in node.operands), "has operands of other shapes")
        return node.size if primitive in SCATTERS else first.size
    _require(len(first.shape) == (1 if primitive == "take" else 2), "has the wrong number of axes")
    return last.size


def _product_size(node: Node) -> int:
    (left, right), numbers = node.operands, node.numbers
    axes = min(len(left.shape), len(right.shape))
    are_counts = len(numbers) == 2 and numbers[0] >= 0 and numbers[1] >= 1
    _require(are_counts and sum(numbers) <= axes, "counts axes that its operands lack")
    batch, rows, columns, inner = product_shapes(node)
    _require(right.shape == batch + columns + inner, "multiplies shapes that do not fit")
    _require(math.prod(inner) <= MAX_INNER, f"adds over {MAX_INNER:,} terms")
    return math.prod(batch + rows + columns)
