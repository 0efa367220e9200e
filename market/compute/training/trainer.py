"""Run training tasks."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import cast

import numpy as np
from blake3 import blake3

from market.base.blobs import ReadBlob, digest_of
from market.base.errors import TaskError
from market.base.framing import decode_record
from market.base.record import Digest
from market.compute.program.devices import open_machine
from market.compute.program.encoding import MAX_PROGRAM_BYTES
from market.compute.program.tensors import Array, Arrays, blaming_task, pack, unpack
from market.compute.training import holdout as holdouts
from market.compute.training import parts
from market.compute.training.batches import Chunk, Stream, with_rows
from market.compute.training.checkpoint import Checkpoint, derive, pool
from market.compute.training.compression import codec_of
from market.compute.training.descent import orthogonalising_effort
from market.compute.training.frozen import read_frozen
from market.compute.training.optimizers import DIVERGED, State, learning_rate
from market.compute.training.parts import Team
from market.compute.training.plan import (
    PROBE_STEPS,
    TRAINING_VERSION,
    Training,
    program_pieces,
)
from market.compute.training.review import LEAST_LOSS, Review
from market.compute.training.steps import Stepper
from market.compute.training.updates import STAMP_BYTES, is_usable
from market.protocol.bound import Findings, Sizes
from market.protocol.pacing import most_units
from market.protocol.rigs import IN_PARTS, Split
from market.protocol.task import ANTICIPATES, UPGRADE, Finished, Step, Task

CACHED_CHUNKS = 8
GLANCE_STEPS = 16
_RESIDUAL_SEEN = np.float32(0.5)
"""A task starts from the checkpoint plus this share of the residual, so as not to relearn it."""
_LEAST_NORM = 1e-12
_NOT_FINITE = 1e30
_HASHED_FLOATS = 1 << 16


@dataclass(frozen=True)
class TrainingTask:
    checkpoint: Digest
    stream: Stream
    steps: range
    """These are the shard's own steps, which fix the batches and the random numbers."""
    scheduled: range
    """These are the round's steps. Their learning rates are spread over the shard's."""

    def cut(self, part: slice, checkpoint: Digest) -> "TrainingTask":
        return TrainingTask(checkpoint, self.stream, self.steps[part], self.scheduled[part])


