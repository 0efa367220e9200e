"""These collectives wait for their result. Those that make a new tensor are differentiable."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from node.rig.horovod import handles
from node.rig.horovod.buffers import checked
from node.rig.horovod.handles import Op, synchronize
from node.rig.horovod.process_sets import ProcessSet, global_process_set, world_of
from node.rig.horovod.world import rank


class Compressor:
    """A compressor sends floating-point numbers as `dtype`, or unchanged if that is None."""

    dtype: torch.dtype | None = None

    @classmethod
    def compress(cls, tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        narrow = tensor.to(cls.dtype) if cls.dtype and tensor.is_floating_point() else tensor
        return narrow, tensor.dtype

    @classmethod
    def decompress(cls, tensor: Tensor, ctx: torch.dtype) -> Tensor:
        return tensor.to(ctx)


class FP16Compressor(Compressor):
    dtype = torch.float16


class Compression:
    none = Compressor
    fp16 = FP16Compressor


class _Linear(torch.autograd.Function):
    """This attaches outputs that are already computed to their inputs, with `back` as backward."""

    @staticmethod
    def forward(
        ctx: Any, outputs: list[Tensor], back: Callable[..., Any], *_inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.back = back
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.back(*gradients)


def _derived(output: Tensor, tensor: Tensor, back: Callable[[Tensor], Tensor]) -> Tensor:
    return _all_derived([output], [tensor], lambda gradient: [back(gradient)])[0]


def _all_derived(
    outputs: Sequence[Tensor], tensors: Sequence[Tensor], back: Callable[..., Sequence[Tensor]]
) -> list[Tensor]:
    return list(_Linear.apply(list(outputs), back, *tensors))  # type: ignore[no-untyped-call]


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    factors = prescale_factor, postscale_factor
    return grouped_allreduce([tensor], average, name, compression, op, *factors, process_set)[0]


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    def start(narrow: list[Tensor]) -> int:
        return handles.grouped_allreduce_async(narrow, average, name, *how)

    def back(*gradients: Tensor) -> list[Tensor]:
        return grouped_allreduce(gradients, average, name, Compression.none, *how)

    how = op, prescale_factor, postscale_factor, process_set
    return _compressed(tensors, compression, start, back)


def _compressed(
    tensors: Sequence[Tensor],
    compression: type[Compressor],
    start: Callable[[list[Tensor]], int],
    back: Callable[..., Sequence[Tensor]],
) -> list[Tensor]:
    """Run a reduction on the compressed tensors, and decompress its results."""
    packed = [compression.compress(checked(tensor)) for tensor in tensors]
    narrow = [tensor for tensor, _ in packed]
    reduced = _all_derived(synchronize(start(narrow)), narrow, back)
    return [
        compression.decompress(each, how) for each, (_, how) in zip(reduced, packed, strict=True)
    ]


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    factors = prescale_factor, postscale_factor
    return grouped_allreduce_([tensor], average, name, op, *factors, process_set)[0]


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    factors = prescale_factor, postscale_factor
    handle = handles.grouped_allreduce_async_(tensors, average, name, op, *factors, process_set)
    return list(synchronize(handle))


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: Op = Op.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Reduce the ranks' tensors, and return this rank's share of the rows."""
    factors = prescale_factor, postscale_factor
    return grouped_reducescatter([tensor], name, compression, op, process_set, *factors)[0]


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: Op = Op.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    def start(narrow: list[Tensor]) -> int:
        factors = prescale_factor, postscale_factor
        return handles.grouped_reducescatter_async(narrow, name, op, process_set, *factors)

    def back(*gradients: Tensor) -> tuple[Tensor, ...]:
        # As in Horovod, this is the gradient of the sum of the ranks' losses, times their number.
        ranks = world_of(process_set).size if op is Op.Sum else 1
        factor = prescale_factor * postscale_factor * ranks
        return grouped_allgather([each * factor for each in gradients], name, process_set)

    return _compressed(tensors, compression, start, back)


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Return every rank's rows, in the order of the ranks. Their numbers may differ."""
    return grouped_allgather([tensor], name, process_set)[0]


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    world, tensors = world_of(process_set), list(tensors)
    gathered, counts = synchronize(handles.start_gather(world, tensors, name, lambda *both: both))
    shapes = [tensor.shape for tensor in tensors]

    def back(*gradients: Tensor) -> list[Tensor]:
        means = grouped_allreduce(gradients, name=name, process_set=process_set)
        return [
            mean.split_with_sizes(rows)[world.rank].reshape(shape)
            for mean, rows, shape in zip(means, counts, shapes, strict=True)
        ]

    return tuple(_all_derived(gathered, tensors, back))


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    def back(gradient: Tensor) -> Tensor:
        mean = allreduce(gradient, name=name, process_set=process_set)
        return mean if rank() == root_rank else torch.zeros_like(mean)

    handle = handles.broadcast_async(tensor, root_rank, name, process_set)
    return _derived(synchronize(handle), tensor, back)


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    synchronize(handles.broadcast_async_(tensor, root_rank, name, process_set))
    return tensor


def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """Exchange rows between the ranks. With `splits`, also return how many came from each."""
    rows, received = synchronize(handles.alltoall_async(tensor, splits, name, process_set))
    counts = received.tolist()
    output = _derived(
        rows, tensor, lambda gradient: alltoall(gradient, counts, name, process_set)[0]
    )
    return output if splits is None else (output, received)
