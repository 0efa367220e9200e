"""Turn a model and its dataset into a job's blobs."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from pydantic import ValidationError

from market.base.blobs import WriteBlob, digest_of
from market.base.errors import InputError, TaskError
from market.base.record import Digest
from market.compute.program.devices import machine_threads
from market.compute.program.encoding import encode_program
from market.compute.program.tensors import Arrays
from market.compute.training import rounds
from market.compute.training.augmentation import Augmentation
from market.compute.training.checkpoint import Checkpoint
from market.compute.training.columns import INPUT, LABEL
from market.compute.training.frozen import Frozen, write_frozen
from market.compute.training.learning import Optimizer, Schedule
from market.compute.training.plan import Coding, Means, Merge, Training, WeightLayout
from market.compute.training.rounds import Phases
from market.compute.training.steps import step_effort
from market.settings.jobfile import TrainSection
from node.poster.data.describing import count_examples, describe, task_of
from node.poster.models.architectures.layers import AsImage
from node.poster.models.averaging import averaged
from node.poster.models.capture import Captured, capture
from node.poster.models.copying import find_aliases
from node.poster.models.dataset import Dataset
from node.poster.models.divisors import ignored_label
from node.poster.models.fidelity import Faithful, check_fidelity
from node.poster.models.fit import check_fit, check_metrics
from node.poster.models.groups import with_groups, with_matrices
from node.poster.models.measuring import choose_measures
from node.poster.models.model import Model, digest_weights, whole_state
from node.poster.models.objective import Objective
from node.poster.models.parting import write_parted
from node.poster.models.publishing import write_parameters
from node.poster.models.rehearsal import rehearse, torch_threads, with_gpu
from node.poster.models.scoring import write_holdout
from node.poster.records.prepared import Prepared
from node.poster.usercode import TooLittleMemoryError

log = logging.getLogger(__name__)

EXACT_STATE_UP_TO = 1 << 14
MOMENTUM = 0.8
_PUSH, _MOST_PUSH = 0.4, 1.25
"""A merge's push is the first times the root of the number of shards, up to the second."""
MOST_UNPOOLED_SHARDS = 6
"""Past this many shards, miners get the updates' mean if that is smaller than they are."""
_FORWARD_SHARE = 0.5
"""A forward pass takes at most this share of a step."""


@dataclass
class _Writer:
    """This writes a job's blobs, and keeps what the rehearsal reads."""

    write_blob: WriteBlob
    kept: dict[Digest, bytes]
    frozen: Arrays = field(default_factory=dict)
    published: Digest | None = None

    def __call__(self, blob: bytes) -> Digest:
        self.kept[digest := self.write_blob(blob)] = blob
        return digest

    def write_frozen(
        self, objective: Objective, model: Model, captured: Captured, layout: WeightLayout
    ) -> tuple[Frozen, ...]:
        """Write frozen parameters apart from constants, which change with the batch's shape."""
        changing = layout.names
        self.frozen = {name: each for name, each in captured.arrays.items() if name not in changing}
        rest = dict(self.frozen)
        parameters = {n: rest.pop(n) for n, _ in objective.named_parameters() if n in rest}
        frozen, published = write_parameters(parameters, model.published, self.write_blob)
        self.published = self.write_blob(published.encode()) if published.files else None
        return frozen + write_frozen(rest, self.write_blob)


def ship(
    model: Model,
    dataset: Dataset,
    train: TrainSection,
    write_blob: WriteBlob,
    originals: Mapping[int, str] | None = None,
) -> Prepared:
    """Write the job's blobs and try them. A module that is a copy comes with its `originals`."""
    writer = _Writer(write_blob, {digest_of(dataset.first_chunk): dataset.first_chunk})

    task = model.task or task_of(dataset.source, model.loss)
    model = replace(model, origin={"task": task, **model.origin})
    originals = {**(originals or {}), **find_aliases(model.module)}
    objective = Objective(model, [column.name for column in dataset.source.columns]).cpu()
    threads = torch.get_num_threads()
    with _local_errors(dataset):
        with torch_threads(1), machine_threads(threads):
            tried = check_fit(objective, dataset, train.batch_size)
            check_metrics(model.metrics, *tried)
            training, checkpoint, faithful = _write_training(
                objective, model, dataset, train, writer, originals, threads
            )
            ignored = ignored_label(faithful.step.graph)
            objective.measures = choose_measures(model, dataset, *tried, ignored)
            del tried
            holdout = write_holdout(objective, model, dataset, faithful.step, write_blob)
        plain_seconds = faithful.plain_seconds
        del faithful  # The rehearsal needs its memory.
        rehearsal = rehearse(
            training, checkpoint, writer.kept.__getitem__, plain_seconds, writer.frozen
        )
        rehearsal = with_gpu(rehearsal, training, objective, dataset)
    holdout_digest = write_blob(holdout.encode())
    scored_steps = dataset.held_out.count / training.step_rows
    classes = dataset.classes if dataset.is_categorical else 0
    return Prepared(
        work=write_blob(training.encode()),
        checkpoint=checkpoint,
        holdout=holdout_digest,
        private=tuple(dict.fromkeys((holdout_digest, *holdout.blobs))),
        published=writer.published,
        score_seconds=scored_steps * rehearsal.step_seconds * _FORWARD_SHARE,
        max_blob_bytes=training.max_blob_bytes,
        examples=count_examples(dataset.source),
        data_digest=dataset.source.digest(),
        model_digest=model.digest or digest_weights(whole_state(model.module)),
        model_file=model.file,
        parameters=training.layout.parameters,
        description=describe(dataset.source, dataset.held_out, task, classes),
        **vars(rehearsal),
    )


