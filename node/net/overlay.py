"""The overlay keeps a node linked to the verifiers, reachable through relays, and in the DHT."""

import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

import trio
from eth_account.signers.local import LocalAccount
from libp2p.peer.id import ID

from ledger.keys import derive_secret
from market.base.errors import InputError, PeerError
from market.base.record import Digest
from market.protocol.wire import RefusedError
from market.settings.network import Network, Verifier
from node.net import circuits
from node.net.dht import Dht
from node.net.dialback import DIAL_BACK, dial_back
from node.net.host import Contact, Race, dial, open_host, peer_id
from node.net.kademlia import RECORD_SECONDS, PeerEntry, key_of
from node.net.links import Link
from node.net.memory import Memory
from node.net.peers import Peers, not_a_member
from node.net.pipe import UnreachableError
from node.net.places import MAX_DIRECT_PLACES, Scope, relay_of, split_peer
from node.net.presence import Presence
from node.net.reservations import SLOT_SECONDS, UnusableRelayError
from node.net.swarm import close_links
from node.system.waiting import Signal

log = logging.getLogger(__name__)

NODE_IDENTITY = "libp2p"
LEAST_RELAYS = 2
_RELAYS_IN_CARD = 4
_MAX_SEEDS = 64
_RELAY_HEAD_START_SECONDS = 1
_MISSED_SECONDS = 30
_REFUSED_SECONDS = 30
_TIDY_SECONDS = 10
_SETTLING_SECONDS = 3
"""Publishing waits this long, so that it is not in the way of a job's start."""


