"""A libp2p host that speaks TCP, Noise and yamux, and nothing else."""

import logging
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Self, cast

import trio
from libp2p import new_host
from libp2p.abc import IHost, INetConn, INetStream
from libp2p.crypto import ed25519, x25519
from libp2p.crypto.keys import KeyPair
from libp2p.custom_types import TProtocol
from libp2p.exceptions import BaseLibp2pError
from libp2p.network.swarm import Swarm
from libp2p.peer.id import ID
from libp2p.peer.peerinfo import PeerInfo
from libp2p.security.noise.transport import PROTOCOL_ID as NOISE
from libp2p.security.noise.transport import Transport as NoiseTransport
from libp2p.stream_muxer.yamux.yamux import PROTOCOL_ID as YAMUX
from libp2p.stream_muxer.yamux.yamux import Yamux
from multiaddr import Multiaddr
from multiaddr.exceptions import Error as MultiaddrError

from market.errors import PeerError, TensorbidError
from market.messages import Card
from market.network import Verifier
from market.signing import Domain, Signed
from node.config import TCP_ADDRESS
from node.net.links import StaleLinks, close_links
from node.waiting import shielded

NETWORK_ERRORS = (BaseLibp2pError, OSError, trio.BrokenResourceError, trio.ClosedResourceError)
_DIAL_SECONDS = 15
_CLOSE_SECONDS = 3
_GRACE_SECONDS = 0.5


@dataclass(frozen=True)
class Contact:
    """An address, the libp2p peer that it vouches for, and where that peer listens."""

    address: str
    peer: ID
    places: tuple[str, ...]

    @classmethod
    def from_card(cls, card: Signed[Card], domain: Domain) -> Self:
        return cls._parse(card.signer(domain), card.message.peer, card.message.addresses)

    @classmethod
    def from_verifier(cls, verifier: Verifier) -> Self:
        place, _, peer = verifier.peer.rpartition("/p2p/")
        return cls._parse(verifier.address, peer, (place,))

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
async def open_host(secret: bytes, listen: str | None) -> AsyncIterator[IHost]:
    """With no `listen`, it only dials."""
    # libp2p logs errors whenever a peer leaves. Whatever matters reaches us as an exception.
    logging.getLogger("libp2p").setLevel(logging.CRITICAL)
    identity = _identity(secret)
    host = new_host(
        key_pair=identity,
        # The default also accepts plaintext.
        sec_opt={NOISE: NoiseTransport(identity, x25519.create_new_key_pair().private_key)},
        muxer_opt={TProtocol(YAMUX): Yamux},
        disable_identify_address_discovery=True,
    )
    async with host.run([Multiaddr(listen)] if listen else []):
        if listen and not host.get_addrs():
            raise TensorbidError(f"Cannot listen on {listen}. Choose another address or port.")
        # It would keep dialling whatever addresses peers have mentioned.
        await _swarm(host).auto_connector.stop()
        _swarm(host).register_notifee(StaleLinks())
        try:
            yield host
        finally:
            with shielded(_CLOSE_SECONDS):
                await close_links(host.get_network().get_connections())


def _swarm(host: IHost) -> Swarm:
    return cast(Swarm, host.get_network())


def listening_places(host: IHost) -> tuple[str, ...]:
    return tuple(str(address).partition("/p2p/")[0] for address in host.get_addrs())


def open_links(host: IHost, contact: Contact) -> list[INetConn]:
    return [link for link in host.get_network().get_connections(contact.peer) if not link.is_closed]


def is_connected(host: IHost, contact: Contact) -> bool:
    return bool(open_links(host, contact))


async def dial(host: IHost, contact: Contact) -> None:
    if is_connected(host, contact):
        return
    # One failed dial would block redials for a minute.
    _swarm(host).unblock_peer(contact.peer)
    try:
        places = [Multiaddr(place) for place in contact.places if re.match(TCP_ADDRESS, place)]
        # Only one known address is tried, so a restarted peer's old one must go.
        host.get_peerstore().clear_addrs(contact.peer)
        with trio.fail_after(_DIAL_SECONDS):
            await host.connect(PeerInfo(contact.peer, places))
    except (*NETWORK_ERRORS, MultiaddrError, trio.TooSlowError):
        raise PeerError(f"cannot reach {contact.address}") from None


async def open_stream(host: IHost, contact: Contact, protocol: TProtocol) -> INetStream:
    """Opening takes writes, and cancelling one breaks the connection. So it gets time to finish."""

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
        raise PeerError(f"cannot open a stream to {contact.address}")
    return opened[0]


async def abandon(stream: INetStream) -> None:
    with shielded(1), suppress(*NETWORK_ERRORS):
        await stream.reset()
