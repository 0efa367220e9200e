"""Turn a module into a graph with `torch.export`."""

import io
import logging
import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor, fx, nn
from torch.nn.parameter import is_lazy

from market.base.errors import InputError
from market.compute.program.tensors import DTYPE_CODES, Array, Arrays, TensorSpec
from node.poster.models.functional import FunctionalWriter, Variable, dtype_name, listed_name
from node.poster.models.graph import Graph, Part, Value
from node.poster.models.rewrites import rewrite
from node.poster.usercode import user_errors

_LEAST_SHARED = 1 << 20
_CHECKS = ("aten._assert_tensor_metadata.", "aten._assert_async.")


@dataclass(frozen=True)
class Captured:
    graph: Graph
    arrays: Arrays
    """This holds the value of each tensor that the graph reads."""

    @property
    def written(self) -> dict[str, Value]:
        return self.graph.written


@dataclass(frozen=True)
class Traced:
    part: Part
    dtypes: tuple[str, ...]
    """This gives the type of every value in the graph, by its number."""
    tensors: dict[str, Tensor]

    @property
    def written(self) -> dict[str, Value]:
        return self.part.written


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return every parameter and buffer once, under its first name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def spec_of(name: str, tensor: Tensor) -> TensorSpec:
    dtype = dtype_name(tensor)
    if dtype not in DTYPE_CODES or tensor.is_sparse:
        raise InputError(
            f"The model's tensor {name!r} is {tensor.dtype} ({tensor.layout}), which cannot be "
            "sent. Make it a dense float32 tensor, for example with module.float()."
        )
    return TensorSpec.model_validate({"name": name, "dtype": dtype, "shape": tuple(tensor.shape)})


def to_array(name: str, tensor: Tensor) -> Array:
    """Return a copy of a tensor, or its own memory if it is large and frozen."""
    spec_of(name, tensor)
    array = tensor.detach().cpu().numpy()
    return array if is_shared(tensor) else array.copy()


def is_shared(tensor: Tensor) -> bool:
    """Whether this is a large frozen weight, of which there may be no room for a second copy."""
    is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    return is_frozen and not is_lazy(tensor) and tensor.numel() >= _LEAST_SHARED


def bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def capture(objective: nn.Module, batch: Arrays, measures: Iterable[str] = ()) -> Captured:
    """Trace `objective(*columns)`, which returns the loss and then each of `measures`."""
    traced = trace(objective, {name: torch.tensor(array) for name, array in batch.items()})
    part = traced.part
    graph = Graph(
        batch=part.batch,
        tensors=part.tensors,
        nodes=part.nodes,
        written=part.written,
        loss=part.results[0],
        measures=dict(zip(measures, part.results[1:], strict=True)),
    )
    arrays = {name: to_array(name, tensor) for name, tensor in traced.tensors.items()}
    return Captured(graph, arrays)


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
    columns, read = ([spec_of(*item) for item in each.items()] for each in (batch, tensors))
    writer = FunctionalWriter(columns + read)
    by_name = dict(zip(tensors, writer.inputs[len(batch) :], strict=True))
    variables = {holder: by_name[name] for holder, (name, _) in lifted.items()}
    variables |= zip(map(str, program.graph_signature.user_inputs), writer.inputs, strict=False)
    inputs = [variables.get(spec.arg.name) for spec in program.graph_signature.input_specs]
    walker = _Walker(writer)
    results = walker.walk(program.graph_module, inputs, grad=True)
    if walker.unsupported:
        raise InputError(
            f"The model uses operators that miners do not run: "
            f"{', '.join(sorted(walker.unsupported))}. Replace them; docs/training.md has the list."
        )
    outputs = {str(number): writer.read(result) for number, result in enumerate(results)}
    if not writer.nodes:
        raise InputError("The model computes nothing. Check its forward method.")
    part = Part(
        batch=tuple(columns),
        tensors=tuple(read),
        nodes=tuple(writer.nodes),
        written=writer.written,
        outputs=outputs,
    )
    return Traced(part, tuple(writer.dtypes), tensors)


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


class _Walker:
    """This hands the calls of FX graphs to a writer, and notes unsupported operators."""

    def __init__(self, writer: FunctionalWriter) -> None:
        self.unsupported: set[str] = set()
        self._writer = writer
        self._rewriting: list[object] = []

    def walk(self, module: fx.GraphModule, inputs: list[Any], *, grad: bool) -> list[Any]:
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
            return self.walk(args[1], list(args[2:]), grad=args[0])
        if str(node.target) == "wrap_with_autocast" and not args[2]:  # Autocast is off.
            return self.walk(args[4], list(args[5:]), grad=grad)
        if listed_name(node.target) is None:
            return self._rewrite(node, [values[source] for source in node.all_input_nodes], grad)
        if self.unsupported:
            return None
        example = node.meta["val"]
        results = [example] if isinstance(example, Tensor) else example
        if not all(isinstance(size, int) for result in results for size in result.shape):
            self.unsupported.add(f"{_describe(node)} with a shape that depends on values")
            return None
        schema = node.target._schema  # type: ignore[union-attr]
        named = dict(zip((entry.name for entry in schema.arguments), args, strict=False)) | kwargs
        examples: dict[Variable, Tensor] = {
            values[source]: source.meta["val"] for source in node.all_input_nodes
        }
        made = self._writer.call(node.target, named, examples, results, grad=grad)
        return made[0] if isinstance(example, Tensor) else made

    def _rewrite(self, node: fx.Node, inputs: list[Any], grad: bool) -> Any:
        known = set(self.unsupported)
        module = None if node.target in self._rewriting else rewrite(node)
        if module is not None:
            self._rewriting.append(node.target)
            results = self.walk(module, inputs, grad=grad)
            self._rewriting.pop()
            if self.unsupported == known:
                return results[0] if isinstance(node.meta["val"], Tensor) else results
        self.unsupported = known | {_describe(node)}  # The user knows it by this name.
        return None


def _describe(node: fx.Node) -> str:
    is_operator = isinstance(node.target, torch._ops.OperatorBase)
    return str(node.target) if is_operator else getattr(node.target, "__name__", node.name)
