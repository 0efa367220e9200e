"""A verifier is replaced in mid-job. Nobody loses pay, restarts or gets a new network.toml."""

import pytest

from ledger.keys import load_key
from node.operator.config import NodeFiles, init_node
from node.operator.deploy import free_ports
from node.operator.status import read_status
from node.runtime.context import node_peer
from node.testnet.genesis import Size
from node.testnet.layout import NodeEntry
from tests.markets import open_market, write_job
from tests.operator.commands import Machine
from tests.waiting import wait_for

pytestmark = pytest.mark.slow
STEPS = 60


def start_newcomer(market, name):
    """Run a verifier that the network's file does not name, and return its address and peer."""
    files, listen = market.testnet.files, f"/ip4/127.0.0.1/tcp/{free_ports(1)[0]}"
    usual = NodeFiles.load(files.config("verifier-1")).config
    values = {"role": "verifier", "listen": listen, "sandbox": usual.sandbox}
    key = load_key(init_node(files.config(name), values | {"network": files.network}).keystore)
    state = files.read()
    entry = NodeEntry(name=name, role="verifier", address=key.address, wallet=key.address)
    files.write(state.model_copy(update={"members": (*state.members, entry)}))
    market.testnet.faucet(key.address)
    market.start(name)
    return f"{key.address}={node_peer(key, listen)}"


def test_a_verifier_is_replaced_in_mid_job(tmp_path):
    def change(file, *flags, signers=("verifier-1", "verifier-2")):
        machine.run("network", "propose", file, *flags)
        for name in signers:
            machine.run("network", "sign", file, "--yes", "--config", config(name))
        machine.run("network", "submit", file)

    def replace(_summary):
        change(tmp_path / "first.json", "--add", newcomer, "--remove", address["verifier-3"])
        assert machine.json("node", "status", "--config", config("verifier-3"))["may_stop"] is False
        # The lease can now close only with the removed verifier's word.
        market.kill("verifier-2")

    with open_market(tmp_path / "home", Size(miners=1, verifiers=3)) as market:
        files, view, machine = market.testnet.files, market.view, Machine(market.home.root)
        newcomer, config = start_newcomer(market, "verifier-4"), files.config
        address = {member.name: member.address for member in files.read().members}
        texts = [path.read_bytes() for path in (files.network, market.home.network)]
        process, wallet = market.member("miner-1").process, market.member("miner-1").wallet

        folder = market.file(write_job(tmp_path / "first", shards=1, steps=STEPS, coverage=0.5))
        summary = market.run(folder, at_round=1, act=replace)
        (lease,) = market.leases(folder)
        assert (summary.state, lease.sound) == ("done", STEPS)
        assert view.credit(wallet) + view.balance(wallet) == summary.paid >= STEPS * lease.bid.price
        for name in ("verifier-1", "verifier-3"):
            assert view.credit(address[name]) >= STEPS * lease.terms.fee > 0
        wait_for(lambda: "It may stop" in files.log("verifier-3").read_text())
        market.kill("verifier-3")

        # Of the file's three verifiers one is left, so this job needs the newcomer.
        assert len(machine.json("resources")) == 1
        job = write_job(tmp_path / "second", shards=1, steps=10, coverage=0.5)
        assert market.terminal.json("job", "submit", job, "--yes")["state"] == "done"
        assert view.credit(address["verifier-4"]) > 0
        assert market.member("miner-1").process == process
        assert process.find()

        # A node whose file names nobody who is left still joins.
        leaving = [f"--remove={address[name]}" for name in ("verifier-1", "verifier-2")]
        change(tmp_path / "second.json", *leaving)
        for name in ("verifier-1", "miner-1"):
            market.kill(name)
        market.start("miner-1")
        data = NodeFiles.load(config("miner-1")).data
        wait_for(lambda: (now := read_status(data)) and now.verifiers == 1 and now.hears_offers)
        wait_for(lambda: machine.json("resources"))
        assert [path.read_bytes() for path in (files.network, market.home.network)] == texts
