"""Gives posters, miners and verifiers what they all run on: chain, peers, workers and blobs."""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import trio
from eth_account.signers.local import LocalAccount

from ledger.books import BooksError
from ledger.chain.client import ChainError, RevertedError
from ledger.keys import derive_secret
from market.base.errors import PeerError
from market.base.files import WriteError
from market.base.record import Digest
from market.protocol.lease import Lease, Party
from market.protocol.messages import Terms
from market.protocol.spec import Posting
from market.protocol.wire import BlobName
from market.settings.network import Network
from node.blobs.cache import BlobCache
from node.blobs.hub import Hub
from node.blobs.job_blobs import JobBlobs
from node.blobs.store import BlobStore
from node.blobs.transfer import serve_blobs
from node.net.gossip import Gossip, open_gossip
from node.net.host import Contact, peer_id
from node.net.overlay import NODE_IDENTITY, Overlay, open_overlay
from node.net.presence import Presence
from node.runtime.connection import Connection
from node.runtime.job_computer import JobComputer
from node.runtime.standing import announce_standing
from node.runtime.watch import ChainWatch
from node.system.waiting import blocking
from node.worker.client import Worker
from node.worker.pool import Workers

log = logging.getLogger(__name__)

_POLLS_BEFORE_RETRY = 30


