"""Blobs are addressed by their content.

A blob's digest is the BLAKE3 hash of its manifest: its size, then the hash of each chunk. Whoever
knows the digest can therefore check every chunk on its own, whichever peer sent it.
"""

from collections.abc import Callable, Iterable
from typing import Annotated, Self

from blake3 import blake3
from pydantic import Field, model_validator

from market.base.record import Digest, Record

CHUNK_BYTES = 1 << 20
MAX_BLOB_BYTES = 16 << 30

ReadBlob = Callable[[Digest], bytes]
WriteBlob = Callable[[bytes], Digest]


def hash_chunk(chunk: bytes | memoryview) -> Digest:
    return "0x" + blake3(chunk).hexdigest()


class Manifest(Record):
    size: Annotated[int, Field(ge=0, le=MAX_BLOB_BYTES)]
    chunks: tuple[Digest, ...]

    @model_validator(mode="after")
    def _one_hash_per_chunk(self) -> Self:
        if len(self.chunks) != -(-self.size // CHUNK_BYTES):
            raise ValueError("the number of chunks does not fit the size")
        return self

    @classmethod
    def of(cls, chunks: Iterable[bytes | memoryview]) -> Self:
        hashed = [(len(chunk), hash_chunk(chunk)) for chunk in chunks]
        return cls(size=sum(size for size, _ in hashed), chunks=tuple(h for _, h in hashed))

    @property
    def digest(self) -> Digest:
        hasher = blake3(self.size.to_bytes(8, "big"), derive_key_context="tensorbid blob 1")
        for chunk in self.chunks:
            hasher.update(bytes.fromhex(chunk[2:]))
        return "0x" + hasher.hexdigest()


def digest_of(data: bytes) -> Digest:
    view = memoryview(data)
    return Manifest.of(view[i : i + CHUNK_BYTES] for i in range(0, len(view), CHUNK_BYTES)).digest
