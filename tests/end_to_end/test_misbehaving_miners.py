"""A miner that cheats loses its bond and leaves no bad update. One that only differs does not."""

import pytest

from market.protocol.arithmetic import INEXACT
from market.protocol.lease import LeaseState
from node.poster.output.verify import verify_output
from tests.markets import write_job
from tests.scripted import TURN

pytestmark = pytest.mark.slow
ROUNDS, STEPS = 8, 2


def run(market, folder, script, verifier=None, **job):
    path = write_job(folder, **{"steps": ROUNDS * STEPS, "round_steps": STEPS, **job})
    filed = market.file(path, miner=script, verifier=verifier, waits=script == "power_cut")
    summary = market.run(filed)
    assert (summary.state, summary.error) == ("done", None)
    merged = verify_output(folder / "out").updates.get(market.member("cheater-1").address, 0)
    return summary, market.leases(filed, "cheater-1"), merged


@pytest.mark.parametrize(
    ("script", "honest_tasks", "coverage"),
    [
        # A lease's first task is always replayed.
        ("fake", 0, 0.05),
        ("half_the_steps", 0, 0.05),
        ("wrong_data", 0, 0.05),
        ("low_precision", 0, 0.05),
        # These look like any other update, so only the sample finds them.
        ("copy", TURN, 1),
        ("other_update", TURN, 1),
        ("last_round", ROUNDS - 1, 1),
        # The screens find these, whatever the sample.
        ("nan", TURN, 0.01),
        ("forged_state", TURN, 0.01),
    ],
)
def test_a_cheat_is_slashed(market, tmp_path, script, honest_tasks, coverage):
    summary, (lease,), merged = run(market, tmp_path, script, coverage=coverage)
    assert (lease.state, lease.sound) == (LeaseState.SLASHED, honest_tasks * STEPS)
    assert merged == honest_tasks
    (caught,) = (miner for miner in summary.miners if miner.slashed)
    assert caught.slashed == lease.bid.bond >= summary.compensation > 0
    assert caught.earned == lease.sound * lease.bid.price


def test_a_cheat_that_opens_no_state_is_slashed_all_the_same(market, tmp_path):
    _, (lease,), merged = run(market, tmp_path, "silent", coverage=0.6, steps=24 * STEPS)
    assert (lease.state, lease.sound, merged) == (LeaseState.SLASHED, TURN * STEPS, TURN)


def test_a_slow_miner_gets_fewer_steps_and_is_paid_for_those(market, tmp_path):
    summary, (lease,), merged = run(
        market, tmp_path, "slow", steps=84, round_steps=12, balance=True
    )
    assert (lease.state, merged) == (LeaseState.FINISHED, 7)
    assert lease.sound < 84
    leases = market.poster.books.leases_of_job(summary.job)
    assert sum(each.sound for each in leases) == 2 * 84
    market.assert_paid(summary.paid, leases)


def test_a_miner_that_outruns_its_verifier_waits_and_every_task_is_checked(market, tmp_path):
    job = {"shards": 1, "steps": 30, "round_steps": 1, "coverage": 1}
    summary, (lease,), merged = run(market, tmp_path, "honest", verifier="dawdles", **job)
    assert (lease.state, lease.sound, merged, summary.miners[0].audited) == (
        LeaseState.FINISHED,
        30,
        30,
        30,
    )


def test_a_job_that_is_not_deterministic_cannot_trap_a_miner(market, tmp_path):
    script = "not_deterministic"
    _, (lease,), _ = run(market, tmp_path, script, verifier=script, shards=1, coverage=1)
    assert (lease.state, lease.sound) == (LeaseState.FINISHED, ROUNDS * STEPS)


def test_a_miner_whose_probe_differs_leaves_free_and_bids_no_more(market, tmp_path):
    summary, (left,), merged = run(market, tmp_path, "other_probe", shards=1, coverage=1)
    assert (left.state, left.sound, merged) == (LeaseState.FINISHED, 0, 0)
    assert summary.compensation == 0


@pytest.mark.parametrize(("script", "paid"), [("honest", ROUNDS), ("other_update", TURN)])
def test_an_inexact_miner_is_paid_for_near_results_and_never_slashed(
    market, tmp_path, script, paid
):
    _, (lease,), merged = run(market, tmp_path, "inexact_" + script, coverage=1, inexact=True)
    assert (lease.bid.arithmetic, lease.state) == (INEXACT, LeaseState.FINISHED)
    assert (lease.sound, merged) == (paid * STEPS, paid)


def test_a_miner_that_loses_power_after_signing_is_paid_and_replaced(market, tmp_path):
    summary, (lease,), merged = run(market, tmp_path, "power_cut", coverage=0.5)
    assert (lease.state, lease.sound) == (LeaseState.FINISHED, (TURN + 1) * STEPS)
    assert (merged, len(summary.miners), summary.compensation) == (TURN, 3, 0)
