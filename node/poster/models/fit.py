"""Try a model on its data, so that a mismatch gets a plain error before any money moves."""

import math
import re
from collections.abc import Mapping
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from market.base.errors import InputError
from market.compute.program.tensors import Arrays
from market.compute.training.batches import cut
from market.compute.training.columns import LABEL
from market.compute.training.metrics import BASELINE, USUAL_METRICS
from market.compute.training.plan import MODEL_PREFIX
from node.poster.models.capture import is_shared, named_tensors
from node.poster.models.dataset import Dataset
from node.poster.models.functional import dtype_name
from node.poster.models.measuring import logits
from node.poster.models.model import Metric
from node.poster.models.objective import Objective
from node.poster.usercode import user_errors

_MOST_TRIED_BATCHES = 8


def check_fit(objective: Objective, dataset: Dataset, batch_size: int) -> tuple[Any, Any]:
    """Refuse a model that does not fit its data. Return its output and labels for one batch."""
    _check_precision(objective)
    batch = dataset.batch(batch_size)
    spare = islice(cut(dataset.sample, batch_size), 1, _MOST_TRIED_BATCHES)
    shapes = " and ".join(str(array.shape) for name, array in batch.items() if name != LABEL)
    doing, fix = f"Running the model on a batch of shape {shapes}", _fix_for(objective)

    def predict(rows: Arrays) -> tuple[Any, Any]:
        with user_errors(doing, fix):
            return objective.predict(*map(torch.tensor, dataset.batch(batch_size, rows).values()))

    with torch.no_grad():
        objective.eval()
        named = named_tensors(objective)
        plain = {name: t for name, t in named.items() if not (is_lazy(t) or t.is_sparse)}
        before = {name: t.clone() for name, t in plain.items() if not is_shared(t)}
        output, y = predict(batch)
        if isinstance(objective.loss, str):
            _check_output(objective.loss, logits(output), y, dataset)
        losses = [_loss(objective, output, y)]
        after_one = {name: t.clone() for name, t in _changed(objective, before).items()}
        # An index that is outside an embedding would otherwise fail on a miner, mid-job.
        extremes = list(cut(dataset.extremes, batch_size)) if dataset.extremes else []
        losses += [_loss(objective, *predict(rows)) for rows in extremes]
        # A batch may have no scored label, and a mean over none is NaN.
        tried = chain(losses, (_loss(objective, *predict(rows)) for rows in spare))
        if not any(map(math.isfinite, tried)):
            raise InputError(
                "The loss is not finite before any training. Check the model, the loss and that "
                "some labels are scored, or set [data] normalize = true."
            )
        if after_one:
            _loss(objective, *predict(batch))
            # Restore the tensors that every call changes, but not those that the first call set up.
            for name, tensor in _changed(objective, after_one).items():
                if tensor.shape == before[name].shape:
                    tensor.copy_(before[name])
    return output, y


def check_metrics(metrics: Mapping[str, Metric], output: Any, y: Any) -> None:
    for name, metric in metrics.items():
        if not re.fullmatch(r"\w{1,40}", name) or name.removeprefix(BASELINE) in USUAL_METRICS:
            raise InputError(
                f"A metric cannot be named {name!r:.50}. Use up to 40 letters, digits and "
                f"underscores, and none of the job's own names: {', '.join(USUAL_METRICS)}."
            )
        with user_errors(f"Computing the metric {name}", "It is called as f(output, labels)."):
            value = metric(output, y)
        if not isinstance(value, Tensor):
            raise InputError(
                f"The metric {name} returns a {type(value).__name__}. It is traced like the loss, "
                "so compute it with torch, and return a tensor with no .item() or .numpy()."
            )


def _changed(module: nn.Module, copies: dict[str, Tensor]) -> dict[str, Tensor]:
    named = named_tensors(module)
    return {name: named[name] for name in copies if not torch.equal(named[name], copies[name])}


def _check_precision(objective: Objective) -> None:
    for name, weight in objective.named_parameters():
        if weight.requires_grad and weight.dtype != torch.float32:
            raise InputError(
                f"The model's weight {name.removeprefix(MODEL_PREFIX)!r} is "
                f"{dtype_name(weight)}, not float32, which is all that miners train. Convert it "
                "with module.float(), and remove any cast to another precision from forward."
            )


def _fix_for(objective: Objective) -> str:
    for name, tensor in named_tensors(objective).items():
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            return (
                f"The data is float32 and {name.removeprefix(MODEL_PREFIX)!r} is "
                f"{dtype_name(tensor)}. Convert the model with module.float(), or make it fit the "
                "data."
            )
    return "Make the model fit the data."


def _loss(objective: Objective, output: object, y: object) -> float:
    with user_errors("Computing the loss", "It is called as loss(output, labels)."):
        value = objective.compute_loss(output, y)
    if not isinstance(value, Tensor) or value.shape != () or not value.is_floating_point():
        if y is None and objective.loss is None:
            raise InputError("The examples have no labels. Add them, or give a loss(output).")
        raise InputError("The loss must return one number, as a tensor. End it with .mean().")
    return float(value)


def _check_output(loss: str, output: object, y: Tensor | None, dataset: Dataset) -> None:
    has_labels = LABEL in dataset.sample
    if y is None or (loss == "cross_entropy" and not dataset.is_categorical and not has_labels):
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
