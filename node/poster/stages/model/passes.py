"""Sends a batch through the stages and back, as one node of the caller's autograd graph."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from market.base.errors import InputError
from market.compute.program.tensors import Array, TensorSpec
from market.compute.stages.calls import MAX_WAITING, Backward, Forward, LayerSpan, Release
from market.compute.stages.units import Efforts
from node.poster.stages.model.client import StageClient
from node.poster.stages.model.parts import to_array
from node.poster.stages.model.remote_tensors import RemoteTensors


class HopCode(NamedTuple):
    code: LayerSpan | str
    efforts: Efforts
    draws: bool
    """Whether it draws random numbers."""


@dataclass(frozen=True)
class Hop:
    """One call of a forward pass."""

    stage: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    prepare: Callable[[frozenset[str], frozenset[str]], HopCode]
    """Given the tensors and the inputs that need a gradient, this returns the code and its cost."""


@dataclass(frozen=True)
class MicroBatch:
    hops: Sequence[Hop]
    inputs: dict[str, Tensor]
    outputs: Sequence[str]


@dataclass(eq=False)
class _HopCall:
    """One hop of one micro-batch."""

    hop: Hop
    place: int
    """The hop's number within its micro-batch."""
    batch: int
    shard: int
    forward: Forward | None = None
    """The forward call, while its backward pass is still to come."""
    backward_effort: int = 0


class Passes:
    def __init__(self, client: StageClient, remote: RemoteTensors) -> None:
        self.client, self.remote = client, remote
        self.count = 0
        self.abandoned: deque[tuple[int, int]] = deque()
        """The shard and ticket of each forward pass whose backward pass will never come."""

    def run(self, batches: Sequence[MicroBatch], training: bool) -> list[list[Tensor]]:
        """Run the forward pass, and return each micro-batch's outputs."""
        self._release()
        self.count += 1
        inputs = [tensor for batch in batches for tensor in batch.inputs.values()]
        run = _BatchPass(self, batches, training)
        # This stands for the parameters. It is no leaf, so autograd tells whether they are wanted.
        anchor = torch.zeros((), requires_grad=bool(run.trained)).clone()
        outputs = iter(_RemoteFunction.apply(run, anchor, *inputs))  # type: ignore[no-untyped-call]
        return [[next(outputs) for _ in batch.outputs] for batch in batches]

    def _release(self) -> None:
        tickets = defaultdict(list)
        while self.abandoned:
            shard, ticket = self.abandoned.popleft()
            tickets[shard].append(ticket)
        for shard, each in tickets.items():
            for start in range(0, len(each), MAX_WAITING):
                release = Release(tickets=tuple(each[start : start + MAX_WAITING]))
                self.client.send(shard, release, f"forward {self.count}")


