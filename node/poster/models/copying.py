"""Copy a module that comes from Python, so that the caller's own stays as it is.

`copy.deepcopy` alone would lose the hooks on parameters, and separate tensors that share memory.
"""

import copy
from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from market.base.errors import InputError
from node.poster.models.capture import named_tensors
from node.poster.models.model import Loss
from node.poster.usercode import user_errors


def copy_module(module: nn.Module, loss: Loss) -> tuple[nn.Module, Loss, dict[int, str]]:
    """Copy the module. A loss that is a module is copied with it, so they still share weights.

    The last result names, by `id`, each tensor that stands for a trained weight but would not
    follow it. Those are the caller's own weights, and the copies of their aliases.
    """
    aliases = find_aliases(module)
    copies: dict[int, object] = {}
    with user_errors("Copying the model", "It must work with copy.deepcopy."):
        copied = copy.deepcopy(module, copies)
        copied_loss = copy.deepcopy(loss, copies) if isinstance(loss, nn.Module) else loss
    weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    for weight in weights.values():
        duplicate = copies.get(id(weight))
        if isinstance(duplicate, Tensor) and not is_lazy(duplicate):
            for hook in (weight._backward_hooks or {}).values():
                duplicate.register_hook(hook)  # type: ignore[no-untyped-call]
            for hook in (weight._post_accumulate_grad_hooks or {}).values():
                duplicate.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
    originals = {id(weight): name for name, weight in weights.items()}
    originals |= {id(copies[alias]): name for alias, name in aliases.items() if alias in copies}
    return copied, copied_loss, originals


def check_no_shared_memory(module: nn.Module) -> None:
    """Refuse two tensors that are tied by their memory, of which a job would make two."""
    _refuse_shared_memory(_with_attributes(module))


def find_aliases(module: nn.Module) -> dict[int, str]:
    """Return, by `id`, the plain attributes in a weight's memory, each with the weight's name.

    The tensor that a parameter was made from is one, and does no harm unless it is read. Parameters
    and buffers that are tied by their memory are refused.
    """
    _refuse_shared_memory(named_tensors(module).items())
    return {id(tensor): other for _, tensor, other in _sharing_memory(_with_attributes(module))}


def _with_attributes(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from named_tensors(module).items()
    for prefix, each in module.named_modules():
        for key, value in vars(each).items():
            if isinstance(value, Tensor):
                yield f"{prefix}.{key}".lstrip("."), value


def _sharing_memory(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor, str]]:
    """Yield each tensor that lies in an earlier one, with that one's name, if either is trained."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in tensors:
        if is_lazy(tensor) or tensor.is_sparse or not tensor.data_ptr():
            continue
        other_name, other = first.setdefault(tensor.data_ptr(), (name, tensor))
        if other is not tensor and (other.requires_grad or tensor.requires_grad):
            yield name, tensor, other_name


def _refuse_shared_memory(tensors: Iterable[tuple[str, Tensor]]) -> None:
    for name, _, other_name in _sharing_memory(tensors):
        raise InputError(
            f"{name!r} is another tensor than {other_name!r} in the same memory, and a job would "
            "train them apart. Tie them as one parameter, as in a.weight = b.weight, and transpose "
            "or detach it in forward."
        )
