"""What `transformers.Trainer` and `peft` need of a `DistributedModel`."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from node.poster.stages.model.mirror import Mirror
from node.poster.stages.model.sources import pretrained_in


def suits_trainer(module: nn.Module) -> bool:
    """Whether it is a Hugging Face model, or takes labels as one does."""
    if pretrained_in(module) is not None:
        return True
    code = getattr(type(module).forward, "__code__", None)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
    return any("label" in name for name in names)


def with_signature(forward: Callable[..., Any], like: Callable[..., Any]) -> Callable[..., Any]:
    """`Trainer` passes on only the columns that a model's `forward` names."""
    signed: Any = partial(forward)
    signed.__signature__, signed.__name__ = inspect.signature(like), "forward"
    return signed  # type: ignore[no-any-return]


def warn_if_untrainable(arguments: Mapping[str, Any]) -> None:
    """Explain torch's coming error, if a model that only answers is asked for a loss to learn."""
    learns = any(getattr(each, "requires_grad", False) for each in arguments.values())
    if torch.is_grad_enabled() and arguments.get("labels") is not None and not learns:
        advice = "The model was made with training=False, so its loss has no gradient."
        warnings.warn(f"{advice} Pass training=True to train.", stacklevel=2)


def frozen_matrices(mirror: Mirror) -> dict[str, Tensor]:
    """Return, by key, the remote weights of an adapted model's base that `peft` never saves."""
    model = pretrained_in(mirror.module)
    if model is None or not mirror.has_setting("peft_config"):
        return {}
    own = {f".{name}" for name in model.peft_config}
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    saved = {id(each) for layer in embeddings if layer is not None for each in layer.parameters()}
    return {
        key: tensor
        for key, tensor in model.named_parameters()
        if tensor.ndim > 1
        and not (tensor.requires_grad or id(tensor) in saved or any(n in key for n in own))
    }
