"""Moves a testnet from the first market contract to the present one. Its nodes must be stopped.

Every step can be repeated, and the network's file changes last, so the move may be interrupted.
"""

import logging
from contextlib import suppress
from typing import Literal

from ledger.chain.account import MarketAccount
from ledger.chain.client import Chain
from ledger.chain.contracts import MarketView
from ledger.keys import load_key
from market.base.errors import InputError
from market.base.files import write_file
from market.base.record import Record
from market.protocol.lease import Lease
from market.protocol.messages import Voucher
from market.protocol.signing import sign
from market.settings.network import Network
from node.operator.config import NodeFiles, load_network
from node.operator.connecting import open_connection
from node.operator.deploy import deploy_successor
from node.poster.records.folder import JobFolder
from node.runtime.connection import Connection
from node.runtime.vouchers import vouched_units
from node.system.home import Home
from node.testnet.layout import TestnetFiles

log = logging.getLogger(__name__)


class _Move(Record):
    """This is stored before any stake leaves the old market."""

    version: Literal[1] = 1
    network: Network
    stakes: dict[str, int]


def validate_no_job_runs(home: Home) -> None:
    for folder in JobFolder.all(home):
        if folder.is_running():
            raise InputError(
                "The testnet must move to the new market contract, which would end the leases of "
                f"a running job. Wait for it, or run `tensorbid job cancel {folder.path.name:.10}`."
            )


def move_market(home: Home, network: Network) -> Network:
    """Settle the old market's leases, deploy the new one, move the stakes, and return its network.

    Escrows stay where they are, for `job cancel`.
    """
    files = TestnetFiles(home)
    # Anvil undoes no block, so nothing is gained by waiting for confirmations.
    old = network.model_copy(update={"confirmations": 0})
    nodes = _open_nodes(home, old)
    holder = load_key(files.faucet_key)
    payer = MarketAccount.of(view := MarketView(old), holder, home.locks)
    for account in (payer, *(connection.account for connection, _ in nodes)):
        account.flush()
    _close_leases([connection for connection, _ in nodes], payer)
    for wallet in {wallet for _, wallet in nodes}:
        if view.credit(wallet):
            payer.claim(wallet)

    move = _Move.decode(files.move.read_bytes()) if files.move.exists() else None
    if move is None or not _is_deployed(move.network):
        stakes = {node.key.address: view.stake_of(node.key.address).free for node, _ in nodes}
        move = _Move(network=deploy_successor(home, holder, old), stakes=stakes)
        write_file(files.move, move.encode())
    new = MarketView(move.network)
    for node, _ in nodes:
        if free := view.stake_of(node.key.address).free:
            node.account.unstake(free)
        lacking = move.stakes.get(node.key.address, 0) - new.stake_of(node.key.address).free
        if (amount := min(lacking, view.balance(node.key.address))) > 0:
            MarketAccount.of(new, node.key, home.locks).stake(amount)
    return move.network.model_copy(update={"confirmations": network.confirmations})


def _open_nodes(home: Home, network: Network) -> list[tuple[Connection, str]]:
    """Return each node's connection and wallet. The home's own counts, if it is on the testnet."""

    def opened(node: NodeFiles) -> tuple[Connection, str]:
        key = load_key(node.keystore)
        return open_connection(home, network, key, node), node.payout(key.address)

    files = TestnetFiles(home)
    nodes = [opened(NodeFiles.load(files.config(each.name))) for each in files.read().members]
    # An operator whose key needs a typed password moves the stake with `stake withdraw --previous`.
    with suppress(InputError):
        own = NodeFiles.load(home.node_config)
        if load_network(home, own.config.network).domain == network.domain:
            nodes.append(opened(own))
    return nodes


def _close_leases(nodes: list[Connection], payer: MarketAccount) -> None:
    """Close each lease at what its verifiers vouched for, since they will not come back to it."""
    leases: dict[str, Lease] = {}
    for node in nodes:
        node.books.follow(node.view)
        leases |= {lease.id: lease for lease in node.books.open_leases()}
    view, keys = nodes[0].view, {node.account.address: node.key for node in nodes}
    for lease in leases.values():
        members = [member for member in lease.terms.committee if member in keys]
        if len(members) < lease.terms.threshold or not view.is_lease_open(lease.id):
            continue
        held = (node.books.vouchers(lease.id, final=False) for node in nodes)
        units = max(view.paid_units(lease.id), *(vouched_units(lease, each) for each in held))
        final = Voucher(lease=lease.id, earned=units, judged=units, is_final=True)
        payer.redeem(
            lease, {each: sign(final, keys[each], view.network.domain) for each in members}
        )
        log.info("Closed lease %.10s of job %.10s.", lease.id, lease.bid.job)


def _is_deployed(network: Network) -> bool:
    """Return whether the chain has the market. A killed anvil loses its last blocks."""
    return Chain(network.rpc_url).has_code(network.market)