def _write_training(
    objective: Objective,
    model: Model,
    dataset: Dataset,
    train: TrainSection,
    write: _Writer,
    originals: Mapping[int, str],
    threads: int,
) -> tuple[Training, Digest, Faithful]:
    captured = capture(objective.train(), dataset.batch(train.batch_size))
    _tell_of_changed_modes(objective)
    counter = means = None
    if found := averaged(captured.graph, dataset, objective):
        captured, counter = (
            replace(captured, graph=found.graph),
            found.load_counter(captured.arrays),
        )
        typical = found.typical(captured.arrays, dataset)
        means = Means(counter=write(encode_program(found.counter)), typical=typical)
    faithful = check_fidelity(objective, captured, counter, dataset, originals, threads)
    layout, steps = faithful.layout, train.count_steps(dataset.rows)
    program = faithful.step.program(layout)
    effort = step_effort(program, captured.arrays.keys() - layout.names, layout)
    phases = _phases(train, steps, layout, effort)
    coding, optimizer = _coding(layout, train), Optimizer.of(train, model.default_lr)
    optimizer = with_groups(optimizer, train, model.module, layout)
    training = Training(
        graph=write(encode_program(program)),
        frozen=write.write_frozen(objective, model, captured, layout),
        layout=layout,
        columns=dataset.source.columns,
        chunks=dataset.shards,
        batch_size=train.batch_size,
        accumulate=train.accumulate,
        means=means,
        augmentation=_augmentation(dataset, train),
        seed=train.seed,
        phases=phases,
        optimizer=with_matrices(optimizer, model.module, layout),
        schedule=Schedule.of(train, steps),
        compression=coding,
        merge=_merge(train.shards, phases, layout, coding),
    )
    # A step in parts draws other dropout masks, so the result depends on who is hired.
    if train.balance:
        parted = write_parted(objective, dataset, faithful.step, captured.arrays, training, write)
        training = training.model_copy(update={"parted": parted})
    return training, write(Checkpoint.first(layout, captured.arrays).encode()), faithful


def _tell_of_changed_modes(objective: Objective) -> None:
    """Warn of each backbone that the job takes out of `eval()`, which the user may have meant."""
    for name, backbone in objective.backbones_in_eval.items():
        if backbone.training:
            log.warning(
                "%r is in eval(), as from_pretrained leaves it, and has weights to train. The job "
                "puts it in train(), which turns its dropout on. If you want that, call train() on "
                "the module first. If not, give the module a train method that calls eval() on it.",
                name,
            )


def _phases(train: TrainSection, steps: int, layout: WeightLayout, effort: int) -> Phases:
    if train.round_steps:
        return rounds.even_phases(steps, train.round_steps)
    effort *= train.shards * train.accumulate
    return rounds.growing_phases(steps, rounds.first_round_steps(steps, layout.parameters, effort))


def _merge(shards: int, phases: Phases, layout: WeightLayout, coding: Coding) -> Merge:
    """Choose the merge. More shards average away more noise, so the checkpoint can move further."""
    ramp, others = rounds.momentum_ramp(phases), (shards - 1) * coding.usual_bytes(layout)
    return Merge(
        momentum=MOMENTUM if shards > 1 else 0,
        push=min(round(_PUSH * math.sqrt(shards), 2), _MOST_PUSH),
        rises_from=ramp.start,
        rises_for=len(ramp),
        is_pooled=shards > MOST_UNPOOLED_SHARDS and others > coding.for_means.usual_bytes(layout),
        overlaps=coding.density != 1 and not layout.buffers,
    )


def _coding(layout: WeightLayout, train: TrainSection) -> Coding:
    is_rounded = train.density != 1 and layout.parameters > EXACT_STATE_UP_TO
    return Coding(density=train.density, rounds_state=is_rounded)


def _augmentation(dataset: Dataset, train: TrainSection) -> Augmentation | None:
    if not (train.crop or train.flip):
        return None
    shape = dataset.sample[INPUT].shape[1:] if INPUT in dataset.sample else ()
    if len(shape) not in (2, 3):
        raise InputError("[train] crop and flip are for images, and this data is not. Remove them.")
    if LABEL in dataset.sample and dataset.sample[LABEL].ndim > 2:
        raise InputError("[train] crop and flip would not move these labels' pixels. Remove them.")
    channels_first = len(shape) == 3 and not AsImage(shape).channels_last
    side = min(shape[channels_first : channels_first + 2])
    if train.crop >= side:
        raise InputError(
            f"[train] crop is the padding, and these images have {side} pixels. Try 4."
        )
    return Augmentation(crop=train.crop, flip=train.flip, height_axis=1 if channels_first else 0)


@contextmanager
def _local_errors(dataset: Dataset) -> Iterator[None]:
    try:
        yield
    except (MemoryError, TooLittleMemoryError):
        context = " or [data] context" if dataset.source.context else ""
        raise InputError(
            "This machine has too little memory to try the model on one batch. "
            f"Lower [train] batch_size{context}, or use a smaller model."
        ) from None
    except TaskError as error:
        raise InputError(f"A trial run of the job failed. {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part) for part in (error.title, *first["loc"]))
        raise InputError(
            f"The job is over a limit ({place}: {first['msg']}). Use a smaller model or batch."
        ) from None
