"""Copies a module that comes from Python, so that the caller's own stays as it is.

`copy.deepcopy` alone would lose the hooks on parameters, and part tensors that share memory.
"""

import copy
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from market.errors import InputError
from market.work.prepare.model import Loss
from market.work.usercode import user_errors


class Copied(NamedTuple):
    module: nn.Module
    loss: Loss
    originals: dict[int, str]
    """The names of the caller's trained weights, by `id`. The copy must not read them."""


def copy_module(module: nn.Module, loss: Loss) -> Copied:
    """A loss that is a module is copied along, so that it shares the weights that it shared."""
    check_no_shared_memory(module)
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
    return Copied(copied, copied_loss, {id(weight): name for name, weight in weights.items()})


def check_no_shared_memory(module: nn.Module) -> None:
    """Refuse two tensors that are tied by their memory, of which a job would make two."""
    tensors = [*module.named_parameters(), *module.named_buffers()]
    for prefix, each in module.named_modules():
        held = ((key, value) for key, value in vars(each).items() if isinstance(value, Tensor))
        tensors += [(f"{prefix}.{key}".lstrip("."), value) for key, value in held]
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in tensors:
        if is_lazy(tensor) or tensor.is_sparse or not tensor.data_ptr():
            continue
        other_name, other = first.setdefault(tensor.data_ptr(), (name, tensor))
        if other is not tensor and (other.requires_grad or tensor.requires_grad):
            raise InputError(
                f"{name!r} is another tensor than {other_name!r} in the same memory, and a job "
                "would train them apart. Tie them as one parameter, as in a.weight = b.weight, and "
                "transpose or detach it in forward."
            )
