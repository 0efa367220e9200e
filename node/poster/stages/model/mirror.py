"""The tree of modules that a caller sees, and what the caller has done to it between calls."""

import copy
from collections.abc import Iterable, Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from market.base.errors import InputError
from market.compute.program.tensors import Array
from node.poster.models.capture import named_tensors, to_array
from node.poster.stages.model.proxies import RemoteParameter, RemoteTensor
from node.poster.stages.model.remote_tensors import RemoteTensors
from node.poster.stages.model.sources import ModelSource, has_gradient_hook, pretrained_in

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_ROUNDING = 0.01
"""Buffers are compared with this tolerance, since one may have been kept in 16 bits."""

_Layers = Iterable[tuple[str, nn.Module]]


class Mirror:
    """A copy of the model that has a remote tensor in place of each real one."""

    def __init__(self, remote: RemoteTensors) -> None:
        self._remote, original = remote, remote.source.module
        parameters, self._tensors = dict[str, Tensor](), dict[str, Tensor]()
        memo = _shared_configs(original)
        for name, tensor in named_tensors(original).items():
            if isinstance(tensor, nn.Parameter):
                parameters[name] = RemoteParameter(remote, name)
                parameters[name].requires_grad_(remote.is_training and tensor.requires_grad)
            proxy = parameters[name] if name in parameters else RemoteTensor(remote, name)
            memo[id(tensor)] = self._tensors[name] = proxy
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

    def as_source(self) -> ModelSource:
        """Return the model as it now is, with the layers that the caller has wrapped or added."""
        remote, before = self._remote, self._remote.source
        first, now = named_tensors(before.module), named_tensors(self.module)
        for name, proxy in self._parameters.items():
            first[name].requires_grad_(proxy.requires_grad)
        memo = {id(proxy): first[name] for name, proxy in self._tensors.items()}
        module = copy.deepcopy(self.module, _shared_configs(self.module) | memo)

        def read(name: str) -> Array:
            if isinstance(tensor := now[name], RemoteTensor):
                return next(remote.values([tensor.key]))[1]
            return to_array(name, tensor)

        source = ModelSource(module, before.origin, read)
        source.name, source.has_values = before.name, before.has_values
        return source

    def state_keys(self) -> dict[str, str]:
        """Map each key of the model's `state_dict` to the name that its tensor has on a stage."""
        state = self.module.state_dict(keep_vars=True).items()
        return {key: tensor.key for key, tensor in state if isinstance(tensor, RemoteTensor)}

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
    for name, layer in _own_layers(model.named_modules(), built):
        if layer.training != model.training and any(map(_drops_out, (layer, *layer.children()))):
            raise InputError(
                f"{name} is in another mode than the model, and miners run a language model in "
                "one. Call model.train() or model.eval(), or set the dropout in its config to 0."
            )


def _own_layers(layers: _Layers, built: nn.Module) -> _Layers:
    """Yield the layers, except those that the caller added to apply itself, such as a new head."""
    known = {"", *(name for name, _ in built.named_children())}
    return (each for each in layers if each[0].partition(".")[0] in known)


def _unadapted(layer: nn.Module, name: str = "") -> _Layers:
    """Yield the named layers, with the one that an adapter wraps in place of that adapter."""
    layer = layer._modules.get("base_layer") or layer
    yield name, layer
    for key, child in layer.named_children():
        yield from _unadapted(child, f"{name}.{key}".lstrip("."))


def _altered_layer(model: nn.Module, built: nn.Module) -> str | None:
    theirs = dict(built.named_modules())
    for name, layer in _own_layers(_unadapted(model), built):
        like = theirs.pop(name, None)
        if like is None or _settings(layer) != _settings(like) or has_own_code(layer):
            return name or type(model).__name__
    return next(iter(theirs), None)


def _settings(layer: nn.Module) -> tuple[type, dict[str, float]]:
    """Return a layer's class and its rates and scales, such as a dropout's or a norm's."""
    numbers = {key: value for key, value in vars(layer).items() if isinstance(value, float)}
    return type(layer), {key: value for key, value in numbers.items() if value}


def has_own_code(layer: nn.Module) -> bool:
    """Whether the user has hooked into the layer. `transformers` leaves idle hooks of its own."""
    kinds = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks)
    code = [hook for hooks in kinds for hook in hooks.values()]
    code += [vars(layer)["forward"]] if "forward" in vars(layer) else []
    return any(
        not str(getattr(each, "__module__", "")).startswith("transformers.") for each in code
    )


def _drops_out(layer: nn.Module) -> bool:
    return any(key == "p" or "drop" in key for key in _settings(layer)[1])


def _shared_configs(module: nn.Module) -> dict[int, object]:
    """Return a memo with which a deep copy shares the module's Hugging Face configs."""
    model = pretrained_in(module)
    configs = (getattr(model, name, None) for name in ("config", "generation_config"))
    return {id(config): config for config in configs if config is not None}


def _hooks_of(layer: nn.Module) -> set[int]:
    return {key for kind in _HOOKS for key in getattr(layer, kind)}


def _audit_own_state(layer: nn.Module, _state: object, prefix: str, _metadata: object) -> None:
    """Make a submodule's `state_dict` wait for the audit, once and not for each of its layers."""
    first = next(chain(layer.parameters(), layer.buffers()), None)
    if not prefix and isinstance(first, RemoteTensor):
        first.owner.require_audited()
