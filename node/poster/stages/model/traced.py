"""Distributes any module, by tracing it for each input shape and mode and cutting the trace."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from market.base.errors import InputError, TaskError
from market.compute.stages.segments import part_effort, written_bases
from market.compute.stages.units import units_of
from node.poster.models.capture import Traced, named_tensors, trace
from node.poster.models.fidelity import CPU
from node.poster.models.python_state import Snapshot, take_snapshot
from node.poster.stages.cutting import Cut, cut, group_tensors
from node.poster.stages.model.client import ModelSplit, StageShare
from node.poster.stages.model.fidelity import check_trace
from node.poster.stages.model.micro_batches import (
    Joiner,
    Rows,
    RowSlice,
    UnsplittableError,
    compare_with_whole,
    have_different_rows,
    join,
    split_rows,
)
from node.poster.stages.model.mirror import Mirror
from node.poster.stages.model.passes import Hop, MicroBatch, Passes
from node.poster.stages.model.sources import ModelSource, is_pretrained
from node.poster.stages.splitting import TensorGroup, split, tensor_memory
from node.poster.usercode import user_errors

log = logging.getLogger(__name__)

WORKER_MEMORY = 256 << 20
"""This covers torch and an arriving blob."""
_INNER = "module."
_KEPT_TRACES = 256
_LARGER_BATCH = 8
"""A later call may cost this many times as much as the first."""
_Plain = bool | int | float | str | None


@dataclass(frozen=True)
class _Layout:
    """Nested arguments or results, with the tensors taken out."""

    tree: pytree.TreeSpec
    leaves: tuple[tuple[type, _Plain] | None, ...]
    """A leaf is None where a tensor goes. The type keeps True apart from 1."""

    @classmethod
    def of(cls, nested: object, what: str) -> tuple["_Layout", list[Tensor]]:
        leaves, tree = pytree.tree_flatten(nested)
        if odd := [leaf for leaf in leaves if not isinstance(leaf, Tensor | _Plain)]:
            raise InputError(
                f"The model's {what} include a {type(odd[0]).__name__}, which cannot be sent. "
                "Use tensors, numbers and strings, in tuples, lists or dicts."
            )
        plain = tuple(None if isinstance(leaf, Tensor) else (type(leaf), leaf) for leaf in leaves)
        return cls(tree, plain), [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        leaves = [next(given) if leaf is None else leaf[1] for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.tree)


class _Flat(nn.Module):
    """Wraps a module so that it takes and returns a flat list of tensors."""

    def __init__(self, module: nn.Module, arguments: _Layout) -> None:
        super().__init__()
        self.module = module
        self._arguments = arguments
        # Export restores a module's own attributes, but does not look inside this one.
        self.results = SimpleNamespace()

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        args, kwargs = self._arguments.fill(tensors)
        self.results.layout, outputs = _Layout.of(self.module(*args, **kwargs), "results")
        return outputs


@dataclass
class _Trace:
    traced: Traced
    results: _Layout
    route: tuple[list[Hop], list[str]] | None = None
    joiner: Joiner | None = None


@dataclass(frozen=True)
class TracedBatch:
    parts: list[tuple[_Trace, RowSlice]]
    weights: list[list[float]]
    """These weigh each part's results in the batch's. A whole batch has none."""


class TracedModel:
    def __init__(self, source: ModelSource, mirror: Mirror) -> None:
        self._source, self._mirror = source, mirror
        self._tensors = _real_tensors(source)
        self._held = {_INNER + name for name in source.specs}
        self._module: nn.Module | None = None
        """The mirror as it was at `_snapshot`, with real tensors."""
        self._snapshot: Snapshot = {}
        self._traces: dict[object, _Trace] = {}
        self._checked: set[object] = set()
        self._splits: dict[object, bool] = {}
        """This says, for each call and way to split it, whether the parts equal the whole."""
        self._stage_of: dict[str, int] = {}

    def prepare(self, arguments: object, count: int) -> TracedBatch:
        """Cut the batch into `count` parts if that changes no result, and trace any new shape."""
        layout, tensors = _Layout.of(arguments, "arguments")
        self._follow_settings()
        traces, rows = set(self._traces), split_rows(tensors, count)
        whole = sum(size for size, _ in rows), tensors
        try:
            parts = self._split_batch(layout, rows, whole) if len(rows) > 1 else None
            return parts or TracedBatch([self._piece(layout, *whole)], [])
        finally:
            if traces != self._traces.keys():
                # Running the model may have written to values that the mirror reaches too.
                self._snapshot = take_snapshot(self._mirror.module)

    def split(
        self,
        batch: TracedBatch,
        offers: Sequence[int],
        stages: int | None,
        replicas: int,
        trained: set[str],
    ) -> ModelSplit:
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
            blocks.append(TensorGroup(names, memory + kept * effort // total, effort))
        working, buffers = 4 * max(sizes), set(source.buffers)
        runs = split(blocks, offers, WORKER_MEMORY + working, stages, replicas)
        shares = []
        for stage, run in enumerate(runs):
            specs = [source.specs[name] for block in run for name in block.names]
            self._stage_of |= {_INNER + spec.name: stage for spec in specs}
            parameters = tuple(spec for spec in specs if spec.name not in buffers)
            own = tuple(spec for spec in specs if spec.name in buffers)
            shares.append(StageShare(parameters, own, working + sum(block.memory for block in run)))
        # Whatever is wrong with the cuts shows before any money moves.
        efforts = [part_effort(each.part) for each in self._cut(batch.parts[0][0])[0]]
        largest = _LARGER_BATCH * max(efforts)
        waiting = len(batch.parts) * len(efforts) * units_of(largest, 0) // len(shares)
        writes = bool(batch.parts[0][0].traced.written)
        return ModelSplit(tuple(shares), WORKER_MEMORY, 2 * largest, waiting, writes)

    def forward(self, passes: Passes, batch: TracedBatch, training: bool) -> Any:
        batches = []
        for each, piece in batch.parts:
            if each.route is None:
                cuts, outputs = self._cut(each)
                each.route = list(map(_hop_for, cuts)), outputs
            if each.traced.written and passes.client.has_fixed_buffers:
                raise InputError(
                    f"This call changes {min(each.traced.written).removeprefix(_INNER)}, and the "
                    "miners were hired for a model that stays as it is. Call model.eval(), or pass "
                    "training=True."
                )
            constants = {
                n: t.detach() for n, t in each.traced.tensors.items() if n not in self._stage_of
            }
            batches.append(MicroBatch(each.route[0], piece.named_inputs | constants, each.route[1]))
        found = passes.run(batches, training)
        columns = zip(zip(*found, strict=True), zip(*batch.weights, strict=True), strict=True)
        results = [join(*column) for column in columns] if batch.weights else found[0]
        return batch.parts[0][0].results.fill(results)

    def _follow_settings(self) -> None:
        """Start the traces anew if a Python value that the model can read has changed."""
        earlier, self._snapshot = self._snapshot, take_snapshot(self._mirror.module)
        if self._module is None or _marks(earlier) != _marks(self._snapshot):
            for cache in (self._traces, self._checked, self._splits):
                cache.clear()
            self._module = None
            with (
                user_errors("Copying the model", "It must work with copy.deepcopy."),
                torch.inference_mode(False),
            ):
                module = self._mirror.with_tensors(self._tensors)
            if is_pretrained(module):
                module.config.use_cache = False  # type: ignore[union-attr]
            self._module = module

    def _split_batch(
        self, layout: _Layout, rows: Sequence[Rows], whole: Rows
    ) -> TracedBatch | None:
        """Return None if the batch must go whole, since its parts would give other results."""
        is_split = tuple(
            len(part) != len(each) if each.ndim else False
            for part, each in zip(rows[0][1], whole[1], strict=True)
        )
        key = layout, self._mode, whole[0], is_split
        is_known = key in self._splits
        if not self._splits.get(key, True) or not (is_known or have_different_rows(rows)):
            return None
        try:
            parts = [self._piece(layout, *each) for each in rows]
            weights = []
            for each, piece in parts:
                each.joiner = each.joiner or Joiner(each.traced, piece.rows, self._held)
                weights.append(each.joiner.weights(piece))
            if not is_known:
                pieces, unsplit = [piece for _, piece in parts], self._piece(layout, *whole)[1]
                compare_with_whole(unsplit, pieces, weights, has_values=self._source.has_values)
        except (UnsplittableError, InputError, TaskError) as error:
            self._piece(layout, *whole)  # If the model is at fault, this says how.
            if all(self._splits.values()):
                reason = error if isinstance(error, UnsplittableError) else "a part cannot be run"
                log.warning("The model's batches are not split into micro-batches: %s.", reason)
            self._splits[key] = False
            return None
        self._splits[key] = True
        return TracedBatch(parts, weights)

    @property
    def _mode(self) -> tuple[bool, ...]:
        return tuple(module.training for module in self._mirror.module.modules())

    def _piece(
        self, layout: _Layout, rows: int, tensors: Sequence[Tensor]
    ) -> tuple[_Trace, RowSlice]:
        each = self._trace(layout, tensors)
        return each, RowSlice(each.traced, tensors, rows)

    def _trace(self, layout: _Layout, tensors: Sequence[Tensor]) -> _Trace:
        assert self._module is not None
        mode = self._mode
        key = layout, tuple((tensor.dtype, tensor.shape) for tensor in tensors), mode
        if key not in self._traces:
            if len(self._traces) >= _KEPT_TRACES:
                del self._traces[next(iter(self._traces))]
            for module, is_training in zip(self._module.modules(), mode, strict=True):
                module.training = is_training
            flat = _Flat(self._module, layout)
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.random.fork_rng(devices=[]),
            ):
                examples = {f"input.{n}": _example(tensor) for n, tensor in enumerate(tensors)}
                traced = trace(flat, examples)
                if added := (named_tensors(flat).keys() - self._held) & traced.tensors.keys():
                    raise InputError(
                        f"The model uses {min(added).removeprefix(_INNER)}, which was added after "
                        "it was distributed. Add it before that, or apply it to the results."
                    )
                if self._source.has_values and (layout, mode) not in self._checked:
                    check_trace(flat, traced, examples)
            self._checked.add((layout, mode))
            self._traces[key] = _Trace(traced, flat.results.layout)
        return self._traces[key]

    def _cut(self, each: _Trace) -> tuple[list[Cut], list[str]]:
        if changed := each.traced.written - {_INNER + name for name in self._source.buffers}:
            raise InputError(
                f"The forward pass changes {min(changed).removeprefix(_INNER)} in place. "
                "Make it a buffer with register_buffer."
            )
        return cut(each.traced.part, each.traced.dtypes, self._stage_of)


def _hop_for(segment: Cut) -> Hop:
    held = segment.part.tensors
    names = tuple(spec.name.removeprefix(_INNER) for spec in held)
    specs = (spec.model_copy(update={"name": n}) for spec, n in zip(held, names, strict=True))
    part = segment.part.model_copy(update={"tensors": tuple(specs)})
    written = written_bases(part)
    writes = tuple(name for n, name in enumerate(names, len(part.batch)) if n in written)
    code = part.model_dump_json(exclude_defaults=True)
    return Hop(segment.stage, code, part.batch, segment.outputs, names, writes, part_effort(part))


def _marks(snapshot: Snapshot) -> dict[object, object]:
    """Return the snapshot's marks without the training flags, as each mode has its own traces."""
    return {key: place.mark for key, place in snapshot.items() if place.key != "training"}


def _example(tensor: Tensor) -> Tensor:
    example = tensor.detach().to(CPU, copy=True, memory_format=torch.contiguous_format)
    return example.requires_grad_(example.is_floating_point())


def _real_tensors(source: ModelSource) -> dict[str, Tensor]:
    """Export needs tensors on the inputs' device. Those that are never written take no memory."""
    tensors = {
        name: nn.Parameter(torch.empty(tensor.shape)) if tensor.is_meta else tensor
        for name, tensor in named_tensors(source.module).items()
    }
    for name in source.parameters:
        tensors[name].requires_grad_()
    return tensors
