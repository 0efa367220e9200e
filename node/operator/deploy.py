"""Puts a market on a chain, and describes it in a `network.toml`."""

import logging
import math
import os
import re
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import tomli_w
from eth_account.signers.local import LocalAccount
from web3.types import TxReceipt

from ledger.chain.account import creation
from ledger.chain.client import Chain, ChainError
from ledger.chain.contracts import MarketView
from ledger.chain.gas import Ceiling
from ledger.chain.sender import Sender
from ledger.chain.tokens import inspect_token
from market.base.amounts import format_amount, parse_amount
from market.base.errors import InputError, TensorbidError
from market.base.files import write_file
from market.protocol.signing import MARKET_VERSION
from market.settings.network import (
    CLOSING_FEE,
    GWEI,
    MAX_GAS_PRICE,
    Network,
    PreviousMarket,
    Timing,
    Verifier,
)
from market.settings.reading import validate_settings
from node.net.places import Place
from node.operator.config import NodeFiles, init_node
from node.system.home import Home

log = logging.getLogger(__name__)

SUPPLY = 10**9 * 10**18
"""A new token has this supply, and its deployer holds all of it."""
CONFIRMATIONS = 6
LEAST_VERIFIERS = 3
"""With fewer, a threshold is all of them, so one lost key could never be replaced."""
_DEVELOPMENT_CHAINS = (1337, 31337)
_DEVELOPMENT_CLIENTS = ("anvil", "hardhat")


@dataclass(frozen=True)
class DeploymentPlan:
    verifiers: Sequence[Verifier]
    token: str | None = None
    """By default, a new token is deployed."""
    threshold: int | None = None
    """By default, the threshold is the smallest majority."""
    confirmations: int | None = None
    """The default is `CONFIRMATIONS`, or 0 on a development chain, which may mine on demand."""
    claim_window: int = 86_400
    rate: str = "1"
    closing_fee: str | None = None
    """The default is `CLOSING_FEE`, or one base unit of a token that has too few decimals."""
    timing: Timing = field(default_factory=Timing)
    bootstrap: Sequence[str] = ()
    members: Sequence[str] = ()
    max_gas_price: float = MAX_GAS_PRICE
    """The price is in gwei."""
    mdns: bool = False


def deploy_network(home: Home, key: LocalAccount, rpc_url: str, plan: DeploymentPlan) -> Network:
    """Deploy the contracts. Everything that can be checked is checked before any gas is spent."""
    validate_rpc_url(rpc_url)
    validate_enough(rpc_url, len(plan.verifiers))
    chain = Chain(rpc_url)
    draft = _draft(chain, rpc_url, plan, stand_in=key.address)
    ceiling = Ceiling(draft.gas_ceiling)
    sender = Sender(chain, key, home.locks, draft.timing.chain, draft.confirmations, ceiling)
    with ExitStack() as deployed:

        def deploy(name: str, *arguments: object) -> TxReceipt:
            """Deploy a contract, or reuse the one that an interrupted run already deployed."""
            call = creation(chain, name, *arguments)
            return deployed.enter_context(sender.once(call)) or sender.send(call)

        token = plan.token
        if token is None:
            token = str(deploy("RewardToken", key.address, SUPPLY)["contractAddress"])
            log.info("Deployed the token at %s.", token)
        peers = {verifier.address: verifier.peer for verifier in draft.verifiers}
        receipt = deploy(
            "Market",
            token,
            plan.claim_window,
            draft.closing_cost,
            draft.committee,
            draft.threshold,
            [peers[member] for member in draft.committee],
        )
        market, block = str(receipt["contractAddress"]), receipt["blockNumber"]
        log.info("Deployed the market at %s, in block %d.", market, block)
    return draft.model_copy(update={"token": token, "market": market, "first_block": block})


def deploy_successor(
    home: Home,
    key: LocalAccount,
    old: Network,
    added: Sequence[Verifier] = (),
    threshold: int | None = None,
    closing_fee: str | None = None,
) -> Network:
    """Deploy the present contract for a network on the first, with its token and its settings."""
    view = MarketView(old)
    view.validate_deployment()
    verifiers = {each.address: each for each in (*old.verifiers, *added)}
    is_same_size = len(verifiers) == len(old.verifiers)
    plan = DeploymentPlan(
        verifiers=list(verifiers.values()),
        token=old.token,
        threshold=threshold or (old.threshold if is_same_size else None),
        confirmations=old.confirmations,
        claim_window=max(view.claim_window(), math.ceil(old.timing.chain)),
        rate=old.rate,
        closing_fee=closing_fee,
        timing=old.timing,
        bootstrap=old.bootstrap,
        members=old.members,
        max_gas_price=old.max_gas_price,
        mdns=old.mdns,
    )
    new = deploy_network(home, key, old.rpc_url, plan)
    previous = PreviousMarket(market=old.market, first_block=old.first_block)
    return with_market(old, new.model_copy(update={"previous": previous}))


def with_market(own: Network, new: Network) -> Network:
    """Return a copy of a network's file on the new market, with its other settings as they are."""
    keys = "version", "market", "first_block", "closing_fee", "verifiers", "threshold", "previous"
    return own.model_copy(update={key: getattr(new, key) for key in keys})


def validate_enough(rpc_url: str, verifiers: int) -> None:
    chain = Chain(rpc_url)
    if verifiers < LEAST_VERIFIERS and not _is_for_development(chain, chain.chain_id()):
        raise InputError(
            f"A network needs {LEAST_VERIFIERS} verifiers, so that the others can replace one "
            f"whose key is lost or stolen. Name {LEAST_VERIFIERS - verifiers} more with --verifier "
            "ADDRESS=MULTIADDR. `tensorbid node init --role verifier` prints both."
        )


