"""Take a job's money back where its output cannot be had: on a full disk, or from a coordinator."""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from eth_account.signers.local import LocalAccount

from ledger.chain.client import RevertedError
from market.base.errors import TensorbidError
from market.protocol.hand_off import UnconfirmedError
from market.settings.network import Network
from node.net.places import LOOPBACK
from node.poster.handoff.taking_back import Purpose, take_back
from node.poster.job import Abandoned, run_job
from node.poster.records.custody import job_key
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


def take_back_with_wallet(folder: JobFolder, wallet: Connection, purpose: Purpose) -> None:
    """Take a job back from its coordinator, and its money even if that fails."""
    record, view, account = folder.record(), wallet.view, wallet.account
    folder.custody.write_key(job_key(wallet.key, record.terms.salt))
    if purpose == "cancel":
        # This comes first, so that a coordinator which drags out the copying can hire no more.
        folder.mark_closing()
        account.flush()
        if view.is_job_open(record.id):
            with suppress(RevertedError):
                account.close(record.terms)
    try:
        take_back(wallet.home, wallet.network, folder, purpose)
    except TensorbidError as error:
        if purpose == "cancel" and isinstance(error, UnconfirmedError) and (place := find_room()):
            refund_from(place, folder, wallet.network, wallet.key)
        elif view.is_job_open(record.id) is False and view.credit(record.payer):
            account.claim(record.payer)
        else:
            raise
        error.args = (f"{error} What the job has refunded is in the wallet.",)
        raise
