"""Describe the LoRA adapters that `peft` has put into a language model's blocks."""

import sys
from typing import Any

from pydantic import ValidationError
from torch import nn

from market.base.errors import InputError
from market.compute.stages.language_options import Language
from node.poster.stages.model.families import UndescribedError
from node.poster.stages.model.mirror import has_own_code


def with_adapters(language: Language, model: nn.Module, outer: str) -> Language:
    """Add the adapters of `model`, and put `outer` before the name of every tensor.

    One program serves all blocks, so each must have the same adapters.
    """
    found = {name: _describe(name, layer) for name, layer in _adapted_layers(model).items()}
    layers, modules = dict(model.named_modules()), []
    for module in language.modules:
        names = [f"{language.prefix}.{n}.{module.name}" for n in range(len(language.blocks))]
        first, *others = (found.pop(name, None) for name in names)
        if any(other != first for other in others):
            raise UndescribedError(f"its blocks have different adapters on {module.name}")
        name = module.name if names[0] in layers else outer + module.name
        modules.append(module.model_dump() | {"name": name, "adapter": first})
    if found:
        raise UndescribedError(f"it has an adapter on {min(found)}, outside its blocks")
    changes = {"modules": modules, "prefix": outer + language.prefix}
    try:
        return Language.model_validate(language.model_dump() | changes)
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise UndescribedError(f"its adapters are not ones that miners take ({reason})") from None


def are_adapters_off(model: nn.Module) -> bool:
    """Whether the adapters are disabled or merged, so that a pass leaves them out."""
    layers = _adapted_layers(model).values()
    states = {(layer.disable_adapters, layer.merged) for layer in layers}
    if len(states) > 1 or (True, True) in states:
        raise InputError(
            "Miners run a language model with all of its adapters or with none. Disable or merge "
            "them all, and call unmerge_adapter() before disable_adapter()."
        )
    return any(map(any, states))


def _adapted_layers(model: nn.Module) -> dict[str, Any]:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    kinds = (tuners.BaseTunerLayer,) if tuners else ()
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


def _describe(name: str, layer: Any) -> dict[str, object]:
    from peft.tuners import lora

    if type(layer) is not lora.Linear or layer.lora_variant or any(layer.lora_bias.values()):
        raise UndescribedError(f"the adapter on {name} is not plain LoRA on a linear layer")
    if len(layer.lora_A) != 1 or list(layer.lora_A) != layer.active_adapters:
        raise UndescribedError(f"{name} has several adapters, or an inactive one")
    if any(map(has_own_code, layer.modules())):
        raise UndescribedError(f"{name} has a hook")
    (own,) = layer.lora_A
    rate = getattr(layer.lora_dropout[own], "p", 0)
    return {"name": own, "rank": layer.r[own], "scale": layer.scaling[own], "dropout": rate}
