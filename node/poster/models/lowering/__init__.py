"""Lower a traced graph to primitives. The rules in this package are the list of operators.

`rewrites.py` spells many other operators in terms of these.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from market.base.errors import InputError
from market.compute.program.building.builder import Builder
from market.compute.program.building.tensor import Tensor, constant
from market.compute.program.primitives import BOOL, FLOAT, ProgramError
from node.poster.models.graph import Argument, Node, Operations, Symbol, Value
from node.poster.models.lowering import (
    activations,
    arithmetic,
    constructors,
    copies,
    indexing,
    losses,
    norms,
    pools,
    products,
    randomness,
    recurrent,
    reductions,
    upsampling,
    views,
)
from node.poster.models.lowering.rules import Call, Rule, cast

RULES: dict[str, Rule] = {
    **views.rule,
    **copies.rule,
    **indexing.rule,
    **constructors.rule,
    **arithmetic.rule,
    **arithmetic.comparison,
    **activations.rule,
    **reductions.rule,
    **randomness.rule,
    **norms.rule,
    **pools.rule,
    **upsampling.rule,
    **products.rule,
    **recurrent.rule,
    **losses.rule,
}
OPERATORS = frozenset(RULES)
VIEWS = frozenset(views.rule)
ARITHMETIC = frozenset(arithmetic.rule)
RANDOM = frozenset(randomness.rule)
LOSS_OPERATORS = frozenset(losses.rule)

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Lowered:
    results: list[Tensor]
    """These are in the order of the graph's `results`."""
    written: dict[str, Tensor]
    draws: list[Tensor]
    """Given the values of these, `draws.same_draws` makes the eager module draw the same."""


def lower(graph: Operations, builder: Builder, inputs: Mapping[str, Tensor]) -> Lowered:
    """Add the graph's forward pass to a program. `inputs` has each of its columns and tensors."""
    specs = (*graph.batch, *graph.tensors)
    lowering = _Lowering(builder, [inputs[s.name] for s in specs], [s.dtype for s in specs])
    was_tracking = builder.tracks_gradients
    try:
        for node in graph.nodes:
            builder.tracks_gradients = was_tracking and node.grad
            lowering.add(node)
    finally:
        builder.tracks_gradients = was_tracking
    return Lowered(
        results=[lowering.values[result.value] for result in graph.results],
        written={name: lowering.values[final.value] for name, final in graph.written.items()},
        draws=lowering.draws,
    )


def overload_of(operator: str) -> Any:
    name, _, overload = operator.partition(".")
    return getattr(getattr(torch.ops.aten, name), overload)


@cache
def _parameters(operator: str) -> dict[str, tuple[Any, bool]]:
    """Return each parameter's default, and whether it is a tensor."""
    entries = overload_of(operator)._schema.arguments
    return {each.name: (each.default_value, str(each.type) == "Tensor") for each in entries}


class _Lowering:
    def __init__(self, builder: Builder, values: list[Tensor], dtypes: list[str | None]) -> None:
        self.values = values
        self.draws: list[Tensor] = []
        self._builder = builder
        self._dtypes = dtypes

    def add(self, node: Node) -> None:
        if node.operator not in RULES:
            raise InputError(
                f"The model uses aten.{node.operator}, which miners do not run. Replace it; "
                "docs/training.md has the list."
            )
        asked = node.arguments.get("dtype")
        dtype = node.dtype or (asked.symbol if isinstance(asked, Symbol) else None)
        call = Call(self._builder, node.shapes, dtype, self.draws)
        try:
            made = RULES[node.operator](call, *self._arguments(node))
            results = [made] if isinstance(made, Tensor) else list(made)
            if dtype and node.operator not in VIEWS:
                results[0] = cast(results[0], dtype)
            results = [x.reshape(shape) for x, shape in zip(results, node.shapes, strict=True)]
        except ProgramError as error:
            raise InputError(
                f"Miners cannot run aten.{node.operator} as the model calls it: {error}. "
                "Change or replace that call."
            ) from None
        self.values += results if node.grad else [x.detach() for x in results]
        self._dtypes += [dtype] * len(results)

    def _arguments(self, node: Node) -> list[Any]:
        parameters = _parameters(node.operator)
        if unknown := node.arguments.keys() - parameters.keys():
            raise ProgramError(f"it has no argument {min(unknown)}")
        arguments = []
        for name, (default, is_tensor) in parameters.items():
            given = (
                self._argument(node.arguments[name], name) if name in node.arguments else default
            )
            if is_tensor and isinstance(given, int | float):
                is_float = any(self.values[read].type == FLOAT for read in node.reads())
                given = constant(self._builder, given, FLOAT if is_float else None)
            arguments.append(given)
        return arguments

    def _argument(self, argument: Argument, name: str) -> Any:
        if isinstance(argument, tuple):
            return [self._argument(atom, name) for atom in argument]
        if isinstance(argument, Value):
            is_mask = name == "indices" and self._dtypes[argument.value] == "uint8"
            return self.values[argument.value].to(BOOL) if is_mask else self.values[argument.value]
        if isinstance(argument, Symbol):
            return {"inf": math.inf, "-inf": -math.inf}.get(argument.symbol, argument.symbol)
        if isinstance(argument, float):  # A mask filled with the least float64 must stay finite.
            return min(max(argument, -_LARGEST_FLOAT), _LARGEST_FLOAT)
        return argument
