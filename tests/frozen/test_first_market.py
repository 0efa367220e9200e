"""Money still comes out of the first release's contract, before and after a network leaves it."""

import threading
from contextlib import ExitStack
from unittest.mock import patch

import pytest

from ledger.books import PaymentKind
from ledger.chain.contracts import MarketView, Stake
from ledger.chain.sender import Sender
from ledger.keys import load_key, new_key
from market.base.errors import InputError, TensorbidError
from market.protocol.messages import Voucher, new_salt
from market.protocol.signing import sign
from node.operator.config import NodeFiles, init_node, load_network
from node.operator.connecting import connect_node
from node.operator.deploy import replace_network
from node.runtime.connection import Connection
from node.system.home import Home
from node.testnet.genesis import TIMING, Faucet, Size
from node.testnet.testnet import Testnet
from tests.frozen.first_market import first_release
from tests.markets import open_market, write_job
from tests.operator.commands import Machine
from tests.parties import make_bid, make_terms

pytestmark = pytest.mark.slow
TOKEN = 10**18


class OldTestnet:
    """A testnet on the first contract runs its chain, and none of its nodes."""

    def __init__(self, testnet):
        self.testnet, self.home, self.network = testnet, testnet.home, testnet.network
        self.faucet, self.view = Faucet(self.home, self.network), MarketView(self.network)
        key = load_key(self.home.wallet)
        self.poster = Connection.open(self.home, self.network, key, self.home.poster_data)
        self.verifier = self.node("verifier-1")

    def node(self, name):
        return connect_node(self.home, NodeFiles.load(self.testnet.files.config(name)))

    def hire(self, miner, wallet, units):
        """Open a job with a lease, whose miner holds a running voucher for so many units."""
        domain, verifier = self.network.domain, self.verifier.key
        parties = {"poster": self.poster.key.address, "committee": self.network.committee}
        terms = make_terms(salt=new_salt(), deadline=self.view.chain.now() + 1000, **parties)
        bid = make_bid(terms, domain, miner=miner.key.address, wallet=wallet, expiry=terms.deadline)
        with first_release():
            self.poster.account.open(terms)
        self.poster.account.hire(terms, [sign(bid, miner.key, domain)])
        miner.books.follow(miner.view)
        lease = miner.books.lease(bid.digest(domain))
        miner.books.store_voucher(verifier.address, self.voucher(lease, units))
        return lease

    def voucher(self, lease, units, is_final=False):
        counts = Voucher(lease=lease.id, earned=units, judged=units, is_final=is_final)
        return sign(counts, self.verifier.key, self.network.domain)


@pytest.fixture
def old(tmp_path):
    testnet = Testnet(Home(tmp_path / "testnet"))
    try:
        with first_release():
            testnet.start_chain(Size(miners=1), TIMING)
        yield OldTestnet(testnet)
    finally:
        testnet.down()


def test_a_network_upgrades_as_its_message_says_and_its_money_comes_out(old, tmp_path):
    wallet, view = new_key().address, old.view
    node = Machine(tmp_path / "node", old.network).with_node(wallet=wallet)
    operator = Machine(tmp_path / "operator", old.network).with_wallet()
    for machine in (node, operator):
        old.faucet.pour(machine.key.address)
    node.run("stake", "add", 10)
    miner = connect_node(node.home, NodeFiles.load(node.home.node_config))
    lease = old.hire(miner, wallet, units=30)
    price = lease.bid.price
    shown = node.json("rewards", "show")
    assert (shown["claimable"], shown["pending"]) == (str(30 * price), "0")
    assert node.json("rewards", "claim")["claimed"] == str(30 * price)
    assert node.json("stake", "withdraw", 1)["withdrawn"] == str(TOKEN)

    job, height = write_job(tmp_path / "job"), view.chain.height()
    with patch("cli.job.running.drafted", side_effect=AssertionError("It began to prepare.")):
        for words in (("job", "submit", job, "--yes"), ("network", "propose", tmp_path / "new")):
            with pytest.raises(InputError, match="run `tensorbid network upgrade` and"):
                operator.run(*words)
    with pytest.raises(InputError, match="network upgrade"):
        node.run("stake", "hand-over", wallet, "--yes")
    with pytest.raises(InputError, match="no previous market"):
        node.run("rewards", "claim", "--previous")
    assert view.chain.height() == height

    operator.json("network", "upgrade")
    new = load_network(operator.home)
    changed = {key for key, value in new if value != getattr(old.network, key)}
    assert changed == {"version", "market", "first_block", "previous"}
    assert MarketView(new).claim_window() == view.claim_window()
    with pytest.raises(InputError, match="needs no upgrade"):
        operator.run("network", "upgrade")
    replace_network(node.home.network, new)
    assert "9 TBID is still in the network's previous" in node.json("node", "status")["trouble"]

    verifier = old.verifier.key.address
    miner.books.store_voucher(verifier, old.voucher(lease, 50))
    assert node.json("rewards", "claim", "--previous")["claimed"] == str(20 * price)
    old.poster.account.redeem(lease, {verifier: old.voucher(lease, 50, is_final=True)})
    assert node.json("stake", "withdraw", "--previous")["withdrawn"] == str(9 * TOKEN)
    assert node.json("stake", "add", 9)["stake"] == str(9 * TOKEN)
    assert node.json("node", "status")["trouble"] is None

    miner.books.follow(view)
    reports = miner.books.reports
    assert not miner.books.reader(view).lacks_urgently
    assert reports.totals(wallet).of(PaymentKind.PAY) == view.balance(wallet) == 50 * price
    assert reports.totals(verifier).credit == view.credit(verifier) == 50 * lease.terms.fee
    assert reports.totals().in_escrow == view.escrow(lease.bid.job)


