"""This module decides which of a job's blobs a node fetches, keeps and lends, and for how long."""

import math
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Literal
from weakref import WeakValueDictionary

import trio

from market.base.blobs import digest_of
from market.base.errors import PeerError
from market.base.record import Digest
from market.protocol.lease import Delivery
from market.protocol.published import Published
from market.protocol.runs import own_inputs, stage_blobs
from market.protocol.spec import Posting
from market.protocol.task import Recipe, Task
from market.protocol.wire import BlobName, Traffic
from node.blobs.access import BlobAccess
from node.blobs.cache import BlobCache
from node.blobs.hub import Hub
from node.blobs.store import BlobStore
from node.blobs.transfer import fetch_blob
from node.net.host import Contact
from node.net.peers import Peers
from node.system.waiting import blocking, every

Purpose = Literal["data", "updates", "audits"]
_PARALLEL_FETCHES = 4


@dataclass(eq=False)
class JobBlobs:
    job: Digest
    posting: Posting
    store: BlobStore
    peers: Peers
    cache: BlobCache | None
    other_holders: Callable[[], Awaitable[list[Contact]]]
    """This looks up who else has the job's blobs."""
    hub: Hub | None = None

    def __post_init__(self) -> None:
        self.spec = self.posting.spec
        self.traffic = Traffic()
        self.access = BlobAccess(self.posting)
        self.recipes: dict[Digest, Recipe] = {}
        """Each recipe says how to make a blob from an earlier one, so it need not be fetched."""
        self._fetching: WeakValueDictionary[Digest, trio.Lock] = WeakValueDictionary()
        self._fetchers = trio.Semaphore(_PARALLEL_FETCHES)
        self._waited: defaultdict[str, float] = defaultdict(float)
        self._inputs = {self.spec.work, *self.spec.inputs}
        self._lasting = set(self.spec.inputs)
        """These inputs are cached, since the poster's later jobs may well read them too."""
        self._logs: set[Digest] = set()
        """These are the logs of the runs of calls whose inputs are being held."""
        self._holders: Counter[Digest] = Counter()
        self._hub_deadline = math.inf

    def learn(self, recipes: Iterable[Recipe]) -> None:
        """Store recipes. A blob keeps its first one, so what was made once can be made again."""
        for recipe in recipes:
            self.recipes.setdefault(recipe.target, recipe)

    def remember(self, task: Task) -> None:
        """Keep what a task reads until the job is over, even if that is also a carried state.

        A live job may have any number of leases, so a run's own inputs stay only until `forget`.
        """
        self.learn(task.recipes)
        if not self.spec.traits.is_live or not task.inputs:
            self._inputs.update(task.inputs, *((r.base, *r.step.parts) for r in task.recipes))
        elif task.inputs[0] not in self._logs:
            self._logs.add(task.inputs[0])
            self._holders.update(own_inputs(task))
            self.keep(stage_blobs(task))

    def forget(self, deliveries: Iterable[Delivery]) -> None:
        """Release the inputs and outputs of a closed lease's runs of calls."""
        for delivery in deliveries:
            task, output = delivery.order.task, delivery.result.message.output
            if task.inputs and task.inputs[0] in self._logs:
                self._logs.remove(task.inputs[0])
                self.hold(output)
                for blob in (*own_inputs(task), output):
                    self.let_go(blob)

    def keep(self, blobs: Sequence[Digest]) -> None:
        """Keep a stage's blobs until the job is over, and then in the cache."""
        self._inputs.update(blobs)
        self._lasting.update(blobs)

    def hold(self, state: Digest) -> None:
        """Keep a blob until each holder calls `let_go`. Carried states are too large to stay."""
        self._holders[state] += 1

    def let_go(self, state: Digest) -> None:
        self._holders[state] -= 1
        if self._holders[state] <= 0:
            del self._holders[state]
            if state not in self._inputs:
                self.access.shared.discard(state)
                self.store.discard(state)

    async def fetch(self, blob: Digest, sources: Sequence[Contact], purpose: Purpose) -> None:
        """Ask only `sources`, since the digest of a result is a secret until it is paid for."""
        if blob not in self.store:
            async with self._fetching.setdefault(blob, trio.Lock()):
                if blob not in self.store:
                    await self._obtain(blob, sources, purpose)

    async def fetch_inputs(self, sources: Sequence[Contact]) -> None:
        await self.fetch_all(filter(None, [self.spec.published]), sources, "data")
        await self.fetch_all((self.spec.work, *self.spec.inputs), sources, "data")

    async def fetch_stage(
        self, blobs: Sequence[Digest], snapshot: Digest | None, sources: Sequence[Contact]
    ) -> None:
        self.keep(blobs)
        await self.fetch_inputs(sources)
        await self.fetch_all(wanted := (*blobs, snapshot) if snapshot else blobs, sources, "data")
        if not self.are_in_limit(*wanted):
            raise PeerError("a blob of the stage is over the job's limit")

    async def fetch_all(
        self, blobs: Iterable[Digest], sources: Sequence[Contact], purpose: Purpose
    ) -> None:
        async def fetch(blob: Digest) -> None:
            async with self._fetchers:
                await self.fetch_input(blob, sources, purpose)

        await every(partial(fetch, blob) for blob in set(blobs) if blob not in self.store)

    async def fetch_input(self, blob: Digest, sources: Sequence[Contact], purpose: Purpose) -> None:
        """Fetch a blob from `sources` or, if they lack it, from the job's other holders."""
        try:
            await self.fetch(blob, sources, purpose)
        except PeerError:
            holders = await self.other_holders() if sources else []
            if not (others := [holder for holder in holders if holder not in sources]):
                raise
            await self.fetch(blob, others, purpose)

    async def lend(self, data: bytes) -> Digest:
        """Serve `data` to the job's miners until `let_go` is called with the returned digest."""
        self.hold(blob := digest_of(data))
        self.access.shared.add(blob)
        try:
            await blocking(self.store.put, blob, data, durable=False)
        except BaseException:
            self.let_go(blob)
            raise
        return blob

    @asynccontextmanager
    async def borrowing(self, blob: Digest, source: Contact, limit: int) -> AsyncIterator[None]:
        """Keep a blob that `source` lends in the store until the block ends."""
        self.hold(blob)
        try:
            async with self._fetching.setdefault(blob, trio.Lock()):
                if blob not in self.store:
                    name = BlobName(job=self.job, blob=blob)
                    await fetch_blob(self.peers, self.store, name, [source], limit, durable=False)
            yield
        finally:
            self.let_go(blob)

    def are_in_limit(self, *blobs: Digest) -> bool:
        """Return whether these blobs and the inputs fit the job's limit. Work over it is unpaid."""
        held = (blob for blob in (self.spec.work, *self.spec.inputs, *blobs) if blob in self.store)
        return all(self.store.path(b).stat().st_size <= self.spec.max_blob_bytes for b in held)

    @contextmanager
    def _ordering(self, sources: Sequence[Contact]) -> Iterator[Sequence[Contact]]:
        """Yield an audit's sources in order, and count the block's time against the first.

        A source loses first place once it has used up `quiet_seconds`, so it cannot stall an audit.
        """
        start, seconds = trio.current_time(), self.spec.quiet_seconds
        ordered = sorted(sources, key=lambda each: self._waited[each.address] // seconds)
        try:
            yield ordered
        finally:
            if ordered:
                self._waited[ordered[0].address] += trio.current_time() - start

    async def _obtain(self, blob: Digest, sources: Sequence[Contact], purpose: Purpose) -> None:
        cache = self.cache if blob in self._lasting else None
        poster = self.posting.terms.poster
        if cache is not None and await blocking(cache.lend, poster, blob, self.store):
            return
        if not await self._fetch_published(blob):
            name, limit = BlobName(job=self.job, blob=blob), self.spec.max_blob_bytes
            order = self._ordering(sources) if purpose == "audits" else nullcontext(sources)
            with order as ordered:
                # Every party needs the first weights at once, and the poster has one uplink.
                is_common = blob in self._lasting or blob in self.spec.probe.inputs
                helpers = self.other_holders if is_common else None
                size = await fetch_blob(self.peers, self.store, name, ordered, limit, helpers)
            self.traffic += Traffic(**{purpose: size})
        if cache is not None:
            await blocking(cache.keep, poster, blob, self.store)

    async def _fetch_published(self, blob: Digest) -> bool:
        """Return whether the hub has given one of the job's inputs.

        It has half a task time for them all, so that peers can still supply the rest in time.
        """
        spec, store = self.spec, self.store
        if not (self.hub and spec.published and spec.published in store and blob in spec.inputs):
            return False
        try:
            file = Published.decode(await blocking(store.chunk, spec.published, 0)).files[blob]
        except (PeerError, KeyError):
            return False
        self._hub_deadline = min(self._hub_deadline, trio.current_time() + spec.task_seconds / 2)
        seconds = self._hub_deadline - trio.current_time()
        return seconds > 0 and await self.hub.fetch(file, blob, store, spec.max_blob_bytes, seconds)
