"""This module serves blobs, and finds the peers that a blob can be fetched from."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from market.base.blobs import CHUNK_BYTES, Manifest, digest_of
from market.base.errors import PeerError
from market.protocol.wire import BLOB, CHUNK, HOLDING, BlobName, ChunkName, Holding
from node.blobs.download import Download, Helpers
from node.blobs.packing import compressed, expanded
from node.blobs.store import BlobStore
from node.net.host import Contact
from node.net.peers import MAX_MESSAGE_BYTES, Peers
from node.system.waiting import blocking

_QUICK_BYTES = 1 << 16
"""Compressing this much takes less time than a thread would."""
_OPENING_SECONDS = 60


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
            return await blocking(lambda: compressed(store.shared_chunk(name.blob, name.index)))

    async def holding(caller: Contact, name: BlobName) -> Holding:
        store = await store_for(caller, name)
        if part := store.arriving.get(name.blob):
            return Holding(held=f"{part.held:x}", coming=f"{part.coming:x}")
        with _unless_gone():
            count = -(-store.path(name.blob).stat().st_size // CHUNK_BYTES)
        return Holding(held=f"{(1 << count) - 1:x}", coming="0")

    peers.handle(BLOB, blob)
    peers.handle(CHUNK, chunk)
    peers.handle(HOLDING, holding)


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
    larger one is then shared out among that source and those after it. Pass `helpers` for a blob
    that other peers fetch at the same time, and all sources then trade its chunks as they arrive.
    """
    untried = deque(dict.fromkeys(sources))
    try:
        found, received = await _find(peers, name, untried)
        size = len(found) if isinstance(found, bytes) else found.size
        if size > limit:
            raise PeerError(f"it has {size:,} bytes, over the job's limit of {limit:,}")
        if isinstance(found, Manifest):
            if helpers:
                untried.extend([each for each in sources if each not in untried])
            received += await Download(peers, name, store, found, untried, helpers).run(durable)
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
            reply = expanded(packed, MAX_MESSAGE_BYTES)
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
