"""How much faster a rig does a job than one of its ranks would."""

from math import ceil
from typing import Annotated

from pydantic import Field, ValidationError

from market.base.record import Record
from market.protocol.task import Task

MAX_RANKS = 32
MAX_PARTS = 1024
IN_PARTS = "in_parts"
"""The parameter that a task gains in a class that computes it in parts."""

_EFFICIENCY = 0.5
"""The share of its measured speed that a rank is taken to reach. A high one flatters no link."""
_TOGETHER = 0.9
"""Ranks wait for the slowest, and one of them alone starts and ends each task."""

Effort = Annotated[int, Field(ge=1, lt=2**63)]


def in_parts(name: str) -> str:
    """The class that cuts each batch as the job allows. Whoever has `name` also has this."""
    return f"{name}, in parts"


def task_in_parts(task: Task) -> Task:
    """A task with no room for another parameter is no training task, and stays as it is."""
    try:
        return Task.model_validate(dict(task) | {"parameters": task.parameters | {IN_PARTS: 1}})
    except ValidationError:
        return task


class Split(Record):
    """How a unit of work divides among ranks."""

    parts: Annotated[int, Field(ge=2, le=MAX_PARTS)]
    part_effort: Effort
    common_effort: Effort
    """What every rank repeats."""
    whole_effort: Effort
    """Of the unit on an ordinary miner."""
    size: Annotated[int, Field(ge=1, lt=2**63)]
    """The bytes of one part's result."""
    is_optional: bool
    """Whether the unit has parts only in the classes named by `in_parts`."""


class Pace(Record):
    """What a rig has measured of itself. The defaults are for one that is only listed."""

    ranks: Annotated[int, Field(ge=1, le=MAX_RANKS)]
    speed: int
    """Of the slowest rank, while all compute."""
    latency: float = 1e-3
    byte_seconds: float = 1e-9
    """An exchange takes `latency`, and this long for each byte that a rank puts in."""

    def speed_on(self, split: Split) -> int:
        """The speed that one process would need to keep up with the rig."""
        waves = ceil(split.parts / self.ranks)
        effort = waves * split.part_effort + split.common_effort
        exchanging = (waves + 1) * (self.latency + split.size * self.byte_seconds)
        lost = exchanging * self.speed * _EFFICIENCY
        most = self.speed * min(self.ranks, split.parts)
        return min(int(_TOGETHER * self.speed * split.whole_effort / (effort + lost)), most)


def listed_speed(speed: int, ranks: int, split: Split | None) -> int:
    """What to expect on a job of a miner that lists `speed` for all its `ranks` together."""
    pace = Pace(ranks=ranks, speed=speed // ranks)
    return max(pace.speed, pace.speed_on(split) if split else 0)
