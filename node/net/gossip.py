"""Offers spread by libp2p's pubsub. It may drop one, so offers are small and are repeated."""

import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from libp2p.peer.id import ID
from libp2p.pubsub.floodsub import PROTOCOL_ID as FLOODSUB
from libp2p.pubsub.gossipsub import GossipSub
from libp2p.pubsub.pb.rpc_pb2 import Message
from libp2p.pubsub.pubsub import Pubsub
from libp2p.tools.anyio_service import background_trio_service

from market.base.errors import PeerError
from market.protocol.spec import Announcement
from market.settings.network import Network
from node.net.host import Host

log = logging.getLogger(__name__)

MAX_ANNOUNCEMENT_BYTES = 16 << 10
_HEARTBEAT_SECONDS = 5
"""The heartbeat only expires the offers that are kept to show to a new peer."""
_GREETING_SECONDS = 60
_MESSAGES_A_SECOND = 100


class _Pubsub(Pubsub):
    """This pubsub talks only to members, and copes when a peer's new link overlaps its old one."""

    host: Host

    async def _handle_new_peer(self, peer_id: ID) -> None:
        with trio.move_on_after(_GREETING_SECONDS):
            await self.host.changes.until(lambda: self.host.roster.admits(peer_id))
        async with self.host.lock_for((FLOODSUB, peer_id)):
            live = [conn.muxed_conn for conn in self.host.connections(peer_id)]
            if peer_id in self.peers and self.peers[peer_id].muxed_conn not in live:
                del self.peers[peer_id]
                self.peer_queues.pop(peer_id).close()
            if self.host.roster.admits(peer_id):
                await super()._handle_new_peer(peer_id)

    def _forget_all_subscriptions(self, peer_id: ID) -> None:
        if not self.host.connections(peer_id):
            super()._forget_all_subscriptions(peer_id)


class Gossip:
    def __init__(self, pubsub: Pubsub, network: Network) -> None:
        self._pubsub = pubsub
        self._network = network
        self._topic = _topic(network)
        pubsub.set_topic_validator(self._topic, self._is_valid, is_async_validator=False)

    @property
    def has_listeners(self) -> bool:
        return bool(self._pubsub.peer_topics.get(self._topic))

    async def publish(self, announcement: Announcement) -> None:
        await self._pubsub.publish(self._topic, announcement.encode())

    async def listen(self) -> AsyncIterator[Announcement]:
        """Yield the offers that their posters signed. A node that listens also passes them on."""
        subscription = await self._pubsub.subscribe(self._topic)
        while True:
            yield Announcement.decode((await subscription.get()).data)

    def _is_valid(self, _forwarder: ID, message: Message) -> bool:
        if len(message.data) > MAX_ANNOUNCEMENT_BYTES:
            return False
        try:
            announcement = Announcement.decode(message.data)
            announcement.validate_for(self._network.domain)
        except PeerError as error:
            log.debug("Dropped an offer: %s", error)
            return False
        return self._network.admits(announcement.posting.terms.poster)


def _topic(network: Network) -> str:
    return f"/tensorbid/offers/1/{network.chain_id}/{network.market}"


@asynccontextmanager
async def open_gossip(host: Host, network: Network) -> AsyncIterator[Gossip]:
    """Flood offers to all peers. Most nodes link only to verifiers, which a mesh would prune."""
    router = GossipSub(
        [FLOODSUB],
        degree=0,
        degree_low=0,
        degree_high=0,
        gossip_window=1,
        heartbeat_interval=_HEARTBEAT_SECONDS,
        max_messages_per_topic_per_second=_MESSAGES_A_SECOND,
        adaptive_gossip_enabled=False,
        eclipse_protection_enabled=False,
    )
    pubsub = _Pubsub(host, router, allowed_topics={_topic(network)})
    # libp2p numbers messages from the clock's seconds, so a resumed poster's would look repeated.
    pubsub.counter = time.time_ns()
    try:
        async with background_trio_service(pubsub), background_trio_service(router):
            await pubsub.wait_until_ready()
            for peer in host.get_connected_peers():
                pubsub._schedule_peer_stream_retry(peer)
            yield Gossip(pubsub, network)
    finally:
        # The cache's thread would outlive each job of a program that posts many.
        pubsub.seen_messages.stop()
