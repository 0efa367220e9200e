"""These collectives return at once, with a handle for `poll` and `synchronize`."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from node.rig.horovod.omissions import check_process_set, global_process_set, left_out
from node.rig.horovod.world import current
from node.rig.matching import Note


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


def poll(handle: int) -> bool:
    calls = current().calls
    if handle not in calls:
        raise ValueError(f"Handle {handle} was never given out, or is already synchronized.")
    return calls[handle].result.done()


def synchronize(handle: int) -> Any:
    """Wait for the call and return its result. A handle gives it once, and None after that."""
    world = current()
    return world.finish(handle) if handle in world.calls else None


def barrier(process_set: object = global_process_set) -> None:
    check_process_set(process_set)
    synchronize(current().start("barrier", None, Note({}), lambda _: None))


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


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = global_process_set,
) -> int:
    factors = prescale_factor, postscale_factor
    return allreduce_async_(_copy(tensor), average, name, op, *factors, process_set)


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = global_process_set,
) -> int:
    check_process_set(process_set)
    factors = prescale_factor, postscale_factor
    return _start_reduce([tensor], tensor, name, choose_op(average, op), *factors)


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = global_process_set,
) -> int:
    copies, factors = list(map(_copy, tensors)), (prescale_factor, postscale_factor)
    return grouped_allreduce_async_(copies, average, name, op, *factors, process_set)


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = global_process_set,
) -> int:
    check_process_set(process_set)
    tensors, factors = tuple(tensors), (prescale_factor, postscale_factor)
    return _start_reduce(tensors, tensors, name, choose_op(average, op), *factors)


def _start_reduce(
    tensors: Sequence[Tensor], result: object, name: str | None, op: Op, before: float, after: float
) -> int:
    world = current()

    def reduce(flat: Tensor) -> None:
        _scale(flat, before)
        if world.group:
            dist.all_reduce(flat, _TORCH_OPS[op], world.group)
        _scale(flat, after, world.size if op is Op.Average else 1)

    def run(_: object) -> object:
        _as_flat(tensors, reduce)
        return result

    common = {**_describe(tensors), "op": op.value, "scale factors": (before, after)}
    return _start("allreduce", name, tensors, Note(common), run)


def _scale(flat: Tensor, factor: float, divisor: int = 1) -> None:
    """Scale the tensor in place. Integers stay integers, rounded towards zero."""
    if factor == divisor == 1:
        return
    if flat.is_floating_point() or flat.is_complex():
        (flat if factor == 1 else flat.mul_(factor)).div_(divisor)
    elif factor == 1:
        flat.copy_(flat.div(divisor, rounding_mode="trunc"))
    else:
        flat.copy_(flat.double() * factor / divisor)


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: object = global_process_set,
) -> int:
    return broadcast_async_(_copy(tensor), root_rank, name, process_set)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: object = global_process_set,
) -> int:
    check_process_set(process_set)
    world = current()
    if not 0 <= root_rank < world.size:
        raise ValueError(f"root_rank must be from 0 to {world.size - 1}, not {root_rank}.")

    def send(flat: Tensor) -> None:
        dist.broadcast(_as_bytes(flat), root_rank, world.group)

    def run(_: object) -> Tensor:
        if world.group:
            _as_flat([tensor], send)
        return tensor

    note = Note({**_describe([tensor]), "root_rank": root_rank})
    return _start("broadcast", name, [tensor], note, run)


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: object = global_process_set
) -> int:
    check_process_set(process_set)
    return start_gather(tensor, name, lambda gathered, _: gathered)


def start_gather(
    tensor: Tensor, name: str | None, result: Callable[[Tensor, list[int]], object]
) -> int:
    """Start an all-gather. `result` is called with all the rows and how many each rank gave."""
    common, group = _describe([tensor], skip=1), current().group
    rows = torch.atleast_1d(tensor.data)  # type: ignore[no-untyped-call]

    def run(counts: list[int]) -> object:
        if group is None:
            return result(_copy(rows), counts)
        # gloo gathers only equal lengths.
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        if padded.numel():
            dist.all_gather(list(map(_as_bytes, parts)), _as_bytes(padded), group)
        return result(torch.cat([p[:n] for p, n in zip(parts, counts, strict=True)]), counts)

    return _start("allgather", name, [tensor], Note(common, len(rows)), run)


def alltoall_async(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: object = global_process_set,
) -> int:
    """Start an all-to-all, whose result is the rows received and how many came from each rank."""
    check_process_set(process_set)
    world, common = current(), _describe([tensor], skip=1)
    sent = _split_rows(len(tensor), splits, world.size)

    def run(all_sent: list[list[int]]) -> tuple[Tensor, Tensor]:
        received = [each[world.rank] for each in all_sent]
        output = tensor.new_empty(sum(received), *tensor.shape[1:])
        if world.group is None:
            output.copy_(tensor.data)
        else:
            width = tensor.shape[1:].numel() * tensor.element_size()
            lengths = ([count * width for count in counts] for counts in (received, sent))
            dist.all_to_all_single(_as_bytes(output), _as_bytes(tensor.data), *lengths, world.group)
        device = splits.device if isinstance(splits, Tensor) else "cpu"
        return output, torch.tensor(received, dtype=torch.int32, device=device)

    return _start("alltoall", name, [tensor], Note(common, sent), run)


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
    kind: str, name: str | None, tensors: Sequence[Tensor], note: Note, run: Callable[[Any], object]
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

    return current().start(kind, name, note, run_as_caller)


def _describe(tensors: Sequence[Tensor], skip: int = 0) -> dict[str, object]:
    tensors = list(map(checked, tensors))
    return {
        "shape": ", ".join(str(["any"] * skip + list(each.shape[skip:])) for each in tensors),
        "type": ", ".join(f"{each.dtype} on {each.device.type}" for each in tensors),
    }


def checked(tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"Expected a tensor, not {type(tensor).__name__}. Use torch.tensor(...).")
    if tensor.layout is not torch.strided:
        raise left_out("sparse_allreduce_async")
    return tensor


def _copy(tensor: Tensor) -> Tensor:
    return checked(tensor).detach().clone(memory_format=torch.contiguous_format)


def _flatten(contiguous: Tensor) -> Tensor:
    """Return a flat view. Unlike `view`, this gives even a single element a stride of one."""
    return contiguous.as_strided([contiguous.numel()], [1])


def _as_bytes(tensor: Tensor) -> Tensor:
    """View a tensor as bytes, since gloo can move those but knows only some other types."""
    return _flatten(tensor.contiguous()).view(torch.uint8)


def _as_flat(tensors: Sequence[Tensor], change: Callable[[Tensor], None]) -> None:
    """Apply `change` in place to one flat buffer for each type and device."""
    kinds: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel():
            kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor.data)
    for members in kinds.values():
        if len(members) == 1 and members[0].is_contiguous():
            change(_flatten(members[0]))
            continue
        flat = torch.cat([member.reshape(-1) for member in members])
        change(flat)
        parts = flat.split_with_sizes([member.numel() for member in members])
        for member, part in zip(members, parts, strict=True):
            member.copy_(part.view(member.shape))
