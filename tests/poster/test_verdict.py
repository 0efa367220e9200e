"""Test what a finished job's summary says about its model."""

import pytest

from node.poster.records.folder import Score
from node.poster.records.verdict import needs_exact_start, training_warnings

AT_THE_START, COMMONEST = "no better than at the start", "no better than always giving the common"


def curve(*scores):
    """Each score is a loss, and then perhaps an accuracy and the commonest label's share."""
    names = ("loss", "accuracy", "majority")
    return [
        Score(round=number, step=number, metrics=dict(zip(names, values, strict=False)))
        for number, values in enumerate(scores)
    ]


@pytest.mark.parametrize(
    ("start", "end", "warning"),
    [
        ((2.30, 0.125, 0.12), (22.1, 0.075, 0.12), AT_THE_START),
        ((1.12, 0.30, 0.37), (1.07, 0.37, 0.37), AT_THE_START),
        ((0.69, 0.50, 0.52), (1.50, 0.55, 0.52), AT_THE_START),
        ((8.66,), (8.26,), AT_THE_START),
        ((-5.0,), (-5.1,), AT_THE_START),
        ((3.9, 0.3, 0.05), (3.9, 0.3, 0.05), AT_THE_START),
        ((0.69, 0.4, 0.91), (0.30, 0.91, 0.91), COMMONEST),
    ],
    ids=["wild", "constant", "memorised", "average", "negative", "unmoved", "never-yes"],
)
def test_a_useless_model_is_called_so(start, end, warning):
    (found,) = training_warnings(curve(start, end), 1)
    assert warning in found


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ((2.3, 0.1, 0.12), (0.1, 0.98, 0.12)),
        ((0.69, 0.5, 0.52), (0.9, 0.85, 0.52)),
        ((3.9, 0.3, 0.05), (3.8, 0.3, 0.05)),
        ((0.2, 1.0, 0.5), (0.1, 1.0, 0.5)),
        ((8.66,), (0.3,)),
        ((-5.0,), (-9.0,)),
    ],
    ids=["plain", "overconfident", "language-model", "surer", "regression", "negative"],
)
def test_a_model_that_improved_gets_no_warning(start, end):
    assert training_warnings(curve(start, end), 1) == ()


def test_an_earlier_score_is_not_passed_off_as_the_last_models():
    (found,) = training_warnings(curve((2.3,), (0.1,)), 5)
    assert "could not be scored" in found
    assert "after round 1" in found


def test_the_verdict_is_on_the_checkpoint_that_was_kept():
    start, best, last = curve((2.3,), (0.4,), (9.0,))
    assert training_warnings([start, best, last], 2)
    assert training_warnings([start, best.model_copy(update={"is_kept": True}), last], 2) == ()


def test_the_start_is_scored_in_full_only_where_that_could_change_the_verdict():
    assert needs_exact_start(curve((3.9,), (3.8,)))
    assert needs_exact_start(curve((3.9,), (0.1,))[1:])
    assert not needs_exact_start(curve((3.9,), (0.1,)))
