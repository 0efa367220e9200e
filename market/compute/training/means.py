"""Count the labels that a loss averages over, for a step that is computed in several batches.

A mean over scored labels, or over their class weights, has another divisor in every batch. The
average of such means is not the mean of the whole step. So the program divides by the step's
totals, which it takes as one more input, and a small second program counts them from the rows.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from market.compute.program.machines.interface import Fixed, Machine
from market.compute.program.primitives import Program
from market.compute.program.tensors import Array, Arrays
from market.compute.training.programs import TOTALS


def totals_input(totals: Sequence[float], batches: float) -> Array:
    """Return the value of `TOTALS`. With nothing to count, the sum is zero and any divisor does."""
    return np.array([*(total or 1 for total in totals), batches], np.float64)


class LabelCounter:
    """This runs a counting program, each of whose outputs is one number, in their order."""

    def __init__(self, machine: Machine, counter: Program, frozen: Fixed) -> None:
        self._machine, self._names = machine, list(counter.outputs)
        self._count = machine.load(counter, frozen)

    def count(self, batches: Iterable[Arrays]) -> list[float]:
        """Return each count, added up over `batches` in their order."""
        totals = [0.0] * len(self._names)
        for batch in batches:
            counts = self._count(batch)
            for place, name in enumerate(self._names):
                totals[place] += self._machine.get(counts[name]).item()
        return totals

    def with_totals(
        self, batches: list[Arrays], others: int = 0, typical: Sequence[float] = ()
    ) -> list[Arrays]:
        """Add `TOTALS` to each batch of a step, which also has `others` with `typical` counts."""
        totals = self.count(batches)
        if others:
            totals = [own + others * usual for own, usual in zip(totals, typical, strict=True)]
        shared = {TOTALS: totals_input(totals, len(batches) + others)}
        return [batch | shared for batch in batches]
