"""A reduction is one all-reduce of a flat buffer, with its scaling and compression."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Reduction:
    is_average: bool = True
    predivide: float = 1.0
    """The terms are divided by this and their sum multiplied, to keep a narrow type in range."""
    wire: torch.dtype | None = None
    """Floating-point numbers travel as this type."""

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        return self.wire if self.wire and tensor.is_floating_point() else tensor.dtype

    def factors(self, tensor: Tensor, ranks: int) -> tuple[float, float]:
        """Return the factor for the terms, and the factor for their sum."""
        divisor = ranks if self.is_average else 1
        # The terms are scaled on their way into the buffer, for free. Only float16 would underflow.
        if self.predivide == 1 and self.dtype_of(tensor) != torch.float16:
            return 1 / divisor, 1
        return 1 / self.predivide, self.predivide / divisor


class PendingReduction:
    """The all-reduce starts at once, on terms that are already scaled. Its result replaces them."""

    def __init__(self, terms: Tensor, reduction: Reduction, group: dist.ProcessGroup) -> None:
        self._buffer = terms
        self._factor = reduction.factors(terms, group.size())[1]
        self._wire = terms.to(reduction.dtype_of(terms))
        self._work = dist.all_reduce(self._wire, group=group, async_op=True)

    def wait(self) -> None:
        self._work.wait()
        if self._wire is not self._buffer:
            self._buffer.copy_(self._wire)
        if self._factor != 1:
            self._buffer.mul_(self._factor)
