"""Pack sequences of whole numbers with Rice codes, which suit numbers that are mostly small.

A number's low bits are written as they are, and the rest in unary. Each sequence chooses how many
bits are low. No library's choices enter, so the bytes are the same on every machine.
"""

from collections.abc import Sequence

import numpy as np

from market.base.errors import TaskError
from market.compute.program.tensors import Array

_MOST_SHIFT = 30


def encode(sequences: Sequence[Array]) -> Array:
    """Return each sequence's count of low bits, then all unary parts, then each plane of bits."""
    means = (int(each.sum()) * 3 // max(4 * len(each), 1) for each in sequences)
    shifts = [min(mean.bit_length(), _MOST_SHIFT) for mean in means]
    highs = [(each >> shift) + 1 for each, shift in zip(sequences, shifts, strict=True)]
    ends = np.cumsum(np.concatenate([np.zeros(0, np.int64), *highs]))
    unary = np.zeros(ends[-1] if len(ends) else 0, np.uint8)
    unary[ends - 1] = 1
    planes = [
        (each >> bit).astype(np.uint8) & 1
        for each, shift in zip(sequences, shifts, strict=True)
        for bit in range(shift)
    ]
    bits = np.packbits(np.concatenate([unary, *planes]))
    return np.concatenate([np.array(shifts, np.uint8), bits])


def decode(packed: Array, counts: Sequence[int]) -> list[Array]:
    """Read a stranger's bytes as sequences of these lengths."""
    shifts, total = packed[: len(counts)].tolist(), sum(counts)
    if len(shifts) < len(counts) or max(shifts, default=0) > _MOST_SHIFT:
        raise TaskError("the update's codes are malformed")
    low_bits = sum(count * shift for count, shift in zip(counts, shifts, strict=True))
    unary_bits = 8 * (len(packed) - len(counts)) - low_bits
    if not total <= unary_bits <= 4 * total + 8:
        raise TaskError("the update's codes have the wrong length")
    bits = np.unpackbits(packed[len(counts) :])
    ends = np.flatnonzero(bits[:unary_bits].view(bool))[:total]
    if len(ends) < total:
        raise TaskError("the update's codes are cut short")
    highs, at, sequences = np.diff(ends, prepend=-1) - 1, ends[-1] + 1 if total else 0, []
    for count, shift in zip(counts, shifts, strict=True):
        numbers, highs = highs[:count] << shift, highs[count:]
        for bit in range(shift):
            numbers |= bits[at : at + count].astype(np.int64) << bit
            at += count
        sequences.append(numbers)
    return sequences
