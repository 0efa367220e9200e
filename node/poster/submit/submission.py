"""Let a `job submit` that was interrupted be typed again, without a second escrow."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from market.base.blobs import digest_of
from market.base.errors import TensorbidError
from market.base.files import write_file
from market.base.record import Digest, Record
from market.settings.request import Request
from node.poster.records.folder import JobFolder, JobState
from node.poster.scheduler import Draft
from node.runtime.connection import Connection


class _Submitted(Record):
    version: Literal[1] = 1
    command: Digest
    """This digest covers the network, the wallet, the settings and the output folder."""
    content: Digest
    """This digest covers the model or program, and the data."""


class Submission:
    """This matches one `job submit` with earlier ones like it that never answered their user."""

    def __init__(
        self, request: Request, out: Path | None, connection: Connection, hand_off: bool = False
    ) -> None:
        self._connection = connection
        place = out.resolve() if out else request.folder.resolve()
        stated = (connection.network.domain, connection.key.address, place, request.job)
        self._command = digest_of((ascii(stated) + "hand-off" * hand_off).encode())

    def interrupted(self) -> list[JobFolder]:
        """Return the jobs of the same command that are paused, or whose ids were never shown."""
        found = []
        for folder in JobFolder.all(self._connection.home):
            # A job that cannot be read cannot be carried on either.
            with suppress(TensorbidError, OSError):
                if _submitted(folder).command != self._command:
                    continue
                with _lock(folder).acquire(blocking=False):
                    state = folder.current_progress().state
                is_aborted = state in (JobState.FAILED, JobState.CANCELLED)
                if state is JobState.PAUSED or (_unanswered(folder).exists() and not is_aborted):
                    found.append(folder)
        return found

    def twin(self, draft: Draft) -> JobFolder | None:
        """Return an interrupted job that will give what `draft` would, if there is one."""
        now = self._connection.view.chain.now()
        for folder in self.interrupted():
            is_cancelled = folder.is_closing and folder.cancel_flag.exists()
            has_time = folder.is_closing or folder.record().terms.deadline > now
            if _submitted(folder).content == draft.content and has_time and not is_cancelled:
                return folder
        return None

    def note(self, folder: JobFolder, draft: Draft) -> None:
        submitted = _Submitted(command=self._command, content=draft.content)
        write_file(folder.path / "submitted.json", submitted.encode())


@contextmanager
def submitting(folder: JobFolder, *, detached: bool) -> Iterator[None]:
    """Keep other commands from taking this job for an interrupted one while this one lives.

    A `detached` job outlives a command that is killed, so it is marked until the block has ended.
    """
    try:
        lock = _lock(folder).acquire(timeout=1)
    except Timeout:
        raise TensorbidError(
            "Another command is submitting the same job. To run it twice, add --again."
        ) from None
    with lock:
        if detached:
            _unanswered(folder).touch()
        yield
        _unanswered(folder).unlink(missing_ok=True)


def _submitted(folder: JobFolder) -> _Submitted:
    return _Submitted.decode((folder.path / "submitted.json").read_bytes())


def _lock(folder: JobFolder) -> FileLock:
    return FileLock(folder.path / "submitting.lock")


def _unanswered(folder: JobFolder) -> Path:
    return folder.path / "unanswered"