@dataclass
class NodeContext:
    connection: Connection
    watch: ChainWatch
    overlay: Overlay
    gossip: Gossip
    workers: Workers
    nursery: trio.Nursery
    cache: BlobCache | None
    hub: Hub | None = None
    other_stores: dict[Digest, Callable[[Contact, BlobName], BlobStore]] = field(
        default_factory=dict
    )
    """Each of these gives the blobs that are asked for under a name that is no job's id."""
    _jobs: dict[Digest, JobComputer] = field(default_factory=dict)
    _unsettled: dict[Digest, str] = field(default_factory=dict)
    _holding: dict[Digest, trio.CancelScope] = field(default_factory=dict)
    _users: Counter[Digest] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.address: str = self.connection.key.address
        self.key = self.connection.key
        self.books = self.connection.books
        self.account = self.connection.account
        self.domain = self.connection.network.domain
        self.peers = self.overlay.peers
        serve_blobs(self.peers, self._store_for)

    @property
    def network(self) -> Network:
        """Return the network with its present verifiers. Ask again after any wait."""
        return self.peers.network

    def committee(self, terms: Terms) -> list[Contact]:
        """Return those of the job's other verifiers that this node knows how to reach."""
        known = self.peers.verifiers
        return [known[each] for each in terms.committee if each in known and each != self.address]

    def party(self, lease: Lease) -> Party:
        verifiers = tuple(each.address for each in self.committee(lease.terms))
        poll, fee = (
            self.network.timing.poll,
            0 if lease.terms.is_free else self.network.closing_cost,
        )
        return Party(self.key, self.address, self.domain, verifiers, poll, fee)

    @property
    def trouble(self) -> str | None:
        """Return what the operator has to fix, if anything."""
        stuck = (why for lease, why in self._unsettled.items() if lease in self.watch.open_leases)
        return self.watch.trouble or self.overlay.trouble or next(stuck, None)

    async def settle(self, lease: Lease, transact: Callable[..., object], *proof: object) -> None:
        """Try a transaction on a lease once. Another party may have closed the lease first."""
        try:
            await blocking(transact, lease, *proof)
            self._unsettled.pop(lease.id, None)
        except (ChainError, BooksError, WriteError) as error:
            is_beaten = isinstance(error, RevertedError) and error.name == "LeaseNotOpen"
            if not is_beaten and lease.id not in self._unsettled:
                log.error("Cannot settle lease %.10s: %s", lease.id, error)
                self._unsettled[lease.id] = str(error)
        await self.watch.refresh()

    async def attend(
        self, serves: Callable[[Lease], bool], hold: Callable[[Lease], Awaitable[None]]
    ) -> None:
        """Run `hold` once for each open lease that this node serves, old ones included."""
        held: set[Digest] = set()

        async def guarded(lease: Lease) -> None:
            try:
                await hold(lease)
            except Exception:
                # One stranger's job must not take down a node that holds other people's work.
                log.exception("Work on lease %.10s failed, and will be retried.", lease.id)
                await trio.sleep(_POLLS_BEFORE_RETRY * self.network.timing.poll)
            held.remove(lease.id)

        while True:
            for lease in self.watch.open_leases.values():
                if lease.id not in held and serves(lease):
                    held.add(lease.id)
                    self.nursery.start_soon(guarded, lease)
            await self.watch.signal.changed()

    async def store_posting(self, job: Digest, posting: Posting) -> Contact:
        """Validate and store a job's posting, and return its poster."""
        posting.validate_for(job, self.domain)
        if not self.peers.verifiers.keys() >= set(posting.terms.committee):
            raise PeerError("the job names a verifier that this node does not trust")
        poster = Contact.from_card(posting.card, self.domain)
        await blocking(self.books.store_posting, job, posting)
        return poster

    @contextmanager
    def join_job(
        self, posting: Posting, folder: Path, worker: Worker | None = None
    ) -> Iterator[JobComputer]:
        """Share a job's blobs among its leases. They go with the last, but outlive a shutdown."""
        job = posting.terms.digest(self.domain)
        if job not in self._jobs:
            holders = partial(self._holders, job, posting.terms)
            store = BlobStore(folder)
            blobs = JobBlobs(job, posting, store, self.peers, self.cache, holders, self.hub)
            self._jobs[job] = JobComputer(blobs, worker or self.workers.first.worker)
            self._holding[job] = trio.CancelScope()
            self.nursery.start_soon(self._keep_holding, job, self._holding[job])
        computer = self._jobs[job]
        self._users[job] += 1
        try:
            yield computer
        finally:
            self._users[job] -= 1
            if not self._users[job]:
                del self._users[job], self._jobs[job]
                self._holding.pop(job).cancel()
        if job not in self._jobs:
            computer.blobs.store.remove()

    async def _keep_holding(self, job: Digest, scope: trio.CancelScope) -> None:
        with scope:
            await self.overlay.keep_holding(job)

    async def _holders(self, job: Digest, terms: Terms) -> list[Contact]:
        """Anyone can claim to hold a job's blobs, but only its parties are asked for them."""
        holders = await self.overlay.dht.holders(job)
        return [holder for holder in holders if self._takes_part(holder, job, terms)]

    async def _store_for(self, caller: Contact, name: BlobName) -> BlobStore:
        if other := self.other_stores.get(name.job):
            return other(caller, name)
        computer = self._jobs.get(name.job)
        if computer is None or name.blob in computer.blobs.access.hidden:
            raise PeerError("the blob is not here")
        blobs, terms = computer.blobs, computer.blobs.posting.terms
        if not self._takes_part(caller, name.job, terms):
            await self.watch.refresh()
        if not self._takes_part(caller, name.job, terms):
            raise PeerError("only a job's poster, hired miners and committee may read its blobs")
        if not blobs.access.allows(self.address, caller.address, name.blob):
            raise PeerError("the blob is not here, or none of your tasks reads it")
        if name.blob not in blobs.store.arriving:
            await computer.restore(name.blob)
        return blobs.store

    def _takes_part(self, caller: Contact, job: Digest, terms: Terms) -> bool:
        return caller.address in (terms.poster, *terms.committee) or any(
            (lease.bid.job, lease.bid.miner) == (job, caller.address)
            for lease in self.watch.open_leases.values()
        )


def node_peer(key: LocalAccount, listen: str) -> str:
    """Return the multiaddr at which the node with this key will be found."""
    return f"{listen}/p2p/{peer_id(derive_secret(key, NODE_IDENTITY))}"


@asynccontextmanager
async def open_context(
    connection: Connection,
    workers: Workers,
    listen: str,
    identity: str = NODE_IDENTITY,
    cache: BlobCache | None = None,
    presence: Presence | None = None,
    hub: Hub | None = None,
) -> AsyncIterator[NodeContext]:
    """Open a node's context. `identity` tells apart the peers that one key runs at once."""
    watch = ChainWatch(connection)
    await watch.refresh()
    key, (network, former) = connection.key, watch.verifiers
    async with (
        open_overlay(key, network, listen, presence or Presence(), identity, former) as overlay,
        open_gossip(overlay.peers.host, network) as gossip,
        trio.open_nursery() as nursery,
    ):
        watch.on_verifiers = overlay.follow
        nursery.start_soon(watch.run)
        if identity == NODE_IDENTITY:
            nursery.start_soon(announce_standing, connection, watch)
        yield NodeContext(connection, watch, overlay, gossip, workers, nursery, cache, hub)
        nursery.cancel_scope.cancel()
