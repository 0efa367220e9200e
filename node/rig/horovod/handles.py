"""These collectives return at once, with a handle for `poll` and `synchronize`."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from node.rig.horovod.buffers import as_bytes, as_flat, checked, copy_of, describe, scale
from node.rig.horovod.omissions import left_out
from node.rig.horovod.process_sets import ProcessSet, global_process_set, world_of
from node.rig.horovod.world import World, calls, current
from node.rig.matching import Note, WhenJoined


class Op(Enum):
    Average = "Average"
    Sum = "Sum"
    Adasum = "Adasum"
    Min = "Min"
    Max = "Max"
    Product = "Product"


_TORCH_OPS = {
    Op.Average: dist.ReduceOp.SUM,
    Op.Sum: dist.ReduceOp.SUM,
    Op.Min: dist.ReduceOp.MIN,
    Op.Max: dist.ReduceOp.MAX,
    Op.Product: dist.ReduceOp.PRODUCT,
}


class _Terms(NamedTuple):
    """This is what a joined rank must know to add zeros to an all-reduce."""

    op: Op
    kinds: list[tuple[int, torch.dtype, bool]]
    """Each tensor has its number of elements, its type, and whether it is on a GPU."""


def poll(handle: int) -> bool:
    current()
    if handle not in calls:
        raise ValueError(f"Handle {handle} was never given out, or is already synchronized.")
    return calls[handle].result.done()


def synchronize(handle: int) -> Any:
    """Wait for the call and return its result. A handle gives it once, and None after that."""
    current()
    if (call := calls.get(handle)) is None:
        return None
    try:
        return call.wait()
    finally:
        if call.result.done():
            del calls[handle]


def barrier(process_set: ProcessSet = global_process_set) -> None:
    note = Note({}, _Terms(Op.Sum, []), WhenJoined.STAND_IN)
    synchronize(world_of(process_set).start("barrier", None, note, lambda _: None))


def choose_op(average: bool | None, op: Op | None) -> Op:
    if op is None:
        return Op.Average if average is None or average else Op.Sum
    if average is not None:
        raise ValueError("Give op or average, and not both.")
    if op is Op.Adasum:
        raise left_out("Adasum")
    if not isinstance(op, Op):
        raise ValueError(f"op must be hvd.Average, Sum, Min, Max or Product, not {op!r}.")
    return op


def sum_or_average(op: Op, subject: str) -> Op:
    if (op := choose_op(None, op)) not in (Op.Average, Op.Sum):
        raise ValueError(f"{subject} are reduced by hvd.Average or hvd.Sum, not hvd.{op.value}.")
    return op


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    factors = prescale_factor, postscale_factor
    return allreduce_async_(copy_of(tensor), average, name, op, *factors, process_set)


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    world, factors = world_of(process_set), (prescale_factor, postscale_factor)
    return _start_reduce(world, [tensor], tensor, name, choose_op(average, op), *factors)


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    copies, factors = list(map(copy_of, tensors)), (prescale_factor, postscale_factor)
    return grouped_allreduce_async_(copies, average, name, op, *factors, process_set)


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    world = world_of(process_set)
    tensors, factors = tuple(tensors), (prescale_factor, postscale_factor)
    return _start_reduce(world, tensors, tensors, name, choose_op(average, op), *factors)


def _start_reduce(
    world: World,
    tensors: Sequence[Tensor],
    result: object,
    name: str | None,
    op: Op,
    before: float,
    after: float,
) -> int:
    def reduce(flat: Tensor) -> None:
        scale(flat, before)
        if world.group:
            dist.all_reduce(flat, _TORCH_OPS[op], world.group)
        scale(flat, after, world.size if op is Op.Average else 1)

    def run(_: object) -> object:
        as_flat(tensors, reduce)
        return result

    common = {**describe(tensors), "op": op.value, "scale factors": (before, after)}
    terms = _Terms(op, [(each.numel(), each.dtype, each.is_cuda) for each in tensors])
    return _start(world, "allreduce", name, tensors, Note(common, terms, WhenJoined.STAND_IN), run)


def reduce_zeros(world: World, gpu: int, terms: _Terms) -> None:
    """Take part in an all-reduce that only other ranks have called, with zeros as the terms."""
    zeros = [
        torch.zeros(count, dtype=dtype, device=f"cuda:{gpu}" if is_cuda else "cpu")
        for count, dtype, is_cuda in terms.kinds
    ]
    as_flat(zeros, lambda flat: dist.all_reduce(flat, _TORCH_OPS[terms.op], world.group))


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: Op = Op.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    factors = prescale_factor, postscale_factor
    return _start_scatter(world_of(process_set), [tensor], itemgetter(0), name, op, *factors)


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: Op = Op.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    factors = prescale_factor, postscale_factor
    return _start_scatter(world_of(process_set), list(tensors), tuple, name, op, *factors)


def _start_scatter(
    world: World,
    tensors: Sequence[Tensor],
    result: Callable[[list[Tensor]], object],
    name: str | None,
    op: Op,
    before: float,
    after: float,
) -> int:
    """Start a reduce-scatter. Where the rows do not divide evenly, the first ranks get one more."""
    op = sum_or_average(op, "The rows of a reducescatter")
    if any(checked(tensor).dim() == 0 for tensor in tensors):
        raise ValueError("reducescatter splits the first dimension, and a scalar has none.")
    copies = list(map(copy_of, tensors))

    def reduce(terms: Tensor) -> Tensor:
        each, extra = divmod(len(terms), world.size)
        counts = [each + (rank < extra) for rank in range(world.size)]
        own = counts[world.rank]
        scale(terms, before)
        # gloo's own reduce-scatter is a whole all-reduce, which sends twice as much as this.
        rows = _swap_rows(world, terms, counts, [own] * world.size)
        total = rows.view(world.size, own, *terms.shape[1:]).sum(0, dtype=terms.dtype)
        scale(total, after, world.size if op is Op.Average else 1)
        return total

    note = Note({**describe(copies), "op": op.value, "scale factors": (before, after)})
    return _start(
        world, "reducescatter", name, copies, note, lambda _: result(list(map(reduce, copies)))
    )


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    return broadcast_async_(copy_of(tensor), root_rank, name, process_set)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    world = world_of(process_set)
    if root_rank not in world.ranks:
        raise ValueError(f"root_rank must be one of {world.ranks}, not {root_rank}.")

    def send(flat: Tensor) -> None:
        dist.broadcast(as_bytes(flat), root_rank, world.group)

    def run(_: object) -> Tensor:
        if world.group:
            as_flat([tensor], send)
        return tensor

    note = Note({**describe([tensor]), "root_rank": root_rank})
    return _start(world, "broadcast", name, [tensor], note, run)


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return start_gather(world_of(process_set), [tensor], name, lambda gathered, _: gathered[0])


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return start_gather(world_of(process_set), list(tensors), name, lambda gathered, _: gathered)


def start_gather(
    world: World,
    tensors: Sequence[Tensor],
    name: str | None,
    result: Callable[[tuple[Tensor, ...], list[list[int]]], object],
    common: Mapping[str, object] | None = None,
    when_joined: WhenJoined = WhenJoined.FAIL,
) -> int:
    """Start an all-gather, for which the ranks must also agree on `common`.

    `result` is called with all the rows of each tensor, and how many of them each rank gave.
    """
    common = {**(common or {}), **describe(tensors, skip=1)}
    own = [torch.atleast_1d(tensor.data) for tensor in tensors]  # type: ignore[no-untyped-call]

    def run(lengths: list[list[int]]) -> object:
        counts = list(map(list, zip(*lengths, strict=True)))
        return result(tuple(map(partial(_gather_rows, world), own, counts)), counts)

    note = Note(common, list(map(len, own)), when_joined)
    return _start(world, "allgather", name, tensors, note, run)


def _gather_rows(world: World, rows: Tensor, counts: list[int]) -> Tensor:
    if world.group is None:
        return copy_of(rows)
    # gloo gathers only equal lengths.
    padded = rows.new_zeros(max(counts), *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in counts]
    if padded.numel():
        dist.all_gather(list(map(as_bytes, parts)), as_bytes(padded), world.group)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def alltoall_async(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start an all-to-all, whose result is the rows received and how many came from each rank."""
    world, common = world_of(process_set), describe([tensor], skip=1)
    sent = _split_rows(len(tensor), splits, world.size)

    def run(all_sent: list[list[int]]) -> tuple[Tensor, Tensor]:
        received = [each[world.rank] for each in all_sent]
        output = _swap_rows(world, tensor.data, sent, received)
        device = splits.device if isinstance(splits, Tensor) else "cpu"
        return output, torch.tensor(received, dtype=torch.int32, device=device)

    return _start(world, "alltoall", name, [tensor], Note(common, sent), run)


