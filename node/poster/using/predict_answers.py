"""Turn a model's outputs into the cells of predictions, and score them against any labels."""

from typing import Literal

import numpy as np

from market.compute.program.tensors import Array, Arrays
from market.compute.training.columns import IGNORED_LABEL
from market.compute.training.metrics import Labels, Tally
from market.compute.training.programs import HITS, LOSS, PREDICTED, SCORES
from node.poster.records.predictor import LossName
from node.poster.using.predict_folder import Preprocessing
from node.poster.using.predict_request import Cell

_Meaning = Literal["classes", "switches", "numbers"]
"""Outputs are scores of which the highest wins, scores that are each a yes or no, or numbers."""


class Answers:
    """This reads a model's outputs. One example's output has `shape`."""

    def __init__(self, about: Preprocessing, loss: LossName | None, shape: tuple[int, ...]) -> None:
        self._meaning = _meaning(about, loss, shape)
        self._has_loss = loss != "custom" and not about.class_weights
        self._choices = shape[-1] if self._meaning == "classes" else 2
        self._count = int(np.prod(shape[:-1] if self._meaning == "classes" else shape))
        """An example has this many predictions."""
        named = (about.classes or ())[: self._choices]
        self._classes = [*named, *map(str, range(len(named), self._choices))]
        labels: Labels = (
            "switches" if self._meaning == "switches" and self._count > 1 else "classes"
        )
        self._tally = Tally(
            "quantities" if self._meaning == "numbers" else labels, (), IGNORED_LABEL
        )
        self.scored = 0

    @property
    def header(self) -> list[str]:
        if self._count > 1:
            kinds = ["prediction"] + ["probability"] * (self._meaning == "switches")
            return [f"{kind}_{number}" for kind in kinds for number in range(self._count)]
        classes = () if self._meaning == "numbers" else self._classes
        return ["prediction", *(f"probability_{name}" for name in classes)]

    def cells(self, outputs: Array) -> list[list[Cell]]:
        if self._meaning == "numbers":
            return _rounded(outputs.reshape(len(outputs), -1))
        logs = self._log_probabilities(outputs)
        names: list[list[Cell]] = [[self._classes[n] for n in row] for row in logs.argmax(-1)]
        if self._count > 1 and self._meaning == "classes":
            return names
        chances = _rounded(np.exp(logs[:, 0] if self._count == 1 else logs[..., 1]))
        return [first + rest for first, rest in zip(names, chances, strict=True)]

    def score(self, outputs: Array, labels: Array) -> None:
        """Add a batch to the score, but for examples with a label that fits no output."""
        labels = labels.reshape(len(labels), -1).astype(np.float64)
        if labels.shape[1] != self._count:
            return
        fits = np.isfinite(labels)
        if self._meaning != "numbers":
            fits &= (labels >= 0) & (labels <= self._choices - 1)
        is_known = (fits | (labels == IGNORED_LABEL)).all(1) & fits.any(1)
        if is_known.any():
            measure = self._distances if self._meaning == "numbers" else self._choices_made
            found, true = measure(outputs[is_known], labels[is_known])
            self._tally.add(found, true, int(fits[is_known].sum()))
            self.scored += int(is_known.sum())

    @property
    def metrics(self) -> dict[str, float]:
        """Return the metrics. They leave out a loss that is weighted or is the user's own."""
        found = self._tally.metrics() if self.scored else {}
        return {name: value for name, value in found.items() if name != "loss" or self._has_loss}

    def _distances(self, outputs: Array, true: Array) -> tuple[Arrays, Array]:
        predicted = outputs.reshape(true.shape)
        return {LOSS: np.square(predicted - true).mean(), PREDICTED: predicted}, true

    def _choices_made(self, outputs: Array, labels: Array) -> tuple[Arrays, Array]:
        logs, true = self._log_probabilities(outputs), labels.round().astype(np.int64)
        is_scored, predicted = true != IGNORED_LABEL, logs.argmax(-1)
        if self._meaning == "switches":
            losses = -labels * logs[..., 1] - (1 - labels) * logs[..., 0]
        else:
            losses = -np.take_along_axis(logs, np.maximum(true, 0)[..., None], -1)[..., 0]
        hits = np.array([(predicted == true).sum(), is_scored.sum()])
        found = {LOSS: losses[is_scored].mean(), HITS: hits}
        if self._count == 1:
            return found | {PREDICTED: predicted[:, 0], SCORES: logs[:, 0]}, true[:, 0]
        if self._meaning == "switches":
            found |= {PREDICTED: predicted == 1, SCORES: logs[..., 1]}
        return found, true

    def _log_probabilities(self, outputs: Array) -> Array:
        """Return an array of shape (examples, predictions, classes)."""
        scores = outputs.astype(np.float64).reshape(len(outputs), self._count, -1)
        if self._meaning == "switches":
            scores = np.concatenate([np.zeros_like(scores), scores], -1)
        logs: Array = scores - np.logaddexp.reduce(scores, -1, keepdims=True)
        return logs


def _meaning(about: Preprocessing, loss: LossName | None, shape: tuple[int, ...]) -> _Meaning:
    """Tell what the outputs mean from the loss, or else from the labels' type and shape."""
    label = about.label
    if loss == "bce":
        return "switches"
    if loss == "mse" or label is None or label.dtype != "int64":
        return "numbers"
    if shape[:-1] == label.shape and shape[-1:] > (1,):
        return "classes"
    is_binary = len(about.classes or "ab") == 2 and np.prod(shape) == label.size
    return "switches" if loss is None and is_binary else "numbers"


def _rounded(values: Array) -> list[list[Cell]]:
    """Give each number no more digits than a float32 has."""
    cells: list[list[Cell]] = values.astype(np.float32).astype(str).astype(float).tolist()
    return cells
