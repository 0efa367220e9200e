"""Approximate a matrix by the product of two thin ones, whose entries are small whole numbers.

Every matrix product here is of whole numbers whose sums fit a float exactly. So no library's order
of addition shows, and every machine gets the same bits.
"""

from typing import NamedTuple

import numpy as np

from market.compute.program.tensors import Array

LARGEST_ENTRY = 7
LARGEST_WEIGHT = 8191
MOST_RANK = 40
"""With these three limits, an entry of the product stays below 2 ** 24, exact in float32."""
_SMALLEST = 1e-20
"""A smaller change counts as none, which keeps every number clear of subnormals."""


class Factors(NamedTuple):
    """The matrix is `unit` times the sum over k of `weights[k] * outer(left[k], right[k])`."""

    left: Array
    right: Array
    weights: Array
    unit: np.float32

    def product(self) -> Array:
        left = (self.left * self.weights[:, None]).astype(np.float32)
        product: Array = left.T @ self.right.astype(np.float32)
        product += 0  # Which zero a sum gives depends on the library.
        product *= self.unit
        return product


def factorise(matrix: Array, directions: Array) -> Factors:
    """Find the largest components by a step of power iteration from `directions`, which are ±1."""
    most = 2 ** ((52 - max(matrix.shape).bit_length()) // 2)
    scale = most / max(float(matrix.max()), -float(matrix.min()), _SMALLEST)
    whole = np.multiply(matrix, scale, dtype=np.float64)
    np.rint(whole, out=whole)
    rows = _orthogonal(_whole(directions @ whole.T, most) @ whole, most)
    left = _whole(_orthogonal(rows @ whole.T, most), LARGEST_ENTRY)
    overlaps, projections = left @ left.T, left @ whole
    norms = np.maximum(overlaps.diagonal(), 1)
    largest = float((np.abs(projections).max(1) / norms).max())
    unit = max(2 * largest / (LARGEST_ENTRY * LARGEST_WEIGHT), _SMALLEST * scale)
    right, weights = np.empty_like(projections), np.empty(len(left))
    for k, norm in enumerate(norms):
        # Each component fits what those before it have left, so none can make the error larger.
        wanted = projections[k] / (norm * unit)
        weights[k] = np.clip(np.ceil(np.abs(wanted).max() / LARGEST_ENTRY), 1, LARGEST_WEIGHT)
        right[k] = np.clip(np.rint(wanted / weights[k]), -LARGEST_ENTRY, LARGEST_ENTRY)
        projections[k + 1 :] -= overlaps[k + 1 :, k, None] * (right[k] * (weights[k] * unit))
    integers = (each.astype(np.int64) for each in (left, right, weights))
    return Factors(next(integers), next(integers), next(integers), np.float32(unit / scale))


def _whole(rows: Array, most: int) -> Array:
    """Scale each row so that its largest entry is `most`, and round it."""
    rounded: Array = np.rint(rows * (most / np.maximum(np.abs(rows).max(-1, keepdims=True), 1)))
    return rounded


def _orthogonal(rows: Array, most: int) -> Array:
    """Take from each row its part along those before it, as Gram and Schmidt do."""
    rows = _whole(rows, most)
    for k in range(len(rows)):
        rows[k] = row = _whole(rows[k], most)
        later = rows[k + 1 :]
        later -= np.rint((later @ row / max(row @ row, 1))[:, None] * row)
    return rows
