"""Finds where a caller's language model differs from the one that miners build from its config."""

from collections.abc import Iterator

import torch
from torch import nn

from market.base.errors import InputError

_ROUNDING = 0.01
"""Buffers are compared with this tolerance, since one may have been kept in 16 bits."""


def is_as_built(model: nn.Module, built: nn.Module) -> bool:
    """Whether `model` has the layers, settings and buffers of the one that miners build."""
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
