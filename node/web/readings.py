"""Reads a node's metrics. Prometheus has only floats, so money is rounded."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict

import trio

from ledger.books import BooksError
from ledger.chain.client import ChainError
from market.protocol.auction import Reputation
from node.net.overlay import Overlay
from node.operator.rewards import Rewards, vouchered_pay
from node.runtime.context import NodeContext
from node.system.waiting import blocking
from node.web.metrics import Sample

_GAS_SECONDS = 2


async def relay_readings(overlay: Overlay, address: str) -> list[Sample]:
    return [*_from_overlay(overlay, "relay", address, wallet=""), _trouble(overlay.trouble)]


async def node_readings(
    node: NodeContext, role: str, wallet: str, trouble: Callable[[], str | None]
) -> list[Sample]:
    """Return a miner's or verifier's metrics, without any that cannot be read at the moment."""
    readings = list(_from_overlay(node.overlay, role, node.address, wallet))
    readings += [_trouble(trouble()), *_from_watch(node)]
    with suppress(BooksError):
        readings += await blocking(list, _from_books(node, role, wallet))
    if node.network.has_chain and node.watch.trouble is None:
        with suppress(ChainError), trio.move_on_after(_GAS_SECONDS):
            ask = node.connection.view.chain.gas_balance
            gas = await trio.to_thread.run_sync(ask, node.address, abandon_on_cancel=True)  # type: ignore[call-arg]
            readings.append(Sample("gas_coins", "What the node's key has for gas.", gas / 10**18))
    return readings


def _from_overlay(overlay: Overlay, role: str, address: str, wallet: str) -> Iterator[Sample]:
    peers, meter = overlay.peers, overlay.peers.host.meter
    labels = {"role": role, "address": address, "wallet": wallet}
    yield Sample("node_info", "Which node this is.", 1, labels)
    yield Sample("peers_connected", "Peers of any kind.", peers.host.peer_count)
    yield Sample("verifiers_connected", "Other verifiers in reach.", peers.connected_verifiers)
    yield Sample("relays_held", "Relays that hold a slot for this node.", overlay.relay_count)
    yield Sample("sent_bytes_total", "Bytes sent to peers.", meter.outgoing.count)
    yield Sample("received_bytes_total", "Bytes received from peers.", meter.incoming.count)


def _trouble(trouble: str | None) -> Sample:
    return Sample("trouble", "1 if `node status` names something to fix.", trouble is not None)


def _from_watch(node: NodeContext) -> Iterator[Sample]:
    watch = node.watch
    leases = sum(
        node.address in (lease.bid.miner, *lease.terms.committee)
        for lease in watch.open_leases.values()
    )
    yield Sample("chain_up", "1 if the chain answers.", watch.trouble is None)
    yield Sample("chain_block", "The last block in the books.", watch.block)
    yield Sample("leases_open", "Leases that the node works on or judges.", leases)


def _from_books(node: NodeContext, role: str, wallet: str) -> Iterator[Sample]:
    reports, unit = node.books.reports, 10**node.network.decimals
    paid = reports.totals(wallet)
    yield Sample("earned_tokens_total", "Pay and fees credited to the wallet.", paid.earned / unit)
    claimable, pending = Rewards.of(node.network, paid.credit, vouchered_pay(node.books, wallet))
    yield Sample("claimable_tokens", "What `rewards claim` would pay.", claimable / unit)
    yield Sample("pending_tokens", "Vouched pay that comes as leases close.", pending / unit)
    if role == "verifier":
        for outcome, count in reports.replays()._asdict().items():
            yield Sample("replays_total", "Tasks replayed.", count, {"outcome": outcome})
        return
    staked = reports.totals(node.address)
    for state, amount in (("free", staked.stake), ("bonded", staked.bonded)):
        yield Sample("stake_tokens", "The miner's stake.", amount / unit, {"state": state})
    record = node.books.reputations([node.address]).get(node.address, Reputation())
    for ending, count in asdict(record).items():
        yield Sample("leases_closed_total", "The miner's record.", count, {"ending": ending})
