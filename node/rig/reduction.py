"""One all-reduce of a flat buffer, with its scaling and compression."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Reduction:
    is_average: bool = True
    predivide: float = 1.0
    """Divides the terms, and multiplies their sum back. It keeps a narrow type in range."""
    wire: torch.dtype | None = None
    """The type that floating-point numbers travel as."""

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        return self.wire if self.wire and tensor.is_floating_point() else tensor.dtype


class Flight:
    """Starts at once. The result replaces the buffer's contents."""

    def __init__(self, buffer: Tensor, reduction: Reduction, group: dist.ProcessGroup) -> None:
        self._buffer = buffer
        self._scale = reduction.predivide / (group.size() if reduction.is_average else 1)
        if reduction.predivide != 1:
            buffer.div_(reduction.predivide)
        self._wire = buffer.to(reduction.dtype_of(buffer))
        self._work = dist.all_reduce(self._wire, group=group, async_op=True)

    def land(self) -> None:
        self._work.wait()
        if self._wire is not self._buffer:
            self._buffer.copy_(self._wire)
        if self._scale != 1:
            self._buffer.mul_(self._scale)
