"""libp2p's swarm and host, cut down to links that the node makes or accepts itself."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, cast
from weakref import WeakValueDictionary

import trio
from libp2p.abc import INetConn, INetStream, ISecureConn
from libp2p.crypto import x25519
from libp2p.crypto.keys import KeyPair
from libp2p.custom_types import TProtocol
from libp2p.host.basic_host import BasicHost
from libp2p.identity.identify_push.identify_push import ID_PUSH
from libp2p.network.config import ConnectionConfig
from libp2p.network.exceptions import SwarmException
from libp2p.network.stream.net_stream import NetStream
from libp2p.network.swarm import Swarm
from libp2p.peer.id import ID
from libp2p.peer.peerstore import PeerStore, PeerStoreError
from libp2p.pubsub.floodsub import PROTOCOL_ID as FLOODSUB
from libp2p.security.noise.transport import PROTOCOL_ID as NOISE
from libp2p.security.noise.transport import Transport as NoiseTransport
from libp2p.stream_muxer.yamux.yamux import PROTOCOL_ID as YAMUX
from libp2p.transport.upgrader import TransportUpgrader
from multiaddr import Multiaddr

from node.net.links import Link
from node.net.meter import Meter
from node.net.pipe import Muxer, UnreachableError, abandon
from node.net.roster import Roster
from node.system.waiting import Signal, shielded

if TYPE_CHECKING:
    from node.net.host import Race

CROSSED_DIAL_SECONDS = 5
"""Two connections this close together are two peers that dialled each other at once."""
PATIENCE_SECONDS = 90
"""How long a peer whose link was cut is expected back."""
MAX_LINKS = 800
_MAX_HANDSHAKES = 128
_MAX_STREAMS = 1024
_HANDSHAKE_SECONDS = 15
_JOINING_SECONDS = 5


class _Swarm(Swarm):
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
        """It would dial whatever addresses peers have mentioned."""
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


class Host(BasicHost):
    """libp2p's own listener never frees a connection's slot, and turns all away after 250."""

    def __init__(self, identity: KeyPair, listening: tuple[str, ...], meter: Meter) -> None:
        self.listening = listening
        self.meter = meter
        self.roster = Roster()
        self.changes = Signal()
        """Notified when a link comes or goes, or a peer is enrolled."""
        self.detour: Callable[[Race], Awaitable[None]] | None = None
        """Further ways to a peer, once those at its own places have had their chance."""
        self.swarm = _Swarm(identity, self.changes)
        self._links: dict[Link, tuple[ID, float]] = {}
        self._cut: dict[ID, float] = {}
        self._handshakes = trio.Semaphore(_MAX_HANDSHAKES)
        self._turns: WeakValueDictionary[object, trio.Lock] = WeakValueDictionary()
        super().__init__(self.swarm, disable_identify_address_discovery=True)
        self.remove_stream_handler(ID_PUSH)

    @property
    def peer_count(self) -> int:
        return len(self.swarm.connections)

    def get_transport_addrs(self) -> list[Multiaddr]:
        return [Multiaddr(place) for place in self.listening]

    def connections(self, peer: ID) -> list[INetConn]:
        return [conn for conn in self.swarm.get_connections(peer) if not conn.is_closed]

    def seen_at(self, peer: ID) -> str | None:
        """The peer's IP address, if there is a direct link to it."""
        remotes = (link.remote for link, (other, _) in self._links.items() if other == peer)
        return next((remote.host for remote in remotes if remote), None)

    def is_idle(self, peer: ID) -> bool:
        """Whether nothing but gossip is open with it."""
        streams = (stream for conn in self.connections(peer) for stream in conn.get_streams())
        return all(stream.get_protocol() == FLOODSUB for stream in streams)

    def may_return(self, peer: ID) -> bool:
        """Whether the path to it failed lately, or all of this node's did."""
        since = trio.current_time() - PATIENCE_SECONDS
        self._cut = {other: at for other, at in self._cut.items() if at > since}
        return peer in self._cut or bool(self._cut and not self._links)

    def turn(self, name: object) -> trio.Lock:
        return self._turns.setdefault(name, trio.Lock())

    async def accept(self, link: Link) -> None:
        """Returns when the link ends."""
        try:
            self._handshakes.acquire_nowait()
            try:
                with trio.fail_after(_HANDSHAKE_SECONDS):
                    await self._join(link, await self.secure(link, None))
            finally:
                self._handshakes.release()
            await link.ended.wait()
        except (trio.WouldBlock, trio.TooSlowError, UnreachableError):
            pass
        finally:
            await link.close()

    async def adopt(self, link: Link, peer: ID) -> None:
        """Of several links that are dialled side by side, only the first to be secured is used."""
        try:
            secured = await self.secure(link, peer)
            async with self.turn(peer):
                if not self.connections(peer):
                    await self._join(link, secured)
        finally:
            if link not in self._links:
                await link.close()

    async def secure(self, link: Link, peer: ID | None) -> ISecureConn:
        try:
            return await self.swarm.upgrader.upgrade_security(link, link.is_initiator, peer)
        except Exception:  # noqa: BLE001
            # A stranger's bytes reach protobuf, Noise and the key parsers, each with its errors.
            raise UnreachableError("what answers there is not that peer") from None

    async def close_all(self) -> None:
        for link in list(self._links):
            await link.close()

    async def _join(self, link: Link, secured: ISecureConn) -> None:
        peer, direction = secured.get_remote_peer(), "outbound" if link.is_initiator else "inbound"
        with trio.move_on_after(_JOINING_SECONDS), suppress(Exception):
            # `upgrade_connection` would agree on yamux too, and then use libp2p's own class.
            await self.swarm.upgrader.muxer_multistream.select_transport(secured)
            muxed = Muxer(secured, peer)
            await self._close_stale(peer)
            if not link.ended.is_set():
                self._links[link] = peer, trio.current_time()
                link.on_end = partial(self._forget, link)
                # Other tasks use the connection before this returns.
                with shielded(_JOINING_SECONDS):
                    await self.swarm.add_conn(muxed, direction)
                    return
        await link.close()
        raise UnreachableError("the connection broke")

    async def _close_stale(self, peer: ID) -> None:
        """A power cut or a new IP address closes nothing, and libp2p would prefer the dead link."""
        for link, (other, opened) in list(self._links.items()):
            if other == peer and trio.current_time() - opened > CROSSED_DIAL_SECONDS:
                stale = self.connections(peer)
                await link.close(was_cut=True)
                await close_links(stale)

    def _forget(self, link: Link, was_cut: bool) -> None:
        peer, _ = self._links.pop(link)
        if self.may_return(peer):
            self._cut.pop(peer, None)
        if was_cut:
            self._cut[peer] = trio.current_time()

    def _schedule_identify(self, peer_id: ID, *, reason: str) -> None:
        """Cards say all that is needed."""


async def close_links(links: Iterable[INetConn]) -> None:
    """The swarm's own `close_peer` loses track of a connection that arrives while it works."""
    async with trio.open_nursery() as nursery:
        for link in links:
            nursery.start_soon(link.close)
