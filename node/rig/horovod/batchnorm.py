"""`SyncBatchNorm` normalises over the batches of all ranks together."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm

from node.rig.horovod.collectives import allgather, allreduce_
from node.rig.horovod.handles import Op
from node.rig.horovod.world import size, worlds


class SyncBatchNorm(_BatchNorm):
    """This takes any number of dimensions, on any device. The ranks' batches may differ in size."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"Expected a batch and channels, not {input.dim()} dimensions.")

    def forward(self, input: Tensor) -> Tensor:
        if (not self.training and self.running_mean is not None) or size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        if _needs_one_order(input):
            for peers in filter(None, (world.peers for world in worlds.values())):
                peers.may_overlap = False
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _moments(wide.detach())
        if self.training and self.track_running_stats:
            self._track(mean, variance * count / (count - 1))
        output: Tensor = _Normalize.apply(wide, count, mean, (variance + self.eps).rsqrt())  # type: ignore[no-untyped-call]
        if self.weight is not None:
            output = output * _by_channel(self.weight, input)
        if self.bias is not None:
            output = output + _by_channel(self.bias, input)
        return output.to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, new in ((self.running_mean, mean), (self.running_var, variance)):
            assert running is not None
            running.lerp_(new.to(running.dtype), weight)


def _needs_one_order(input: Tensor) -> bool:
    """NCCL can hang unless all ranks order their calls alike, even those of different groups."""
    return input.is_cuda


def _moments(input: Tensor) -> tuple[int, Tensor, Tensor]:
    """Pool each rank's mean and variance. Sums of squares would cancel when the mean is large."""
    own = input.new_zeros(1, 3, input.shape[1], dtype=torch.float64)
    if input.numel():
        own[0, 0] = input.numel() // input.shape[1]
        own[0, 1], own[0, 2] = torch.var_mean(input, _across(input), correction=0)
    counts, variances, means = allgather(own, "SyncBatchNorm").unbind(1)
    count = int(counts[:, 0].sum())
    if count < 2:
        raise ValueError("SyncBatchNorm needs more than one value a channel, over all ranks.")
    mean = (counts * means).sum(0) / count
    variance = (counts * (variances + (means - mean).square())).sum(0) / count
    return count, mean.to(input.dtype), variance.to(input.dtype)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, count: int, mean: Tensor, scale: Tensor) -> Tensor:
        ctx.count = count
        ctx.save_for_backward(input, mean, scale)
        return _normalize(input, mean, scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        input, mean, scale = ctx.saved_tensors
        normal, across = _normalize(input, mean, scale), _across(input)
        sums = torch.stack([gradient.sum(across), (gradient * normal).sum(across)])
        level, slope = allreduce_(sums, name="SyncBatchNorm", op=Op.Sum) / ctx.count
        centred = gradient - _by_channel(level, input) - normal * _by_channel(slope, input)
        return centred * _by_channel(scale, input), None, None, None


def _normalize(input: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    return (input - _by_channel(mean, input)) * _by_channel(scale, input)


def _across(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _by_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.view(-1, *[1] * (input.dim() - 2))
