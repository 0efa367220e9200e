"""The rounds of a training job: what is assigned, merged, scored and taken back, and when to stop.

The machine holds no key and reads no file. It starts from a job's plan and its journal, so any node
that has those can run it.
"""

import logging
import math
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, cast

from market.base.errors import TensorbidError
from market.base.record import Digest, Record
from market.protocol.bound import UNBOUNDED, Bound, Findings, Sizes
from market.protocol.lease import Contribution, Lease
from market.protocol.machine import Machine, MachineState, Note, Transition
from market.protocol.pacing import share_units
from market.protocol.task import Recipe, Task

T = TypeVar("T")
Contributions = tuple[Contribution, ...]
_LEASES, _JOURNAL = "leases", "journal"
_ALARMS, _ROUNDS_AN_ALARM = 3, 200
"""Past so many alarms, and one more for so many rounds, a job's honest updates look odd."""


class Round(Record):
    """One line of a training job's journal: a merge, and the signed results that went into it."""

    version: Literal[1, 2] = 2
    recipe: Recipe
    contributions: Contributions
    seconds: float
    """The time from the job's first assignment to this merge."""

    @property
    def stops(self) -> list[int]:
        """How many steps each shard has taken by now."""
        return _stops(self.contributions)


class Plan(Protocol):
    """What the rounds need to know of a training job."""

    @property
    def shards(self) -> int: ...
    @property
    def steps(self) -> int: ...
    @property
    def rounds(self) -> Sequence[range]: ...
    def task(
        self, index: int, shard: int, checkpoint: Digest, recipe: Recipe | None, steps: range, /
    ) -> Task: ...


RoundsPhase = Enum("RoundsPhase", "READING REWINDING HIRING ASSIGNED MERGING DONE")
READING, REWINDING, HIRING, ASSIGNED, MERGING, DONE = RoundsPhase


class Leases(NamedTuple):
    """The job's leases between two rounds."""

    closed: Mapping[Digest, Lease]
    paces: Sequence[Sequence[float]]
    """For each shard, the seconds that a unit took in its miner's latest tasks."""
    reserves: Sequence[int]
    """For each shard, the units that its lease has left."""


class ReadLeases:
    """Work: look at the job's leases. Its value is `Leases`."""


class Assign(NamedTuple):
    """Work: have each shard's task done, on as many leases as it takes."""

    tasks: Mapping[int, Task]
    units_left: int
    tasks_left: int


class Staff(NamedTuple):
    """Work: get a lease for each shard of an assignment."""

    assign: Assign


class Review(NamedTuple):
    """Work: look for updates that stand out. Its value is `Findings`, or None if none can."""

    contributions: Contributions
    earlier: Sizes | None
    is_strict: bool


class AskForReplays(NamedTuple):
    """Work: have the committee replay these shards' tasks. Its value is the shards that passed."""

    doubted: Mapping[int, Contribution]
    bound: Bound


class Merge(NamedTuple):
    """Work: merge a round's updates into the weights `base`. Its value is the `Recipe`."""

    number: int
    base: Digest
    contributions: Contributions
    bound: Bound = UNBOUNDED


class Append(NamedTuple):
    """Work: add a round to the journal."""

    merged: Round


class ScoreRound(NamedTuple):
    """Work: score the weights after so many rounds. Its value is their loss, or infinity."""

    number: int


class Rewind(NamedTuple):
    """Work: cut the journal down to these rounds, and drop the shards' carried states."""

    rounds: tuple[Round, ...]


@dataclass(kw_only=True)
class TrainingRounds(MachineState):
    plan: Plan
    first_checkpoint: Digest
    rounds: tuple[Round, ...]
    """The journal."""
    follows_pace: bool = False
    is_training: bool = True
    """If not, the machine only takes false work out of the journal."""
    scored: Sequence[int] = ()
    """The weights are scored after each of these numbers of rounds. With `patience`, 0 is one."""
    losses: tuple[float, ...] = ()
    """These are the held-out losses of the first of `scored`."""
    patience: int | None = None
    """Training ends once so many scores have followed the best."""
    seconds: float = 0
    """The time that earlier runs of the job have trained for."""
    phase: RoundsPhase = READING
    started: float | None = None
    unmerged: Contributions = ()
    """These are the results of the round that is being reviewed and merged."""
    leases: Leases | None = None
    """They are read again before each round."""
    closed: Mapping[Digest, Lease] = field(default_factory=dict)
    sound_rounds: int = 0
    """How many of the first rounds hold no work that a lease in `closed` went unpaid for."""
    usual: Sizes | None = None
    """The latest review found these sizes."""
    alarms: tuple[int, ...] = ()
    """Something stood out in these rounds, and they have not been taken back."""

    @property
    def checkpoint(self) -> Digest:
        return self.rounds[-1].recipe.target if self.rounds else self.first_checkpoint

    @property
    def unscored(self) -> Sequence[int]:
        """These rounds are merged, and their scores are due."""
        return self.scored[len(self.losses) : bisect_right(self.scored, len(self.rounds))]


