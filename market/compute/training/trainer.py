"""Run training tasks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import groupby

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from market.base.blobs import ReadBlob
from market.base.errors import TaskError
from market.base.framing import decode_record
from market.base.record import Digest
from market.base.text import printable
from market.compute.program.effort import node_efforts, step_effort
from market.compute.program.graph import MAX_GRAPH_BYTES, Graph
from market.compute.program.interpreter import Program, seed_device, to_tensor, torch_errors
from market.compute.program.tensors import Array, Arrays, pack, unpack
from market.compute.training import holdout as holdouts
from market.compute.training import parts
from market.compute.training.batches import Chunk, Stream, cut, with_rows
from market.compute.training.checkpoint import Checkpoint, derive, pool
from market.compute.training.compression import STAMP_BYTES, Codec, is_usable
from market.compute.training.frozen import read_frozen
from market.compute.training.learning import power
from market.compute.training.means import LabelCounter, totals_spec
from market.compute.training.optimizers import DIVERGED, State, apply_gradient, learning_rate
from market.compute.training.parts import Alone, Tallies, Team
from market.compute.training.plan import PROBE_STEPS, Training
from market.protocol.pacing import most_units
from market.protocol.rigs import IN_PARTS, Split
from market.protocol.task import Step, Task

CACHED_CHUNKS = 8
GLANCE_STEPS = 16
_RESIDUAL_SEEN = np.float32(0.5)
"""A shard starts with this much of what it has not sent yet, or it would learn that twice."""
_LARGE_GRADIENT = 1 << 16
_LEAST_LOSS = 0.1
_LEAST_NORM = 1e-12
_NOT_FINITE = 1e30
_ALONE = Alone()


@dataclass(frozen=True)
class TrainingTask:
    checkpoint: Digest
    stream: Stream
    steps: range
    """These are the shard's own steps, which fix the batches and the random numbers."""
    scheduled: range
    """These are the round's steps. Their learning rates are spread over the shard's."""


