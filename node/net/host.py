"""The node's libp2p host speaks TCP, Noise and yamux. It accepts links and dials peers."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Self
from weakref import WeakValueDictionary

import trio
from libp2p.abc import INetConn, INetStream, ISecureConn
from libp2p.crypto import ed25519
from libp2p.crypto.keys import KeyPair
from libp2p.custom_types import TProtocol
from libp2p.host.basic_host import BasicHost
from libp2p.identity.identify_push.identify_push import ID_PUSH
from libp2p.peer.id import ID
from libp2p.pubsub.floodsub import PROTOCOL_ID as FLOODSUB
from multiaddr import Multiaddr

from market.base.errors import PeerError, TensorbidError
from market.protocol.messages import Card
from market.protocol.signing import Domain, Signed
from market.settings.network import Verifier
from node.net.limits import Meter
from node.net.links import Link, SocketLink
from node.net.pipe import NETWORK_ERRORS, Muxer, UnreachableError, abandon
from node.net.places import MAX_DIRECT_PLACES, Place, expand_wildcard, split_peer
from node.net.roster import Roster
from node.net.swarm import LinkSwarm, close_links
from node.system.waiting import Signal, shielded

CROSSED_DIAL_SECONDS = 5
"""Two connections that open this close together mean that two peers dialled each other at once."""
PATIENCE_SECONDS = 90
"""A peer whose link was cut is expected back for this long."""
_MAX_HANDSHAKES = 128
_HANDSHAKE_SECONDS = 15
_JOINING_SECONDS = 5
_DIAL_SECONDS = 15
_HEAD_START_SECONDS = 0.25
_CLOSE_SECONDS = 3
_GRACE_SECONDS = 0.5


@dataclass(frozen=True)
class Contact:
    """A contact is an account's address, the libp2p peer that it vouches for, and where to dial."""

    address: str
    peer: ID
    places: tuple[str, ...] = field(compare=False)
    is_hub: bool = field(default=False, compare=False)
    """A hub is a relay or DHT server. Others are found through it, so it is dialled directly."""

    @classmethod
    def from_card(cls, card: Signed[Card], domain: Domain) -> Self:
        return cls._parse(card.signer(domain), card.message.peer, card.message.addresses)

    @classmethod
    def from_verifier(cls, verifier: Verifier) -> Self:
        places, peer = split_peer(verifier.peer)
        return cls._parse(verifier.address, peer, places)

    @classmethod
    def from_hub(cls, multiaddr: str) -> Self:
        """Return a hub's contact. Its account is unknown, so messages name it by its multiaddr."""
        places, peer = split_peer(multiaddr)
        return cls(multiaddr, cls._parse(multiaddr, peer, places).peer, places, is_hub=True)

    @classmethod
    def _parse(cls, address: str, peer: str, places: tuple[str, ...]) -> Self:
        try:
            return cls(address, ID.from_base58(peer), places)
        except ValueError:
            raise PeerError(f"{address} gives {peer!r:.80}, which is not a peer id") from None


class Host(BasicHost):
    """This host accepts links itself, since libp2p's listener refuses all after the 250th ever."""

    def __init__(self, identity: KeyPair, listening: tuple[str, ...], meter: Meter) -> None:
        self.listening = listening
        self.meter = meter
        self.roster = Roster()
        self.changes = Signal()
        """This is notified when a link opens or ends, or when a peer is enrolled as a member."""
        self.detour: Callable[[Race], Awaitable[None]] | None = None
        """This adds further routes to a peer, once its own addresses have had their chance."""
        self.swarm = LinkSwarm(identity, self.changes)
        self._links: dict[Link, tuple[ID, float]] = {}
        self._cut: dict[ID, float] = {}
        self._handshakes = trio.Semaphore(_MAX_HANDSHAKES)
        self._locks: WeakValueDictionary[object, trio.Lock] = WeakValueDictionary()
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
        """Return the peer's IP address, if there is a direct link to it."""
        remotes = (link.remote for link, (other, _) in self._links.items() if other == peer)
        return next((remote.host for remote in remotes if remote), None)

    def is_idle(self, peer: ID) -> bool:
        """Return whether no stream other than gossip is open with the peer."""
        streams = (stream for conn in self.connections(peer) for stream in conn.get_streams())
        return all(stream.get_protocol() == FLOODSUB for stream in streams)

    def may_return(self, peer: ID) -> bool:
        """Return whether the link to the peer was cut lately, or all of this node's links were."""
        since = trio.current_time() - PATIENCE_SECONDS
        self._cut = {other: at for other, at in self._cut.items() if at > since}
        return peer in self._cut or bool(self._cut and not self._links)

    def lock_for(self, name: object) -> trio.Lock:
        return self._locks.setdefault(name, trio.Lock())

    async def accept(self, link: Link) -> None:
        """Secure an incoming link, and return when it ends."""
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
        """Secure a dialled link. Of several that are dialled at once, only the first is used."""
        try:
            secured = await self.secure(link, peer)
            async with self.lock_for(peer):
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
        """Close old links. A power cut or a new IP leaves dead ones, which libp2p would prefer."""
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
        """Skip libp2p's identify protocol, since signed cards say all that is needed."""


