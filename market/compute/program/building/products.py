"""Multiply matrices of floats through one exact product of digits.

A row of a matrix becomes digits once, at the scale of its own largest element, and the forward and
backward passes share them. Where a sum runs across such rows, their scales move onto the other
factor first. So no row's result depends on the rest of its batch.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from market.compute.program.building.indexing import concatenate
from market.compute.program.building.tensor import Axes, Tensor, emit
from market.compute.program.primitives import DIGIT, FLOAT
from market.compute.program.views import inverse, memory_order

_DIGIT_BITS = 13
"""A row's unit becomes 2 to this power, so its largest element stays below `LARGEST_DIGIT` + 1."""
_SECOND_DIGIT_BITS = 14
_MOST_PLAIN_TERMS = 4
"""A sum of so few terms is made with floats, as are the angles of rotary embeddings."""
_LEAST_WIDE_TERMS = 8192
"""A vocabulary's gradient has many tiny terms of one sign, which a single digit would lose."""
_MOST_DEFERRED_ROWS = 256


class Factor(NamedTuple):
    """A factor is about `unit * (digits[0] + digits[1] / 2**14) / 2**13`."""

    digits: tuple[Tensor, ...]
    unit: Tensor

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Factor":
        """Rearrange the digits, and leave the unit as it is."""
        return Factor(tuple(map(move, self.digits)), self.unit)


def unit_of(x: Tensor, axes: Axes, weights: Tensor | None = None) -> Tensor:
    return (x.detach() if weights is None else x.detach() * weights).unit(axes)


def to_factor(
    x: Tensor, axes: Axes, weights: Tensor | None = None, *, is_wide: bool = False
) -> Factor:
    """Turn `x` times `weights`, which are powers of two, into digits with a unit across `axes`."""
    unit = unit_of(x, axes, weights)
    scale = 2.0**_DIGIT_BITS / unit
    if weights is not None:
        # Laid out like `x`, the two scales are joined in the same pass, and never stored.
        order = memory_order(x.view)
        by_row, by_column = (each.expand(x.shape).permute(order) for each in (scale, weights))
        scale = (by_row * by_column).permute(inverse(order))
    scaled = x.detach() * scale
    first = scaled.to(DIGIT)
    if not (is_wide or x.builder.is_wide):
        return Factor((first,), unit)
    rest = (scaled - first.to(FLOAT)) * 2.0**_SECOND_DIGIT_BITS
    return Factor((first, rest.to(DIGIT)), unit)


def multiply(left: Factor, right: Factor, batch: int, inner: int) -> Tensor:
    """Return the product of two factors' digits, with axes of batch, rows and then columns.

    It is yet to be multiplied by `scale_of` the units that the sum does not run across.
    """
    shape = left.digits[0].shape[:-inner] + right.digits[0].shape[batch:-inner]

    def one(a: Tensor, b: Tensor) -> Tensor:
        return emit("product", FLOAT, shape, a, b, numbers=(batch, inner))

    (a, *a_rest), (b, *b_rest) = left.digits, right.digits
    small = [one(each, b) for each in a_rest] + [one(a, each) for each in b_rest]
    return one(a, b) + sum(small[1:], small[0]) * 2.0**-_SECOND_DIGIT_BITS if small else one(a, b)


def scale_of(unit: Tensor) -> Tensor:
    return unit * 2.0 ** (-2 * _DIGIT_BITS)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias` for a matrix `weight`."""
    rows = x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))
    y = _dot_rows(rows, weight).reshape((*x.shape[:-1], weight.shape[0]))
    return y if bias is None else y + bias


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply as `torch.matmul` does."""
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    if a.type != FLOAT:
        return (a[..., None] * b[..., None, :, :]).sum(-2)[..., 0, :]
    if b.ndim == 2 and a.ndim > 2:
        rows = a.reshape((math.prod(a.shape[:-1]), a.shape[-1]))
        return matmul(rows, b).reshape((*a.shape[:-1], b.shape[-1]))
    is_transposed = b.view.strides[-2] == 1
    return dot_rows(a, b.transposed) if is_transposed else mix_rows(a, b)


def dot_rows(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b.T`, where each element depends on one row of each."""
    return _dot_rows(*_one_batch(a, b))


def mix_rows(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b`. A row of `b` that `a` weights by zero changes no bit, if it is finite."""
    a, b = _one_batch(a, b)
    mixed = _mixed(_mixing_factor(a, b), b)
    return mixed.with_gradient(
        [a, b], lambda g: [_dot_rows(g, b), _mixed(_mixing_factor(a.transposed, g), g)]
    )


def _one_batch(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.expand(batch + a.shape[-2:]), b.expand(batch + b.shape[-2:])


def _dot_rows(a: Tensor, b: Tensor) -> Tensor:
    if 0 < a.shape[-1] <= _MOST_PLAIN_TERMS:
        terms = [a[..., :, None, k] * b[..., None, :, k] for k in range(a.shape[-1])]
        return sum(terms[1:], terms[0])
    left, right = to_factor(a, -1), to_factor(b, -1)
    result = multiply(left, right, a.ndim - 2, 1) * scale_of(left.unit) * right.unit.transposed

    def backward(g: Tensor) -> list["Tensor | _Outer | None"]:
        is_deferred = a.ndim == 2 and a.shape[0] <= _MOST_DEFERRED_ROWS
        is_wide = b.shape[-2] >= _LEAST_WIDE_TERMS
        if is_deferred:
            return [_mixed(_mixing_factor(g, b, is_wide=is_wide), b), _Outer(g, a)]
        # In this order, one pass over `g` finds both units, and another makes both factors.
        unit_of(g, -1, right.unit.transposed)
        unit_of(g.transposed, -1, left.unit.transposed)
        for_a, for_b = _mixing_factor(g, b, is_wide=is_wide), _mixing_factor(g.transposed, a)
        return [_mixed(for_a, b), _mixed(for_b, a)]

    return result.with_gradient([a, b], backward)


def _mixing_factor(a: Tensor, b: Tensor, *, is_wide: bool = False) -> Factor:
    return to_factor(a, -1, unit_of(b, -1).transposed, is_wide=is_wide)


def _mixed(left: Factor, b: Tensor) -> Tensor:
    right = to_factor(b, -1).moved(lambda digits: digits.transposed)
    return multiply(left, right, b.ndim - 2, 1) * scale_of(left.unit)


class _Outer(NamedTuple):
    """This is `gradient.T @ rows`. A recurrent weight has one for each step, and joins them."""

    gradient: Tensor
    rows: Tensor

    @classmethod
    def total(cls, terms: Sequence["_Outer"]) -> Tensor:
        gradient, rows = (concatenate(each, 0) for each in zip(*terms, strict=True))
        return _mixed(_mixing_factor(gradient.transposed, rows), rows)
