"""Look up a home's jobs. Nothing here needs a key, and only a lost job needs the chain."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from ledger.books import Books
from ledger.keys import stated_address
from market.base.errors import InputError, TensorbidError
from market.base.record import Digest
from market.settings.network import Network
from node.operator.config import load_network, with_rpc_url
from node.poster.records.folder import DamagedJobError, JobFolder, JobRecord, Progress
from node.poster.records.lost import lost_jobs, restore_payments
from node.poster.records.receipt import Receipt, itemise
from node.poster.records.summary import Summary, summarise
from node.runtime.connection import open_books
from node.system.home import Home

log = logging.getLogger(__name__)


def all_jobs(
    home: Home, keystore: Path | None = None, rpc_url: str | None = None
) -> list[JobFolder]:
    """Return the home's jobs and its wallet's lost ones, the oldest first.

    A job that neither its folder nor the chain can describe is left out, with a warning.
    """
    records: dict[JobFolder, JobRecord] = {}
    unreadable: dict[JobFolder, TensorbidError] = {}
    for folder in JobFolder.all(home):
        try:
            folder.progress()
            records[folder] = folder.record()
        except TensorbidError as error:
            unreadable[folder] = error
    damaged = {f.path.name for f, error in unreadable.items() if isinstance(error, DamagedJobError)}
    records |= {f: f.record() for f in _lost(home, keystore, rpc_url, damaged)}
    for folder in unreadable.keys() - records.keys():
        log.warning("%s", unreadable[folder])
    return sorted(records, key=lambda folder: records[folder].created)


def find_job(
    home: Home, name: str, keystore: Path | None = None, rpc_url: str | None = None
) -> JobFolder:
    """Return the job whose id starts with `name`. Ask the chain if no folder has its record."""
    try:
        (folder := JobFolder.find(home, name)).record()
    except (InputError, DamagedJobError):
        is_id = re.fullmatch(r"(0x)?[0-9a-f]{4,64}", name.strip().lower())
        known = all_jobs(home, keystore, rpc_url) if is_id else []
        (folder := JobFolder.find(home, name, besides=known)).record()
    if folder.progress().gas and not folder.is_running():
        restore_payments(home, job_network(home, folder, rpc_url), folder)
    return folder


def job_network(home: Home, folder: JobFolder, rpc_url: str | None = None) -> Network:
    """Return the network on which to carry a job on.

    Errors tell their reader to mend network.toml, so that file counts for as long as it describes
    the job's market. The job's own copy is for a home that has since moved to another.
    """
    record = folder.record()
    network = record.network
    with suppress(InputError):
        if (current := load_network(home)).domain == network.domain:
            url = current.rpc_url if folder.follows_network.exists() else network.rpc_url
            has_committee = set(record.terms.committee) <= set(current.committee)
            network = (current if has_committee else network).model_copy(update={"rpc_url": url})
    return with_rpc_url(network, rpc_url)


def job_summary(home: Home, folder: JobFolder) -> Summary:
    return summarise(*_look_up(home, folder))


def job_receipt(home: Home, folder: JobFolder) -> Receipt:
    return itemise(*_look_up(home, folder))


def _look_up(home: Home, folder: JobFolder) -> tuple[JobRecord, Progress, Books]:
    record = folder.record()
    return record, folder.current_progress(), open_books(home.poster_data, record.network)


def _lost(
    home: Home, keystore: Path | None, rpc_url: str | None, damaged: set[Digest]
) -> list[JobFolder]:
    if not home.network.exists():
        return []
    try:
        network = load_network(home, rpc_url=rpc_url)
    except InputError as error:
        log.warning("Cannot look for jobs that this home has no record of. %s", error)
        return []
    wallet = None
    with suppress(InputError):
        wallet = stated_address(keystore or home.wallet)
    return lost_jobs(home, network, wallet, damaged) if network.has_chain else []
