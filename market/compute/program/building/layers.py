"""Define the norms, the softmax, attention and the cross-entropy, each with a short gradient."""

import math
from collections.abc import Callable
from typing import NamedTuple

from market.compute.program.building.builder import Builder
from market.compute.program.building.functions import exp, log, rsqrt
from market.compute.program.building.indexing import take_along
from market.compute.program.building.products import dot_rows, mix_rows
from market.compute.program.building.tensor import Axes, Operand, Tensor, iota, where
from market.compute.program.primitives import BOOL, FLOAT


class Standardized(NamedTuple):
    """Only `result` has a gradient."""

    result: Tensor
    mean: Tensor
    variance: Tensor


def standardize(x: Tensor, axes: Axes, eps: float) -> Standardized:
    """Bring `x` to a mean of 0 and a variance of 1 across `axes`, as layer and batch norms do."""
    plain = x.detach()
    mean = plain.mean(axes)
    centred = plain - mean
    variance = (centred * centred).mean(axes)
    scale = rsqrt(variance + eps)
    result = centred * scale

    def backward(g: Tensor) -> list[Tensor]:
        along = g * result
        g.unit(axes), along.unit(axes)  # Asked for together, they take one pass.
        return [(g - g.mean(axes) - result * along.mean(axes)) * scale]

    return Standardized(result.with_gradient([x], backward), mean, variance)


def rms_norm(x: Tensor, axes: Axes, eps: float) -> Tensor:
    plain = x.detach()
    scale = rsqrt((plain * plain).mean(axes) + eps)
    result = plain * scale
    return result.with_gradient([x], lambda g: [(g - result * (g * result).mean(axes)) * scale])


def softmax(x: Tensor, axis: int, *, may_be_masked: bool = False) -> Tensor:
    """If `may_be_masked`, a row that is all minus infinity gives zeros, and not NaN."""
    plain = x.detach()
    largest = plain.max(axis)
    if may_be_masked:
        largest = where(largest.equals(-math.inf), 0.0, largest)
    weights = exp(plain - largest)
    total = weights.sum(axis, unit=1.0)
    result = weights * (1 / (where(total.equals(0), 1.0, total) if may_be_masked else total))
    return result.with_gradient([x], lambda g: [result * (g - (g * result).sum(axis))])


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x.detach() - x.detach().max(axis)
    result = shifted - log(exp(shifted).sum(axis, unit=1.0))
    return result.with_gradient([x], lambda g: [g - exp(result) * g.sum(axis)])


def cross_entropy(scores: Tensor, labels: Tensor) -> Tensor:
    """Return the loss of each label, given scores with one more axis at the end.

    A label that is no class has the loss NaN, and no gradient once `where` has replaced that.
    """
    plain, chosen = scores.detach(), labels[..., None]
    largest = plain.max(-1)
    weights = exp(plain - largest)
    total = weights.sum(-1, unit=1.0)
    losses = log(total) - (take_along(plain, -1, chosen) - largest)

    def backward(g: Tensor) -> list[Tensor]:
        is_label = iota(g.builder, scores.shape[-1]).to(FLOAT).equals(chosen.to(FLOAT))
        return [(weights * (1 / total) - is_label) * g]

    return losses.with_gradient([scores], backward)[..., 0]


def causal_mask(builder: Builder, queries: int, keys: int, past: Operand = 0) -> Tensor:
    """Return whether each query may see each key, where `past` keys come before the first query."""
    return iota(builder, keys) < iota(builder, queries, 1) + past + 1


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    drop: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Attend as `scaled_dot_product_attention` does. `drop` is the dropout of its weights.

    Finite keys and values that the mask hides change no bit of the result.
    """
    scores = dot_rows(query, key) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.type == BOOL else scores + mask
    weights = softmax(scores, -1, may_be_masked=mask is not None)
    return mix_rows(drop(weights) if drop else weights, value)
