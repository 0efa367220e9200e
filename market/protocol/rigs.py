"""Estimates how much faster a rig does a job than one of its ranks would."""

from math import ceil
from typing import Annotated

from pydantic import Field, ValidationError

from market.base.record import Record
from market.protocol.task import Task

MAX_RANKS = 32
MAX_PARTS = 1024
IN_PARTS = "in_parts"
"""A task gains this parameter in a class that computes it in parts."""

_EFFICIENCY = 0.5
"""A rank is taken to reach this share of its speed. A high share never flatters a slow link."""
_TOGETHER = 0.9
"""Ranks wait for the slowest, and one of them alone starts and ends each task."""

Effort = Annotated[int, Field(ge=1, lt=2**63)]


def in_parts(name: str) -> str:
    """Name the class that cuts each batch as the job allows. Whoever has `name` also has it."""
    return f"{name}, in parts"


def task_in_parts(task: Task) -> Task:
    """Mark a task to run in parts. One with no room for that is no training task, and is kept."""
    try:
        return Task.model_validate(dict(task) | {"parameters": task.parameters | {IN_PARTS: 1}})
    except ValidationError:
        return task


class Split(Record):
    """A split says how a unit of work divides among ranks."""

    parts: Annotated[int, Field(ge=2, le=MAX_PARTS)]
    part_effort: Effort
    common_effort: Effort
    """Every rank repeats these operations."""
    whole_effort: Effort
    """The unit takes this many operations on an ordinary miner."""
    size: Annotated[int, Field(ge=1, lt=2**63)]
    """One part's result has this many bytes."""
    is_optional: bool
    """If true, the unit has parts only in the classes named by `in_parts`."""


class Pace(Record):
    """A rig measures these figures itself. The defaults are for a rig that is only listed."""

    ranks: Annotated[int, Field(ge=1, le=MAX_RANKS)]
    speed: int
    """This is the speed of the slowest rank, while all compute."""
    latency: float = 1e-3
    byte_seconds: float = 1e-9
    """An exchange takes `latency`, and this long for each byte that a rank puts in."""

    def speed_on(self, split: Split) -> int:
        """Return the speed that one process would need to keep up with the rig."""
        waves = ceil(split.parts / self.ranks)
        effort = waves * split.part_effort + split.common_effort
        exchanging = (waves + 1) * (self.latency + split.size * self.byte_seconds)
        lost = exchanging * self.speed * _EFFICIENCY
        most = self.speed * min(self.ranks, split.parts)
        return min(int(_TOGETHER * self.speed * split.whole_effort / (effort + lost)), most)


def listed_speed(speed: int, ranks: int, split: Split | None) -> int:
    """Return the speed to expect on a job, of a miner that lists `speed` for all its `ranks`."""
    pace = Pace(ranks=ranks, speed=speed // ranks)
    return max(pace.speed, pace.speed_on(split) if split else 0)
