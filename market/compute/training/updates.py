"""An update is a task's weight change, as much of it as is sent. The rest stays in a residual."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from safetensors import SafetensorError, safe_open

from market.compute.program.tensors import Array, Arrays, vector, within
from market.compute.training.plan import WeightLayout

MAX_CHANGE = 1e9
"""No usable update comes near this, and merging updates below it cannot overflow."""
MAX_BUFFER = 1e30
STAMP_BYTES = 32
STAMP = vector(".stamp", STAMP_BYTES, "uint8")
SMALLEST_CHANGE = 1e-20
"""Clipping makes a smaller change zero, and not a subnormal, which some processes flush."""
STATED_LOSS = vector(".loss", 1, "float64")
_SMALLEST_LOSS, _LARGEST_LOSS = 1e-30, 1e30


@dataclass(frozen=True)
class Update:
    changes: list[tuple[slice, Array | slice, Array]]
    """Each weight has its place in the vector, the entries that change, and their changes."""
    buffers: Arrays

    def dense(self, size: int) -> Array:
        change = np.zeros(size, np.float32)
        for place, entries, values in self.changes:
            change[place][entries] = values
        return change

    def clipped(self, layout: WeightLayout, limits: Array) -> "Update":
        """Scale down each weight's change whose norm is over its limit, and keep no buffers."""
        places = ((place.start, place.stop) for _, place in layout.places())
        limit_of = dict(zip(places, limits.tolist(), strict=True))
        changes = [
            (place, entries, _clipped(values, limit_of[place.start, place.stop]))
            for place, entries, values in self.changes
        ]
        return Update(changes, {})


class Codec(Protocol):
    def encode(
        self, change: Array, buffers: Arrays, stamp: bytes, losses: Sequence[float] = ()
    ) -> bytes:
        """Take what is sent out of `change`, which is left holding the residual.

        The update also carries the mean of `losses`, which are those of the task's batches.
        """

    def decode(self, blob: bytes) -> Update:
        """Read a stranger's update, or raise `TaskError`."""


def stated_loss(update: Path) -> float | None:
    """Return the training loss that an update states, unless it is lost or cannot be shown.

    It is the miner's word, so it decides nothing. The rest of the file is not read.
    """
    try:
        with safe_open(update, "numpy") as file:
            (loss,) = file.get_tensor(STATED_LOSS.name).tolist()
    except (OSError, SafetensorError):
        return None
    return float(loss) if abs(loss) < _LARGEST_LOSS else None


def is_usable(change: Array, buffers: Arrays) -> bool:
    return within(change, MAX_CHANGE) and all(within(b, MAX_BUFFER) for b in buffers.values())


def length(place: slice) -> int:
    return int(place.stop - place.start)


def exact_dot(first: Array, second: Array) -> float:
    """Add the products one after another, where the order of `dot` depends on the processor."""
    products = np.multiply(first, second, dtype=np.float64).reshape(-1)
    return float(np.cumsum(products, out=products)[-1]) if products.size else 0.0


def exact_norm(values: Array) -> float:
    return math.sqrt(exact_dot(values, values))


def mean_loss(losses: Sequence[float]) -> float:
    """Return the mean, with the same bits on every machine.

    It is infinite if any loss is not finite, and a loss that is nearly zero counts as zero.
    """
    if not losses or not all(map(math.isfinite, losses)):
        return math.inf
    return math.fsum(loss for loss in losses if abs(loss) >= _SMALLEST_LOSS) / len(losses)


def _clipped(values: Array, limit: float) -> Array:
    limit = max(limit, SMALLEST_CHANGE)
    if (norm := exact_norm(values)) <= limit:
        return values
    scaled = values.astype(np.float64) * (limit / norm)
    return np.where(np.abs(scaled) < SMALLEST_CHANGE, 0, scaled).astype(np.float32)


def largest(values: Array, count: int) -> Array:
    """Mark the `count` largest magnitudes, but no zeros. Among equals, the first win."""
    magnitudes = np.abs(values)
    threshold = np.partition(magnitudes, -count)[-count]
    mask: Array = magnitudes > threshold
    if threshold > 0:
        ties = np.flatnonzero(magnitudes == threshold)
        mask[ties[: count - np.count_nonzero(mask)]] = True
    return mask
