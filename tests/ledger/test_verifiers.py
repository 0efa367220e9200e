"""Operators on several machines change a network's verifiers, and nodes follow the chain."""

import json
from types import SimpleNamespace

import pytest

from ledger.chain.client import RevertedError
from ledger.chain.committee import current_network
from ledger.keys import load_key, new_key
from market.base.errors import InputError, TensorbidError
from market.protocol.messages import Committee, Voucher, new_salt
from market.protocol.signing import sign
from market.settings.network import Verifier
from node.operator.deploy import DeploymentPlan, deploy_network
from node.poster.hiring.committee import why_unhirable
from node.runtime.context import node_peer
from node.runtime.watch import ChainWatch
from node.testnet.layout import TestnetFiles
from tests.ledger.chains import LocalChain
from tests.operator.commands import Machine
from tests.parties import WALLET, make_bid, make_terms

pytestmark = pytest.mark.slow
LISTEN = "/ip4/127.0.0.1/tcp/1"


def entry(key, listen=LISTEN):
    return f"{key.address}={node_peer(key, listen)}"


class Founders:
    """Three verifiers have deployed a market, and a fourth machine has only a wallet."""

    def __init__(self, chain, root, listen=LISTEN):
        self.root, self.file = root, root / "change.json"
        self.nodes = [Machine(root / name).with_node(role="verifier") for name in "abc"]
        self.keys = [node.key for node in self.nodes]
        verifiers = [Verifier(address=k.address, peer=node_peer(k, listen)) for k in self.keys]
        holder = load_key(TestnetFiles(chain.home).faucet_key)
        plan = DeploymentPlan(verifiers, token=chain.network.token)
        self.network = deploy_network(chain.home, holder, chain.network.rpc_url, plan)
        for name in "abc":
            Machine(root / name, self.network)
        self.chain = LocalChain(chain.home, self.network)
        self.anyone = Machine(root / "anyone", self.network).with_wallet()
        self.payer = self.chain.connect(self.anyone.key)

    def seat(self, keys, signers=None, peers=None):
        """Change the committee without the commands, which refuse some changes."""
        view, keys = self.chain.view, sorted(keys, key=lambda key: key.address.lower())
        epoch, present, _ = view.seats()
        change = Committee(
            epoch=epoch + 1,
            members=tuple(key.address for key in keys),
            threshold=len(keys) // 2 + 1,
            peers=peers or tuple(node_peer(key, LISTEN) for key in keys),
        )
        signed = {k.address: sign(change, k, self.network.domain) for k in signers or self.keys}
        signatures = [signed[each].signature if each in signed else "0x" for each in present]
        self.payer.account.change_committee(change, signatures)

    def terms(self):
        seats = {"committee": self.network.committee, "threshold": 2, "salt": new_salt()}
        deadline = self.chain.view.chain.now() + 1000
        return make_terms(poster=self.payer.key.address, deadline=deadline, budget=10**18, **seats)

    def hire(self, terms):
        miner, domain = self.chain.connect(), self.network.domain
        bid = make_bid(terms, domain, miner=miner.key.address, expiry=terms.deadline)
        miner.account.stake(bid.bond)
        self.payer.account.hire(terms, [sign(bid, miner.key, domain)])
        self.payer.books.follow(self.payer.view)
        return self.payer.books.lease(bid.digest(domain))


@pytest.fixture
def founders(chain, tmp_path):
    return Founders(chain, tmp_path)


@pytest.fixture(scope="module")
def unchanged(chain, tmp_path_factory):
    """Nothing dials these addresses, and no test changes this committee."""
    return Founders(chain, tmp_path_factory.mktemp("unchanged"), "/dns4/verifier.invalid/tcp/1")


def test_two_of_three_sign_their_own_copies_and_anyone_submits_them(founders):
    (a, b, c), anyone, new, view = founders.nodes, founders.anyone, new_key(), founders.chain.view
    file, copy = founders.file, founders.root / "copy.json"
    flags = "--add", entry(new), "--remove", c.key.address
    assert anyone.json("network", "propose", file, *flags)["missing"] == 2
    copy.write_bytes(file.read_bytes())
    with pytest.raises(TensorbidError, match="Nothing was signed"):
        a.run("network", "sign", file, typed="n\n")
    assert copy.read_bytes() == file.read_bytes()

    shown = a.run("network", "sign", file, typed="y\n").stderr
    for verb, key in (("add", new), ("remove", c.key), ("keep", a.key)):
        assert f"{verb:<6}  {key.address}  {node_peer(key, LISTEN)}" in shown
    assert founders.network.market in shown
    height = view.chain.height()
    with pytest.raises(InputError, match="1 of the verifiers signed, and 2 must"):
        anyone.run("network", "submit", file, copy)
    assert view.chain.height() == height

    assert b.json("network", "sign", copy, "--yes")["signed"] == [b.key.address]
    made = anyone.json("network", "submit", file, copy)
    assert made == c.json("network", "committee")
    members = {each["address"] for each in made["verifiers"]}
    assert (made["epoch"], members) == (1, {a.key.address, b.key.address, new.address})
    assert "Nothing was sent" in anyone.run("network", "submit", file, copy).stderr
    assert view.chain.height() == height + 1

    anyone.run("network", "propose", late := founders.root / "late.json", "--threshold", 3)
    with pytest.raises(InputError, match="not a present verifier"):
        c.run("network", "sign", late, "--yes")
    founders.seat(founders.keys)
    with pytest.raises(InputError, match="have changed since"):
        a.run("network", "sign", late, "--yes")


