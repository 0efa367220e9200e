"""A wallet on another machine owns a miner's stake, and vouchered pay waits for its lease."""

from unittest.mock import patch

import pytest

from ledger.chain.client import RevertedError
from ledger.keys import new_key
from market.base.errors import InputError, TensorbidError
from node.operator.config import NodeFiles
from node.operator.connecting import connect_node
from node.testnet.genesis import CLAIM_WINDOW
from tests.ledger.chains import Deal
from tests.operator.commands import Machine
from tests.parties import VERIFIER

pytestmark = pytest.mark.slow
TOKEN = 10**18
DEAR = {"max_price": 10**15, "budget": 100 * TOKEN}


@pytest.fixture
def node(chain, tmp_path):
    machine = Machine(tmp_path / "node", chain.network).with_node(wallet=new_key().address)
    chain.faucet.pour(machine.key.address)
    return machine


@pytest.fixture
def owner(chain, tmp_path):
    machine = Machine(tmp_path / "owner", chain.network).with_wallet()
    chain.faucet.pour(machine.key.address)
    return machine


def test_the_owner_adds_withdraws_and_hands_on_and_the_node_cannot(chain, node, owner):
    miner, wallet, view = ("--miner", node.key.address), owner.key.address, chain.view
    node.run("stake", "add", 10)
    with pytest.raises(InputError, match=f"stake hand-over {wallet}` on the node"):
        owner.run("stake", "add", 1, *miner)
    assert node.json("stake", "hand-over", wallet, "--yes")["owner"] == wallet
    height, held = view.chain.height(), view.balance(wallet)
    for command in (["add", 1], ["withdraw"], ["hand-over", node.key.address, "--yes"]):
        with pytest.raises(InputError, match=f"belongs to {wallet}, so the node's key cannot"):
            node.run("stake", *command)
    assert "Nothing was sent" in node.run("stake", "hand-over", wallet).stderr
    assert view.chain.height() == height
    with pytest.raises(RevertedError, match="belongs to another wallet"):
        chain.connect(node.key, funded=False).account.unstake(1)

    assert owner.json("stake", "add", 5, *miner)["stake"] == str(15 * TOKEN)
    assert owner.json("stake", "withdraw", *miner)["withdrawn"] == str(15 * TOKEN)
    assert view.balance(wallet) == held + 10 * TOKEN
    assert f"--miner {node.key.address}" in node.json("node", "status")["trouble"]
    said = owner.run("stake", "hand-over", heir := new_key().address, *miner, typed="y\n").stderr
    assert "never been used" in said
    assert node.json("stake", "show")["owner"] == heir


def test_an_owner_that_could_be_a_mistake_is_refused(chain, node, owner):
    wallet, height = owner.key.address, chain.view.chain.height()
    for text, message in (
        (wallet[:2] + wallet[2:].swapcase(), "checksum"),
        (wallet.lower(), "no checksum"),
        (wallet[:-1], "not an address"),
        ("0x" + "0" * 40, "zero address"),
        (chain.network.market, "would be lost"),
        (chain.network.token, "would be lost"),
    ):
        with pytest.raises(InputError, match=message):
            node.run("stake", "hand-over", text, "--yes")
    with pytest.raises(TensorbidError, match="owner that it had"):
        node.run("stake", "hand-over", wallet, typed="n\n")
    assert chain.view.chain.height() == height


@pytest.mark.parametrize(("command", "left"), [("add", 13), ("withdraw", 7)])
def test_an_owners_interrupted_command_moves_tokens_once(chain, node, owner, command, left):
    node.run("stake", "add", 10)
    node.run("stake", "hand-over", owner.key.address, "--yes")
    words = "stake", command, 3, "--miner", node.key.address
    with patch("cli.funds.emit_amounts", side_effect=SystemError), pytest.raises(SystemError):
        owner.run(*words)
    assert owner.json(*words)["stake"] == str(left * TOKEN)


def test_vouchered_pay_is_pending_and_is_redeemed_only_past_the_deadline(chain, node):
    def shown():
        answer = node.json("rewards", "show")
        return int(answer["claimable"]), int(answer["pending"])

    files = NodeFiles.load(node.home.node_config)
    deal = Deal(chain, node.key, files.config.wallet, price=10**15, terms=DEAR)
    books, pay = connect_node(node.home, files).books, 30 * deal.lease.bid.price
    books.store_voucher(VERIFIER.address, deal.voucher(30))
    height = chain.view.chain.height()
    assert "more is paid when" in node.run("rewards", "claim").stderr
    assert (shown(), chain.view.chain.height()) == ((0, pay), height)

    chain.rpc("evm_mine", deal.terms.deadline + 1)
    assert node.json("rewards", "claim")["claimed"] == "0"
    assert (shown(), chain.view.paid_units(deal.lease.id)) == ((0, pay), 30)

    chain.rpc("evm_mine", deal.terms.deadline + CLAIM_WINDOW + 1)
    held = chain.view.balance(node.key.address)
    assert node.json("rewards", "claim")["claimed"] == str(pay)
    assert shown() == (0, 0)
    assert chain.view.balance(node.key.address) == held + chain.network.closing_cost
