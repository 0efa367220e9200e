"""Turns examples back into words, so that a poster sees what the readers made of the data."""

from dataclasses import dataclass

import numpy as np

from market.compute.program.tensors import Array
from market.compute.training.columns import INPUT, LABEL, MASK, TOKENS
from node.poster.data.examples import Examples
from node.poster.records.prepared import Description, LearningTask

_SHOWN_VALUES = 8
_SHOWN_CHARACTERS = 240


@dataclass(frozen=True, eq=False, kw_only=True)
class Described(Examples):
    """These rows come with their description, since one of them may hold several examples."""

    examples: int
    example: dict[str, str]
    real_share: float


def count_examples(rows: Examples) -> int:
    return rows.examples if isinstance(rows, Described) else rows.count


def describe(source: Examples, held_out: Examples, task: LearningTask, classes: int) -> Description:
    """Describe a job. `classes` counts its classes, and is 0 if the labels are quantities."""
    names = None if task == "regression" else source.classes
    if task == "classification" and classes and not names:
        names = tuple(map(str, range(classes)))
    given = source if isinstance(source, Described) else None
    return Description(
        task=task,
        classes=names,
        features=source.features,
        left_out=dict(source.left_out),
        decisions=dict(source.decisions),
        held_out=count_examples(held_out),
        context=source.context,
        truncated=source.truncated + held_out.truncated,
        real_tokens=given and round(given.real_share, 3),
        example={k: _shortened(v) for k, v in given.example.items()}
        if given
        else _first_example(source),
    )


def task_of(source: Examples, loss: object) -> LearningTask:
    if not isinstance(loss, str):
        return "custom"
    if source.has(TOKENS):
        return "language-model"
    return "regression" if loss == "mse" else "classification"


def _shortened(text: str) -> str:
    """A long text loses its middle, since its ends show the special tokens and any cut."""
    end = _SHOWN_CHARACTERS // 2
    return text if len(text) <= 2 * end else f"{text[:end]} ... {text[-end:]}"


def _first_example(source: Examples) -> dict[str, str]:
    row = {name: np.asarray(rows[0]) for name, rows in next(source.blocks()).items()}
    label, example = row.pop(LABEL, None), {}
    if source.decode:
        tokens = row[TOKENS] if TOKENS in row else row[INPUT][row[MASK]]
        example["input"] = _shortened(source.decode(tokens.tolist()))
    elif source.features:
        pairs = zip(source.features[:_SHOWN_VALUES], row[INPUT], strict=False)
        cells = [f"{name}: {_number(value)}" for name, value in pairs]
        example["input"] = _listed(cells, len(source.features))
    else:
        example |= {"input" if name == INPUT else name: _array(part) for name, part in row.items()}
    if label is not None:
        is_named = source.classes and not label.ndim
        example["label"] = (source.classes or ())[int(label)] if is_named else _array(label)
    return example


def _array(values: Array) -> str:
    if not values.ndim:
        return _number(values.flat[0])
    first = [_number(value) for value in values.flat[:_SHOWN_VALUES]]
    return f"{values.dtype}{list(values.shape)}: {_listed(first, values.size)}"


def _number(value: np.generic) -> str:
    return str(value).removesuffix(".0")


def _listed(first: list[str], count: int) -> str:
    return ", ".join(first) + (", ..." if count > len(first) else "")
