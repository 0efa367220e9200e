"""Turn a job's `class_weights` into a weight for each of the model's outputs."""

from collections.abc import Mapping

import numpy as np

from market.base.errors import InputError
from market.compute.program.tensors import Array
from market.compute.training.columns import LABEL
from node.poster.data.faults import quote, quote_all
from node.poster.data.names import matches
from node.poster.models.dataset import Dataset
from node.poster.models.model import Model


def class_weights(
    stated: str | Mapping[str, float] | None, model: Model, dataset: Dataset
) -> Array | None:
    """Return the weights. Balanced ones make each class of the training rows count equally."""
    if stated is None:
        return None
    has_classes = LABEL in dataset.sample and dataset.is_categorical
    if not (
        has_classes and model.loss in ("cross_entropy", "bce") and model.labels in (None, "tags")
    ):
        raise InputError(
            "[model] class_weights is for classes, with the loss cross_entropy or bce. Remove it."
        )
    weights = np.ones(max(dataset.classes, 2), np.float32)
    if isinstance(stated, str):
        labels = dataset.sample[LABEL]
        counts = np.bincount(labels[labels >= 0], minlength=len(weights))
        weights[counts > 0] = counts.sum() / (np.count_nonzero(counts) * counts[counts > 0])
        return weights
    names = dataset.source.classes or tuple(map(str, range(len(weights))))
    for name, weight in stated.items():
        if len(found := matches(name, names)) != 1:
            raise InputError(
                f"[model] class_weights has {quote(name)}, and the classes are {quote_all(names)}. "
                "Use one of those."
            )
        weights[found[0]] = weight
    return weights
