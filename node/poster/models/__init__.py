"""Turn a job into blobs on the poster's machine, and try it there before any money moves."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from market.base.blobs import WriteBlob
from market.base.errors import InputError
from market.compute.training.columns import INPUT, LABEL, MASK
from market.settings.jobfile import LOSSES, JobFile, TaskName, TrainSection
from node.poster.data import read_dataset, read_examples
from node.poster.data.describing import count_examples
from node.poster.data.examples import Examples, Reading
from node.poster.data.settings import check_windows, reading_of, refuse_unused
from node.poster.data.texts import with_one_context
from node.poster.models.builtin import build_builtin
from node.poster.models.class_weights import class_weights
from node.poster.models.collating import Collate, check_padding_is_unread, collated
from node.poster.models.continuing import earlier_split, held_before
from node.poster.models.copying import copy_module
from node.poster.models.dataset import Dataset, write_dataset
from node.poster.models.model import Loss, Metric, Model, call_factory
from node.poster.models.objective import parameters_of
from node.poster.models.shipping import ship
from node.poster.models.weights import freeze, load_weights
from node.poster.records.model_folder import SPLIT_KEY, HeldOutSplit
from node.poster.records.prepared import Prepared
from node.poster.usercode import UserFiles

if TYPE_CHECKING:
    from node.poster.models.huggingface import Pretrained

PRETRAINED_BATCH_SIZE = 8


def prepare(job: JobFile, write_blob: WriteBlob, scratch: Path) -> Prepared:
    with open_job(job, write_blob, scratch) as (model, dataset, train):
        try:
            prepared = ship(model, dataset, train, write_blob)
        except InputError as error:
            if not (job.model.factory and dataset.source.ids):
                raise
            raise InputError(
                f"{error}\nThe data's features do not include the id {dataset.source.ids[0]!r}. "
                "If the model expects it, name it with [data] include."
            ) from None
    if job.model.digest not in (None, prepared.model_digest):
        raise InputError(
            f"The model's starting weights have changed: their digest is {prepared.model_digest}. "
            "Get the earlier ones, or update [model] digest."
        )
    return prepared


@contextmanager
def open_job(
    job: JobFile, write_blob: WriteBlob, scratch: Path, chunk_bytes: int | None = None
) -> Iterator[tuple[Model, Dataset, TrainSection]]:
    """Read the data and build the model. The user's files stay importable until the block ends."""
    train, reading, earlier = job.train, reading_of(job), earlier_split(job)
    pretrained = None
    if job.model.huggingface:
        from node.poster.models.huggingface import Pretrained

        pretrained = Pretrained(job, reading)
        reading = pretrained.reading(reading)
        if "batch_size" not in train.model_fields_set:
            train = train.model_copy(update={"batch_size": PRETRAINED_BATCH_SIZE})
    _refuse_unused_by(job, pretrained.task if pretrained else None)
    held = partial(held_before, earlier, seed=train.seed)
    source: Examples
    held_out: Examples | None
    if pretrained and pretrained.task:
        with _seeded(train.seed):
            tuning = pretrained.read_tuning(train, reading, held, scratch)
        source, held_out, train = tuning.source, tuning.held_out, tuning.train
    else:
        source, held_out = _read_rows(job, reading, pretrained, scratch)
    refuse_unused(job, source, held_out or source)
    check_windows(source, train.shards, holds_out=held_out is None)
    dataset = write_dataset(
        source,
        held_out,
        train,
        write_blob,
        scratch,
        held=held(source.count),
        chunk_bytes=chunk_bytes,
    )
    split = HeldOutSplit(
        examples=count_examples(source),
        held_out=0 if job.data.eval else count_examples(dataset.held_out),
        seed=train.seed,
        earlier_jobs=earlier.earlier_jobs + 1 if earlier else 0,
    )
    with UserFiles() as user_files, _seeded(train.seed):
        named = job.model.loss or _usual_loss(dataset)
        loss = named if named in LOSSES else user_files.function(named)
        if pretrained:
            model = pretrained.build(dataset, loss, scratch)
        else:
            model = _own_model(job, dataset, loss, user_files)
        model = replace(
            model,
            origin={**model.origin, SPLIT_KEY: split.model_dump()},
            metrics={
                name.rpartition(":")[2]: user_files.function(name) for name in job.model.metrics
            },
            class_weights=class_weights(job.model.class_weights, model, dataset),
        )
        seed = (train.seed + split.earlier_jobs) % 2**63
        yield model, dataset, train.model_copy(update={"seed": seed})


