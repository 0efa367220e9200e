"""This module serves blobs, and fetches one from several peers at once, checking each chunk."""

import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import trio
import zstandard

from market.base.blobs import CHUNK_BYTES, Manifest, digest_of
from market.base.errors import PeerError
from market.base.files import writing
from market.protocol.wire import BLOB, CHUNK, BlobName, ChunkName
from node.blobs.store import BlobStore, PartialBlob
from node.net.host import Contact
from node.net.peers import MAX_MESSAGE_BYTES, Peers
from node.system.waiting import Signal, blocking, ungrouped

T = TypeVar("T")

Helpers = Callable[[], Awaitable[Sequence[Contact]]]

_SOURCES_AT_ONCE = 4
_CHUNKS_WORTH_HELP = 8
_LOOK_UP_SECONDS = 2
_QUICK_BYTES = 1 << 16
"""Compressing this much takes less time than a thread would."""
_OPENING_SECONDS = 60
_CHUNK_SECONDS = 120
_FIRST_PATIENCE_SECONDS = 5
_LEAST_PATIENCE_SECONDS = 0.25
_PATIENCE_IN_CHUNKS = 1.5


def serve_blobs(
    peers: Peers, store_for: Callable[[Contact, BlobName], Awaitable[BlobStore]]
) -> None:
    """Answer requests for blobs. `store_for` raises if the caller may not have the blob."""

    async def blob(caller: Contact, name: BlobName) -> bytes:
        store = await store_for(caller, name)
        with _unless_gone():
            if (size := store.path(name.blob).stat().st_size) <= _QUICK_BYTES:
                return compressed(store.read(name.blob))
            if size <= CHUNK_BYTES:
                return await blocking(lambda: compressed(store.read(name.blob)))
            return await blocking(lambda: compressed(store.manifest(name.blob).encode()))

    async def chunk(caller: Contact, name: ChunkName) -> bytes:
        store = await store_for(caller, name)
        with _unless_gone():
            return await blocking(lambda: compressed(store.chunk(name.blob, name.index)))

    peers.handle(BLOB, blob)
    peers.handle(CHUNK, chunk)


def compressed(data: bytes) -> bytes:
    """Digests are of the plain bytes, so nothing depends on how this library packs them."""
    return zstandard.compress(data, level=1)


def _expanded(reply: bytes, most: int) -> bytes:
    """Decompress a stranger's reply. It states its size, which is checked before any is made."""
    with suppress(zstandard.ZstdError):
        if 0 <= zstandard.frame_content_size(reply) <= most:
            return zstandard.decompress(reply)
    raise PeerError("the reply is not compressed as it should be, or is too large")


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise PeerError("the blob is gone") from None


async def fetch_blob(
    peers: Peers,
    store: BlobStore,
    name: BlobName,
    sources: Sequence[Contact],
    limit: int,
    helpers: Helpers | None = None,
    *,
    durable: bool = True,
) -> int:
    """Fetch a blob and return the bytes that came. Unless `durable`, a power cut may lose the copy.

    `sources` are asked in turn, so a blob of one chunk troubles only the first that has it. A
    larger one is then shared out among that source, those after it and any `helpers`.
    """
    untried = deque(dict.fromkeys(sources))
    try:
        found, received = await _find(peers, name, untried)
        size = len(found) if isinstance(found, bytes) else found.size
        if size > limit:
            raise PeerError(f"it has {size:,} bytes, over the job's limit of {limit:,}")
        if isinstance(found, Manifest):
            if helpers and len(found.chunks) >= _CHUNKS_WORTH_HELP:
                with trio.move_on_after(_LOOK_UP_SECONDS):
                    untried.extend([each for each in await helpers() if each not in sources])
            received += await _Download(peers, name, store, found, untried).run(durable)
        elif durable:
            await blocking(store.put, name.blob, found)
        else:
            store.put(name.blob, found, durable=False)
    except PeerError as error:
        raise PeerError(f"cannot fetch blob {name.blob[:10]}: {error}") from None
    return received


