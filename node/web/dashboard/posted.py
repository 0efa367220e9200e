"""Reads the jobs that this home posted on one network. Only their folders hold names and curves."""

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

_ACTIVE = (JobState.OPEN, JobState.RUNNING)


@dataclass(frozen=True)
class Posted:
    record: JobRecord
    progress: Progress


@dataclass(frozen=True)
class _CacheEntry:
    stamp: int
    posted: Posted | None
    """This is None if the job is another network's, or cannot be read."""


class PostedJobs:
    def __init__(self, home: Home, domain: Domain) -> None:
        self._folder = home.jobs
        self._domain = domain
        self._cache: dict[Digest, _CacheEntry] = {}
        self._lock = threading.Lock()

    def read(self) -> dict[Digest, Posted]:
        """Return the jobs, newest first. This blocks, but rereads only what may have changed."""
        with self._lock:
            stamps = _stamps(self._folder)
            self._cache = {job: self._refresh(job, stamp) for job, stamp in stamps.items()}
            found = [(job, entry.posted) for job, entry in self._cache.items() if entry.posted]
        return dict(sorted(found, key=lambda pair: (pair[1].record.created, pair[0]), reverse=True))

    def _refresh(self, job: Digest, stamp: int) -> _CacheEntry:
        entry = self._cache.get(job)
        # An active job is always read again. Killing its process pauses it, but changes no file.
        is_active = entry and entry.posted and entry.posted.progress.state in _ACTIVE
        if entry and entry.stamp == stamp and not is_active:
            return entry
        folder = JobFolder(self._folder / job)
        try:
            record = folder.record()
            is_ours = record.network.domain == self._domain
            posted = Posted(record, folder.current_progress()) if is_ours else None
            return _CacheEntry(stamp, posted)
        except (TensorbidError, OSError) as error:
            if not folder.has_started():
                # The job's folder may still be being written.
                return _CacheEntry(-1, None)
            log.warning("%s", error)
            return _CacheEntry(stamp, None)


def _stamps(jobs: Path) -> dict[Digest, int]:
    """Return when each job last stored its progress."""
    stamps = {}
    # Every request does this for every job, and pathlib would take most of the time.
    for job in glob.glob("0x*", root_dir=jobs):  # noqa: PTH207
        try:
            stamps[job] = os.stat(f"{jobs}/{job}/progress.json").st_mtime_ns  # noqa: PTH116
        except OSError:
            stamps[job] = 0
    return stamps
