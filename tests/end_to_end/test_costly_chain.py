"""Whole jobs on a chain whose gas is dear, or whose history is slow to read."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ledger.keys import new_key, save_key
from node.operator.config import NodeFiles
from node.operator.deploy import write_network
from node.operator.status import read_status
from node.poster.hiring.pool import LeasePool
from node.system.home import Home
from tests.commands import Terminal
from tests.ledger.chains import LocalChain, open_proxy
from tests.markets import write_job
from tests.waiting import wait_for

pytestmark = pytest.mark.slow
GWEI, COIN = 10**9, 10**18


def test_a_job_waits_out_a_spike_in_the_base_fee(market, tmp_path, monkeypatch):
    chain = LocalChain(market.home, market.poster.network)
    verifier = NodeFiles.load(market.testnet.files.config("verifier-1"))
    payers = (market.poster.key.address, market.member("verifier-1").address)

    def coins():
        return sum(map(chain.view.chain.gas_balance, payers))

    def set_base_fee(gwei):
        chain.rpc("anvil_setNextBlockBaseFeePerGas", hex(gwei * GWEI))
        chain.mine()

    def is_waiting():
        return any("Waiting for it to fall" in line for line in read_status(verifier.data).warnings)

    def end_spike():
        try:
            wait_for(lambda: is_waiting() or before - coins() > COIN, 100)
        finally:
            set_base_fee(1)

    async def spike_with_the_lease_open(pool):
        monkeypatch.setattr(LeasePool, "disband", disband)
        set_base_fee(100_000)
        thread.submit(end_spike)
        await disband(pool)

    before, disband = coins(), LeasePool.disband
    monkeypatch.setattr(LeasePool, "disband", spike_with_the_lease_open)
    with ThreadPoolExecutor(1) as thread:
        summary = market.run(market.file(write_job(tmp_path, shards=1, steps=10)))
    assert before - coins() < COIN // 100
    assert (summary.state, is_waiting()) == ("done", True)


def test_a_newcomer_posts_a_job_without_reading_the_history(market, tmp_path):
    home, key = Home(tmp_path / "home"), new_key()
    save_key(key, home.wallet, password=None)
    market.testnet.faucet(key.address)
    LocalChain(market.home, market.poster.network).age(400)
    with open_proxy(market.poster.network.rpc_url) as proxy:
        proxy.limit_logs(10)
        proxy.prune_state(128)
        write_network(home.network, market.poster.network.model_copy(update={"rpc_url": proxy.url}))
        job = write_job(tmp_path, shards=1, steps=4)
        summary = Terminal(home.root).json("job", "submit", job, "--yes")
    assert summary["state"] == "done"
    before_escrow = proxy.methods[: proxy.methods.index("eth_sendRawTransaction")]
    assert before_escrow.count("eth_getLogs") < 35
    spent = int(summary["paid"]) + int(summary["fees"])
    assert 0 < spent == int(summary["budget"]) - int(summary["refunded"])
