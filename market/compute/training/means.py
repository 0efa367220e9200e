"""Count the labels that a loss averages over, for a step that is computed in several batches.

A mean over scored labels, or over their class weights, has another divisor in every batch. The
average of such means is not the mean of the whole step. So the graph divides by the step's totals,
which it takes as one more input, and a small second graph counts them from the rows.
"""

from collections.abc import Iterable, Sequence

import torch

from market.compute.program.graph import Part
from market.compute.program.interpreter import Program, seed_device, to_tensor, torch_errors
from market.compute.program.tensors import Array, Arrays, TensorSpec, vector

TOTALS = ".totals"
"""This extra input of the graph holds the total of each count, and then the number of batches."""


def totals_spec(counter: Part) -> TensorSpec:
    return vector(TOTALS, len(counter.outputs) + 1)


def totals_input(totals: Sequence[float], batches: float) -> Array:
    """Return the value of `TOTALS`. With nothing to count, the sum is zero and any divisor does."""
    return torch.tensor([*(total or 1 for total in totals), batches]).float().numpy()


class LabelCounter:
    """This runs a counting graph on its own copies of the frozen tensors that it reads."""

    def __init__(self, counter: Part, frozen: Arrays, device: torch.device) -> None:
        self._program = Program(counter, device)
        self._tensors = {s.name: to_tensor(frozen[s.name], device) for s in counter.tensors}
        self._device = device
        self._size = len(counter.outputs)

    def count(self, batches: Iterable[Arrays]) -> list[float]:
        """Return each count, added up over `batches` in their order."""
        totals = [0.0] * self._size
        # An honest counter draws no random numbers, but a stranger's must repeat itself too.
        seed_device(self._device, 0)
        with torch.no_grad(), torch_errors("counting the labels"):
            for batch in batches:
                counts = self._program(batch, self._tensors)
                totals = [total + float(count) for total, count in zip(totals, counts, strict=True)]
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