def _swap_rows(world: World, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Send each rank its count of `rows` in order, and return the rows that the ranks send here."""
    if world.group is None:
        return copy_of(rows)
    output = rows.new_empty(sum(received), *rows.shape[1:])
    width = rows.shape[1:].numel() * rows.element_size()
    lengths = ([count * width for count in counts] for counts in (received, sent))
    dist.all_to_all_single(as_bytes(output), as_bytes(rows), *lengths, world.group)
    return output


def _split_rows(rows: int, splits: Tensor | Sequence[int] | None, ranks: int) -> list[int]:
    if splits is None:
        if rows % ranks:
            raise ValueError(
                f"{rows} rows cannot be split evenly among {ranks} ranks. Give splits."
            )
        return [rows // ranks] * ranks
    counts: list[int] = torch.as_tensor(splits).reshape(-1).tolist()
    are_counts = all(isinstance(count, int) and count >= 0 for count in counts)
    if not are_counts or len(counts) != ranks or sum(counts) != rows:
        raise ValueError(f"splits must be {ranks} counts that add up to {rows}, not {counts}.")
    return counts


def _start(
    world: World,
    kind: str,
    name: str | None,
    tensors: Sequence[Tensor],
    note: Note,
    run: Callable[[Any], object],
) -> int:
    """Start a call on another thread, which adopts the caller's CUDA stream and inference mode."""
    devices = [tensor.device for tensor in tensors if tensor.is_cuda]
    stream = torch.cuda.current_stream(devices[0]) if devices else None
    is_inference = torch.is_inference_mode_enabled()

    def run_as_caller(owns: list[Any]) -> object:
        with torch.inference_mode(is_inference), torch.no_grad():
            if stream is None:
                return run(owns)
            with torch.cuda.device(stream.device), torch.cuda.stream(stream):
                return run(owns)

    return world.start(kind, name, note, run_as_caller)