async def _find(
    peers: Peers, name: BlobName, sources: deque[Contact]
) -> tuple[bytes | Manifest, int]:
    """Return the blob or its manifest, and the reply's size. Remove sources that give neither."""
    failure = PeerError("no peer has it")
    while sources:
        try:
            packed = await peers.call(sources[0], BLOB, name, _OPENING_SECONDS)
            reply = _expanded(packed, MAX_MESSAGE_BYTES)
        except PeerError as error:
            failure = error
        else:
            if digest_of(reply) == name.blob:
                return reply, len(packed)
            with suppress(PeerError):
                if (manifest := Manifest.decode(reply)).digest == name.blob:
                    return manifest, len(packed)
            failure = PeerError(f"{sources[0].address} sent something other than the blob")
        sources.popleft()
    raise failure


@dataclass(eq=False)
class _Download:
    """Each source takes the next chunk when it is free, so the faster take more.

    Once none is left, a free source repeats another's request that is overdue by its own pace.
    """

    peers: Peers
    name: BlobName
    store: BlobStore
    manifest: Manifest
    untried: deque[Contact]

    def __post_init__(self) -> None:
        self._part = PartialBlob(self.store, self.manifest)
        self._unasked: deque[int] = deque()
        self._asked: dict[int, tuple[float, Contact]] = {}
        """This says when each outstanding chunk was last asked for, and of whom."""
        self._paces: dict[Contact, float] = {}
        """These are the seconds that each source took over its last chunk."""
        self._active = self._received = 0
        self._failure = PeerError("no peer has it")
        self._signal = Signal()
        self._pulling = trio.CancelScope()

    @property
    def _is_whole(self) -> bool:
        return not self._unasked and not self._asked

    async def run(self, durable: bool) -> int:
        self._unasked.extend(await self._on_disk(self._part.missing))
        with ungrouped(), self._pulling:
            async with trio.open_nursery() as nursery:
                for _ in range(_SOURCES_AT_ONCE):
                    nursery.start_soon(self._use_sources)
        if not self._is_whole:
            raise self._failure
        await self._on_disk(partial(self._part.finish, durable))
        return self._received

    async def _on_disk(self, work: Callable[[], T]) -> T:
        with writing(self.store.folder):
            return await blocking(work)

    async def _use_sources(self) -> None:
        while self.untried and not self._is_whole:
            self._active += 1
            try:
                await self._use(self.untried.popleft())
            except PeerError as error:
                self._failure = error
            self._active -= 1

    async def _use(self, source: Contact) -> None:
        async def keep_link_busy() -> None:
            # Two chunks on one link each take twice as long, so the last few go one to a source.
            while len(self._unasked) >= self._active:
                await self._pull(source, self._unasked.popleft())

        with ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(keep_link_busy)
                while not self._is_whole:
                    if (index := await self._choose(source)) is not None:
                        await self._pull(source, index)

    async def _choose(self, source: Contact) -> int | None:
        """Return the next chunk to ask for, or None after waiting for something to change."""
        if self._unasked:
            return self._unasked.popleft()
        others = ((at, index) for index, (at, asked) in self._asked.items() if asked != source)
        since, oldest = min(others, default=(math.inf, None))
        due = since + self._patience(source)
        if trio.current_time() >= due:
            return oldest
        with trio.move_on_at(due):
            await self._signal.changed()
        return None

    def _patience(self, source: Contact) -> float:
        if not self._paces:
            return _FIRST_PATIENCE_SECONDS
        pace = self._paces.get(source, max(self._paces.values()))
        return max(_LEAST_PATIENCE_SECONDS, _PATIENCE_IN_CHUNKS * pace)

    async def _pull(self, source: Contact, index: int) -> None:
        started = trio.current_time()
        self._asked[index] = started, source
        request = ChunkName(job=self.name.job, blob=self.name.blob, index=index)
        try:
            chunk = await self.peers.call(source, CHUNK, request, _CHUNK_SECONDS)
            self._received += len(chunk)
            if not await self._on_disk(
                lambda: self._part.add(index, _expanded(chunk, CHUNK_BYTES))
            ):
                raise PeerError(f"{source.address} sent a damaged chunk")
            self._paces[source] = trio.current_time() - started
            self._asked.pop(index, None)
        finally:
            if index in self._asked:
                # The request failed, so the chunk is overdue for everyone.
                self._asked[index] = -math.inf, source
            self._signal.notify()
        if self._is_whole:
            self._pulling.cancel()
