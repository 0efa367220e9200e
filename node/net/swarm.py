"""libp2p's swarm is cut down here to the links that the node makes or accepts itself."""

from collections.abc import Iterable
from contextlib import suppress
from typing import cast

import trio
from libp2p.abc import INetConn, INetStream
from libp2p.crypto import x25519
from libp2p.crypto.keys import KeyPair
from libp2p.custom_types import TProtocol
from libp2p.network.config import ConnectionConfig
from libp2p.network.exceptions import SwarmException
from libp2p.network.stream.net_stream import NetStream
from libp2p.network.swarm import Swarm
from libp2p.peer.id import ID
from libp2p.peer.peerstore import PeerStore, PeerStoreError
from libp2p.security.noise.transport import PROTOCOL_ID as NOISE
from libp2p.security.noise.transport import Transport as NoiseTransport
from libp2p.stream_muxer.yamux.yamux import PROTOCOL_ID as YAMUX
from libp2p.transport.upgrader import TransportUpgrader

from node.net.pipe import Muxer, abandon
from node.system.waiting import Signal

MAX_LINKS = 800
_MAX_STREAMS = 1024


class LinkSwarm(Swarm):
    def __init__(self, identity: KeyPair, changes: Signal) -> None:
        peer, store = ID.from_pubkey(identity.public_key), PeerStore()
        store.add_key_pair(peer, identity)
        # The default also accepts plaintext.
        noise = NoiseTransport(identity, x25519.create_new_key_pair().private_key)
        upgrader = TransportUpgrader({NOISE: noise}, {TProtocol(YAMUX): Muxer})
        limits = ConnectionConfig(max_connections=MAX_LINKS, high_watermark=MAX_LINKS)
        super().__init__(peer, store, upgrader, connection_config=limits)
        self._changes = changes

    async def dial_peer(self, peer_id: ID) -> list[INetConn]:
        """Refuse, since libp2p would dial whatever addresses other peers have mentioned."""
        raise SwarmException("not connected")

    async def notify_connected(self, conn: INetConn) -> None:
        self._changes.notify()
        await super().notify_connected(conn)

    async def notify_disconnected(self, conn: INetConn) -> None:
        if not self.get_connections(conn.muxed_conn.peer_id):
            with suppress(PeerStoreError):
                self.peerstore.clear_peerdata(conn.muxed_conn.peer_id)
        self._changes.notify()
        await self._notify("disconnected", conn)

    async def notify_opened_stream(self, stream: INetStream) -> None:
        conn = cast(NetStream, stream).swarm_conn
        if conn is not None and len(conn.streams) > _MAX_STREAMS:
            await abandon(stream)

    async def notify_closed_stream(self, stream: INetStream) -> None:
        pass


async def close_links(links: Iterable[INetConn]) -> None:
    """Close the links. The swarm's `close_peer` loses track of one that arrives while it works."""
    async with trio.open_nursery() as nursery:
        for link in links:
            nursery.start_soon(link.close)
