"""The keyword arguments that stand for the keys of a job.toml."""

import difflib
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from market.base.errors import InputError
from market.settings import jobfile
from market.settings.jobfile import BatchSettings, JobSettings, OptimizerName, ScheduleName
from market.settings.request import job_from

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

Tokens = str | int | Decimal
"""An amount of tokens is written like "12.5". It is never a float, which is not exact."""


class MarketOptions(TypedDict, total=False):
    """The keys of [audit], [pay] and [miners] that every kind of job has."""

    coverage: float
    max_price: Tokens
    miners: Sequence[str]


class MapOptions(MarketOptions, total=False):
    """The keys of [task], and `audit.confirm`. The limits are for one input."""

    confirm: Literal["miner", "replay", "sample"]
    arguments: Sequence[str]
    command: Sequence[str]
    environment: Mapping[str, str]
    shards: int
    fuel: int
    seconds: int
    memory: str | int
    output: str | int
    processes: int
    seed: int
    machine: Literal["amd64", "arm64"]


class Options(MarketOptions, total=False):
    """The keys of [train], and others that only training has. `JobSettings` checks them."""

    shards: int
    steps: int
    epochs: float
    batch_size: int
    accumulate: int
    lr: float
    seed: int
    round_steps: int
    balance: bool
    optimizer: "OptimizerName | type[Optimizer] | Optimizer"
    groups: Sequence[Mapping[str, Any]]
    momentum: float
    nesterov: bool
    betas: tuple[float, float]
    eps: float
    amsgrad: bool
    weight_decay: float
    clip: float
    schedule: ScheduleName
    gamma: float
    step_size: int
    warmup_steps: int
    density: float
    crop: int
    flip: bool
    keep: Literal["best", "last"]
    patience: int

    inexact: bool
    arithmetic: Literal["exact"]
    device: Literal["cpu", "cuda"]
    memory: str | int


_MARKET_KEYS = {
    "coverage": "audit.coverage",
    "budget": "pay.budget",
    "max_price": "pay.max_price",
    "miners": "miners.only",
}
MAP_KEYS = {name: f"task.{name}" for name in jobfile.ProgramSection.model_fields} | {
    **_MARKET_KEYS,
    "confirm": "audit.confirm",
}
KEYS = {name: f"train.{name}" for name in jobfile.TrainSection.model_fields if name != "beta"} | {
    **_MARKET_KEYS,
    "inexact": "audit.inexact",
    "arithmetic": "audit.arithmetic",
    "device": "miners.device",
    "memory": "miners.memory",
}
"""This maps each argument to its key in a job.toml."""
FLAG_WORDING = {
    f"--{flag}": f"{flag.replace('-', '_')}="
    for flag in ("out", "keystore", "password-file", "rpc-url", "listen")
} | {"--hand-off": "hand_off=True", "--take-over": "take_over=True"}
WORDING = {
    **FLAG_WORDING,
    **{key: name for name, key in [*KEYS.items(), *MAP_KEYS.items()]},
    "task.inputs": "inputs",
    "model.loss": "loss",
}
"""Errors use these words in place of the command line's flags and a job.toml's keys."""


def settings_from(
    budget: Tokens | None, options: Mapping[str, object], module: "nn.Module | None" = None
) -> JobSettings:
    from node.poster.models.groups import named_options

    given = named_options(options, module) | {"budget": budget}
    values = _by_key(given, KEYS, "eval", "loss", "collate_fn", "metrics")
    return job_from(values, JobSettings, "The arguments")


def map_settings_from(
    program: str, budget: Tokens | None, options: Mapping[str, object]
) -> BatchSettings:
    kind = "wasm" if program.lower().endswith((".wasm", ".wat")) else "image"
    values = _by_key({**options, kind: program, "budget": budget}, MAP_KEYS)
    return job_from(values, BatchSettings, "The arguments")


def _by_key(
    given: Mapping[str, object], keys: Mapping[str, str], *others: str
) -> dict[str, object]:
    for name in given.keys() - keys.keys():
        close = difflib.get_close_matches(name, [*keys, *others, "name", "out", "hand_off"], n=1)
        fix = f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(keys)}."
        raise InputError(f"There is no option {name!r}. {fix}")
    return {keys[name]: f"{v:f}" if isinstance(v, Decimal) else v for name, v in given.items()}
