"""Test what the rounds of a training job do about updates that stand out."""

from dataclasses import replace
from types import SimpleNamespace as Fields

import pytest

from market.protocol import training_rounds as rules
from market.protocol.bound import UNBOUNDED, Bound, Findings, Sizes
from market.protocol.machine import Outcome, Start, Tick
from market.protocol.training_rounds import TRAINING_ROUNDS, TrainingRounds
from tests.parties import named

SIZES = Sizes(norms=(1.0,), reach=1.0)
BOUND = Bound(limits=(7,), clipped=(2,), dropped=(0,))
RESULTS = ("first", "second", "third")


def step(state, event):
    state, actions = TRAINING_ROUNDS.step(state, event, 0)
    (start,) = (action for action in actions if isinstance(action, Start))
    return state, start


def reading(**changes):
    state = TrainingRounds(plan=Fields(), first_checkpoint=named(0), rounds=(), unmerged=RESULTS)
    return step(replace(state, phase=rules.MERGING, **changes), Tick())


def test_a_round_in_which_nothing_stands_out_is_merged_at_once():
    state, review = reading()
    state, merge = step(state, Outcome(review, Findings(bound=UNBOUNDED, usual=SIZES)))
    assert merge.work == rules.Merge(0, named(0), RESULTS, UNBOUNDED)
    assert (state.usual, state.alarms) == (SIZES, ())


@pytest.mark.parametrize(
    ("passed", "left"), [([], BOUND), ([2], Bound(dropped=(0,))), ([0, 2], UNBOUNDED)]
)
def test_what_stands_out_is_bounded_unless_it_passes_a_replay(passed, left):
    state, review = reading()
    state, ask = step(state, Outcome(review, Findings(bound=BOUND, usual=SIZES)))
    assert ask.work.doubted == {0: "first", 2: "third"}
    state, merge = step(state, Outcome(ask, passed))
    assert (merge.work.bound, state.alarms) == (left, (0,))


def test_reviews_turn_lenient_after_three_alarms():
    assert reading(alarms=(0, 1), usual=SIZES)[1].work == rules.Review(RESULTS, SIZES, True)
    assert not reading(alarms=(0, 1, 2))[1].work.is_strict


def test_the_alarms_that_a_caught_cheat_raised_do_not_count():
    def merged(is_false):
        return Fields(contributions=[Fields(is_false=lambda _: is_false)])

    rounds = (merged(False), merged(True), merged(False))
    state = TrainingRounds(
        plan=Fields(), first_checkpoint=named(0), rounds=rounds, alarms=(0, 1, 2), usual=SIZES
    )
    state, read = step(state, Tick())
    state, rewind = step(state, Outcome(read, rules.Leases({}, (), ())))
    assert (rewind.work.rounds, state.alarms, state.usual) == (rounds[:1], (0,), None)
