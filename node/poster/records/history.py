"""Look up a home's jobs. Nothing here needs a key, and only a lost job needs the chain."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from ledger.books import Books, PaymentKind
from ledger.books.reports import OPEN_JOBS
from ledger.chain.contracts import MarketView
from ledger.keys import stated_address
from market.base.errors import InputError, TensorbidError
from market.base.record import Digest
from market.protocol.messages import FRESH_STATE, HandOff, Terms
from market.protocol.spec import FULL_COVERAGE, Spec
from market.protocol.task import Task
from market.settings.network import Network
from node.operator.config import load_network, with_rpc_url
from node.poster.records.folder import UNKNOWN_KIND, DamagedJobError, JobFolder, JobRecord, Progress
from node.poster.records.receipt import Receipt, itemise
from node.poster.records.summary import Summary, summarise
from node.runtime.connection import open_books
from node.system.home import Home

log = logging.getLogger(__name__)

_MOST_JOBS = 1000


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
        _restore_payments(home, job_network(home, folder, rpc_url), folder)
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
            is_named = set(record.terms.committee) <= set(current.committee)
            has_committee = is_named or current.has_committee_on_chain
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
    """Return folders with a stand-in record, so that money can come back. Nothing is written.

    They are the `damaged` jobs that the chain has shown, and the wallet's jobs that have money
    to give back and no folder here. If the chain is down, the books say which those are.
    """
    try:
        network = load_network(home, rpc_url=rpc_url) if home.network.exists() else None
    except InputError as error:
        log.warning("Cannot look for jobs that this home has no record of. %s", error)
        return []
    if network is None or not network.has_chain:
        return []
    books, wanted, wallet = open_books(home.poster_data, network), set(damaged), None
    with suppress(InputError):
        wallet = stated_address(keystore or home.wallet)
    if wallet:
        wanted |= _with_money(books, network, wallet)
    # The folders are listed last, since a job's folder is written before its escrow is opened.
    wanted -= {folder.path.name for folder in JobFolder.all(home)} - damaged
    return [
        _stand_in(home.jobs / job, network, Terms.decode(row.terms), row.poster, opened)
        for job, (row, opened) in books.reports.jobs(wanted).items()
    ]


def _with_money(books: Books, network: Network, poster: str) -> set[Digest]:
    try:
        jobs = set(books.reader(checked_view(network)).unsettled_jobs(poster))
    except TensorbidError as error:
        log.warning("Cannot ask the chain for jobs that this home has no record of. %s", error)
        escrows = books.reports.page([PaymentKind.ESCROW], _MOST_JOBS, None, poster, OPEN_JOBS)
        jobs = {escrow.job for escrow in escrows if escrow.job}
    # The job of the last refund counts too, unless a claim followed. One claim pays all.
    latest = books.reports.page([PaymentKind.REFUND, PaymentKind.CLAIM], 1, account=poster)
    return jobs | {payment.job for payment in latest if payment.job}


def _restore_payments(home: Home, network: Network, folder: JobFolder) -> None:
    """Read a job's events again if the home's books have lost them and the chain answers."""
    books, job = open_books(home.poster_data, network), folder.path.name
    if network.has_chain and books.is_job_open(job) is None:
        try:
            reader = books.reader(checked_view(network))
            if folder.progress().state.is_over:
                reader.find_job(job)
            else:
                # This search has a time limit, and a refund may be waiting.
                reader.unsettled_jobs(folder.record().payer)
        except TensorbidError as error:
            log.warning("The job's amounts are not in the books, and so show as 0. %s", error)


def checked_view(network: Network) -> MarketView:
    """Return a view of the job's own market. Another chain's blocks would corrupt the books."""
    view = MarketView(network)
    view.validate_deployment()
    return view


def _stand_in(path: Path, network: Network, terms: Terms, payer: str, opened: int) -> JobFolder:
    """Make a record from the chain's terms, which are all that a refund needs."""
    spec = Spec(
        kind=UNKNOWN_KIND,
        work=FRESH_STATE,
        inputs=(),
        probe=Task(units=1, inputs=(), parameters={}),
        effort=1,
        task_units=1,
        task_seconds=network.timing.task_seconds(0),
        max_blob_bytes=1,
        coverage=FULL_COVERAGE,
    )
    # Of a hand-off, a refund needs only to know who paid.
    hand_off = HandOff(job=path.name, sponsor=payer, coordinator=payer, fee=0)
    record = JobRecord(
        id=path.name,
        name="(no record)",
        created=opened,
        network=network,
        terms=terms,
        spec=spec,
        max_cost=terms.budget,
        out=str(path / "out"),
        hand_off=None if payer == terms.poster else hand_off,
    )
    return JobFolder(path, record)