def _read_rows(
    job: JobFile, reading: Reading, pretrained: "Pretrained | None", scratch: Path
) -> tuple[Examples, Examples | None]:
    source = read_examples(job.data.path, reading, scratch)
    if pretrained:
        source = pretrained.in_own_order(source)
    held_out = read_examples(job.data.eval, reading, scratch, source) if job.data.eval else None
    return with_one_context(source, held_out, reading)


def _refuse_unused_by(job: JobFile, task: TaskName | None) -> None:
    if job.train.beta and task != "preference":
        raise InputError("[train] beta is only for preference pairs. Remove it.")
    if job.model.chat_template and task not in ("chat", "preference"):
        raise InputError("[model] chat_template is only for chats and preferences. Remove it.")


def prepare_objects(
    module: nn.Module,
    examples: Any,
    held_out: Any,
    loss: Loss,
    train: TrainSection,
    write_blob: WriteBlob,
    scratch: Path,
    *,
    collate: Collate | None = None,
    metrics: Mapping[str, Metric] | None = None,
) -> Prepared:
    """Prepare a module and map-style datasets that are in memory. The module is not changed."""
    if not isinstance(module, nn.Module):
        raise InputError(f"The model is a {type(module).__name__}. Give an nn.Module.")
    if not (loss is None or callable(loss) or loss in LOSSES):
        raise InputError(
            f"The loss {loss!r:.60} is unknown. Use {', '.join(LOSSES)} or a function."
        )
    with _seeded(train.seed):
        module, loss, originals = copy_module(module, loss)
        if collate:
            examples, held_out = collated(collate, examples, held_out)
        source = read_dataset(examples, scratch)
        kept = None if held_out is None else read_dataset(held_out, scratch, source)
        dataset = write_dataset(source, kept, train, write_blob, scratch)
        if loss is None and source.has(LABEL) and "labels" not in parameters_of(module):
            loss = _usual_loss(dataset)
        model = Model(module, loss, metrics=metrics or {})
        if hasattr(module, "peft_config"):
            from node.poster.models.adapters import as_adapter_folder

            model = as_adapter_folder(model, scratch / "adapters")
        if collate:
            check_padding_is_unread(model, examples)
        return ship(model, dataset, train, write_blob, originals)


def _usual_loss(dataset: Dataset) -> str:
    return "cross_entropy" if dataset.is_categorical else "mse"


def _own_model(job: JobFile, dataset: Dataset, loss: Loss, user_files: UserFiles) -> Model:
    settings, normalize = job.model, job.data.normalize
    has_features = INPUT in dataset.sample and MASK not in dataset.sample
    if settings.name:
        module, source = build_builtin(settings.name, dataset, loss)
        floats = () if settings.name == "gpt" else ("uint8", "int64")
        model = Model(module, loss, floats, files={"model.py": source.encode()})
        normalize = has_features if normalize is None else normalize
    else:
        model = Model(call_factory(str(settings.factory), user_files), loss, ("uint8",))
    if settings.weights:
        load_weights(model.module, settings.weights)
    freeze(model.module, settings.freeze)
    if not normalize:
        return model
    if not has_features:
        raise InputError("[data] normalize is for one input of numbers or pixels. Remove it.")
    is_table = dataset.sample[INPUT].ndim == 2
    return replace(model, scaling=dataset.mean_and_std(INPUT, each=is_table))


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
