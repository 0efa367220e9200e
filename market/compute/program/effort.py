"""Count what a training step costs from a graph's shapes, so that every machine agrees.

The unit is one floating-point operation in a large matrix product. Other work is given the number
of those that take as long on one core.
"""

import math
import re
from collections.abc import Collection, Iterator
from itertools import zip_longest

from market.base.errors import TaskError
from market.compute.program import operators
from market.compute.program.graph import Argument, Node, Operations, Value, numbered

STEP = 4_000_000
CALL = 250_000
"""This is the cost of dispatching one operator, or one time step of one recurrent weight."""
ELEMENT = 8
"""This is the cost of reading or writing one element."""
RANDOM_ELEMENT = 100
SORT_COMPARISON = 50
PARAMETER = 100
"""This is the cost of clipping one gradient entry and applying the optimiser to it."""
PASSES = 3
"""A backward pass costs twice the forward one: for a product, once for each factor."""

_WITH_FACTORS = frozenset({"einsum.default"}).union(
    *(operators.PRODUCTS, operators.CONVOLUTIONS, operators.TRANSPOSED_CONVOLUTIONS),
    *(operators.RECURRENT, operators.CELLS),
)

_MAY_ALIAS = (operators.VIEWS - {"detach.default"}).union(
    name for name in operators.OPERATORS if re.search(r"^(contiguous|to|type_as)\.|dropout", name)
)

Shapes = list[tuple[int, ...]]


def step_effort(graph: Operations, trained: Collection[str]) -> int:
    """Return the cost of one step that trains the named tensors."""
    parameters = sum(spec.size for spec in graph.tensors if spec.name in trained)
    return STEP + PARAMETER * parameters + sum(node_efforts(graph, trained))


def node_efforts(graph: Operations, trained: Collection[str]) -> list[int]:
    """Return each node's cost in a forward pass and a backward pass to the named tensors."""
    shapes = graph.shapes()
    try:
        return [
            (PASSES if wanted else 1) * (CALL + _traffic(node, shapes, bool(wanted)))
            + _passes(node, wanted) * _arithmetic(node, shapes)
            for node, wanted in zip(graph.nodes, _wanted_gradients(graph, trained), strict=True)
        ]
    except (KeyError, IndexError, TypeError, ValueError):
        raise TaskError("the graph calls an operator with arguments that do not fit it") from None


def bases_of(graph: Operations) -> list[int]:
    """Return, for each value, the first value that may share its memory."""
    bases = list(range(len(graph.batch) + len(graph.tensors)))
    for node in graph.nodes:
        source = node.arguments.get("self", node.arguments.get("input"))
        base = len(bases)
        # This holds inside `no_grad` too, where an input returned as it is keeps its gradient.
        if (node.operator in _MAY_ALIAS or "_." in node.operator) and isinstance(source, Value):
            base = bases[source.value]
        bases += [base] * len(node.shapes)
    return bases


def _wanted_gradients(graph: Operations, trained: Collection[str]) -> Iterator[list[int]]:
    """Yield, for each node, the values that it reads and that get a gradient through it."""
    tensors = enumerate(graph.tensors, len(graph.batch))
    learning = {number for number, spec in tensors if spec.name in trained}
    bases = bases_of(graph)
    for result, node in numbered(graph):
        has_gradient = node.grad and node.operator not in operators.WITHOUT_GRADIENT
        wanted = [number for number in node.reads() if has_gradient and bases[number] in learning]
        if wanted:
            # A write through a view makes its base depend on what was written.
            learning.add(bases[result])
        yield wanted


def _passes(node: Node, wanted: list[int]) -> int:
    if node.operator not in _WITH_FACTORS:
        return PASSES if wanted else 1
    is_sum = node.operator in ("addmm.default", "baddbmm.default")
    bias = node.arguments.get("self" if is_sum else "bias")
    has_bias = isinstance(bias, Value) and bias.value in wanted
    return min(1 + len(wanted) - has_bias, PASSES)


def _traffic(node: Node, shapes: Shapes, has_backward: bool) -> int:
    read = sum(math.prod(shapes[number]) for number in node.reads())
    written = sum(math.prod(shape) for shape in node.shapes)
    if node.operator in operators.VIEWS:
        return read + written  # A view is usually free, but a reshape or backward pass may copy.
    if node.operator in operators.RANDOM:
        return RANDOM_ELEMENT * written
    if node.operator == "embedding.default" and not has_backward:
        read = written  # Only the gradient is as large as the table.
    return ELEMENT * (read + written)


