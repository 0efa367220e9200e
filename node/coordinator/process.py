"""Starts and stops the process of one handed-off job."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import psutil
from pydantic import Field

from market.base.files import writing
from market.base.record import Record
from market.settings.network import Network

CRASHED, PAUSED, UNUSABLE = 1, 3, 4
"""The process exits with one of these, or with 0 once the job is over."""
STOP_SECONDS = 4


class JobLaunch(Record):
    """A job's process reads these settings from a pipe, since they hold the node's key."""

    key: Annotated[str, Field(repr=False)]
    network: Network
    home: str
    memory: int
    threads: int | None


class JobProcess:
    """This is the child process that runs one handed-off job. Every method blocks."""

    def __init__(self, folder: Path, launch: JobLaunch) -> None:
        command = [sys.executable, "-P", "-m", "node.coordinator.runner", str(folder)]
        with writing(folder), (folder / "job.log").open("ab") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )
        assert self._process.stdin
        self._pipe = self._process.stdin
        with suppress(BrokenPipeError):
            self._pipe.write(launch.encode() + b"\n")
            self._pipe.flush()

    def exit_code(self) -> int | None:
        return self._process.poll()

    def memory(self) -> int:
        try:
            return psutil.Process(self._process.pid).memory_info().rss
        except psutil.NoSuchProcess:
            return 0

    def stop(self) -> None:
        with suppress(BrokenPipeError):
            self._pipe.close()
        try:
            self._process.wait(STOP_SECONDS + 1)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait(STOP_SECONDS)
