"""Run the tasks of a stage.

A session that goes on must answer as one that is opened from its state does, whatever a caller
sends. So all that a call can change is in the state, and the rest is rebuilt from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from market.base.blobs import MAX_BLOB_BYTES, ReadBlob
from market.base.errors import TaskError
from market.base.framing import decode_record
from market.base.record import Digest
from market.compute.program.devices import open_machine
from market.compute.program.machines.interface import Buffer, Machine
from market.compute.program.primitives import FLOAT
from market.compute.program.tensors import Arrays, blaming_task
from market.compute.stages import calls
from market.compute.stages.calls import Cached, Forward, LayerSpan, Reply, StageCall, StageState
from market.compute.stages.frames import MAX_ARRAYS, read_frame, write_frame
from market.compute.stages.language.caches import Cache
from market.compute.stages.language.decoder import Decoder, LayerSegment
from market.compute.stages.language.foresight import Foresight
from market.compute.stages.language.spans import Layers, Skeleton
from market.compute.stages.recent import Recent
from market.compute.stages.segments import Pass, ProgramSegment
from market.compute.stages.stage_tensors import StageTensors
from market.compute.stages.units import UNIT, Efforts, units_of, upkeep_effort
from market.compute.stages.work import StageWork
from market.protocol.task import Task

_KEPT_SEGMENTS = 32
_LISTED_BYTES = 256
"""An array's entry in the head of a frame is taken to have this many bytes."""


class StageRunner:
    inputs: tuple[Digest, ...] = ()

    def __init__(self, work: bytes, read_blob: ReadBlob, device: str) -> None:
        self._work = decode_record(StageWork, work)
        self._read_blob = read_blob
        self._machine = open_machine(device)

    def effort(self, task: Task) -> int:
        return UNIT

    def open(self, state: bytes | None) -> "StageSession":
        if state is None:
            raise TaskError("a stage's first state must say which stage it is")
        with blaming_task():
            return StageSession(self._work, state, self._read_blob, self._machine)


def first_state(stage: int) -> bytes:
    return write_frame(StageState(stage=stage), {})


@dataclass
class _Waiting:
    """This forward pass awaits its backward pass."""

    call: bytes
    buffers: dict[int, Buffer]
    """These are the buffers before the pass. It makes new ones, so these stay as they were."""
    done: Pass | None
    """This is only a cache. Without it, the pass is computed again."""


