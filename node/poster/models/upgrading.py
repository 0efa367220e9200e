"""Turn a stored graph of version 1, whose calls could write in place, into a functional one."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from node.poster.models.functional import FunctionalWriter, Variable
from node.poster.models.graph import VERSION, Argument, Graph, Symbol, Value
from node.poster.models.lowering import overload_of

_SYMBOLS = {"device": torch.device("cpu"), "inf": math.inf, "-inf": -math.inf}


def upgraded(graph: Graph) -> Graph:
    """Replay the poster's own graph on fake tensors, which show what shares memory."""
    if graph.version == VERSION:
        return graph
    specs = (*graph.batch, *graph.tensors)
    writer = FunctionalWriter(specs)
    variables = list(writer.inputs)
    with FakeTensorMode():
        examples = [torch.empty(s.shape, dtype=getattr(torch, s.dtype)) for s in specs]
        for node in graph.nodes:
            operator = overload_of(node.operator)
            made = operator(**{key: _given(x, examples) for key, x in node.arguments.items()})
            results = [made] if isinstance(made, Tensor) else list(made)
            arguments = {key: _given(x, variables) for key, x in node.arguments.items()}
            read = {variables[number]: examples[number] for number in node.reads()}
            variables += writer.call(operator, arguments, read, results, grad=node.grad)
            examples += results
    finals = [writer.read(variables[result.value]) for result in graph.results]
    changes: dict[str, Any] = dict(zip(("loss", "hits"), finals, strict=False))
    changes |= {"version": VERSION, "nodes": tuple(writer.nodes), "written": writer.written}
    return graph.model_copy(update=changes)


def _given(argument: Argument, values: list[Tensor] | list[Variable]) -> Any:
    if isinstance(argument, tuple):
        return [_given(atom, values) for atom in argument]
    if isinstance(argument, Symbol):
        return _SYMBOLS.get(argument.symbol) or getattr(torch, argument.symbol)
    return values[argument.value] if isinstance(argument, Value) else argument
