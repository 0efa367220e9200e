"""Translates `torch.optim`'s parameter groups and state for the optimisers that miners run."""

from collections.abc import Mapping
from typing import Any, get_args

import torch
from pydantic import ValidationError
from torch import Tensor

from market.compute.stages.calls import Moment, Rule
from market.compute.training import descent
from market.compute.training.learning import Optimizer
from market.settings.jobfile import OptimizerName

_ASSUMED = {
    "alpha": descent.RMSPROP_ALPHA,
    "beta2_decay": descent.ADAFACTOR_DECAY,
    "centered": False,
    "d": 1,
    "dampening": 0,
    "differentiable": False,
    "initial_accumulator_value": 0,
    "lr_decay": 0,
    "maximize": False,
    "momentum_decay": descent.NADAM_DECAY,
    "rho": descent.ADADELTA_RHO,
}
"""Miners do not take these options, and compute as if they had these values."""
_TAKEN = ("momentum", "nesterov", "betas", "eps", "amsgrad", "weight_decay")
_KEYS: dict[Moment, str] = {
    "mean": "exp_avg",
    "square": "exp_avg_sq",
    "peak": "max_exp_avg_sq",
    "change": "acc_delta",
    "velocity": "momentum_buffer",
}
_OTHER_KEYS: dict[OptimizerName, dict[Moment, str]] = {
    "adamax": {"peak": "exp_inf"},
    "adagrad": {"square": "sum"},
    "adadelta": {"square": "square_avg"},
    "rmsprop": {"square": "square_avg"},
    "adafactor": {"square": "variance"},
}

LISTED: dict[str, type[torch.optim.Optimizer]] = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name.lower() in {*get_args(OptimizerName)} - {"muon"}
}


def rule_of(kind: type[torch.optim.Optimizer], group: Mapping[str, Any]) -> Rule | None:
    """Return the update rule, or None if miners would not step as `kind` does with `group`."""
    name = kind.__name__.lower()
    if LISTED.get(name) is not kind or any(group.get(k, v) != v for k, v in _ASSUMED.items()):
        return None
    options = {key: group[key] for key in _TAKEN if key in group}
    if name == "adafactor":
        least, scale = options["eps"]
        if scale != descent.ADAFACTOR_LEAST_SCALE:
            return None
        options["eps"] = torch.finfo(torch.float32).eps if least is None else least
    if group.get("decoupled_weight_decay") and options["weight_decay"]:
        if name not in ("adam", "adamw"):
            return None
        name = "adamw"
    try:
        optimizer = Optimizer.model_validate({"name": name, "lr": 1, "clip": 0, **options})
        return Rule(optimizer=optimizer, lr=float(group["lr"]), number=1, indices=())
    except ValidationError:
        return None


def to_state(
    optimizer: Optimizer, shape: torch.Size, number: int, moments: Mapping[Moment, Tensor]
) -> dict[str, Tensor]:
    """Return one parameter's state in the form that `torch.optim` keeps."""
    keys, state = _keys(optimizer), {"step": torch.tensor(float(number))}
    if optimizer.name == "nadam":
        state["mu_product"] = torch.tensor(descent.nadam_product(optimizer.betas[0], number))
    if optimizer.name == "adafactor" and len(shape) > 1:
        rows, columns = torch.split(moments["square"].view(*shape[:-2], -1), list(shape[-2:]), -1)
        return state | {"row_var": rows[..., :, None], "col_var": columns[..., None, :]}
    return state | {keys[name]: moment.view(shape) for name, moment in moments.items()}


def from_state(optimizer: Optimizer, state: Mapping[str, Any]) -> dict[Moment, Tensor]:
    if "row_var" in state:
        factors = state["row_var"].squeeze(-1), state["col_var"].squeeze(-2)
        return {"square": torch.cat(factors, -1)}
    return {
        name: state[key] for name, key in _keys(optimizer).items() if state.get(key) is not None
    }


def _keys(optimizer: Optimizer) -> dict[Moment, str]:
    return _KEYS | _OTHER_KEYS.get(optimizer.name, {})
