"""Replay a training job's tasks on this machine, and compare each result with the signed one.

The programs and the first weights come from the output folder, since tracing and seeding may give
other bits on another machine. The job file gives the rows and any large frozen weights.
"""

import math
import random
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from market.base.blobs import ReadBlob, digest_of
from market.base.errors import InputError, TaskError, TensorbidError
from market.base.record import Digest
from market.base.text import printable
from market.compute.program.devices import machine_threads
from market.compute.training.frozen import write_frozen_piece
from market.compute.training.plan import MODEL_PREFIX, Training, program_pieces
from market.compute.training.trainer import Trainer
from market.protocol.arithmetic import EXACT
from market.protocol.lease import Delivery
from market.protocol.messages import FRESH_STATE
from market.protocol.rigs import task_in_parts
from market.settings.jobfile import JobFile, TrainSection
from market.settings.request import Request
from node.blobs.store import BlobStore
from node.poster.batch.plan import RECORD
from node.poster.models import open_job
from node.poster.models.capture import named_tensors, to_array
from node.poster.models.dataset import CHUNK_BYTES, Dataset
from node.poster.models.fit import check_fit
from node.poster.models.objective import Objective
from node.poster.output.verify import (
    Verified,
    merge_round,
    open_history,
    read_recorded,
    verify_output,
)
from node.poster.training.output import ARITHMETIC_FILE, TrainingHistory

_WHY_NOT = "since the first release computed them, with arithmetic that depends on the machine"

Place = tuple[int, int]
"""A task's place is its round and its shard."""


@dataclass(frozen=True)
class Replayed(Verified):
    replayed: int
    """This many tasks were replayed, and each gave its signed result."""
    unreplayable: int
    """The first release computed this many."""

    def __str__(self) -> str:
        tasks = sum(self.updates.values())
        rest = f" {self.unreplayable} cannot be replayed, {_WHY_NOT}." if self.unreplayable else ""
        return (
            f"{super().__str__()} {self.replayed} of its {tasks} tasks were replayed here, and "
            f"each gave the signed result.{rest}"
        )


def replay_output(
    folder: Path,
    job_file: Path,
    share: float = 1,
    show: Callable[[int, int], None] = lambda done, count: None,
) -> Replayed:
    """Verify an output folder, and replay a `share` of its tasks. `show` is told the progress."""
    if not 0 < share <= 1:
        raise InputError(f"--sample is {share:g}. Give a share above 0 and up to 1, such as 0.1.")
    if (folder / RECORD).is_file():
        raise InputError(f"{folder} holds a batch job's output. Leave out --replay.")
    job = Request.load(job_file).job
    if not isinstance(job, JobFile):
        raise InputError(f"{job_file} trains no model. Give the file that the job was posted from.")
    verified, history = verify_output(folder), open_history(folder)
    training = Training.decode(read_recorded(folder, history.spec.work))
    runs = find_runs(history, training)
    if not runs:
        raise InputError(f"This job's tasks cannot be replayed, {_WHY_NOT}. Leave out --replay.")
    _check_arithmetic(folder / ARITHMETIC_FILE)
    chosen = sample(runs, share, random.SystemRandom())
    with tempfile.TemporaryDirectory(prefix="tensorbid-replay-") as scratch:
        store = BlobStore(Path(scratch) / "blobs")

        def read(blob: Digest) -> bytes:
            return store.read(blob) if blob in store else read_recorded(folder, blob)

        _write_inputs(job, training, folder, store, Path(scratch))
        with machine_threads(torch.get_num_threads()):
            _replay(history, training, chosen, read, show)
    left_out = sum(verified.updates.values()) - sum(map(len, runs))
    return Replayed(**vars(verified), replayed=len(chosen), unreplayable=left_out)


def find_runs(history: TrainingHistory, training: Training) -> list[list[Place]]:
    """Return the tasks in runs. Each starts afresh, and then goes on from the state it left."""
    runs: list[list[Place]] = []
    left: dict[tuple[Digest, Digest], list[Place]] = {}
    for index, merged in enumerate(history.rounds):
        waiting, left = left, {}
        for shard, each in enumerate(merged.contributions):
            order = each.delivery.order
            if training.version == 1 and not program_pieces(order.task):
                continue
            lease, start = order.assignment.message.lease, order.assignment.message.state
            if start == FRESH_STATE:
                runs.append(run := [])
            elif not (run := waiting.pop((lease, start), [])):
                raise TensorbidError(
                    f"The task of round {index + 1}, shard {shard + 1} starts from a state that "
                    "the round before did not leave, so the record is not whole."
                )
            run.append((index, shard))
            left[lease, each.delivery.result.message.state] = run
    return runs


def sample(runs: Sequence[list[Place]], share: float, generator: random.Random) -> set[Place]:
    """Choose runs at random, and cut the last one short. A task needs all before it in its run."""
    places = [place for run in generator.sample(runs, len(runs)) for place in run]
    return set(places[: math.ceil(share * len(places))])


