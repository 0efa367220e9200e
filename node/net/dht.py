"""This Kademlia DHT says where a peer can be dialled, and who holds a job's blobs.

It runs over the node's own requests, which gives it their quotas and list of members. libp2p's DHT
has one fixed protocol id for all networks, and believes and dials any address that it is told.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated

import trio
from libp2p.peer.id import ID
from pydantic import Field

from market.base.errors import PeerError
from market.base.record import Digest, Record
from market.protocol.wire import Done, Method
from node.net.host import Contact
from node.net.kademlia import (
    BUCKET_SIZE,
    MAX_RECORDS_A_KEY,
    PeerEntry,
    RecordStore,
    RoutingTable,
    author_of,
    distance,
    key_of,
    key_of_job,
)
from node.net.peers import Peers
from node.system.waiting import each

QUERY_SECONDS = 5
_AT_ONCE = 3
_MAX_QUERIES = 6 * BUCKET_SIZE


class Query(Record):
    key: Digest
    server: PeerEntry | None = None
    """This is the caller's own entry, if the caller is a server too."""


class Found(Record):
    server: PeerEntry
    closer: Annotated[tuple[PeerEntry, ...], Field(max_length=BUCKET_SIZE)]
    records: Annotated[tuple[PeerEntry, ...], Field(max_length=MAX_RECORDS_A_KEY)]


class Claim(Record):
    """A claim asks a server to keep the caller's entry under its own key or under a job's."""

    entry: PeerEntry
    job: Digest | None = None


FIND = Method("find", Query, Found)
PUBLISH = Method("publish", Claim, Done)


class Dht:
    def __init__(self, peers: Peers, seeds: Iterable[Contact], *, serves: bool) -> None:
        """The `seeds` are asked when no server in the routing table answers."""
        self.seeds: dict[ID, Contact] = {}
        self.add_seeds(seeds)
        self.table = RoutingTable(peers.host.get_id())
        self.asked: set[ID] = set()
        """These servers were dialled in order to query them."""
        self._peers = peers
        self._host = peers.host
        self._domain = peers.network.domain
        self._serves = serves
        self._records = RecordStore()
        self._entry: PeerEntry | None = None
        peers.handle(FIND, self._find)
        if serves:
            peers.handle(PUBLISH, self._keep)

    def add_seeds(self, seeds: Iterable[Contact]) -> None:
        self.seeds |= {seed.peer: replace(seed, is_hub=True) for seed in seeds if seed.places}

    @property
    def entry(self) -> PeerEntry:
        if self._entry is None or self._entry.card != self._peers.card:
            key = self._host.get_private_key()
            self._entry = PeerEntry.issue(self._peers.card, key, self._domain, serves=self._serves)
        return self._entry

    def learn(self, entry: PeerEntry) -> None:
        with suppress(PeerError):
            if self._is_server(entry, server := self._author(entry)):
                self.table.add(server, entry)

    async def meet(self, peer: Contact) -> PeerEntry:
        """Return the entry of a peer, server or not, which learns that this node is a member."""
        return (await self._ask(peer, key_of(self._host.get_id()))).server

    async def publish(self, job: Digest | None = None) -> None:
        """Publish this node's addresses or, given a `job`, that this node holds its blobs."""
        claim, own = Claim(entry=self.entry, job=job), self._host.get_id()
        key = key_of_job(job) if job else key_of(own)
        if self._serves:
            with suppress(PeerError):
                self._records.put(key, own, self.entry, trio.current_time())
        servers, _ = await self._walk(key)
        await each(partial(self._peers.call, s, PUBLISH, claim, QUERY_SECONDS) for s in servers)

    async def find_peer(self, peer: ID) -> Contact | None:
        _, found = await self._walk(key_of(peer), wanted=peer)
        return self._author(found[peer]) if peer in found else None

    async def holders(self, job: Digest) -> list[Contact]:
        _, found = await self._walk(key_of_job(job))
        return [self._author(entry) for peer, entry in found.items() if peer != self._host.get_id()]

    async def _walk(
        self, key: Digest, wanted: ID | None = None
    ) -> tuple[list[Contact], dict[ID, PeerEntry]]:
        """Return the servers closest to the key, and each peer's newest record under it."""
        known = {server.peer: server for server in self.table.closest(key)}
        last_resort = {s.peer: s for s in self.table.closest(key, failed=True)} | self.seeds
        asked, answered = {self._host.get_id(), wanted}, set[ID]()
        found: dict[ID, PeerEntry] = {}

        def note(entry: PeerEntry) -> Contact:
            author = self._author(entry)
            if entry.issued >= found.get(author.peer, entry).issued:
                found[author.peer] = entry
            return author

        async def ask(server: Contact) -> None:
            with suppress(PeerError):
                reply = await self._ask(server, key)
                answered.add(server.peer)
                for entry in reply.closer:
                    with suppress(PeerError):
                        if self._is_server(entry, other := self._author(entry)):
                            known.setdefault(other.peer, replace(other, is_hub=True))
                            if other.peer == wanted:
                                note(entry)
                if wanted in [note(entry).peer for entry in reply.records]:
                    walking.cancel()

        def nearest() -> list[Contact]:
            hopeful = (s for peer, s in known.items() if peer in answered or peer not in asked)
            return sorted(hopeful, key=lambda server: distance(server.peer, key))[:BUCKET_SIZE]

        for entry in self._records.get(key, trio.current_time()):
            note(entry)
        with trio.CancelScope() as walking:
            while len(asked) < _MAX_QUERIES:
                batch = [server for server in nearest() if server.peer not in asked][:_AT_ONCE]
                if not batch and not answered:
                    batch = [server for peer, server in last_resort.items() if peer not in asked]
                    known |= last_resort
                if not batch:
                    break
                asked.update(server.peer for server in batch)
                await each(partial(ask, server) for server in batch)
        return [server for server in nearest() if server.peer in answered], found

    async def _ask(self, server: Contact, key: Digest) -> Found:
        query = Query(key=key, server=self.entry if self._serves else None)
        if not self._host.connections(server.peer):
            self.asked.add(server.peer)
        try:
            reply = await self._peers.call(server, FIND, query, QUERY_SECONDS)
            self._validate_own(reply.server, server)
        except PeerError:
            self.table.note_failure(server.peer)
            raise
        self.learn(reply.server)
        return reply

    async def _find(self, caller: Contact, query: Query) -> Found:
        if query.server:
            self._validate_own(query.server, caller)
            self.learn(query.server)
        closer = tuple(self.table.entries[server.peer] for server in self.table.closest(query.key))
        records = tuple(self._records.get(query.key, trio.current_time()))
        return Found(server=self.entry, closer=closer, records=records)

    async def _keep(self, caller: Contact, claim: Claim) -> Done:
        self._validate_own(claim.entry, caller)
        key = key_of_job(claim.job) if claim.job else key_of(caller.peer)
        self._records.put(key, caller.peer, claim.entry, trio.current_time())
        return Done()

    def _author(self, entry: PeerEntry) -> Contact:
        if not self._peers.admit(author := author_of(entry, self._domain)):
            raise PeerError("the entry is a non-member's")
        return author

    def _validate_own(self, entry: PeerEntry, sender: Contact) -> None:
        if self._author(entry).peer != sender.peer:
            raise PeerError("the entry is another peer's")

    def _is_server(self, entry: PeerEntry, author: Contact) -> bool:
        return entry.serves and any(map(self._host.roster.may_dial, author.places))
