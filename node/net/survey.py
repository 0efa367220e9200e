"""Asks the verifiers which miners are online. It needs no wallet, no chain and no open port."""

import secrets
import time
from contextlib import suppress
from functools import partial

import trio

from ledger.keys import new_key
from market.errors import PeerError
from market.listings import Catalogue, Supply
from market.network import Network
from node.net.host import Contact, open_host
from node.net.peers import Peers
from node.net.wire import BROWSE, Done
from node.waiting import run_trio

SURVEY_SECONDS = 4


def survey(network: Network) -> Supply | None:
    """None if no verifier answers in time. Blocks."""
    return run_trio(partial(ask_verifiers, network))


async def ask_verifiers(network: Network) -> Supply | None:
    """Miners list with every verifier, so a threshold of answers is enough."""
    catalogues: list[Catalogue] = []

    async def ask(verifier: Contact) -> None:
        with suppress(PeerError):
            catalogues.append(await peers.call(verifier, BROWSE, Done(), SURVEY_SECONDS))
        if len(catalogues) >= network.threshold:
            nursery.cancel_scope.cancel()

    async with open_host(secrets.token_bytes(32), None) as host, trio.open_nursery() as nursery:
        peers = Peers(host, new_key(), network)
        for verifier in peers.verifiers.values():
            nursery.start_soon(ask, verifier)
    return Supply.of(catalogues, network.domain, time.time()) if catalogues else None
