"""Finds on the chain the jobs of which a home has no record, so that their money can come back."""

import logging
from collections.abc import Collection
from pathlib import Path

from ledger.books import Books, PaymentKind
from ledger.contracts import MarketView
from market.errors import TensorbidError
from market.messages import FRESH_STATE, Terms
from market.network import Network
from market.record import Digest
from market.spec import FULL_COVERAGE, Spec
from market.task import Task
from node.connection import open_books
from node.home import Home
from node.poster.folder import UNKNOWN_KIND, JobFolder, JobRecord

log = logging.getLogger(__name__)


def lost_jobs(
    home: Home, network: Network, posters: Collection[str], damaged: Collection[Digest]
) -> list[JobFolder]:
    """Return folders that carry a stand-in record. Nothing is written to them.

    They are the `damaged` jobs that the chain has shown, and the jobs of `posters` that have money
    to give back and no folder here. If the chain is down, the books say which those are.
    """
    books, wanted = open_books(home.poster_data, network), set(damaged)
    try:
        view = MarketView(network)
        view.validate_deployment()
        for poster in posters:
            wanted |= _unsettled(books, view, poster)
    except TensorbidError as error:
        log.warning("Cannot ask the chain for jobs that this home has no record of. %s", error)
    wanted.update(*(_unclaimed(books, poster) for poster in posters))
    # Listed last, since a job's folder is written before its escrow is opened.
    wanted -= {folder.path.name for folder in JobFolder.all(home)} - set(damaged)
    return [
        JobFolder(path, _stand_in(path, network, Terms.decode(row.terms), opened))
        for job, (row, opened) in books.reports.jobs(wanted).items()
        for path in [home.jobs / job]
    ]


def _unsettled(books: Books, view: MarketView, poster: str) -> set[Digest]:
    books.follow(view)
    jobs = [str(each.job) for each in books.reports.page([PaymentKind.ESCROW], 10**6, None, poster)]
    return {job for job, totals in books.reports.job_totals(jobs).items() if totals.in_escrow}


def _unclaimed(books: Books, poster: str) -> set[Digest]:
    """The job of the poster's last refund, if no claim followed. One claim pays them all."""
    latest = books.reports.page([PaymentKind.REFUND, PaymentKind.CLAIM], 1, account=poster)
    return {payment.job for payment in latest if payment.job}


def _stand_in(path: Path, network: Network, terms: Terms, opened: int) -> JobRecord:
    """The chain has the terms, which are all that a refund needs. It has no more of the work."""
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
