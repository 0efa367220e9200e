"""One job's blobs on disk, each under its digest."""

import os
import shutil
from functools import lru_cache
from pathlib import Path

from market.blobs import CHUNK_BYTES, Manifest, digest_of
from market.files import write_file
from market.record import Digest


class BlobStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def __contains__(self, blob: Digest) -> bool:
        return self.path(blob).exists()

    def path(self, blob: Digest) -> Path:
        return self.folder / blob

    def write(self, data: bytes) -> Digest:
        blob = digest_of(data)
        write_file(self.path(blob), data)
        return blob

    def read(self, blob: Digest) -> bytes:
        return self.path(blob).read_bytes()

    def adopt(self, file: Path) -> Digest:
        """Move a file in. Call `flush` on it if it must survive a power cut."""
        blob = digest_of_file(file)
        file.replace(self.path(blob))
        return blob

    def flush(self, blob: Digest) -> None:
        with self.path(blob).open("rb") as file:
            os.fsync(file.fileno())

    def chunk(self, blob: Digest, index: int) -> bytes:
        with self.path(blob).open("rb") as file:
            file.seek(index * CHUNK_BYTES)
            return file.read(CHUNK_BYTES)

    def manifest(self, blob: Digest) -> Manifest:
        return _stored_manifest(self.path(blob))

    def discard(self, blob: Digest) -> None:
        self.path(blob).unlink(missing_ok=True)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def digest_of_file(path: Path) -> Digest:
    return _manifest(path).digest


def _manifest(path: Path) -> Manifest:
    with path.open("rb") as file:
        return Manifest.of(iter(lambda: file.read(CHUNK_BYTES), b""))


_stored_manifest = lru_cache(maxsize=64)(_manifest)
