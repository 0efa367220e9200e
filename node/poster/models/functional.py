"""Write ATen calls as a functional graph, in which no call changes a value.

Each tensor of the traced module is a `Variable`, which has a value at each moment. A write gives it
a new value, and the tensors that it is a view of get new values too. Any other view of the same
memory is taken again when it is next read.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from market.base.errors import InputError
from market.compute.program.tensors import Shape, TensorSpec
from node.poster.models.graph import Node, Symbol, Value
from node.poster.models.lowering import OPERATORS, overload_of
from node.poster.models.rewrites import pure_form

_PUT_BACK, _SET_DATA = "as_strided_scatter.default", "set_data.default"
_MAY_RETURN_ARGUMENT = ("contiguous", "flatten", "to", "type_as")
_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class _Call:
    operator: str
    arguments: dict[str, Any]
    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...]
    grad: bool


@dataclass(eq=False)
class Variable:
    value: Value
    shape: Shape
    dtype: str
    view: "_View | None" = None
    writes: int = 0
    """This counts the writes to its memory that `value` takes into account."""

    @property
    def base(self) -> "Variable":
        return self.view.parent.base if self.view else self


@dataclass(frozen=True)
class _View:
    parent: Variable
    call: _Call
    place: int
    """This says which of the call's results the view is."""
    is_whole: bool
    """Whether it shows just what its parent shows."""

    @property
    def is_detached(self) -> bool:
        return not self.call.grad or self.call.operator == "detach.default"


@cache
def listed_name(operator: Any) -> str | None:
    """Return the operator that stands in a graph for this one, if it has a rule."""
    if not isinstance(operator, torch._ops.OpOverload):
        return None
    name = str(pure_form(operator) or operator).removeprefix("aten.")
    return name if name in OPERATORS - {_PUT_BACK, _SET_DATA} else None


