"""Reaches a job's coordinator under the job's own key, and keeps what it says."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial

import trio
from filelock import FileLock, Timeout

from ledger.chain.committee import current_network
from market.base.blobs import digest_of
from market.base.errors import PeerError, TensorbidError
from market.base.record import Digest
from market.base.text import printable
from market.protocol import coordinator_wire as wire
from market.protocol.wire import CALL_SECONDS, BlobName, Method, Q, R, RefusedError
from market.settings.network import Network
from node.blobs.store import BlobStore
from node.blobs.transfer import fetch_blob
from node.net.host import Contact
from node.net.overlay import open_visit
from node.net.peers import Peers
from node.net.presence import Presence
from node.poster.handoff.claims import believable
from node.poster.handoff.contents import line_blobs, read_journal
from node.poster.records.folder import Heard, JobFolder, JobRecord
from node.system.home import Home
from node.system.waiting import blocking, every

_STATUS_SECONDS = 15
_PARALLEL_FETCHES = 8
_LINES_AN_INPUT = 16
"""A batch job writes a line for each run and replay of a group, and some are redone."""


@contextmanager
def asking(folder: JobFolder, seconds: float) -> Iterator[None]:
    """Keep other commands from changing the job's custody. Wait up to `seconds` for a turn."""
    try:
        lock = FileLock(folder.path / "asking.lock").acquire(timeout=seconds)
    except Timeout:
        raise BusyError("Another command is collecting the job. Wait for it to end.") from None
    with lock:
        yield


class BusyError(TensorbidError):
    """Another process is talking to the job's coordinator."""


@dataclass
class Link:
    folder: JobFolder
    record: JobRecord
    peers: Peers

    def __post_init__(self) -> None:
        assert self.record.hand_off
        self.address = self.record.hand_off.coordinator
        self.name = wire.JobName(job=self.record.id)
        self.store = BlobStore(self.folder.blobs)

    @property
    def contact(self) -> Contact:
        return self.peers.verifiers[self.address]

    async def call(self, method: Method[Q, R], request: Q, seconds: float = CALL_SECONDS) -> R:
        return await self.peers.call(self.contact, method, request, seconds)

    async def hear(self, method: Method[wire.JobName, wire.JobStatus]) -> Heard:
        """Ask about the job, and store the answer or the lack of one."""
        try:
            status = await self.call(method, self.name, _STATUS_SECONDS)
        except PeerError as error:
            return await self.note_failure(error)
        return await self.note_status(status)

    async def note_status(self, status: wire.JobStatus) -> Heard:
        reason = status.trouble and printable(status.trouble).rstrip(".")
        heard = Heard(
            progress=await blocking(believable, status.progress, self.folder),
            trouble=reason and f"The coordinator {self.address:.10} has stopped: {reason}.",
            kept_until=status.kept_until,
        )
        if (earlier := self.folder.heard()).is_refused:
            heard = heard.model_copy(update={"trouble": earlier.trouble, "is_refused": True})
        await blocking(self.folder.write_heard, heard)
        return heard

    async def note_failure(self, error: PeerError) -> Heard:
        """Store that the coordinator is silent or refuses, and return what is now known.

        Nothing is stored for a job that is over and wholly copied here, or whose journal was found
        false.
        """
        heard, is_silent = self.folder.heard(), not isinstance(error, RefusedError)
        if not (heard.is_refused or (heard.is_copied and heard.state.is_over)):
            fault = "does not answer" if is_silent else "refuses"
            trouble = f"The coordinator {self.address:.10} {fault}: {str(error).rstrip('.')}."
            heard = heard.model_copy(update={"trouble": trouble, "is_silent": is_silent})
            await blocking(self.folder.write_heard, heard)
        return heard

    async def copy_journal(self) -> None:
        """Bring the poster's copy of the journal and its blobs up to date. It may be cancelled."""
        custody = self.folder.custody
        stored = text = await blocking(custody.journal)
        most = self.record.rounds or _LINES_AN_INPUT * self.record.inputs
        is_whole = False
        try:
            while True:
                place = wire.JournalPlace(
                    job=self.name.job, offset=len(text), digest=digest_of(text)
                )
                page = await self.call(wire.JOURNAL, place)
                lines = page.lines.encode().splitlines(keepends=True)
                # Only the first page may go back, and each before the last must bring something.
                is_back = page.offset != len(text) and text is not stored
                if is_back or not (lines or page.is_last) or text.count(b"\n") > most:
                    raise PeerError("its journal does not come to an end")
                text = text[: len(text) if page.offset == len(text) else 0]
                for start in range(0, min(len(lines), most + 1), _PARALLEL_FETCHES):
                    some = b"".join(lines[start : start + _PARALLEL_FETCHES])
                    await self._copy_blobs(some)
                    text += some
                if is_whole := page.is_last:
                    break
        finally:
            # A copy that is cut off must not replace a longer one.
            if text != stored and (is_whole or not stored.startswith(text)):
                custody.write_journal(text)
        copied = self.folder.heard().model_copy(update={"is_copied": True})
        await blocking(self.folder.write_heard, copied)

    async def _copy_blobs(self, text: bytes) -> None:
        record, limiter = self.record, trio.Semaphore(_PARALLEL_FETCHES)

        async def fetch(blob: Digest) -> None:
            name = BlobName(job=wire.channel_of(record.id), blob=blob)
            async with limiter:
                limit = record.spec.max_blob_bytes
                await fetch_blob(self.peers, self.store, name, [self.contact], limit)

        named = [line_blobs(line) for line in read_journal(record.spec, text)]
        is_bounded = all(len(blobs) <= record.terms.shards + 1 for blobs in named)
        if not is_bounded or len(named) != len(text.splitlines()):
            raise PeerError("its journal is malformed")
        await every(partial(fetch, b) for b in set().union(*named) if b not in self.store)


@asynccontextmanager
async def open_link(home: Home, network: Network, folder: JobFolder) -> AsyncIterator[Link]:
    key, record = folder.custody.key(), folder.record()
    network = await blocking(current_network, network)
    async with open_visit(key, network, Presence(folder=home.poster_data)) as overlay:
        # Verifiers that have left the committee since still hold the job, or its results.
        overlay.peers.follow(network, record.network.verifiers)
        yield Link(folder, record, overlay.peers)