def test_a_testnets_move_loses_nothing_though_it_is_stopped_at_every_step(old):
    def stop_after(step):
        def stopping(*arguments):
            step(*arguments)
            stops.append(step.__name__)
            raise KeyboardInterrupt

        return stopping

    testnet, view, stops = old.testnet, old.view, []
    own = connect_node(old.home, init_node(old.home.node_config, {"wallet": new_key().address}))
    old.faucet.pour(own.key.address)
    own.account.stake(7 * TOKEN)
    miner, wallet = old.node("miner-1"), testnet.view().nodes[1].wallet
    lease = old.hire(miner, wallet, units=30)
    holders = [each.key.address for each in (miner, own, old.poster)]
    balances = list(map(view.balance, holders))
    with (
        patch.object(Sender, "send", stop_after(Sender.send)),
        patch("node.testnet.testnet.replace_network", stop_after(replace_network)),
    ):
        while load_network(old.home).has_first_contract and len(stops) < 30:
            testnet._validate(None)
            with pytest.raises(KeyboardInterrupt):
                testnet.start_chain(Size(), TIMING)
    testnet.start_chain(Size(), TIMING)

    # One lease, two claims, the market, three calls for each of two stakes, and both files.
    assert stops == ["send"] * 10 + ["replace_network"] * 2
    new = MarketView(network := load_network(old.home))
    new.validate_deployment()
    assert (network, network.token) == (testnet.network, old.network.token)
    assert [new.stake_of(each) for each in holders[:2]] == [
        Stake(1000 * TOKEN, 0),
        Stake(7 * TOKEN, 0),
    ]
    assert list(map(new.balance, holders)) == balances
    pay, fees = 30 * lease.bid.price, 30 * lease.terms.fee
    assert new.balance(wallet) == pay
    left = lease.terms.budget - pay - fees
    assert view.balance(old.network.market) == view.escrow(lease.bid.job) == left


def test_nodes_serve_an_old_job_and_one_left_paused_is_cancelled_after_the_move(tmp_path):
    def paused(name, steps):
        pause = threading.Event()
        with first_release():
            folder = market.file(write_job(tmp_path / name, shards=1, steps=steps))
            with pytest.raises(TensorbidError, match="Stopped"):
                market.run(folder, at_round=3, act=lambda _: pause.set(), pause=pause)
        return folder

    with ExitStack() as stack:
        with first_release():
            market = stack.enter_context(open_market(tmp_path / "home", Size(miners=1)))
        terminal, funds = market.terminal, market.funds
        served = market.run(paused("served", 30))
        assert (served.state, served.paid > 0) == ("done", True)
        job = paused("left", 3000).path.name

        assert terminal.json("testnet", "up")["market"] != market.poster.network.market
        states = [(each["job"], each["state"]) for each in terminal.json("job", "list")]
        assert sorted(states) == sorted([(served.job, "done"), (job, "paused")])
        left = terminal.json("job", "cancel", job)
        assert (left["state"], int(left["paid"]) > 0) == ("cancelled", True)
        cost = served.paid + served.fees + int(left["paid"]) + int(left["fees"])
        assert (market.funds, market.view.balance(market.poster.network.market)) == (
            funds - cost,
            0,
        )
        job = write_job(tmp_path / "new", shards=1, steps=3)
        assert terminal.json("job", "submit", job, "--yes")["state"] == "done"
