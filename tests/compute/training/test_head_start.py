"""A shard takes a round's first steps while its update travels, and the bits do not show when."""

from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

from market.base.errors import TaskError
from market.compute.program.tensors import write_safetensors
from market.compute.training.trainer import Trainer
from market.protocol.task import ANTICIPATES, Recipe, Step
from tests.compute.training.conftest import prepare_arrays

X = np.random.default_rng(0).standard_normal((400, 6), np.float32)


def prepared(*layers, **train):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 80), *layers, nn.Dropout(0.1), nn.Linear(80, 6))
    return prepare_arrays(module, X, X.argmax(1), steps=48, round_steps=16, **train)


@pytest.fixture(scope="module")
def rounds():
    """Give a job, its first task, the state that this leaves and the next task."""
    job = prepared()
    first = [job.training.task(0, shard, job.first) for shard in (0, 1)]
    updates, states = zip(*map(job.run, first), strict=True)
    merged = job.merge(0, job.first, updates)
    recipe = Recipe(target=merged, base=job.first, step=Step(parts=(), parameters={}))
    return job, first[0], states[0], job.training.task(1, 0, merged, recipe, range(16, 36))


def steps_taken(job, task, state, trainer):
    with mock.patch.object(Trainer, "steps", autospec=True, side_effect=Trainer.steps) as steps:
        finished = job.finish(task, state, trainer)
    return finished, [call.args[1].steps for call in steps.call_args_list]


def test_anticipated_steps_are_not_taken_again_and_change_no_bit(rounds):
    job, first, state, second = rounds
    replayed, taken = steps_taken(job, second, state, job.new_trainer())
    assert taken == [range(16, 18), range(18, 36)]
    job.visible = {*job.training.inputs, *first.inputs, *first.upcoming}
    (miner := job.new_trainer()).anticipate(first, state)
    assert steps_taken(job, second, state, miner) == (replayed, [range(18, 36)])
    assert steps_taken(job, second, state, miner) == (replayed, taken)


def test_steps_that_were_anticipated_for_another_task_are_dropped(rounds):
    job, first, state, second = rounds
    job.visible = {*job.training.inputs, *first.inputs, *first.upcoming}
    (miner := job.new_trainer()).anticipate(first, state)
    other = second.model_copy(update={"parameters": second.parameters | {"start": 15}})
    assert job.finish(other, state, miner) == job.finish(other, state, job.new_trainer())


def test_a_new_miner_takes_every_step_from_the_rounds_weights(rounds):
    job, _, _, second = rounds
    assert steps_taken(job, second, None, job.new_trainer())[1] == [range(16, 36)]


def test_a_state_with_no_true_update_in_it_is_refused(rounds):
    job, _, state, second = rounds
    arrays = safetensors.numpy.load(state)
    with pytest.raises(TaskError, match="the update"):
        job.run(second, write_safetensors(arrays | {"sent": arrays["sent"][:-1]}))


def test_only_rounds_before_the_last_anticipate_and_exact_jobs_never_do(rounds):
    def anticipating(job):
        return [ANTICIPATES in job.training.task(n, 0, job.first).parameters for n in range(3)]

    assert anticipating(rounds[0]) == [True, True, False]
    assert not any(anticipating(prepared(density=1)) + anticipating(prepared(nn.BatchNorm1d(80))))
