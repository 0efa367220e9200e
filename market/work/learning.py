"""A job's optimiser and schedule as they travel: a name from a fixed list, with numbers."""

from typing import Annotated, Literal, Self

from pydantic import Field

from market.jobfile import TrainSection
from market.record import Record
from market.work.rounds import MAX_STEPS


class Optimizer(Record):
    name: Literal["adamw", "sgd"]
    lr: Annotated[float, Field(gt=0, le=100)]
    weight_decay: Annotated[float, Field(ge=0, le=10)]
    clip: Annotated[float, Field(ge=0, le=1e6)]
    """The largest norm of a step's gradient. Zero turns clipping off."""

    @classmethod
    def of(cls, train: TrainSection, default_lr: float | None = None) -> Self:
        """`default_lr` is for a job that states no rate, and only in the Adam family."""
        lr = train.lr or (default_lr if train.optimizer == "adamw" else None) or 0.002
        return cls(name=train.optimizer, lr=lr, weight_decay=train.weight_decay, clip=train.clip)


class Schedule(Record):
    name: Literal["linear", "cosine", "constant"]
    warmup_steps: Annotated[int, Field(ge=0, le=MAX_STEPS)]

    @classmethod
    def of(cls, train: TrainSection, steps: int) -> Self:
        warmup_steps = steps // 20 if train.warmup_steps is None else train.warmup_steps
        return cls(name=train.schedule, warmup_steps=warmup_steps)
