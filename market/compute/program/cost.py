"""Count what a program costs from its sizes alone, so that every machine agrees.

The unit, an operation, is one term of a large matrix product. Other work is given the number of
those that take as long on one core.
"""

import math
from collections.abc import Collection, Sequence

from market.compute.program.primitives import SOURCES, Node, Program, product_shapes

NODE = 10_000
"""This is the cost of starting one primitive, or one piece of an `assemble`."""
ELEMENT = 8
"""This is the cost of one element of a simple primitive."""
_ELEMENTS = {"exp": 4, "random": 6, "sqrt": 3, "divide": 2, "take": 20}
_ELEMENTS |= {"scatter_sum": 40, "scatter_max": 40, "assemble": 3, "sum": 3, "max": 2, "unit": 2}
"""An element of these primitives costs as much as this many of a simple one."""
_COMPARISON = 60 * ELEMENT
_TILE = (8, 16, 8)
"""A product's rows, columns and terms cost as if each were a multiple of these."""
_MOST_UNPAID = 4
"""A run costs at least the work that is done only once, divided by this."""


def unchanging(nodes: Sequence[Node], fixed: Collection[str]) -> set[int]:
    """Return the values that follow from constants and the `fixed` inputs alone."""
    found: set[int] = set()
    for number, node in enumerate(nodes):
        is_derived = not node.name and all(view.value in found for view in node.operands)
        if is_derived or (node.primitive == "input" and node.name in fixed):
            found.add(number)
    return found


def effort(program: Program, fixed: Collection[str] = ()) -> int:
    """Return the cost of one run. What follows from `fixed` inputs is computed once.

    That is free up to a limit, since every worker that loads the program must still compute it.
    """
    once = unchanging(program.nodes, fixed)
    efforts = list(map(node_effort, program.nodes))
    loading = sum(efforts[number] for number in once)
    returned = sum(NODE + ELEMENT * view.size for view in program.outputs.values())
    return max(returned + sum(efforts) - loading, loading // _MOST_UNPAID)


def node_effort(node: Node) -> int:
    if node.primitive in SOURCES:
        return ELEMENT * node.size if node.primitive == "iota" else 0
    if node.primitive == "product":
        batch, *sides = map(math.prod, product_shapes(node))
        rows, columns, inner = (-(-side // n) * n for side, n in zip(sides, _TILE, strict=True))
        return NODE + batch * (rows * columns * inner + ELEMENT * (rows + inner) * columns)
    if node.primitive == "argsort":
        return NODE + _COMPARISON * node.size * node.operands[0].shape[-1].bit_length()
    read = sum(view.size for view in node.operands) if node.places else node.operands[-1].size
    starts = NODE * max(len(node.places), 1)
    return starts + ELEMENT * _ELEMENTS.get(node.primitive, 1) * max(node.size, read)