def is_out_of_patience(losses: Sequence[float], patience: int | None) -> bool:
    """The first loss is that of the starting weights, which no job gives as its output."""
    trained = losses[1:]
    if patience is None or not trained:
        return False
    return len(trained) - 1 - trained.index(min(trained)) >= patience


def _stops(contributions: Contributions) -> list[int]:
    tasks = (contribution.delivery.order.task for contribution in contributions)
    return [cast(int, task.parameters["start"]) + task.units for task in tasks]


def _value(result: T | TensorbidError) -> T:
    """Work that fails ends the machine. The job starts another from the journal if it goes on."""
    if isinstance(result, TensorbidError):
        raise result
    return result


def _take_leases(state: TrainingRounds, _work: ReadLeases, result: Leases | TensorbidError) -> None:
    state.leases = leases = _value(result)
    if len(leases.closed) != len(state.closed):
        state.closed, state.sound_rounds = dict(leases.closed), 0
    while state.sound_rounds < len(state.rounds) and not any(
        each.is_false(state.closed) for each in state.rounds[state.sound_rounds].contributions
    ):
        state.sound_rounds += 1


def _rewind(state: TrainingRounds) -> None:
    text = f"Going back to round {state.sound_rounds + 1}, before the first bad update."
    state.do(Note(text, logging.WARNING))
    state.rounds = state.rounds[: state.sound_rounds]
    state.alarms = tuple(number for number in state.alarms if number < state.sound_rounds)
    state.losses = state.losses[: bisect_right(state.scored, state.sound_rounds)]
    state.usual = None
    state.start(Rewind(state.rounds), _JOURNAL)


def _is_sound(state: TrainingRounds) -> bool:
    return state.leases is not None and state.sound_rounds == len(state.rounds)


def _has_more(state: TrainingRounds) -> bool:
    is_planned = state.is_training and len(state.rounds) < len(state.plan.rounds)
    return is_planned and not is_out_of_patience(state.losses, state.patience)


def _may_go_on(state: TrainingRounds) -> bool:
    """A round goes out while the one before it is scored, unless that score could end the job."""
    if not _is_sound(state) or not _has_more(state):
        return False
    due = len(state.unscored)
    return due <= 1 and not is_out_of_patience((*state.losses, *[math.inf] * due), state.patience)


def _is_settled(state: TrainingRounds) -> bool:
    return not state.is_running(_JOURNAL)


def _next_assignment(state: TrainingRounds) -> Assign:
    assert state.leases is not None
    plan, number = state.plan, len(state.rounds)
    scheduled = plan.rounds[number]
    units = [len(scheduled)] * plan.shards
    if state.follows_pace:
        spare = [reserve - (plan.steps - scheduled.start) for reserve in state.leases.reserves]
        units = share_units(len(scheduled), state.leases.paces, spare)
    starts = _stops(state.rounds[-1].contributions) if number else [0] * plan.shards
    recipe = state.rounds[-1].recipe if state.rounds else None
    tasks = {
        shard: plan.task(number, shard, state.checkpoint, recipe, range(start, start + count))
        for shard, (start, count) in enumerate(zip(starts, units, strict=True))
    }
    return Assign(tasks, plan.steps - scheduled.stop + max(units), len(plan.rounds) - number)


def _assign(state: TrainingRounds) -> None:
    """The clock starts with the first assignment, so that it does not count the auction."""
    if state.started is None:
        state.started = state.agenda.now - state.seconds
    state.start(_next_assignment(state), _LEASES)


def _take_results(
    state: TrainingRounds, work: Assign, result: Mapping[int, Contribution] | TensorbidError
) -> None:
    state.unmerged = tuple(_value(result)[shard] for shard in work.tasks)


