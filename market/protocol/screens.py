"""Looks for cheap signs that an output deserves a replay. None of them is ever proof."""

from collections.abc import Sequence
from statistics import median

from market.base.record import Digest

MAX_HARM = 2.0
"""An output is suspect if it multiplies the loss on the probe batch by more than this."""
_SIZE_RATIO = 4.0
_UNITS_PER_TRIAL = 256


class PeerSizes:
    """This keeps the sizes of the latest output that passed on each of a job's leases."""

    def __init__(self) -> None:
        self._latest: dict[Digest, tuple[int, Sequence[float]]] = {}

    def note(self, lease: Digest, units: int, sizes: Sequence[float]) -> None:
        self._latest[lease] = units, sizes

    def forget(self, lease: Digest) -> None:
        self._latest.pop(lease, None)

    def is_unusual(self, units: int, sizes: Sequence[float]) -> bool:
        """Compare with every lease's latest output, allowing more where their lengths differ."""
        if not self._latest or not sizes:
            return False
        lengths, known = zip(*self._latest.values(), strict=True)
        # The factor is squared, since a job's short last task also has its lowest learning rates.
        ratio = _SIZE_RATIO * max(units / median(lengths), median(lengths) / units) ** 2
        return any(
            not usual / ratio <= size <= usual * ratio
            for size, usual in zip(sizes, map(median, zip(*known, strict=True)), strict=True)
        )


def trial_chance(units: int) -> float:
    """Return the chance of trying an output on the probe batch, which costs about four units."""
    return min(1.0, units / _UNITS_PER_TRIAL)
