"""Work out a job's held-out metrics, each beside what a model that ignores its input would get."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from market.compute.program.tensors import Array, Arrays
from market.compute.training.programs import HITS, LOSS, OWN_METRIC, PREDICTED, SCORES

Labels = Literal["classes", "switches", "tags", "quantities", "tokens", "pairs"]
"""This says what a job's labels are. Each of `switches` is on or off, whatever the others are."""
USUAL_METRICS = ("loss", "accuracy", "majority", "f1", "auc", "mae", "perplexity")
BASELINE = "baseline_"

_LARGEST_EXPONENT = 700


class Tally:
    """This gathers what a scoring program gives for each batch."""

    def __init__(self, labels: Labels | None, tags: Sequence[str], ignored_label: int) -> None:
        self.rows = 0
        self._labels, self._tags, self._ignored = labels, tags, ignored_label
        self._sums: dict[str, float] = {}
        self._hits: Array = np.zeros(2, np.int64)
        self._answers = Counter[int]()
        self._kept: dict[str, list[Array]] = {PREDICTED: [], SCORES: []}
        self._targets: list[Array] = []

    def add(self, found: Arrays, targets: Array | None, rows: int) -> None:
        self.rows += rows
        for name, value in found.items():
            if name == LOSS or name.startswith(OWN_METRIC):
                self._sums[name] = self._sums.get(name, 0) + value.item() * rows
            elif name in self._kept:
                self._kept[name].append(value.copy())
        if HITS in found:
            self._hits += found[HITS]
        if targets is not None and HITS in found and self._labels != "pairs":
            self._answers.update(targets[targets != self._ignored].tolist())
        if targets is not None and PREDICTED in found:
            self._targets.append(targets)

    @property
    def loss(self) -> float:
        return self._sums[LOSS] / self.rows

    def metrics(self) -> dict[str, float]:
        """Return the metrics that these rows define. An AUC, for one, needs two classes."""
        found = {"loss": self.loss, **self._accuracy(), **self._of_the_task()}
        for name, total in self._sums.items():
            if name != LOSS:
                found[name.removeprefix(OWN_METRIC)] = total / self.rows
        return {name: float(value) for name, value in found.items() if math.isfinite(value)}

    def _accuracy(self) -> dict[str, float]:
        right, labels = self._hits.tolist()
        if not labels:
            return {}
        majority = max(self._answers.values()) / labels if self._answers else 0.5
        return {"accuracy": right / labels, "majority": majority}

    def _of_the_task(self) -> dict[str, float]:
        if self._labels == "tokens" and self._answers:
            shares = np.array(list(self._answers.values())) / self._answers.total()
            losses = self.loss, -float(shares @ np.log(shares))
            return _pair("perplexity", *(math.exp(min(x, _LARGEST_EXPONENT)) for x in losses))
        if not self._targets:
            return {}
        true, predicted = np.concatenate(self._targets), np.concatenate(self._kept[PREDICTED])
        if self._labels == "quantities":
            errors = (abs(true - np.float64(1) * each) for each in (predicted, np.median(true, 0)))
            return _pair("mae", *(each.mean() for each in errors))
        if self._labels == "switches":
            true, scores = true > 0.5, np.concatenate(self._kept[SCORES])
            guesses = predicted, np.broadcast_to(true.mean(0) > 0.5, true.shape)
            f1s = (_f1((true & each).sum(0), true.sum(0), each.sum(0)) for each in guesses)
            return _pair("f1", *f1s) | _auc(true, scores)
        is_scored = true != self._ignored
        if not is_scored.any():
            return {}
        commonest = np.full_like(true, self._answers.most_common(1)[0][0])
        if self._labels == "tags" and any(tag.startswith(("B-", "I-")) for tag in self._tags):
            return _pair("f1", *(self._entity_f1(true, each) for each in (predicted, commonest)))
        f1s = (_class_f1(true[is_scored], each[is_scored]) for each in (predicted, commonest))
        found = _pair("f1", *f1s)
        if self._kept[SCORES]:
            scores = np.concatenate(self._kept[SCORES])[is_scored]
            found |= _auc(true[is_scored, None] == np.arange(scores.shape[1]), scores)
        return found

    def _entity_f1(self, true: Array, predicted: Array) -> float:
        """An entity is right if its kind, its first word and its last word all are."""
        wanted, found = (
            {
                (row, *entity)
                for row, is_scored in enumerate(true != self._ignored)
                for entity in entities([self._tags[tag] for tag in tags[row, is_scored]])
            }
            for tags in (true, predicted)
        )
        return 2 * len(wanted & found) / (len(wanted) + len(found)) if wanted else math.nan


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Yield the kind, start and end of each entity in a sentence's BIO or BIOES tags."""
    kind, start = "", 0
    for place, tag in enumerate([*tags, "O"]):
        part, _, named = tag.partition("-")
        if kind and (named != kind or part in ("B", "S", "U")):
            yield kind, start, place
            kind = ""
        if named and not kind:
            kind, start = named, place
        if kind and part in ("E", "L", "S", "U"):
            yield kind, start, place + 1
            kind = ""


def _pair(name: str, value: float, baseline: float) -> dict[str, float]:
    return {name: value, BASELINE + name: baseline} if math.isfinite(value) else {}


def _class_f1(true: Array, predicted: Array) -> float:
    classes = int(max(true.max(), predicted.max())) + 1
    groups = true[true == predicted], true, predicted
    return _f1(*(np.bincount(each.astype(np.int64), minlength=classes) for each in groups))


def _f1(right: Array, true: Array, predicted: Array) -> float:
    """Average over the classes that occur or are predicted, given each one's three counts."""
    both = true + predicted
    return float(np.mean(2 * right[both > 0] / both[both > 0])) if both.any() else math.nan


def _auc(true: Array, scores: Array) -> dict[str, float]:
    """Average, over the classes, how often one of a class scores above one that is not of it."""
    areas = []
    for is_of_class, column in zip(true.T, scores.T, strict=True):
        own, others = column[is_of_class], np.sort(column[~is_of_class])
        if len(own) and len(others):
            below = sum(others.searchsorted(own, side).sum() for side in ("left", "right")) / 2
            areas.append(below / (len(own) * len(others)))
    return _pair("auc", float(np.mean(areas)), 0.5) if areas else {}
