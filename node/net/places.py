"""A place is a multiaddr with no peer id. Its scope says from how far away it can be dialled."""

import re
import socket
from dataclasses import dataclass
from enum import IntEnum
from ipaddress import IPv6Address, ip_address
from typing import Self

import psutil

from market.settings.network import PEER_ID, TCP_PLACE

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
TCP_ADDRESS = f"^{TCP_PLACE}$"
MAX_DIRECT_PLACES = 4
"""A card has eight places, and the rest are for relays."""
_CIRCUIT = re.compile(f"(?P<relay>({TCP_PLACE})?/p2p/{PEER_ID})/p2p-circuit")


class Scope(IntEnum):
    NOWHERE = 0
    """This includes multicast, and link-local, where clouds keep their machines' secrets."""
    MACHINE = 1
    LAN = 2
    WORLD = 3


@dataclass(frozen=True)
class Place:
    kind: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = re.fullmatch(TCP_PLACE, text)
        return cls(found[1], found[2], int(found[3])) if found and int(found[3]) < 2**16 else None

    @classmethod
    def of_ip(cls, ip: str, port: int) -> Self:
        return cls("ip6" if ":" in ip else "ip4", ip, port)

    def __str__(self) -> str:
        return f"/{self.kind}/{self.host}/tcp/{self.port}"

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if self.kind.endswith("6") else socket.AF_INET

    @property
    def is_name(self) -> bool:
        return self.kind.startswith("dns")


def scope_of(text: str) -> Scope:
    try:
        ip = ip_address(text)
    except ValueError:
        return Scope.NOWHERE
    if isinstance(ip, IPv6Address) and ip.ipv4_mapped:
        ip = ip.ipv4_mapped
    if ip.is_loopback:
        return Scope.MACHINE
    if ip.is_link_local or ip.is_multicast or ip.is_unspecified or ip.is_reserved:
        return Scope.NOWHERE
    return Scope.WORLD if ip.is_global else Scope.LAN


def split_peer(peer: str) -> tuple[tuple[str, ...], str]:
    """Return a multiaddr's place, if it has one, and its peer id."""
    place, _, name = peer.rpartition("/p2p/")
    return (place,) if place else (), name


def relay_of(place: str) -> str | None:
    """Return the relay's multiaddr, if the place is a circuit."""
    found = _CIRCUIT.fullmatch(place)
    return found["relay"] if found else None


def expand_wildcard(listening: Place) -> tuple[str, ...]:
    """Replace 0.0.0.0 or :: with the machine's addresses, those with the widest scope first."""
    if not ip_address(listening.host).is_unspecified:
        return (str(listening),)
    cards = psutil.net_if_addrs().values()
    ips = [each.address for card in cards for each in card if each.family == listening.family]
    usable = sorted(filter(scope_of, ips), key=scope_of, reverse=True)[:MAX_DIRECT_PLACES]
    return tuple(str(Place.of_ip(ip, listening.port)) for ip in usable)
