"""The keyword arguments that stand for the keys of a job.toml."""

import difflib
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Literal, TypedDict

from market.errors import InputError
from market.jobfile import JobSettings, OptimizerName, ScheduleName, TrainSection
from market.request import job_from

if TYPE_CHECKING:
    from torch.optim import Optimizer

Tokens = str | int | Decimal
"""An amount such as "12.5". Never a float, which is not exact."""


class Options(TypedDict, total=False):
    """The keys of [train], then those of [audit], [pay] and [miners]. `JobSettings` checks them."""

    shards: int
    steps: int
    epochs: float
    batch_size: int
    accumulate: int
    lr: float
    seed: int
    round_steps: int
    balance: bool
    optimizer: "OptimizerName | type[Optimizer]"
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

    coverage: float
    inexact: bool
    max_price: Tokens
    miners: Sequence[str]
    device: Literal["cpu", "cuda"]
    memory: str | int


KEYS = {name: f"train.{name}" for name in TrainSection.model_fields} | {
    "coverage": "audit.coverage",
    "inexact": "audit.inexact",
    "budget": "pay.budget",
    "max_price": "pay.max_price",
    "miners": "miners.only",
    "device": "miners.device",
    "memory": "miners.memory",
}
"""Each argument's key in a job.toml."""
FLAG_WORDING = {
    f"--{flag}": f"{flag.replace('-', '_')}="
    for flag in ("out", "keystore", "password-file", "rpc-url", "listen")
}
WORDING = {
    **FLAG_WORDING,
    **{key: name for name, key in KEYS.items()},
    'loss = "mse" under [model]': 'loss="mse"',
}
"""What errors say in place of flags and keys."""


def settings_from(budget: Tokens | None, options: Mapping[str, object]) -> JobSettings:
    for name in options.keys() - KEYS.keys():
        close = difflib.get_close_matches(name, [*KEYS, "eval", "loss", "name", "out"], n=1)
        fix = f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(KEYS)}."
        raise InputError(f"There is no option {name!r}. {fix}")
    given = {**options, "budget": budget}
    values = {KEYS[name]: _plain(name, value) for name, value in given.items()}
    return job_from(values, JobSettings, "The arguments")


def _plain(name: str, value: object) -> object:
    if isinstance(value, Decimal):
        return f"{value:f}"
    if name == "optimizer" and not isinstance(value, str | None):
        return _optimizer_name(value)
    return value


def _optimizer_name(kind: object) -> str:
    import torch

    name = getattr(kind, "__name__", "")
    if kind is not getattr(torch.optim, name, None):
        raise InputError(
            "Miners build the optimiser, so it must be one of torch.optim's own. "
            "Give its name or its class, such as optimizer=torch.optim.AdamW."
        )
    return name.lower()
