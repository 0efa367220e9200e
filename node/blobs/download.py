"""A download pulls a blob's chunks from several peers at once, and checks each one.

A set of chunks is an integer here, whose bit `i` stands for chunk `i`.
"""

import math
import random
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import NamedTuple, TypeVar

import trio

from market.base.blobs import CHUNK_BYTES, Manifest
from market.base.errors import PeerError
from market.base.files import writing
from market.protocol.wire import CHUNK, HOLDING, BlobName, ChunkName
from node.blobs.packing import expanded
from node.blobs.store import BlobStore, PartialBlob
from node.net.host import Contact
from node.net.peers import Peers
from node.system.waiting import Signal, backing_off, blocking, ungrouped

T = TypeVar("T")

Helpers = Callable[[], Awaitable[Sequence[Contact]]]
"""This looks up the peers that hold a blob, or are fetching it too."""

_SOURCES_AT_ONCE = 4
_CHUNK_SECONDS = 120
_HOLDING_SECONDS = 10
_USELESS_SECONDS = 10
"""A helper that has had no chunk to give for this long makes way for another."""
_FIRST_POLL_SECONDS = 0.05
_FIRST_LOOK_UP_SECONDS = 1
_FIRST_PATIENCE_SECONDS = 5
_LEAST_PATIENCE_SECONDS = 0.25
_PATIENCE_IN_CHUNKS = 1.5


class _Stock(NamedTuple):
    """A source says that it holds these chunks, and that it has asked for those that are coming."""

    held: int = 0
    coming: int = 0


