"""A rig of three ranks beside an ordinary miner, audited by a verifier with one process."""

import json

import pytest

from market.protocol.arithmetic import class_digest
from market.protocol.rigs import in_parts
from node.poster.models import parting
from tests.end_to_end.test_overnight import owner  # noqa: F401
from tests.markets import write_job
from tests.waiting import wait_for

pytestmark = pytest.mark.slow
MODEL = """from torch import nn
def build():
    return nn.Sequential(nn.Linear(64, 67), nn.{}, nn.ReLU(), nn.Dropout(), nn.Linear(67, 10))
"""


def test_a_rig_is_paid_for_tasks_that_all_pass_the_audit(market, owner, monkeypatch):  # noqa: F811
    def run(name, norm, **train):
        path = write_job(owner.folder / name, coverage=1, steps=4, round_steps=2, **train)
        only = [owner.address, market.member("miner-1").address]
        path.write_text(f"{path.read_text()}[miners]\nonly = {json.dumps(only)}\n")
        path.with_name("model.py").write_text(MODEL.format(norm))
        summary = market.run(folder := market.file(path), bidders=only)
        assert summary.state == "done"
        assert {miner.address for miner in summary.miners} == set(only)
        for miner in summary.miners:
            assert (miner.tasks, miner.audited, miner.slashed) == (2, 2, 0)
            assert miner.earned > 0
        bids = {lease.bid.miner: lease.bid for lease in market.leases(folder)}
        return [bids[miner].arithmetic for miner in only]

    # These models are too small for a rig to gain, or for a poster to trace them in parts.
    owner.start(rig={"ranks": 3, "min_gain": 0})
    monkeypatch.setattr(parting, "_count_parts", lambda *_: 2)
    owner.fund()
    name = owner.status.arithmetic
    assert run("accumulated", "BatchNorm1d(67)", accumulate=4) == [class_digest(name)] * 2
    assert run("plain", "LayerNorm(67)", balance=True) == [
        class_digest(each) for each in (in_parts(name), name)
    ]

    wait_for(lambda: owner.status.rig.tasks == 6)
    report = owner.ask("status")
    assert report["rig"] == {"ranks": 3, "tasks": 6, "shared_tasks": 6}
    assert (report["trouble"], report["warnings"]) == (None, [])
    listed = {each["address"]: each["ranks"] for each in market.terminal.json("resources")}
    assert listed[owner.address] == 3
