"""Read the examples of a fine-tuning task: chats, preferences, pairs of texts or tagged words."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from market.base.errors import InputError
from market.compute.training.batches import permutation
from market.settings.jobfile import JobFile, TaskName, TrainSection
from node.poster.data import blaming, conversations
from node.poster.data.describing import Described
from node.poster.data.examples import Format, Reading
from node.poster.data.faults import DataError, quote, quote_all
from node.poster.data.names import fold
from node.poster.data.objects import Fields, convert_all, holds_objects, open_objects, renamed
from node.poster.models.dataset import count_held
from node.poster.models.heads import class_order
from node.poster.models.tuning.sequences import Parts, Sequences, choose_width
from node.poster.models.tuning.tasks import Chat, Tagging, TuningTask, tagged_keys
from node.poster.records.model_folder import SPLIT_ORDER

USUAL_EPOCHS = 3
LEAST_STEPS = 30
_PEEKED = 200
_LEAST_FREE_TEXTS = 10
_FREE_TEXT_SHARE = 0.9
"""Labels of which this share differ from each other are texts to write, and not classes."""
_WIDEST_ROW = 2048
"""Attention costs the square of a row's width, so only one long example makes it wider."""

Held = Callable[[int], int | None]
"""Given the number of examples, this says how many an earlier job held out."""


@dataclass(frozen=True)
class Tuning:
    source: Described
    held_out: Described
    train: TrainSection
    """Its batch counts rows, each of which may hold several examples."""
    most_in_a_row: int


def recognise(job: JobFile, reading: Reading, *, writes_from_text: bool) -> TaskName | None:
    """Return the task that the data shows. A model that `writes_from_text` has an encoder."""
    answering: TaskName = "seq2seq" if writes_from_text else "chat"
    with blaming(job.data.path):
        if bool(reading.text) != bool(reading.label) or not holds_objects(job.data.path, reading):
            return None
        first = [fields for _, fields in islice(open_objects(job.data.path, reading)[1], _PEEKED)]
    if reading.label:
        labels = [fields[fold(reading.label)] for fields in first if fold(reading.label) in fields]
        if any(isinstance(label, list) for label in labels):
            return "token-classification"
        texts = {text for text in labels if isinstance(text, str) and len(text.split()) > 1}
        is_free = len(texts) >= max(_LEAST_FREE_TEXTS, _FREE_TEXT_SHARE * len(labels))
        return answering if is_free and not job.model.loss else None
    if any(map(conversations.has_pair, first)):
        return "preference"
    if any(map(conversations.has_answer, first)):
        return answering
    return "token-classification" if any(map(tagged_keys, first)) else None