class StageSession:
    def __init__(
        self, work: StageWork, state: bytes, read_blob: ReadBlob, machine: Machine
    ) -> None:
        head, saved = read_frame(StageState, state)
        if head.stage >= len(work.stages):
            raise TaskError("the carried state is of a stage that this job does not have")
        self._stage, self._machine = head.stage, machine
        self._holding = holding = work.stages[head.stage]
        self._held = held = StageTensors(holding, work, saved, read_blob, machine)
        self._segments = Recent[LayerSpan | str, ProgramSegment | LayerSegment](_KEPT_SEGMENTS)
        self._decoder = Decoder(Skeleton(holding.language), held) if holding.language else None
        parameters = {spec.name: index for index, spec in enumerate(holding.parameters)}
        self._fixed = held.fixed(parameters) if held.is_fixed else None
        self._waiting = {ticket: self._restore_waiting(ticket, saved) for ticket in head.tickets}
        self._caches = {each.number: self._restore_cache(each, saved) for each in head.caches}
        self._foresight = Foresight()
        if saved:
            raise TaskError("the carried state has arrays that belong to nothing")

    def foresee(self, calls: Sequence[bytes]) -> None:
        self._foresight.calls = calls

    def answer(self, call: bytes, most_units: int | None = None) -> tuple[bytes, int]:
        head, arrays = read_frame(StageCall, call)
        if head.stage != self._stage:
            raise TaskError(f"the call is for stage {head.stage}, and this is stage {self._stage}")
        reply = Reply()
        with blaming_task():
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
        arrays = {name: self._machine.get(buffer) for name, buffer in self._saved_buffers()}
        tickets, caches = sorted(self._waiting), sorted(self._caches)
        for ticket in tickets:
            arrays[f"call/{ticket}"] = np.frombuffer(self._waiting[ticket].call, np.uint8)
        for number in caches:
            arrays |= self._caches[number][1].save(f"cache/{number}/")
        heads = tuple(self._caches[number][0] for number in caches)
        head = StageState(stage=self._stage, tickets=tuple(tickets), caches=heads)
        return write_frame(head, arrays)

    def _saved_buffers(self) -> list[tuple[str, Buffer]]:
        return list(self._held.saved()) + [
            (f"before/{ticket}/{index}", buffer)
            for ticket, waiting in sorted(self._waiting.items())
            for index, buffer in sorted(waiting.buffers.items())
            if buffer is not self._held.value(index)
        ]

    def _effort(self, head: StageCall) -> int:
        match head.action:
            case Forward() as action:
                return self._efforts(head, action).forward
            case calls.Extend(span=span, past=past):
                return self._layers(span).layers.effort(head.arrays, past)
            case calls.Backward(ticket=ticket):
                if ticket not in self._waiting or not head.arrays:
                    raise TaskError("no forward pass awaits this backward pass, or it is empty")
                first, forward, _ = _read_forward(self._waiting[ticket].call)
                return self._efforts(first, forward).backward
        return upkeep_effort(head.action, self._held.specs)

    def _efforts(self, head: StageCall, action: Forward) -> Efforts:
        """Return the cost of a forward pass and of its backward pass, or refuse the call."""
        self._held.require_trainable(action.trained)
        if not set(action.wanted) <= {spec.name for spec in head.arrays if spec.dtype == FLOAT}:
            raise TaskError("the call wants the gradient of an array that it does not have")
        return self._segment(action.code).efforts(action, head.arrays)

    def _require_room(self) -> None:
        """Refuse a state too large to save, which would cost the miner its open task's calls."""
        caches = [cache for _, cache in self._caches.values()]
        sizes = [buffer.nbytes for _, buffer in self._saved_buffers()]
        sizes += [len(waiting.call) for waiting in self._waiting.values()]
        count = len(sizes) + sum(len(cache.names) for cache in caches)
        size = sum(sizes) + sum(cache.saved_bytes for cache in caches) + _LISTED_BYTES * count
        if count > MAX_ARRAYS or size > MAX_BLOB_BYTES:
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
                self._forget_weights()
                for rule in rules:
                    held.step(rule)
            case calls.Put(pieces=pieces):
                if any(piece.shelf == "value" for piece in pieces):
                    self._forget_weights()
                held.put(action, arrays)
        return {}

    def _forget_weights(self) -> None:
        self._waiting.clear()  # These passes cannot be repeated with the new weights.
        if self._decoder:
            self._decoder.forget_weights()

    def _forward(self, action: Forward, arrays: Arrays, call: bytes) -> tuple[Reply, Arrays]:
        if action.ticket in self._waiting or len(self._waiting) >= calls.MAX_WAITING:
            raise TaskError("too many forward passes await their backward pass, or this one does")
        buffers = self._buffers(action)
        done = self._segment(action.code).forward(action, arrays, buffers)
        for index, buffer in done.written.items():
            self._held.replace(index, buffer)
        if action.ticket is None or not done.differentiable:
            return Reply(), done.outputs
        self._waiting[action.ticket] = _Waiting(call, buffers, done)
        return Reply(differentiable=tuple(done.differentiable)), done.outputs

    def _buffers(self, action: Forward) -> dict[int, Buffer]:
        return {index: self._held.value(index) for index in self._segment(action.code).buffers}

    def _backward(self, action: calls.Backward, arrays: Arrays) -> tuple[Reply, Arrays]:
        waiting = self._waiting[action.ticket]
        _, forward, inputs = _read_forward(waiting.call)
        if waiting.done is None:
            waiting.done = self._segment(forward.code).forward(forward, inputs, waiting.buffers)
        if not action.retains:
            del self._waiting[action.ticket]
        for name, seed in arrays.items():
            if (seed.dtype.name, seed.shape) != (FLOAT, waiting.done.differentiable.get(name)):
                raise TaskError("the call has a gradient that fits no output")
        results = waiting.done.backward(arrays, action.accumulates)
        trained = dict.fromkeys(forward.trained if action.accumulates else ())
        return Reply(reached=tuple(n for n in trained if n in self._held.gradients)), results

    def _extend(self, action: calls.Extend, arrays: Arrays) -> Arrays:
        span, segment, (first,) = action.span, self._layers(action.span), arrays.values()
        decoder, layers = segment.decoder, segment.layers
        if not layers.blocks:
            return decoder.extend(layers, first, Cache(self._machine, layers, action.past))
        head = Cached(number=action.cache, start=span.start, stop=span.stop, length=action.past)
        known, cache = self._caches.pop(action.cache, None) or (None, Cache(self._machine, layers))
        if (known != head if known else action.past) or len(self._caches) >= calls.MAX_CACHES:
            raise TaskError("the call does not go on from its cache, or there are too many caches")
        outputs = self._foresight.extend(action, segment, first, cache, len(self._caches) + 1)
        self._caches[action.cache] = head.model_copy(update={"length": cache.length}), cache
        return outputs

    def _restore_waiting(self, ticket: int, saved: Arrays) -> _Waiting:
        call = saved.pop(f"call/{ticket}", np.zeros(0, np.uint8)).tobytes()
        head, forward, _ = _read_forward(call)
        self._efforts(head, forward)
        buffers = self._buffers(forward)
        for index in buffers:
            if (array := saved.pop(f"before/{ticket}/{index}", None)) is not None:
                buffers[index] = self._held.restored("value", index, array)
        return _Waiting(call, buffers, None)

    def _restore_cache(self, head: Cached, saved: Arrays) -> tuple[Cached, Cache]:
        layers = self._layers(LayerSpan(start=head.start, stop=head.stop)).layers
        cache = Cache(self._machine, layers, head.length)
        cache.restore(saved, f"cache/{head.number}/")
        return head, cache

    def _layers(self, span: LayerSpan) -> LayerSegment:
        segment = self._segment(span)
        assert isinstance(segment, LayerSegment)
        return segment

    def _segment(self, code: LayerSpan | str) -> ProgramSegment | LayerSegment:
        return self._segments.get(code, self._new_segment)

    def _new_segment(self, code: LayerSpan | str) -> ProgramSegment | LayerSegment:
        if isinstance(code, str):
            return ProgramSegment(code, self._held, self._fixed)
        if self._decoder is None:
            raise TaskError("the stage is not of a language model")
        return LayerSegment(self._decoder, Layers(self._decoder.skeleton, code, self._holding))


def _read_forward(call: bytes) -> tuple[StageCall, Forward, Arrays]:
    head, arrays = read_frame(StageCall, call)
    if not isinstance(head.action, Forward):
        raise TaskError("the carried state has a call that is no forward pass")
    return head, head.action, arrays
