"""These tests run the commands that need no chain."""

import json
import subprocess
import sys

import pytest
from typer.main import get_command

from cli.main import app
from cli.output import say
from tests.commands import ROOT, Terminal
from tests.parties import MINER, WALLET


def commands(group, path=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*path, name))
        else:
            yield (*path, name), command


@pytest.mark.parametrize(
    ("module", "needed"),
    [
        ("cli.main", set()),
        ("market.compute.training.trainer", {"numpy"}),
    ],
)
def test_help_and_workers_load_only_what_they_need(module, needed):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = {"torch", "web3", "libp2p", "sqlalchemy", "eth_account", "numpy", "pyarrow", "sympy"}
    assert heavy & set(loaded) == needed


def test_every_command_takes_json_and_none_takes_a_secret():
    for path, command in commands(get_command(app)):
        flags = {flag for parameter in command.params for flag in parameter.opts}
        assert "--json" in flags, path
        assert not flags & {"--password", "--private-key"}, path


def test_a_peers_text_cannot_drive_the_terminal(capfd):
    say("\x1b[2J[bold]x[/bold]")
    assert capfd.readouterr().out == " [2J[bold]x[/bold]\n"


@pytest.mark.slow
def test_a_wallet_is_imported_shown_and_never_overwritten(tmp_path):
    terminal, password = Terminal(tmp_path), tmp_path / "secret.txt"
    password.write_text("correct horse\n")
    key = MINER.key.hex()
    done = terminal.run("wallet", "import", "--password-file", password, "--json", typed=key + "\n")
    assert json.loads(done.stdout)["address"] == MINER.address
    assert key not in done.stdout + done.stderr + (tmp_path / "wallet.json").read_text()
    assert "is taken" in terminal.error("wallet", "new", code=2)
    assert terminal.json("wallet", "show")["address"] == MINER.address


@pytest.mark.slow
def test_what_is_missing_is_named_with_the_command_that_makes_it(tmp_path):
    terminal = Terminal(tmp_path)
    assert "node init --wallet" in terminal.error("node", "run", code=2)
    assert "checksum" in terminal.error("node", "init", "--wallet", WALLET[:-1] + "D", code=2)
    terminal.run("node", "init", "--wallet", WALLET)
    assert "testnet up" in terminal.json("stake", "add", "1", code=2)["error"]
    assert "job list" in terminal.error("job", "status", "../..", code=2)


@pytest.mark.slow
def test_check_quotes_with_no_network_and_keeps_the_users_prints_off_stdout(tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\nprint('hello')\ndef build():\n    return torch.nn.Linear(64, 10)\n"
    )
    (tmp_path / "job.toml").write_text(
        f'[model]\nfactory = "model.py:build"\n[pay]\nbudget = "100"\n'
        f'[data]\npath = "{ROOT}/node/testnet/digits/digits.csv"\nlabel = "digit"\n'
    )
    done = Terminal(tmp_path / "home").run("job", "check", tmp_path, "--json")
    assert "There is no network here" in done.stderr
    quote = json.loads(done.stdout)
    assert (quote["examples"], quote["parameters"]) == (1797, 650)
    assert 0 < int(quote["likely_cost"]) < int(quote["max_cost"]) < 100 * 10**18
    assert not list((tmp_path / "home" / "jobs").iterdir())