def _check_arithmetic(path: Path) -> None:
    named = path.read_text(errors="replace").strip() if path.is_file() else EXACT
    if named != EXACT:
        raise InputError(
            f"The job was computed in the arithmetic {printable(named, 40)!r}, and this release "
            f"has {EXACT!r}. Replay it with the release of Tensorbid that ran it."
        )


def _write_inputs(
    job: JobFile, training: Training, folder: Path, store: BlobStore, scratch: Path
) -> None:
    """Write the job's rows, and the frozen weights that the output folder lacks."""
    chunk_bytes = CHUNK_BYTES if training.version == 1 else None
    with open_job(job, store.write, scratch, chunk_bytes) as (model, dataset, train):
        _check_data(training, dataset, train)
        objective = Objective(model, [column.name for column in dataset.source.columns]).cpu()
        check_fit(objective, dataset, train.batch_size)  # This gives lazy layers their sizes.
    tensors = named_tensors(objective)
    for spec in training.layout.weights:
        if spec.name not in tensors or tensors[spec.name].shape != spec.shape:
            key = spec.name.removeprefix(MODEL_PREFIX)
            raise InputError(
                f"The job file's model is not the job's, whose weight {key!r} has the shape "
                f"{spec.shape}. Give the file that the job was posted from."
            )
    for frozen in (*training.frozen, *(training.parted.frozen if training.parted else ())):
        if (folder / "record" / "blobs" / frozen.digest).exists() or frozen.digest in store:
            continue
        arrays = {name: to_array(name, tensors[name]) for name in frozen.names if name in tensors}
        if frozen.keys:
            for path in model.published.values():
                store.write(path.read_bytes())
        elif arrays:
            write_frozen_piece(arrays, store.write, narrows=training.version > 1)
        if frozen.digest not in store:
            raise InputError(
                "The model's frozen weights are not the ones that the job had. Get the earlier "
                "ones, and name them in the job file."
            )


def _check_data(training: Training, dataset: Dataset, train: TrainSection) -> None:
    if dataset.shards == training.chunks:
        return
    for key in ("seed", "shards", "batch_size", "accumulate", "steps"):
        given = train.count_steps(dataset.rows) if key == "steps" else getattr(train, key)
        if given != getattr(training, key) and not (key == "steps" and train.epochs):
            raise InputError(
                f"The job had [train] {key} = {getattr(training, key)}, and the job file gives "
                f"{given}, so it deals out other rows. Give the settings that the job had."
            )
    raise InputError(
        "The job file's data does not give the rows that the job trained on. Give the same data "
        "and [data] settings. If you did, use the release of Tensorbid that posted the job."
    )


def _replay(
    history: TrainingHistory,
    training: Training,
    chosen: set[Place],
    read: ReadBlob,
    show: Callable[[int, int], None],
) -> None:
    base, done = history.first_checkpoint, 0
    latest = {base: read(base)}
    trainer = Trainer(training.encode(), lambda blob: latest.get(blob) or read(blob), "cpu")
    states: dict[Digest, bytes] = {}
    for index, merged in enumerate(history.rounds[: max(chosen)[0] + 1]):
        for shard, each in enumerate(merged.contributions):
            if (index, shard) in chosen:
                assignment = each.delivery.order.assignment.message
                start = None if assignment.state == FRESH_STATE else states[assignment.lease]
                if (state := _state_after(trainer, each.delivery, start)) is None:
                    raise TensorbidError(_mismatch(history, each.delivery, index, shard))
                states[assignment.lease], done = state, done + 1
                show(done, len(chosen))
        leases = {each.delivery.order.assignment.message.lease for each in merged.contributions}
        states = {lease: state for lease, state in states.items() if lease in leases}
        checkpoint = merge_round(training, index, latest[base], merged, read)
        latest = {base: latest[base], merged.recipe.target: checkpoint}
        base = merged.recipe.target


def _state_after(trainer: Trainer, delivery: Delivery, state: bytes | None) -> bytes | None:
    """Return the state that a task leaves, or None if it does not give the signed result.

    The record does not say whether a rig computed the task's batches in parts, so both are tried.
    """
    task, result = delivery.order.task, delivery.result.message
    for each in (task, task_in_parts(task)) if trainer.training.parted else (task,):
        try:
            output, after, _ = trainer.run(each, state)
        except TaskError as error:
            raise TensorbidError(
                f"A task cannot be replayed here: {str(error).rstrip('.')}. If another release of "
                "Tensorbid posted the job, use that one."
            ) from None
        if (digest_of(output), digest_of(after)) == (result.output, result.state):
            return after
    return None


def _mismatch(history: TrainingHistory, delivery: Delivery, index: int, shard: int) -> str:
    task = f"The result that {history.signer_of(delivery)} signed for round {index + 1}, shard"
    if history.spec.accepts_inexact:
        return (
            f"{task} {shard + 1} is not what the replay gives. The job allowed inexact arithmetic, "
            "so that miner may have used it honestly, and its work cannot be replayed."
        )
    return (
        f"{task} {shard + 1} is false: the replay gives another. The model holds that update, so "
        "train it again."
    )
