"""One batch's way through the stages and back, as a node of the caller's autograd graph."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from market.base.errors import InputError
from market.compute.program.tensors import Array, TensorSpec
from market.compute.stages.calls import MAX_WAITING, Backward, Forward, LayerSpan, Release
from market.compute.stages.stage_tensors import to_array
from market.compute.stages.units import backward_effort
from node.poster.stages.model.client import StageClient
from node.poster.stages.model.holdings import RemoteTensors


@dataclass(frozen=True)
class Hop:
    """One call of a forward pass."""

    stage: int
    code: LayerSpan | str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    effort: int


@dataclass(frozen=True)
class MicroBatch:
    hops: Sequence[Hop]
    inputs: dict[str, Tensor]
    outputs: Sequence[str]


@dataclass
class _Lane:
    """A micro-batch under way."""

    replica: int
    hops: Sequence[Hop]
    input_names: Sequence[str]
    output_names: Sequence[str]
    differentiable: set[str]
    waiting: dict[int, Forward] = field(default_factory=dict)
    """By hop, the calls whose backward pass is to come."""


Key = tuple[int, int]
"""A hop's number, and a lane's."""


class Passes:
    def __init__(self, fleet: StageClient, holdings: RemoteTensors) -> None:
        self.fleet, self.holdings = fleet, holdings
        # Not torch's own generator, whose numbers must stay those of a run on one machine.
        self.seeds = np.random.default_rng(torch.initial_seed())
        self.count = 0
        self.abandoned: deque[tuple[int, int]] = deque()
        """Shards and tickets of forward passes that can no longer have a backward pass."""

    def run(self, batches: Sequence[MicroBatch], training: bool) -> list[list[Tensor]]:
        """Each micro-batch's outputs."""
        self._release()
        self.count += 1
        inputs = [tensor for batch in batches for tensor in batch.inputs.values()]
        trip = _Trip(self, batches, training)
        # Stands for the parameters. It is no leaf, so autograd can say whether they are wanted.
        anchor = torch.zeros((), requires_grad=bool(trip.trained)).clone()
        outputs = iter(_Through.apply(trip, anchor, *inputs))  # type: ignore[no-untyped-call]
        return [[next(outputs) for _ in batch.outputs] for batch in batches]

    def _release(self) -> None:
        tickets = defaultdict(list)
        while self.abandoned:
            shard, ticket = self.abandoned.popleft()
            tickets[shard].append(ticket)
        for shard, each in tickets.items():
            for start in range(0, len(each), MAX_WAITING):
                release = Release(tickets=tuple(each[start : start + MAX_WAITING]))
                self.fleet.send(shard, release, f"forward {self.count}")


