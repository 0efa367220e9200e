"""The tree of modules that a caller sees, and what the caller has done to it between calls."""

import copy
from collections.abc import Iterator, Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from market.base.errors import InputError
from node.poster.models.capture import named_tensors
from node.poster.stages.model.proxies import RemoteParameter, RemoteTensor
from node.poster.stages.model.remote_tensors import RemoteTensors
from node.poster.stages.model.sources import has_gradient_hook, is_pretrained

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_ROUNDING = 0.01
"""Buffers are compared with this tolerance, since one may have been kept in 16 bits."""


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


def is_as_built(model: nn.Module, built: nn.Module) -> bool:
    """Whether `model` has the layers, settings and buffers of the one built from its config."""
    theirs = dict(built.named_buffers())
    return _altered_layer(model, built) is None and all(
        name in theirs
        and buffer.shape == theirs[name].shape
        and torch.allclose(buffer.float(), theirs[name].float(), rtol=_ROUNDING)
        for name, buffer in model.named_buffers()
    )


def validate_unaltered(model: nn.Module, built: nn.Module) -> None:
    """Raise if `model` has changed so that the miners' layers would compute otherwise."""
    if name := _altered_layer(model, built):
        raise InputError(
            f"{name} was changed, and miners build a language model from its config. Undo that, "
            "and make the change with config={...} or before the model is distributed."
        )
    for name, layer in _own_layers(model, built):
        if layer.training != model.training and any(map(_drops_out, (layer, *layer.children()))):
            raise InputError(
                f"{name} is in another mode than the model, and miners run a language model in "
                "one. Call model.train() or model.eval(), or set the dropout in its config to 0."
            )


def _own_layers(model: nn.Module, built: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the layers, except those that the caller added to apply itself, such as a new head."""
    known = {"", *(name for name, _ in built.named_children())}
    return (each for each in model.named_modules() if each[0].partition(".")[0] in known)


def _altered_layer(model: nn.Module, built: nn.Module) -> str | None:
    theirs = dict(built.named_modules())
    for name, layer in _own_layers(model, built):
        like = theirs.pop(name, None)
        if like is None or _settings(layer) != _settings(like) or _has_own_code(layer):
            return name or type(model).__name__
    return next(iter(theirs), None)


def _settings(layer: nn.Module) -> tuple[type, dict[str, float]]:
    """Return a layer's class and its rates and scales, such as a dropout's or a norm's."""
    numbers = {key: value for key, value in vars(layer).items() if isinstance(value, float)}
    return type(layer), {key: value for key, value in numbers.items() if value}


def _has_own_code(layer: nn.Module) -> bool:
    """Whether the user has hooked into the layer. `transformers` leaves idle hooks of its own."""
    kinds = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks)
    code = [hook for hooks in kinds for hook in hooks.values()]
    code += [vars(layer)["forward"]] if "forward" in vars(layer) else []
    return any(
        not str(getattr(each, "__module__", "")).startswith("transformers.") for each in code
    )


def _drops_out(layer: nn.Module) -> bool:
    return any(key == "p" or "drop" in key for key in _settings(layer)[1])


def _hooks_of(layer: nn.Module) -> set[int]:
    return {key for kind in _HOOKS for key in getattr(layer, kind)}


def _audit_own_state(layer: nn.Module, _state: object, prefix: str, _metadata: object) -> None:
    """Make a submodule's `state_dict` wait for the audit, once and not for each of its layers."""
    first = next(chain(layer.parameters(), layer.buffers()), None)
    if not prefix and isinstance(first, RemoteTensor):
        first.owner.require_audited()
