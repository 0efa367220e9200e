"""Nodes that differ in threads and kernels agree on every bit, and catch a cheat among them."""

from itertools import cycle

import pytest

from market.compute.program.machines.cpu.kernels import runnable_builds
from market.protocol.arithmetic import EXACT, class_digest
from market.protocol.lease import LeaseState
from node.poster.output.verify import verify_output
from node.testnet.genesis import Size
from tests.markets import open_market, write_job
from tests.scripted import TURN

pytestmark = pytest.mark.slow
ROUNDS = 6
THREADS = {"verifier-1": 2, "miner-1": 1, "miner-2": 3, "cheater-1": 4}
MODEL = """from torch import nn
def build():
    first = nn.Linear(64, 257), nn.BatchNorm1d(257), nn.GELU(), nn.Dropout()
    return nn.Sequential(*first, nn.Linear(257, 255), nn.LayerNorm(255), nn.Linear(255, 10))
"""
"""Its products and sums are large enough to be shared among threads."""


def test_every_honest_task_replays_true_and_a_cheat_is_slashed(tmp_path):
    builds = dict(zip(THREADS, cycle(runnable_builds())))
    settings = {
        name: {"devices": f"cpu:{builds[name]}", "limits": {"threads": threads, "workers": 1}}
        for name, threads in THREADS.items()
    }
    path = write_job(tmp_path, coverage=1, shards=3, steps=ROUNDS, batch_size=256)
    path.write_text(path.read_text().replace("[audit]", '[audit]\narithmetic = "exact"'))
    path.with_name("model.py").write_text(MODEL)
    with open_market(tmp_path / "home", Size(miners=2, cheaters=1), settings=settings) as market:
        folder = market.file(path, miner="other_update")
        summary = market.run(folder, bidders=("miner-1", "miner-2"))
        assert (summary.state, summary.error) == ("done", None)
        (cheat,) = market.leases(folder, "cheater-1")
        honest = [each for each in market.leases(folder) if each.id != cheat.id]
        audits = [a for each in honest for a in market.node("verifier-1").books.audits(each.id)]
        for name, build in builds.items():
            assert f"with {build} kernels" in market.testnet.files.log(name).read_text()
    assert (cheat.state, cheat.sound) == (LeaseState.SLASHED, TURN)
    assert len({each.bid.miner for each in honest}) == 2
    assert {(e.state, e.bid.arithmetic) for e in honest} == {
        (LeaseState.FINISHED, class_digest(EXACT))
    }
    assert len(audits) >= sum(each.sound for each in honest) >= 3 * ROUNDS - TURN
    assert all(audit.agrees for audit in audits)
    assert verify_output(tmp_path / "out").updates[cheat.bid.miner] == TURN
