"""Jobs on four honest miners, and what happens when they or their poster fail."""

import json
import signal
from pathlib import Path

import pytest
import trio

from market.protocol.wire import CHUNK, ChunkName, RefusedError
from node.net.host import Contact, open_host
from node.net.peers import Peers
from node.net.places import LOOPBACK
from node.operator.rewards import claim_rewards
from node.operator.status import read_status
from node.poster.output.verify import verify_output
from node.poster.records.folder import JobFolder
from node.poster.records.history import job_summary
from tests.commands import finish
from tests.ledger.chains import open_proxy
from tests.markets import write_job
from tests.parties import STRANGER
from tests.soak import Soak
from tests.waiting import wait_for

pytestmark = pytest.mark.slow
MINERS = ("miner-1", "miner-2", "miner-3", "miner-4")


def gas_from_escrow_to_last_claim(market, job):
    eth = market.view.chain.web3.eth
    first = eth.block_number + 1
    summary = market.run(market.file(job), bidders=MINERS)
    for member in market.testnet.files.read().members:
        claim_rewards(market.node(member.name), member.wallet)
    assert len(summary.miners) == 4
    return sum(eth.get_block(number)["gasUsed"] for number in range(first, eth.block_number + 1))


def test_gas_does_not_grow_with_the_rounds(market, tmp_path):
    def gas(name, rounds):
        return gas_from_escrow_to_last_claim(
            market, write_job(tmp_path / name, shards=4, steps=rounds)
        )

    # A wallet's first tokens cost more to store, so the first job is the dearest.
    first, short, long = gas("first", 10), gas("short", 10), gas("long", 200)
    assert max(first, short, long) <= 1_500_000
    assert long == pytest.approx(short, rel=0.02)


def test_a_shard_with_no_spare_miner_goes_to_a_second_lease(market, tmp_path):
    summary = market.run(market.file(write_job(tmp_path, shards=5, steps=5)), bidders=MINERS)
    assert sorted(miner.tasks for miner in summary.miners) == [5, 5, 5, 10]


def test_ctrl_c_returns_the_checkpoint_and_the_money_and_strangers_read_nothing(market, tmp_path):
    funds, before = market.funds, set(JobFolder.all(market.home))
    submit = market.terminal.start("job", "submit", write_job(tmp_path, steps=3000), "-y", "--json")
    try:
        (folder,) = wait_for(lambda: set(JobFolder.all(market.home)) - before)
        wait_for(lambda: folder.progress().rounds_done >= 3)
        trio.run(assert_stranger_is_refused, market, folder.record())
    finally:
        submit.send_signal(signal.SIGINT)
    summary = json.loads(finish(submit, code=1).stdout)
    assert summary["state"] == "cancelled"
    assert verify_output(Path(summary["model"]).parent).rounds == summary["rounds_done"]
    assert market.funds == funds - int(summary["paid"]) - int(summary["fees"])


async def assert_stranger_is_refused(market, record):
    network = market.poster.network
    name = ChunkName(job=record.id, blob=record.spec.work, index=0)
    async with open_host(bytes(32), LOOPBACK) as host:
        with pytest.raises(RefusedError, match="only a job's poster, hired miners and committee"):
            await Peers(host, STRANGER, network).call(
                Contact.from_verifier(network.verifiers[0]), CHUNK, name
            )


def test_a_detached_job_is_cancelled_from_another_terminal(market, tmp_path):
    job = market.terminal.json("job", "submit", write_job(tmp_path, steps=3000), "-y", "--detach")
    folder = JobFolder.find(market.home, job["job"])
    watch = market.terminal.start("job", "watch", job["job"], "--json")
    try:
        wait_for(lambda: folder.progress().rounds_done)
    finally:
        assert market.terminal.json("job", "cancel", job["job"])["state"] == "cancelled"
    assert json.loads(finish(watch, code=1).stdout)["state"] == "cancelled"
    market.assert_settled(job_summary(market.home, folder))


def test_a_job_that_diverges_fails_with_the_fix_and_costs_no_bond(market, tmp_path):
    job = write_job(tmp_path, steps=200, round_steps=10, optimizer="sgd", lr=1, clip=0)
    job.write_text(job.read_text().replace("[model]\n", '[model]\nloss = "model.py:loss"\n'))
    with (tmp_path / "model.py").open("a") as model:
        model.write("def loss(output, target):\n    return (output * output).mean()\n")
    summary = market.run(market.file(job))
    assert summary.state == "failed"
    assert "lower" in summary.error.lower()
    assert not any(miner.slashed for miner in summary.miners)


@pytest.mark.parametrize(
    ("changes", "code", "fix"),
    [
        ({"stpes": 3}, 2, "Did you mean 'steps'?"),
        ({"budget": "0.000001"}, 2, "Raise pay.budget"),
        ({"budget": "1000000"}, 2, "testnet faucet"),
        ({"max_price": "0.000000000001"}, 1, "No miner bid in 10 s. Raise pay.max_price"),
    ],
)
def test_a_job_that_cannot_run_names_the_fix_and_locks_nothing(
    market, tmp_path, changes, code, fix
):
    funds, held = market.funds, market.view.balance(market.poster.network.market)
    job = write_job(tmp_path, **changes)
    assert fix in market.terminal.error("job", "submit", job, "--yes", code=code)
    assert (market.funds, market.view.balance(market.poster.network.market)) == (funds, held)


def test_a_slice_of_the_soak(market, tmp_path):
    soak = Soak(market, seed=999)
    soak.run(tmp_path, kills=3)
    assert soak.kills.total() == 3


def test_a_miner_that_cannot_see_the_chain_stops_says_why_and_catches_up(market, tmp_path, caplog):
    config = market.testnet.files.config("miner-1")

    def trouble():
        return read_status(config.with_suffix(".data")).trouble

    def cut(_summary):
        proxy.answer = lambda *_: "hang up"

    def cancel_once_replaced(_summary):
        if "cannot see the chain" in caplog.text:
            folder.cancel_flag.touch()

    with open_proxy(market.poster.network.rpc_url) as proxy:
        market.kill("miner-1")
        command = ["-m", "cli", "node", "run", "--config", str(config), "--rpc-url", proxy.url]
        market.testnet.start_member("miner-1", command)
        try:
            market.testnet.wait_until_ready()
            folder = market.file(write_job(tmp_path, shards=4, steps=1000))
            summary = market.run(
                folder, at_round=2, act=cut, watch=cancel_once_replaced, bidders=MINERS
            )
            assert summary.state == "cancelled"
            assert "Cannot reach the chain" in trouble()
            assert market.leases(folder, "miner-1")[0].sound >= 2
            proxy.answer = proxy.forward
            wait_for(lambda: not trouble())
        finally:
            market.kill("miner-1")
