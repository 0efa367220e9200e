"""An update that stands out is replayed, and is bounded only if no replay passes it."""

import logging
from unittest import mock

import numpy as np
import pytest

from market.protocol.bound import Bound
from market.protocol.lease import LeaseState
from node.poster.hiring.pool import LeasePool
from node.poster.output.verify import verify_output
from node.poster.training.run import TrainingRun
from tests.markets import write_job
from tests.scripted import TURN

pytestmark = pytest.mark.slow


@pytest.fixture
def false_alarm(monkeypatch):
    """The first two shards' honest updates stand out in the second round."""
    review, limits = TrainingRun._review, np.full(2, 1e-3, np.float32).view(np.int32).tolist()

    async def alarmed(run, work):
        bound = Bound(limits=tuple(limits), clipped=(0,), dropped=(1,))
        findings = await review(run, work)
        return findings.model_copy(update={"bound": bound}) if len(run.rounds) == 1 else findings

    monkeypatch.setattr(TrainingRun, "_review", alarmed)


def test_a_flipped_update_is_replayed_at_once_and_taken_back(market, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    job = write_job(tmp_path, steps=64, round_steps=8, coverage=0.01)
    filed = market.file(job, miner="other_update", verifier="draws_only_the_first")
    assert market.run(filed).state == "done"
    (lease,) = market.leases(filed, "cheater-1")
    assert (lease.state, lease.sound) == (LeaseState.SLASHED, TURN * 8)
    assert f"in round {TURN + 1} stands out" in caplog.text
    assert verify_output(tmp_path / "out").bounded == 0


@pytest.mark.usefixtures("false_alarm")
def test_an_honest_update_that_stands_out_passes_its_replay_and_is_merged_whole(market, tmp_path):
    summary = market.run(market.file(write_job(tmp_path, steps=3, coverage=0.01)))
    assert summary.state == "done"
    assert sum(miner.audited for miner in summary.miners) >= 4
    assert verify_output(tmp_path / "out").bounded == 0


@pytest.mark.usefixtures("false_alarm")
@pytest.mark.parametrize("shards", [2, 7])
def test_with_no_replay_the_bound_applies_and_the_record_proves_it(
    market, tmp_path, monkeypatch, shards
):
    monkeypatch.setattr(LeasePool, "ask_for_replay", mock.AsyncMock(return_value=False))
    assert market.run(market.file(write_job(tmp_path, shards=shards, steps=3))).state == "done"
    verified = verify_output(tmp_path / "out")
    assert verified.bounded == 2
    assert "clipped or left out 2" in str(verified)