@dataclass(eq=False)
class Download:
    """Each source takes the next chunk that it has when it is free, so the faster take more.

    A source with the whole blob is first asked for chunks that no other has or awaits. Peers that
    fetch a blob together thus take different chunks from its owner, and trade them. Once no chunk
    is left, a free source repeats another's request that is overdue by its own pace.
    """

    peers: Peers
    name: BlobName
    store: BlobStore
    manifest: Manifest
    untried: deque[Contact]
    """The first of these is known to have the whole blob."""
    helpers: Helpers | None

    def __post_init__(self) -> None:
        self._part = PartialBlob(self.store, self.manifest)
        self._all = (1 << len(self.manifest.chunks)) - 1
        self._owner = self.untried[0]
        self._stocks: dict[Contact, _Stock] = {}
        """This has an entry for each source that is in use."""
        self._failed: set[Contact] = set()
        self._asked: dict[int, tuple[float, Contact]] = {}
        """This says when each outstanding chunk was last asked for, and of whom."""
        self._paces: dict[Contact, float] = {}
        """These are the seconds that each source took over its last chunk."""
        self._received = 0
        self._failure = PeerError("no peer has it")
        self._signal = Signal()

    async def run(self, durable: bool) -> int:
        """Store the blob, and return how many bytes came."""
        missing = await self._on_disk(self._part.missing)
        self._part.held = self._all - sum(1 << index for index in missing)
        with ungrouped(), self.store.receiving(self._part):
            async with trio.open_nursery() as nursery:
                if self.helpers:
                    nursery.start_soon(self._look_up, self.helpers)
                while self._part.held != self._all and (self.untried or self._stocks):
                    while self.untried and len(self._stocks) < _SOURCES_AT_ONCE:
                        source = self.untried.popleft()
                        self._stocks[source] = _Stock(self._all if source == self._owner else 0)
                        nursery.start_soon(self._use, source)
                    await self._signal.changed()
                nursery.cancel_scope.cancel()
            if self._part.held != self._all:
                raise self._failure
            await self._on_disk(partial(self._part.finish, durable))
        return self._received

    @property
    def _unasked(self) -> int:
        return self._all & ~self._part.held & ~self._part.coming

    @property
    def _can_finish(self) -> bool:
        return any(stock.held == self._all for stock in self._stocks.values())

    async def _on_disk(self, work: Callable[[], T]) -> T:
        with writing(self.store.folder):
            return await blocking(work)

    async def _look_up(self, helpers: Helpers) -> None:
        for pause in backing_off(_FIRST_LOOK_UP_SECONDS):
            with suppress(PeerError):
                found = set(await helpers()) - {*self._stocks, *self.untried, *self._failed}
                if self._can_finish:
                    self.untried.extend(random.sample(list(found), len(found)))
                    self._signal.notify()
            await trio.sleep(pause)

    async def _use(self, source: Contact) -> None:
        try:
            with ungrouped():
                while self._stocks[source].held == self._all or await self._wait_for_stock(source):
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(self._keep_link_busy, source)
                        while (index := await self._choose(source)) is not None:
                            await self._pull(source, index)
        except PeerError as error:
            self._failure = error
            self._failed.add(source)
        del self._stocks[source]
        self._signal.notify()

    async def _wait_for_stock(self, source: Contact) -> bool:
        """Return whether the source has, or soon gets, a chunk that is still wanted."""
        with trio.move_on_after(_USELESS_SECONDS):
            for pause in backing_off(_FIRST_POLL_SECONDS):
                with suppress(PeerError):  # It may not have begun its own download yet.
                    said = await self.peers.call(source, HOLDING, self.name, _HOLDING_SECONDS)
                    sets = (int(each, 16) & self._all for each in (said.held, said.coming))
                    self._stocks[source] = _Stock(*sets)
                if (held := self._stocks[source].held) == self._all or held & self._unasked:
                    return True
                if not (self.helpers and self._can_finish):
                    break
                await trio.sleep(pause)
        return False

    async def _keep_link_busy(self, source: Contact) -> None:
        # Two chunks on one link each take twice as long, so the last few go one to a source.
        # Peers that trade chunks lose more by it, since they pass on only what has come whole.
        while self._unasked.bit_count() >= len(self._stocks) * (3 if self.helpers else 1):
            if (index := self._next_unasked(source)) is None:
                return
            await self._pull(source, index)

    def _next_unasked(self, source: Contact) -> int | None:
        if not (wanted := self._unasked & self._stocks[source].held):
            return None
        fetching = (
            s for other, s in self._stocks.items() if other != source and s.held != self._all
        )
        wanted = wanted & ~reduce(or_, (s.held | s.coming for s in fetching), 0) or wanted
        start = random.randrange(wanted.bit_length()) if self.helpers else 0
        later = wanted >> start
        return start + (later & -later).bit_length() - 1

    async def _choose(self, source: Contact) -> int | None:
        """Return the next chunk to ask for, or None if the source must get more of them first."""
        while (index := self._next_unasked(source)) is None:
            if self._stocks[source].held != self._all:
                break
            others = ((at, index) for index, (at, asked) in self._asked.items() if asked != source)
            since, oldest = min(others, default=(math.inf, None))
            if trio.current_time() >= (due := since + self._patience(source)):
                return oldest
            with trio.move_on_at(due):
                await self._signal.changed()
        return index

    def _patience(self, source: Contact) -> float:
        if not self._paces:
            return _FIRST_PATIENCE_SECONDS
        pace = self._paces.get(source, max(self._paces.values()))
        return max(_LEAST_PATIENCE_SECONDS, _PATIENCE_IN_CHUNKS * pace)

    async def _pull(self, source: Contact, index: int) -> None:
        started = trio.current_time()
        self._asked[index] = started, source
        self._part.coming |= 1 << index
        request = ChunkName(job=self.name.job, blob=self.name.blob, index=index)
        try:
            chunk = await self.peers.call(source, CHUNK, request, _CHUNK_SECONDS)
            self._received += len(chunk)
            if not await self._on_disk(lambda: self._part.add(index, expanded(chunk, CHUNK_BYTES))):
                raise PeerError(f"{source.address} sent a damaged chunk")
            self._paces[source] = trio.current_time() - started
            self._part.held |= 1 << index
            self._asked.pop(index, None)
        finally:
            if index in self._asked:
                # The request failed, so the chunk is overdue for everyone.
                self._asked[index] = -math.inf, source
            self._signal.notify()