class Overlay:
    def __init__(self, peers: Peers, presence: Presence) -> None:
        """The node can dial at once. Others can reach it once `run` has started."""
        host, network = peers.host, peers.network
        self.peers = peers
        self.trouble: str | None = None
        self.named_peers = _named_peers(peers)
        """These are the bootstrap peers, the verifiers, and the former ones that have work left."""
        self._renamed = Signal()
        self.dht = Dht(peers, self.named_peers.values(), serves=presence.relay)
        self._host = host
        self._presence = presence
        self._uses_mdns = network.mdns if presence.mdns is None else presence.mdns
        self._memory = Memory(presence.folder, network.domain) if presence.folder else None
        self._slots: dict[ID, circuits.Slot] = {}
        """These are the slots that relays hold for this node."""
        self._spares: set[ID] = set()
        self._met = Signal()
        self._meetings = 0
        if self._uses_mdns:
            host.roster.widen(Scope.LAN)
        if presence.relay:
            circuits.Relay(host, self.places)
            peers.handle(DIAL_BACK, partial(dial_back, host))
        circuits.accept_circuits(host)
        host.detour = self._detour
        for entry in self._memory.recall() if self._memory else ():
            self.dht.learn(entry)
        self._update_card()

    @property
    def relay_count(self) -> int:
        return len(self._slots)

    @property
    def places(self) -> tuple[str, ...]:
        return (self._presence.announce or self._host.listening)[:MAX_DIRECT_PLACES]

    def follow(self, network: Network, former: Sequence[Verifier] = ()) -> None:
        """Link to the network's verifiers and to these former ones, and to no others."""
        self.peers.follow(network, former)
        gone, self.named_peers = self.named_peers, _named_peers(self.peers, former)
        for peer in gone.keys() - self.named_peers.keys():
            self.dht.seeds.pop(peer, None)
        self.dht.add_seeds(self.named_peers.values())
        self._update_card()
        self._host.changes.notify()
        self._renamed.notify()

    async def run_for_each(
        self, contacts: Callable[[], Iterable[Contact]], run: Callable[[Contact], Awaitable[None]]
    ) -> None:
        """Keep one task for each of the contacts, which may change whenever the named peers do."""
        scopes: dict[tuple[Contact, tuple[str, ...]], trio.CancelScope] = {}

        async def run_in(scope: trio.CancelScope, contact: Contact) -> None:
            with scope:
                await run(contact)

        async with trio.open_nursery() as nursery:
            while True:
                wanted = [(contact, contact.places) for contact in contacts()]
                for gone in scopes.keys() - wanted:
                    scopes.pop(gone).cancel()
                for new in (each for each in wanted if each not in scopes):
                    scopes[new] = trio.CancelScope()
                    nursery.start_soon(run_in, scopes[new], new[0])
                await self._renamed.changed()

    async def run(self) -> None:
        def named() -> Iterable[Contact]:
            return self.named_peers.values()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.run_for_each, named, self._keep_linked)
            nursery.start_soon(self.search_lan)
            nursery.start_soon(self._keep_published)
            while True:
                await trio.sleep(_TIDY_SECONDS)
                await self.peers.tidy()
                await self._drop_unused_links()
                for spare in self._choose_spares():
                    self._spares.add(spare.peer)
                    nursery.start_soon(self._use_spare_relay, spare)

    async def search_lan(self) -> None:
        def found(hub: Contact) -> None:
            if len(self.dht.seeds) < _MAX_SEEDS and hub.peer != self._host.get_id():
                self.dht.seeds[hub.peer] = hub
                self._note_meeting()

        if self._uses_mdns:
            from node.net.mdns import search_lan

            own = Contact("", self._host.get_id(), self.places) if self._presence.relay else None
            await search_lan(self.peers.network.domain, own, found)

    async def keep_holding(self, job: Digest) -> None:
        """Keep telling the DHT that this node holds the job's blobs, until cancelled."""
        await trio.sleep(_SETTLING_SECONDS)
        while True:
            await self.dht.publish(job)
            await trio.sleep(RECORD_SECONDS / 3)

    async def meet(self, peer: Contact) -> PeerEntry | None:
        """Return the peer's entry, or None for a bootstrap peer that is a plain libp2p host."""
        await dial(self._host, peer)
        links, named = self._host.connections(peer.peer), self.named_peers.get(peer.peer)
        try:
            return await self.dht.meet(replace(peer, is_hub=True))
        except UnreachableError:
            if named and named.is_hub and self._host.connections(peer.peer) == links:
                return None
            raise

    def _held_relays(self) -> list[Contact]:
        """Return the relays that hold a slot: unlimited ones first, and then the network's own."""
        peers = [peer for peer in self.named_peers | self._slots if peer in self._slots]
        slots = sorted((self._slots[peer] for peer in peers), key=lambda slot: slot.is_limited)
        return [slot.relay for slot in slots]

    def _update_card(self) -> None:
        """List the relays that hold a slot or, until one does, those that are about to be asked."""
        relays = (self._held_relays() or list(self.named_peers.values()))[:_RELAYS_IN_CARD]
        roster = self._host.roster
        circuit = "{}/p2p/{}/p2p-circuit".format
        relayed = (circuit(next(filter(roster.may_dial, r.places), ""), r.peer) for r in relays)
        self.peers.announce((*self.places, *relayed))

    async def _detour(self, race: Race) -> None:
        peer = race.contact.peer
        if self._uses_mdns:
            with trio.move_on_after(_SETTLING_SECONDS):
                await self._met.until(lambda: self.dht.seeds)
        if entry := self.dht.table.entries.get(peer):
            await race.enter_places(entry.card.message.addresses)
        await self._enter_circuits(race, self._relays_in(race.contact.places))
        if latest := await self.dht.find_peer(peer):
            await race.enter_places(latest.places)
            await self._enter_circuits(race, self._relays_in(latest.places))
        if seed := self.dht.seeds.get(peer):
            await race.enter_places(seed.places)
        if not self._host.roster.names(peer):
            await self._enter_circuits(race, self._held_relays())

    def _relays_in(self, places: Iterable[str]) -> list[Contact]:
        relays = []
        for multiaddr in filter(None, map(relay_of, places)):
            relay = Contact.from_hub(multiaddr)
            if entry := self.dht.table.entries.get(relay.peer):
                relay = replace(relay, places=(*relay.places, *entry.card.message.addresses))
            relays.append(relay)
        return relays

    async def _enter_circuits(self, race: Race, relays: Iterable[Contact]) -> None:
        host, peer = self._host, race.contact.peer

        async def connect(relay: Contact) -> Link:
            if self.peers.network.members and relay.peer not in self._slots:
                await self.meet(relay)
            return await circuits.connect(host, relay, peer)

        others = [relay for relay in relays if relay.peer not in (peer, host.get_id())]
        for relay in sorted(others, key=lambda r: not host.connections(r.peer))[:_RELAYS_IN_CARD]:
            hub = replace(relay, is_hub=True)
            await race.enter(str(hub.peer), partial(connect, hub), _RELAY_HEAD_START_SECONDS)

    async def _keep_linked(self, contact: Contact) -> None:
        """Stay linked. Verifiers carry gossip, and reach a node best over its own connection."""
        poll = self.peers.network.timing.poll
        last_seen, is_missed = trio.current_time(), False
        while True:
            try:
                await self._hold_link(contact)
                last_seen, is_missed = trio.current_time(), False
            except RefusedError as refusal:
                self._note_trouble(f"{contact.address} turns this node away: {refusal}.")
                await trio.sleep(_REFUSED_SECONDS)
            except PeerError as error:
                if not is_missed and trio.current_time() > last_seen + _MISSED_SECONDS:
                    is_missed = True
                    log.warning("A verifier or relay is down, and will be tried again: %s.", error)
            await trio.sleep(poll * (5 if is_missed else 1))

    async def _use_spare_relay(self, spare: Contact) -> None:
        with suppress(PeerError):
            await self._hold_link(spare)
        self._spares.remove(spare.peer)

    async def _hold_link(self, peer: Contact) -> None:
        """Hold a slot at the peer if it relays, and return when the link to it changes."""
        host = self._host
        await dial(host, peer)
        links, hub = host.connections(peer.peer), replace(peer, is_hub=True)
        try:
            while host.connections(peer.peer) == links:
                if entry := await self.meet(hub):
                    self._note_trouble(None)
                elif peer.peer not in self._slots:
                    log.warning(
                        "%s is not a node of this network, and can only relay.", hub.address
                    )
                pause = SLOT_SECONDS / 2
                if (entry is None or entry.serves) and host.seen_at(peer.peer):
                    pause = await self._renew_slot(hub)
                self._note_meeting()
                with trio.move_on_after(pause):
                    await host.changes.until(lambda: host.connections(peer.peer) != links)
        finally:
            if self._slots.pop(peer.peer, None):
                self._note_meeting()

    async def _renew_slot(self, relay: Contact) -> float:
        """Ask for a slot, and return the seconds after which to ask again."""
        try:
            self._slots[relay.peer] = slot = await circuits.reserve(self._host, relay)
        except UnusableRelayError as error:
            log.warning("%s is not used as a relay: %s.", relay.address, error)
            pause = SLOT_SECONDS / 2
        except PeerError:
            pause = _REFUSED_SECONDS
        else:
            return slot.seconds / 2
        self._slots.pop(relay.peer, None)
        return pause

    def _note_meeting(self) -> None:
        self._update_card()
        self._meetings += 1
        self._met.notify()

    def _note_trouble(self, trouble: str | None) -> None:
        if trouble and trouble != self.trouble:
            log.warning("%s", trouble)
        self.trouble = trouble

    def _choose_spares(self) -> list[Contact]:
        """Return further relays from the DHT, if the network's own are too few."""
        wanted = LEAST_RELAYS - len(self._slots.keys() | self._spares)
        taken = self.named_peers.keys() | self._spares
        servers = self.dht.table.closest(key_of(self._host.get_id()))
        return [server for server in servers if server.peer not in taken][: max(wanted, 0)]

    async def _keep_published(self) -> None:
        """Publish again after each new link, since a server that restarts loses its records."""
        is_awaited = self._presence.relay or self._host.roster.names(self._host.get_id())
        table, published = self.dht.table, 0
        while True:
            with trio.move_on_after(RECORD_SECONDS / 3):
                await self._met.until(lambda: self._meetings > published)  # noqa: B023
            if not is_awaited:
                await trio.sleep(_SETTLING_SECONDS)
            published = self._meetings
            await self.dht.publish()
            if self._memory:
                servers = sorted(table.entries, key=table.failed.__contains__)
                await self._memory.save(table.entries[peer] for peer in servers)

    async def _drop_unused_links(self) -> None:
        """Close the idle links that were dialled only to query the DHT."""
        asked = self.dht.asked - self.named_peers.keys() - self._spares
        idle = {peer for peer in asked if self._host.is_idle(peer)}
        self.dht.asked = asked - idle
        await close_links(link for peer in idle for link in self._host.connections(peer))


