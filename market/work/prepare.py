"""Turns a job into blobs on the poster's machine, and tries it there before any money moves."""

import json
import random
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor, nn

from market.blobs import WriteBlob, digest_of
from market.errors import InputError, TaskError
from market.jobfile import LOSSES, JobFile, TrainSection
from market.record import Digest
from market.work.builtin import build_builtin
from market.work.capture import Captured, capture, named_tensors, to_array
from market.work.checkpoint import Checkpoint
from market.work.dataset import (
    Dataset,
    check_rows,
    mean_and_std,
    read_dataset,
    write_held_out,
    write_shard,
)
from market.work.fidelity import check_fidelity
from market.work.holdout import Holdout, Part, Prediction
from market.work.learning import Optimizer, Schedule
from market.work.objective import Loss, Objective, check_objective
from market.work.plan import (
    MODEL_PREFIX,
    Compression,
    Layout,
    Merge,
    Prepared,
    Training,
)
from market.work.rounds import plan_phases
from market.work.tensors import VERSION, Array, Arrays, TensorSpec, pack
from market.work.trainer import Trainer
from market.work.usercode import UserFiles, user_errors

BITS = 2
EXACT_UP_TO = 2048
MERGE = Merge(lr=0.8, momentum=0.5)
MERGE_ALONE = Merge(lr=1, momentum=0)
EVAL_BATCHES = 4
"""Scoring keeps no activations, so its batch holds this many training batches."""


def prepare(job: JobFile, write_blob: WriteBlob, scratch: Path) -> Prepared:
    dataset = read_dataset(job)
    check_rows(dataset, job.train.shards)
    with UserFiles() as user_files, _seeded(job.train.seed):
        loss = job.model.loss if job.model.loss in LOSSES else user_files.function(job.model.loss)
        if job.model.factory:
            module, files = _call_factory(user_files, job.model.factory), {}
        else:
            module, source = build_builtin(str(job.model.name), dataset, job.model.loss)
            files = {"model.py": source}
        is_builtin = job.model.factory is None
        return prepare_module(
            module,
            loss,
            dataset,
            job.train,
            write_blob,
            normalize=is_builtin if job.data.normalize is None else job.data.normalize,
            as_float=is_builtin,
            files=files,
        )


def prepare_module(
    module: nn.Module,
    loss: Loss,
    dataset: Dataset,
    train: TrainSection,
    write_blob: WriteBlob,
    *,
    normalize: bool = False,
    as_float: bool = False,
    files: Mapping[str, str] | None = None,
) -> Prepared:
    """Prepare a module and arrays that are already in memory. `files` join the output folder."""
    check_rows(dataset, train.shards)
    x = dataset.source.x
    scaling = mean_and_std(x, dataset.rows, per_column=x.ndim == 2) if normalize else None
    objective = Objective(module.cpu(), loss, scaling, as_float=as_float)
    kept = _Kept(write_blob)
    with _seeded(train.seed), _one_thread(), _local_errors():
        prediction = check_objective(objective, loss, dataset, train.batch_size)
        training, checkpoint = _write_training(objective, dataset, train, kept)
        texts = {"preprocessing.json": _preprocessing(dataset, scaling), **(files or {})}
        holdout = _write_holdout(objective, dataset, training, prediction, texts, write_blob)
        effort, step_seconds, update_bytes = _rehearse(training, checkpoint, kept)
    holdout_digest = write_blob(holdout.encode())
    return Prepared(
        work=write_blob(training.encode()),
        checkpoint=checkpoint,
        holdout=holdout_digest,
        private=tuple(dict.fromkeys((holdout_digest, *holdout.blobs))),
        effort=effort,
        step_seconds=step_seconds,
        max_blob_bytes=training.max_blob_bytes,
        update_bytes=update_bytes,
        examples=len(x),
        data_digest=dataset.source.digest,
        parameters=training.layout.parameters,
    )


class _Kept:
    """Writes blobs, and holds on to the few that the probe reads."""

    def __init__(self, write_blob: WriteBlob) -> None:
        self.blobs: dict[Digest, bytes] = {}
        self._write_blob = write_blob
        self._has_chunk = False

    def write(self, blob: bytes) -> Digest:
        self.blobs[digest_of(blob)] = blob
        return self._write_blob(blob)

    def write_chunk(self, blob: bytes) -> Digest:
        is_first, self._has_chunk = not self._has_chunk, True
        return self.write(blob) if is_first else self._write_blob(blob)


def _call_factory(user_files: UserFiles, reference: str) -> nn.Module:
    factory = user_files.function(reference)
    with user_errors(f"Calling {reference}", "It must take no arguments and return the model."):
        module = factory()
    if not isinstance(module, nn.Module):
        raise InputError(f"{reference} returned {type(module).__name__}. Return an nn.Module.")
    return module


