"""Jobs' inputs are cached for the same poster's later jobs, so that frozen weights travel once."""

import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from market.base.files import make_private
from market.base.record import Digest
from node.blobs.store import BlobStore, manifest_of_file
from node.system.disk import lack_of_room

log = logging.getLogger(__name__)

MAX_CACHED_BLOBS = 4096


class BlobCache:
    """The cache holds hard links, so it must be on the stores' file system. Every method blocks.

    Anyone can name a digest that was gossiped, and a job's blobs are served to its poster. So a
    blob is found only under the poster whose job brought it.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = limit
        self._lock = threading.Lock()
        make_private(folder)
        self._evict()

    def lend(self, poster: str, blob: Digest, store: BlobStore) -> bool:
        """Put `blob` in `store` if an undamaged copy is here, and return whether one was."""
        path = self._path(poster, blob)
        try:
            if manifest_of_file(path).digest == blob:
                _mark_used(path)
                store.path(blob).hardlink_to(path)
                return True
            log.warning("The cached copy of blob %.10s was damaged.", blob)
        except FileNotFoundError:
            return False
        except OSError as error:
            log.warning("Cannot use the cached copy of blob %.10s: %s.", blob, error.strerror)
        with suppress(OSError):
            path.unlink()
        return False

    def keep(self, poster: str, blob: Digest, store: BlobStore) -> None:
        try:
            if store.path(blob).stat().st_size <= self._limit:
                with suppress(FileExistsError):
                    self._path(poster, blob).hardlink_to(store.path(blob))
                _mark_used(self._path(poster, blob))
                self._evict()
        except OSError as error:
            log.warning("Cannot cache blob %.10s: %s.", blob, error.strerror)

    def make_room(self) -> None:
        """Give up cached blobs, the least recently used first, while the disk is full."""
        with self._lock:
            for path, _ in reversed(self._newest_first()):
                if not lack_of_room(self._folder):
                    break
                path.unlink(missing_ok=True)

    def _path(self, poster: str, blob: Digest) -> Path:
        return self._folder / f"{poster}-{blob}"

    def _evict(self) -> None:
        """Evict the least recently used blobs. A job that is using one keeps its own link."""
        with self._lock:
            total = 0
            for count, (path, status) in enumerate(self._newest_first(), start=1):
                total += status.st_size
                if total > self._limit or count > MAX_CACHED_BLOBS:
                    path.unlink(missing_ok=True)

    def _newest_first(self) -> list[tuple[Path, os.stat_result]]:
        files = ((path, path.stat()) for path in self._folder.glob("*"))
        return sorted(files, key=lambda file: -file[1].st_mtime_ns)


def _mark_used(path: Path) -> None:
    """Set the file's time explicitly, since the file system's clock is too coarse to order uses."""
    now = time.time_ns()
    os.utime(path, ns=(now, now))
