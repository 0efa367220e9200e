"""Two of three verifiers, of which one may be dishonest or dead, on a chain with a block time."""

import threading

import pytest

from market.errors import TensorbidError
from market.lease import LeaseState
from node.poster.verify import verify_output
from node.testnet.genesis import CLAIM_WINDOW, Pace, Size
from tests.markets import open_market, write_job
from tests.scripted import TURN
from tests.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    size = Size(miners=1, verifiers=3, cheaters=1)
    with open_market(tmp_path_factory.mktemp("committee"), size, pace=Pace(0.5, 1)) as market:
        yield market


@pytest.mark.parametrize(
    ("miner", "verifier", "steps", "coverage"),
    [("late", "passes_everything", 30, 0.6), ("two_faced", None, 8, 1)],
)
def test_a_cheat_is_slashed_and_its_bad_updates_leave_the_model(
    market, tmp_path, miner, verifier, steps, coverage
):
    folder = market.file(
        write_job(tmp_path, shards=1, steps=steps, coverage=coverage), miner, verifier
    )
    assert market.run(folder).state == "done"
    (lease,) = market.leases(folder, "cheater-1")
    assert (lease.state, lease.sound) == (LeaseState.SLASHED, TURN)
    assert verify_output(tmp_path / "out").updates[lease.bid.miner] == TURN


def test_a_verifier_that_accuses_everyone_harms_nobody(market, tmp_path):
    folder = market.file(
        write_job(tmp_path, shards=1, steps=5), None, "accuses_everyone", waits=True
    )
    assert market.run(folder).state == "done"
    assert [(each.state, each.sound) for each in market.leases(folder)] == [("finished", 5)]
    assert "is false" in market.testnet.files.log("verifier-1").read_text()


def test_a_job_is_settled_with_one_verifier_dead(market, tmp_path):
    folder = market.file(write_job(tmp_path, shards=1, steps=60))
    market.run(folder, at_round=1, act=lambda _: market.kill("verifier-2"))
    assert [(each.state, each.sound) for each in market.leases(folder)] == [("finished", 60)]


def test_money_comes_back_to_everyone_when_the_committee_is_gone(market, tmp_path):
    def warp(seconds):
        market.view.chain.ask("evm_increaseTime", seconds)
        market.view.chain.ask("evm_mine")

    def vanish(_summary):
        market.kill("verifier-2")
        market.kill("verifier-3")
        pause.set()

    folder, pause = market.file(write_job(tmp_path, shards=1, steps=500)), threading.Event()
    with pytest.raises(TensorbidError, match="Stopped"):
        market.run(folder, at_round=20, act=vanish, pause=pause)
    (lease,) = market.leases(folder)
    warp(lease.terms.deadline - market.view.chain.now() + 1)
    paid = wait_for(lambda: market.view.paid_units(lease.id))
    warp(CLAIM_WINDOW)
    folder.cancel_flag.touch()
    summary = market.run(folder)
    assert (summary.state, summary.paid) == ("cancelled", paid * lease.bid.price)
    assert [each.state for each in market.leases(folder)] == [LeaseState.EXPIRED]
    assert 0 < summary.rounds_done <= paid
