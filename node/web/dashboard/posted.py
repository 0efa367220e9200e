"""The jobs that this home has posted on one network. Only their folders hold names and curves."""

import glob
import logging
import os
import threading
from dataclasses import dataclass
from pathlib import Path

from market.base.errors import TensorbidError
from market.base.record import Digest
from market.protocol.signing import Domain
from node.poster.records.folder import JobFolder, JobRecord, JobState, Progress
from node.system.home import Home

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Posted:
    record: JobRecord
    progress: Progress


@dataclass(frozen=True)
class _Seen:
    stamp: int
    posted: Posted | None
    """None if the job is another network's, or cannot be read."""


class PostedJobs:
    def __init__(self, home: Home, domain: Domain) -> None:
        self._folder = home.jobs
        self._domain = domain
        self._seen: dict[Digest, _Seen] = {}
        self._turn = threading.Lock()

    def read(self) -> dict[Digest, Posted]:
        """Newest first. Blocks, but reads again only the folders that may have changed."""
        with self._turn:
            self._seen = {
                job: self._look(job, stamp) for job, stamp in _stamps(self._folder).items()
            }
            found = [(job, seen.posted) for job, seen in self._seen.items() if seen.posted]
        return dict(sorted(found, key=lambda pair: (pair[1].record.created, pair[0]), reverse=True))

    def _look(self, job: Digest, stamp: int) -> _Seen:
        seen = self._seen.get(job)
        if seen is not None and seen.stamp == stamp and not _may_change_unseen(seen.posted):
            return seen
        folder = JobFolder(self._folder / job)
        try:
            return _Seen(stamp, self._load(folder))
        except (TensorbidError, OSError) as error:
            if not folder.has_started():
                # It may be being filed.
                return _Seen(-1, None)
            log.warning("%s", error)
            return _Seen(stamp, None)

    def _load(self, folder: JobFolder) -> Posted | None:
        record = folder.record()
        if record.network.domain != self._domain:
            return None
        return Posted(record, folder.current_progress())


def _may_change_unseen(posted: Posted | None) -> bool:
    """A process that is killed pauses its job, and writes nothing."""
    return posted is not None and posted.progress.state in (JobState.OPEN, JobState.RUNNING)


def _stamps(jobs: Path) -> dict[Digest, int]:
    """When each job last stored its progress."""
    stamps = {}
    # Every request does this for every job, and pathlib would take most of the time.
    for job in glob.glob("0x*", root_dir=jobs):  # noqa: PTH207
        try:
            stamps[job] = os.stat(f"{jobs}/{job}/progress.json").st_mtime_ns  # noqa: PTH116
        except OSError:
            stamps[job] = 0
    return stamps
