"""A store keeps one job's blobs on disk, each under its digest."""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from market.base.blobs import CHUNK_BYTES, Manifest, digest_of, hash_chunk
from market.base.errors import TensorbidError
from market.base.files import PRIVATE_FILE, make_private, write_file
from market.base.record import Digest
from node.system.disk import validate_room


class DamagedBlobError(TensorbidError):
    """The stored copy did not match its digest, and has been discarded."""


class MissingBlobError(DamagedBlobError, FileNotFoundError):
    """The store does not hold the blob."""


class BlobStore:
    """A power cut can tear a file that was never flushed, so whatever leaves here is checked."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifests: dict[Digest, Manifest] = {}
        """These are the manifests of the blobs of several chunks that this process has hashed."""
        self._hashing = threading.Lock()
        self.arriving: dict[Digest, PartialBlob] = {}
        """These blobs are being fetched."""
        make_private(folder)

    def __contains__(self, blob: Digest) -> bool:
        return self.path(blob).exists()

    def path(self, blob: Digest) -> Path:
        return self.folder / blob

    def part_path(self, blob: Digest) -> Path:
        """Return where a download keeps the chunks that have come."""
        return self.path(blob).with_suffix(".part")

    def write(self, data: bytes) -> Digest:
        self.put(blob := digest_of(data), data)
        return blob

    def put(self, blob: Digest, data: bytes, *, durable: bool = True) -> None:
        """Store `data`, whose digest the caller has found to be `blob`."""
        validate_room(self.path(blob), len(data))
        write_file(self.path(blob), data, mode=PRIVATE_FILE, durable=durable)

    def read(self, blob: Digest) -> bytes:
        try:
            data = self.path(blob).read_bytes()
        except FileNotFoundError:
            raise MissingBlobError(f"blob {blob[:10]} is missing from {self.folder}") from None
        self._validate(blob, digest_of(data))
        return data

    def adopt(self, file: Path, manifest: Manifest | None = None) -> Digest:
        """Move a file in, hashing it unless its `manifest` is known. It is not flushed."""
        manifest = manifest or manifest_of_file(file)
        blob = manifest.digest
        file.chmod(PRIVATE_FILE)
        file.replace(self.path(blob))
        self._remember(blob, manifest)
        return blob

    def flush(self, blob: Digest) -> None:
        """Check the blob and write it through to the disk, so that it survives a power cut."""
        self.manifest(blob)
        _flush(self.path(blob))

    def chunk(self, blob: Digest, index: int) -> bytes:
        self.manifest(blob)
        return _read_chunk(self.path(blob), index)

    def shared_chunk(self, blob: Digest, index: int) -> bytes:
        """Return a chunk for a peer, which may ask for those of a blob that is still arriving."""
        if (part := self.arriving.get(blob)) and part.held >> index & 1:
            with suppress(FileNotFoundError):  # The download has just ended.
                return _read_chunk(part.path, index)
        return self.chunk(blob, index)

    @contextmanager
    def receiving(self, part: "PartialBlob") -> Iterator[None]:
        self.arriving[part.blob] = part
        try:
            yield
        finally:
            self.arriving.pop(part.blob, None)

    def manifest(self, blob: Digest) -> Manifest:
        if (manifest := self._manifests.get(blob)) is None:
            with self._hashing:
                manifest = self._manifests.get(blob) or manifest_of_file(self.path(blob))
                self._validate(blob, manifest.digest)
                self._remember(blob, manifest)
        return manifest

    def discard(self, blob: Digest) -> None:
        self._manifests.pop(blob, None)
        self.path(blob).unlink(missing_ok=True)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _remember(self, blob: Digest, manifest: Manifest) -> None:
        if len(manifest.chunks) > 1:
            self._manifests[blob] = manifest

    def _validate(self, blob: Digest, found: Digest) -> None:
        if found != blob:
            self.discard(blob)
            raise DamagedBlobError(f"the stored copy of blob {blob[:10]} was damaged")


class PartialBlob:
    """This keeps a download's chunks in a file that outlives the process. Every method blocks."""

    def __init__(self, store: BlobStore, manifest: Manifest) -> None:
        self._store = store
        self._manifest = manifest
        self.blob = manifest.digest
        self.path = store.part_path(self.blob)
        self.held = self.coming = 0
        """The download sets bit `i` of these once it has stored, or asked for, chunk `i`."""

    def missing(self) -> list[int]:
        self.path.touch(PRIVATE_FILE)
        validate_room(self.path, max(0, self._manifest.size - 512 * self.path.stat().st_blocks))
        with self.path.open("rb") as file:
            indices = range(len(self._manifest.chunks))
            return [index for index in indices if not self._fits(index, file.read(CHUNK_BYTES))]

    def add(self, index: int, chunk: bytes) -> bool:
        """Store the chunk, or return False if it does not match the manifest."""
        if not self._fits(index, chunk):
            return False
        with self.path.open("r+b") as file:
            file.seek(index * CHUNK_BYTES)
            file.write(chunk)
        return True

    def finish(self, durable: bool) -> None:
        os.truncate(self.path, self._manifest.size)  # A hub may have left a longer file.
        if durable:
            _flush(self.path)
        self._store.adopt(self.path, self._manifest)

    def _fits(self, index: int, chunk: bytes) -> bool:
        # A manifest could hash chunks of other lengths, which would not make up its blob.
        length = min(CHUNK_BYTES, self._manifest.size - index * CHUNK_BYTES)
        return len(chunk) == length and hash_chunk(chunk) == self._manifest.chunks[index]


def manifest_of_file(path: Path) -> Manifest:
    with path.open("rb") as file:
        return Manifest.of(iter(lambda: file.read(CHUNK_BYTES), b""))


def _read_chunk(path: Path, index: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), CHUNK_BYTES, index * CHUNK_BYTES)


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
