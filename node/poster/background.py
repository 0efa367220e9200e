"""Runs a filed job in a process of its own, which outlives whatever started it."""

import sys
import time
from dataclasses import dataclass
from pathlib import Path

from ledger.keys import password_path
from market.errors import InputError, TensorbidError
from node.home import HOME_VARIABLE, Home
from node.poster.folder import JobFolder
from node.processes import last_words, start_process, stop_processes

_START_SECONDS = 120
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Background:
    home: Home
    listen: str
    keystore: Path | None = None
    password_file: Path | None = None
    rpc_url: str | None = None
    """In place of the one that the job was filed with."""

    def validate(self) -> None:
        keystore = self.keystore or self.home.wallet
        if keystore.exists() and not (self.password_file or password_path(keystore).exists()):
            raise InputError(
                "A job in the background cannot ask for a password. Add --password-file."
            )

    def start(self, folder: JobFolder) -> None:
        """Returns once the job runs or is over."""
        log = _log(folder)
        process = start_process(self._command(folder), log, {HOME_VARIABLE: str(self.home.root)})
        deadline = time.monotonic() + _START_SECONDS
        while True:
            # Asked first: a process that ends in between has by then stored the job's last state.
            may_start = process.find() and time.monotonic() < deadline
            if folder.has_started() and (folder.is_running() or folder.progress().state.is_over):
                return
            if not may_start:
                stop_processes([process])
                reason = last_error(folder) or last_words(log)
                raise TensorbidError(f"Job {folder.path.name[:10]} did not start: {reason}")
            time.sleep(_POLL_SECONDS)

    def _command(self, folder: JobFolder) -> list[str]:
        is_new_url = self.rpc_url != folder.record().network.rpc_url
        flags = {
            "--listen": self.listen,
            "--keystore": self.keystore and self.keystore.absolute(),
            "--password-file": self.password_file and self.password_file.absolute(),
            "--rpc-url": is_new_url and self.rpc_url,
        }
        given = (f"{flag}={value}" for flag, value in flags.items() if value)
        return [sys.executable, "-P", "-m", "cli", "job", "resume", folder.path.name, *given]


def last_error(folder: JobFolder) -> str | None:
    """The error with which the job's last background process ended, if it gave one."""
    log = _log(folder)
    lines = log.read_text(errors="replace").splitlines()[-2:] if log.exists() else []
    errors = (line.removeprefix("Error: ") for line in lines[::-1] if line.startswith("Error: "))
    return next(errors, None)


def _log(folder: JobFolder) -> Path:
    return folder.path / "job.log"
