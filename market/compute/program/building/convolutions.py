"""Convolve and pool. A convolution is a product over windows of its input's digits."""

import math
from dataclasses import dataclass

import numpy as np

from market.compute.program import views
from market.compute.program.building.indexing import concatenate, pad, taps, windows
from market.compute.program.building.products import Factor, multiply, scale_of, to_factor, unit_of
from market.compute.program.building.tensor import Tensor, assemble, constant, full, where
from market.compute.program.primitives import Shape

_MOST_PLAIN_TAPS = 49


@dataclass(frozen=True)
class Window:
    """This says how a kernel slides over the last axes of a tensor."""

    kernel: Shape
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape

    @property
    def reach(self) -> Shape:
        return tuple(
            gap * (size - 1) + 1 for size, gap in zip(self.kernel, self.dilation, strict=True)
        )

    def counts(self, sides: Shape) -> Shape:
        """Return how many windows fit along each of an input's `sides`."""
        axes = zip(sides, self.padding, self.reach, self.stride, strict=True)
        return tuple((side + sum(added) - reach) // step + 1 for side, added, reach, step in axes)

    def padded(self, x: Tensor, fill: float = 0) -> Tensor:
        return pad(x, [(0, 0)] * (x.ndim - len(self.kernel)) + list(self.padding), fill)

    def taps(self, x: Tensor, fill: float = 0) -> list[Tensor]:
        counts = self.counts(x.shape[-len(self.kernel) :])
        return taps(self.padded(x, fill), self.kernel, counts, self.stride, self.dilation)


def convolve(x: Tensor, weight: Tensor, window: Window, groups: int = 1) -> Tensor:
    """Convolve a batch as `torch.convolution` does, with no bias."""
    rows, channels, *sides = x.shape
    shape = (rows, weight.shape[0], *window.counts(tuple(sides)))
    if 1 < groups == channels and math.prod(window.kernel) <= _MOST_PLAIN_TAPS:
        each = weight.reshape((groups, -1, math.prod(window.kernel)) + (1,) * len(sides))
        terms = [tap[:, :, None] * each[:, :, n] for n, tap in enumerate(window.taps(x))]
        return sum(terms[1:], terms[0]).reshape(shape)
    images, kernels = _grouped_images(x, groups), _grouped_kernels(weight, groups)

    def backward(g: Tensor) -> list[Tensor]:
        # In this order, one pass over `g` finds both units, and another makes both factors.
        by_image, by_channel = _image_axes(g), range(g.ndim - 2)
        of_kernels, of_images = _channel_units(kernels), unit_of(images, by_image)
        unit_of(g, by_image, of_kernels)
        unit_of(g, by_channel, of_images)
        for_images = to_factor(g, by_image, of_kernels)
        for_kernels = to_factor(g, by_channel, of_images)
        return [
            _spread(for_images, kernels, window, tuple(sides)),
            _correlate(for_kernels, images, window),
        ]

    result = _gather(images, kernels, window).with_gradient([images, kernels], backward)
    return _ungrouped(result, shape)


def convolve_transposed(
    x: Tensor, weight: Tensor, window: Window, sides: Shape, groups: int = 1
) -> Tensor:
    """Apply the transpose of the convolution that would turn images of `sides` into `x`."""
    images, kernels = _grouped_images(x, groups), _grouped_kernels(weight, groups)
    factor = to_factor(images, _image_axes(images), _channel_units(kernels))

    def backward(g: Tensor) -> list[Tensor]:
        by_channel = to_factor(images, range(g.ndim - 2), unit_of(g, _image_axes(g)))
        return [_gather(g, kernels, window), _correlate(by_channel, g, window)]

    result = _spread(factor, kernels, window, sides).with_gradient([images, kernels], backward)
    return _ungrouped(result, (x.shape[0], weight.shape[1] * groups, *sides))


def max_pool(x: Tensor, window: Window) -> Tensor:
    """Return the largest element of each window. The first of several gets the gradient."""
    largest, *others = window.taps(x, -math.inf)
    chosen = full(x.builder, largest.shape, 0)
    for number, tap in enumerate(others, 1):
        stays = tap.equals(tap) ^ (tap > largest)  # A larger element takes over, and so does NaN.
        largest, chosen = where(stays, largest, tap), where(stays, chosen, float(number))
    if window.kernel == window.stride == window.reach and not any(map(any, window.padding)):
        return largest.with_gradient([x], lambda g: [_unpool(g, chosen, x.shape, window.kernel)])
    return largest


def _unpool(g: Tensor, chosen: Tensor, shape: Shape, kernel: Shape) -> Tensor:
    """Give each window's gradient to its chosen element, where windows lie side by side."""
    order, sizes = views.memory_order(chosen.view), (1,) * (g.ndim - len(kernel)) + kernel
    numbers = constant(g.builder, np.arange(math.prod(kernel), dtype=float).reshape(sizes))
    numbers = numbers.permute(order).reshape([n for axis in order for n in (1, sizes[axis])])
    g, chosen = (
        x.laid_out(order).permute(order).reshape([n for axis in order for n in (x.shape[axis], 1)])
        for x in (g, chosen)
    )
    spread = where(chosen.equals(numbers), g, 0)
    sides = [a * b for a, b in zip(spread.shape[::2], spread.shape[1::2], strict=True)]
    spread = spread.reshape(sides).permute(views.inverse(order))
    return pad(spread, [(0, size - side) for size, side in zip(shape, spread.shape, strict=True)])


def _grouped_images(x: Tensor, groups: int) -> Tensor:
    """Return the axes as the row, the sides, the group and the channel, in that order in memory."""
    last = x.move_axis(1, -1).laid_out(range(x.ndim))
    return last.reshape((*last.shape[:-1], groups, x.shape[1] // groups))


def _grouped_kernels(weight: Tensor, groups: int) -> Tensor:
    """Return the axes as the group, the output's channel, the sides and the input's channel."""
    last = weight.move_axis(1, -1).laid_out(range(weight.ndim))
    return last.reshape((groups, weight.shape[0] // groups, *last.shape[1:]))


def _ungrouped(images: Tensor, shape: Shape) -> Tensor:
    rows, channels, *sides = shape
    return images.reshape((rows, *sides, channels)).move_axis(-1, 1)


def _image_axes(images: Tensor) -> list[int]:
    """Return the axes across which a group of one image has a single unit."""
    return [*range(1, images.ndim - 2), images.ndim - 1]


def _kernel_factor(kernels: Tensor) -> Factor:
    return to_factor(kernels, range(2, kernels.ndim))


def _channel_units(kernels: Tensor) -> Tensor:
    return _kernel_factor(kernels).unit.reshape(kernels.shape[:2])


def _patches(digits: Tensor, window: Window) -> Tensor:
    """Return the axes as the group, the row, the windows, the kernel's sides and the channel."""
    digits = pad(digits, [(0, 0), *window.padding, (0, 0), (0, 0)])
    for axis, each in enumerate(zip(window.kernel, window.stride, window.dilation, strict=True), 1):
        digits = windows(digits, axis, *each)
    group = len(window.kernel) + 1
    return digits.move_axis(group + 1, -1).move_axis(group, 0)


def _gather(images: Tensor, kernels: Tensor, window: Window) -> Tensor:
    left = to_factor(images, _image_axes(images)).moved(lambda digits: _patches(digits, window))
    sums = multiply(left, _kernel_factor(kernels), 1, len(window.kernel) + 1).move_axis(0, -2)
    return sums * (scale_of(left.unit) * _channel_units(kernels))


def _correlate(outputs: Factor, images: Tensor, window: Window) -> Tensor:
    """Return the gradient of the kernels, from the gradient of the `outputs`."""
    summed = range(1, len(window.kernel) + 2)
    order = [0, *range(summed.stop, 2 * summed.stop - 1), *summed]
    left = outputs.moved(lambda digits: digits.move_axis(-1, 0).move_axis(-1, 0))
    right = to_factor(images, _image_axes(images))
    right = right.moved(lambda digits: _patches(digits, window).permute(order))
    scale = scale_of(outputs.unit).reshape(outputs.unit.shape[-2:] + (1,) * len(summed))
    return multiply(left, right, 1, len(summed)) * scale


def _spread(outputs: Factor, kernels: Tensor, window: Window, sides: Shape) -> Tensor:
    """Return the gradient of images of these `sides`, from the gradient of the `outputs`."""
    count = len(sides)
    sliding = Window(window.kernel, (1,) * count, ((0, 0),) * count, window.dilation)

    def spaced(digits: Tensor) -> Tensor:
        shape = list(digits.shape)
        kept, places = list(map(range, shape)), list(map(range, shape))
        for axis, side in enumerate(sides, 1):
            reach, step = window.reach[axis - 1], window.stride[axis - 1]
            first, shape[axis] = reach - 1 - window.padding[axis - 1][0], side + reach - 1
            kept[axis] = kept[axis][
                max(-(first // step), 0) : max(-((first - shape[axis]) // step), 0)
            ]
            places[axis] = range(
                first + kept[axis].start * step, first + kept[axis].stop * step, step
            )
        return assemble(tuple(shape), [(places, digits.region(kept))], range(digits.ndim))

    def turned(digits: Tensor) -> Tensor:
        for axis, size in enumerate(window.kernel, 2):
            before = (slice(None),) * axis
            slices = [digits[*before, n : n + 1] for n in reversed(range(size))]
            digits = concatenate(slices, axis)
        return digits.permute([0, -1, *range(2, count + 2), 1])

    left = outputs.moved(lambda digits: _patches(spaced(digits), sliding))
    sums = multiply(left, _kernel_factor(kernels).moved(turned), 1, count + 1).move_axis(0, -2)
    return sums * scale_of(outputs.unit)
