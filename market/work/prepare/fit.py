"""Tries a model on its data, so that a misfit gets a plain error before any money moves."""

import math

import torch
from torch import Tensor

from market.errors import InputError
from market.work.batches import cut
from market.work.examples import LABEL
from market.work.prepare.dataset import Dataset
from market.work.prepare.objective import Objective, logits
from market.work.tensors import Arrays
from market.work.usercode import user_errors


def check_fit(objective: Objective, dataset: Dataset, batch_size: int) -> bool:
    """Returns whether the model predicts classes, and so has an accuracy."""
    batch = dataset.batch(batch_size)
    shapes = " and ".join(str(array.shape) for name, array in batch.items() if name != LABEL)
    doing, fix = f"Running the model on a batch of shape {shapes}", "Make the model fit the data."
    with torch.no_grad():
        objective.eval()
        with user_errors(doing, fix):
            output, y = objective.predict(*_tensors(batch))
        if isinstance(objective.loss, str):
            _check_output(objective.loss, logits(output), y, dataset)
        _check_loss(objective, output, y)
        # An index that is outside an embedding would otherwise fail on a miner, mid-job.
        for rows in cut(dataset.extremes, batch_size) if dataset.extremes else ():
            with user_errors(doing, fix):
                extreme = objective.predict(*_tensors(dataset.batch(batch_size, rows)))
            _loss(objective, *extreme)
    return objective.predicts_classes(output, y)


def _tensors(batch: Arrays) -> list[Tensor]:
    return [torch.tensor(array) for array in batch.values()]


def _loss(objective: Objective, output: object, y: object) -> object:
    with user_errors("Computing the loss", "It is called as loss(output, labels)."):
        return objective.judge(output, y)


def _check_loss(objective: Objective, output: object, y: object) -> None:
    value = _loss(objective, output, y)
    if not isinstance(value, Tensor) or value.shape != () or not value.is_floating_point():
        raise InputError("The loss must return one number, as a tensor. End it with .mean().")
    if not math.isfinite(value):
        raise InputError(
            "The loss is not finite before any training. Check the model and the loss, "
            "or set [data] normalize = true."
        )


def _check_output(loss: str, output: object, y: Tensor | None, dataset: Dataset) -> None:
    if y is None:
        raise InputError(f"The examples have no labels, which {loss} needs. Add them.")
    if not isinstance(output, Tensor):
        raise InputError(
            f"The model returns a {type(output).__name__}, but {loss} needs one tensor. "
            'Return just that, or write your own loss = "model.py:loss".'
        )
    shape, wanted = tuple(output.shape), tuple(y.shape)
    if loss == "cross_entropy":
        if y.dtype != torch.int64:
            raise InputError('cross_entropy needs class numbers as labels. For others, use "mse".')
        classes = dataset.classes
        fits = shape[:-1] == wanted and shape[-1:] >= (classes,)
        wanted, labels = (*wanted, classes), f"labels 0 to {classes - 1}"
    else:
        fits = [size for size in shape if size != 1] == [size for size in wanted if size != 1]
        labels = "these labels"
    if loss == "bce" and dataset.is_categorical and dataset.classes > 2:
        raise InputError(
            f'bce needs two classes, and the data has {dataset.classes}. Use "cross_entropy".'
        )
    if not fits:
        raise InputError(
            f"The model's output has shape {shape}, but {loss} on {labels} needs {wanted}. "
            "Change the model's last layer, or the loss."
        )
