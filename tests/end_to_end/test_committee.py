"""Two of three verifiers, of which one may be dishonest or dead, on a chain with a block time."""

import shutil
import threading

import pytest

from market.base.errors import TensorbidError
from market.protocol.lease import LeaseState
from node.operator.config import NodeFiles
from node.poster.output.verify import verify_any, verify_output
from node.testnet.genesis import CLAIM_WINDOW, BlockTiming, Size
from tests.batches import outputs_in, write_batch
from tests.compute.batch.builds import build_example
from tests.markets import open_market, write_job
from tests.scripted import TURN
from tests.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    size = Size(miners=2, verifiers=3, cheaters=1, containers="podman")
    with open_market(
        tmp_path_factory.mktemp("committee"), size, blocks=BlockTiming(0.5, 1)
    ) as market:
        yield market


def write_training(folder):
    return write_job(folder, shards=2, steps=8, coverage=1)


def write_wasm(folder):
    contents = {str(number): b"%d" % number for number in range(8)}
    return write_batch(folder, contents, coverage=1, shards=2, fuel=10**10)


def write_container(folder):
    path = build_example(folder, "container")
    text = path.read_text().replace("*.txt", "Mat-00[1-4].txt").replace("shards = 3", "shards = 2")
    path.write_text(f"{text}\n[audit]\ncoverage = 1\n")
    return path


@pytest.mark.parametrize(
    ("write", "units"), [(write_training, 16), (write_wasm, 8), (write_container, 4)]
)
def test_each_kind_of_job_runs_on_two_miners_and_a_threshold_replays_all_of_it(
    market, tmp_path, write, units
):
    path = write(tmp_path)
    folder = market.file(path)
    summary = market.run(folder, bidders=["miner-1", "miner-2"])
    leases, out = market.leases(folder), path.with_name("out")
    assert (summary.state, len({lease.bid.miner for lease in leases})) == ("done", 2)
    assert {lease.state for lease in leases} == {LeaseState.FINISHED}
    assert sum(lease.sound for lease in leases) == units
    closing = len(leases) * market.poster.network.closing_cost
    assert summary.fees == 3 * units * leases[0].terms.fee + closing
    verifiers = [market.node(f"verifier-{number}").books for number in (1, 2, 3)]
    for lease in leases:
        tasks = max(books.count_deliveries(lease.id) for books in verifiers)
        replayed = [{audit.number for audit in books.audits(lease.id)} for books in verifiers]
        assert replayed.count(set(range(tasks))) >= 2
    verified = verify_any(out)
    if write is write_training:
        assert verified.rounds == 8
    else:
        assert verified.inputs_done == len(outputs_in(out)) == units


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


def test_a_verifier_that_replays_nothing_earns_nothing(market, tmp_path):
    members = [market.member(f"verifier-{number}").address for number in (1, 2, 3)]
    before = [market.view.credit(member) for member in members]
    folder = market.file(write_job(tmp_path, shards=1, steps=20), None, "passes_everything")
    summary = market.run(folder)
    (lease,) = market.leases(folder)
    lazy, *honest = (market.view.credit(m) - had for m, had in zip(members, before, strict=True))
    fee, closing = 20 * lease.terms.fee, market.poster.network.closing_cost
    assert (lease.sound, lazy, sorted(honest)) == (20, 0, [fee, fee + closing])
    replays = (market.node(f"verifier-{number}").books.audits(lease.id) for number in (2, 3))
    assert summary.miners[0].audited == min(map(len, replays))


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


def test_a_job_is_paid_in_full_with_one_verifier_dead_and_anothers_disk_lost(market, tmp_path):
    def lose_the_disk(_summary):
        market.kill("verifier-3")
        shutil.rmtree(NodeFiles.load(market.testnet.files.config("verifier-3")).data)
        market.start("verifier-3")

    market.kill("verifier-2")
    folder = market.file(write_job(tmp_path, shards=1, steps=120))
    market.run(folder, at_round=20, act=lose_the_disk)
    assert sum(each.sound for each in market.leases(folder)) >= 120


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
    lasting = lease.terms.deadline - market.view.chain.now() + 240
    warp(lease.terms.deadline - market.view.chain.now() + 1)
    paid = wait_for(lambda: market.view.paid_units(lease.id))
    warp(CLAIM_WINDOW)
    folder.cancel_flag.touch()
    summary = market.run(folder)
    (closed,) = market.leases(folder)
    assert (summary.state, closed.state, closed.sound) == ("cancelled", LeaseState.EXPIRED, paid)
    market.assert_paid(summary.paid, [closed], seconds=lasting)
    assert 0 < summary.rounds_done <= paid
