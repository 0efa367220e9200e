"""Round a carried state to a byte for each number, since an audit must fetch one.

The bytes take few values, so the transfer's compression halves them again.
"""

from collections.abc import Sequence

import numpy as np

from market.compute.program.tensors import Array

_RESIDUAL_LEVELS = 15
_SMALLEST_SCALE = 1e-30
_SIGNED_SHIFT, _SQUARE_SHIFT = 23, 22
"""A signed moment keeps its sign and exponent. An unsigned one keeps a bit of mantissa too."""
_DITHER = np.uint32(0x9E3779B1), 0x85EBCA6B
MOST_GROWTH = 2
"""Rounding multiplies a moment by at most this."""


def round_moment(moment: Array, is_signed: bool, steps: int) -> tuple[Array, int]:
    """Return a byte for each number of a moment, and the level of the largest number.

    A byte counts the levels that its number lies below the largest. Each power of two is one level
    in a signed moment, whose bytes also hold the sign, and two levels in an unsigned one.
    """
    words = moment.view(np.uint32)
    levels: Array
    if is_signed:
        levels = (words & 0x7FFFFFFF) + (1 << (_SIGNED_SHIFT - 1)) >> _SIGNED_SHIFT
    else:
        # A slow average would never reach the next level, if it were always rounded to the nearest.
        levels = np.arange(len(words), dtype=np.uint32) * _DITHER[0]
        levels += np.uint32(steps * _DITHER[1] % 2**32)
        levels >>= 32 - _SQUARE_SHIFT
        levels += words
        levels >>= _SQUARE_SHIFT
    top = int(levels.max())
    codes = np.minimum(top - levels, 127 if is_signed else 255).astype(np.uint8)
    if is_signed:
        codes |= (words >> 31).astype(np.uint8) << 7
    return codes, top


def restore_moment(codes: Array, is_signed: bool, top: int) -> Array:
    shift, numbers = _SIGNED_SHIFT if is_signed else _SQUARE_SHIFT, np.arange(256)
    words = (min(max(top, 0), 0x7F800000 >> shift) - numbers % (128 if is_signed else 256)) << shift
    words[words < 1 << 23] = 0  # These would be subnormal.
    if is_signed:
        words[127::128] = 0
        words[128:] |= (words[128:] > 0) << 31
    return words.astype(np.uint32).view(np.float32).take(codes)


def round_residual(residual: Array, places: Sequence[slice]) -> tuple[Array, Array]:
    """Return whole numbers, and for each weight the scale that they count in."""
    codes, scales = np.empty(len(residual), np.int8), np.empty(len(places), np.float32)
    for number, place in enumerate(places):
        values = residual[place]
        largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
        scales[number] = max(largest / _RESIDUAL_LEVELS, _SMALLEST_SCALE)
        codes[place] = np.rint(values / scales[number])
    return codes, scales


def restore_residual(codes: Array, scales: Array, places: Sequence[slice]) -> Array:
    residual = codes.astype(np.float32)
    with np.errstate(all="ignore"):
        for place, scale in zip(places, np.maximum(scales, _SMALLEST_SCALE), strict=True):
            residual[place] *= scale
    return residual
