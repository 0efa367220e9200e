"""Describe a training job as every party knows it, and derive its tasks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from market.base.blobs import MAX_BLOB_BYTES
from market.base.record import Digest, Record
from market.compute.program.tensors import TensorSpec, packed_bytes, vector, versions_up_to
from market.compute.training.augmentation import Augmentation
from market.compute.training.batches import MAX_CHUNKS, Chunk, Stream, with_rows
from market.compute.training.frozen import FrozenBlobs
from market.compute.training.learning import Optimizer, Schedule
from market.compute.training.low_rank import MOST_RANK
from market.compute.training.rounds import Phase, Rounds
from market.protocol.bound import UNBOUNDED, Bound
from market.protocol.rigs import MAX_PARTS
from market.protocol.task import ANTICIPATES, MAX_UPCOMING, UPGRADE, Recipe, Step, Task
from market.settings.limits import MAX_STEPS

MAX_PARAMETERS = 1 << 30
MAX_TENSORS = 10_000
MAX_COLUMNS = 64
PROBE_STEPS = range(2)
TRAINING_VERSION = 2
"""Version 1 has a graph of ATen's operators in place of each program, and no `means`."""
_DENSEST, _MEANS_STEP = 0.75, 0.5
_LEAST_OVERLAPPED_ROUND, _HEAD_START_SHARE = 16, 8
MODEL_PREFIX = "model."
"""A tensor's name is this prefix and then its key in the module's own `state_dict()`."""

Specs = Annotated[tuple[TensorSpec, ...], Field(max_length=MAX_TENSORS)]
ShardChunks = Annotated[tuple[Chunk, ...], Field(min_length=1, max_length=MAX_CHUNKS)]


def end_to_end(sizes: Iterable[int]) -> list[slice]:
    """Return the places of pieces of these sizes in one vector."""
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


