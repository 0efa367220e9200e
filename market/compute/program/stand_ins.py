"""What the interpreter runs in place of kernels that are unsafe, or differ on AMD and Intel.

MKL's square roots and its float64 logarithm start from the processor's estimate of a reciprocal,
which each maker chooses for itself.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from market.compute.program.signatures import has_empty_window, per_axis

_EACH, _MEAN = 0, 1
_THIN_CHANNELS = 16
_POWERS_WITH_A_ROOT = (0.5, 1.5, 2.5)
"""Their gradients call the square root. The next number up is the same power to 15 digits."""


def stand_in(
    name: str, function: Callable[..., Any], constants: dict[str, Any]
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function to call for the operator `name`, and its constant arguments."""
    if name == "pow" and constants == {"exponent": 0.5}:
        return _square_root, {}
    nudged = {
        key: math.nextafter(constants[key], math.inf)
        for key in ("exponent", "ord")
        if constants.get(key) in _POWERS_WITH_A_ROOT
    }
    replacements: dict[str, Callable[..., Any]] = {
        "sqrt": _square_root,
        "log": _logarithm,
        "logsumexp": _log_sum_exp,
        "binary_cross_entropy": _binary_cross_entropy,
        "index_put": _index_put,
        "conv1d": partial(_pad_first, function),
        "conv2d": partial(_pad_first, partial(_convolve, function)),
        "conv3d": partial(_pad_first, partial(_convolve, function)),
        "conv_transpose2d": partial(_convolve, function),
        "conv_transpose3d": partial(_convolve, function),
    }
    return replacements.get(name, function), constants | nudged


def _square_root(self: object) -> Tensor:
    """`rsqrt` divides by the exact root, and float64 has bits to spare for the two divisions."""
    if not isinstance(self, Tensor):
        raise TypeError("sqrt takes a tensor")
    root = self.double().rsqrt().reciprocal()
    return root.to(self.dtype if self.is_floating_point() else torch.float32)


def _logarithm(self: Tensor) -> Tensor:
    return torch.xlogy(1, self) if _is_double(self) else torch.log(self)


def _log_sum_exp(self: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    if not _is_double(self) or not self.numel():
        return torch.logsumexp(self, dim, keepdim)
    peak = self.detach().amax(dim, keepdim=True).nan_to_num(posinf=0, neginf=0)
    total = (self - peak).exp().sum(dim, keepdim)
    return _logarithm(total) + peak.reshape(total.shape)


def _binary_cross_entropy(
    self: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    """A target's gradient calls the logarithm. The loss is linear in it, so two fixed ones do."""
    kernel: Callable[..., Tensor] = torch.ops.aten.binary_cross_entropy.default
    if not (_is_double(target) and target.requires_grad):
        return kernel(self, target, weight, reduction)
    no, yes = (kernel(self, torch.full_like(target, end), weight, _EACH) for end in (0, 1))
    losses = (1 - target) * no + target * yes
    if reduction == _EACH:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()


def _index_put(
    self: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False
) -> Tensor:
    """A lone index that is shaped like its target is priced as a mask, so it must be one."""
    match [(axis, index) for axis, index in enumerate(indices) if index is not None]:
        case [(axis, Tensor() as index)] if isinstance(self, Tensor) and index.ndim > 1:
            if index.dtype != torch.bool and self.shape[axis:][: index.ndim] == index.shape:
                raise TypeError("index_put got integers in the shape of a mask. Flatten them")
    written: Tensor = torch.ops.aten.index_put.default(self, indices, values, accumulate)
    return written


def needs_channels_first(
    weight: object = None, stride: object = 1, groups: object = 1, **_: object
) -> bool:
    """With channels last, two of oneDNN's strided kernels go out of bounds.

    They are AVX2's for a thin 1 x 1 window, and AVX-512's for an image of one channel.
    """
    if not isinstance(weight, Tensor) or weight.ndim < 4 or stride in (1, [1], [1, 1], [1, 1, 1]):
        return False
    is_thin = weight.shape[1] < _THIN_CHANNELS and set(weight.shape[2:]) == {1}
    return is_thin or (weight.shape[1] == 1 and groups == 1)


def _convolve(function: Callable[..., Tensor], input: Any, weight: Any, **rest: Any) -> Tensor:
    if isinstance(input, Tensor) and needs_channels_first(weight, **rest):
        input, weight = (t.to(memory_format=torch.contiguous_format) for t in (input, weight))
    return function(input, weight, **rest)


def _pad_first(function: Callable[..., Tensor], input: Any, weight: Any, **rest: Any) -> Tensor:
    """oneDNN goes out of bounds where a window covers only padding, so that is added first."""
    stated = rest.get("padding", 0)
    if isinstance(input, Tensor) and isinstance(weight, Tensor) and stated != "valid":
        axes = max(weight.ndim - 2, 1)
        strides, dilations = (per_axis(rest.get(key, 1), axes) for key in ("stride", "dilation"))
        kernels = weight.shape[-axes:]
        if stated == "same":
            reaches = (d * (kernel - 1) for d, kernel in zip(dilations, kernels, strict=True))
            pads = [(reach // 2, reach - reach // 2) for reach in reaches]
        else:
            pads = [(pad, pad) for pad in per_axis(stated, axes)]
        if any(map(has_empty_window, input.shape[-axes:], kernels, strides, pads, dilations)):
            input = torch.constant_pad_nd(input, [side for pad in reversed(pads) for side in pad])
            rest["padding"] = "valid" if stated == "same" else [0] * axes
    return function(input, weight, **rest)


def _is_double(argument: object) -> bool:
    """A graph may pass anything, and torch refuses what is not a tensor."""
    return isinstance(argument, Tensor) and argument.dtype == torch.float64