def peer_id(secret: bytes) -> ID:
    return ID.from_pubkey(ed25519.create_new_key_pair(secret).public_key)


@asynccontextmanager
async def open_host(
    secret: bytes, listen: str | None, bandwidth: int | None = None
) -> AsyncIterator[Host]:
    """Run a host. With no `listen` address, it only dials."""
    # libp2p logs errors whenever a peer leaves. Whatever matters reaches us as an exception.
    logging.getLogger("libp2p").setLevel(logging.CRITICAL)
    listeners = await _listen(listen) if listen else []
    bound = [Place.of_ip(*listener.socket.getsockname()[:2]) for listener in listeners]
    places = tuple(place for each in bound for place in expand_wildcard(each))
    host = Host(ed25519.create_new_key_pair(secret), places, Meter(bandwidth))
    async with host.run([]), trio.open_nursery() as nursery:
        await host.swarm.event_background_nursery_created.wait()
        await host.swarm.auto_connector.stop()
        if listeners:
            await nursery.start(trio.serve_listeners, partial(_accept, host), listeners)
        try:
            yield host
        finally:
            with shielded(_CLOSE_SECONDS):
                await close_links(host.swarm.get_connections())
            await host.close_all()
            nursery.cancel_scope.cancel()


async def _listen(listen: str) -> list[trio.SocketListener]:
    reason = "it is not a TCP multiaddr"
    if place := Place.parse(listen):
        try:
            return list(await trio.open_tcp_listeners(place.port, host=place.host))
        except OSError as error:
            reason = (error.strerror or str(error)).lower()
    raise TensorbidError(f"Cannot listen on {listen}: {reason}. Choose another address or port.")


async def _accept(host: Host, stream: trio.SocketStream) -> None:
    with suppress(OSError):
        await host.accept(SocketLink(stream.socket, is_initiator=False))


def is_connected(host: Host, contact: Contact) -> bool:
    return bool(host.connections(contact.peer))


@dataclass
class Race:
    """A race tries routes to one peer. Each starts once the last has failed or had a head start."""

    host: Host
    contact: Contact
    nursery: trio.Nursery
    failures: dict[str, str] = field(default_factory=dict)
    """This holds the reason for failure of each route that has been tried."""

    async def enter(
        self, name: str, connect: Callable[[], Awaitable[Link]], head_start: float
    ) -> None:
        async def attempt() -> None:
            try:
                await self.host.adopt(await connect(), self.contact.peer)
            except PeerError as error:
                self.failures[name] = str(error)
                failed.set()

        if name not in self.failures:
            self.failures[name], failed = "no answer", trio.Event()
            self.nursery.start_soon(attempt)
            with trio.move_on_after(head_start):
                await failed.wait()

    async def enter_places(self, places: Iterable[str]) -> None:
        """Try those of the `places` that are direct and that the node may dial."""
        for place in list(filter(None, map(Place.parse, places)))[:MAX_DIRECT_PLACES]:
            for ip in await self.host.roster.resolve(place):
                connect = partial(SocketLink.connect, ip, place.port)
                await self.enter(str(Place.of_ip(ip, place.port)), connect, _HEAD_START_SECONDS)


async def dial(host: Host, contact: Contact) -> None:
    async def try_every_way() -> None:
        async with host.lock_for((contact.peer, contact.is_hub)), trio.open_nursery() as attempts:
            races.append(race := Race(host, contact, attempts))
            await race.enter_places(contact.places)
            if host.detour and not contact.is_hub:
                await host.detour(race)
        nursery.cancel_scope.cancel()

    if is_connected(host, contact):
        return
    races: list[Race] = []
    with trio.move_on_after(_DIAL_SECONDS):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(try_every_way)
            await host.changes.until(lambda: is_connected(host, contact))
            # If two peers dial each other at once, neither may drop a link that the other has.
            async with host.lock_for(contact.peer):
                nursery.cancel_scope.cancel()
    if not is_connected(host, contact):
        why = next((why for race in races for why in race.failures.values()), "no known address")
        raise UnreachableError(f"cannot reach {contact.address} ({why})")


async def open_stream(host: Host, contact: Contact, protocol: TProtocol) -> INetStream:
    """Open a stream. A cancelled opening gets time to finish, or yamux leaks one of its 256."""

    async def negotiate() -> None:
        with opening, suppress(*NETWORK_ERRORS):
            opened.append(await host.new_stream(contact.peer, [protocol]))
        finished.set()

    await dial(host, contact)
    opened: list[INetStream] = []
    opening, finished = trio.CancelScope(shield=True), trio.Event()
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(negotiate)
            try:
                await finished.wait()
            finally:
                opening.deadline = trio.current_time() + _GRACE_SECONDS
    except BaseException:
        for stream in opened:
            await abandon(stream)
        raise
    if not opened:
        raise UnreachableError(f"{contact.address} does not answer on {protocol}")
    return opened[0]
