"""The roster says which peers a node deals with, and which addresses it will dial."""

import socket
from collections.abc import Iterable

import trio
from libp2p.peer.id import ID

from market.settings.network import MAX_MEMBERS, Network, Verifier
from node.net.places import Place, Scope, scope_of, split_peer

_MAX_IPS = 2


class Roster:
    """Addresses come from strangers, so a node dials none that is more local than its network.

    On the open internet that rules out its LAN and its own machine.
    """

    def __init__(self) -> None:
        self._nearest = Scope.WORLD
        self._named: set[Place | None] = set()
        self._is_private = False
        self._named_peers: set[str] = set()
        self._members: dict[ID, None] = {}

    def follow(self, network: Network, former: Iterable[Verifier] = ()) -> None:
        for peer in (*network.bootstrap, *(each.peer for each in (*network.verifiers, *former))):
            places, name = split_peer(peer)
            self._named_peers.add(name)
            self._named.update(map(Place.parse, places))
        for place in filter(None, self._named):
            self.widen(scope_of(place.host))
        if network.members:
            self._is_private = True
            self.widen(Scope.LAN)

    def widen(self, scope: Scope) -> None:
        self._nearest = min(self._nearest, scope or Scope.WORLD)

    def may_dial(self, text: str) -> bool:
        """Return whether a place may be dialled. A DNS name passes until `resolve` judges it."""
        place = Place.parse(text)
        return place is not None and (place.is_name or self._allows(place, place.host))

    async def resolve(self, place: Place) -> list[str]:
        """Return those IP addresses of the place that may be dialled."""
        ips = [place.host]
        if place.is_name:
            try:
                found = await trio.socket.getaddrinfo(
                    place.host, place.port, place.family, socket.SOCK_STREAM
                )
            except (OSError, ValueError):
                return []
            ips = [str(each[4][0]) for each in found]
        if place in self._named:
            for ip in ips:
                self.widen(scope_of(ip))
        return [ip for ip in ips if self._allows(place, ip)][:_MAX_IPS]

    def admits(self, peer: ID) -> bool:
        return not self._is_private or peer in self._members or self.names(peer)

    def names(self, peer: ID) -> bool:
        """Return whether the network names the peer as a verifier or a bootstrap peer."""
        return str(peer) in self._named_peers

    def enrol(self, peer: ID) -> None:
        """Admit a member's peer. A poster is a new peer for each job, so the oldest are dropped."""
        self._members.pop(peer, None)
        self._members[peer] = None
        if len(self._members) > 2 * MAX_MEMBERS:
            del self._members[next(iter(self._members))]

    def _allows(self, place: Place, ip: str) -> bool:
        return place in self._named or scope_of(ip) >= self._nearest