class _Trip:
    def __init__(self, passes: Passes, batches: Sequence[MicroBatch], training: bool) -> None:
        self._fleet, self._holdings = passes.fleet, passes.holdings
        self._training, self._number = training, passes.count
        self._is_recorded = torch.is_grad_enabled()
        self.trained = self._holdings.trained() if self._is_recorded else set()
        self._version = self._holdings.version
        self._lanes = [
            _Lane(
                number % self._fleet.replicas,
                batch.hops,
                list(batch.inputs),
                batch.outputs,
                {name for name, t in batch.inputs.items() if t.requires_grad and self._is_recorded},
            )
            for number, batch in enumerate(batches)
        ]
        self._keys = sorted(
            (hop, number)
            for number, lane in enumerate(self._lanes)
            for hop in range(len(lane.hops))
        )
        self._seeds = {key: int(passes.seeds.integers(2**63)) for key in self._keys}
        weakref.finalize(self, _abandon, self._lanes, self._fleet.stages, passes.abandoned)

    def forward(self, inputs: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and those among them that have no gradient."""
        given = iter(inputs)
        values = [
            {name: to_array(next(given)) for name in lane.input_names} for lane in self._lanes
        ]

        def send(hop: Hop, shard: int, key: Key) -> Future[bytes]:
            lane, fleet = self._lanes[key[1]], self._fleet
            trained = tuple(fleet.places[name][1] for name in hop.reads if name in self.trained)
            wanted = tuple(spec.name for spec in hop.inputs if spec.name in lane.differentiable)
            action = Forward(
                code=hop.code,
                seed=self._seeds[key],
                training=self._training,
                ticket=next(fleet.numbers) if trained or wanted else None,
                trained=trained,
                wanted=wanted,
            )
            arrays = {spec.name: values[key[1]][spec.name] for spec in hop.inputs}
            size = sum(spec.bytes for spec in hop.outputs)
            future = fleet.send(shard, action, f"forward {self._number}", arrays, hop.effort, size)
            self._holdings.note_written(hop.writes)
            if action.ticket is not None:
                lane.waiting[key[0]] = action
            return future

        def take(hop: Hop, shard: int, key: Key, future: Future[bytes]) -> None:
            reply, arrays = self._fleet.receive(shard, future, hop.outputs)
            values[key[1]] |= arrays
            self._lanes[key[1]].differentiable.update(reply.differentiable)
            if not reply.differentiable:
                self._lanes[key[1]].waiting.pop(key[0], None)

        self._drive(self._keys, -1, send, take)
        outputs = [
            (torch.tensor(found[name]), name in lane.differentiable)
            for lane, found in zip(self._lanes, values, strict=True)
            for name in lane.output_names
        ]
        return [each for each, _ in outputs], [each for each, has in outputs if not has]

    def backward(
        self, seeds: Iterable[Tensor | None], retains: bool, accumulates: bool
    ) -> list[Tensor | None]:
        """The gradient of each input."""
        with self._holdings.lock:
            self._holdings.synchronise()
            if self._holdings.version != self._version:
                raise InputError(
                    "The weights have changed since this forward pass. "
                    "Call backward() before optimizer.step()."
                )
            given = iter(seeds)
            terms: list[dict[str, list[Array]]] = [defaultdict(list) for _ in self._lanes]
            for lane, found in zip(self._lanes, terms, strict=True):
                for name in lane.output_names:
                    if (seed := next(given)) is not None:
                        found[name].append(to_array(seed))
            self._walk_back(terms, retains, accumulates)
        return [
            torch.tensor(reduce(np.add, found[name])) if name in found else None
            for lane, found in zip(self._lanes, terms, strict=True)
            for name in lane.input_names
        ]

    def _walk_back(
        self, terms: list[dict[str, list[Array]]], retains: bool, accumulates: bool
    ) -> None:
        fleet = self._fleet

        def send(hop: Hop, shard: int, key: Key) -> Future[bytes] | None:
            forward, found = self._lanes[key[1]].waiting.get(key[0]), terms[key[1]]
            names = [spec.name for spec in hop.outputs if spec.name in found]
            if forward is None or forward.ticket is None or not names:
                return None
            arrays = {name: np.asarray(reduce(np.add, found.pop(name))) for name in names}
            specs = fleet.holdings[hop.stage].specs
            effort = backward_effort(hop.effort, [specs[index] for index in forward.trained])
            action = Backward(ticket=forward.ticket, retains=retains, accumulates=accumulates)
            return fleet.send(shard, action, f"backward {self._number}", arrays, effort)

        def take(hop: Hop, shard: int, key: Key, future: Future[bytes]) -> None:
            waiting = self._lanes[key[1]].waiting
            forward = waiting[key[0]] if retains else waiting.pop(key[0])
            wanted = [spec for spec in hop.inputs if spec.name in forward.wanted]
            reply, arrays = fleet.receive(shard, future, wanted, whole=False)
            self._holdings.note_gradients(shard, set(reply.reached).intersection(forward.trained))
            for name, array in arrays.items():
                terms[key[1]][name].append(array)

        self._drive(sorted(self._keys, key=lambda key: (-key[0], key[1])), 1, send, take)

    def _drive(
        self,
        keys: Sequence[Key],
        previous: int,
        send: Callable[[Hop, int, Key], Future[bytes] | None],
        take: Callable[[Hop, int, Key, Future[bytes]], None],
    ) -> None:
        """Makes each call once its lane's `previous` hop is answered, so lanes overlap.

        Each shard gets its calls in the order of `keys`, however fast the others are. Otherwise
        gradients would be summed in an order that differs from run to run.
        """
        hops = {key: self._lanes[key[1]].hops[key[0]] for key in keys}
        queues: dict[int, deque[Key]] = defaultdict(deque)
        for key, hop in hops.items():
            queues[self._lanes[key[1]].replica * self._fleet.stages + hop.stage].append(key)
        unanswered, flying = set(keys), dict[Future[bytes], tuple[int, Key]]()
        while unanswered:
            left = len(unanswered)
            for shard, queue in queues.items():
                while queue and (queue[0][0] + previous, queue[0][1]) not in unanswered:
                    key = queue.popleft()
                    if (future := send(hops[key], shard, key)) is None:
                        unanswered.remove(key)
                    else:
                        flying[future] = shard, key
            if len(unanswered) == left:
                for future in wait(flying, return_when=FIRST_COMPLETED).done:
                    shard, key = flying.pop(future)
                    take(hops[key], shard, key, future)
                    unanswered.remove(key)


def _abandon(lanes: Sequence[_Lane], stages: int, abandoned: deque[tuple[int, int]]) -> None:
    """The collector may call this anywhere, so it only makes a note."""
    for lane in lanes:
        for hop, forward in lane.waiting.items():
            assert forward.ticket is not None
            abandoned.append((lane.replica * stages + lane.hops[hop].stage, forward.ticket))


class _Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: _Trip, anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, constant = trip.forward(inputs)
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(anchor)
        ctx.trip, ctx.devices = trip, [tensor.device for tensor in inputs]
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # Raises torch's own error at a second pass without retain_graph.
        retains = torch._C._autograd._get_current_graph_task_keep_graph()
        parameters = ctx.next_functions[0][0]
        accumulates = parameters is not None and torch._C._will_engine_execute_node(parameters)
        gradients = ctx.trip.backward(seeds, retains, accumulates)
        if not retains:
            del ctx.trip
        pairs = zip(gradients, ctx.devices, strict=True)
        return None, None, *(None if each is None else each.to(device) for each, device in pairs)