class Trainer:
    """A trainer keeps only the graph and frozen tensors between calls, and never changes them."""

    def __init__(self, work: bytes, read_blob: ReadBlob, device: str) -> None:
        self.training = decode_record(Training, work)
        self._read_blob = read_blob
        self._device = torch.device(device)
        self._codec = Codec(self.training.layout, self.training.compression)

    @property
    def inputs(self) -> tuple[Digest, ...]:
        return self.training.inputs

    def effort(self, task: Task) -> int:
        self._read_task(task)
        return self._effort * self.training.accumulate

    def split(self, task: Task) -> Split | None:
        """Return how ranks can share each of the task's steps, or None if they cannot."""
        self._read_task(task)
        trainer = self._chosen(task)
        count, tallies = trainer.training.accumulate, trainer._tallies
        if count == 1 or tallies is None:
            return None
        layout = self.training.layout
        common = parts.common_effort(layout)
        return Split(
            parts=count,
            part_effort=trainer._effort - common,
            common_effort=common,
            whole_effort=parts.total_effort(self._effort, self.training.accumulate, layout),
            size=4 * layout.parameters,
            is_optional=trainer is not self,
        )

    def advance(self, task: Task, state: bytes | None, team: Team) -> tuple[State, Arrays]:
        """Take the steps, add their change to the residual, and return the state and buffers."""
        asked = self._read_task(task)
        checkpoint = self._checkpoint(asked)
        with torch_errors("training"):
            if state is None:
                carried = State.fresh(self.training, self._device)
            else:
                carried = State.decode(self.training, state, self._device)
            start = checkpoint.weights + carried.residual * _RESIDUAL_SEEN
            begun = replace(checkpoint, weights=start)
            weights, buffers = self._chosen(task).train(begun, carried, asked, team)
        weights -= start
        carried.residual += weights
        return carried, buffers

    def run(self, task: Task, state: bytes | None, team: Team = _ALONE) -> tuple[bytes, bytes]:
        asked = self._read_task(task)
        carried, buffers = self.advance(task, state, team)
        if not is_usable(carried.residual, buffers):
            raise TaskError(DIVERGED.format("a weight or a buffer"))
        stamp = blake3(f"{asked.stream.key}/{asked.steps.start}".encode())
        if self.training.version > 1:
            # A forged state can swallow every gradient, and must not make the next tasks free.
            stamp.update(np.array(carried.gradient_norms, "<f8").tobytes())
        if "probe" in task.parameters:
            # Compression would hide a difference in the last bits, which a probe must show.
            moments = {name: moment.cpu().numpy() for name, moment in carried.moments.items()}
            for arrays in ({"residual": carried.residual}, moments, buffers):
                stamp.update(pack("probe", arrays))
        update = self._codec.encode(carried.residual, buffers, stamp.digest(length=STAMP_BYTES))
        return update, carried.encode()

    def screen(self, output: bytes) -> tuple[float, ...]:
        update = self._codec.decode(output)
        change = _norm(values for _, _, values in update.changes)
        return change, _norm(b for b in update.buffers.values() if b.dtype.kind == "f")

    def harm(self, task: Task, output: bytes) -> float:
        checkpoint = self._checkpoint(self._read_task(task))
        changed = replace(checkpoint, weights=checkpoint.weights + self._dense(output))
        with torch_errors("trying an update"):
            before, after = self._probe_loss(checkpoint), self._probe_loss(changed)
        # The floor keeps a loss that is already near zero from looking harmed by noise.
        factor = 1 + (after - before) / max(abs(before), _LEAST_LOSS)
        return factor if math.isfinite(factor) else _NOT_FINITE

    def distance(self, output: bytes, reference: bytes) -> float:
        pairs = [(self._dense(output), self._dense(reference))]
        ours, theirs = self._codec.decode(output).buffers, self._codec.decode(reference).buffers
        pairs += [(ours[name].astype(np.float64), theirs[name]) for name in ours]
        return max(_norm([a - b]) / max(_norm([b]), _LEAST_NORM) for a, b in pairs)

    def derive(self, base: bytes, steps: tuple[Step, ...]) -> bytes:
        return derive(self.training, base, steps, self._read_blob)

    def pool(self, step: Step) -> bytes:
        return pool(self.training, step, self._read_blob)

    def score(self, checkpoint: bytes, holdout: bytes, *, glance: bool = False) -> dict[str, float]:
        """Return the held-out metrics. A `glance` scores only the first rows."""
        kept = decode_record(holdouts.Holdout, holdout)
        most = GLANCE_STEPS * self.training.step_rows if glance else None
        return holdouts.score(kept, self._tensors(checkpoint), self._read_blob, self._device, most)

    def export(self, checkpoint: bytes, holdout: bytes) -> dict[str, bytes]:
        """Return the files of the output folder, by name."""
        kept = decode_record(holdouts.Holdout, holdout)
        return holdouts.export(kept, self._tensors(checkpoint), self._read_blob)

    def _checkpoint(self, asked: TrainingTask) -> Checkpoint:
        return Checkpoint.decode(self.training.layout, self._read_blob(asked.checkpoint))

    def _dense(self, output: bytes) -> Array:
        change = np.zeros(self.training.layout.parameters, np.float32)
        for place, entries, values in self._codec.decode(output).changes:
            change[place][entries] = values
        return change

    def _probe_loss(self, checkpoint: Checkpoint) -> float:
        stream, device = self.training.probe_stream(), self._device
        rows = next(stream.batches(PROBE_STEPS, self._load_chunk))
        arrays = self._frozen | checkpoint.tensors(self.training.layout)
        tensors = {name: to_tensor(array, device) for name, array in arrays.items()}
        batch = next(cut(rows, self.training.batch_size))
        if counter := self._new_counter():
            (batch,) = counter.with_totals([batch])
        seed_device(device, stream.seed(0))
        with torch.no_grad():
            return float(self._program(batch, tensors)[0])

    def _new_counter(self) -> LabelCounter | None:
        means = self.training.means
        return LabelCounter(means.counter, self._frozen, self._device) if means else None

    def _tensors(self, checkpoint: bytes) -> Arrays:
        layout = self.training.layout
        return self._frozen | Checkpoint.decode(layout, checkpoint).tensors(layout)

    def _read_task(self, task: Task) -> TrainingTask:
        training = self.training
        match {key: value for key, value in task.parameters.items() if key != IN_PARTS}:
            case {"checkpoint": str(checkpoint), "probe": 1, **rest} if not rest:
                asked = TrainingTask(checkpoint, training.probe_stream(), PROBE_STEPS, PROBE_STEPS)
            case {
                "checkpoint": str(checkpoint),
                "round": int(index),
                "shard": int(shard),
                "start": int(start),
                **rest,
            } if (
                not rest
                and 0 <= index < len(training.rounds)
                and 0 <= shard < training.shards
                and 0 <= start <= 2 * training.steps
            ):
                scheduled = training.rounds[index]
                steps = range(start, start + min(task.units, most_units(len(scheduled))))
                asked = TrainingTask(checkpoint, training.stream(shard), steps, scheduled)
            case _:
                raise TaskError("the task does not name a checkpoint, round and shard of this job")
        if task.units != len(asked.steps):
            raise TaskError(f"the task has {task.units} units, but {len(asked.steps)} steps")
        if not {checkpoint, *asked.stream.digests(asked.steps)} <= set(task.inputs):
            raise TaskError("the task's inputs lack its checkpoint or a chunk that it reads")
        return asked

    def _chosen(self, task: Task) -> "Trainer":
        """Return the trainer whose graph the task's steps run."""
        return self._in_parts if IN_PARTS in task.parameters and self.training.parted else self

    @cached_property
    def _in_parts(self) -> "Trainer":
        trainer = Trainer(self.training.in_parts().encode(), self._read_blob, str(self._device))
        count, layout = trainer.training.accumulate, self.training.layout
        if not parts.is_affordable(self._effort, trainer._effort, count, layout):
            raise TaskError("the job's parts take far more operations than its whole batch")
        return trainer

    @cached_property
    def _graph(self) -> Graph:
        blob = self._read_blob(self.training.graph)
        if len(blob) > MAX_GRAPH_BYTES:
            raise TaskError(f"the graph is over the limit of {MAX_GRAPH_BYTES:,} bytes")
        graph = decode_record(Graph, blob)
        _check_fit(graph, self.training)
        return graph

    @cached_property
    def _program(self) -> Program:
        return Program(self._graph, self._device)

    @cached_property
    def _effort(self) -> int:
        trained = {spec.name for spec in self.training.layout.weights}
        means = self.training.means
        counting = sum(node_efforts(means.counter, ())) if means else 0
        return step_effort(self._graph, trained) + counting

    @cached_property
    def _tallies(self) -> Tallies | None:
        return parts.find_tallies(self._graph, self.training.layout)

    @cached_property
    def _frozen(self) -> Arrays:
        training, changing = self.training, self.training.layout.names
        specs = [spec for spec in self._graph.tensors if spec.name not in changing]
        return read_frozen(training.frozen, specs, self._read_blob)

    def _load_chunk(self, chunk: Chunk) -> Arrays:
        specs = with_rows(self.training.columns, chunk.rows)
        return unpack("chunk", self._read_blob(chunk.digest), specs)

    def train(
        self, checkpoint: Checkpoint, state: State, asked: TrainingTask, team: Team = _ALONE
    ) -> tuple[Array, Arrays]:
        """Take the steps, and return the new weights and buffers. A `team` needs a `split`."""
        training, device, stream, steps = self.training, self._device, asked.stream, asked.steps
        weights = to_tensor(checkpoint.weights, device)
        trained = {
            spec.name: weights[part].view(spec.shape).detach().requires_grad_()
            for spec, part in training.layout.places()
        }
        untrained = self._frozen | checkpoint.buffers
        tensors = trained | {name: to_tensor(array, device) for name, array in untrained.items()}
        counter, others = self._new_counter(), (training.shards - 1) * training.accumulate
        step_rows = stream.batches(steps, lru_cache(CACHED_CHUNKS)(self._load_chunk))
        for step, rows in zip(steps, step_rows, strict=True):
            seed = stream.seed(step)
            if training.augmentation:
                rows = training.augmentation.apply(rows, seed)
            batches = list(cut(rows, training.batch_size))
            if counter and training.means:
                batches = counter.with_totals(batches, others, training.means.typical)
            if training.accumulate == 1:
                gradient = self._gradient(batches[0], seed, tensors)
            else:
                gradient = [self._mean_gradient(batches, seed, tensors, team)]
            place = (step - steps.start) * len(asked.scheduled) // len(steps)
            lr = learning_rate(training, asked.scheduled[place])
            apply_gradient(training.optimizer, lr, weights, gradient, state)
        buffers = {name: tensors[name].detach().cpu().numpy() for name in checkpoint.buffers}
        return weights.cpu().numpy(), buffers

    def _gradient(self, batch: Arrays, seed: int, tensors: dict[str, Tensor]) -> list[Tensor]:
        """Return the gradient as flat tensors that share no memory.

        As in PyTorch, a loss that is not finite does no harm as long as its gradient is.
        """
        seed_device(self._device, seed)
        with torch.enable_grad():
            loss = self._program(batch, tensors)[0]
        return gradient_pieces(loss, [tensors[spec.name] for spec in self.training.layout.weights])

    def _mean_gradient(
        self, batches: list[Arrays], seed: int, tensors: dict[str, Tensor], team: Team
    ) -> Tensor:
        """Treat each batch as a part with its own seed. Its statistics follow its gradient."""
        count, parameters = self.training.accumulate, self.training.layout.parameters
        tallies = self._tallies or Tallies({}, ())

        def part(number: int) -> list[Tensor]:
            terms = {
                n: torch.zeros_like(tensors[n]) for n in (*tallies.averages, *tallies.counters)
            }
            pieces = self._gradient(batches[number], seed + number, tensors | terms)
            for name in tallies.counters if number == 0 else ():
                tensors[name].add_(terms[name].detach(), alpha=count)
            return pieces + [
                terms[name].detach().reshape(-1) * _remaining_weight(kept, count - 1 - number)
                for name, kept in tallies.averages.items()
            ]

        sizes = [parameters, *(tensors[name].numel() for name in tallies.averages)]
        gradient, *sums = torch.split(team.add_up(part, count, sum(sizes)), sizes)
        for (name, kept), added in zip(tallies.averages.items(), sums, strict=True):
            tensors[name].mul_(_remaining_weight(kept, count)).add_(added.view_as(tensors[name]))
        return gradient.div_(count)


