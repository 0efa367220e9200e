"""A payment happens once, whatever the endpoint answers and however its command is stopped."""

import json

import pytest

from ledger.chain.client import ChainError
from ledger.keys import load_key, new_key, save_key
from node.operator.config import init_node
from node.operator.deploy import write_network
from node.system.home import Home
from tests.commands import Terminal, finish
from tests.ledger.chains import failure
from tests.parties import VERIFIER
from tests.waiting import wait_for

pytestmark = pytest.mark.slow
SEND = "eth_sendRawTransaction"
TOKEN = 10**18
PEER = "/ip4/127.0.0.1/tcp/4001/p2p/12D3KooWDpJ7As7BWAwRMfu1VU2WCqNjvq387JEYKDBj4kx6nXTN"


class User:
    """This home's wallet is also its node's key."""

    def __init__(self, chain, root):
        self.chain, self.home, self.terminal = chain, Home(root), Terminal(root)
        write_network(self.home.network, chain.network)
        files = init_node(self.home.node_config, {"wallet": new_key().address})
        self.key = load_key(files.keystore)
        save_key(self.key, self.home.wallet, password=None)
        self.account = chain.connect(self.key).account

    def kill_while_sending(self, *command, after=0):
        """Kill the command with its transaction in the pool, once `after` others are mined."""
        nonce = self.chain.view.chain.nonce(self.key.address)
        process = self.terminal.start(*command)
        try:
            for mined in range(after + 1):
                wanted = hex(nonce + mined)
                wait_for(lambda wanted=wanted: self.chain.waiting()[0]["nonce"] == wanted, 60)
                self.chain.mine(mined < after)
        finally:
            process.kill()
            process.communicate()


@pytest.fixture
def user(chain, tmp_path):
    return User(chain, tmp_path)


@pytest.mark.parametrize(
    "answer", [failure(-32002, "request timed out"), failure(-32603, "internal error")]
)
def test_a_transaction_that_is_taken_and_answered_with_an_error_succeeds(chain, proxy, answer):
    account, recipient = chain.connect(rpc_url=proxy.url).account, new_key().address
    proxy.on(SEND, lambda params: proxy.forward(SEND, params) and answer)
    assert account.transfer(recipient, 5)["status"] == 1
    assert (chain.view.balance(recipient), chain.view.chain.nonce(account.address)) == (5, 1)


def test_a_known_refusal_leaves_nothing_to_be_sent_later(chain, proxy):
    account, recipient = chain.connect(rpc_url=proxy.url).account, new_key().address
    proxy.fail(SEND, failure(-32000, "exceeds block gas limit"))
    with pytest.raises(ChainError, match="exceeds block gas limit"):
        account.transfer(recipient, 5)
    account.flush()
    assert chain.view.balance(recipient) == 0


def test_a_killed_payment_of_everything_is_made_once_when_typed_again(chain, user):
    recipient = new_key().address
    command = ("wallet", "send", recipient, "10000", "--yes")
    with chain.by_hand():
        user.kill_while_sending(*command)
        chain.mine()
    again = user.terminal.run(*command, "--json")
    assert json.loads(again.stdout)["sent"] == str(10_000 * TOKEN)
    assert "An earlier run was stopped" in again.stderr
    assert chain.view.balance(recipient) == 10_000 * TOKEN


def test_a_killed_stake_that_another_command_finished_is_not_added_again(chain, user):
    with chain.by_hand():
        user.kill_while_sending("stake", "add", "7", after=1)
        chain.rpc("anvil_dropAllTransactions")
    user.terminal.run("stake", "add", "1")
    user.terminal.run("stake", "add", "7")
    assert chain.view.stake_of(user.key.address).free == 8 * TOKEN
    user.terminal.run("stake", "add", "7")
    assert chain.view.stake_of(user.key.address).free == 15 * TOKEN


@pytest.mark.parametrize("fate", ["kept", "emptied", "deleted", "of version 1"])
def test_a_killed_withdrawal_is_made_once_whatever_befalls_its_journal(chain, user, proxy, fate):
    user.account.stake(10 * TOKEN)
    command = ("stake", "withdraw", "3", "--rpc-url", proxy.url)
    with chain.by_hand():
        user.kill_while_sending(*command)
        (journal,) = user.home.locks.glob("*.json")
        if fate == "emptied":
            journal.write_bytes(b"")
        elif fate == "deleted":
            journal.unlink()
        elif fate == "of version 1":
            stored = json.loads(journal.read_bytes())
            del stored["is_awaited"]
            journal.write_text(json.dumps(stored | {"version": 1}))
        proxy.methods.clear()
        again = user.terminal.start(*command)
        wait_for(lambda: proxy.methods.count("eth_getTransactionCount") >= 4, 60)
        chain.mine()
    finish(again)
    assert chain.view.stake_of(user.key.address).free == 7 * TOKEN
    assert len(list(user.home.locks.glob("*.damaged-*"))) == (fate == "emptied")


def test_a_killed_deployment_takes_over_its_token(chain, user, tmp_path):
    command = ("network", "deploy", "--rpc-url", chain.network.rpc_url)
    command += ("--verifier", f"{VERIFIER.address}={PEER}", "--out", tmp_path / "new.toml")
    with chain.by_hand():
        user.kill_while_sending(*command, after=1)
        chain.mine()
    user.terminal.run(*command)
    assert chain.view.chain.nonce(user.key.address) == 2


def test_a_payment_stopped_days_ago_is_neither_repeated_nor_taken_for_todays(chain, user):
    recipient = new_key().address
    command = ("wallet", "send", recipient, "5", "--yes")
    with chain.by_hand():
        user.kill_while_sending(*command)
        chain.mine()
    chain.rpc("evm_increaseTime", 3 * 86_400)
    chain.mine()
    assert "run the command again" in user.terminal.error(*command, code=2)
    assert chain.view.balance(recipient) == 5 * TOKEN
    user.terminal.run(*command)
    assert chain.view.balance(recipient) == 10 * TOKEN
