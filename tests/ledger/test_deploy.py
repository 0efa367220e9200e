"""Tests `network deploy` in this process, so that each case does not load web3 again."""

import json
import subprocess

import pytest
from eth_abi.abi import encode
from typer.testing import CliRunner

from cli.network import app
from cli.output import console
from ledger.chain.client import RevertedError
from ledger.chain.sender import Sender
from ledger.keys import load_key, new_key
from market.base.errors import InputError
from market.settings.network import Timing
from node.operator.config import NodeFiles, init_node, load_network
from node.operator.deploy import paced
from node.operator.rewards import claim_rewards
from node.runtime.context import node_peer
from node.system.home import HOME_VARIABLE, Home
from node.testnet.layout import TestnetFiles
from tests.commands import ROOT, Terminal
from tests.ledger.chains import Deal, LocalChain
from tests.parties import MINER, VERIFIER, WALLET

pytestmark = pytest.mark.slow
LISTEN = "/ip4/127.0.0.1/tcp/4001"
PEER = node_peer(VERIFIER, LISTEN)
NAMED = ("--verifier", f"{VERIFIER.address}={PEER}")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv(HOME_VARIABLE, str(tmp_path))
    return Home(tmp_path)


@pytest.fixture
def deploy(chain, home):
    """Run the command with the key that holds the chain's tokens."""

    def run(*flags, url=chain.network.rpc_url):
        key = TestnetFiles(chain.home).faucet_key
        arguments = map(str, ("deploy", "--rpc-url", url, "--keystore", key, *flags))
        # The console keeps the stream that it first saw, and the runner swaps streams.
        console.cache_clear()
        try:
            return CliRunner().invoke(app, list(arguments), catch_exceptions=False)
        finally:
            console.cache_clear()

    return run


@pytest.fixture(scope="module")
def dollars(chain):
    """Deploy a token with the given decimals and supply."""
    source = (ROOT / "contracts/test/support/Dollar.sol").read_text()
    wanted = {"outputSelection": {"*": {"Dollar": ["evm.bytecode.object"]}}, "evmVersion": "cancun"}
    order = {"language": "Solidity", "sources": {"d": {"content": source}}, "settings": wanted}
    assert (ROOT / "contracts/node_modules").exists(), "Run `make test-contracts` to get solc."
    built = subprocess.check_output([ROOT / "contracts/solc.js"], input=json.dumps(order).encode())
    code = json.loads(built)["contracts"]["d"]["Dollar"]["evm"]["bytecode"]["object"]
    holder = load_key(TestnetFiles(chain.home).faucet_key)
    sender = Sender(chain.view.chain, holder, chain.home.locks, 8)

    def make(decimals=6, supply=10**15):
        arguments = encode(["uint8", "uint256"], [decimals, supply]).hex()
        return sender.send({"data": f"0x{code}{arguments}"})["contractAddress"]

    return make


def test_the_bare_command_makes_a_token_a_market_and_a_verifier(chain, home):
    for path in chain.home.root.glob("wallet.*"):
        (home.root / path.name).write_bytes(path.read_bytes())
    init_node(home.node_config, {"wallet": WALLET})
    done = Terminal(home.root).run(
        "network", "deploy", "--rpc-url", chain.network.rpc_url, "--json"
    )
    network, verifier = load_network(home), NodeFiles.load(home.root / "verifier.toml")
    assert json.loads(done.stdout)["market"] == network.market != chain.network.market
    assert "Made a verifier" in done.stderr
    assert "API key" not in done.stderr
    key = load_key(verifier.keystore)
    assert [(v.address, v.peer) for v in network.verifiers] == [
        (key.address, node_peer(key, verifier.config.listen))
    ]
    deployer = chain.connect(load_key(home.wallet), funded=False, **dict(network))
    assert deployer.view.balance(deployer.key.address) == network.parse("1000000000")


def test_the_homes_verifier_is_used_and_no_file_is_overwritten(deploy, home):
    files = init_node(home.node_config, {"role": "verifier", "listen": LISTEN})
    deploy()
    written = home.network.read_bytes()
    assert load_network(home).committee == (load_key(files.keystore).address,)
    with pytest.raises(InputError, match="never overwritten"):
        deploy()
    assert home.network.read_bytes() == written


