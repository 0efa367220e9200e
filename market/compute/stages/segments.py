"""A forward call runs a segment: a stretch of a traced graph, or layers of a language model."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from market.base.errors import TaskError
from market.base.framing import decode_record
from market.compute.program.effort import bases_of, node_efforts
from market.compute.program.graph import Node, Operations, Part, Value
from market.compute.program.interpreter import Program
from market.compute.program.tensors import TensorSpec
from market.compute.stages.units import BYTE
from market.compute.stages.work import Holding

Tensors = dict[str, Tensor]
_STATISTICS = ("running_mean", "running_var")


class GraphSegment:
    def __init__(self, text: str, holding: Holding, device: torch.device) -> None:
        part = self._part = decode_record(Part, text.encode())
        if not set(part.tensors) <= set(holding.specs):
            raise TaskError("the graph reads a tensor that the stage does not hold")
        indices, first = holding.indices(), len(part.batch)
        self.reads = {spec.name: indices[spec.name] for spec in part.tensors}
        """This maps the name of each stage tensor that the segment uses to its index."""
        numbered = {first + n: indices[spec.name] for n, spec in enumerate(part.tensors)}
        buffers = {number for number, index in numbered.items() if index >= len(holding.parameters)}
        # Their kernels do not count the write, so nothing else would show where it landed.
        if any(number not in buffers for node in part.nodes for number in _statistics(node)):
            raise TaskError("the graph keeps running statistics outside a buffer")
        written = written_bases(part)
        if written & (numbered.keys() - buffers):
            raise TaskError("the graph writes to a parameter")
        self.writes = {numbered[number] for number in written & buffers}
        """The segment may change the buffers with these indices."""
        self._overwritten = {part.batch[number].name for number in written if number < first}
        self._program = Program(part, device)
        self._effort = part_effort(part)

    def effort(self, inputs: tuple[TensorSpec, ...]) -> int:
        """Return the cost of a forward pass, or refuse inputs that do not fit."""
        if inputs != self._part.batch:
            raise TaskError("the call's arrays are not those that the graph takes")
        return self._effort

    def run(self, inputs: Tensors, tensors: Tensors, training: bool) -> Tensors:
        # Autograd lets nothing write to a tensor whose gradient it gathers.
        inputs = inputs | {name: inputs[name].clone() for name in self._overwritten}
        return dict(zip(self._part.outputs, self._program.run(inputs, tensors), strict=True))


def part_effort(part: Part) -> int:
    shapes = part.shapes()
    sent = sum(math.prod(shapes[result.value]) for result in part.results)
    return sum(node_efforts(part, ())) + 4 * BYTE * sent


def writes_of(node: Node) -> Iterator[int]:
    """Yield the values that a node changes in place."""
    target = node.arguments.get("self", node.arguments.get("input"))
    if node.name.endswith("_") and not node.name.startswith("_") and isinstance(target, Value):
        yield target.value
    yield from _statistics(node)


def written_bases(graph: Operations) -> set[int]:
    bases = bases_of(graph)
    return {bases[number] for node in graph.nodes for number in writes_of(node)}


def _statistics(node: Node) -> Iterator[int]:
    if node.arguments.get("training", node.arguments.get("use_input_stats")) is not False:
        arguments = (node.arguments.get(name) for name in _STATISTICS)
        yield from (argument.value for argument in arguments if isinstance(argument, Value))
