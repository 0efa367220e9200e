"""Lower `interpolate`, one axis at a time."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from market.compute.program.building.functions import clamp, nearest
from market.compute.program.building.indexing import select_rows
from market.compute.program.building.tensor import Tensor, constant
from market.compute.program.primitives import FLOAT
from market.compute.program.tensors import Array
from node.poster.models.lowering.copies import repeat_each
from node.poster.models.lowering.rules import Call, Rules, along

rule = Rules()
_CUBIC = -0.75


def _axes(call: Call, x: Tensor, factors: list[float] | None) -> Iterator[tuple[int, Array, float]]:
    """Yield each axis, the result's positions on it, and how far apart they lie in the input."""
    for axis in range(2, x.ndim):
        step = 1 / factors[axis - 2] if factors else x.shape[axis] / call.shape[axis]
        yield axis, np.arange(call.shape[axis], dtype=np.float32), step


def _read(x: Tensor, axis: int, positions: Array) -> Tensor:
    size = x.shape[axis]
    inside, times = positions.astype(np.int64).clip(0, size - 1), len(positions) // size
    if np.array_equal(inside, np.arange(size).repeat(times)):
        return repeat_each(x, [times if n == axis else 1 for n in range(x.ndim)])
    return select_rows(x, axis, constant(x.builder, inside))


@rule("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
def _nearest(call: Call, x: Tensor, _size: object, factors: list[float] | None) -> Tensor:
    for axis, positions, step in _axes(call, x, factors):
        if len(positions) in (x.shape[axis], 2 * x.shape[axis]):  # PyTorch then ignores the factor.
            step = x.shape[axis] / len(positions)
        x = _read(x, axis, positions * np.float32(step))
    return x


def _cubic_weight(distance: Array) -> Array:
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
    far = _CUBIC * (((distance - 5) * distance + 8) * distance - 4)
    return np.asarray(np.where(distance <= 1, near, far))


def _interpolate(
    is_cubic: bool, call: Call, x: Tensor, _size: object, aligns: bool, factors: list[float] | None
) -> Tensor:
    is_float = x.type == FLOAT
    for axis, positions, step in _axes(call, x, factors):
        if len(positions) == x.shape[axis] and (step == 1 or not is_cubic):
            continue
        if aligns:
            sources = positions * ((x.shape[axis] - 1) / max(len(positions) - 1, 1))
        else:
            sources = ((positions + 0.5) * step - 0.5).clip(-np.inf if is_cubic else 0)
        terms = []
        for offset in range(-1, 3) if is_cubic else range(2):
            neighbours = np.floor(sources) + offset
            distance = abs(sources - neighbours)
            weights = constant(x.builder, _cubic_weight(distance) if is_cubic else 1 - distance)
            terms.append(_read(x, axis, neighbours) * along(weights, axis, x.ndim))
        x = sum(terms[1:], terms[0])
    return x if is_float else clamp(nearest(x), 0, 255)  # PyTorch's only such integer is uint8.


rule("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")(
    partial(_interpolate, False)
)
rule("upsample_bicubic2d.vec")(partial(_interpolate, True))
