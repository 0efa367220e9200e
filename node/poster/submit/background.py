"""Run a stored job's commands in a process of their own, and write them out for a person."""

import shlex
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from ledger.keys import password_path, stated_address
from market.base.errors import InputError, TensorbidError
from node.net.places import LOOPBACK
from node.operator.deploy import may_hold_secret
from node.poster.records.advice import Verb
from node.poster.records.folder import JobFolder
from node.poster.records.history import job_network
from node.system.home import HOME_VARIABLE, Home
from node.system.processes import last_words, start_process, stop_processes

_START_SECONDS = 120
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Background:
    """A job's commands are run with this home and these flags."""

    home: Home
    listen: str = LOOPBACK
    keystore: Path | None = None
    password_file: Path | None = None
    rpc_url: str | None = None
    """This URL replaces the one that the job stored."""

    def validate(self) -> None:
        keystore = self.keystore or self.home.wallet
        if keystore.exists() and not (self.password_file or password_path(keystore).exists()):
            raise InputError(
                "A job in the background cannot ask for a password. Add --password-file."
            )

    def start(self, folder: JobFolder, verb: Verb = "resume") -> None:
        """Start the command, and return once the job is running or has run."""
        log = folder.path / "job.log"
        flags = (f"{flag}={value}" for flag, value in self._flags(verb, folder).items())
        command = [sys.executable, "-P", "-m", "cli", "job", verb, folder.path.name, *flags]
        folder.write_stop(None)
        process = start_process(command, log, {HOME_VARIABLE: str(self.home.root)})
        deadline = time.monotonic() + _START_SECONDS
        while True:
            # The process is checked first: if it ends in between, it has stored the last state.
            may_start = process.find() and time.monotonic() < deadline
            if folder.is_held:
                # Taking a job back may be a long download, which has deadlines of its own.
                deadline = time.monotonic() + _START_SECONDS
            is_running = folder.is_running()
            if (is_running and folder.has_started()) or folder.progress().state.is_over:
                return
            if not is_running and folder.stop():
                return
            if not may_start:
                stop_processes([process])
                reason = last_words(log).removeprefix("Error: ")
                raise TensorbidError(f"Job {folder.path.name[:10]} did not start: {reason}")
            time.sleep(_POLL_SECONDS)

    def spell(self, folder: JobFolder, verb: Verb, elsewhere: bool = False) -> str:
        """Write the command as its user can type it, ending in `--out DIR` if `elsewhere`."""
        flags, missing = self._flags(verb, folder), []
        if may_hold_secret(flags.get("--rpc-url", "")):
            del flags["--rpc-url"]
            missing.append("the same --rpc-url")
        if not self.keystore and not self._is_home_wallet(poster := folder.record().payer):
            missing.append(f"the --keystore of {poster}")
        aside = f" with {' and '.join(missing)}" if missing else ""
        words = ["job", verb, folder.path.name[:10], *(word for f in flags.items() for word in f)]
        return self.home.in_commands(
            f"`tensorbid {shlex.join(words)}{' --out DIR' * elsewhere}`{aside}"
        )

    def _is_home_wallet(self, address: str) -> bool:
        try:
            return stated_address(self.home.wallet) in (address, None)
        except InputError:
            return False

    def _flags(self, verb: Verb, folder: JobFolder) -> dict[str, str]:
        is_new_url = self.rpc_url != job_network(self.home, folder).rpc_url
        flags = {
            "--listen": verb == "resume" and self.listen != LOOPBACK and self.listen,
            "--keystore": self.keystore and self.keystore.absolute(),
            "--password-file": self.password_file and self.password_file.absolute(),
            "--rpc-url": is_new_url and self.rpc_url,
        }
        return {flag: str(value) for flag, value in flags.items() if value}
