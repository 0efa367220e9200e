"""Runs a stranger's graph, one listed operator at a time. Autograd gives the backward pass."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from market.base.errors import TaskError
from market.base.text import printable
from market.compute.program.channels import suits_channels_last, with_channels_last
from market.compute.program.graph import Argument, Node, Operations, Symbol, Value
from market.compute.program.operators import OPERATORS
from market.compute.program.signatures import with_checks
from market.compute.program.stand_ins import stand_in
from market.compute.program.tensors import Array, Arrays

# ATen would also take a number or a string for these, and so reach types and devices not listed.
_SYMBOLS_ONLY = ("device", "dtype", "layout", "memory_format")
_OUT_OF_MEMORY = re.compile("can't allocate memory|bad_alloc|could not create a primitive$")


@contextmanager
def torch_errors(doing: str) -> Iterator[None]:
    """Turn what ATen raises for bad arguments into a `TaskError`.

    Running out of memory says nothing about the task, and must never cost a miner its pay.
    """
    try:
        yield
    except (RuntimeError, IndexError, ValueError, TypeError, OverflowError) as error:
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(reason):
            raise MemoryError(reason) from None
        raise TaskError(printable(f"{doing} failed: {reason}")) from None


def to_tensor(array: Array, device: torch.device) -> Tensor:
    """Always a copy: a graph may write to it, and kernels can depend on memory alignment."""
    return torch.tensor(array, device=device)


def seed_device(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.manual_seed(seed)


@dataclass(frozen=True)
class _Call:
    node: Node
    function: Callable[..., Any]
    constants: dict[str, Any]
    variables: dict[str, Any]
    """Arguments that hold a `Value`, alone or in a list."""
    last_reads: list[int]


class Program:
    def __init__(self, graph: Operations, device: torch.device, *, as_traced: bool = False) -> None:
        """Unless `as_traced`, it may lay tensors out in a faster way, which rounds differently."""
        unknown = sorted({node.operator for node in graph.nodes} - OPERATORS)
        if unknown:
            raise TaskError(printable(f"the graph has unknown operators: {', '.join(unknown)}"))
        self.graph = graph
        self._device = device
        is_turned = not as_traced and device.type == "cpu" and suits_channels_last(graph)
        self._calls = [_bind(node, device, is_turned) for node in graph.nodes]
        needed_later = {result.value for result in graph.results}
        for call in reversed(self._calls):
            call.last_reads.extend(set(call.node.reads()) - needed_later)
            needed_later.update(call.last_reads)

    def __call__(self, batch: Arrays, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """Returns the loss, then the hits if the graph counts them."""
        columns = {
            spec.name: to_tensor(batch[spec.name], self._device) for spec in self.graph.batch
        }
        return self.run(columns, tensors)

    def run(self, batch: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> list[Tensor]:
        values: list[Tensor | None] = [
            *(batch[spec.name] for spec in self.graph.batch),
            *(tensors[spec.name] for spec in self.graph.tensors),
        ]
        with torch_errors("running the graph"):
            for call in self._calls:
                values += _run(call, values)
                for number in call.last_reads:
                    values[number] = None
        return [_look_up(result, values) for result in self.graph.results]


def _bind(node: Node, device: torch.device, is_turned: bool) -> _Call:
    name, overload = node.operator.split(".")
    function = getattr(getattr(torch.ops.aten, name), overload)
    constants, variables = {}, {}
    for key, argument in node.arguments.items():
        if key in _SYMBOLS_ONLY and not isinstance(argument, Symbol | None):
            raise TaskError(f"the graph gives {node.operator} a {key} that is not on the list")
        atoms = argument if isinstance(argument, tuple) else (argument,)
        if any(isinstance(atom, Value) for atom in atoms):
            variables[key] = _constant(argument, device)
        else:
            constants[key] = _constant(argument, device)
    function, constants = stand_in(name, function, constants)
    if is_turned:
        function = with_channels_last(name, function)
    return _Call(node, with_checks(name, function), constants, variables, [])


def _constant(argument: Argument, device: torch.device) -> Any:
    if isinstance(argument, tuple):
        return [_constant(atom, device) for atom in argument]
    if not isinstance(argument, Symbol):
        return argument
    special = {"device": device, "inf": math.inf, "-inf": -math.inf}
    return special.get(argument.symbol) or getattr(torch, argument.symbol)


def _look_up(argument: Any, values: list[Tensor | None]) -> Any:
    if isinstance(argument, list):
        return [_look_up(atom, values) for atom in argument]
    return values[argument.value] if isinstance(argument, Value) else argument


def _run(call: _Call, values: list[Tensor | None]) -> list[Tensor]:
    arguments = {key: _look_up(argument, values) for key, argument in call.variables.items()}
    if call.node.grad:
        result = call.function(**call.constants, **arguments)
    else:
        with torch.no_grad():
            result = call.function(**call.constants, **arguments)
    results = [result] if isinstance(result, Tensor) else list(result)
    if tuple(tensor.shape for tensor in results) != call.node.shapes:
        raise TaskError(f"{call.node.operator} gave another shape than the graph states")
    return results