def test_a_mistaken_proposal_is_refused(unchanged):
    (a, *_), new, far = unchanged.keys, new_key(), "/dns4/other.invalid/tcp/1"
    everyone = [f"--remove={key.address}" for key in unchanged.keys]
    for flags, message in (
        ((), "changes nothing"),
        (("--remove", WALLET), "is not a verifier"),
        (("--remove", a.address, "--add", entry(a, far)), "named twice"),
        (everyone, "leaves 0 verifiers"),
        ([f"--add={entry(new_key(), far)}" for _ in range(7)], "leaves 10 verifiers"),
        (("--threshold", 1), "strict majority"),
        (("--add", new.address), "ADDRESS=MULTIADDR"),
        (("--add", entry(new)), "Other machines cannot dial"),
        (("--add", f"{new.address}={node_peer(a, far)}"), "one peer id"),
        (("--add", f"{unchanged.network.market}={node_peer(new, far)}"), "cannot sign"),
        ((*everyone, "--add", entry(new, "").replace("/p2p/", "")), "address to join at"),
    ):
        with pytest.raises(InputError, match=message):
            unchanged.anyone.run("network", "propose", unchanged.file, *flags)
    assert not unchanged.file.exists()


def test_a_file_that_was_altered_or_is_for_another_market_is_refused(unchanged, chain, tmp_path):
    (a, b, c), file, other = unchanged.nodes, tmp_path / "one.json", tmp_path / "other.json"
    assert "one lost key" in a.run("network", "propose", file, "--remove", c.key.address).stderr
    a.run("network", "propose", other, "--threshold", 3)
    a.run("network", "sign", file, "--yes")
    with pytest.raises(InputError, match="never overwritten"):
        a.run("network", "propose", file, "--threshold", 3)
    with pytest.raises(InputError, match="different changes"):
        unchanged.anyone.run("network", "submit", file, other)
    signed = json.loads(file.read_text())
    for text, message in (
        (json.dumps(signed).replace("tcp/1", "tcp/2"), "was changed after"),
        (json.dumps(signed | {"market": chain.network.market}), "is another's"),
        (json.dumps(signed)[:-9], "is not a proposal"),
        ("", "is not a proposal"),
    ):
        file.write_text(text)
        with pytest.raises(InputError, match=message):
            b.run("network", "sign", file, "--yes")


def test_a_job_quoted_under_the_old_committee_costs_no_gas(founders):
    terms, view = founders.terms(), founders.chain.view
    founders.seat([*founders.keys[:2], new_key()])
    height = view.chain.height()
    with pytest.raises(RevertedError, match="verifiers changed after the job was quoted"):
        founders.payer.account.open(terms)
    assert view.chain.height() == height

    def reason():
        return why_unhirable(SimpleNamespace(network=current_network(founders.network)), terms)

    assert reason() is None
    founders.seat([founders.keys[0], new_key(), new_key()])
    assert "replaced 2 of the job's 3 verifiers" in reason()


async def test_a_watch_reads_the_committee_at_its_event_and_keeps_former_members(founders, proxy):
    def reads(method, params):
        asked.append(method == "eth_call" and params[0]["data"] == selector)
        return proxy.forward(method, params)

    asked, selector = [], founders.chain.view.market.encode_abi("committee")
    proxy.answer, old, new = reads, founders.network, [new_key() for _ in range(3)]
    founders.payer.account.open(terms := founders.terms())
    founders.hire(terms)
    watch = ChainWatch(founders.chain.connect(funded=False, rpc_url=proxy.url))
    await watch.refresh()
    asked.clear()
    founders.chain.mine(3)
    await watch.refresh()
    assert asked
    assert not any(asked)

    founders.seat(new)
    await watch.refresh()
    assert sum(asked) == 1
    restarted = ChainWatch(founders.chain.connect(funded=False))
    await restarted.refresh()
    for network, former in (watch.verifiers, restarted.verifiers):
        assert {each.peer for each in network.verifiers} == {node_peer(k, LISTEN) for k in new}
        assert set(former) == set(old.verifiers)


def test_a_peer_that_is_not_one_stops_no_command(founders):
    founders.seat(founders.keys, peers=("", "nonsense\x1b[2J", node_peer(new_key(), LISTEN)))
    assert founders.chain.connect(funded=False).network.committee == founders.network.committee
    assert "\x1b" not in founders.anyone.run("network", "committee").stdout
    mend = [f"--add={entry(key)}" for key in founders.keys]
    assert "move " in founders.anyone.run("network", "propose", founders.file, *mend).stderr


def test_a_removed_verifier_may_stop_once_no_job_or_lease_names_it(founders):
    def standing():
        status = removed.json("node", "status")
        return status["standing"].split(".")[0].split(":")[0], status["may_stop"]

    removed, domain = founders.nodes[2], founders.network.domain
    founders.payer.account.open(terms := founders.terms())
    assert standing() == ("on the committee", False)
    founders.seat([*founders.keys[:2], new_key()])
    assert standing() == ("removed, but jobs still name it", False)
    lease = founders.hire(terms)
    founders.payer.account.close(terms)
    assert standing() == ("removed, but jobs still name it", False)
    final = Voucher(lease=lease.id, earned=1, judged=1, is_final=True)
    finals = {key.address: sign(final, key, domain) for key in founders.keys[1:]}
    founders.payer.account.redeem(lease, finals)
    assert standing() == ("removed, and no open job or lease names it", True)
