"""Draw random tensors. Each element is a hash of the run's seed, the draw and its position."""

import math
from collections.abc import Sequence

from market.compute.program import views
from market.compute.program.building.builder import Builder
from market.compute.program.building.functions import cos, log, sqrt
from market.compute.program.building.tensor import Tensor, apply, iota, placeholder, where
from market.compute.program.primitives import INTEGER, Shape

SEED = ".seed"
"""A program that draws has this input, which is one integer."""
_SEED_SPACING = 0x2545F4914F6CDD1D
"""This odd factor sets the counters of neighbouring seeds far apart."""
_DRAW_SPACING = 1 << 32


def uniform(builder: Builder, shape: Shape, order: Sequence[int] | None = None) -> Tensor:
    """Draw multiples of 2^-24 from [0, 1). They lie in memory with their axes in this `order`."""
    order = range(len(shape)) if order is None else order
    ordered = views.permuted(shape, order)
    builder.draws += 1
    start = placeholder(builder, SEED, INTEGER, ()) * _SEED_SPACING + builder.draws * _DRAW_SPACING
    rows, columns = math.prod(ordered[:-1]), math.prod(ordered[-1:])
    counters = start + iota(builder, rows, 1) * columns + iota(builder, columns)
    return apply("random", counters).reshape(ordered).permute(views.inverse(order))


def normal(builder: Builder, shape: Shape) -> Tensor:
    """Draw from the standard normal distribution, by the Box-Muller transform."""
    radius = sqrt(log(1 - uniform(builder, shape)) * -2)
    return radius * cos(uniform(builder, shape) * (2 * math.pi))


def dropout(x: Tensor, rate: float) -> Tensor:
    if not rate:
        return x
    is_dropped = uniform(x.builder, x.shape, views.memory_order(x.view)) < rate
    return where(is_dropped, 0.0, x * (1 / (1 - rate) if rate < 1 else 0))