def _named_peers(peers: Peers, former: Sequence[Verifier] = ()) -> dict[ID, Contact]:
    hubs = {hub.peer: hub for hub in map(Contact.from_hub, peers.network.bootstrap)}
    contacts = (*peers.committee, *map(Contact.from_verifier, former))
    verifiers = {each.peer: each for each in contacts if each.peer not in hubs}
    # Bootstrap peers relay first, to spare the verifiers, but a card always has room for both.
    named = dict(list(hubs.items())[:LEAST_RELAYS]) | verifiers | hubs
    named.pop(peers.host.get_id(), None)
    return named


@asynccontextmanager
async def open_overlay(
    key: LocalAccount,
    network: Network,
    listen: str | None,
    presence: Presence,
    identity: str = NODE_IDENTITY,
    former: Sequence[Verifier] = (),
) -> AsyncIterator[Overlay]:
    """Join the network, and wait for no peer. `identity` tells apart one key's several peers."""
    secret = derive_secret(key, identity)
    named = (*network.bootstrap, *(verifier.peer for verifier in former))
    is_named = str(peer_id(secret)) in (split_peer(peer)[1] for peer in named)
    if not network.admits(key.address) and not is_named:
        raise InputError(f"{not_a_member(key.address)}.")
    async with (
        open_host(secret, listen, presence.bandwidth) as host,
        trio.open_nursery() as nursery,
    ):
        overlay = Overlay(Peers(host, key, network), presence)
        overlay.follow(network, former)
        nursery.start_soon(overlay.run)
        yield overlay
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def open_visit(
    key: LocalAccount, network: Network, presence: Presence | None = None, listen: str | None = None
) -> AsyncIterator[Overlay]:
    """Run a temporary peer, which calls others but keeps no links and publishes nothing."""
    async with open_host(secrets.token_bytes(32), listen) as host, trio.open_nursery() as nursery:
        overlay = Overlay(Peers(host, key, network), presence or Presence())
        nursery.start_soon(overlay.search_lan)
        yield overlay
        nursery.cancel_scope.cancel()
