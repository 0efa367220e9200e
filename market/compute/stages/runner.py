"""Run the tasks of a stage.

A session that goes on must answer as one that is opened from its state does, whatever a caller
sends. So all that a call can change is in the state, and the rest is rebuilt from it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from market.base.blobs import MAX_BLOB_BYTES, ReadBlob
from market.base.errors import TaskError
from market.base.framing import decode_record
from market.base.record import Digest
from market.compute.program.interpreter import seed_device, to_tensor, torch_errors
from market.compute.program.tensors import Arrays
from market.compute.stages import calls
from market.compute.stages.calls import Cached, Forward, LayerSpan, Reply, StageCall, StageState
from market.compute.stages.frames import MAX_ARRAYS, read_frame, write_frame
from market.compute.stages.segments import GraphSegment, Tensors
from market.compute.stages.stage_tensors import StageTensors, to_array
from market.compute.stages.units import UNIT, backward_effort, units_of, upkeep_effort
from market.compute.stages.work import StageWork
from market.protocol.task import Task

if TYPE_CHECKING:
    from market.compute.stages.language import Layers, Skeleton

_KEPT_SEGMENTS = 32
_LISTED_BYTES = 256
"""An array's entry in the head of a frame is taken to have this many bytes."""


class StageRunner:
    inputs: tuple[Digest, ...] = ()

    def __init__(self, work: bytes, read_blob: ReadBlob, device: str) -> None:
        self._work = decode_record(StageWork, work)
        self._read_blob = read_blob
        self._device = torch.device(device)

    def effort(self, task: Task) -> int:
        return UNIT

    def open(self, state: bytes | None) -> "StageSession":
        if state is None:
            raise TaskError("a stage's first state must say which stage it is")
        with torch_errors("opening the stage"):
            return StageSession(self._work, state, self._read_blob, self._device)


def first_state(stage: int) -> bytes:
    return write_frame(StageState(stage=stage), {})


@dataclass(frozen=True)
class _Pass:
    inputs: Tensors
    trained: dict[int, Tensor]
    """The pass has leaf tensors of its own, which share the parameters' memory."""
    outputs: Tensors
    written: dict[int, Tensor]


@dataclass
class _Waiting:
    """This forward pass awaits its backward pass."""

    call: bytes
    buffers: dict[int, Tensor]
    """These are the buffers before the pass. It writes to copies, so these stay as they were."""
    done: _Pass | None
    """This is only a cache. Without it, the pass is computed again."""


@dataclass(frozen=True)
class _Cache:
    head: Cached
    tensors: Tensors