class _BatchPass:
    """One batch's forward pass, and the backward pass that may follow it."""

    def __init__(self, passes: Passes, batches: Sequence[MicroBatch], training: bool) -> None:
        self._client, self._remote = passes.client, passes.remote
        self._training, self._number = training, passes.count
        is_recorded = torch.is_grad_enabled()
        self.trained = self._remote.trained() if is_recorded else set()
        self._version = self._remote.version
        self._input_names = [list(batch.inputs) for batch in batches]
        self._output_names = [batch.outputs for batch in batches]
        self._differentiable = [
            {name for name, tensor in batch.inputs.items() if tensor.requires_grad and is_recorded}
            for batch in batches
        ]
        self._calls: list[_HopCall] = []
        for place, hops in enumerate(zip_longest(*(batch.hops for batch in batches))):
            for number, hop in enumerate(hops):
                if hop is not None:
                    shard = self._client.shard(hop.stage, number % self._client.replicas)
                    self._calls.append(_HopCall(hop, place, number, shard))
        weakref.finalize(self, _abandon, self._calls, passes.abandoned)

    def forward(self, inputs: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the outputs, and those among them that have no gradient."""
        client, given = self._client, iter(inputs)
        values = [{name: to_array(next(given)) for name in names} for names in self._input_names]

        def send(call: _HopCall) -> Future[bytes]:
            hop, differentiable = call.hop, self._differentiable[call.batch]
            trained = [name for name in hop.reads if name in self.trained]
            wanted = tuple(spec.name for spec in hop.inputs if spec.name in differentiable)
            code, (effort, call.backward_effort), draws = hop.prepare(
                frozenset(trained), frozenset(wanted)
            )
            action = Forward(
                code=code,
                seed=self._seed_of(call) if draws else 0,
                training=self._training,
                ticket=next(client.numbers) if trained or wanted else None,
                trained=tuple(client.places[name][1] for name in trained),
                wanted=wanted,
            )
            arrays = {spec.name: values[call.batch][spec.name] for spec in hop.inputs}
            label, size = f"forward {self._number}", sum(spec.bytes for spec in hop.outputs)
            future = client.send(call.shard, action, label, arrays, effort, size)
            self._remote.note_written(hop.writes)
            if action.ticket is not None:
                call.forward = action
            return future

        def take(call: _HopCall, future: Future[bytes]) -> None:
            reply, arrays = client.receive(call.shard, future, call.hop.outputs)
            values[call.batch] |= arrays
            self._differentiable[call.batch].update(reply.differentiable)
            if not reply.differentiable:
                call.forward = None

        _make_calls(self._calls, -1, send, take)
        outputs = [
            (torch.tensor(values[batch][name]), name in self._differentiable[batch])
            for batch, names in enumerate(self._output_names)
            for name in names
        ]
        return [each for each, _ in outputs], [each for each, has in outputs if not has]

    def backward(
        self, seeds: Iterable[Tensor | None], retains: bool, accumulates: bool
    ) -> list[Tensor | None]:
        """Return the gradient of each input, given that of each output in `seeds`."""
        with self._remote.lock:
            self._remote.synchronise()
            if self._remote.version != self._version:
                raise InputError(
                    "The weights have changed since this forward pass. "
                    "Call backward() before optimizer.step()."
                )
            given = iter(seeds)
            terms: list[dict[str, list[Array]]] = [defaultdict(list) for _ in self._output_names]
            for names, found in zip(self._output_names, terms, strict=True):
                for name in names:
                    if (seed := next(given)) is not None:
                        found[name].append(to_array(seed))
            self._walk_back(terms, retains, accumulates)
        return [
            torch.tensor(reduce(np.add, found[name])) if name in found else None
            for names, found in zip(self._input_names, terms, strict=True)
            for name in names
        ]

    @cached_property
    def _seed(self) -> int:
        """As on one machine, only a pass that draws takes a number from torch's generator."""
        return int(torch.randint(2**62, (), device="cpu"))

    def _seed_of(self, call: _HopCall) -> int:
        return int(np.random.default_rng([self._seed, call.batch, call.place]).integers(2**63))

    def _walk_back(
        self, terms: list[dict[str, list[Array]]], retains: bool, accumulates: bool
    ) -> None:
        """`terms` holds, for each micro-batch and value, the arrays that sum to its gradient."""
        client = self._client

        def send(call: _HopCall) -> Future[bytes] | None:
            hop, forward, found = call.hop, call.forward, terms[call.batch]
            names = [spec.name for spec in hop.outputs if spec.name in found]
            if forward is None or forward.ticket is None or not names:
                return None
            arrays = {name: np.asarray(reduce(np.add, found.pop(name))) for name in names}
            action = Backward(ticket=forward.ticket, retains=retains, accumulates=accumulates)
            label = f"backward {self._number}"
            return client.send(call.shard, action, label, arrays, call.backward_effort)

        def take(call: _HopCall, future: Future[bytes]) -> None:
            forward = call.forward
            assert forward is not None
            call.forward = forward if retains else None
            wanted = [spec for spec in call.hop.inputs if spec.name in forward.wanted]
            reply, arrays = client.receive(call.shard, future, wanted, whole=False)
            self._remote.note_gradients(call.shard, set(reply.reached) & set(forward.trained))
            for name, array in arrays.items():
                terms[call.batch][name].append(array)

        _make_calls(sorted(self._calls, key=lambda call: -call.place), 1, send, take)


def _make_calls(
    calls: Sequence[_HopCall],
    offset: int,
    send: Callable[[_HopCall], Future[bytes] | None],
    take: Callable[[_HopCall, Future[bytes]], None],
) -> None:
    """Send each call once the hop at `offset` from it is answered, so micro-batches overlap.

    Each shard gets its calls in the given order, however fast the others are. Otherwise gradients
    would be summed in an order that differs from run to run.
    """
    queues: dict[int, deque[_HopCall]] = defaultdict(deque)
    for call in calls:
        queues[call.shard].append(call)
    unanswered = {(call.batch, call.place) for call in calls}
    sent: dict[Future[bytes], _HopCall] = {}
    while unanswered:
        left = len(unanswered)
        for queue in queues.values():
            while queue and (queue[0].batch, queue[0].place + offset) not in unanswered:
                if (future := send(call := queue.popleft())) is None:
                    unanswered.remove((call.batch, call.place))
                else:
                    sent[future] = call
        if len(unanswered) == left:
            for future in wait(sent, return_when=FIRST_COMPLETED).done:
                take(call := sent.pop(future), future)
                unanswered.remove((call.batch, call.place))


def _abandon(calls: Sequence[_HopCall], abandoned: deque[tuple[int, int]]) -> None:
    """Only note the tickets to release, since the garbage collector may call this anywhere."""
    for call in calls:
        if call.forward and call.forward.ticket is not None:
            abandoned.append((call.shard, call.forward.ticket))


class _RemoteFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _BatchPass, anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, constant = run.forward(inputs)
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(anchor)
        ctx.run, ctx.devices = run, [tensor.device for tensor in inputs]
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # Raises torch's own error at a second pass without retain_graph.
        retains = torch._C._autograd._get_current_graph_task_keep_graph()
        parameters = ctx.next_functions[0][0]
        accumulates = parameters is not None and torch._C._will_engine_execute_node(parameters)
        gradients = ctx.run.backward(seeds, retains, accumulates)
        if not retains:
            del ctx.run
        pairs = zip(gradients, ctx.devices, strict=True)
        return None, None, *(None if each is None else each.to(device) for each, device in pairs)
