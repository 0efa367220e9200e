"""This module finds out whether others can reach a node, and how."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from eth_account.signers.local import LocalAccount

from ledger.keys import derive_secret
from market.base.errors import PeerError
from market.protocol.wire import RefusedError
from market.settings.network import Network
from node.net import circuits
from node.net.dialback import DIAL_BACK, KNOCK_SECONDS, Knock
from node.net.host import Contact, peer_id
from node.net.overlay import NODE_IDENTITY, Overlay, open_visit
from node.net.places import Place, Scope, expand_wildcard, scope_of, split_peer
from node.net.presence import Presence
from node.system.waiting import each

_OUTBOUND_ONLY = "It needs only outbound connections, so no port has to be opened."


@dataclass(frozen=True)
class Reachability:
    kind: Literal["direct", "relayed", "isolated"]
    summary: str
    tried: tuple[str, ...]


async def probe_reachability(
    network: Network, key: LocalAccount, listen: str, presence: Presence, running: str | None = None
) -> Reachability:
    """Test the node's links. `running` is the multiaddr of a live node, which is not disturbed."""
    visiting = replace(presence, relay=False)
    async with open_visit(key, network, visiting, None if running else listen) as overlay:
        host = overlay.peers.host
        peer, places = str(host.get_id()), overlay.places
        if running:
            bound, peer = split_peer(running)
            place, wanted = Place.parse(bound[0]), Place.parse(listen)
            if place and wanted and not presence.announce:
                actual = place if wanted.is_name else replace(wanted, port=place.port)
                places = expand_wildcard(actual)
        probe = _PeerProbe(overlay, peer, [place for place in map(Place.parse, places) if place])
        own = peer_id(derive_secret(key, NODE_IDENTITY))
        others = [contact for contact in overlay.named_peers.values() if contact.peer != own]
        await each(partial(probe.try_peer, contact) for contact in others)
        return probe.conclude(is_alone=not others)


class _PeerProbe:
    def __init__(self, overlay: Overlay, peer: str, places: list[Place]) -> None:
        self._overlay = overlay
        self._peer = peer
        self._places = places
        self._tried: list[str] = []
        self._answers = self._slots = 0
        self._refusal: str | None = None
        self._open: Place | None = None

    async def try_peer(self, contact: Contact) -> None:
        host, hub = self._overlay.peers.host, replace(contact, is_hub=True)
        try:
            entry = await self._overlay.meet(contact)
        except PeerError as error:
            self._refusal = str(error) if isinstance(error, RefusedError) else self._refusal
            self._tried.append(f"{contact.address}: {str(error).replace(contact.address, 'it')}")
            return
        if entry:
            self._answers += 1
            findings = ["answers" if entry.serves else "answers, but does not relay"]
        else:
            findings = ["is not a node of this network"]
        try:
            if entry is None or entry.serves:
                slot = await circuits.reserve(host, hub)
                self._slots += 1
                findings.append(f"relays for this node{', with limits' if slot.is_limited else ''}")
            if entry and entry.serves:
                for port in sorted({place.port for place in self._places}):
                    findings.append(await self._knock(hub, port))
        except PeerError as error:
            findings.append(str(error))
        self._tried.append(f"{contact.address}: {'; '.join(findings)}")

    def conclude(self, *, is_alone: bool) -> Reachability:
        tried, found = tuple(sorted(self._tried)), self._open
        names = (place.is_name or place.host == found.host for place in self._places if found)
        if found and any(names):
            return Reachability("direct", f"Peers can dial this node at {found}.", tried)
        if self._slots and self._answers:
            how = f"Peers reach this node through {self._slots} of the network's relays."
            return Reachability("relayed", f"{how} {_OUTBOUND_ONLY} {self._advise()}", tried)
        if is_alone and any(place.is_name or scope_of(place.host) for place in self._places):
            where = f"It is the network's only named peer, and waits at {self._places[0]}."
            return Reachability("direct", f"{where} No other can try that address.", tried)
        if self._refusal:
            return Reachability("isolated", f"The network refuses: {self._refusal}.", tried)
        if self._answers:
            summary = "No peer relays for this node. Have one set relay = true, or add a relay."
            return Reachability("isolated", summary, tried)
        summary = (
            "No bootstrap peer or verifier answers. Check this machine's connection, that its "
            "firewall lets TCP out, and the peers in network.toml."
        )
        return Reachability("isolated", summary, tried)

    async def _knock(self, relay: Contact, port: int) -> str:
        knock = Knock(peer=self._peer, port=port)
        knocked = await self._overlay.peers.call(relay, DIAL_BACK, knock, 3 * KNOCK_SECONDS)
        place = Place.of_ip(knocked.ip, port)
        self._open = place if knocked.is_open else self._open
        return f"{'can' if knocked.is_open else 'cannot'} dial it at {place}"

    def _advise(self) -> str:
        if self._open:
            return f'Its port is open, though. Set announce = "{self._open}" to be dialled there.'
        if all(scope_of(place.host) == Scope.MACHINE for place in self._places):
            return 'To be dialled directly, set listen = "/ip4/0.0.0.0/tcp/PORT" and open PORT.'
        return f"To be dialled directly, open or forward TCP port {self._places[0].port}."
