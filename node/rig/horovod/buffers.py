"""These functions check a collective's tensors, and lay them out as the backends need them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def describe(tensors: Sequence[Tensor], skip: int = 0) -> dict[str, object]:
    tensors = list(map(checked, tensors))
    return {
        "shape": ", ".join(str(["any"] * skip + list(each.shape[skip:])) for each in tensors),
        "type": ", ".join(f"{each.dtype} on {each.device.type}" for each in tensors),
    }


def checked(tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"Expected a tensor, not {type(tensor).__name__}. Use torch.tensor(...).")
    if tensor.layout is not torch.strided:
        raise ValueError("Expected a dense tensor. Use hvd.sparse_allreduce_async or to_dense().")
    return tensor


def copy_of(tensor: Tensor) -> Tensor:
    return checked(tensor).detach().clone(memory_format=torch.contiguous_format)


def _flatten(contiguous: Tensor) -> Tensor:
    """Return a flat view. Unlike `view`, this gives even a single element a stride of one."""
    return contiguous.as_strided([contiguous.numel()], [1])


def as_bytes(tensor: Tensor) -> Tensor:
    """View a tensor as bytes, since gloo can move those but knows only some other types."""
    return _flatten(tensor.contiguous()).view(torch.uint8)


def as_flat(tensors: Sequence[Tensor], change: Callable[[Tensor], None]) -> None:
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


def scale(flat: Tensor, factor: float, divisor: int = 1) -> None:
    """Scale the tensor in place. Integers stay integers, rounded towards zero."""
    if factor == divisor == 1:
        return
    if flat.is_floating_point() or flat.is_complex():
        (flat if factor == 1 else flat.mul_(factor)).div_(divisor)
    elif factor == 1:
        flat.copy_(flat.div(divisor, rounding_mode="trunc"))
    else:
        flat.copy_(flat.double() * factor / divisor)
