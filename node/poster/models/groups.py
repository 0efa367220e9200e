"""Read a user's optimiser and parameter groups, and give each weight its rate and its decay."""

import glob
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from market.base.errors import InputError
from market.compute.training.learning import Optimizer
from market.compute.training.plan import MODEL_PREFIX, WeightLayout
from market.settings.jobfile import TrainSection
from node.poster.models.weights import matching

_OF_A_GROUP = ("lr", "weight_decay")
_OF_THE_JOB = ("momentum", "nesterov", "betas", "eps", "amsgrad")
_NO_EFFECT = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def named_options(options: Mapping[str, Any], module: object) -> dict[str, Any]:
    """Replace an optimiser, its class and any group's parameters by the names in a job.toml."""
    named, optimizer = dict(options), options.get("optimizer")
    if not isinstance(optimizer, str | None):
        kind = optimizer if isinstance(optimizer, type) else type(optimizer)
        if kind is not getattr(torch.optim, kind.__name__, None):
            raise InputError(
                "Miners build the optimiser, so it must be one of torch.optim's own. "
                "Give its name or its class, such as optimizer=torch.optim.AdamW."
            )
        named["optimizer"] = kind.__name__.lower()
        if kind is not optimizer and named["optimizer"] == "muon":
            raise InputError(
                'A job\'s Muon also trains the other weights, with AdamW. Give optimizer="muon".'
            )
        if kind is not optimizer:
            found = _settings_of(optimizer, module)
            for key in found.keys() & options.keys():
                raise InputError(f"The optimiser already has its {key}. Remove that argument.")
            named |= found
    if isinstance(module, nn.Module) and isinstance(named.get("groups"), list | tuple):
        groups = (_with_names(group, module) for group in named["groups"])
        named["groups"] = [group for group in groups if group is not None]
    return named


def _settings_of(optimizer: torch.optim.Optimizer, module: object) -> dict[str, Any]:
    groups = optimizer.param_groups
    if optimizer.state or "initial_lr" in groups[0]:
        raise InputError(
            "The optimiser has taken steps or has a scheduler, and a job can carry neither. Give a "
            "new one, and choose the schedule with schedule= and warmup_steps=."
        )
    usual = type(optimizer)([nn.Parameter(torch.zeros(1))]).defaults  # type: ignore[call-arg]
    found: dict[str, Any] = {}
    for key in groups[0].keys() & usual.keys() - {*_OF_A_GROUP, *_NO_EFFECT}:
        value = groups[0][key]
        if any(group[key] != value for group in groups):
            raise InputError(f"Groups may differ only in lr and weight_decay. Give all one {key}.")
        if key in _OF_THE_JOB and not (key == "eps" and isinstance(value, tuple)):
            found[key] = value
        elif value != usual[key]:
            raise InputError(f"A job's optimiser has no setting {key}. Leave it at {usual[key]}.")
    held = {id(parameter) for group in groups for parameter in group["params"]}
    for name, parameter in module.named_parameters() if isinstance(module, nn.Module) else ():
        if parameter.requires_grad and id(parameter) not in held:
            raise InputError(
                f"The optimiser lacks the module's {name!r:.80}. Add it, or freeze it with "
                "requires_grad_(False)."
            )
    found |= {key: max(float(group[key]) for group in groups) for key in _OF_A_GROUP}
    kept = [{key: group[key] for key in ("params", *_OF_A_GROUP)} for group in groups]
    return found | {"groups": kept if len(kept) > 1 else []}


def _with_names(group: object, module: nn.Module) -> object:
    """Return a group with its parameters named, or None if it has none."""
    given = group.get("params") if isinstance(group, Mapping) else None
    if not isinstance(group, Mapping) or isinstance(given, str) or not isinstance(given, Iterable):
        return group
    names = {id(parameter): glob.escape(name) for name, parameter in module.named_parameters()}
    params = [
        each if isinstance(each, str) else names.get(id(each))
        for each in ([given] if isinstance(given, torch.Tensor) else given)
    ]
    if None in params:
        raise InputError("A group has a parameter that is not the module's. Remove it.")
    return {**group, "params": params} if params else None


def with_matrices(optimizer: Optimizer, module: nn.Module, layout: WeightLayout) -> Optimizer:
    """Mark the weights that Muon takes: all matrices but embeddings and the last layer's."""
    if optimizer.name != "muon":
        return optimizer
    layers = list(module.modules())
    others: list[nn.Module] = [
        each for each in layers if isinstance(each, nn.Embedding | nn.EmbeddingBag)
    ]
    others += [each for each in layers if isinstance(each, nn.Linear)][-1:]
    left_out = {id(weight) for each in others for weight in each.parameters()}
    names = {MODEL_PREFIX + n for n, p in module.named_parameters() if id(p) not in left_out}
    matrices = tuple(
        spec.name in names and len(spec.shape) > 1 and 1 < spec.shape[0] < spec.size
        for spec in layout.weights
    )
    return optimizer.model_copy(update={"matrices": matrices})


def with_groups(
    optimizer: Optimizer, train: TrainSection, module: nn.Module, layout: WeightLayout
) -> Optimizer:
    """Return an optimiser with the largest rate and decay, and each weight's share of those."""
    if not train.groups:
        return optimizer
    chosen = {
        id(parameter): group
        for group in reversed(train.groups)
        for parameter in matching(module, group.params, "[train] groups")
    }
    of_name = {MODEL_PREFIX + name: chosen.get(id(p)) for name, p in module.named_parameters()}
    groups = [of_name.get(spec.name) for spec in layout.weights]
    changes: dict[str, object] = {}
    for key, field in (("lr", "rates"), ("weight_decay", "decays")):
        stated = (getattr(group, key, None) for group in groups)
        values = [getattr(optimizer, key) if value is None else value for value in stated]
        changes[key] = largest = max(values)
        if len(set(values)) > 1:
            changes[field] = tuple(value / largest for value in values)
    if not changes["lr"]:
        raise InputError("Every weight is in a group whose lr is 0. Raise one in [train] groups.")
    return optimizer.model_copy(update=changes)