def test_a_token_with_six_decimals_goes_through_escrow_hire_redeem_and_claim(
    chain, deploy, home, dollars
):
    prices = "--rate", "0.25", "--closing-fee", "0.00005"
    deploy("--token", dollars(), *NAMED, *prices, "--claim-window", 900)
    network = load_network(home)
    assert (network.decimals, network.going_rate, network.closing_cost) == (6, 250_000, 50)
    market = LocalChain(chain.home, network)
    assert market.view.claim_window() == 900
    deal = Deal(market)
    deal.finish(100)
    assert network.show(deal.close()["refund"]) == "0.99915 USD"
    assert claim_rewards(deal.miner, deal.wallet) == market.view.balance(deal.wallet) == 700
    with pytest.raises(RevertedError, match="JobExists"):
        deal.poster.account.open(deal.terms)
    deal.poster.account.stake(1)


def test_the_contract_holds_the_verifiers_and_a_majority_is_their_threshold(chain, deploy, home):
    keys = sorted((VERIFIER, MINER, new_key()), key=lambda key: key.address.lower())
    deploy(*(f"--verifier={key.address}={node_peer(key, LISTEN)}" for key in reversed(keys)))
    held = LocalChain(chain.home, load_network(home)).view.committee()
    assert (held.members, held.threshold) == (tuple(key.address for key in keys), 2)
    assert held.peers == tuple(node_peer(key, LISTEN) for key in keys)


def test_what_is_not_a_fit_token_is_refused(chain, deploy, dollars):
    for address in (WALLET, chain.network.market):
        with pytest.raises(InputError, match="not an ERC-20"):
            deploy("--token", address, *NAMED)
    for address in (dollars(decimals=24), dollars(supply=2**128)):
        with pytest.raises(InputError, match="Choose another token"):
            deploy("--token", address, *NAMED)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--verifier", PEER), "ADDRESS=MULTIADDR"),
        (("--verifier", f"{WALLET}={LISTEN}"), "cannot dial"),
        (("--verifier", f"{WALLET}={PEER.replace('4001', '0')}"), "fixed port"),
        (("--verifier", f"{WALLET}={LISTEN}/p2p/0"), "not a peer id"),
        (("--verifier", f"{WALLET}={PEER.rpartition('/')[2]}"), "no peer has an address"),
        ((*NAMED, "--bootstrap", LISTEN), "cannot dial"),
        ((*NAMED, *NAMED), "listed twice"),
        ((*NAMED, "--threshold", 2), "strict majority"),
        ((*NAMED, "--rate", "cheap"), "not an amount"),
        ((*NAMED, "--closing-fee", "free"), "not an amount"),
        ((*NAMED, "--claim-window", 5), "claim window"),
        ((*NAMED, "--public-rpc-url", "localhost"), "not an RPC URL"),
    ],
)
def test_a_mistake_costs_no_gas(chain, deploy, home, flags, message):
    height = chain.view.chain.height()
    with pytest.raises(InputError, match=message):
        deploy(*flags)
    assert chain.view.chain.height() == height
    assert not home.network.exists()


def test_off_a_development_chain_three_verifiers_are_needed(chain, deploy, home, proxy):
    proxy.on("eth_chainId", lambda _: {"result": "0x2105"})
    proxy.on("web3_clientVersion", lambda _: {"result": "Geth/v1.16"})
    height, second = chain.view.chain.height(), f"{MINER.address}={node_peer(MINER, LISTEN)}"
    for flags, more in (((), 3), (NAMED, 2), ((*NAMED, "--verifier", second), 1)):
        with pytest.raises(InputError, match=f"Name {more} more with --verifier"):
            deploy(*flags, url=proxy.url)
    assert (chain.view.chain.height(), list(home.root.glob("*.toml"))) == (height, [])


def test_an_api_key_is_shared_only_with_a_warning(deploy, home, proxy, monkeypatch):
    warnings, keyed, shared = [], proxy.url + "/v3/hidden", home.root / "shared.toml"
    monkeypatch.setattr("cli.network.warn", warnings.append)
    deploy(*NAMED, "--public-rpc-url", proxy.url, "--out", shared, url=keyed)
    assert ("hidden" in shared.read_text(), warnings) == (False, [])
    done = deploy(*NAMED, "--json", url=keyed)
    assert "API key" in warnings[0]
    assert "hidden" not in done.output + warnings[0]
    assert home.network.stat().st_mode & 0o777 == 0o600


def test_slow_blocks_lengthen_the_waits():
    assert paced(Timing(), block_seconds=2, confirmations=6) == Timing()
    slow = paced(Timing(), block_seconds=12, confirmations=63)
    assert (slow.chain, slow.task) == (3072, 768)