@lru_cache(maxsize=4096)
def _remaining_weight(kept: float, updates: int) -> float:
    """Return the weight that a term keeps in a running average after this many more `updates`."""
    return power(kept, updates) if updates else 1


def _norm(arrays: Iterable[Array]) -> float:
    return math.sqrt(sum(float(np.square(array, dtype=np.float64).sum()) for array in arrays))


def gradient_pieces(loss: Tensor, weights: list[Tensor]) -> list[Tensor]:
    """Return flat gradients that share no memory. Small ones are joined, and large ones are not."""
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    vectors = (gradient.detach().contiguous().view(-1) for gradient in gradients)
    pieces: list[Tensor] = []
    storages: set[int] = set()
    for is_large, run in groupby(vectors, lambda vector: len(vector) > _LARGE_GRADIENT):
        if not is_large:
            pieces.append(torch.cat(list(run)))
            continue
        for vector in run:
            # Autograd gives one tensor to both terms of a sum.
            storage = vector.untyped_storage().data_ptr()
            pieces.append(vector.clone() if storage in storages else vector)
            storages.add(storage)
    return pieces


def _check_fit(graph: Graph, training: Training) -> None:
    counter = training.means and training.means.counter
    totals = (totals_spec(counter),) if counter else ()
    if graph.batch != with_rows(training.columns, training.batch_size) + totals:
        raise TaskError("the graph was made for batches of another shape")
    stated = {spec.name: spec for spec in graph.tensors}
    if len(stated) != len(graph.tensors):
        raise TaskError("the graph names a tensor twice")
    for spec in training.layout.weights + training.layout.buffers:
        if stated.get(spec.name) != spec:
            raise TaskError(printable(f"the graph and the job disagree on {spec.name!r:.80}"))
    changing = training.layout.names
    for spec in counter.tensors if counter else ():
        if stated.get(spec.name) != spec or spec.name in changing:
            raise TaskError(printable(f"the counter reads {spec.name!r:.80}, which is not frozen"))