class WeightLayout(Record):
    """Training changes these tensors. A tied tensor appears once, under its first name."""

    weights: Specs
    """The optimiser trains these. Blobs hold them end to end, as one float32 vector."""
    buffers: Specs
    """The forward pass changes these, as it does BatchNorm's statistics."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        names = [spec.name for spec in self.weights + self.buffers]
        if len(set(names)) != len(names) or any(name.startswith(".") for name in names):
            raise ValueError("a tensor's name is repeated or reserved")
        if any(spec.dtype != "float32" for spec in self.weights):
            raise ValueError("weights must be float32")
        if not 1 <= self.parameters <= MAX_PARAMETERS:
            raise ValueError(f"a model must have from 1 to {MAX_PARAMETERS:,} trained parameters")
        return self

    @property
    def parameters(self) -> int:
        return sum(spec.size for spec in self.weights)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(spec.shape for spec in self.weights)

    @property
    def names(self) -> set[str]:
        return {spec.name for spec in self.weights + self.buffers}

    def places(self) -> list[tuple[TensorSpec, slice]]:
        """Return where each weight lies in the vector."""
        return list(zip(self.weights, end_to_end(s.size for s in self.weights), strict=True))


class Coding(Record):
    """This says how much of each tensor's change an update carries."""

    density: Annotated[float, Field(ge=0.001, le=1)] | None = None
    """If given, this share of the entries is sent, and no low-rank part. At 1, all are exact."""
    rank: Annotated[int, Field(ge=0, le=MOST_RANK)] = 32
    """A matrix has a low-rank part of this rank, if its shorter side is four times that or more."""
    entries: Annotated[int, Field(ge=1, le=1024)] = 32
    """A tensor sends `entries * sqrt(size)` single entries, or a quarter of that with a rank."""
    least_step: Annotated[float, Field(ge=0, le=1)] = 0
    """No entry below this share of its tensor's root mean square is sent."""
    exact_up_to: Annotated[int, Field(ge=1, le=MAX_PARAMETERS)] = 256
    rounds_state: bool = True
    """Whether the carried state is rounded to a byte for each number."""

    @property
    def for_means(self) -> Self:
        density = max(self.density or 0, _DENSEST)
        return self.model_copy(update={"density": density, "least_step": _MEANS_STEP})

    def is_exact(self, spec: TensorSpec) -> bool:
        return self.density == 1 or spec.size <= self.exact_up_to

    def rank_and_entries(self, spec: TensorSpec) -> tuple[int, int]:
        if self.density:
            return 0, math.ceil(spec.size * self.density)
        is_large = 0 < 4 * self.rank <= min(spec.shape[0], spec.size // spec.shape[0])
        entries = self.entries * math.isqrt(spec.size) // (4 if is_large else 1)
        return self.rank * is_large, min(entries, math.ceil(spec.size * _DENSEST))

    def usual_bytes(self, layout: WeightLayout) -> int:
        """Estimate the size of an update's weights from counts alone."""
        bits = 0
        for spec in layout.weights:
            if self.is_exact(spec):
                bits += 32 * spec.size
            else:
                rank, entries = self.rank_and_entries(spec)
                bits += 3 * rank * (spec.shape[0] + spec.size // spec.shape[0])
                bits += entries * (3 + (spec.size // entries).bit_length())
        return bits // 8


class MaskCoding(Record):
    """This says what an update of the first release carries. Later jobs have a `Coding`."""

    density: Annotated[float, Field(ge=0.001, le=1)]
    """This share of each tensor's changes is sent. At 1, all are sent exactly."""
    bits: Literal[2, 4]
    exact_up_to: Annotated[int, Field(ge=0, le=MAX_PARAMETERS)]
    """Tensors of at most this many elements are sent exactly."""
    state_bits: Literal[16, 32] = 32
    """At 16, the carried state is rounded to bfloat16 after each task, which halves an audit."""

    def places(self, layout: WeightLayout) -> tuple[list[slice], list[slice]]:
        """Return the places of the weights that travel exactly, and those of the others."""
        most, places = MAX_PARAMETERS if self.density == 1 else self.exact_up_to, layout.places()
        return [p for s, p in places if s.size <= most], [p for s, p in places if s.size > most]


class Merge(Record):
    """A checkpoint takes the mean of a round's updates, and a push along their momentum.

    The momentum's decay rises from zero between two steps.
    """

    momentum: Annotated[float, Field(ge=0, le=0.99)]
    push: Annotated[float, Field(ge=0, le=2)] | None = None
    """The push is this multiple of Nesterov's, and is spread. If None, it is Nesterov's own."""
    rises_from: Annotated[int, Field(ge=0, le=MAX_STEPS)] = 0
    rises_for: Annotated[int, Field(ge=1, le=MAX_STEPS)] = 1
    is_pooled: bool = False
    """Whether miners get the mean, rounded, in place of every update."""
    overlaps: bool = False
    """Whether a shard takes a round's first steps while the updates of the last one travel."""


class Parted(Record):
    """This is the model traced for a part of a batch, so that a rig's ranks can share a step."""

    parts: Annotated[int, Field(ge=2, le=MAX_PARTS)]
    graph: Digest
    frozen: FrozenBlobs


class Means(Record):
    """This counts the divisors of the loss's means, which vary between batches. See `means.py`."""

    counter: Digest
    """This program computes one batch's counts. It reads no tensor that training changes."""
    typical: tuple[Annotated[float, Field(ge=-1e30, le=1e30)], ...]
    """An average batch has these counts. They stand in for the batches of the other shards."""


class Training(Record):
    version: Annotated[int, versions_up_to(TRAINING_VERSION)] = TRAINING_VERSION
    graph: Digest
    """This program computes one batch's loss, gradients and new buffers. See `programs.py`."""
    frozen: FrozenBlobs
    layout: WeightLayout
    columns: Annotated[tuple[TensorSpec, ...], Field(min_length=1, max_length=MAX_COLUMNS)]
    """These describe the parts of one row."""
    chunks: Annotated[tuple[ShardChunks, ...], Field(min_length=1, max_length=256)]
    """Each shard has a tuple of chunks."""
    batch_size: Annotated[int, Field(ge=1, le=65_536)]
    accumulate: Annotated[int, Field(ge=1, le=1024)] = 1
    """One step takes this many batches."""
    parted: Parted | None = None
    means: Means | None = None
    augmentation: Augmentation | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    phases: Annotated[tuple[Phase, ...], Field(min_length=1, max_length=64)]
    optimizer: Optimizer
    schedule: Schedule
    compression: Coding | MaskCoding
    merge: Merge

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.steps > MAX_STEPS:
            raise ValueError(f"a job may have at most {MAX_STEPS:,} steps")
        batch_bytes = packed_bytes(with_rows(self.columns, self.step_rows))
        if max(self.max_blob_bytes, batch_bytes) > MAX_BLOB_BYTES:
            raise ValueError(f"a blob or a batch may have at most {MAX_BLOB_BYTES:,} bytes")
        names = [column.name for column in self.columns]
        if len(set(names)) != len(names) or any(name.startswith(".") for name in names):
            raise ValueError("a column's name is repeated or reserved")
        if self.augmentation and not self.augmentation.fits(self.columns):
            raise ValueError("crop and flip do not fit the rows")
        if self.parted and (self.accumulate > 1 or self.batch_size % self.parted.parts):
            raise ValueError("the parts do not make up a step")
        groups = self.optimizer.rates, self.optimizer.decays, self.optimizer.matrices
        if any(shares and len(shares) != len(self.layout.weights) for shares in groups):
            raise ValueError("the optimiser's groups do not match the weights")
        if self.merge.overlaps and self.layout.buffers:
            raise ValueError("a model with buffers cannot start a round early")
        if isinstance(self.compression, MaskCoding) != (self.version == 1):
            raise ValueError("the compression is that of another version")
        if self.means and self.parted:
            raise ValueError("a job that counts its labels cannot cut its batches")
        changing = {*names, *self.layout.names}
        for frozen in (self.frozen, self.parted.frozen if self.parted else ()):
            fixed = [name for each in frozen for name in each.names]
            if len(changing.union(fixed)) < len(names) + len(self.layout.names) + len(fixed):
                raise ValueError("two of the columns and tensors have one name")
        return self

    def in_parts(self) -> Self:
        """Return the job as it is computed by the arithmetic classes that cut its batches."""
        assert self.parted is not None
        parts, graph, frozen = self.parted.parts, self.parted.graph, self.parted.frozen
        sizes = {"batch_size": self.batch_size // parts, "accumulate": parts}
        return self.model_copy(update={"graph": graph, "frozen": frozen, "parted": None, **sizes})

    @property
    def frozen_names(self) -> set[str]:
        return {name for each in self.frozen for name in each.names}

    @property
    def step_rows(self) -> int:
        return self.batch_size * self.accumulate

    @property
    def shards(self) -> int:
        return len(self.chunks)

    @property
    def steps(self) -> int:
        return sum(phase.rounds * phase.steps for phase in self.phases)

    @property
    def rounds(self) -> Rounds:
        return Rounds(self.phases)

    @property
    def inputs(self) -> tuple[Digest, ...]:
        """Every task needs these blobs."""
        counter = (self.means.counter,) if self.means else ()
        own = (self.graph, *counter, *(each.digest for each in self.frozen))
        return tuple(dict.fromkeys(own + self.in_parts().inputs)) if self.parted else own

    @property
    def max_blob_bytes(self) -> int:
        """No update, mean, carried state, checkpoint or chunk is larger than this."""
        vectors = [vector("largest", self.layout.parameters)] * (3 + self.optimizer.amsgrad)
        rows = max(chunk.rows for chunks in self.chunks for chunk in chunks)
        small_arrays = 1024 + 320 * len(self.layout.weights)
        if isinstance(self.compression, Coding):
            small_arrays += 2048 + 3 * self.compression.usual_bytes(self.layout)
        return max(
            packed_bytes([*vectors, *self.layout.buffers]) + small_arrays,
            packed_bytes(with_rows(self.columns, rows)),
        )

    def momentum(self, round_index: int) -> float:
        """Return the momentum. It falls as rounds move less, or it would undo the rate's decay."""
        merge, steps = self.merge, self.rounds[round_index]
        risen = min(max(steps.start - merge.rises_from, 0) / merge.rises_for, 1)
        now, before = (self.reach(self.rounds[max(round_index - back, 0)]) for back in (0, 1))
        return merge.momentum * risen * (now / before if now < before else 1)

    def reach(self, steps: range) -> float:
        """Return about how far a round moves, in steps at the peak learning rate."""
        return len(steps) * self.schedule.share(steps[len(steps) // 2], self.steps)

    def head_start(self, round_index: int) -> int:
        """Return how many of a round's steps a shard takes before it needs the round's weights."""
        is_later = 0 < round_index < len(self.rounds)
        return self.early_steps(len(self.rounds[round_index])) if is_later else 0

    def early_steps(self, round_steps: int) -> int:
        is_long = self.merge.overlaps and round_steps >= _LEAST_OVERLAPPED_ROUND
        return round_steps // _HEAD_START_SHARE if is_long else 0

    def stream(self, shard: int) -> Stream:
        return shard_stream(self.seed, shard, self.chunks[shard], self.step_rows)

    def probe_stream(self) -> Stream:
        return Stream(f"{self.seed}/probe", self.chunks[0][:1], self.step_rows)

    def task(
        self,
        round_index: int,
        shard: int,
        checkpoint: Digest,
        recipe: Recipe | None = None,
        steps: range | None = None,
    ) -> Task:
        """Return a shard's task. Its `steps` differ from the round's once miners' paces do."""
        steps = steps or self.rounds[round_index]
        place: dict[str, int | str] = {"round": round_index, "shard": shard, "start": steps.start}
        before = (recipe.base,) if recipe and self.head_start(round_index) else ()
        place |= {"before": before[0]} if before else {}
        place |= {ANTICIPATES: 1} if self.head_start(round_index + 1) else {}
        stream, is_last = self.stream(shard), round_index == len(self.rounds) - 1
        chunks, ahead = stream.digests(steps), 0 if is_last else len(self.rounds[round_index + 1])
        later = stream.digests(range(steps.stop, steps.stop + ahead)) if ahead else ()
        return Task(
            units=len(steps),
            inputs=(checkpoint, *chunks, *before),
            upcoming=tuple(sorted({*later} - {*chunks}))[:MAX_UPCOMING],
            recipes=(recipe,) if recipe else (),
            parameters={"checkpoint": checkpoint, **place},
        )

    def probe(self, checkpoint: Digest) -> Task:
        """Return a short task that shows whether two machines compute this job's bits alike."""
        return Task(
            units=len(PROBE_STEPS),
            inputs=(checkpoint, *self.probe_stream().digests(PROBE_STEPS)),
            parameters={"checkpoint": checkpoint, "probe": 1},
        )


@dataclass(frozen=True)
class UpgradedPlan:
    """This gives out the tasks of a job of version 1, each with the `pieces` of its program."""

    training: Training
    pieces: tuple[Digest, ...]

    @property
    def shards(self) -> int:
        return self.training.shards

    @property
    def steps(self) -> int:
        return self.training.steps

    @property
    def rounds(self) -> Rounds:
        return self.training.rounds

    def task(
        self, index: int, shard: int, checkpoint: Digest, recipe: Recipe | None, steps: range
    ) -> Task:
        task = self.training.task(index, shard, checkpoint, recipe, steps)
        parameters = task.parameters | {UPGRADE: len(self.pieces)}
        return Task(**dict(task) | {"inputs": task.inputs + self.pieces, "parameters": parameters})


def program_pieces(task: Task) -> tuple[Digest, ...]:
    """Return the pieces of the program that a task brings, if it brings one."""
    count = task.parameters.get(UPGRADE)
    return task.inputs[-count:] if isinstance(count, int) and count > 0 else ()


def shard_stream(seed: int, shard: int, chunks: tuple[Chunk, ...], step_rows: int) -> Stream:
    return Stream(f"{seed}/shard/{shard}", chunks, step_rows)


def merge_step(
    round_index: int, updates: Sequence[Digest], units: Sequence[int], bound: Bound = UNBOUNDED
) -> Step:
    """Return the step that merges `updates`, each weighted by the steps that it took."""
    parameters = {"round": round_index, "weights": tuple(units), **bound.parameters}
    return Step(parts=tuple(updates), parameters=parameters)


def pooled_step(round_index: int, mean: Digest, bound: Bound = UNBOUNDED) -> Step:
    """Return the step that merges a round from the blob of its mean.

    The mean is already bounded. The step records `bound` so that `job verify` can pool it again.
    """
    return Step(parts=(mean,), parameters={"round": round_index, **bound.parameters})
