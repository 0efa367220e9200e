"""Distributes any module, by tracing it for each input shape and mode and cutting the trace."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from market.base.errors import InputError
from market.compute.program.building.randomness import SEED
from market.compute.program.building.tensor import type_of
from market.compute.stages.calls import MAX_TEXT
from market.compute.stages.segments import efforts_of, to_text
from market.compute.stages.units import units_of
from node.poster.models.capture import Traced, named_tensors, spec_of, trace
from node.poster.models.python_state import Snapshot, take_snapshot
from node.poster.stages.cutting import Cut, cut, group_tensors
from node.poster.stages.model import micro_batches
from node.poster.stages.model.client import ModelSplit
from node.poster.stages.model.fidelity import check_trace
from node.poster.stages.model.micro_batches import Rows, RowSlice, UnsplittableError
from node.poster.stages.model.mirror import Mirror
from node.poster.stages.model.parts import LoweredPart, widened_spec
from node.poster.stages.model.passes import Hop, HopCode, MicroBatch, Passes
from node.poster.stages.model.remote_tensors import RemoteTensors
from node.poster.stages.model.sources import is_pretrained
from node.poster.stages.splitting import TensorGroup, split, tensor_memory
from node.poster.usercode import user_errors

log = logging.getLogger(__name__)

WORKER_MEMORY = 192 << 20
"""This covers the worker itself, its loaded programs and an arriving blob."""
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
    is_wide: bool
    route: tuple[list[Hop], list[str]] | None = None
    counters: list[LoweredPart | None] | None = None


@dataclass(frozen=True)
class TracedBatch:
    parts: list[tuple[_Trace, RowSlice]]
    weights: list[list[float]]
    """These weigh each part's results in the batch's. A whole batch has none."""


class TracedModel:
    def __init__(self, remote: RemoteTensors, mirror: Mirror) -> None:
        self._remote, self._mirror = remote, mirror
        self._source = source = remote.source
        self._tensors = {
            name: nn.Parameter(torch.empty(tensor.shape)) if tensor.is_meta else tensor
            for name, tensor in named_tensors(source.module).items()
        }
        """Export needs tensors on the inputs' device. Those never written take no memory."""
        for name in source.parameters:
            self._tensors[name].requires_grad_()
        self._held = {_INNER + name for name in source.specs}
        self._module: nn.Module | None = None
        """The mirror as it was at `_snapshot`, with real tensors."""
        self._snapshot: Snapshot = {}
        self._traces: dict[object, _Trace] = {}
        self._is_wide: dict[object, bool] = {}
        """This says, for each kind of call that was checked, whether it needs wide products."""
        self._splits: dict[object, bool] = {}
        """This says, for each call and way to split it, whether the parts equal the whole."""
        self._stage_of: dict[str, int] = {}

    def prepare(self, arguments: object, count: int) -> TracedBatch:
        """Cut the batch into `count` parts if that changes no result, and trace any new shape."""
        layout, tensors = _Layout.of(arguments, "arguments")
        self._follow_settings()
        traces, rows = set(self._traces), micro_batches.split_rows(tensors, count)
        whole = sum(size for size, _ in rows), tensors
        try:
            parts = self._split_batch(layout, rows, whole) if len(rows) > 1 else None
            return parts or TracedBatch([self._piece(layout, whole)], [])
        finally:
            if traces != self._traces.keys():
                # Running the model may have written to values that the mirror reaches too.
                self._snapshot = take_snapshot(self._mirror.module)

    def split(
        self, batch: TracedBatch, offers: Sequence[int], stages: int | None, replicas: int
    ) -> ModelSplit:
        source, trained, first = self._source, self._remote.trained(), batch.parts[0][0]
        whole = first.traced.part
        lowered = LoweredPart(whole, is_wide=first.is_wide).whole
        found = group_tensors(whole, lowered, [_INNER + name for name in source.specs])
        sizes = [4 * math.prod(shape) for node in whole.nodes for shape in node.shapes]
        # A backward pass keeps the results of the whole batch. They are shared out by effort.
        kept = sum(sizes) * len(batch.parts) // replicas if trained else 0
        total = sum(effort for _, effort in found) or 1
        groups = []
        for held, effort in found:
            names = tuple(name.removeprefix(_INNER) for name in held)
            memory = sum(_memory(source.specs[n].bytes, n in trained) for n in names)
            groups.append(TensorGroup(names, memory + kept * effort // total, effort))
        working = 4 * max(sizes)
        runs = split(groups, offers, WORKER_MEMORY + working, stages, replicas)
        for stage, run in enumerate(runs):
            self._stage_of |= {_INNER + name: stage for group in run for name in group.names}
        # Whatever is wrong with the cuts shows before any money moves.
        efforts = [_likely_effort(hop, trained) for hop in self._route(first)[0]]
        largest = _LARGER_BATCH * max(efforts, default=0)
        waiting = len(batch.parts) * len(efforts) * units_of(largest, 0) // len(runs)
        writes = not self._held.isdisjoint(first.traced.written)
        return ModelSplit(runs, replicas, WORKER_MEMORY, 2 * largest, waiting, writes, working)

    def forward(self, passes: Passes, batch: TracedBatch, training: bool) -> Any:
        batches = []
        for each, piece in batch.parts:
            hops, outputs = self._route(each)
            if (
                written := self._held & each.traced.written.keys()
            ) and passes.client.has_fixed_buffers:
                raise InputError(
                    f"This call changes {min(written).removeprefix(_INNER)}, and the "
                    "miners were hired for a model that stays as it is. Call model.eval(), or pass "
                    "training=True."
                )
            constants = {
                n: t.detach() for n, t in each.traced.tensors.items() if n not in self._stage_of
            }
            inputs = {n: _widened(n, t) for n, t in (piece.named_inputs | constants).items()}
            batches.append(MicroBatch(hops, inputs, outputs))
        traced = batch.parts[0][0].traced
        dtypes = [getattr(torch, traced.dtypes[result.value]) for result in traced.part.results]
        found = [
            [result.to(dtype) for result, dtype in zip(results, dtypes, strict=True)]
            for results in passes.run(batches, training)
        ]
        columns = zip(zip(*found, strict=True), zip(*batch.weights, strict=True), strict=True)
        results = [micro_batches.join(*column) for column in columns] if batch.weights else found[0]
        return batch.parts[0][0].results.fill(results)

    def _follow_settings(self) -> None:
        """Start the traces anew if a Python value that the model can read has changed."""
        earlier, self._snapshot = self._snapshot, take_snapshot(self._mirror.module)
        if self._module is None or _marks(earlier) != _marks(self._snapshot):
            for known in (self._traces, self._is_wide, self._splits):
                known.clear()
            self._module = None
            with (
                user_errors("Copying the model", "It must work with copy.deepcopy."),
                torch.inference_mode(False),
            ):
                module = self._mirror.with_tensors(self._tensors)
            for part in filter(is_pretrained, module.modules()):
                part.config.use_cache = False  # type: ignore[union-attr]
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
        if not (self._splits[key] if is_known else micro_batches.have_different_rows(rows)):
            return None
        try:
            parts = [self._piece(layout, each) for each in rows]
            weights = []
            for each, piece in parts:
                each.counters = each.counters or micro_batches.label_counters(piece, self._held)
                weights.append(piece.weights(each.counters))
            if not is_known:
                pieces, unsplit = [piece for _, piece in parts], self._piece(layout, whole)[1]
                micro_batches.compare_with_whole(unsplit, pieces, weights, self._source.has_values)
        except (UnsplittableError, InputError) as error:
            self._piece(layout, whole)  # If the model is at fault, this says how.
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

    def _piece(self, layout: _Layout, part: Rows) -> tuple[_Trace, RowSlice]:
        assert self._module is not None
        (rows, tensors), mode = part, self._mode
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
                if self._source.has_values and (layout, mode) not in self._is_wide:
                    self._is_wide[layout, mode] = check_trace(flat, traced, examples)
            is_wide = self._is_wide.get((layout, mode), False)
            self._traces[key] = _Trace(traced, flat.results.layout, is_wide)
        return self._traces[key], RowSlice(self._traces[key].traced, tensors, rows)

    def _route(self, each: _Trace) -> tuple[list[Hop], list[str]]:
        """Return the calls of a pass, and the name of the array behind each of its results."""
        traced, buffers = each.traced, {_INNER + name for name in self._source.buffers}
        if changed := (traced.written.keys() & traced.tensors.keys()) - buffers:
            raise InputError(
                f"The forward pass changes {min(changed).removeprefix(_INNER)} in place. "
                "Make it a buffer with register_buffer."
            )
        if each.route is None:
            cuts, outputs = cut(traced.part, traced.dtypes, self._stage_of)
            fixed = set() if self._remote.is_training else set(self._source.parameters)
            each.route = [_hop_for(one, fixed, is_wide=each.is_wide) for one in cuts], outputs
        return each.route


def _hop_for(segment: Cut, fixed: Collection[str], *, is_wide: bool) -> Hop:
    part, names = segment.part, [spec.name.removeprefix(_INNER) for spec in segment.part.tensors]

    @cache
    def prepare(trained: frozenset[str], wanted: frozenset[str]) -> HopCode:
        learning = {_INNER + name for name in trained}
        lowered = LoweredPart(part, learning | wanted, is_wide=is_wide, outer=_INNER)
        if len(text := to_text(lowered.whole)) > MAX_TEXT:
            raise InputError("A stage's program is too large to send. Use more stages.")
        efforts = efforts_of(lowered.program, [name for name in names if name in fixed])
        return HopCode(text, efforts, SEED in lowered.whole.inputs)

    inputs, outputs = (tuple(map(widened_spec, each)) for each in (part.batch, segment.outputs))
    writes = tuple(name.removeprefix(_INNER) for name in part.written)
    return Hop(segment.stage, inputs, outputs, tuple(names), writes, prepare)


def _likely_effort(hop: Hop, trained: Collection[str]) -> int:
    """Return the effort of a forward pass, or half that of its backward pass if that is more."""
    crossing = (spec.name for spec in hop.inputs if "/" in spec.name and spec.dtype == "float32")
    wanted = frozenset(crossing if trained else ())
    efforts = hop.prepare(frozenset(hop.reads).intersection(trained), wanted).efforts
    return max(efforts.forward, efforts.backward // 2)


def _memory(size: int, is_trained: bool) -> int:
    """A weight that is not trained still needs room for its digits, which take half as much."""
    return tensor_memory(size, is_trained) + (0 if is_trained else size // 2)


def _widened(name: str, tensor: Tensor) -> Tensor:
    return tensor.to(getattr(torch, type_of(spec_of(name, tensor).dtype)))


def _marks(snapshot: Snapshot) -> dict[object, object]:
    """Return the snapshot's marks without the training flags, as each mode has its own traces."""
    return {key: place.mark for key, place in snapshot.items() if place.key != "training"}


def _example(tensor: Tensor) -> Tensor:
    example = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return example.requires_grad_(example.is_floating_point())
