"""Reads the jobs that this home posted on one network. Only their folders hold names and curves."""

import glob
import logging
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from market.base.errors import TensorbidError
from market.base.record import Digest
from market.protocol.signing import Domain
from node.poster.records.advice import how_to_fetch, next_steps, pause_reason
from node.poster.records.folder import JobFolder, JobRecord, JobState, LeaseCounts, Progress
from node.poster.submit.background import Background
from node.system.home import Home
from node.web.dashboard.answers import Checks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Posted:
    folder: JobFolder
    record: JobRecord
    progress: Progress
    is_held: bool
    asked: int | None
    """The coordinator that holds the job was last asked about it at this time."""
    pause_reason: str | None
    next_steps: str | None

    @classmethod
    def read(cls, home: Home, folder: JobFolder, record: JobRecord) -> Self:
        """Read a job's progress, with the advice that `job status` gives."""
        is_held, progress = folder.is_held, folder.current_progress()
        spell, asked, reason, steps = partial(Background(home).spell, folder), None, None, None
        if progress.state is JobState.PAUSED:
            reason, steps = pause_reason(folder), next_steps(folder, folder.stop(), spell)
        elif is_held and progress.state.is_over:
            steps = how_to_fetch(folder, spell)
        with suppress(FileNotFoundError):
            asked = int(folder.custody.status.stat().st_mtime)
        return cls(folder, record, progress, is_held, asked, reason, steps)

    def proved(self, lease: Digest) -> int | None:
        """Return how many replays were proved to this home. A coordinator's count is no proof."""
        return None if self.is_held else self.progress.leases.get(lease, LeaseCounts()).proved

    def checks(self) -> Checks:
        leases = self.progress.leases
        proved = {lease: n for lease in leases if (n := self.proved(lease)) is not None}
        return Checks(
            tasks=sum(counts.tasks for counts in leases.values()),
            proved=sum(proved.values()),
            unproved=sum(leases[lease].audited for lease in leases.keys() - proved.keys()),
        )

    def may_have_changed(self) -> bool:
        """Whether the job may have changed, though its folder's own time is the same.

        A process that starts or is killed changes no file, and a coordinator's news is stored in a
        folder below.
        """
        if self.progress.state is JobState.PAUSED:
            return self.is_held or self.folder.is_running()
        return self.is_held or not self.progress.state.is_over


OwnJobs = Mapping[Digest, Posted]


@dataclass(frozen=True)
class _CacheEntry:
    stamp: int
    posted: Posted | None
    """This is None if the job is another network's, or cannot be read."""

    def is_current(self, stamp: int) -> bool:
        return stamp == self.stamp and not (self.posted and self.posted.may_have_changed())


class PostedJobs:
    def __init__(self, home: Home, domain: Domain) -> None:
        self._home = home
        self._domain = domain
        self._cache: dict[Digest, _CacheEntry] = {}
        self._lock = threading.Lock()

    def read(self) -> dict[Digest, Posted]:
        """Return the jobs, newest first. This blocks, but rereads only what may have changed."""
        with self._lock:
            stamps = _stamps(self._home.jobs)
            self._cache = {job: self._refresh(job, stamp) for job, stamp in stamps.items()}
            found = [(job, entry.posted) for job, entry in self._cache.items() if entry.posted]
        return dict(sorted(found, key=lambda pair: (pair[1].record.created, pair[0]), reverse=True))

    def _refresh(self, job: Digest, stamp: int) -> _CacheEntry:
        entry = self._cache.get(job)
        try:
            if entry and entry.is_current(stamp):
                return entry
            folder = JobFolder(self._home.jobs / job)
            record = folder.record()
            is_ours = record.network.domain == self._domain
            return _CacheEntry(stamp, Posted.read(self._home, folder, record) if is_ours else None)
        except (TensorbidError, OSError) as error:
            if not JobFolder(self._home.jobs / job).has_started():
                # The job's folder may still be being written.
                return _CacheEntry(-1, None)
            log.warning("%s", error)
            return _CacheEntry(stamp, None)


def _stamps(jobs: Path) -> dict[Digest, int]:
    """Return when a file was last added to, replaced in or removed from each job's folder."""
    stamps = {}
    # Every request does this for every job, and pathlib would take most of the time.
    for job in glob.glob("0x*", root_dir=jobs):  # noqa: PTH207
        with suppress(OSError):
            stamps[job] = os.stat(f"{jobs}/{job}").st_mtime_ns  # noqa: PTH116
    return stamps
