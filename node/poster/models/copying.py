"""Copies a module that comes from Python, so that the caller's own stays as it is.

`copy.deepcopy` alone would lose the hooks on parameters, and part tensors that share memory.
"""

import copy
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from market.base.errors import InputError
from node.poster.models.model import Loss
from node.poster.usercode import user_errors

_Named = tuple[str, Tensor]


class Copied(NamedTuple):
    module: nn.Module
    loss: Loss
    originals: dict[int, str]
    """These tensors, by `id`, stand for a trained weight and would not follow it: the caller's
    own weights, and the copies of their aliases. Each has its weight's name."""


def copy_module(module: nn.Module, loss: Loss) -> Copied:
    """A loss that is a module is copied along, so that it shares the weights that it shared."""
    aliases = find_aliases(module)
    twins: dict[int, object] = {}
    with user_errors("Copying the model", "It must work with copy.deepcopy."):
        copied = copy.deepcopy(module, twins)
        copied_loss = copy.deepcopy(loss, twins) if isinstance(loss, nn.Module) else loss
    weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    for weight in weights.values():
        twin = twins.get(id(weight))
        if isinstance(twin, Tensor) and not is_lazy(twin):
            for hook in (weight._backward_hooks or {}).values():
                twin.register_hook(hook)  # type: ignore[no-untyped-call]
            for hook in (weight._post_accumulate_grad_hooks or {}).values():
                twin.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
    originals = {id(weight): name for name, weight in weights.items()}
    originals |= {id(twins[alias]): name for alias, name in aliases.items() if alias in twins}
    return Copied(copied, copied_loss, originals)


def check_no_shared_memory(module: nn.Module) -> None:
    """Refuse two tensors that are tied by their memory, of which a job would make two."""
    for (name, _), other_name in _sharing_memory(_registered(module) + _attributes(module)):
        raise _tied_by_memory(name, other_name)


def find_aliases(module: nn.Module) -> dict[int, str]:
    """Return, by `id`, the plain attributes in a weight's memory, each with the weight's name.

    The tensor that a parameter was made from is one, and does no harm unless it is read. Parameters
    and buffers that are tied by their memory are refused.
    """
    registered = _registered(module)
    for (name, _), other_name in _sharing_memory(registered):
        raise _tied_by_memory(name, other_name)
    pairs = _sharing_memory(registered + _attributes(module))
    return {id(tensor): other_name for (_, tensor), other_name in pairs}


def _registered(module: nn.Module) -> list[_Named]:
    return [*module.named_parameters(), *module.named_buffers()]


def _attributes(module: nn.Module) -> list[_Named]:
    return [
        (f"{prefix}.{key}".lstrip("."), value)
        for prefix, each in module.named_modules()
        for key, value in vars(each).items()
        if isinstance(value, Tensor)
    ]


def _sharing_memory(tensors: list[_Named]) -> Iterator[tuple[_Named, str]]:
    """Yield each tensor that lies in an earlier one, with that one's name, if either is trained."""
    first: dict[int, _Named] = {}
    for name, tensor in tensors:
        if is_lazy(tensor) or tensor.is_sparse or not tensor.data_ptr():
            continue
        other_name, other = first.setdefault(tensor.data_ptr(), (name, tensor))
        if other is not tensor and (other.requires_grad or tensor.requires_grad):
            yield (name, tensor), other_name


def _tied_by_memory(name: str, other_name: str) -> InputError:
    return InputError(
        f"{name!r} is another tensor than {other_name!r} in the same memory, and a job would train "
        "them apart. Tie them as one parameter, as in a.weight = b.weight, and transpose or detach "
        "it in forward."
    )
