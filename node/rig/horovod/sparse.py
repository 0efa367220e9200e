"""Sparse tensors are reduced by gathering every rank's indices and values, and adding them up."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from node.rig.horovod.buffers import scale
from node.rig.horovod.handles import Op, start_gather, sum_or_average, synchronize
from node.rig.horovod.process_sets import ProcessSet, global_process_set, world_of
from node.rig.horovod.world import World
from node.rig.matching import WhenJoined


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: Op, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Start the reduction of a COO tensor, and return a function that waits for the result."""
    world, op = world_of(process_set), sum_or_average(op, "Sparse tensors")
    if not isinstance(tensor, Tensor) or not tensor.is_sparse:
        raise ValueError("Expected a sparse COO tensor. Use tensor.to_sparse(), or hvd.allreduce.")
    shape = tensor.shape

    def result(gathered: Sequence[Tensor], _counts: object) -> Tensor:
        return _add_up(gathered[0], gathered[1], shape, world, op)

    common = {"sparse shape": list(shape), "op": op.value}
    handle = start_gather(world, _entries(tensor), name, result, common)
    return cache(lambda: synchronize(handle))


def reduce_sparse_gradients(world: World, parameters: Mapping[Tensor, int], op: Op) -> None:
    """Reduce the gradients of `parameters`, each of which has its number of sparse dimensions.

    As in one process, a gradient stays None if no rank has one, and is dense if any rank's is.
    """
    gradients = [parameter.grad for parameter in parameters]
    own = [(each is not None, each is not None and not each.is_sparse) for each in gradients]
    tensors = [torch.tensor([own], device=next(iter(parameters)).device)]
    for parameter, dimensions in parameters.items():
        tensors += _entries(_sparse_gradient(parameter, dimensions))
    handle = start_gather(
        world, tensors, "sparse gradients", lambda rows, _: rows, when_joined=WhenJoined.WAIT
    )
    marks, *entries = synchronize(handle)
    for parameter, (exists, is_dense), indices, values in zip(
        parameters, marks.any(0).tolist(), entries[::2], entries[1::2], strict=True
    ):
        if exists:
            total = _add_up(indices, values, parameter.shape, world, op)
            parameter.grad = total.to_dense() if is_dense else total


def sparse_zeros(like: Tensor, dimensions: int = 1) -> Tensor:
    indices = like.new_empty(dimensions, 0, dtype=torch.int64)
    values = like.new_empty(0, *like.shape[dimensions:])
    return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False)


def _sparse_gradient(parameter: Tensor, dimensions: int) -> Tensor:
    gradient = parameter.grad
    if gradient is None:
        return sparse_zeros(parameter, dimensions)
    if gradient.is_sparse and gradient.sparse_dim() == dimensions:
        return gradient
    return gradient.to_dense().to_sparse(dimensions)


def _entries(tensor: Tensor) -> list[Tensor]:
    """Return the indices and the values, with one row in each for every distinct index."""
    distinct = tensor.detach().coalesce()
    return [distinct.indices().T, distinct.values()]


def _add_up(indices: Tensor, values: Tensor, shape: torch.Size, world: World, op: Op) -> Tensor:
    total = torch.sparse_coo_tensor(indices.T, values, shape, check_invariants=False).coalesce()
    scale(total.values(), 1, world.size if op is Op.Average else 1)
    return total
