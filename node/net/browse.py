"""This module asks the verifiers for their catalogues of miners."""

import time
from contextlib import suppress

import trio

from market.base.errors import PeerError
from market.protocol.listings import Catalogue, Supply
from market.protocol.wire import BROWSE, Done
from market.settings.network import Network
from node.net.host import Contact
from node.net.peers import Peers
from node.system.waiting import blocking

BROWSE_SECONDS = 4


async def browse(peers: Peers, network: Network) -> Supply | None:
    """Return the supply, or None if no verifier answers in time.

    Miners list with every verifier, so a threshold of answers is enough.
    """
    catalogues: list[Catalogue] = []

    async def ask(verifier: Contact) -> None:
        with suppress(PeerError):
            catalogues.append(await peers.call(verifier, BROWSE, Done(), BROWSE_SECONDS))
        if len(catalogues) >= network.threshold:
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for verifier in peers.committee:
            nursery.start_soon(ask, verifier)
    if not catalogues:
        return None
    return await blocking(Supply.of, catalogues, network.domain, time.time())
