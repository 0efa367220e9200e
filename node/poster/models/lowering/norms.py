"""Lower the normalising layers."""

import math

import numpy as np

from market.compute.program.building.functions import rsqrt
from market.compute.program.building.layers import rms_norm, standardize
from market.compute.program.building.tensor import Tensor
from node.poster.models.lowering.rules import Call, Rules, along

rule = Rules()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Tensor, *vectors: Tensor | None) -> list[Tensor | None]:
    return [None if vector is None else along(vector, 1, x.ndim) for vector in vectors]


@rule("layer_norm")
def _layer_norm(
    _: Call,
    x: Tensor,
    shape: list[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    _cudnn: bool,
) -> Tensor:
    return _affine(standardize(x, range(-len(shape), 0), eps).result, weight, bias)


@rule("rms_norm")
def _rms_norm(
    call: Call, x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None
) -> Tensor:
    default = float(np.finfo(np.float64 if call.dtype == "float64" else np.float32).eps)
    return _affine(
        rms_norm(x, range(-len(shape), 0), default if eps is None else eps), weight, None
    )


@rule("group_norm")
def _group_norm(
    _: Call,
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    _cudnn: bool,
) -> Tensor:
    grouped = x.reshape((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    result = standardize(grouped, range(2, grouped.ndim), eps).result.reshape(x.shape)
    return _affine(result, *_by_channel(x, weight, bias))


def _with_statistics(
    call: Call,
    axes: list[int],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    is_measured: bool,
    momentum: float,
    eps: float,
    _cudnn: bool,
) -> list[Tensor]:
    """Return the output, and then the new running statistics if the node has them."""
    weight, bias, mean, variance = _by_channel(x, weight, bias, mean, variance)
    if mean is None or variance is None:
        return [_affine(standardize(x, axes, eps).result, weight, bias)]
    if not is_measured:
        scale = _affine(rsqrt(variance.detach() + eps), weight, None)
        return [_affine(x - mean.detach(), scale, bias)]
    found = standardize(x, axes, eps)
    results = [_affine(found.result, weight, bias)]
    if len(call.shapes) > 1:
        count = math.prod(x.shape[axis] for axis in axes)
        unbiased = found.variance * count / (count - 1)
        for old, new in ((mean, found.mean), (variance, unbiased)):
            results.append(old.detach() * (1 - momentum) + new.mean(0) * momentum)
    return results


rule("batch_norm")(lambda call, x, *rest: _with_statistics(call, [0, *range(2, x.ndim)], x, *rest))
rule("instance_norm")(lambda call, x, *rest: _with_statistics(call, [*range(2, x.ndim)], x, *rest))
