"""Settles a job if its caller dies: `python -m node.poster.stages.watchdog FOLDER LISTEN CALLER`.

It loads nothing large until then. The key comes on stdin, since its password may have been typed.
"""

import logging
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from market.base.errors import TensorbidError
from node.system.processes import ProcessId

if TYPE_CHECKING:
    from eth_account.signers.local import LocalAccount

    from node.poster.records.folder import JobFolder

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_PAUSES = (0, 2, 5, 15, 60, 300, 900, 3600)
"""The seconds before each try. The chain may be down, or the caller's child may hold the job."""


class Watchdog:
    def __init__(self, folder: "JobFolder", key: "LocalAccount", listen: str) -> None:
        caller = ProcessId.of(os.getpid()).encode().decode()
        command = [sys.executable, "-P", "-m", __name__, str(folder.path), listen, caller]
        with (folder.path / "job.log").open("ab") as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=folder.path,
                start_new_session=True,
            )
        assert self._process.stdin is not None
        with self._process.stdin as pipe:
            pipe.write(bytes(key.key).hex().encode() + b"\n")

    def dismiss(self) -> None:
        self._process.kill()
        self._process.wait()


def _cancel(path: Path, secret: str, listen: str) -> None:
    from eth_account import Account

    from node.poster.job import run_job
    from node.poster.records.folder import JobFolder
    from node.poster.records.history import job_network
    from node.runtime.connection import Connection
    from node.system.home import Home

    folder, home = JobFolder(path), Home(path.parents[1])
    if folder.progress().state.is_over:
        return
    key = Account.from_key(secret)
    connection = Connection.open(home, job_network(home, folder), key, home.poster_data)
    log.info("The job is %s.", run_job(folder, connection, listen, lambda _: None).state)


def main() -> None:
    path, listen, caller = Path(sys.argv[1]), sys.argv[2], ProcessId.decode(sys.argv[3])
    secret = sys.stdin.readline().strip()
    while caller.find():
        time.sleep(_POLL_SECONDS)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    for pause in _PAUSES:
        time.sleep(pause)
        if not path.exists():
            return
        try:
            _cancel(path, secret, listen)
            return
        except TensorbidError as error:
            log.warning("Cannot settle the job yet: %s", error)
    sys.exit(f"Error: The job is not settled. Run `tensorbid job cancel {path.name[:10]}`.")


if __name__ == "__main__":
    main()
