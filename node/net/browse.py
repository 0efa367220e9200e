"""This module asks the verifiers for their catalogues of miners, and times the link to them."""

import time
from contextlib import suppress

import trio

from market.base.errors import PeerError
from market.protocol.listings import Catalogue, Supply
from market.protocol.wire import BROWSE, DISCARD, Done, Parcel
from market.settings.network import Network
from node.net.host import Contact, is_connected
from node.net.peers import Peers
from node.system.waiting import blocking

BROWSE_SECONDS = 4
_TIMED_BYTES = (1 << 16, 1 << 19, 3 << 19, 3 << 19)
_LONG_ENOUGH_SECONDS = 0.15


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


async def measure_link(peers: Peers) -> float | None:
    """Return the bytes a second that reach a verifier. Parcels grow until one takes a while."""
    connected = [each for each in peers.committee if is_connected(peers.host, each)]

    async def seconds_for(size: int) -> float:
        start = trio.current_time()
        await peers.call(connected[0], DISCARD, Parcel(data=bytes(size)), BROWSE_SECONDS)
        return trio.current_time() - start

    speed = None
    with suppress(PeerError):
        latency = await seconds_for(0) if connected else 0
        for size in _TIMED_BYTES if connected else ():
            seconds = await seconds_for(size)
            speed = size / max(seconds - latency, seconds / 2)
            if seconds - latency > _LONG_ENOUGH_SECONDS:
                break
    return speed
