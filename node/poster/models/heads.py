"""Fit a Hugging Face classifier's last layer, and the names of its outputs, to a job's labels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from market.compute.program.tensors import Arrays
from market.compute.training.columns import LABEL
from node.poster.data.examples import Examples
from node.poster.models.dataset import Dataset
from node.poster.models.model import Loss


def in_head_order(examples: Examples, config: Any) -> Examples:
    """Renumber the classes so that those which the model already has keep their outputs."""
    if not examples.classes:
        return examples
    outputs = [str(name) for _, name in sorted(config.id2label.items())]
    # A single output scores the second of two classes.
    order = class_order(examples.classes, ["", *outputs] if len(outputs) == 1 else outputs)
    if order == examples.classes:
        return examples
    numbers = np.array([order.index(name) for name in examples.classes], np.int64)

    def blocks() -> Iterator[Arrays]:
        return (block | {LABEL: numbers[block[LABEL]]} for block in examples.blocks())

    return replace(examples, blocks=blocks, classes=order)


def describe_outputs(config: Any, dataset: Dataset, loss: Loss, label: str) -> None:
    """Name the model's outputs in its config, and say there how to turn them into scores."""
    names = dataset.source.classes or (label,)
    if loss == "bce":
        names, problem = names[-1:], "multi_label_classification"
    else:
        problem = "single_label_classification" if dataset.source.classes else "regression"
    config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in enumerate(names)}
    config.problem_type = problem


def reading_of_outputs(config: Any) -> tuple[object, ...]:
    """Return what a pipeline takes from a config to name and scale a classifier's outputs."""
    usual = "single_label" if config.num_labels > 1 else "multi_label"
    return dict(config.id2label), config.problem_type or f"{usual}_classification"


def class_order(classes: tuple[str, ...], outputs: Sequence[str]) -> tuple[str, ...]:
    """Put each class where `outputs` names it, in any letter case, and the rest in the gaps."""
    if len(classes) != len(outputs):
        return classes
    unplaced, placed = dict.fromkeys(classes), {}
    for spelling in (str, str.casefold):
        by_spelling = {spelling(name): name for name in unplaced}
        for number, output in enumerate(outputs):
            if number not in placed and spelling(output) in by_spelling:
                placed[number] = by_spelling.pop(spelling(output))
                del unplaced[placed[number]]
    rest = iter(unplaced)
    return tuple(placed.get(number) or next(rest) for number in range(len(outputs)))