class Trainer:
    """A trainer keeps only what it could compute again, so no call can change a later one."""

    def __init__(self, work: bytes, read_blob: ReadBlob, device: str) -> None:
        self.training = decode_record(Training, work)
        self._read_blob = read_blob
        self._machine = open_machine(device)
        self._whole = Stepper(self.training, read_blob, self._machine)
        self._scorer = lru_cache(maxsize=1)(self._load_scorer)
        self._upgraded = lru_cache(maxsize=1)(self._load_upgrade)
        self._codec = codec_of(self.training)
        self._anticipated: dict[tuple[TrainingTask, Digest, Stepper], tuple[State, Array]] = {}

    @property
    def inputs(self) -> tuple[Digest, ...]:
        return self.training.inputs

    def effort(self, task: Task) -> int:
        self._read_task(task)
        if self._lacks_program(task):
            return 1
        training = self.training
        orthogonalising = orthogonalising_effort(training.optimizer, training.layout.shapes)
        return self._paid_for(task).effort * training.accumulate + orthogonalising

    def split(self, task: Task) -> Split | None:
        """Return how ranks can share each of the task's steps, or None if they cannot."""
        self._read_task(task)
        if self._lacks_program(task):
            return None
        stepper, whole, layout = self._chosen(task), self._paid_for(task), self.training.layout
        count = stepper.training.accumulate
        if count == 1 or stepper.separated is None:
            return None
        common = parts.common_effort(layout)
        return Split(
            parts=count,
            part_effort=stepper.effort - common,
            common_effort=common,
            whole_effort=parts.total_effort(whole.effort, self.training.accumulate, layout),
            size=4 * (layout.parameters + count * sum(stepper.separated.statistics.values())),
            is_optional=stepper is not whole,
        )

    def advance(self, task: Task, state: bytes | None, team: Team | None) -> tuple[State, Arrays]:
        """Take the steps, add their change to the residual, and return the state and buffers."""
        asked, stepper = self._read_task(task), self._chosen(task)
        checkpoint = self._checkpoint(asked)
        anticipated, self._anticipated, progress = self._anticipated, {}, None
        if state is None:
            carried = State.fresh(self.training, self._machine)
        elif early := self._early_steps(task, asked):
            known = anticipated.pop((early, digest_of(state), stepper), None)
            anticipated.clear()
            carried, progress = known or self._start_early(early, state, stepper, team)
            asked = asked.cut(slice(len(early.steps), None), asked.checkpoint)
        else:
            carried = State.decode(self.training, state, self._machine)
        del anticipated
        start = checkpoint.weights + carried.residual * _RESIDUAL_SEEN
        with blaming_task(), np.errstate(all="ignore"):
            begun = replace(checkpoint, weights=start if progress is None else start + progress)
            weights, buffers = stepper.train(begun, carried, self.steps(asked), team)
            weights -= start
            carried.residual += weights
        return carried, buffers

    def anticipate(self, task: Task, state: bytes) -> None:
        """Take and keep the first steps of the task that follows `task`, which left `state`."""
        asked, stepper, self._anticipated = self._read_task(task), self._chosen(task), {}
        index = cast(int, task.parameters.get("round", -1)) + 1
        # Nobody has ordered these steps yet, so they may not outnumber those that were paid for.
        if 0 < (count := self.training.head_start(index)) <= task.units:
            steps = range(asked.steps.stop, asked.steps.stop + count)
            early = replace(asked, steps=steps, scheduled=self.training.rounds[index][:count])
            begun = self._start_early(early, state, stepper, None)
            self._anticipated[early, digest_of(state), stepper] = begun

    def _early_steps(self, task: Task, asked: TrainingTask) -> TrainingTask | None:
        """Return the first steps of a task, if they go on from the round before."""
        match task.parameters:
            case {"before": str(before), "round": int(index)} if before in task.inputs:
                if 0 < (count := self.training.head_start(index)) < len(asked.steps):
                    return asked.cut(slice(count), before)
        return None

    def _start_early(
        self, early: TrainingTask, state: bytes, stepper: Stepper, team: Team | None
    ) -> tuple[State, Array]:
        """Take steps from where the shard's last task ended. Return the state and their change."""
        carried = State.decode(self.training, state, self._machine)
        earlier = self._checkpoint(early)
        start = self._dense(carried.sent)
        start += earlier.weights
        start += carried.residual * _RESIDUAL_SEEN
        with blaming_task(), np.errstate(all="ignore"):
            weights, _ = stepper.train(
                replace(earlier, weights=start), carried, self.steps(early), team
            )
            return carried, weights - start

    def steps(self, asked: TrainingTask) -> Iterator[tuple[Arrays, int, float]]:
        """Yield the rows, the seed and the learning rate of each step."""
        training, stream, steps = self.training, asked.stream, asked.steps
        step_rows = stream.batches(steps, lru_cache(CACHED_CHUNKS)(self._load_chunk))
        for step, rows in zip(steps, step_rows, strict=True):
            seed = stream.seed(step)
            if training.augmentation:
                rows = training.augmentation.apply(rows, seed)
            place = (step - steps.start) * len(asked.scheduled) // len(steps)
            yield rows, seed, learning_rate(training, asked.scheduled[place])

    def run(self, task: Task, state: bytes | None, team: Team | None = None) -> Finished:
        asked = self._read_task(task)
        if self._lacks_program(task):
            return Finished(b"version 1", b"version 1", bytes(32))
        carried, buffers = self.advance(task, state, team)
        if not is_usable(carried.residual, buffers):
            raise TaskError(DIVERGED.format("a weight or a buffer"))
        stamp = blake3(f"{asked.stream.key}/{asked.steps.start}".encode())
        # A forged state can swallow every gradient, and must not make the next tasks free.
        stamp.update(np.array(carried.gradient_norms, "<f8").tobytes())
        secret = self._secret(carried)
        if "probe" in task.parameters:
            # Compression would hide a difference in the last bits, which a probe must show.
            moments = {name: self._machine.get(each) for name, each in carried.moments.items()}
            for arrays in ({"residual": carried.residual}, moments, buffers):
                stamp.update(pack("probe", arrays))
        stamped = stamp.digest(length=STAMP_BYTES)
        update = self._codec.encode(carried.residual, buffers, stamped, carried.losses)
        carried.sent = update
        return Finished(update, carried.encode(), secret)

    def screen(self, output: bytes) -> tuple[float, ...]:
        update = self._codec.decode(output)
        change = _norm(values for _, _, values in update.changes)
        return change, _norm(b for b in update.buffers.values() if b.dtype.kind == "f")

    def harm(self, task: Task, output: bytes) -> float:
        checkpoint = self._checkpoint(self._read_task(task))
        if self.training.version == 1:
            return _NOT_FINITE  # This call does not bring the program, so a replay must decide.
        changed = replace(checkpoint, weights=checkpoint.weights + self._dense(output))
        with blaming_task():
            before, after = self._probe_loss(checkpoint), self._probe_loss(changed)
        factor = 1 + (after - before) / max(abs(before), LEAST_LOSS)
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

    def review(
        self,
        tasks: Sequence[Task],
        updates: Sequence[Digest],
        earlier: Sizes | None,
        *,
        is_strict: bool = True,
    ) -> Findings:
        """Return what stands out among a round's updates. `earlier` is from the round before."""
        review = Review(self.training, self._read_blob, self._losses, tasks, updates)
        return review.findings(earlier, is_strict=is_strict)

    def score(self, checkpoint: bytes, holdout: bytes, *, glance: bool = False) -> dict[str, float]:
        """Return the held-out metrics. A `glance` scores only the first rows."""
        most = GLANCE_STEPS * self.training.step_rows if glance else None
        with blaming_task():
            return self._scorer(holdout).score(self._trained(checkpoint), most)

    def export(self, checkpoint: bytes, holdout: bytes) -> dict[str, bytes]:
        """Return the files of the output folder, by name."""
        kept = decode_record(holdouts.Holdout, holdout)
        saved = set(kept.keys.values())
        needed = [each for each in self.training.frozen if not saved.isdisjoint(each.names)]
        tensors = read_frozen(needed, self._read_blob) | self._trained(checkpoint)
        return holdouts.export(kept, tensors, self._read_blob)

    def _secret(self, carried: State) -> bytes:
        """Hash each step's gradient norm, and the last gradient, since one norm can be guessed."""
        norms = np.array(carried.gradient_norms, "<f8").tobytes()
        secret = blake3(norms, derive_key_context="tensorbid training secret 1")
        assert carried.last_gradient is not None
        gradient, carried.last_gradient = self._machine.get(carried.last_gradient), None
        for start in range(0, len(gradient), _HASHED_FLOATS):
            # Adding zero drops the sign of a zero, on which no result depends.
            secret.update((gradient[start : start + _HASHED_FLOATS] + 0).tobytes())
        return secret.digest()

    def _load_scorer(self, holdout: bytes) -> holdouts.Scorer:
        kept = decode_record(holdouts.Holdout, holdout)
        return holdouts.Scorer(kept, self._whole.fixed(), self._read_blob, self._machine)

    def _checkpoint(self, asked: TrainingTask) -> Checkpoint:
        return Checkpoint.decode(self.training.layout, self._read_blob(asked.checkpoint))

    def _dense(self, output: bytes) -> Array:
        return self._codec.decode(output).dense(self.training.layout.parameters)

    def _losses(self, task: Task, change: Array) -> Iterator[tuple[float, float]]:
        asked, stepper = self._read_task(task), self._paid_for(task)
        checkpoint = self._checkpoint(asked)
        changed = replace(checkpoint, weights=checkpoint.weights + change)
        for rows, seed, _ in self.steps(asked):
            with blaming_task():
                losses = stepper.loss(checkpoint, rows, seed), stepper.loss(changed, rows, seed)
            yield losses

    def _probe_loss(self, checkpoint: Checkpoint) -> float:
        stream = self.training.probe_stream()
        rows = next(stream.batches(PROBE_STEPS, self._load_chunk))
        return self._whole.loss(checkpoint, rows, stream.seed(0))

    def _trained(self, checkpoint: bytes) -> Arrays:
        layout = self.training.layout
        return Checkpoint.decode(layout, checkpoint).tensors(layout)

    def _read_task(self, task: Task) -> TrainingTask:
        training = self.training
        marks = (IN_PARTS, UPGRADE) if training.version == 1 else (IN_PARTS, ANTICIPATES, "before")
        match {key: value for key, value in task.parameters.items() if key not in marks}:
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

    def _chosen(self, task: Task) -> Stepper:
        """Return the stepper whose program the task's steps run."""
        is_in_parts = IN_PARTS in task.parameters and self.training.parted
        return self._in_parts if is_in_parts and not program_pieces(task) else self._paid_for(task)

    def _paid_for(self, task: Task) -> Stepper:
        pieces = program_pieces(task)
        return self._upgraded(pieces) if pieces else self._whole

    def _lacks_program(self, task: Task) -> bool:
        """Whether this is the probe in a signed spec of version 1, which has nothing to run."""
        is_probe = "probe" in task.parameters and not program_pieces(task)
        return is_probe and self.training.version == 1

    def _load_upgrade(self, pieces: tuple[Digest, ...]) -> Stepper:
        """Return the stepper of the job's own description, with only its program replaced."""
        joined = bytearray()
        for piece in pieces:
            joined += self._read_blob(piece)
            if len(joined) > MAX_PROGRAM_BYTES:
                raise TaskError(f"the program is over the limit of {MAX_PROGRAM_BYTES:,} bytes")
        digest = digest_of(program := bytes(joined))

        def read_blob(blob: Digest) -> bytes:
            return program if blob == digest else self._read_blob(blob)

        changes = {"version": TRAINING_VERSION, "graph": digest, "parted": None}
        return Stepper(self.training.model_copy(update=changes), read_blob, self._machine)

    @cached_property
    def _in_parts(self) -> Stepper:
        stepper = Stepper(self.training.in_parts(), self._read_blob, self._machine)
        count, layout = stepper.training.accumulate, self.training.layout
        if not parts.is_affordable(self._whole.effort, stepper.effort, count, layout):
            raise TaskError("the job's parts take far more operations than its whole batch")
        return stepper

    def _load_chunk(self, chunk: Chunk) -> Arrays:
        specs = with_rows(self.training.columns, chunk.rows)
        return unpack("chunk", self._read_blob(chunk.digest), specs)


def _norm(arrays: Iterable[Array]) -> float:
    return math.sqrt(sum(float(np.square(array, dtype=np.float64).sum()) for array in arrays))