class StageSession:
    def __init__(
        self, work: StageWork, state: bytes, read_blob: ReadBlob, device: torch.device
    ) -> None:
        head, saved = read_frame(StageState, state)
        if head.stage >= len(work.stages):
            raise TaskError("the carried state is of a stage that this job does not have")
        self._stage, self._holding = head.stage, work.stages[head.stage]
        self._device = device
        self._segments: dict[LayerSpan | str, GraphSegment | Layers] = {}
        if self._holding.language:
            _ = self._skeleton  # The library is imported before the weights fill the memory.
        self._held = StageTensors(self._holding, work, saved, read_blob, device)
        self._waiting = {ticket: self._restore_waiting(ticket, saved) for ticket in head.tickets}
        self._caches = {each.number: self._restore_cache(each, saved) for each in head.caches}
        if saved:
            raise TaskError("the carried state has arrays that belong to nothing")

    def answer(self, call: bytes, most_units: int | None = None) -> tuple[bytes, int]:
        head, arrays = read_frame(StageCall, call)
        if head.stage != self._stage:
            raise TaskError(f"the call is for stage {head.stage}, and this is stage {self._stage}")
        reply = Reply()
        with torch_errors(f"the call to {head.action.do}"):
            units = units_of(self._effort(head), len(call))
            if most_units is not None and units > most_units:
                raise TaskError(
                    f"the call is worth {units:,} units, and {most_units:,} were ordered"
                )
            match head.action:
                case Forward() as action:
                    reply, results = self._forward(action, arrays, call)
                case calls.Backward() as action:
                    reply, results = self._backward(action, arrays)
                case calls.Extend() as action:
                    results = self._extend(action, arrays)
                case action:
                    results = self._do_upkeep(action, arrays)
        self._require_room()
        return write_frame(reply, results), units

    def state(self) -> bytes:
        arrays, values = dict(self._held.save()), self._held.values
        tickets, caches = sorted(self._waiting), sorted(self._caches)
        for ticket in tickets:
            waiting = self._waiting[ticket]
            arrays[f"call/{ticket}"] = np.frombuffer(waiting.call, np.uint8)
            for index, buffer in sorted(waiting.buffers.items()):
                if buffer is not values[index]:
                    arrays[f"before/{ticket}/{index}"] = to_array(buffer)
        for number in caches:
            for name, tensor in sorted(self._caches[number].tensors.items()):
                arrays[f"cache/{number}/{name}"] = to_array(tensor)
        heads = tuple(self._caches[number].head for number in caches)
        head = StageState(stage=self._stage, tickets=tuple(tickets), caches=heads)
        return write_frame(head, arrays)

    def _effort(self, head: StageCall) -> int:
        specs = self._held.specs
        match head.action:
            case Forward(code=code):
                return self._segment(code).effort(head.arrays)
            case calls.Extend(span=span, past=past):
                return self._layers(span).effort(head.arrays, past)
            case calls.Backward(ticket=ticket):
                if ticket not in self._waiting or not head.arrays:
                    raise TaskError("no forward pass awaits this backward pass, or it is empty")
                first, forward, _ = _read_forward(self._waiting[ticket].call)
                return backward_effort(self._effort(first), [specs[n] for n in forward.trained])
        return upkeep_effort(head.action, specs)

    def _require_room(self) -> None:
        """Refuse a state too large to save, which would cost the miner its open task's calls."""
        values, tensors = self._held.values, self._held.saved_tensors()
        for waiting in self._waiting.values():
            tensors += [each for n, each in waiting.buffers.items() if each is not values[n]]
        for cache in self._caches.values():
            tensors += cache.tensors.values()
        sizes = [each.nbytes for each in tensors] + [len(w.call) for w in self._waiting.values()]
        size = sum(sizes) + _LISTED_BYTES * len(sizes)
        if len(sizes) > MAX_ARRAYS or size > MAX_BLOB_BYTES:
            raise TaskError("the carried state would be too large")
        np.empty(size, np.uint8)  # This is never written, but fails if a copy would not fit.

    def _do_upkeep(self, action: calls.Action, arrays: Arrays) -> Arrays:
        held = self._held
        match action:
            case calls.Release(tickets=tickets, caches=caches):
                for ticket in tickets:
                    self._waiting.pop(ticket, None)
                for number in caches:
                    self._caches.pop(number, None)
            case calls.Adjust():
                held.adjust(action, arrays.get("factors", np.zeros(0, np.float32)))
            case calls.Measure():
                return {"norms": held.measure(action)}
            case calls.Get(pieces=pieces):
                return {str(place): held.get(piece) for place, piece in enumerate(pieces)}
            case calls.Step(rules=rules):
                self._waiting.clear()  # These passes cannot be repeated with the new weights.
                for rule in rules:
                    held.step(rule)
            case calls.Put(pieces=pieces):
                if any(piece.shelf == "value" for piece in pieces):
                    self._waiting.clear()
                held.put(action, arrays)
        return {}

    def _forward(self, action: Forward, arrays: Arrays, call: bytes) -> tuple[Reply, Arrays]:
        if action.ticket in self._waiting or len(self._waiting) >= calls.MAX_WAITING:
            raise TaskError("too many forward passes await their backward pass, or this one does")
        buffers = self._buffers(action)
        done = self._run(action, arrays, buffers)
        for index, buffer in done.written.items():
            self._held.values[index] = buffer.detach().clone()
            self._held.changed.add(index)
        differentiable: tuple[str, ...] = ()
        if action.ticket is not None:
            differentiable = tuple(name for name, t in done.outputs.items() if t.requires_grad)
            if differentiable:
                self._waiting[action.ticket] = _Waiting(call, buffers, done)
        return Reply(differentiable=differentiable), _to_arrays(done.outputs)

    def _buffers(self, action: Forward) -> dict[int, Tensor]:
        held, reads = self._held, self._segment(action.code).reads.values()
        return {index: held.values[index] for index in reads if index >= held.parameters}

    def _run(self, action: Forward, arrays: Arrays, buffers: dict[int, Tensor]) -> _Pass:
        segment, values = self._segment(action.code), self._held.values | buffers
        self._held.require_trainable(action.trained)
        self._held.require_writable(segment.writes)
        if not set(action.wanted) <= arrays.keys():
            raise TaskError("the call wants the gradient of an array that it does not have")
        inputs = {name: to_tensor(array, self._device) for name, array in arrays.items()}
        for name in action.wanted:
            inputs[name].requires_grad_()
        trained = {index: values[index].detach().requires_grad_() for index in action.trained}
        written = {index: values[index].clone() for index in segment.writes}
        # Each pass gets its own views, so that it leaves no autograd history on the stage.
        given = {index: values[index].detach() for index in segment.reads.values()}
        versions = [tensor._version for tensor in given.values()]
        chosen = given | trained | written
        seed_device(self._device, action.seed)
        with torch.set_grad_enabled(action.ticket is not None):
            tensors = {name: chosen[index] for name, index in segment.reads.items()}
            outputs = segment.run(inputs, tensors, action.training)
        if versions != [tensor._version for tensor in given.values()]:
            raise TaskError("the graph writes to a tensor through a hidden view")
        return _Pass(inputs, trained, outputs, written)

    def _backward(self, action: calls.Backward, arrays: Arrays) -> tuple[Reply, Arrays]:
        waiting = self._waiting.pop(action.ticket)
        _, forward, inputs = _read_forward(waiting.call)
        done = waiting.done or self._run(forward, inputs, waiting.buffers)
        if action.retains:
            self._waiting[action.ticket] = _Waiting(waiting.call, waiting.buffers, None)
        seeds = {name: to_tensor(array, self._device) for name, array in arrays.items()}
        for name, seed in seeds.items():
            output = done.outputs.get(name)
            if output is None or (output.dtype, output.shape) != (seed.dtype, seed.shape):
                raise TaskError("the call has a gradient that fits no output")
        trained = done.trained if action.accumulates else {}
        for index, leaf in trained.items():
            leaf.grad = self._held.gradients.get(index)
        # `torch.autograd.backward` would import a computer algebra system to compare the shapes.
        torch.autograd.graph._engine_run_backward(
            tuple(done.outputs[name] for name in seeds),
            tuple(seeds.values()),
            False,
            False,
            (),
            allow_unreachable=True,
            accumulate_grad=True,
        )
        reached = self._keep_gradients(trained)
        found = {name: done.inputs[name].grad for name in forward.wanted}
        results = _to_arrays({name: each for name, each in found.items() if each is not None})
        return Reply(reached=reached), results

    def _keep_gradients(self, trained: dict[int, Tensor]) -> tuple[int, ...]:
        gradients, storages = self._held.gradients, set()
        for index, leaf in trained.items():
            if (gradient := leaf.grad) is None:
                continue
            gradient = gradient.to_dense().contiguous()
            storage = gradient.untyped_storage()
            # Autograd may give one piece of memory to two parameters, or a part of one to each.
            is_shared = storage.data_ptr() in storages or storage.nbytes() != gradient.nbytes
            gradients[index] = gradient.clone() if is_shared else gradient
            storages.add(storage.data_ptr())
        return tuple(index for index in trained if index in gradients)

    def _extend(self, action: calls.Extend, arrays: Arrays) -> Arrays:
        span, layers = action.span, self._layers(action.span)
        inputs = {name: to_tensor(array, self._device) for name, array in arrays.items()}
        tensors = {name: self._held.values[index] for name, index in layers.reads.items()}
        if not layers.blocks:
            return _to_arrays(layers.extend(inputs, tensors, {}, action.past)[0])
        head = Cached(number=action.cache, start=span.start, stop=span.stop, length=action.past)
        cache = self._caches.pop(action.cache, None)
        if (cache.head != head if cache else action.past) or len(self._caches) >= calls.MAX_CACHES:
            raise TaskError("the call does not go on from its cache, or there are too many caches")
        cached = cache.tensors if cache else {}
        outputs, length = layers.extend(inputs, tensors, cached, action.past)
        self._caches[action.cache] = _Cache(head.model_copy(update={"length": length}), cached)
        return _to_arrays(outputs)

    def _restore_waiting(self, ticket: int, saved: Arrays) -> _Waiting:
        call = saved.pop(f"call/{ticket}", np.zeros(0, np.uint8)).tobytes()
        head, forward, _ = _read_forward(call)
        self._segment(forward.code).effort(head.arrays)
        buffers = self._buffers(forward)
        for index in buffers:
            if (array := saved.pop(f"before/{ticket}/{index}", None)) is not None:
                buffers[index] = self._held.restored("value", index, array)
        return _Waiting(call, buffers, None)

    def _restore_cache(self, head: Cached, saved: Arrays) -> _Cache:
        tensors = {}
        layers = self._layers(LayerSpan(start=head.start, stop=head.stop))
        for spec in layers.cache_specs(head.length):
            array = saved.pop(f"cache/{head.number}/{spec.name}", None)
            if array is None or (array.dtype.name, array.shape) != (spec.dtype, spec.shape):
                raise TaskError("the carried state has a cache of the wrong shape or type")
            tensors[spec.name] = to_tensor(array, self._device)
        return _Cache(head, tensors)

    def _layers(self, span: LayerSpan) -> "Layers":
        return cast("Layers", self._segment(span))

    def _segment(self, code: LayerSpan | str) -> "GraphSegment | Layers":
        segment = self._segments.pop(code, None) or (
            self._skeleton.layers(code, self._holding)
            if isinstance(code, LayerSpan)
            else GraphSegment(code, self._holding, self._device)
        )
        if len(self._segments) >= _KEPT_SEGMENTS:
            del self._segments[next(iter(self._segments))]
        self._segments[code] = segment
        return segment

    @cached_property
    def _skeleton(self) -> "Skeleton":
        if self._holding.language is None:
            raise TaskError("the stage is not of a language model")
        try:
            from market.compute.stages.language import Skeleton
        except ModuleNotFoundError as error:
            raise TaskError(f"the job needs {error.name}, which this node lacks") from None
        return Skeleton(self._holding.language, self._device)


def _read_forward(call: bytes) -> tuple[StageCall, Forward, Arrays]:
    head, arrays = read_frame(StageCall, call)
    if not isinstance(head.action, Forward):
        raise TaskError("the carried state has a call that is no forward pass")
    return head, head.action, arrays


def _to_arrays(tensors: Tensors) -> Arrays:
    return {name: to_array(tensor) for name, tensor in tensors.items()}
