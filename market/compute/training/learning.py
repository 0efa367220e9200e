"""A job's optimiser and schedule each travel as a name from a fixed list, with numbers."""

import math
from decimal import Context, Decimal
from typing import Annotated, Self

from pydantic import AfterValidator, Field

from market.base.record import Record
from market.settings import jobfile
from market.settings.jobfile import Decay, Epsilon, Gamma, OptimizerName, ScheduleName, TrainSection
from market.settings.limits import MAX_STEPS

_DEFAULTS: dict[OptimizerName, dict[str, float]] = {
    "sgd": {"lr": 0.05, "momentum": 0.9},
    "adam": {"lr": 0.002},
    "adamw": {"lr": 0.002},
    "adamax": {"lr": 0.005},
    "nadam": {"lr": 0.002},
    "radam": {"lr": 0.005},
    "adagrad": {"lr": 0.01, "eps": 1e-10},
    "adadelta": {"lr": 1, "eps": 1e-6},
    "rmsprop": {"lr": 0.001},
    "adafactor": {"lr": 0.01, "eps": 2**-23},
    "muon": {"lr": 0.002, "momentum": 0.95},
}
_CYCLE_START, _CYCLE_END = 1 / 25, 1 / 250_000
_COSINE_ORDER = 30
_DIGITS = Context(prec=20)
_Beta = Annotated[Decay, AfterValidator(lambda beta: beta + 0.0)]
"""Minus zero would give other bits than zero, though a cache takes the two for one key."""
_Share = Annotated[float, Field(ge=0, le=1), AfterValidator(lambda share: share + 0.0)]
_Shares = Annotated[tuple[_Share, ...], Field(max_length=10_000)]


def power(base: float, exponent: float) -> float:
    """Compute a power in decimal, because the last bit of `**` depends on the C library."""
    number = _DIGITS.create_decimal_from_float(base)
    return float(_DIGITS.power(number, Decimal(exponent)))


class Optimizer(Record):
    """The numbers mean what they do in `torch.optim`."""

    name: OptimizerName
    lr: Annotated[float, Field(gt=0, le=100)]
    weight_decay: Annotated[float, Field(ge=0, le=10)]
    clip: Annotated[float, Field(ge=0, le=1e6)]
    """A step's gradient is clipped to this norm. Zero turns clipping off."""
    momentum: Decay = 0
    nesterov: bool = False
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    eps: Epsilon = 1e-8
    amsgrad: bool = False
    rates: _Shares = ()
    """With parameter groups, each weight has this share of `lr`."""
    decays: _Shares = ()
    """With parameter groups, each weight has this share of `weight_decay`."""
    matrices: Annotated[
        tuple[bool, ...], Field(max_length=10_000, exclude_if=lambda of: not of)
    ] = ()
    """Muon orthogonalises the steps of the weights marked here, and the others take AdamW's."""

    @property
    def added_decay(self) -> float:
        """This weight decay is added to the gradient, and not applied to the weights."""
        return 0 if self.name in ("adamw", "adafactor", "muon") else self.weight_decay

    @classmethod
    def of(cls, train: TrainSection, default_lr: float | None = None) -> Self:
        """Use `default_lr` if the job states no rate and its optimiser takes rates like Adam's."""
        defaults = _DEFAULTS[train.optimizer]
        if default_lr and train.optimizer in (*jobfile.ADAM_FAMILY, "muon"):
            defaults = defaults | {"lr": default_lr}
        given = train.model_dump(include=set(cls.model_fields), exclude_none=True)
        return cls.model_validate({"name": train.optimizer, **defaults, **given})


class Schedule(Record):
    name: ScheduleName
    warmup_steps: Annotated[int, Field(ge=0, le=MAX_STEPS)]
    gamma: Gamma = 1
    step_size: Annotated[int, Field(ge=1, le=MAX_STEPS)] = 1
    """`step` and `exponential` multiply the rate by `gamma` after every `step_size` steps."""

    @classmethod
    def of(cls, train: TrainSection, steps: int) -> Self:
        name, warmup = train.schedule, train.warmup_steps
        if warmup is None:
            warmup = min(steps * 3 // 10 if name == "one_cycle" else steps // 20, MAX_STEPS)
        rest = min(max(steps - warmup, 1), MAX_STEPS)
        if name == "step":
            size = train.step_size or math.ceil(rest / 3)
            return cls(name=name, warmup_steps=warmup, gamma=train.gamma or 0.1, step_size=size)
        if name == "exponential":
            return cls(name=name, warmup_steps=warmup, gamma=train.gamma or power(0.01, 1 / rest))
        return cls(name=name, warmup_steps=warmup)

    def share(self, step: int, steps: int) -> float:
        """Return the share of the peak learning rate that applies at `step` of a job's `steps`."""
        warmup = self.warmup_steps
        if step < warmup and self.name == "one_cycle":
            return 1 - (1 - _CYCLE_START) * _half_cosine(step / warmup)
        if step < warmup:
            return (step + 1) / (warmup + 1)
        taken, rest = step - warmup, max(steps - warmup, 1)
        match self.name:
            case "constant":
                return 1
            case "linear":
                return 1 - taken / rest
            case "cosine":
                return _half_cosine(taken / rest)
            case "step" | "exponential":
                return power(self.gamma, taken // self.step_size)
            case "inverse_sqrt":
                return math.sqrt((warmup + 1) / (step + 1))
            case "one_cycle":
                return _CYCLE_END + (1 - _CYCLE_END) * _half_cosine(taken / max(rest - 1, 1))


def _half_cosine(done: float) -> float:
    """Fall from 1 to 0, by a series, as the last bit of `math.cos` depends on the C library."""
    square, cosine = (math.pi * done) * (math.pi * done), 1.0
    for order in range(_COSINE_ORDER, 0, -2):
        cosine = 1 - cosine * square / (order * (order - 1))
    return round((1 + cosine) / 2, 7) + 0
