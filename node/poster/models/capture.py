"""Turn a module into a graph with `torch.export`."""

import io
import logging
import math
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from blake3 import blake3
from torch import Tensor, fx, nn

from market.base.errors import InputError
from market.compute.program.operators import OPERATORS
from market.compute.program.tensors import DTYPE_CODES, Array, Arrays, TensorSpec
from node.poster.models.graph import Graph, Node, Part, Symbol, Value
from node.poster.models.rewrites import rewrite
from node.poster.usercode import user_errors

_CHECKS = ("aten._assert_tensor_metadata.", "aten._assert_async.")
_UPDATED_IN_PLACE = ("running_mean", "running_var")


@dataclass(frozen=True)
class Captured:
    graph: Graph
    arrays: Arrays
    """This holds the value of each tensor that the graph reads."""
    written: frozenset[str]
    """The forward pass changes these tensors."""


@dataclass(frozen=True)
class Traced:
    part: Part
    dtypes: tuple[str, ...]
    """This gives the type of every value in the graph, by its number."""
    tensors: dict[str, Tensor]
    written: frozenset[str]


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return every parameter and buffer once, under its first name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def spec_of(name: str, tensor: Tensor) -> TensorSpec:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in DTYPE_CODES or tensor.is_sparse:
        raise InputError(
            f"The model's tensor {name!r} is {tensor.dtype} ({tensor.layout}), which cannot be "
            "sent. Make it a dense float32 tensor, for example with module.float()."
        )
    return TensorSpec.model_validate({"name": name, "dtype": dtype, "shape": tuple(tensor.shape)})


def to_array(name: str, tensor: Tensor) -> Array:
    spec_of(name, tensor)
    return tensor.detach().cpu().numpy().copy()


def capture(objective: nn.Module, batch: Arrays) -> Captured:
    """Trace `objective(*columns)`, which returns the loss and perhaps the hits."""
    traced = trace(objective, {name: torch.tensor(array) for name, array in batch.items()})
    part = traced.part
    results: dict[str, Any] = dict(zip(("loss", "hits"), part.results, strict=False))
    graph = Graph(batch=part.batch, tensors=part.tensors, nodes=part.nodes, **results)
    arrays = {name: to_array(name, tensor) for name, tensor in traced.tensors.items()}
    return Captured(graph, arrays, traced.written)


def trace(module: nn.Module, batch: Mapping[str, Tensor]) -> Traced:
    """Trace `module(*columns)`, which returns a sequence of tensors. No weight is read."""
    fix = (
        "A model's shapes and branches must not depend on the values in its tensors, and it must "
        "use detach() or torch.no_grad() in place of .data."
    )
    with user_errors("Exporting the model", fix), _quietly(), without_shortcuts():
        program = torch.export.export(module, tuple(batch.values()), strict=False)
    lifted = _lifted_tensors(module, program)
    tensors = dict(lifted.values())
    numbers = {name: len(batch) + number for number, name in enumerate(tensors)}
    values = {holder: Value(value=numbers[name]) for holder, (name, _) in lifted.items()}
    values |= {str(n): Value(value=i) for i, n in enumerate(program.graph_signature.user_inputs)}
    inputs = [values.get(spec.arg.name) for spec in program.graph_signature.input_specs]
    columns, read = ([spec_of(*item) for item in each.items()] for each in (batch, tensors))
    writer = _NodeWriter([spec.dtype for spec in columns + read])
    results = writer.write(program.graph_module, inputs, grad=True)
    if writer.unsupported:
        raise InputError(
            f"The model uses operators that miners do not run: "
            f"{', '.join(sorted(writer.unsupported))}. Replace them; docs/training.md has the list."
        )
    if not writer.nodes:
        raise InputError("The model computes nothing. Check its forward method.")
    part = Part(
        batch=tuple(columns),
        tensors=tuple(read),
        nodes=tuple(writer.nodes),
        outputs={str(number): result for number, result in enumerate(results)},
    )
    written = frozenset(name for name in tensors if numbers[name] in writer.written)
    return Traced(part, tuple(writer.dtypes), tensors, written)


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the pages of output that a failed export prints."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


