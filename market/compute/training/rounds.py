"""Cut a job's steps into rounds."""

from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Annotated, overload

from pydantic import Field

from market.base.record import Record
from market.settings.limits import MAX_STEPS

MAX_ROUND_STEPS = 10_000
SETTLING_SHARE = 0.3
_MOST_SETTLING_STEPS = 600
"""Shards drift apart fastest at the start of a job: in this share of it, up to these steps."""

_OPERATIONS_A_PARAMETER = 90_000
"""All shards together compute this much in the first round, for each parameter that they merge."""
_FIRST_ROUND_STEPS = (4, 32)
_FIRST_ROUND_SHARES = (1 / 50, 1 / 8)
"""The first round's share of a short job is capped. The cap grows with each million parameters."""
_MOST_GROWTH = 16
_LONGEST_ROUND = 256
_COARSENESS = 1.2
"""Lengths grow by this factor or not at all, which keeps a job's phases few."""
_RAMP_START, _RAMP_STOP = (5, 50, 200), (10, 150, 800)
"""Each end of the ramp waits for a length of round, within an earliest and a latest step."""
_LEAST_RAMP = 100
_RAMP_SHARES = 1 / 6, 2 / 5
"""In a short job the ends come no later than these shares of it."""


class Phase(Record):
    """A phase is a run of rounds of one length."""

    rounds: Annotated[int, Field(ge=1, le=MAX_STEPS)]
    steps: Annotated[int, Field(ge=1, le=MAX_ROUND_STEPS)]


Phases = tuple[Phase, ...]


def first_round_steps(steps: int, parameters: int, effort: int) -> int:
    """Return the length of the first round, where one step on every shard costs `effort`.

    No clock is read, so every machine plans alike.
    """
    least, most = _FIRST_ROUND_STEPS
    worthwhile = min(max(round(_OPERATIONS_A_PARAMETER * parameters / effort), least), most)
    small, large = _FIRST_ROUND_SHARES
    share = min(small * max(parameters / 1e6, 1), large)
    return min(worthwhile, max(int(steps * share), 2))


def even_phases(steps: int, length: int) -> Phases:
    phases = ((steps // length, length), (1, steps % length))
    return tuple(Phase(rounds=count, steps=size) for count, size in phases if count and size)


def growing_phases(steps: int, first: int) -> Phases:
    """A round that starts at step t has about `first` x (1 + (t / settling steps)^2) steps."""
    longest = min(_MOST_GROWTH * first, _LONGEST_ROUND)
    settling = min(SETTLING_SHARE * steps, _MOST_SETTLING_STEPS)
    lengths, done, length = list[int](), 0, first
    while done < steps and length < longest:
        lengths.append(min(length, steps - done))
        done += lengths[-1]
        wanted = min(int(first * (1 + (done / settling) ** 2)), longest)
        length = wanted if wanted >= min(_COARSENESS * length, longest) else length
    early = (Phase(rounds=len(list(run)), steps=size) for size, run in groupby(lengths))
    return (*early, *even_phases(steps - done, longest))


def momentum_ramp(phases: Phases) -> range:
    """Return the steps over which a merge's momentum rises.

    A long round damps its own oscillations, so momentum only speeds it along. Over rounds of a few
    steps it acts as a higher learning rate, which strands a young transformer on a plateau.
    """

    def reached(length: int, earliest: int, latest: int) -> int:
        shorter = list(takewhile(lambda phase: phase.steps < length, phases))
        if len(shorter) == len(phases):
            return latest
        return min(max(sum(phase.rounds * phase.steps for phase in shorter), earliest), latest)

    start, steps = reached(*_RAMP_START), sum(phase.rounds * phase.steps for phase in phases)
    ends = start, max(reached(*_RAMP_STOP), start + _LEAST_RAMP)
    start, stop = (min(end, int(steps * s)) for end, s in zip(ends, _RAMP_SHARES, strict=True))
    return range(start, max(stop, start + 1))


class Rounds(Sequence[range]):
    """This works out each round's steps on demand, since a job may have millions of rounds."""

    def __init__(self, phases: Phases) -> None:
        self._phases = phases

    def __len__(self) -> int:
        return sum(phase.rounds for phase in self._phases)

    @overload
    def __getitem__(self, index: int) -> range: ...
    @overload
    def __getitem__(self, index: slice) -> list[range]: ...
    def __getitem__(self, index: int | slice) -> range | list[range]:
        numbers = range(len(self))
        if isinstance(index, slice):
            return [self[number] for number in numbers[index]]
        number, start = numbers[index], 0
        for phase in self._phases:
            if number < phase.rounds:
                break
            number, start = number - phase.rounds, start + phase.rounds * phase.steps
        return range(start + number * phase.steps, start + (number + 1) * phase.steps)
