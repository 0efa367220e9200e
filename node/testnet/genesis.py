"""Fills an empty testnet: the contracts, the members' keys and configs, tokens and stakes."""

from dataclasses import dataclass

from eth_account.signers.local import LocalAccount

from ledger.chain.account import MarketAccount
from ledger.chain.client import Chain
from ledger.chain.contracts import MarketView
from ledger.keys import load_key, new_key, save_key
from market.base.errors import InputError
from market.settings.network import Network, Timing, Verifier
from node.operator.config import init_node
from node.operator.deploy import DeploymentPlan, deploy_network, free_ports, paced, write_network
from node.operator.membership import ensure_wallet
from node.system.home import Home
from node.testnet.layout import NodeEntry, TestnetFiles
from node.worker.sandbox import sandbox_trouble

TIMING = Timing(poll=0.2, chain=60, auction=1, bids=15, task=20, job=3600)
CLAIM_WINDOW = 3600
FAUCET_TOKENS = "10000"
STAKE_TOKENS = "1000"
_FAUCET_GAS = 100 * 10**18
_BLOCK_SECONDS = (0.05, 60)


@dataclass(frozen=True)
class Size:
    miners: int = 3
    verifiers: int = 1
    cheaters: int = 0
    containers: str | None = None
    """Every node runs container jobs with this engine, if one is named."""


@dataclass(frozen=True)
class BlockTiming:
    block_time: float = 0
    """This is the number of seconds between blocks. At 0, each transaction is mined at once."""
    confirmations: int = 0

    def __post_init__(self) -> None:
        if self.block_time and not _BLOCK_SECONDS[0] <= self.block_time <= _BLOCK_SECONDS[1]:
            raise InputError("--block-time is from {:g} to {:g} seconds.".format(*_BLOCK_SECONDS))
        if self.confirmations and not self.block_time:
            raise InputError("Confirmations need a chain that keeps moving. Add --block-time.")


def create_network(
    home: Home, rpc_url: str, size: Size, timing: Timing, blocks: BlockTiming
) -> tuple[NodeEntry, ...]:
    """Create the nodes and the contracts. The chain mines at once until `blocks` is set later."""
    # This import loads libp2p, which the other testnet commands do not need.
    from node.runtime.context import node_peer

    files = TestnetFiles(home)
    nodes, verifiers = [], []
    table = {"engine": size.containers, "registries": ["localhost"]}
    containers: dict[str, object] = {"containers": table} if size.containers else {}
    for number, port in enumerate(free_ports(size.verifiers), start=1):
        listen = f"/ip4/127.0.0.1/tcp/{port}"
        values = {"role": "verifier", "listen": listen, "coordinator": {}, **containers}
        member, key = _create_node(files, f"verifier-{number}", values)
        verifiers.append(Verifier(address=key.address, peer=node_peer(key, listen)))
        nodes.append((member, key))
    names = [f"miner-{n + 1}" for n in range(size.miners)]
    for name in names + [f"cheater-{n + 1}" for n in range(size.cheaters)]:
        wallet = new_key()
        save_key(wallet, files.config(name).with_name("wallet.json"), password=None)
        member, key = _create_node(files, name, {"wallet": wallet.address, **containers})
        nodes.append((member.model_copy(update={"cheats": name not in names}), key))

    holder = new_key()
    save_key(holder, files.faucet_key, password=None)
    _give_gas(Chain(rpc_url), holder.address)
    plan = DeploymentPlan(verifiers, confirmations=0, claim_window=CLAIM_WINDOW, timing=timing)
    network = deploy_network(home, holder, rpc_url, plan)
    faucet = Faucet(home, network)
    for member, key in nodes:
        faucet.pour(member.address)
        if member.role == "miner":
            faucet.account(key).stake(network.parse(STAKE_TOKENS))
    faucet.pour(ensure_wallet(home))
    timing = paced(timing, blocks.block_time, blocks.confirmations)
    changes = {"confirmations": blocks.confirmations, "timing": timing, "free_jobs": True}
    write_network(files.network, network.model_copy(update=changes))
    return tuple(member for member, _ in nodes)


class Faucet:
    def __init__(self, home: Home, network: Network) -> None:
        self.view = MarketView(network)
        self._home = home
        self._holder = self.account(load_key(TestnetFiles(home).faucet_key))

    def account(self, key: LocalAccount) -> MarketAccount:
        return MarketAccount.of(self.view, key, self._home.locks)

    def pour(self, address: str) -> int:
        """Give an address gas and tokens, and return the number of tokens."""
        amount = self.view.network.parse(FAUCET_TOKENS)
        with self._holder.transferring(address, amount) as earlier:
            if earlier is None:
                _give_gas(self.view.chain, address)
                self._holder.transfer(address, amount)
        return amount


def _create_node(
    files: TestnetFiles, name: str, values: dict[str, object]
) -> tuple[NodeEntry, LocalAccount]:
    # A testnet listens on loopback and runs no stranger's job, so it can do without a sandbox.
    unconfined = {"sandbox": False} if sandbox_trouble() else {}
    # Its nodes share one machine's memory, and the poster there has all that a hub would give.
    shared = {"network": "../network.toml", "limits": {"workers": 1}, "hub": False}
    node = init_node(files.config(name), {**values, **unconfined, **shared})
    key, role = load_key(node.keystore), node.config.role
    wallet = node.payout(key.address)
    return NodeEntry(name=name, role=role, address=key.address, wallet=wallet), key


def _give_gas(chain: Chain, address: str) -> None:
    chain.ask("anvil_setBalance", address, hex(chain.gas_balance(address) + _FAUCET_GAS))
