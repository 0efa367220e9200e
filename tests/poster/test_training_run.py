"""Test how a training job reviews its rounds on a machine with little memory."""

from types import SimpleNamespace as Fields

import pytest
import trio

from market.base.errors import OutOfMemoryError
from market.protocol.training_rounds import Review
from node.poster.training.run import TrainingRun


def run_with(review):
    run = object.__new__(TrainingRun)
    run._context, run.prepared = Fields(computer=Fields(review=review)), Fields(step_seconds=1)
    run._has_room_for_trials = True
    return run


def test_trials_that_do_not_fit_in_memory_are_given_up_once_and_the_job_goes_on():
    asked = []

    async def review(call, _seconds):
        asked.append(call.is_strict)
        if call.is_strict:
            raise OutOfMemoryError("the worker ran out of memory")
        return "findings"

    run = run_with(review)
    assert [trio.run(run._review, Review((), None, True)) for _ in range(2)] == ["findings"] * 2
    assert asked == [True, False, False]


def test_a_review_that_does_not_fit_even_without_trials_fails():
    async def review(_call, _seconds):
        raise OutOfMemoryError("the worker ran out of memory")

    with pytest.raises(OutOfMemoryError):
        trio.run(run_with(review)._review, Review((), None, True))
