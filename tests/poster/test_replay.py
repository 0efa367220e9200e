"""Test which tasks a replay chooses, and what it says before it starts."""

import random
from types import SimpleNamespace as Fields

import numpy as np
import pytest
from torch import nn

from market.base.blobs import digest_of
from market.base.errors import InputError, TensorbidError
from market.protocol.messages import FRESH_STATE
from market.protocol.rigs import task_in_parts
from node.poster.models import parting
from node.poster.output import replay
from node.poster.output.replay import find_runs, replay_output, sample
from tests.compute.training.conftest import prepare_arrays


def history_of(*rounds):
    """Each task is given as its lease, the state that it starts from and the one that it leaves."""

    def contribution(lease, start, state):
        assignment = Fields(message=Fields(lease=lease, state=start or FRESH_STATE))
        result = Fields(message=Fields(state=state))
        return Fields(delivery=Fields(order=Fields(assignment=assignment), result=result))

    return Fields(rounds=[Fields(contributions=[contribution(*t) for t in r]) for r in rounds])


def test_a_new_lease_or_a_dropped_state_begins_a_new_run():
    history = history_of(
        [("a", None, 1), ("b", None, 2)],
        [("a", 1, 3), ("c", None, 4)],
        [("a", None, 5), ("c", 4, 6)],
    )
    runs = [[(0, 0), (1, 0)], [(0, 1)], [(1, 1), (2, 1)], [(2, 0)]]
    assert find_runs(history, Fields(version=2)) == runs


def test_a_task_that_starts_from_an_unknown_state_is_named():
    with pytest.raises(TensorbidError, match="round 2, shard 1 starts from a state"):
        find_runs(history_of([("a", None, 1)], [("a", 7, 2)]), Fields(version=2))


def test_a_sample_has_its_share_and_every_task_before_those_in_it():
    runs = [[(index, shard) for index in range(10)] for shard in range(3)]
    samples = [sample(runs, 0.5, random.Random(seed)) for seed in range(20)]
    for chosen in samples:
        assert len(chosen) == 15
        assert all((index - 1, shard) in chosen for index, shard in chosen if index)
    assert len(set().union(*samples)) == 30


def test_a_result_that_a_rig_computed_in_parts_is_not_false(monkeypatch):
    monkeypatch.setattr(parting, "_count_parts", lambda *_: 2)
    x = np.random.default_rng(0).standard_normal((40, 6), np.float32)
    job = prepare_arrays(nn.Sequential(nn.Dropout(), nn.Linear(6, 6)), x, x, "mse")
    task = job.training.task(0, 0, job.first)
    output, state = job.run(task_in_parts(task))
    result = Fields(message=Fields(output=digest_of(output), state=digest_of(state)))
    delivery = Fields(order=Fields(task=task), result=result)
    assert replay._state_after(job.trainer, delivery, None) == state != job.run(task)[1]


def test_a_job_that_hired_inexact_miners_calls_none_of_them_false():
    history = Fields(spec=Fields(accepts_inexact=True), signer_of=lambda _: "0xab")
    message = replay._mismatch(history, None, 0, 0)
    assert "allowed inexact arithmetic" in message
    assert "false" not in message


@pytest.mark.parametrize("share", [0, -1, 1.5, float("nan")])
def test_a_share_outside_its_range_is_refused(tmp_path, share):
    with pytest.raises(InputError, match="above 0 and up to 1"):
        replay_output(tmp_path, tmp_path, share)
