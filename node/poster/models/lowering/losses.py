"""Lower the loss functions."""

from market.compute.program.building.functions import absolute, clamp, exp, log, log1p, power
from market.compute.program.building.indexing import take, take_along
from market.compute.program.building.layers import cross_entropy, log_softmax
from market.compute.program.building.tensor import Tensor, where
from market.compute.program.primitives import FLOAT, INTEGER
from node.poster.models.lowering.activations import log_sigmoid
from node.poster.models.lowering.arithmetic import xlogy
from node.poster.models.lowering.rules import Call, Rules

rule = Rules()
_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _weighted(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else x * weight


def _huber(error: Tensor, delta: float) -> Tensor:
    size = absolute(error)
    return where(size < delta, power(error, 2) * 0.5, (size - 0.5 * delta) * delta)


rule.plain("mse_loss", lambda x, target, way: _reduced(power(x - target, 2), way))
rule.plain("l1_loss", lambda x, target, way: _reduced(absolute(x - target), way))
rule.plain("huber_loss", lambda x, target, way, delta: _reduced(_huber(x - target, delta), way))


@rule("smooth_l1_loss")
def _smooth_l1(_: Call, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    return _reduced(_huber(x - target, beta) / beta if beta else absolute(x - target), reduction)


@rule("kl_div")
def _kl_div(_: Call, x: Tensor, target: Tensor, reduction: int, is_log: bool) -> Tensor:
    losses = exp(target) * (target - x) if is_log else xlogy(target, target) - target * x
    return _reduced(losses, reduction)


@rule("binary_cross_entropy")
def _binary(_: Call, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    of_yes, of_no = log(x), log1p(-x)
    losses = (target - 1) * clamp(of_no, -100.0) - target * clamp(of_yes, -100.0)
    losses = losses.with_gradient(
        [x, target], lambda g: [g * (x - target) / clamp((1 - x) * x, 1e-12), g * (of_no - of_yes)]
    )
    return _reduced(_weighted(losses, weight), reduction)


@rule("binary_cross_entropy_with_logits")
def _binary_with_logits(
    _: Call, x: Tensor, target: Tensor, weight: Tensor | None, of_yes: Tensor | None, reduction: int
) -> Tensor:
    stress = None if of_yes is None else (of_yes - 1) * target + 1
    losses = (1 - target) * x - _weighted(log_sigmoid(x), stress)
    return _reduced(_weighted(losses, weight), reduction)


def _classes_last(x: Tensor) -> Tensor:
    return x.move_axis(1, -1) if x.ndim > 1 else x


def _labels(target: Tensor, scores: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """Return the labels, with class 0 for those that are ignored, and which ones those are."""
    labels = target.to(INTEGER).reshape(scores.shape[:-1])
    return where(labels.equals(ignored), 0, labels), labels.equals(ignored)


def _over_labels(
    losses: Tensor, weights: Tensor | None, is_ignored: Tensor, reduction: int
) -> Tensor:
    """Reduce the losses of the scored labels. A mean over none is NaN, with no gradient."""
    losses = where(is_ignored, 0.0, losses)
    if reduction != _MEAN:
        return _reduced(losses, reduction)
    return (
        losses.sum() / (~is_ignored if weights is None else where(is_ignored, 0.0, weights)).sum()
    )


@rule("nll_loss_nd")
def _nll(
    _: Call, x: Tensor, target: Tensor, by_class: Tensor | None, reduction: int, ignored: int
) -> Tensor:
    scores = _classes_last(x)
    labels, is_ignored = _labels(target, scores, ignored)
    weights = None if by_class is None else take(by_class, [labels])
    losses = -take_along(scores, -1, labels[..., None])[..., 0]
    return _over_labels(_weighted(losses, weights), weights, is_ignored, reduction)


@rule("cross_entropy_loss")
def _cross_entropy(
    _: Call,
    x: Tensor,
    target: Tensor,
    by_class: Tensor | None,
    reduction: int,
    ignored: int,
    smoothing: float,
) -> Tensor:
    scores = _classes_last(x)
    even = smoothing / scores.shape[-1]
    if target.type == FLOAT:
        chances = _weighted(_classes_last(target) * (1 - smoothing) + even, by_class)
        return _reduced(-(log_softmax(scores, -1) * chances).sum(-1), reduction)
    labels, is_ignored = _labels(target, scores, ignored)
    weights = None if by_class is None else take(by_class, [labels])
    losses = _weighted(cross_entropy(scores, labels), weights)
    if smoothing:
        spread = _weighted(log_softmax(scores, -1), by_class).sum(-1)[..., 0]
        losses = losses * (1 - smoothing) - spread * even
    return _over_labels(losses, weights, is_ignored, reduction)
