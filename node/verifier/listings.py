"""Keeps the listings of staked miners and of free ones, and shows them to whoever asks."""

import math
import time

import trio

from market.base.errors import PeerError
from market.protocol.auction import Reputation
from market.protocol.listings import MAX_LISTINGS, Catalogue, Resource, validate_listing
from market.protocol.messages import Listing
from market.protocol.signing import Signed
from market.protocol.wire import BROWSE, DISCARD, LIST, Done, Parcel
from node.net.host import Contact, is_connected
from node.runtime.context import NodeContext
from node.system.waiting import blocking

_LOOK_UPS_AT_ONCE = 64
_SECONDS_PER_LOOK_UP = 20


async def _discard(_caller: Contact, _parcel: Parcel) -> Done:
    return Done()


class ListingRegistry:
    def __init__(self, node: NodeContext) -> None:
        self._node = node
        self._listed: dict[str, tuple[Contact, Signed[Listing], int]] = {}
        """This maps each miner to its contact, its listing and its stake."""
        self._busy_until = -math.inf
        """The look-ups of stakes so far have used up the rate limit until this time."""
        node.peers.handle(LIST, self._list)
        node.peers.handle(BROWSE, self._browse)
        node.peers.handle(DISCARD, _discard)

    async def _list(self, caller: Contact, signed: Signed[Listing]) -> Done:
        node, miner = self._node, caller.address
        if validate_listing(signed, node.domain, time.time()).miner != miner:
            raise PeerError("the listing is another miner's")
        stake = await self._stake_of(miner)
        self._listed.pop(miner, None)
        if signed.message.rate and not stake:
            raise PeerError("the miner has no stake, and does not work for free")
        self._listed[miner] = caller, signed, stake
        self._drop_stale()
        if len(self._listed) > MAX_LISTINGS:
            # Keys cost nothing, so crowding others out must take stake. A tie spares the older.
            del self._listed[min(reversed(self._listed), key=lambda m: self._listed[m][2])]
        if miner not in self._listed:
            raise PeerError(f"only the {MAX_LISTINGS} miners with the most stake are listed")
        return Done()

    async def _stake_of(self, miner: str) -> int:
        """Return the miner's free and bonded stake together.

        Listings are renewed day and night, so only a few are looked up on chain. The books answer
        for the rest, a minute late at most, once they hold the whole history.
        """
        node, now = self._node, trio.current_time()
        self._busy_until = max(self._busy_until, now)
        if self._busy_until < now + _LOOK_UPS_AT_ONCE * _SECONDS_PER_LOOK_UP:
            self._busy_until += _SECONDS_PER_LOOK_UP
        elif node.watch.trouble is None and not await blocking(node.books.unread_blocks):
            return await blocking(node.books.stake, miner)
        stake = await blocking(node.connection.view.stake_of, miner)
        return stake.free + stake.bonded

    async def _browse(self, _caller: Contact, _request: Done) -> Catalogue:
        self._drop_stale()
        node, listed, resources = self._node, dict(self._listed), []
        reputations = await blocking(node.books.reputations, list(listed))
        for miner, (_, signed, stake) in listed.items():
            past = reputations.get(miner, Reputation())
            resources.append(
                Resource(listing=signed, stake=stake, finished=past.finished, slashed=past.slashed)
            )
        return Catalogue(
            classes=node.workers.classes,
            kinds=node.workers.kinds,
            memory=node.workers.memory,
            speed=node.workers.first.worker.known_speed,
            uses_hub=node.hub is not None,
            resources=tuple(resources),
        )

    def _drop_stale(self) -> None:
        """Drop a miner that stopped at once, and one that lost power when its listing expires."""
        now, host = time.time(), self._node.peers.host
        for miner, (contact, signed, _) in list(self._listed.items()):
            if signed.message.expiry <= now or not is_connected(host, contact):
                del self._listed[miner]
