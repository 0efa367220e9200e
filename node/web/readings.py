"""What a miner or a verifier tells Prometheus. Prometheus has only floats, so money is rounded."""

from collections.abc import Iterator
from contextlib import suppress

import trio

from ledger.books import BooksError
from ledger.chain import ChainError
from market.auction import Reputation
from node.party import Party
from node.waiting import blocking
from node.web.metrics import Reading

_GAS_SECONDS = 2


async def party_readings(party: Party, role: str, wallet: str) -> list[Reading]:
    """What cannot be read right now is left out, and the rest is still told."""
    readings = list(_from_memory(party, role, wallet))
    with suppress(BooksError):
        readings += await blocking(list, _from_books(party, wallet))
    if party.watch.trouble is None:
        with suppress(ChainError), trio.move_on_after(_GAS_SECONDS):
            ask = party.connection.view.chain.gas_balance
            gas = await trio.to_thread.run_sync(ask, party.address, abandon_on_cancel=True)
            readings.append(Reading("gas_coins", "What the node's key has for gas.", gas / 10**18))
    return readings


def _from_memory(party: Party, role: str, wallet: str) -> Iterator[Reading]:
    watch, address = party.watch, party.address
    leases = [
        lease
        for lease in watch.open_leases.values()
        if address in (lease.bid.miner, *lease.terms.committee)
    ]
    labels = {"role": role, "address": address, "wallet": wallet}
    yield Reading("node_info", "Which node this is.", 1, labels)
    yield Reading("trouble", "1 if `node status` names something to mend.", bool(party.trouble))
    yield Reading("chain_up", "1 if the chain answers.", watch.trouble is None)
    yield Reading("chain_block", "The last block in the books.", watch.block)
    yield Reading("leases_open", "Leases that the node works on or judges.", len(leases))
    yield Reading(
        "verifiers_connected", "Other verifiers in reach.", party.peers.connected_verifiers
    )


def _from_books(party: Party, wallet: str) -> Iterator[Reading]:
    reports, unit = party.books.reports, 10**party.network.decimals
    paid, staked = reports.totals(wallet), reports.totals(party.address)
    record = party.books.reputations([party.address]).get(party.address, Reputation())
    replays = reports.replays()
    yield Reading("earned_tokens_total", "Pay and fees credited to the wallet.", paid.earned / unit)
    yield Reading("claimable_tokens", "The wallet's credit on the chain.", paid.credit / unit)
    for state, amount in (("free", staked.stake), ("bonded", staked.bonded)):
        yield Reading("stake_tokens", "The node's stake.", amount / unit, {"state": state})
    for ending, count in (("finished", record.finished), ("slashed", record.slashed)):
        yield Reading("leases_closed_total", "The miner's record.", count, {"ending": ending})
    for outcome, count in (("agreed", replays.agreed), ("differed", replays.differed)):
        yield Reading("replays", "Replayed tasks in the books.", count, {"outcome": outcome})
