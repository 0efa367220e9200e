"""Take a job's money back when its home's disk has no room for a journal or the books."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from eth_account.signers.local import LocalAccount

from market.settings.network import Network
from node.operator.config import LOOPBACK
from node.poster.job import Abandoned, run_job
from node.poster.records.folder import JobFolder
from node.runtime.connection import Connection
from node.system.disk import lack_of_room
from node.system.home import Home


def find_room() -> Path | None:
    """Return a folder for temporary files whose disk is not full, if there is one."""
    places = map(Path, (os.environ.get("TMPDIR") or "/tmp", "/dev/shm"))
    return next((p for p in places if os.access(p, os.W_OK) and not lack_of_room(p)), None)


def refund_from(place: Path, folder: JobFolder, network: Network, key: LocalAccount) -> None:
    """End a job from a temporary home in `place`. Its own folder stays, to give the output later.

    None of the transactions can pay twice, so their journals need not outlive this call.
    """
    folder.request_cancel()
    folder.mark_closing()
    with TemporaryDirectory(prefix="tensorbid-", dir=place) as scratch:
        home = Home(Path(scratch))
        copy = JobFolder(home.jobs / folder.path.name)
        copy.write_record(folder.record())
        connection = Connection.open(home, network, key, home.poster_data)
        run_job(copy, connection, LOOPBACK, lambda _: None, scheduler=Abandoned)
