"""Runs commands in this process, so that each one does not load web3 again."""

import json
from unittest.mock import patch

from typer.testing import CliRunner

from cli.main import app
from cli.output import console
from ledger.keys import load_key, new_key, save_key
from node.operator.config import init_node
from node.operator.deploy import replace_network
from node.system.home import HOME_VARIABLE, Home
from tests.commands import ANSWERS


class Machine:
    """A machine has a home with the network's file, and at first nothing else."""

    def __init__(self, root, network=None):
        self.home = Home(root)
        if network:
            replace_network(self.home.network, network)

    def with_node(self, **values):
        self.key = load_key(init_node(self.home.node_config, values).keystore)
        return self

    def with_wallet(self):
        self.key = new_key()
        save_key(self.key, self.home.wallet, password=None)
        return self

    def run(self, *arguments, typed=None):
        environment = {HOME_VARIABLE: str(self.home.root)}
        # The console keeps the stream that it first saw, and the runner swaps streams.
        console.cache_clear()
        try:
            with patch("cli.main.set_up_logging"):
                words = list(map(str, arguments))
                done = CliRunner().invoke(app, words, typed, environment, catch_exceptions=False)
        finally:
            console.cache_clear()
        assert done.exit_code == 0, done.output
        return done

    def json(self, *arguments):
        answer = json.loads(self.run(*arguments, "--json").stdout)
        for each in answer if isinstance(answer, list) else [answer]:
            assert set(ANSWERS[" ".join(arguments[:2])].split()) <= each.keys()
        return answer
