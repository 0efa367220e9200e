"""Lower pooling, and the operators that cut images into patches and put them together."""

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from market.compute.program.building.convolutions import Window, max_pool
from market.compute.program.building.indexing import (
    argmax,
    concatenate,
    grid,
    scatter_sum,
    select_rows,
    take,
    take_along,
    windows,
)
from market.compute.program.building.tensor import Tensor, constant, iota
from market.compute.program.primitives import FLOAT, Shape
from node.poster.models.lowering.copies import stack
from node.poster.models.lowering.rules import Call, Rules, cut, per_axis

rule = Rules()
Sizes = int | Sequence[int]
_MOST_ADDED_TAPS = 16


def _window(
    count: int, call: Call, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> Window:
    """Return a pool's window. With `ceil_mode`, the result's shape calls for more padding."""
    kernel, stride, padding, dilation = (
        per_axis(each, count) for each in (kernel, stride or kernel, padding, dilation)
    )
    reach = Window(kernel, stride, (), dilation).reach
    axes = zip(call.shape[-count:], x.shape[-count:], stride, reach, padding, strict=True)
    widths = tuple(
        (added, max((windows - 1) * step + size - side - added, added))
        for windows, side, step, size, added in axes
    )
    return Window(kernel, stride, widths, dilation)


def _max_pool(count: int, call: Call, x: Tensor, *settings: Sizes) -> Tensor:
    return max_pool(x.to(FLOAT), _window(count, call, x, *settings[:4]))


def _window_sums(x: Tensor, window: Window) -> Tensor:
    count = len(window.kernel)
    if math.prod(window.kernel) <= _MOST_ADDED_TAPS:
        first, *others = window.taps(x)
        return sum(others, first)
    x = window.padded(x)
    if x.shape[-count:] == window.kernel:
        return x.sum(range(-count, 0))
    for size, step in zip(window.kernel, window.stride, strict=True):
        x = windows(x, -count, size, step)
    return x.sum(range(-count, 0)).reshape(x.shape[:-count])


def _average_pool(
    count: int,
    call: Call,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    _ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Tensor:
    window = _window(count, call, x, kernel, stride, padding, 1)
    lengths = []
    for axis in range(-count, 0):
        added = window.padding[axis][0]
        starts = np.arange(call.shape[axis]) * window.stride[axis] - added
        bounds = (-added, x.shape[axis] + added) if counts_padding else (0, x.shape[axis])
        inside = np.clip(starts + window.kernel[axis], *bounds) - np.clip(starts, *bounds)
        lengths.append(inside[:1] if (inside == inside[0]).all() else inside)
    sizes = divisor or reduce(np.multiply.outer, lengths)
    return _window_sums(x, window) / constant(x.builder, sizes, FLOAT)


def _stretches(side: int, count: int) -> list[tuple[int, int]]:
    """Return where each window of an adaptive pool starts and ends."""
    return [(n * side // count, -(-(n + 1) * side // count)) for n in range(count)]


def _adaptive_average(count: int, call: Call, x: Tensor, _size: Sizes) -> Tensor:
    pairs = list(zip(x.shape[-count:], call.shape[-count:], strict=True))
    if not any(side % wanted for side, wanted in pairs):
        kernel = [side // wanted for side, wanted in pairs]
        return _average_pool(count, call, x, kernel, kernel, 0, False, True)
    for axis, pair in enumerate(pairs, -count):
        x = concatenate([cut(x, axis, *ends).mean(axis) for ends in _stretches(*pair)], axis)
    return x


def _adaptive_max(count: int, call: Call, x: Tensor, _size: Sizes) -> list[Tensor]:
    places = constant(x.builder, 0)
    for axis in range(-count, 0):
        starts, ends = np.array(_stretches(x.shape[axis], call.shape[axis])).T[..., None]
        # A shorter window repeats its last element.
        own = np.minimum(starts + np.arange((ends - starts).max()), ends - 1)
        shape = [1] * 2 * count
        shape[axis - count], shape[axis] = own.shape
        places = places * x.shape[axis] + constant(x.builder, own.reshape(shape))
    places = places.reshape((math.prod(call.shape[-count:]), -1))
    flat = x.reshape((*x.shape[:-count], math.prod(x.shape[-count:])))
    best = argmax(select_rows(flat, -1, places), -1)[..., 0]
    chosen = take(places, [iota(x.builder, places.shape[0]), best])
    return [take_along(flat, -1, chosen), chosen]


for _count in (1, 2, 3):
    rule(f"max_pool{_count}d")(partial(_max_pool, _count))
    rule(f"avg_pool{_count}d")(partial(_average_pool, _count))
    rule(f"adaptive_avg_pool{_count}d")(partial(_adaptive_average, _count))
    rule(f"adaptive_max_pool{_count}d")(partial(_adaptive_max, _count))


def _patch_window(*settings: Sizes) -> Window:
    kernel, dilation, padding, stride = (per_axis(each, 2) for each in settings)
    return Window(kernel, stride, tuple(zip(padding, padding, strict=True)), dilation)


rule.plain("im2col", lambda x, *settings: stack(_patch_window(*settings).taps(x), -3))


@rule("col2im")
def _col2im(call: Call, x: Tensor, _size: Sizes, *settings: Sizes) -> Tensor:
    window, sides = _patch_window(*settings), call.shape[-2:]
    shape: Shape = (math.prod(call.shape[:-2]), *sides)
    patches = x.reshape((shape[0], *window.kernel, *window.counts(sides)))
    image, *counters = grid(patches)
    places = [
        counters[n] * window.dilation[n] + counters[n + 2] * window.stride[n] - window.padding[n][0]
        for n in range(2)
    ]
    return scatter_sum(shape, [image, *places], patches)
