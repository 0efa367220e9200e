"""Downloads a job's public weights from a hub, and keeps them only if they have its digest."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

import requests
import trio
import urllib3

from market.base.blobs import CHUNK_BYTES
from market.base.errors import PeerError
from market.base.files import PRIVATE_FILE, writing
from market.base.record import Digest
from market.base.text import printable
from market.protocol.published import PublishedFile
from node.blobs.store import BlobStore, manifest_of_file
from node.system.disk import validate_room

log = logging.getLogger(__name__)

_SILENT_SECONDS = 20
_READ_BYTES = 1 << 16


class _TooSlowError(PeerError):
    """The hub was still sending when its time ran out."""


@dataclass(frozen=True)
class Hub:
    """The operator chooses the address. A poster names only a file, and no credential is sent."""

    address: str

    async def fetch(
        self, file: PublishedFile, blob: Digest, store: BlobStore, limit: int, seconds: float
    ) -> bool:
        """Put `blob` in the store, or return False if the hub does not give it within `seconds`.

        What has come by then is left for a download from peers, which checks each chunk of it.
        """
        try:
            await trio.to_thread.run_sync(self._download, file, blob, store, limit, seconds)
        except (PeerError, requests.RequestException, urllib3.exceptions.HTTPError) as error:
            log.info("Asking peers for %s: %s", file.path, printable(str(error)))
            return False
        return True

    def _download(
        self, file: PublishedFile, blob: Digest, store: BlobStore, limit: int, seconds: float
    ) -> None:
        path = store.path(blob).with_suffix(".hub")
        try:
            for number, piece in enumerate(self._pieces(file, limit, time.monotonic() + seconds)):
                with writing(store.folder), path.open("ab" if number else "wb") as target:
                    validate_room(path, len(piece))
                    target.write(piece)
            if not path.exists() or (manifest := manifest_of_file(path)).digest != blob:
                raise PeerError("the hub has another file than the job names")
            store.adopt(path, manifest)
        except _TooSlowError:
            if path.exists() and not store.part_path(blob).exists():
                path.chmod(PRIVATE_FILE)
                path.rename(store.part_path(blob))
            raise
        finally:
            path.unlink(missing_ok=True)

    def _pieces(self, file: PublishedFile, limit: int, deadline: float) -> Iterator[bytes]:
        url, held = f"{self.address.rstrip('/')}/{file.path}", bytearray()
        with (
            _AnonymousSession() as session,
            session.get(url, stream=True, timeout=_SILENT_SECONDS) as response,
        ):
            response.raise_for_status()
            # This returns whatever has come, so that a trickle cannot outlast the deadline.
            while received := response.raw.read1(_READ_BYTES, decode_content=True):
                trio.from_thread.check_cancelled()
                if (limit := limit - len(received)) < 0:
                    raise PeerError("the hub's file is too large")
                if time.monotonic() > deadline:
                    raise _TooSlowError("the hub's file comes too slowly")
                held += received
                if len(held) >= CHUNK_BYTES:
                    yield bytes(held)
                    held.clear()
        yield bytes(held)


class _AnonymousSession(requests.Session):
    """`requests` would sign in with the operator's .netrc, and open private models to a poster."""

    def __init__(self) -> None:
        super().__init__()
        self.auth = lambda request: request

    def rebuild_auth(self, *_: object) -> None:
        """Stay anonymous after a redirect too."""