def paced(timing: Timing, block_seconds: float, confirmations: int) -> Timing:
    """Return `timing` with the waits lengthened that must outlast a transaction's confirmation."""
    wait = block_seconds * (confirmations + 1)
    least = {"chain": 4 * wait, "bids": 2 * wait, "task": wait, "job": 40 * wait}
    return timing.model_copy(update={k: max(getattr(timing, k), v) for k, v in least.items()})


def validate_rpc_url(url: str) -> None:
    """Refuse a malformed URL. The error does not quote it, since it may hold an API key."""
    try:
        is_valid = bool(re.fullmatch(r"https?://\S+", url) and urlsplit(url).hostname)
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError("That is not an RPC URL. Give one that starts with http:// or https://.")


def may_hold_secret(url: str) -> bool:
    """Return whether the URL's user part, path, query or long host name may hold an API key."""
    parts = urlsplit(url)
    is_keyed_host = re.search(r"[0-9a-z]{20}", parts.hostname or "")
    return bool("@" in parts.netloc or parts.path.strip("/") or parts.query or is_keyed_host)


def validate_vacant(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and is never overwritten. Name another file with --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write in {path.parent}. Name another file with --out.")


def write_network(path: Path, network: Network) -> None:
    """Write a new network file. An existing file is never overwritten."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with os.fdopen(os.open(path, flags, _mode_of(network)), "wb") as file:
            file.write(_as_toml(network))
    except OSError as error:
        raise TensorbidError(
            f"The market is at {network.market}, but {path} cannot be written: {error.strerror}. "
            f"Write it by hand, or deploy again with --token {network.token} and another --out."
        ) from None


def replace_network(path: Path, network: Network) -> None:
    write_file(path, _as_toml(network), mode=_mode_of(network))


def _as_toml(network: Network) -> bytes:
    return tomli_w.dumps(network.model_dump(mode="json", exclude_none=True)).encode()


def _mode_of(network: Network) -> int:
    return 0o600 if may_hold_secret(network.rpc_url) else 0o644


def make_verifier(address: str, peer: str) -> Verifier:
    """Return a verifier's entry for network.toml. `peer` is a multiaddr, or a peer id alone."""
    if "/" in peer:
        validate_dialable(peer)
    values = {"address": address, "peer": peer}
    return validate_settings(values, Verifier, source=f"The verifier {address}", folder=Path())


def validate_dialable(peer: str) -> None:
    place = Place.parse(peer.rpartition("/p2p/")[0])
    if place is None or not place.port:
        raise InputError(
            f"Nodes cannot dial {peer!r:.120}. A verifier or relay needs a fixed port to listen "
            "on, and a multiaddr like /ip4/HOST/tcp/PORT/p2p/ID."
        )


def home_verifier(home: Home) -> tuple[NodeFiles, bool]:
    """Find or make the home's verifier node, and say if it is new. A miner is left as it is."""
    paths = (home.node_config, home.root / "verifier.toml")
    for files in (NodeFiles.load(path) for path in paths if path.exists()):
        if files.config.role == "verifier":
            return files, False
    listen = f"/ip4/127.0.0.1/tcp/{free_ports(1)[0]}"
    return init_node(paths[1], {"role": "verifier", "listen": listen}), True


def free_ports(count: int) -> list[int]:
    """Return unused ports. Their sockets are held open together, so that the ports differ."""
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def _draft(chain: Chain, rpc_url: str, plan: DeploymentPlan, stand_in: str) -> Network:
    chain_id, confirmations, timing = chain.chain_id(), plan.confirmations, plan.timing
    if confirmations is None:
        confirmations = 0 if _is_for_development(chain, chain_id) else CONFIRMATIONS
    if confirmations:
        timing = paced(timing, chain.block_seconds(chain.block()), confirmations)
    values = {
        "version": MARKET_VERSION,
        "rpc_url": rpc_url,
        "chain_id": chain_id,
        "token": stand_in,
        "market": stand_in,
        "confirmations": confirmations,
        "threshold": len(plan.verifiers) // 2 + 1 if plan.threshold is None else plan.threshold,
        "verifiers": [verifier.model_dump() for verifier in plan.verifiers],
        "bootstrap": list(plan.bootstrap),
        "members": list(plan.members),
        "mdns": plan.mdns,
        "rate": plan.rate,
        "max_gas_price": plan.max_gas_price,
        "timing": timing.model_dump(),
        **(inspect_token(chain, plan.token) if plan.token else {}),
    }
    draft = validate_settings(values, Network, source="network deploy", folder=Path())
    draft.parse(plan.rate)
    least = format_amount(
        max(1, parse_amount(CLOSING_FEE, 18) // 10 ** (18 - draft.decimals)), draft.decimals
    )
    draft = draft.model_copy(
        update={"closing_fee": (least if plan.closing_fee is None else plan.closing_fee).strip()}
    )
    draft.parse(draft.closing_fee)
    if (going := chain.gas_price()) > draft.gas_ceiling:
        raise InputError(
            f"Gas costs {going / GWEI:,.6g} gwei, which is above --max-gas-price. Try again later, "
            f"or give --max-gas-price {math.ceil(2 * going / GWEI)}."
        )
    if plan.claim_window < timing.chain:
        raise InputError(
            f"A claim window of {plan.claim_window} s may end before a claim is confirmed. "
            f"Give at least {timing.chain:.0f}."
        )
    return draft


def _is_for_development(chain: Chain, chain_id: int) -> bool:
    try:
        client = str(chain.ask("web3_clientVersion")).lower()
    except ChainError:
        client = ""
    return chain_id in _DEVELOPMENT_CHAINS or client.startswith(_DEVELOPMENT_CLIENTS)
