"""A caller and its miner each log the calls of a task until the task is sealed."""

import os
from pathlib import Path

from market.base.blobs import digest_of
from market.base.files import PRIVATE_FILE, writing
from market.base.record import Digest
from market.protocol.runs import INLINE_BYTES, Tally, log_entry, log_header, transcript
from node.blobs.store import BlobStore
from node.system.waiting import blocking


class CallLog:
    """The log is never flushed, so it outlives its process but perhaps not a power cut."""

    def __init__(self, store: BlobStore, lease: Digest, number: int) -> None:
        self.tally = Tally.start(lease, number)
        self._store = store
        self._path = log_path(store, lease)
        self._header = log_header(lease, number)
        self._replies: list[bytes] = []

    @property
    def transcript(self) -> bytes:
        return transcript(self.tally.manifest.digest, self._replies)

    def transcript_with(self, tally: Tally, reply: bytes) -> Digest:
        """Return the digest that the transcript would have after `add`."""
        return digest_of(transcript(tally.manifest.digest, (*self._replies, reply)))

    async def add(self, call: bytes, tally: Tally, reply: bytes) -> None:
        """Append a call. `tally` already counts it, and `reply` is the digest of its reply."""
        if len(call) > INLINE_BYTES:
            await blocking(self._write, call)
        else:
            self._write(call)
        self.tally = tally
        self._replies.append(reply)

    def copy(self) -> Digest:
        """Put the calls so far in the store, and stay open for more."""
        if (blob := self.tally.manifest.digest) not in self._store:
            with writing(self._path), self._path.open("rb") as file:
                self._store.put(blob, file.read(self.tally.size), durable=False)
        return blob

    def finish(self) -> Digest:
        """Move the log into the store, and return its digest."""
        with writing(self._path):
            os.truncate(self._path, self.tally.size)
            return self._store.adopt(self._path, self.tally.manifest)

    def _write(self, call: bytes) -> None:
        if self.tally.calls:
            write_at(self._path, self.tally.size, log_entry(call))
        else:
            write_at(self._path, 0, self._header + log_entry(call))


def log_path(store: BlobStore, lease: Digest) -> Path:
    return store.folder / f"{lease}.calls"


def write_at(path: Path, offset: int, data: bytes) -> None:
    flags = os.O_WRONLY | os.O_CREAT
    with writing(path), os.fdopen(os.open(path, flags, PRIVATE_FILE), "wb") as file:
        file.seek(offset)
        file.write(data)
