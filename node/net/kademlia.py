"""A node of the DHT holds signed entries, a routing table, and the records of other peers."""

import heapq
import time
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Self

from libp2p.crypto.keys import KeyType, PrivateKey
from libp2p.peer.id import ID
from pydantic import StringConstraints

from market.base.blobs import digest_of
from market.base.errors import PeerError
from market.base.record import Digest, Record
from market.protocol.messages import Card
from market.protocol.signing import Domain, Signed, Uint64
from node.net.host import Contact

BUCKET_SIZE = 8
"""This is Kademlia's k, which is also how many servers keep each record."""
RECORD_SECONDS = 1800
MAX_RECORDS = 8192
MAX_RECORDS_A_KEY = 32
MAX_RECORDS_A_PEER = 64


class PeerEntry(Record):
    """An entry locates a peer. Anyone can sign a card that names a peer, so the peer signs too."""

    card: Signed[Card]
    serves: bool
    """A server answers the DHT's queries and acts as a relay."""
    issued: Uint64
    signature: Annotated[str, StringConstraints(pattern=r"^([0-9a-f]{128})?$")] = ""

    @classmethod
    def issue(cls, card: Signed[Card], key: PrivateKey, domain: Domain, *, serves: bool) -> Self:
        entry = cls(card=card, serves=serves, issued=time.time_ns())
        return entry.model_copy(update={"signature": key.sign(_signed_part(entry, domain)).hex()})


def _signed_part(entry: PeerEntry, domain: Domain) -> bytes:
    unsigned = entry.model_copy(update={"signature": ""})
    return f"tensorbid entry {domain.chain_id} {domain.market} ".encode() + unsigned.encode()


@lru_cache(maxsize=512)
def author_of(entry: PeerEntry, domain: Domain) -> Contact:
    contact = Contact.from_card(entry.card, domain)
    key, signature = contact.peer.extract_public_key(), bytes.fromhex(entry.signature)
    is_usable = key is not None and key.get_type() == KeyType.Ed25519 and signature
    if not (key and is_usable and key.verify(_signed_part(entry, domain), signature)):
        raise PeerError("the entry is not signed by its peer")
    return contact


def key_of(peer: ID) -> Digest:
    return digest_of(b"peer " + peer.to_bytes())


def key_of_job(job: Digest) -> Digest:
    return digest_of(f"job {job}".encode())


def distance(peer: ID, key: Digest) -> int:
    return int(key_of(peer), 16) ^ int(key, 16)


class RoutingTable:
    """The table holds the known servers, up to `BUCKET_SIZE` at each distance from this node.

    A server that answers is never evicted, so a flood of new peers cannot take over the table. One
    that fails stays until its room is needed, since the fault may lie with this node's own link.
    """

    def __init__(self, own: ID) -> None:
        self.entries: dict[ID, PeerEntry] = {}
        self.failed: set[ID] = set()
        self._own = key_of(own)
        self._buckets: dict[int, dict[ID, Contact]] = {}

    def add(self, server: Contact, entry: PeerEntry) -> None:
        depth = distance(server.peer, self._own).bit_length()
        bucket = self._buckets.setdefault(depth, {})
        if server.peer not in bucket and len(bucket) >= BUCKET_SIZE:
            if (dead := next((peer for peer in bucket if peer in self.failed), None)) is None:
                return
            del bucket[dead], self.entries[dead]
            self.failed.remove(dead)
        if depth and entry.issued >= self.entries.get(server.peer, entry).issued:
            bucket[server.peer], self.entries[server.peer] = replace(server, is_hub=True), entry
        self.failed.discard(server.peer)

    def note_failure(self, peer: ID) -> None:
        if peer in self.entries:
            self.failed.add(peer)

    def closest(self, key: Digest, *, failed: bool = False) -> list[Contact]:
        known = (server for bucket in self._buckets.values() for server in bucket.values())
        servers = (server for server in known if (server.peer in self.failed) == failed)
        return heapq.nsmallest(BUCKET_SIZE, servers, lambda server: distance(server.peer, key))


class RecordStore:
    """When the store is full, the records that came first stay for as long as they are renewed."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Digest, ID], tuple[float, PeerEntry]] = {}

    def put(self, key: Digest, peer: ID, entry: PeerEntry, now: float) -> None:
        if (key, peer) not in self._kept:
            self._kept = {name: kept for name, kept in self._kept.items() if kept[0] > now}
            if (
                len(self._kept) >= MAX_RECORDS
                or sum(other == key for other, _ in self._kept) >= MAX_RECORDS_A_KEY
                or sum(other == peer for _, other in self._kept) >= MAX_RECORDS_A_PEER
            ):
                raise PeerError("this node keeps no more records")
        self._kept[key, peer] = now + RECORD_SECONDS, entry

    def get(self, key: Digest, now: float) -> list[PeerEntry]:
        kept = self._kept.items()
        return [entry for (other, _), (expiry, entry) in kept if other == key and expiry > now]
