"""Round a carried state to a byte for each number, since an audit must fetch one.

The bytes take few values, so the transfer's compression halves them again.
"""

import math
from collections.abc import Sequence

import numpy as np

from market.compute.program.tensors import Array
from market.compute.training.updates import exact_norm

RESIDUAL_STEP, RATIO_STEP = 0.3, 0.6
"""Even levels lie this share of a weight's root mean square apart."""
_MOST_LEVELS = 127
_SAMPLED = 1 << 16
_SMALLEST_SCALE = 1e-15
"""Times the root of any second moment, this is still not subnormal."""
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


def round_evenly(values: Array, places: Sequence[slice], step: float) -> tuple[Array, Array]:
    """Return whole numbers, and for each weight the scale that they count in."""
    codes, scales = np.empty(len(values), np.int8), np.empty(len(places), np.float32)
    for number, place in enumerate(places):
        own = values[place]
        largest = max(float(own.max(initial=0)), -float(own.min(initial=0)))
        sample = own[:: len(own) // _SAMPLED | 1]
        usual = exact_norm(sample) / math.sqrt(len(sample) or 1)
        scales[number] = max(step * usual, largest / _MOST_LEVELS, _SMALLEST_SCALE)
        codes[place] = np.rint(own / scales[number])
    return codes, scales


def restore_evenly(codes: Array, scales: Array, places: Sequence[slice]) -> Array:
    values = codes.astype(np.float32)
    for place, scale in zip(places, np.maximum(scales, _SMALLEST_SCALE), strict=True):
        values[place] *= scale
    return values
