"""A step's gradient is the sum over its parts, added in their order.

Where no part's gradient depends on what another did, any number of ranks may compute them side by
side and get the bits of one process.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from market.compute.program.building.builder import pruned
from market.compute.program.cost import unchanging
from market.compute.program.machines.interface import Buffer
from market.compute.program.primitives import FLOAT, Node, Program
from market.compute.program.views import dense
from market.compute.training.descent import PARAMETER
from market.compute.training.plan import WeightLayout
from market.compute.training.programs import LOSS, gradient_name

Part = Callable[[int], Buffer]
"""This computes a part's result from its number, as a new float32 vector on the machine."""

STEP = 40_000_000
"""This is the cost of fetching a step's rows and starting its programs."""
_MOST_EFFORT_IN_PARTS = 1.5


class Team(Protocol):
    def add_up(self, part: Part, count: int, size: int) -> Buffer:
        """Return `(part(0) + part(1)) + ...` on the machine. The first rank computes part 0."""


@dataclass(frozen=True)
class Separated:
    """This is a step's program in two halves, of which only the second touches the buffers."""

    gradients: Program
    """This also gives what the buffers are updated with, such as a BatchNorm's batch statistics."""
    buffers: Program
    statistics: dict[str, int]
    """These name the values that pass from the first half to the second, and give their sizes."""


def common_effort(layout: WeightLayout) -> int:
    """Return the part of a step's effort that does not depend on its rows."""
    return STEP + PARAMETER * layout.parameters


def total_effort(effort: int, parts: int, layout: WeightLayout) -> int:
    """Return the effort of a step in `parts` parts, if a step of one part takes `effort`."""
    return parts * effort - (parts - 1) * common_effort(layout)


def is_affordable(whole: int, part: int, parts: int, layout: WeightLayout) -> bool:
    """Whether a batch in parts takes little more effort than the job pays for."""
    return total_effort(part, parts, layout) <= _MOST_EFFORT_IN_PARTS * whole


def separate(program: Program, layout: WeightLayout) -> Separated | None:
    """Cut a step's program in two, or return None if a part may depend on earlier ones.

    The halves must read every input that the whole does, so that ranks refuse what one process
    would. So the first keeps the loss, and a program with unused nodes is not cut.
    """
    if len(pruned(program.nodes, program.outputs).nodes) < len(program.nodes):
        return None
    nodes, names = list(program.nodes), {spec.name for spec in layout.buffers}
    untouched = unchanging(nodes, program.inputs.keys() - names)
    gradients = {(n := gradient_name(spec.name)): program.outputs[n] for spec in layout.weights}
    writes_weights = any(spec.name in program.outputs for spec in layout.weights)
    if writes_weights or not untouched.issuperset(view.value for view in gradients.values()):
        return None
    buffers = {name: view for name, view in program.outputs.items() if name in names}
    read = [view for n, node in enumerate(nodes) if n not in untouched for view in node.operands]
    crossing = untouched.intersection(view.value for view in (*read, *buffers.values()))
    gradients[LOSS], statistics = program.outputs[LOSS], {}
    for number in sorted(crossing - unchanging(nodes, ())):
        name, size = f".statistics/{number}", nodes[number].size
        if nodes[number].type != FLOAT:
            return None
        gradients[name], statistics[name] = dense(number, (size,)), size
        nodes[number] = Node("input", FLOAT, size, numbers=(size,), name=name)
    return Separated(pruned(program.nodes, gradients), pruned(nodes, buffers), statistics)