def _arithmetic(node: Node, shapes: Shapes) -> int:
    """Count the operations of an operator that does more than pass over its tensors."""
    operator, arguments, written = node.operator, node.arguments, math.prod(node.shapes[0])

    def shape(*names: str) -> tuple[int, ...]:
        return _shape(next((arguments[n] for n in names if n in arguments), None), shapes)

    if operator in operators.PRODUCTS:
        return 2 * written * shape("mat1", "batch1", "input", "self")[-1]
    if operator in operators.CONVOLUTIONS:
        return 2 * written * math.prod(shape("weight")[1:])
    if operator in operators.TRANSPOSED_CONVOLUTIONS:
        return 2 * math.prod(shape("input")) * math.prod(shape("weight")[1:])
    if operator in operators.WINDOW_POOLS:
        return ELEMENT * written * _window(arguments["kernel_size"], operator)
    if operator in operators.CELLS:
        return 2 * shape("input")[0] * (math.prod(shape("w_ih")) + math.prod(shape("w_hh")))
    if operator in operators.RECURRENT:
        weights = _shapes(arguments["params"], shapes)
        length = shape("input")[1 if arguments["batch_first"] else 0]
        products = 2 * math.prod(shape("input")[:2]) * sum(map(math.prod, weights))
        return products + CALL * length * len(weights)
    if operator == "scaled_dot_product_attention.default":
        scores = math.prod(node.shapes[0][:-1]) * shape("key")[-2]
        return scores * (2 * shape("key")[-1] + 2 * shape("value")[-1] + 4 * ELEMENT)
    if operator == "einsum.default":
        return _einsum(str(arguments["equation"]), _shapes(arguments["tensors"], shapes), written)
    if operator in operators.SORTS:
        size = shape("self")
        return SORT_COMPARISON * math.prod(size) * max(size, default=1).bit_length()
    if operator == "index_put.default":
        return ELEMENT * _places(shape("self"), arguments["indices"], shapes)
    return 0


def _shape(argument: Argument, shapes: Shapes) -> tuple[int, ...]:
    if not isinstance(argument, Value):
        raise TypeError("not a tensor")
    return shapes[argument.value]


def _shapes(argument: Argument, shapes: Shapes) -> Shapes:
    if not isinstance(argument, tuple):
        raise TypeError("not a list")
    return [_shape(atom, shapes) for atom in argument]


def _window(kernel: Argument, operator: str) -> int:
    dimensions = int(operator.removesuffix("d.default")[-1])
    atoms = kernel if isinstance(kernel, tuple) else (kernel,)
    sizes = [abs(size) for size in atoms if isinstance(size, int)]
    return math.prod((sizes * dimensions)[:dimensions])


def _places(target: tuple[int, ...], indices: Argument, shapes: Shapes) -> int:
    """Count the writes that the indices ask for. Broadcast, they may far outnumber the target."""
    if not isinstance(indices, tuple):
        raise TypeError("not a list")
    given = {axis: _shape(index, shapes) for axis, index in enumerate(indices) if index is not None}
    if len(given) == 1 and all(target[axis:][: len(s)] == s for axis, s in given.items()):
        return math.prod(target)  # The index is a mask.
    aligned = zip_longest(*map(reversed, given.values()), fillvalue=1)
    whole = [size for axis, size in enumerate(target) if axis not in given]
    return math.prod(map(max, aligned)) * math.prod(whole)


def _einsum(equation: str, operands: Shapes, written: int) -> int:
    """Bound an einsum by one multiply and add for each operand and each setting of the indices."""
    sizes: dict[str | int, int] = {}
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    for term, shape in zip(terms, operands, strict=True):
        before, _, after = term.partition("...")
        unnamed = range(len(shape) - len(before) - len(after), 0, -1)
        indices: list[str | int] = [*before, *unnamed, *after]
        for index, size in zip(indices, shape, strict=True):
            sizes[index] = max(size, sizes.get(index, 1))
    return len(operands) * max(written, math.prod(sizes.values()))