@contextmanager
def without_shortcuts() -> Iterator[None]:
    """Keep torch's transformer layers from reading a mask's values to choose a faster kernel.

    They then apply the mask as it is given, which computes the same.
    """

    def is_marked_causal(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
        return is_causal is True

    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with mock.patch.object(nn.modules.transformer, "_detect_is_causal_mask", is_marked_causal):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _lifted_tensors(
    module: nn.Module, program: torch.export.ExportedProgram
) -> dict[str, tuple[str, Tensor]]:
    """Return the name and value behind each placeholder that is used. Tied tensors share a name."""
    first_names = {id(tensor): name for name, tensor in named_tensors(module).items()}
    owned: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    owned |= module.named_buffers(remove_duplicate=False)
    used = {node.name for node in program.graph.find_nodes(op="placeholder") if node.users}
    tensors = {}
    for spec in program.graph_signature.input_specs:
        if spec.target is None or spec.arg.name not in used:
            continue
        tensor = owned[spec.target] if spec.target in owned else program.constants[spec.target]
        if not isinstance(tensor, Tensor):
            raise InputError(
                f"The model passes a {type(tensor).__name__} to an operator, and a job can hold "
                "only tensors. Draw random numbers with no generator: the job seeds every step."
            )
        name = first_names.get(id(tensor)) or constant_name(to_array(spec.target, tensor))
        tensors[spec.arg.name] = (name, tensor)
    return tensors


def constant_name(array: Array) -> str:
    """Name a constant by its content, since export numbers constants afresh for each graph."""
    content = blake3(f"{array.dtype}{array.shape}".encode())
    return f"constant.{content.update(array.tobytes()).hexdigest(length=16)}"


class _NodeWriter:
    """This turns FX nodes into ours, and notes changed inputs and unsupported operators."""

    def __init__(self, dtypes: Sequence[str]) -> None:
        self.dtypes = list(dtypes)
        self.nodes: list[Node] = []
        self.unsupported: set[str] = set()
        self.written: set[int] = set()
        self._viewed: dict[int, int] = {}
        self._rewriting: list[object] = []

    def write(self, module: fx.GraphModule, inputs: list[Any], *, grad: bool) -> list[Any]:
        values: dict[fx.Node, Any] = dict(
            zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        )
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif node.op == "call_function" and not str(node.target).startswith(_CHECKS):
                values[node] = self._call(node, values, grad)
        results: Any = module.graph.output_node().args[0]
        return [values[result] for result in results]

    def _call(self, node: fx.Node, values: dict[fx.Node, Any], grad: bool) -> Any:
        args: Any
        kwargs: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.target is operator.getitem:
            return args[0] and args[0][args[1]]
        if str(node.target) == "wrap_with_set_grad_enabled":
            return self.write(args[1], list(args[2:]), grad=args[0])
        if str(node.target) == "wrap_with_autocast" and not args[2]:  # Autocast is off.
            return self.write(args[4], list(args[5:]), grad=grad)
        name = str(node.target).removeprefix("aten.")
        if name not in OPERATORS:
            return self._rewrite(node, [values[source] for source in node.all_input_nodes], grad)
        if self.unsupported:
            return None
        schema = node.target._schema  # type: ignore[union-attr]
        named = dict(zip((entry.name for entry in schema.arguments), args, strict=False)) | kwargs
        if name == "embedding.default":
            named.pop("sparse", None)  # The optimisers take the same gradient in its dense form.
        example = node.meta["val"]
        examples = [example] if isinstance(example, Tensor) else example
        shapes = tuple(tuple(tensor.shape) for tensor in examples)
        if not all(isinstance(size, int) for shape in shapes for size in shape):
            self.unsupported.add(f"{_describe(node)} with a shape that depends on values")
            return None
        results = [Value(value=len(self.dtypes) + number) for number in range(len(examples))]
        self.dtypes += [str(tensor.dtype).removeprefix("torch.") for tensor in examples]
        self._note_aliases(schema, named, results)
        arguments = {key: _argument(value, name) for key, value in named.items()}
        self.nodes.append(Node(operator=name, arguments=arguments, shapes=shapes, grad=grad))
        return results[0] if isinstance(example, Tensor) else results

    def _rewrite(self, node: fx.Node, inputs: list[Any], grad: bool) -> Any:
        known = set(self.unsupported)
        module = None if node.target in self._rewriting else rewrite(node)
        if module is not None:
            self._rewriting.append(node.target)
            results = self.write(module, inputs, grad=grad)
            self._rewriting.pop()
            if self.unsupported == known:
                return results[0] if isinstance(node.meta["val"], Tensor) else results
        self.unsupported = known | {_describe(node)}  # The user knows it by this name.
        return None

    def _note_aliases(self, schema: Any, named: dict[str, Any], results: list[Value]) -> None:
        updates_statistics = named.get("training") or named.get("use_input_stats")
        for entry in schema.arguments:
            argument = named.get(entry.name)
            if not isinstance(argument, Value):
                continue
            source = self._viewed.get(argument.value, argument.value)
            if entry.alias_info:
                self._viewed |= {result.value: source for result in results}
            if entry.is_write or (updates_statistics and entry.name in _UPDATED_IN_PLACE):
                self.written.add(source)


def _describe(node: fx.Node) -> str:
    is_operator = isinstance(node.target, torch._ops.OperatorBase)
    return str(node.target) if is_operator else getattr(node.target, "__name__", node.name)


def _argument(value: Any, operator_name: str) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_argument(item, operator_name) for item in value)
    if isinstance(value, torch.device):
        return Symbol(symbol="device")
    if isinstance(value, Value | int | str | None) or (
        isinstance(value, float) and math.isfinite(value)
    ):
        return value
    try:
        return Symbol.model_validate({"symbol": str(value).removeprefix("torch.")})
    except ValueError:
        raise InputError(
            f"The model passes {value} to aten.{operator_name}, which miners do not support. "
            "Use dense float32 tensors and real numbers."
        ) from None
