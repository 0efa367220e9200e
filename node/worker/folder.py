"""The folder through which a node and its worker pass blobs. The node trusts nothing in it."""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from market.blobs import CHUNK_BYTES, Manifest
from market.record import Digest
from market.text import printable
from node.store import BlobStore

_MAX_FILES = 256
_LAST_WORDS_BYTES = 4096


class WorkerFolder:
    """Its methods raise `OSError`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._in, self._out, self._log = path / "in", path / "out", path / "log"

    def create(self) -> BinaryIO:
        """Returns the worker's stderr. The node's own may be a terminal, a socket or its log."""
        self.remove()
        self._in.mkdir(parents=True)
        self._out.mkdir()
        return self._log.open("ab")

    def remove(self) -> None:
        shutil.rmtree(self._path, ignore_errors=True)

    def lay_out(self, store: BlobStore, inputs: Iterable[Digest]) -> None:
        for file in (*self._in.iterdir(), *self._out.iterdir()):
            file.unlink()
        os.truncate(self._log, 0)
        for blob in set(inputs):
            (self._in / blob).hardlink_to(store.path(blob))

    def holds_more_than(self, most: int) -> bool:
        with os.scandir(self._out) as entries:
            sizes = [e.stat(follow_symlinks=False).st_size for e in islice(entries, _MAX_FILES + 1)]
        return len(sizes) > _MAX_FILES or sum(sizes) > most

    def take(self, store: BlobStore, name: str) -> Digest:
        """Stores a copy: the worker may still hold the file open, and could change it later."""
        file, copy = self._out / name, self._path / "taken"
        with open(file, "rb", opener=_open_in_place) as source, copy.open("wb") as target:
            status = os.fstat(source.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
                raise OSError(f"{name} is not a plain file of its own")

            def copied() -> Iterator[bytes]:
                for start in range(0, status.st_size, CHUNK_BYTES):
                    size = min(CHUNK_BYTES, status.st_size - start)
                    if target.write(chunk := source.read(size)) != size:
                        raise OSError(f"{name} was cut short")
                    yield chunk

            manifest = Manifest.of(copied())
        file.unlink()
        return store.adopt(copy, manifest)

    def last_words(self) -> str:
        """The last line that the worker printed, if there is one."""
        try:
            with self._log.open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
                text = log.read(_LAST_WORDS_BYTES).decode(errors="replace")
        except OSError:
            return ""
        return printable(text.strip().rpartition("\n")[2].strip())


def _open_in_place(path: str, flags: int) -> int:
    """Follows no symbolic link, and does not wait for a named pipe's writer."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