def read_tuning(
    job: JobFile,
    train: TrainSection,
    reading: Reading,
    task: TuningTask,
    config: Any,
    held: Held,
    scratch: Path,
) -> Tuning:
    """Tokenize the examples, hold some out unless the job has its own, and lay them out in rows."""
    trained = scored = _read_file(job.data.path, reading, task, scratch)
    truncated, known_tags = task.truncated, set(getattr(task, "tags", ()))
    order = permutation(len(trained.sequences), train.seed, SPLIT_ORDER).tolist()
    train = _with_usual_steps(train, len(order))
    if job.data.eval:
        scored = _read_file(job.data.eval, reading, task, scratch)
        held_out = list(range(len(scored.sequences)))
    else:
        count = held(len(order)) or count_held(len(order), train)
        held_out, order = order[:count], order[count:]
    if len(order) < train.shards:
        raise InputError(
            f"The data has too few examples to train on ({len(order)}, after any are held out) "
            f"to give each of {train.shards} shards one. Lower [train] shards, or add examples."
        )
    classes = _order_tags(task, known_tags, config) if isinstance(task, Tagging) else None
    lengths = [sum(trained.sequences.lengths[number]) for number in order]

    def widen(least: int) -> int:
        most = min(task.limit, _WIDEST_ROW)
        return choose_width(lengths, least, most, train.batch_size, train.shards)

    layout = task.layout([trained.sequences, scored.sequences], widen)
    if len(layout.group(trained.sequences, order[:_PEEKED])) < min(train.shards, _PEEKED):
        layout = replace(layout, is_packed=False)
    groups = layout.group(trained.sequences, order), layout.group(scored.sequences, held_out)
    columns = {"text": reading.text, "label": reading.label}
    preprocessing: dict[str, object] = {"context": task.limit}
    preprocessing |= {"table": columns} if reading.text else {}
    preprocessing |= {"plain_prompts": not task.encoder.has_chats} if isinstance(task, Chat) else {}

    def described(
        file: _File, rows: Sequence[Sequence[int]], count: int, truncated: int
    ) -> Described:
        real = sum(sum(file.sequences.lengths[number]) for row in rows for number in row)
        examples = replace(
            layout.examples(file.sequences, rows),
            classes=classes,
            preprocessing=preprocessing,
            format=file.format,
            left_out=file.left_out,
            truncated=truncated,
        )
        return Described(
            **vars(examples),
            examples=count,
            example=task.show(file.sequences[0]),
            real_share=real / (len(rows) * layout.tokens),
        )

    rows = max(round(train.batch_size * len(groups[0]) / len(order)), 1)
    return Tuning(
        described(trained, groups[0], len(trained.sequences), truncated),
        described(scored, groups[1], len(held_out), task.truncated - truncated),
        train.model_copy(update={"batch_size": rows}),
        max(len(row) for each in groups for row in each),
    )


@dataclass(frozen=True)
class _File:
    sequences: Sequences
    format: Format
    left_out: dict[str, str]


def _read_file(path: Path, reading: Reading, task: TuningTask, scratch: Path) -> _File:
    sequences, unused, emptied = Sequences(scratch), dict[str, str](), 0

    def encode(fields: Fields) -> Parts | None:
        for key in fields.keys() - task.used_keys(fields) if len(unused) < _PEEKED else ():
            unused[key] = "not a part of the format"
        return task.encode(fields)

    with blaming(path):
        if not holds_objects(path, reading):
            raise DataError("This is no file of examples. Give JSON Lines, Parquet or a table.")
        kind, objects = open_objects(path, reading)
        keys = ("tokens", "tags") if isinstance(task, Tagging) else ("instruction", "output")
        objects = renamed(objects, (reading.text, reading.label), keys, reading.ignore)
        for parts in convert_all(objects, encode):
            emptied += parts is None
            if parts is not None:
                sequences.add(parts)
        if not sequences:
            raise DataError(
                f"No example has anything to learn in its first {task.limit:,} tokens. "
                "Raise [data] context, or shorten the prompts."
            )
    left_out = dict(sorted(unused.items()))
    if emptied:
        left_out[f"{emptied:,} examples"] = f"nothing to learn in {task.limit:,} tokens"
    return _File(sequences, kind, left_out)


def _with_usual_steps(train: TrainSection, examples: int) -> TrainSection:
    if train.steps or train.epochs:
        return train
    steps = math.ceil(
        USUAL_EPOCHS * examples / (train.shards * train.batch_size * train.accumulate)
    )
    return train.model_copy(update={"steps": max(steps, LEAST_STEPS)})


def _order_tags(task: Tagging, known: set[str], config: Any) -> tuple[str, ...]:
    """Sort the tags, or number them as the model's head does if it has them all."""
    if unknown := sorted(task.tags.keys() - known):
        raise InputError(
            f"The eval data has tags that the training data lacks: {quote_all(unknown)}. "
            "Spell them alike, or add examples of them."
        )
    if len(known) < 2:
        raise InputError(f"Every word has the tag {quote(min(known))}. Check the column of tags.")
    outputs = [str(name) for _, name in sorted(config.id2label.items())]
    if known <= set(outputs):
        classes = tuple(outputs)
    else:
        by_number = sorted(known, key=lambda tag: (len(tag) * tag.isdecimal(), tag))
        classes = class_order(tuple(by_number), outputs)
    task.outputs = np.array([classes.index(tag) for tag in task.tags])
    return classes