def _write_training(
    objective: Objective, dataset: Dataset, train: TrainSection, kept: _Kept
) -> tuple[Training, Digest]:
    batch = dataset.sample(train.batch_size)
    captured = capture(objective.train(), *batch)
    layout = _layout(objective, captured)
    check_fidelity(objective, captured, layout, *batch)
    changing = {spec.name for spec in layout.weights + layout.buffers}
    frozen = {name: array for name, array in captured.arrays.items() if name not in changing}
    shards = np.array_split(dataset.rows, train.shards)
    steps = train.count_steps(len(dataset.rows))
    training = Training(
        graph=kept.write(captured.graph.encode()),
        frozen=kept.write(pack("frozen", frozen)),
        layout=layout,
        row_format=dataset.row_format,
        chunks=tuple(write_shard(dataset.source, rows, kept.write_chunk) for rows in shards),
        batch_size=train.batch_size,
        seed=train.seed,
        phases=plan_phases(steps, train.shards, train.round_steps),
        optimizer=Optimizer.of(train),
        schedule=Schedule.of(train, steps),
        compression=Compression(density=train.density, bits=BITS, exact_up_to=EXACT_UP_TO),
        merge=MERGE if train.shards > 1 else MERGE_ALONE,
    )
    return training, kept.write(Checkpoint.first(layout, captured.arrays).encode())


def _layout(objective: Objective, captured: Captured) -> Layout:
    trainable = {name for name, weight in objective.named_parameters() if weight.requires_grad}
    weights = tuple(spec for spec in captured.graph.tensors if spec.name in trainable)
    changed = (captured.written & named_tensors(objective).keys()) - trainable
    if not weights:
        raise InputError("The model uses no parameter with requires_grad. Unfreeze some.")
    for spec in weights:
        if spec.dtype != "float32":
            raise InputError(f"{spec.name} is {spec.dtype}, not float32. Return module.float().")
    buffers = tuple(spec for spec in captured.graph.tensors if spec.name in changed)
    return Layout(weights=weights, buffers=buffers)


def _write_holdout(
    objective: Objective,
    dataset: Dataset,
    training: Training,
    prediction: Prediction | None,
    files: dict[str, str],
    write_blob: WriteBlob,
) -> Holdout:
    objective.returns_output = prediction is not None
    keys, fixed = _state_dict_names(objective)
    parts = []
    for rows, size in _eval_batches(len(dataset.held_out.x), training.batch_size):
        captured = capture(objective.eval(), *dataset.sample(size))
        chunks = write_held_out(dataset.held_out, rows, size, write_blob)
        parts.append(Part(graph=captured.graph, chunks=chunks))
        fixed |= captured.arrays
    for spec in training.layout.weights + training.layout.buffers:
        fixed.pop(spec.name, None)
    return Holdout(
        row_format=dataset.row_format,
        parts=tuple(parts),
        prediction=prediction,
        fixed=write_blob(pack("fixed", fixed)),
        fixed_specs=tuple(TensorSpec.of(name, array) for name, array in fixed.items()),
        keys=keys,
        files=files,
    )


def _eval_batches(rows: int, batch_size: int) -> list[tuple[range, int]]:
    """A graph has one batch size, so the rows that are left over get a graph of their own."""
    size = min(rows, EVAL_BATCHES * batch_size)
    whole = rows - rows % size
    return [(range(whole), size)] + ([(range(whole, rows), rows - whole)] if whole < rows else [])


def _state_dict_names(objective: Objective) -> tuple[dict[str, str], Arrays]:
    names = {id(tensor): name for name, tensor in named_tensors(objective).items()}
    keys, arrays = {}, {}
    for key, tensor in objective.model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            raise InputError(f"The model's state_dict() has {key!r}, not a tensor. Remove it.")
        keys[key] = names.get(id(tensor), MODEL_PREFIX + key)
        arrays[keys[key]] = to_array(key, tensor)
    return keys, arrays


def _preprocessing(dataset: Dataset, scaling: tuple[Array, Array] | None) -> str:
    source = dataset.source
    description = {
        "version": VERSION,
        "features": source.features,
        "shape": source.x.shape[1:],
        "classes": source.classes,
        "normalization": scaling and {"mean": scaling[0].tolist(), "std": scaling[1].tolist()},
    }
    return json.dumps(description, indent=2, ensure_ascii=False) + "\n"


def _rehearse(training: Training, checkpoint: Digest, kept: _Kept) -> tuple[int, float, int]:
    """Run the probe as a miner would. Returns a step's effort and time, and an update's size."""
    trainer = Trainer(training.encode(), kept.blobs.__getitem__, "cpu")
    probe = training.probe(checkpoint)
    _, state = trainer.run(probe, None)
    start = time.perf_counter()
    update, _ = trainer.run(probe, state)
    return trainer.effort(probe), (time.perf_counter() - start) / probe.units, len(update)


@contextmanager
def _local_errors() -> Iterator[None]:
    try:
        yield
    except TaskError as error:
        raise InputError(f"A trial run of the job failed. {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part) for part in (error.title, *first["loc"]))
        raise InputError(
            f"The job is over a limit ({place}: {first['msg']}). Use a smaller model or batch."
        ) from None


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed every generator that a model's constructor is likely to draw on, then put them back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def _one_thread() -> Iterator[None]:
    """As on a miner, so that the time of a step carries over."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
