"""Any other module. It is traced for each shape of input and each mode, and cut into segments."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from market.errors import InputError
from market.work.interpreter import Program, seed_device, torch_errors
from market.work.prepare.capture import Traced, named_tensors, trace
from market.work.prepare.fidelity import CPU, TOLERANCE
from market.work.stages.cutting import Cut, cut, group_tensors
from market.work.stages.segments import part_effort, written_bases
from market.work.stages.splitting import Block, split, tensor_memory
from market.work.stages.units import units_of
from market.work.usercode import user_errors
from tensorbid.distributed.fleet import Share, Split
from tensorbid.distributed.passes import Hop, MicroBatch, Passes
from tensorbid.distributed.sources import Source, is_pretrained

WORKER_MEMORY = 256 << 20
"""torch, and a blob on its way in."""
_INNER = "module."
_KEPT_TRACES = 256
_LARGER_BATCH = 8
"""How many times the first call's cost a later one may have."""
_Plain = bool | int | float | str | None


@dataclass(frozen=True)
class _Layout:
    """Nested arguments or results, with the tensors taken out."""

    tree: pytree.TreeSpec
    leaves: tuple[tuple[type, _Plain] | None, ...]
    """None where a tensor goes. The type keeps True apart from 1."""

    @classmethod
    def of(cls, nested: object, what: str) -> tuple["_Layout", list[Tensor]]:
        leaves, tree = pytree.tree_flatten(nested)
        if odd := [leaf for leaf in leaves if not isinstance(leaf, Tensor | _Plain)]:
            raise InputError(
                f"The model's {what} include a {type(odd[0]).__name__}, which cannot travel. "
                "Use tensors, numbers and strings, in tuples, lists or dicts."
            )
        plain = tuple(None if isinstance(leaf, Tensor) else (type(leaf), leaf) for leaf in leaves)
        return cls(tree, plain), [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        leaves = [next(given) if leaf is None else leaf[1] for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.tree)


class _Flat(nn.Module):
    """From tensors to tensors."""

    def __init__(self, module: nn.Module, arguments: _Layout) -> None:
        super().__init__()
        self.module = module
        self._arguments = arguments
        self.results: Any = _Results()

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        args, kwargs = self._arguments.fill(tensors)
        self.results.layout, outputs = _Layout.of(self.module(*args, **kwargs), "results")
        return outputs


class _Results:
    """Export puts a module's own attributes back as they were, but does not look in here."""

    layout: _Layout


@dataclass
class _Trace:
    traced: Traced
    results: _Layout
    route: tuple[list[Hop], list[str]] | None = None


@dataclass(frozen=True)
class Batch:
    rows: list[int]
    parts: list[tuple[_Trace, list[Tensor]]]


class TracedModel:
    def __init__(self, source: Source) -> None:
        self._source, self._module = source, _with_real_tensors(source)
        self._traces: dict[object, _Trace] = {}
        self._checked: set[object] = set()
        self._homes: dict[str, int] = {}

    def prepare(self, arguments: object, modes: Mapping[str, bool], count: int) -> Batch:
        """Cuts the batch into `count` parts or fewer, and traces those of a new shape."""
        layout, tensors = _Layout.of(arguments, "arguments")
        rows = next((len(tensor) for tensor in tensors if tensor.ndim), 1)
        count = max(1, min(count, rows))
        columns = [
            each.tensor_split(count) if count > 1 and each.shape[:1] == (rows,) else [each] * count
            for each in tensors
        ]
        parts = [[column[number] for column in columns] for number in range(count)]
        sizes = [rows // count + (number < rows % count) for number in range(count)]
        return Batch(sizes, [(self._trace(layout, part, modes), part) for part in parts])

    def split(
        self,
        batch: Batch,
        offers: Sequence[int],
        stages: int | None,
        replicas: int,
        trained: set[str],
    ) -> Split:
        source, whole = self._source, batch.parts[0][0].traced.part
        groups = group_tensors(whole, [_INNER + name for name in source.specs])
        sizes = [4 * math.prod(shape) for node in whole.nodes for shape in node.shapes]
        # A backward pass keeps the results of the whole batch. They are shared out by effort.
        kept = sum(sizes) * len(batch.parts) // replicas if trained else 0
        total = sum(effort for _, effort in groups)
        blocks = []
        for group, effort in groups:
            names = tuple(name.removeprefix(_INNER) for name in group)
            memory = sum(tensor_memory(source.specs[n].bytes, n in trained) for n in names)
            blocks.append(Block(names, memory + kept * effort // total, effort))
        working, buffers = 4 * max(sizes), set(source.buffers)
        runs = split(blocks, offers, WORKER_MEMORY + working, stages, replicas)
        shares = []
        for stage, run in enumerate(runs):
            specs = [source.specs[name] for block in run for name in block.names]
            self._homes |= {_INNER + spec.name: stage for spec in specs}
            parameters = tuple(spec for spec in specs if spec.name not in buffers)
            own = tuple(spec for spec in specs if spec.name in buffers)
            shares.append(Share(parameters, own, working + sum(block.memory for block in run)))
        # Whatever is wrong with the cuts shows before any money moves.
        efforts = [part_effort(each.part) for each in self._cut(batch.parts[0][0])[0]]
        largest = _LARGER_BATCH * max(efforts)
        waiting = len(batch.parts) * len(efforts) * units_of(largest, 0) // len(shares)
        writes = bool(batch.parts[0][0].traced.written)
        return Split(tuple(shares), WORKER_MEMORY, 2 * largest, waiting, writes)

    def forward(self, passes: Passes, batch: Batch, training: bool) -> Any:
        batches = []
        for each, tensors in batch.parts:
            each.route = each.route or self._route(each)
            if each.traced.written and passes.fleet.has_fixed_buffers:
                raise InputError(
                    f"This call changes {min(each.traced.written).removeprefix(_INNER)}, and the "
                    "miners were hired for a model that stays as it is. Call model.eval(), or pass "
                    "training=True."
                )
            inputs = dict(zip((spec.name for spec in each.traced.part.batch), tensors, strict=True))
            constants = {
                n: t.detach() for n, t in each.traced.tensors.items() if n not in self._homes
            }
            batches.append(MicroBatch(each.route[0], inputs | constants, each.route[1]))
        columns = zip(*passes.run(batches, training), strict=True)
        return batch.parts[0][0].results.fill([_join(column, batch.rows) for column in columns])

    def _trace(
        self, layout: _Layout, tensors: Sequence[Tensor], modes: Mapping[str, bool]
    ) -> _Trace:
        mode = tuple(modes.values())
        key = layout, tuple((tensor.dtype, tensor.shape) for tensor in tensors), mode
        if key not in self._traces:
            if len(self._traces) >= _KEPT_TRACES:
                del self._traces[next(iter(self._traces))]
            for name, module in self._module.named_modules():
                module.training = modes.get(name, module.training)
            flat = _Flat(self._module, layout)
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.random.fork_rng(devices=[]),
            ):
                examples = {f"input.{n}": _example(tensor) for n, tensor in enumerate(tensors)}
                traced = trace(flat, examples)
                if self._source.has_values and mode not in self._checked:
                    _check_fidelity(flat, traced, examples)
            self._checked.add(mode)
            self._traces[key] = _Trace(traced, flat.results.layout)
        return self._traces[key]

    def _cut(self, each: _Trace) -> tuple[list[Cut], list[str]]:
        if changed := each.traced.written - {_INNER + name for name in self._source.buffers}:
            raise InputError(
                f"The forward pass changes {min(changed).removeprefix(_INNER)} in place. "
                "Make it a buffer with register_buffer."
            )
        return cut(each.traced.part, each.traced.dtypes, self._homes)

    def _route(self, each: _Trace) -> tuple[list[Hop], list[str]]:
        cuts, outputs = self._cut(each)
        return list(_hops(cuts)), outputs


def _hops(cuts: Sequence[Cut]) -> Iterator[Hop]:
    for each in cuts:
        names = [spec.name.removeprefix(_INNER) for spec in each.part.tensors]
        specs = (
            s.model_copy(update={"name": n}) for s, n in zip(each.part.tensors, names, strict=True)
        )
        part = each.part.model_copy(update={"tensors": tuple(specs)})
        written = written_bases(part)
        writes = tuple(name for n, name in enumerate(names, len(part.batch)) if n in written)
        code = part.model_dump_json(exclude_defaults=True)
        yield Hop(
            each.stage, code, part.batch, each.outputs, tuple(names), writes, part_effort(part)
        )


def _join(parts: Sequence[Tensor], rows: Sequence[int]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    if all(part.shape[:1] == (count,) for part, count in zip(parts, rows, strict=True)):
        return torch.cat(list(parts))
    if all(part.ndim == 0 and part.is_floating_point() for part in parts):
        return torch.stack(list(parts)) @ torch.tensor(rows, dtype=parts[0].dtype) / sum(rows)
    raise InputError(
        f"The model returns a tensor of shape {tuple(parts[0].shape)} for {rows[0]} rows, so its "
        "batch cannot be split. Use micro_batches=1 and replicas=1."
    )


def _example(tensor: Tensor) -> Tensor:
    example = tensor.detach().to(CPU, copy=True, memory_format=torch.contiguous_format)
    return example.requires_grad_(example.is_floating_point())


def _with_real_tensors(source: Source) -> nn.Module:
    """Export needs tensors on the inputs' device. Those that are never written take no memory."""
    memo: dict[int, Tensor] = {
        id(tensor): nn.Parameter(torch.empty(tensor.shape)) if tensor.is_meta else tensor
        for tensor in named_tensors(source.module).values()
    }
    module = copy.deepcopy(source.module, memo).requires_grad_()
    if is_pretrained(module):
        module.config.use_cache = False  # type: ignore[union-attr]
    return module


def _check_fidelity(flat: nn.Module, traced: Traced, examples: Mapping[str, Tensor]) -> None:
    """Tracing silently drops custom backward passes, hooks and Python's random numbers."""
    program = Program(traced.part, CPU, as_traced=True)
    leaves = [*flat.parameters(), *(each for each in examples.values() if each.requires_grad)]

    def measure(is_traced: bool) -> list[Tensor]:
        buffers = {name: buffer.clone() for name, buffer in flat.named_buffers()}
        inputs = {name: example.clone() for name, example in examples.items()}
        seed_device(CPU, 0)
        if is_traced:
            outputs = program.run(inputs, traced.tensors | buffers)
        else:
            outputs = torch.func.functional_call(flat, buffers, tuple(inputs.values()))
        terms = [(each * torch.rand(each.shape)).sum() for each in outputs if each.requires_grad]
        gradients = torch.autograd.grad(terms, leaves, materialize_grads=True) if terms else ()
        whole = [torch.cat([each.flatten() for each in gradients])] if terms else []
        return [
            each.detach().float().nan_to_num(0, 0, 0)
            for each in (*outputs, *buffers.values(), *whole)
        ]

    with user_errors("Running the model", "Check that it runs in plain PyTorch on these inputs."):
        eager = measure(False)
    with torch_errors("running the traced model"):
        shipped = measure(True)
    if len(shipped) != len(eager) or any(
        (ours - theirs).norm() > TOLERANCE * theirs.norm()
        for ours, theirs in zip(shipped, eager, strict=True)
    ):
        raise InputError(
            "The exported model does not compute like the module. Remove any custom "
            "autograd.Function, gradient hook, or use of Python's random numbers."
        )
