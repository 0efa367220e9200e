"""The tree of modules that a caller sees, and what the caller has done to it between calls."""

import copy
from collections.abc import Mapping
from itertools import chain

from torch import Tensor, nn

from market.base.errors import InputError
from node.poster.models.capture import named_tensors
from node.poster.stages.model.proxies import RemoteParameter, RemoteTensor
from node.poster.stages.model.remote_tensors import RemoteTensors
from node.poster.stages.model.sources import has_gradient_hook, is_pretrained

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Mirror:
    """A copy of the model that has a remote tensor in place of each real one."""

    def __init__(self, remote: RemoteTensors) -> None:
        original = remote.source.module
        parameters, self._tensors = dict[str, Tensor](), dict[str, Tensor]()
        memo: dict[int, object] = {}
        for name, tensor in named_tensors(original).items():
            if isinstance(tensor, nn.Parameter):
                parameters[name] = RemoteParameter(remote, name)
                parameters[name].requires_grad_(remote.is_training and tensor.requires_grad)
            proxy = parameters[name] if name in parameters else RemoteTensor(remote, name)
            memo[id(tensor)] = self._tensors[name] = proxy
        if is_pretrained(original):
            memo[id(original.config)] = original.config
        self.module = copy.deepcopy(original, memo)
        remote.parameters = self._parameters = parameters
        for layer in list(self.module.modules())[1:]:
            layer.register_state_dict_post_hook(_audit_own_state)  # type: ignore[no-untyped-call]
        self._hooks = {name: _hooks_of(layer) for name, layer in self.module.named_modules()}

    def has_setting(self, name: str) -> bool:
        """Whether `name` is a public attribute that the model's own `forward` may read."""
        return name in vars(self.module) and name != "training" and not name.startswith("_")

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> nn.Module:
        """Return a copy of the current model, with `tensors` in place of the remote ones."""
        memo: dict[int, object] = {id(t): tensors[name] for name, t in self._tensors.items()}
        return copy.deepcopy(self.module, memo)

    def validate(self) -> None:
        """Raise if the caller has changed the model in a way that the stages cannot follow."""
        tensors = named_tensors(self.module)
        for name, proxy in self._tensors.items():
            if tensors.get(name) is not proxy:
                raise InputError(
                    f"{name} was replaced or removed after the model was distributed. "
                    "Change the module before that, or write to the tensor with copy_()."
                )
        layers = ((name, each) for name, each in self.module.named_modules() if name in self._hooks)
        hooked = [name for name, layer in layers if _hooks_of(layer) - self._hooks[name]]
        hooked += [name for name, each in self._parameters.items() if has_gradient_hook(each, 1)]
        if hooked:
            raise InputError(
                f"{min(hooked)} has a new hook, which would never run, since miners compute that "
                "part. Remove it. Return what you need from forward, or change the gradients "
                "after backward()."
            )


def _hooks_of(layer: nn.Module) -> set[int]:
    return {key for kind in _HOOKS for key in getattr(layer, kind)}


def _audit_own_state(layer: nn.Module, _state: object, prefix: str, _metadata: object) -> None:
    """Make a submodule's `state_dict` wait for the audit, once and not for each of its layers."""
    first = next(chain(layer.parameters(), layer.buffers()), None)
    if not prefix and isinstance(first, RemoteTensor):
        first.owner.require_audited()
