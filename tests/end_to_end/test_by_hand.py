"""The README's walk through separate terminals, and the mistakes that a newcomer makes on it."""

import json
import signal
from pathlib import Path

import pytest

from node.operator.config import NodeFiles
from node.operator.status import read_status
from node.system.home import Home
from tests.commands import Terminal, TrueTerminal, finish, processes_under
from tests.markets import write_job
from tests.parties import WALLET
from tests.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def terminal(tmp_path):
    terminal = Terminal(tmp_path / "home")
    yield terminal
    terminal.run("testnet", "down")
    assert not processes_under(tmp_path)


def test_a_newcomer_mines_posts_and_claims(terminal, tmp_path):
    readme = TrueTerminal(tmp_path / "home")
    testnet = readme.json("testnet", "up", "--miners", 1)
    node = readme.json("node", "init", "--wallet", WALLET)["address"]
    assert f"testnet faucet {node}" in terminal.error("stake", "add", "100", code=2)
    readme.run("testnet", "faucet", node)
    assert readme.json("stake", "add", "100")["stake"] == str(100 * 10**18)
    miner = readme.start("node", "run")
    try:
        data = NodeFiles.load(Home(tmp_path / "home").node_config).data
        wait_for(lambda: (status := read_status(data)) and status.verifiers)
        assert terminal.json("node", "status")["verifiers"]
        job = write_job(tmp_path / "job", steps=10)
        summary = json.loads(readme.run("job", "submit", job, "--json", typed="y\n").stdout)
    finally:
        miner.send_signal(signal.SIGINT)
    finish(miner)

    (earned,) = (each["earned"] for each in summary["miners"] if each["address"] == node)
    assert terminal.json("rewards", "show")["claimable"] == earned != "0"
    assert readme.json("rewards", "claim") == {
        "wallet": WALLET,
        "claimed": earned,
        "balance": earned,
    }
    quote = summary.pop("quote")
    assert quote["train_seconds"] > 0
    assert quote["gas"] / 2 < summary["gas_used"] < quote["gas"] * 2
    assert terminal.json("job", "status", summary["job"][:8]) == summary
    assert terminal.json("job", "list") == [summary]
    payments = terminal.json("job", "receipt", summary["job"])["payments"]
    assert sum(int(p["amount"]) for p in payments if p["kind"] == "pay") == int(summary["paid"])
    table = terminal.run("job", "receipt", summary["job"], "--csv").stdout
    assert table == Path(summary["model"]).with_name("receipt.csv").read_text()

    readme.run("testnet", "down")
    assert not processes_under(tmp_path)
    assert "testnet up" in terminal.error("job", "submit", job, "--yes", code=1)
    assert "--wipe" in terminal.error("testnet", "up", "--miners", 5, code=2)
    resumed = terminal.json("testnet", "up")
    assert resumed["market"] == testnet["market"]
    assert [n["address"] for n in resumed["nodes"]] == [n["address"] for n in testnet["nodes"]]
    assert terminal.json("rewards", "show")["balance"] == earned
    assert terminal.json("stake", "withdraw")["withdrawn"] == str(100 * 10**18)

    send = ("wallet", "send", "--keystore", tmp_path / "home" / "node.key.json")
    assert "would be lost" in terminal.error(*send, testnet["market"].lower(), "1", "-y", code=2)
    assert "Ask for less" in terminal.error(*send, WALLET, "10001", "-y", code=2)
    assert "Nothing was sent" in terminal.run(*send, WALLET, "1", typed="n\n", code=1).stderr
    assert terminal.json(*send, WALLET, "10000", "-y")["balance"] == "0"
    assert terminal.json("rewards", "show")["balance"] == str(int(earned) + 10_000 * 10**18)
