"""These functions give every rank the same weights, optimiser state or Python object."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from node.rig.authentication import Key
from node.rig.horovod.collectives import broadcast_
from node.rig.horovod.handles import broadcast_async_, start_gather, synchronize
from node.rig.horovod.process_sets import ProcessSet, global_process_set, world_of
from node.rig.horovod.sparse import sparse_zeros
from node.rig.horovod.world import World, current, rank
from node.rig.matching import WhenJoined

_STATISTICS = ("running_mean", "running_var")
_statistics: WeakKeyDictionary[torch.UntypedStorage, list[Tensor]] = WeakKeyDictionary()


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[Tensor | tuple[str, Tensor]],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Broadcast `state_dict()`, `named_parameters()` or `parameters()`. A tied weight goes once."""
    if isinstance(params, Mapping):
        named = sorted(params.items())
    elif isinstance(params, Iterable) and not isinstance(params, Tensor | torch.nn.Module):
        named = [each if isinstance(each, tuple) else ("", each) for each in params]
    else:
        raise ValueError(f"Give model.state_dict() or its parameters, not {type(params).__name__}.")
    distinct: dict[object, tuple[str, Tensor]] = {}
    for name, value in named:
        if not isinstance(value, Tensor):
            raise ValueError(f"{name or value!r} is not a tensor. Use hvd.broadcast_object for it.")
        place = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
        distinct.setdefault(place, (name, value))
    count = broadcast_(torch.tensor(len(distinct)), root_rank, process_set=process_set)
    if count != len(distinct):
        raise ValueError(f"Rank {root_rank} has {count} tensors, and this one {len(distinct)}.")
    tensors = [tensor for _, tensor in distinct.values()]
    for handle in [broadcast_async_(each, root_rank, None, process_set) for each in tensors]:
        synchronize(handle)
    _remember_statistics(list(distinct.values()))


def _remember_statistics(named: list[tuple[str, Tensor]]) -> None:
    """Remember the model's running statistics for its optimiser, which never sees the model."""
    found = [tensor.data for name, tensor in named if _is_statistic(name, tensor)]
    for name, tensor in named:
        if found and not _is_statistic(name, tensor):
            _statistics[tensor.untyped_storage()] = found


def _is_statistic(name: object, tensor: Tensor) -> bool:
    return str(name).rpartition(".")[2] in _STATISTICS and tensor.dim() == 1


def statistics_beside(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return the running means and variances that were broadcast with any of these parameters."""
    lists = (_statistics.get(parameter.untyped_storage(), []) for parameter in parameters)
    return list({tensor.data_ptr(): tensor for each in lists for tensor in each}.values())


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Broadcast the moments and settings. Only the root needs any, and no step is taken.

    As in Horovod, a rank whose optimiser has no state yet gets a zero gradient for each trained
    parameter. `model` tells which embeddings need a sparse one.
    """
    if not optimizer.state:
        _zero_gradients(optimizer, model)
    state = broadcast_object(optimizer.state_dict(), root_rank, process_set=process_set)
    if rank() != root_rank:
        # Loading replaces the groups, which a scheduler may hold through an unwrapped optimiser.
        groups = optimizer.param_groups
        optimizer.load_state_dict(state)
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            group.update(loaded)
        optimizer.param_groups = groups


def _zero_gradients(optimizer: torch.optim.Optimizer, model: torch.nn.Module | None) -> None:
    sparse = {
        layer.weight
        for layer in (() if model is None else model.modules())
        if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag) and layer.sparse
    }
    are_all_sparse = isinstance(optimizer, torch.optim.SparseAdam)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.requires_grad:
                is_sparse = are_all_sparse or parameter in sparse
                parameter.grad = (sparse_zeros if is_sparse else torch.zeros_like)(parameter)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    is_root = rank() == root_rank
    is_sender = is_root and world_of(process_set).size > 1
    data = _pack(obj) if is_sender else torch.empty(0, dtype=torch.uint8, device="cpu")
    length = int(broadcast_(torch.tensor(len(data), device="cpu"), root_rank, name, process_set))
    data = broadcast_(data if is_root else data.new_empty(length), root_rank, name, process_set)
    return obj if is_root else _unpack(data)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    return gather_objects(world_of(process_set), obj, name, WhenJoined.FAIL)


def gather_objects(world: World, obj: Any, name: str | None, when_joined: WhenJoined) -> list[Any]:
    def split(gathered: Sequence[Tensor], counts: list[list[int]]) -> object:
        return gathered[0].split_with_sizes(counts[0])

    parts = synchronize(start_gather(world, [_pack(obj)], name, split, when_joined=when_joined))
    return list(map(_unpack, parts))


def _key() -> Key:
    """Return the ranks' key. A lone rank unpacks only what it has just packed, so any will do."""
    peers = current().peers
    return peers.key if peers else Key(b"")


def _pack(obj: object) -> Tensor:
    file = io.BytesIO()
    torch.save(obj, file)
    return _key().sign(file)


def _unpack(data: Tensor) -> Any:
    """Unpickle an object if a rank has signed it. GPU tensors are put on this rank's GPU."""

    def place(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
        return storage.cuda() if location.startswith("cuda") else None  # type: ignore[return-value]

    return torch.load(_key().verify(data), place, weights_only=False)  # type: ignore[arg-type]
