"""A step's gradient is the sum over its parts, added in their order.

Where no part can see what another did, any number of ranks may compute them side by side and get
the bits of one process.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from market.compute.program import operators
from market.compute.program.effort import PARAMETER, STEP
from market.compute.program.graph import Graph, Node, Value, numbered
from market.compute.training.plan import WeightLayout

Part = Callable[[int], Sequence[Tensor]]
"""This computes a part's result from its number, as the pieces of one float32 vector."""

_MOST_EFFORT_IN_PARTS = 1.5
_RUNNING = ("running_mean", "running_var")
_FRESH = frozenset().union(
    *(operators.PRODUCTS, operators.CONVOLUTIONS, operators.TRANSPOSED_CONVOLUTIONS),
    *(operators.NORMS, operators.CONSTRUCTORS),
    ("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor"),
    ("clone.default", "embedding.default", "lift_fresh_copy.default"),
)
"""These never return memory of their arguments. Every other operator is assumed to."""


class Team(Protocol):
    def add_up(self, part: Part, count: int, size: int) -> Tensor:
        """Return `(part(0) + part(1)) + ...` as a new vector. The first rank computes part 0."""


class Alone:
    def add_up(self, part: Part, count: int, size: int) -> Tensor:
        total = torch.cat(list(part(0)))
        for number in range(1, count):
            pieces = part(number)
            places = torch.split(total, list(map(len, pieces)))
            for place, piece in zip(places, pieces, strict=True):
                place.add_(piece)
        return total


@dataclass(frozen=True)
class Tallies:
    """A graph whose parts are independent writes these buffers and never reads them.

    Each part starts them at zero. So what it leaves is its own term of their new value.
    """

    averages: dict[str, float]
    """These are BatchNorm's statistics, each with the share of its value that a part keeps."""
    counters: tuple[str, ...]


def common_effort(layout: WeightLayout) -> int:
    """Return the part of a step's effort that does not depend on its rows."""
    return STEP + PARAMETER * layout.parameters


def total_effort(effort: int, parts: int, layout: WeightLayout) -> int:
    """Return the effort of a step in `parts` parts, if a step of one part takes `effort`."""
    return parts * effort - (parts - 1) * common_effort(layout)


def is_affordable(whole: int, part: int, parts: int, layout: WeightLayout) -> bool:
    """Whether a batch in parts takes little more effort than the job pays for."""
    return total_effort(part, parts, layout) <= _MOST_EFFORT_IN_PARTS * whole


def find_tallies(graph: Graph, layout: WeightLayout) -> Tallies | None:
    """Return the buffers that the parts update, or None if a part may depend on earlier ones."""
    if _may_write_weights(graph, layout):
        return None
    kinds = {spec.name: spec.dtype for spec in layout.buffers}
    tensors = enumerate(graph.tensors, len(graph.batch))
    buffers = {number: spec.name for number, spec in tensors if spec.name in kinds}
    averages = {name: 1.0 for name, kind in kinds.items() if kind == "float32"}
    counters = tuple(name for name, kind in kinds.items() if kind == "int64")
    for first, node in numbered(graph):
        read = [buffers[number] for number in node.reads() if number in buffers]
        momentum = _momentum(node, buffers, len(read))
        is_count = node.operator == "add_.Tensor" and isinstance(node.arguments.get("other"), int)
        if momentum is not None and all(name in averages for name in read):
            averages |= {name: averages[name] * (1 - momentum) for name in read}
        elif read and read[0] in counters and is_count:
            buffers[first] = read[0]
        elif read:
            return None
    if len(averages) + len(counters) < len(kinds) or graph.loss.value in buffers:
        return None
    return Tallies(averages, counters)


def _momentum(node: Node, buffers: dict[int, str], reads: int) -> float | None:
    """Return the momentum of a training BatchNorm whose `reads` buffers are all its statistics."""
    arguments, momentum = node.arguments, node.arguments.get("momentum")
    statistics = [number for number in _values(node, *_RUNNING) if number in buffers]
    is_training = node.operator == "batch_norm.default" and arguments.get("training") is True
    if is_training and len(statistics) == reads and isinstance(momentum, int | float):
        return momentum if 0 <= momentum <= 1 else None
    return None


def _may_write_weights(graph: Graph, layout: WeightLayout) -> bool:
    """Whether even a frozen weight may change. A miss would set a rig against its verifiers."""
    buffers = {spec.name for spec in layout.buffers}
    tensors = enumerate(graph.tensors, len(graph.batch))
    shared = {number for number, spec in tensors if spec.name not in buffers}
    for first, node in numbered(graph):
        # An instance norm writes its statistics back even when it is not training.
        updates = node.name != "batch_norm" or node.arguments.get("training") is not False
        written = _values(node, *["self"] * node.is_in_place, *_RUNNING * updates)
        if shared.intersection(written):
            return True
        if not (node.is_in_place or node.operator in _FRESH or shared.isdisjoint(node.reads())):
            shared.update(range(first, first + len(node.shapes)))
    return False


def _values(node: Node, *keys: str) -> list[int]:
    arguments = (node.arguments.get(key) for key in keys)
    return [argument.value for argument in arguments if isinstance(argument, Value)]
