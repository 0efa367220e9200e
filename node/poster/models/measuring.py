"""Choose what a job's scoring program gives beside its loss, and compute that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from market.compute.training.columns import LABEL, TOKENS
from market.compute.training.metrics import Labels
from market.compute.training.programs import HITS, OWN_METRIC, PREDICTED, SCORES
from node.poster.models.dataset import Dataset
from node.poster.models.model import Loss, Metric, Model

MOST_RANKED_CLASSES = 100
"""An AUC keeps a score for each row and class, so a job with more classes has none."""
_DISTANCES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)


def logits(output: Any) -> Any:
    """Unwrap the logits of a Hugging Face model. Any other output is returned as it is."""
    return getattr(output, "logits", output)


@dataclass(frozen=True)
class Measures:
    """Each function takes a batch's output and labels. Its key names the program's output."""

    labels: Labels | None
    functions: Mapping[str, Callable[[Any, Any], Tensor]]


def choose_measures(
    model: Model, dataset: Dataset, output: Any, y: Any, ignored_label: int
) -> Measures:
    """Choose from one batch's `output` and labels, and from what the task says that these are."""
    functions = {OWN_METRIC + name: _as_float(metric) for name, metric in model.metrics.items()}
    stated = model.labels or ("tokens" if TOKENS in dataset.sample else None)
    loss = "mse" if isinstance(model.loss, _DISTANCES) else model.loss

    def predicted(output: Any, y: Tensor) -> Tensor:
        scores: Tensor = logits(output)
        if loss == "mse":
            return scores.reshape(y.shape)
        return (scores > 0).reshape(y.shape) if loss == "bce" else scores.argmax(-1)

    def hits(output: Any, y: Tensor) -> Tensor:
        is_scored = y != ignored_label
        return torch.stack([((predicted(output, y) == y) & is_scored).sum(), is_scored.sum()])

    def scores(output: Any, y: Tensor) -> Tensor:
        found: Tensor = logits(output)
        if loss != "bce":
            return found.log_softmax(-1)
        found = found.reshape(y.shape)
        return found if y.ndim > 1 else torch.stack([-found, found], 1)

    if stated == "pairs":
        return Measures(stated, {HITS: loss.hits, **functions})  # type: ignore[union-attr]
    if loss == "mse" and y.ndim <= 2 and logits(output).numel() == y.numel():
        return Measures("quantities", {PREDICTED: predicted, **functions})
    if not (stated or LABEL in dataset.sample) or not _predicts_classes(loss, logits(output), y):
        return Measures(None, functions)
    functions[HITS] = hits
    if stated == "tokens":
        return Measures(stated if loss == "cross_entropy" else None, functions)
    labels = stated or ("classes" if y.ndim == 1 else None)
    if loss == "bce" and y.ndim == 2:
        labels = "switches"
    if labels:
        functions[PREDICTED] = predicted
    if labels == "switches" or (y.ndim == 1 and logits(output)[0].numel() <= MOST_RANKED_CLASSES):
        functions[SCORES] = scores
    return Measures(labels, functions)


def _as_float(metric: Metric) -> Callable[[Any, Any], Tensor]:
    return lambda output, y: metric(output, y).float().mean()


def _predicts_classes(loss: Loss, scores: Any, y: Any) -> bool:
    if not (isinstance(scores, Tensor) and isinstance(y, Tensor) and y.dtype == torch.int64):
        return False
    # A model that computes its own loss over a sequence may shift the labels first.
    is_aligned = loss is not None or y.ndim == 1
    is_one_of_many = scores.shape[:-1] == y.shape and scores.shape[-1:] > (1,)
    return loss == "bce" or (is_aligned and is_one_of_many and loss != "mse")
