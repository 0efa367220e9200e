"""Gradients travel in flat buffers, where each has a slot."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from market.base.errors import TensorbidError


class Marks(NamedTuple):
    """These flags say what happened to a gradient in this step. Ranks combine them with OR."""

    is_sent: bool
    is_dropped: bool
    """It was set to None after it had been sent."""
    has_extra: bool
    """A backward pass added to it after it had been sent."""
    is_sparse: bool


@dataclass(eq=False)
class GradientSlot:
    """A packed slot belongs to the all-reduce, so later backward passes accumulate beside it."""

    parameter: Tensor
    name: str
    factor: Tensor
    """This is a tensor, since torch would wrap a number in one at every call."""
    segment: Tensor = field(init=False)
    view: Tensor = field(init=False)
    passes: int = 0
    is_packed: bool = False
    _is_filled: bool = False
    _is_dropped: bool = False
    _is_sparse: bool = False
    _held: Tensor | None = None
    _version: int = 0

    def place(self, segment: Tensor) -> None:
        strides = torch.empty_like(self.parameter, device="meta").stride()
        self.segment = segment
        # `data` counts in-place changes by itself, and not with the rest of the buffer.
        self.view = segment.as_strided(self.parameter.shape, strides).data

    def keep(self) -> None:
        """Move the gradient into the buffer for good, so that nothing is ever copied back."""
        gradient = self.parameter.grad
        if gradient is not None and gradient is not self.view:
            self.view.copy_(self._dense(gradient))
            self.parameter.grad = self.view

    def pack(self) -> None:
        """Move the gradient as `keep` does, and scale it in the same pass."""
        gradient, view = self.parameter.grad, self.view
        if gradient is None:
            view.zero_()
            self._held = None
        else:
            torch.mul(self._dense(gradient), self.factor, out=view)
            self.parameter.grad = self._held = view
        self.is_packed, self._is_filled, self._version = True, gradient is not None, view._version

    def hold(self) -> None:
        self._held = self.parameter.grad
        self._version = 0 if self._held is None else self._held._version

    def step_aside(self) -> None:
        """Give autograd another tensor to accumulate into."""
        self._check()
        if self.parameter.grad is self.view:
            self.parameter.grad = torch.zeros_like(self.view)
        self.hold()

    def marks(self) -> Marks:
        self._check()
        gradient = self.parameter.grad
        has_extra = gradient is not None and gradient is not self.view
        is_sent = self._is_filled and not self._is_dropped
        return Marks(is_sent, self._is_dropped, has_extra, self._is_sparse)

    def pack_extra(self) -> None:
        gradient = self.parameter.grad
        if gradient is not None and gradient is not self.view:
            self.view.add_(gradient.detach())
        self.view.mul_(self.factor)

    def reopen(self, marks: Marks) -> None:
        """End the step. A gradient that no rank computed stays None, as in one process."""
        if not marks.is_sent and not marks.has_extra:
            self.parameter.grad = None
        elif marks.is_sparse:
            self.parameter.grad = self.view.to_sparse(1)
        elif self.parameter.grad is not self.view:
            self.parameter.grad = self.view
        self.passes, self.is_packed, self._is_dropped, self._held = 0, False, False, None

    def _dense(self, gradient: Tensor) -> Tensor:
        if gradient.is_sparse:
            self._is_sparse, gradient = True, gradient.to_dense()
        return gradient.detach() if gradient.requires_grad else gradient

    def _check(self) -> None:
        gradient = self.parameter.grad
        if gradient is None:
            self._is_dropped = self._is_filled
        elif gradient is not self._held or gradient._version != self._version:
            raise TensorbidError(
                f"The gradient of {self.name} was changed while it was being sent. Call "
                "optimizer.synchronize() before you clip or scale gradients, and then step "
                "inside `with optimizer.skip_synchronize():`."
            )


class GradientBucket:
    """A bucket's gradients travel together, in one flat buffer for each type and device."""

    def __init__(self, slots: Sequence[GradientSlot], spare: int = 0) -> None:
        self.slots = slots
        self.buffers: list[Tensor] = []
        kinds: dict[tuple[torch.dtype, torch.device], list[GradientSlot]] = {}
        for slot in slots:
            kinds.setdefault((slot.parameter.dtype, slot.parameter.device), []).append(slot)
        for (dtype, device), members in kinds.items():
            counts = [slot.parameter.numel() for slot in members]
            self.buffers.append(torch.zeros(sum(counts) + spare, dtype=dtype, device=device))
            *segments, self.spare = self.buffers[-1].split_with_sizes([*counts, spare])
            for slot, segment in zip(members, segments, strict=True):
                slot.place(segment)
