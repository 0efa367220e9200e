"""Test when the rounds of a training job score their weights, and when they stop early."""

import math
from types import SimpleNamespace as Fields

import pytest

from market.protocol import training_rounds as rules
from market.protocol.machine import Outcome, Start, Tick
from market.protocol.task import Recipe, Step
from market.protocol.training_rounds import TRAINING_ROUNDS, TrainingRounds
from tests.parties import named

ROUNDS = 8
PLAN = Fields(
    shards=1,
    steps=ROUNDS,
    rounds=[range(n, n + 1) for n in range(ROUNDS)],
    task=lambda index, *_: Fields(units=1, parameters={"start": index}),
)


class Job:
    """This does the machine's work, and leaves each score for as long as anything else is due."""

    def __init__(self, losses, *, cheats_in=None, **settings):
        self.losses, self.cheats_in, self.done = list(losses), cheats_in, []
        self.closed = {}
        fields = {"rounds": (), "scored": range(ROUNDS)} | settings
        self.state = TrainingRounds(plan=PLAN, first_checkpoint=named(0), **fields)

    def run(self):
        event, due = Tick(), []
        while True:
            self.state, actions = TRAINING_ROUNDS.step(self.state, event, 0)
            due += [action for action in actions if isinstance(action, Start)]
            if self.state.phase is rules.DONE:
                assert not due
                return self
            due.sort(key=lambda start: isinstance(start.work, rules.ScoreRound))
            start = due.pop(0)
            event = Outcome(start, self.do(start.work))

    def do(self, work):
        match work:
            case rules.ReadLeases():
                return rules.Leases(self.closed, (), ())
            case rules.Assign(tasks):
                number = tasks[0].parameters["start"] + 1
                self.done.append(f"train {number}")
                is_false = number == self.cheats_in and not self.closed
                if self.cheats_in and number > self.cheats_in:
                    self.closed = {named("cheat"): None}
                delivery = Fields(order=Fields(task=tasks[0]))
                return {0: Fields(delivery=delivery, is_false=lambda closed: is_false and closed)}
            case rules.Merge(number, base):
                step = Step(parts=(base,), parameters={})
                return Recipe(target=named(number + 1), base=base, step=step)
            case rules.ScoreRound(number):
                self.done.append(f"score {number}")
                return self.losses.pop(0)
        return None


@pytest.fixture(autouse=True)
def _plain_rounds(monkeypatch):
    monkeypatch.setattr(rules, "Round", Fields)


def test_a_round_goes_out_beside_a_score_unless_that_score_could_end_the_job():
    job = Job([9, 5, 6, 7], patience=2).run()
    assert job.done == [
        *("train 1", "score 0", "train 2", "score 1", "train 3", "score 2"),
        "score 3",
    ]


@pytest.mark.parametrize(
    ("losses", "patience", "rounds"),
    [
        ([9, 5, 6, 4, 4, 4], 2, 5),
        ([1, 9, 8, 7, 6, 5, 4, 3], 1, ROUNDS),
        ([9, 5, math.inf], 1, 2),
        ([1, 2, 3, 4, 5, 6, 7, 8], None, ROUNDS),
    ],
    ids=["a tie is no gain", "the start does not count", "diverged", "no patience"],
)
def test_the_job_ends_once_so_many_scores_have_followed_the_best(losses, patience, rounds):
    assert len(Job(losses, patience=patience).run().state.rounds) == rounds


def test_a_resumed_job_makes_up_for_its_scores_before_it_hires():
    rounds = Job([9, 5, 6, 7], patience=2).run().state.rounds
    job = Job([5, 6, 7], patience=2, rounds=rounds)
    job.state.losses = (9,)
    assert job.run().done == ["score 1", "score 2", "score 3"]


def test_the_score_of_false_work_is_forgotten_with_it():
    job = Job([9, 5, 0, 0.5, 4, 3, 6, 7], patience=2, cheats_in=2).run()
    assert job.state.losses == (9, 5, 4, 3, 6, 7)
