"""A libp2p host that speaks TCP, Noise and yamux, and how it reaches a peer."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import trio
from libp2p.abc import INetConn, INetStream
from libp2p.crypto import ed25519
from libp2p.crypto.keys import KeyPair
from libp2p.custom_types import TProtocol
from libp2p.peer.id import ID

from market.base.errors import PeerError, TensorbidError
from market.protocol.messages import Card
from market.protocol.signing import Domain, Signed
from market.settings.network import Verifier
from node.net.links import Link, SocketLink
from node.net.meter import Meter
from node.net.pipe import NETWORK_ERRORS, UnreachableError, abandon
from node.net.places import MAX_DIRECT_PLACES, Place, spell_out, split_peer
from node.net.swarm import Host, close_links
from node.system.waiting import shielded

_DIAL_SECONDS = 15
_HEAD_START_SECONDS = 0.25
_CLOSE_SECONDS = 3
_GRACE_SECONDS = 0.5


@dataclass(frozen=True)
class Contact:
    """An address, the libp2p peer that it vouches for, and where that peer listens."""

    address: str
    peer: ID
    places: tuple[str, ...] = field(compare=False)
    is_hub: bool = field(default=False, compare=False)
    """Others are found through a hub, so it is dialled only at its own places."""

    @classmethod
    def from_card(cls, card: Signed[Card], domain: Domain) -> Self:
        return cls._parse(card.signer(domain), card.message.peer, card.message.addresses)

    @classmethod
    def from_verifier(cls, verifier: Verifier) -> Self:
        places, peer = split_peer(verifier.peer)
        return cls._parse(verifier.address, peer, places)

    @classmethod
    def from_hub(cls, multiaddr: str) -> Self:
        """Its address is unknown, so messages name it by its multiaddr."""
        places, peer = split_peer(multiaddr)
        return cls(multiaddr, cls._parse(multiaddr, peer, places).peer, places, is_hub=True)

    @classmethod
    def _parse(cls, address: str, peer: str, places: tuple[str, ...]) -> Self:
        try:
            return cls(address, ID.from_base58(peer), places)
        except ValueError:
            raise PeerError(f"{address} gives {peer!r:.80}, which is not a peer id") from None


def peer_id(secret: bytes) -> ID:
    return ID.from_pubkey(_identity(secret).public_key)


def _identity(secret: bytes) -> KeyPair:
    return ed25519.create_new_key_pair(secret)


@asynccontextmanager
async def open_host(
    secret: bytes, listen: str | None, bandwidth: int | None = None
) -> AsyncIterator[Host]:
    """With no `listen`, it only dials."""
    # libp2p logs errors whenever a peer leaves. Whatever matters reaches us as an exception.
    logging.getLogger("libp2p").setLevel(logging.CRITICAL)
    listeners = await _listen(listen) if listen else []
    bound = [Place.of_ip(*listener.socket.getsockname()[:2]) for listener in listeners]
    places = tuple(place for each in bound for place in spell_out(each))
    host = Host(_identity(secret), places, Meter(bandwidth))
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


def open_links(host: Host, contact: Contact) -> list[INetConn]:
    return host.connections(contact.peer)


def is_connected(host: Host, contact: Contact) -> bool:
    return bool(open_links(host, contact))


class Race:
    """Ways to one peer. Each starts when the one before has failed or has had a head start."""

    def __init__(self, host: Host, contact: Contact, nursery: trio.Nursery) -> None:
        self.contact = contact
        self.failures: dict[str, str] = {}
        """By each way that has been tried."""
        self._host = host
        self._nursery = nursery

    async def enter(
        self, name: str, connect: Callable[[], Awaitable[Link]], head_start: float
    ) -> None:
        async def attempt() -> None:
            try:
                await self._host.adopt(await connect(), self.contact.peer)
            except PeerError as error:
                self.failures[name] = str(error)
                failed.set()

        if name not in self.failures:
            self.failures[name], failed = "no answer", trio.Event()
            self._nursery.start_soon(attempt)
            with trio.move_on_after(head_start):
                await failed.wait()

    async def enter_places(self, places: Iterable[str]) -> None:
        """Those that are direct, and that the node may dial."""
        for place in list(filter(None, map(Place.parse, places)))[:MAX_DIRECT_PLACES]:
            for ip in await self._host.roster.resolve(place):
                connect = partial(SocketLink.connect, ip, place.port)
                await self.enter(str(Place.of_ip(ip, place.port)), connect, _HEAD_START_SECONDS)


async def dial(host: Host, contact: Contact) -> None:
    async def try_every_way() -> None:
        async with host.turn((contact.peer, contact.is_hub)), trio.open_nursery() as attempts:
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
            async with host.turn(contact.peer):
                nursery.cancel_scope.cancel()
    if not is_connected(host, contact):
        why = next((why for race in races for why in race.failures.values()), "no known address")
        raise UnreachableError(f"cannot reach {contact.address} ({why})")


async def open_stream(host: Host, contact: Contact, protocol: TProtocol) -> INetStream:
    """Yamux loses one of its 256 streams if an opening is cancelled, so it gets time to finish."""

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
