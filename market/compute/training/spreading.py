"""Spread a matrix's size evenly over its singular directions, as Muon does with a gradient.

Local steps already settle the few steep directions that dominate a merge's momentum, so pushing on
along them only overshoots. The many shallow ones are where a push gains time.

Every matrix product here is of whole numbers whose sums fit a float64 exactly, so every machine
gets the same bits.
"""

import math

import numpy as np

from market.compute.program.tensors import Array
from market.compute.training.updates import exact_norm

_LEAST_ROWS, _MOST_ROWS = 4, 128
"""The shorter side is taken in bands of at most this many, which bounds the cost of an entry."""
_FLOOR = 0.01
"""A direction counts as holding this share of the average energy more than it does."""
_EVEN_ENOUGH = 0.65
"""The iteration ends once the weakest direction is at least this share of the strongest."""
_SMALLEST = 1e-12
"""A band with a smaller norm stays as it is, which keeps every result clear of subnormals."""


def spread(weight: Array) -> None:
    """Change a weight's values in place, and keep their norm. Vectors stay as they are."""
    if weight.ndim < 2 or not weight.size:
        return
    matrix = weight.reshape(len(weight), -1)
    matrix = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    if len(matrix) >= _LEAST_ROWS:
        for band in np.array_split(matrix, -(-len(matrix) // _MOST_ROWS)):
            _spread_band(band)


def _spread_band(band: Array) -> None:
    whole, unit = _whole(band, band.shape[1])
    overlaps = whole @ whole.T
    if unit * math.sqrt(energy := math.fsum(overlaps.diagonal())) <= _SMALLEST:
        return
    mixing, _ = _whole(_inverse_root(overlaps / energy), band.shape[1])
    mixed, _ = _whole(mixing @ whole, band.shape[1])
    mixed_energy = math.fsum(np.einsum("ij,ij->i", mixed, mixed))
    np.multiply(mixed, unit * math.sqrt(energy / (mixed_energy or 1)), out=band, casting="unsafe")
    band += 0  # Which zero a sum gives depends on the library.


def _inverse_root(overlaps: Array) -> Array:
    """Return about a multiple of the inverse square root of a matrix whose trace is one.

    This is Newton and Schulz's iteration. Each step is scaled for the range that is left.
    """
    identity, floor = np.eye(len(overlaps)), _FLOOR / len(overlaps)
    overlaps = overlaps + floor * identity
    largest = exact_norm(overlaps)
    overlaps, least, root = overlaps / largest, math.sqrt(floor / largest), identity
    while least < _EVEN_ENOUGH:
        stretch = math.sqrt(3 / (1 + least + least * least))
        linear, cubic = 1.5 * stretch, 0.5 * stretch * stretch * stretch
        step = linear * identity - cubic * overlaps
        root, overlaps = _product(step, root), _product(_product(step, overlaps), step)
        least *= linear - cubic * least * least
    return root


def _product(left: Array, right: Array) -> Array:
    (left, left_unit), (right, right_unit) = _whole(left, len(right)), _whole(right, len(right))
    product: Array = (left @ right) * (left_unit * right_unit)
    return product


def _whole(matrix: Array, terms: int) -> tuple[Array, float]:
    """Return whole numbers, of which `terms` products add up exactly, and what a one stands for."""
    most = 2 ** ((52 - terms.bit_length()) // 2)
    unit = max(float(matrix.max()), -float(matrix.min()), _SMALLEST) / most
    whole = np.multiply(matrix, 1 / unit, dtype=np.float64)
    return np.rint(whole, out=whole), unit
