"""Find on the chain the jobs of which a home has no record, so that their money can come back."""

import logging
from collections.abc import Collection
from pathlib import Path

from ledger.books import Books, PaymentKind
from ledger.books.reports import OPEN_JOBS
from ledger.chain.contracts import MarketView
from market.base.errors import TensorbidError
from market.base.record import Digest
from market.protocol.messages import FRESH_STATE, Terms
from market.protocol.spec import FULL_COVERAGE, Spec
from market.protocol.task import Task
from market.settings.network import Network
from node.poster.records.folder import UNKNOWN_KIND, JobFolder, JobRecord
from node.runtime.connection import open_books
from node.system.home import Home

log = logging.getLogger(__name__)

_MOST_JOBS = 1000


def lost_jobs(
    home: Home, network: Network, wallet: str | None, damaged: Collection[Digest]
) -> list[JobFolder]:
    """Return folders that carry a stand-in record. Nothing is written to them.

    They are the `damaged` jobs that the chain has shown, and the jobs of `wallet` that have money
    to give back and no folder here. If the chain is down, the books say which those are.
    """
    books, wanted = open_books(home.poster_data, network), set(damaged)
    if wallet:
        try:
            wanted.update(books.reader(_checked_view(network)).unsettled_jobs(wallet))
        except TensorbidError as error:
            log.warning("Cannot ask the chain for jobs that this home has no record of. %s", error)
            wanted |= _open_in_books(books, wallet)
        wanted |= _unclaimed(books, wallet)
    # The folders are listed last, since a job's folder is written before its escrow is opened.
    wanted -= {folder.path.name for folder in JobFolder.all(home)} - set(damaged)
    found = []
    for job, (row, opened) in books.reports.jobs(wanted).items():
        path = home.jobs / job
        found.append(JobFolder(path, _stand_in(path, network, Terms.decode(row.terms), opened)))
    return found


def restore_payments(home: Home, network: Network, folder: JobFolder) -> None:
    """Read a job's events again if the home's books have lost them and the chain answers."""
    books, job = open_books(home.poster_data, network), folder.path.name
    if network.has_chain and books.is_job_open(job) is None:
        try:
            reader = books.reader(_checked_view(network))
            if folder.progress().state.is_over:
                reader.find_job(job)
            else:
                # This search has a time limit, and a refund may be waiting.
                reader.unsettled_jobs(folder.record().terms.poster)
        except TensorbidError as error:
            log.warning("The job's amounts are not in the books, and so show as 0. %s", error)


def _checked_view(network: Network) -> MarketView:
    """Return a view of the job's own market. Another chain's blocks would corrupt the books."""
    view = MarketView(network)
    view.validate_deployment()
    return view


def _open_in_books(books: Books, poster: str) -> set[Digest]:
    escrows = books.reports.page([PaymentKind.ESCROW], _MOST_JOBS, None, poster, OPEN_JOBS)
    return {escrow.job for escrow in escrows if escrow.job}


def _unclaimed(books: Books, poster: str) -> set[Digest]:
    """Return the job of the poster's last refund, unless a claim followed. One claim pays all."""
    latest = books.reports.page([PaymentKind.REFUND, PaymentKind.CLAIM], 1, account=poster)
    return {payment.job for payment in latest if payment.job}


def _stand_in(path: Path, network: Network, terms: Terms, opened: int) -> JobRecord:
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
    return JobRecord(
        id=path.name,
        name="(no record)",
        created=opened,
        network=network,
        terms=terms,
        spec=spec,
        max_cost=terms.budget,
        out=str(path / "out"),
    )
