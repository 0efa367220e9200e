"""A node and its worker pass blobs through a folder. The node trusts nothing in it."""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from market.base.blobs import CHUNK_BYTES, Manifest
from market.base.record import Digest
from market.base.text import printable
from market.protocol.runs import INLINE_BYTES, MAX_CALL_BYTES
from node.blobs.store import BlobStore
from node.system.waiting import blocking
from node.worker.calls import MESSAGE_FILE, REPLY_FILE

_MAX_FILES = 256
_LAST_WORDS_BYTES = 4096


class WorkerFolder:
    """This is the node's side of one worker's folder. Every method may raise `OSError`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._in, self._out, self._log = path / "in", path / "out", path / "log"
        self._laid_out: tuple[BlobStore, frozenset[Digest]] | None = None

    def create(self) -> BinaryIO:
        """Return a file for stderr, since the node's own may be a terminal, a socket or its log."""
        self.remove()
        self._in.mkdir(parents=True)
        self._out.mkdir()
        return self._log.open("ab")

    def remove(self) -> None:
        self._laid_out = None
        shutil.rmtree(self._path, ignore_errors=True)

    async def prepare(
        self, store: BlobStore, inputs: Iterable[Digest], message: bytes | None = None
    ) -> None:
        """Lay out the files. For a small live call with unchanged inputs, a thread costs more."""
        wanted = store, frozenset(inputs)
        if message is None or wanted != self._laid_out:
            await blocking(self.lay_out, *wanted)
        if message is not None:
            self._laid_out = wanted
            if len(message) > INLINE_BYTES:
                await blocking(self._leave, message)
            else:
                self._leave(message)

    def lay_out(self, store: BlobStore, inputs: Iterable[Digest]) -> None:
        self._laid_out = None
        for file in (*self._in.iterdir(), *self._out.iterdir()):
            file.unlink()
        os.truncate(self._log, 0)
        for blob in set(inputs):
            (self._in / blob).hardlink_to(store.path(blob))

    async def reply(self) -> bytes:
        with self._taking(REPLY_FILE) as (source, size):
            if size > MAX_CALL_BYTES:
                raise OSError(f"it has {size:,} bytes, over the limit of {MAX_CALL_BYTES:,}")
            return await blocking(source.read, size) if size > INLINE_BYTES else source.read(size)

    def holds_more_than(self, most: int) -> bool:
        with os.scandir(self._out) as entries:
            sizes = [e.stat(follow_symlinks=False).st_size for e in islice(entries, _MAX_FILES + 1)]
        return len(sizes) > _MAX_FILES or sum(sizes) > most

    def take(self, store: BlobStore, name: str) -> Digest:
        """Store a copy of the file, since the worker may still hold it open and change it later."""
        copy = self._path / "taken"
        with self._taking(name) as (source, length), copy.open("wb") as target:

            def copied() -> Iterator[bytes]:
                for start in range(0, length, CHUNK_BYTES):
                    size = min(CHUNK_BYTES, length - start)
                    if target.write(chunk := source.read(size)) != size:
                        raise OSError(f"{name} was cut short")
                    yield chunk

            manifest = Manifest.of(copied())
        return store.adopt(copy, manifest)

    def last_words(self) -> str:
        """Return the last line that the worker printed, if there is one."""
        try:
            with self._log.open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
                text = log.read(_LAST_WORDS_BYTES).decode(errors="replace")
        except OSError:
            return ""
        return printable(text.strip().rpartition("\n")[2].strip())

    def _leave(self, message: bytes) -> None:
        # Some file systems flush a file that is truncated and written again.
        (self._in / MESSAGE_FILE).unlink(missing_ok=True)
        (self._in / MESSAGE_FILE).write_bytes(message)

    @contextmanager
    def _taking(self, name: str) -> Iterator[tuple[BinaryIO, int]]:
        """Yield a file that the worker left, with its size, and then delete it."""
        file = self._out / name
        with open(file, "rb", opener=_open_in_place) as source:
            status = os.fstat(source.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
                raise OSError(f"{name} is not a plain file of its own")
            yield source, status.st_size
        file.unlink()


def _open_in_place(path: str, flags: int) -> int:
    """Open a file without following a symbolic link or waiting for a named pipe's writer."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
