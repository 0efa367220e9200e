"""Asks the verifiers which miners are online. It needs no chain and no open port."""

from dataclasses import replace
from functools import partial

from eth_account.signers.local import LocalAccount

from ledger.keys import new_key
from market.base.errors import TensorbidError
from market.protocol.listings import Supply
from market.settings.network import Network
from node.net.browse import browse, measure_link
from node.net.overlay import open_visit
from node.net.presence import Presence
from node.operator.membership import member_key
from node.system.home import Home
from node.system.waiting import run_trio


def survey(network: Network, home: Home, *, times_link: bool = False) -> Supply | None:
    """Return the miners that are online, or None if no verifier answers in time.

    This blocks. On a network with members, the home must hold a member's key.
    """
    key = member_key(home, network) if network.members else None
    presence = Presence(folder=home.poster_data)
    return run_trio(partial(ask_verifiers, network, key, presence, times_link=times_link))


def require_supply(network: Network, home: Home) -> Supply:
    if (supply := survey(network, home)) is None:
        raise TensorbidError(
            "No verifier answers. Check that they run, and their peers in `tensorbid network "
            "committee`. On a testnet, run `tensorbid testnet up`."
        )
    return supply


async def ask_verifiers(
    network: Network,
    key: LocalAccount | None = None,
    presence: Presence | None = None,
    *,
    times_link: bool = False,
) -> Supply | None:
    async with open_visit(key or new_key(), network, presence) as overlay:
        supply = await browse(overlay.peers, network)
        if supply and times_link:
            return replace(supply, link_speed=await measure_link(overlay.peers))
        return supply