class FunctionalWriter:
    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self.nodes: list[Node] = []
        self.dtypes: list[str] = [spec.dtype for spec in specs]
        """This gives the type of every value, by its number."""
        self.inputs = [Variable(Value(value=n), s.shape, s.dtype) for n, s in enumerate(specs)]
        self._names = [spec.name for spec in specs]

    @property
    def written(self) -> dict[str, Value]:
        named = zip(self._names, self.inputs, strict=True)
        return {name: variable.value for name, variable in named if variable.writes}

    def read(self, variable: Variable) -> Value:
        """Return the value that a variable has now."""
        view, writes = variable.view, variable.base.writes
        if view and variable.writes != writes:
            value = self._add(view.call)[view.place]
            variable.value = self._with_data(variable, value) if view.is_detached else value
            variable.writes = writes
        return variable.value

    def call(
        self,
        operator: Any,
        arguments: Mapping[str, Any],
        examples: Mapping[Variable, Tensor],
        results: Sequence[Tensor],
        *,
        grad: bool,
    ) -> list[Variable]:
        """Add a call of an operator that has a `listed_name`.

        `examples` has a tensor for each variable among the arguments, and `results` are the
        operator's for those. They show which results are views.
        """
        name = listed_name(operator)
        assert name is not None
        own, pure = (each._schema.arguments for each in (operator, overload_of(name)))
        names = zip(own, pure, strict=True)
        named = {new.name: arguments[old.name] for old, new in names if old.name in arguments}
        shapes, dtypes = tuple(tuple(x.shape) for x in results), tuple(map(dtype_name, results))
        call = _Call(name, named, shapes, dtypes, grad)
        is_idle = "dropout" in name and not (named["train"] and named["p"])
        if is_idle:
            return self._viewing(call, [(named["input"], True)], is_same_tensor=True)
        if pure_form(operator):
            target = named[pure[0].name]
            self._write(target, self._add(call)[0], is_tracked=grad)
            return [target]
        if named.get("running_mean") and (named.get("training") or named.get("use_input_stats")):
            return self._updating_statistics(call)
        parents = [_parent(result, examples) for result in results]
        may_be_same = name.partition(".")[0] in _MAY_RETURN_ARGUMENT
        is_same = may_be_same and parents[0] is not None and parents[0][1]
        return self._viewing(call, parents, is_same_tensor=is_same)

    def _viewing(
        self, call: _Call, parents: list[tuple[Variable, bool] | None], *, is_same_tensor: bool
    ) -> list[Variable]:
        if is_same_tensor:  # It keeps its history, even under `no_grad`.
            call = replace(call, grad=True)
        variables = list(map(Variable, self._add(call), call.shapes, call.dtypes))
        for place, (variable, parent) in enumerate(zip(variables, parents, strict=True)):
            if parent:
                variable.view = _View(parent[0], call, place, parent[1])
                variable.writes = variable.base.writes
        return variables

    def _updating_statistics(self, call: _Call) -> list[Variable]:
        statistics = [call.arguments[name] for name in _STATISTICS]
        shapes = (*call.shapes, *(each.shape for each in statistics))
        dtypes = (*call.dtypes, *(each.dtype for each in statistics))
        output, *updated = self._add(replace(call, shapes=shapes, dtypes=dtypes))
        for variable, value in zip(statistics, updated, strict=True):
            self._write(variable, value, is_tracked=True)
        return [Variable(output, shapes[0], dtypes[0])]

    def _write(self, variable: Variable, value: Value, *, is_tracked: bool) -> None:
        """Give a variable a new value, and also each tensor that it is a view of.

        If autograd does not track the write, gradients still reach the earlier value.
        """
        if view := variable.view:
            whole = self._put_back(view, value)
            self._write(view.parent, whole, is_tracked=is_tracked and not view.is_detached)
            if is_tracked:
                variable.value, variable.writes = value, variable.base.writes
        else:
            variable.value = value if is_tracked else self._with_data(variable, value)
            variable.writes += 1

    def _put_back(self, view: _View, value: Value) -> Value:
        """Return the value of a view's parent, once the view has this one."""
        parent = view.parent
        if view.is_whole:
            return value

        def blank(x: Any) -> Any:
            return torch.empty(x.shape, device="meta") if isinstance(x, Variable) else x

        arguments = {key: map_aggregate(x, blank) for key, x in view.call.arguments.items()}
        made = overload_of(view.call.operator)(**arguments)
        seen = made if isinstance(made, Tensor) else made[view.place]
        if seen.is_contiguous() and seen.numel() == math.prod(parent.shape):
            return self._like(parent, "reshape.default", self=value, shape=parent.shape)
        size, stride = tuple(seen.shape), seen.stride()
        place = {"size": size, "stride": stride, "storage_offset": seen.storage_offset()}
        return self._like(parent, _PUT_BACK, self=parent, src=value, **place)

    def _with_data(self, variable: Variable, value: Value) -> Value:
        if not variable.dtype.startswith("float"):
            return value
        return self._like(variable, _SET_DATA, self=variable.value, new_data=value)

    def _like(self, variable: Variable, operator: str, /, **arguments: Any) -> Value:
        return self._add(_Call(operator, arguments, (variable.shape,), (variable.dtype,), True))[0]

    def _add(self, call: _Call) -> list[Value]:
        arguments = {key: self._argument(x, call.operator) for key, x in call.arguments.items()}
        fields = {"operator": call.operator, "shapes": call.shapes, "dtype": call.dtypes[0]}
        self.nodes.append(Node.model_validate(fields | {"arguments": arguments, "grad": call.grad}))
        self.dtypes += call.dtypes
        return [Value(value=n) for n in range(len(self.dtypes))[-len(call.dtypes) :]]

    def _argument(self, given: Any, operator: str) -> Any:
        if isinstance(given, Variable):
            return self.read(given)
        if isinstance(given, list | tuple):
            return tuple(self._argument(item, operator) for item in given)
        if isinstance(given, torch.device):
            return Symbol(symbol="device")
        if isinstance(given, Value | int | str | None) or (
            isinstance(given, float) and math.isfinite(given)
        ):
            return given
        try:
            return Symbol.model_validate({"symbol": str(given).removeprefix("torch.")})
        except ValueError:
            raise InputError(
                f"The model passes {given} to aten.{operator}, which miners do not support. "
                "Use dense float32 tensors and real numbers."
            ) from None


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _parent(result: Tensor, examples: Mapping[Variable, Tensor]) -> tuple[Variable, bool] | None:
    """Return the argument whose memory a result shares, and whether both show the same of it."""
    for variable, example in examples.items():
        if result.untyped_storage()._cdata == example.untyped_storage()._cdata:
            layouts = {(x.shape, x.stride(), x.storage_offset()) for x in (result, example)}
            return variable, len(layouts) == 1
    return None