def _take_findings(
    state: TrainingRounds, work: Review, result: Findings | TensorbidError | None
) -> None:
    findings = _value(result)
    state.usual = findings.usual if findings else None
    if not findings or not (shards := findings.bound.shards):
        _merge(state, UNBOUNDED)
        return
    state.alarms += (len(state.rounds),)
    doubted = {shard: work.contributions[shard] for shard in shards}
    state.do(Note(f"{_name(state, shards)} stands out. Asking the verifiers for a replay."))
    state.start(AskForReplays(doubted, findings.bound), _JOURNAL)


def _take_replays(
    state: TrainingRounds, work: AskForReplays, result: Collection[int] | TensorbidError
) -> None:
    """An update that a threshold has replayed is true, so it is merged whole."""
    bound = work.bound.without(_value(result))
    if bound.shards:
        text = f"{_name(state, bound.shards)} passed no replay, so it is clipped or left out."
        state.do(Note(text, logging.WARNING))
    _merge(state, bound)


def _name(state: TrainingRounds, shards: Sequence[int]) -> str:
    numbers = " and ".join(str(shard + 1) for shard in shards)
    return f"The work of shard {numbers} in round {len(state.rounds) + 1}"


def _merge(state: TrainingRounds, bound: Bound) -> None:
    state.start(Merge(len(state.rounds), state.checkpoint, state.unmerged, bound), _JOURNAL)


def _take_merge(state: TrainingRounds, work: Merge, result: Recipe | TensorbidError) -> None:
    seconds = round(state.agenda.now - (state.started or 0), 3)
    merged = Round(recipe=_value(result), contributions=work.contributions, seconds=seconds)
    state.start(Append(merged), _JOURNAL)


def _take_appended(state: TrainingRounds, work: Append, result: Any) -> None:
    _value(result)
    state.rounds, state.unmerged = (*state.rounds, work.merged), ()


def _take_score(state: TrainingRounds, _work: ScoreRound, result: float | TensorbidError) -> None:
    state.losses += (_value(result),)


def is_review_strict(alarms: int, rounds: int) -> bool:
    """Each alarm holds a job up for a replay, and the committee grants only so many."""
    return alarms < _ALARMS + rounds // _ROUNDS_AN_ALARM


def _read_score_and_merge(state: TrainingRounds) -> None:
    if state.phase is READING and not state.leases and not state.is_running(_LEASES):
        state.start(ReadLeases(), _LEASES)
    if state.is_running(_JOURNAL) or state.phase is DONE:
        return
    if state.is_training and state.unscored:
        state.start(ScoreRound(state.unscored[0]), _JOURNAL)
    elif state.unmerged:
        is_strict = is_review_strict(len(state.alarms), len(state.rounds))
        state.start(Review(state.unmerged, state.usual, is_strict), _JOURNAL)


def _forget_leases(state: TrainingRounds) -> None:
    state.leases = None


# fmt: off
TRANSITIONS: list[Transition[TrainingRounds]] = [
    Transition((READING,), REWINDING, "a lease has closed with less sound work than was merged",
               lambda s: s.leases and not _is_sound(s) and _is_settled(s), _rewind),
    Transition((READING,), HIRING, "this run's first round is next",
               lambda s: _may_go_on(s) and s.started is None,
               lambda s: s.start(Staff(_next_assignment(s)), _LEASES)),
    Transition((READING,), ASSIGNED, "a later round is next", _may_go_on, _assign),
    Transition((READING,), DONE, "no round is left, or `patience` scores have followed the best",
               lambda s: _is_sound(s) and _is_settled(s) and not _has_more(s)),
    Transition((REWINDING,), READING, "the journal ends before the first bad update",
               lambda s: not s.is_running(_JOURNAL), _forget_leases),
    Transition((HIRING,), ASSIGNED, "every shard has a lease",
               lambda s: not s.is_running(_LEASES), _assign),
    Transition((ASSIGNED,), MERGING, "every shard has its result",
               lambda s: not s.is_running(_LEASES)),
    Transition((MERGING,), READING, "the round is merged and in the journal",
               lambda s: not s.unmerged, _forget_leases),
]
# fmt: on
TRAINING_ROUNDS: Machine[TrainingRounds] = Machine(
    TRANSITIONS,
    requests={},
    outcomes={
        ReadLeases: _take_leases,
        Assign: _take_results,
        Review: _take_findings,
        AskForReplays: _take_replays,
        Merge: _take_merge,
        Append: _take_appended,
        ScoreRound: _take_score,
        **dict.fromkeys((Staff, Rewind), lambda _state, _work, result: _value(result)),
    },
    duties=[_read_score_and_merge],
)
