"""These routes describe leases, audits and payments, from the books and this home's own jobs.

Each route's handler runs in a thread, and its docstring goes into the OpenAPI document.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated

from fastapi import APIRouter, Query

from ledger.books import PaymentKind, PaymentRow
from ledger.books.reports import Jobs, Replays
from ledger.books.tables import LeaseRow
from market.base.record import Digest
from market.protocol.arithmetic import INEXACT
from market.protocol.lease import LeaseState
from market.protocol.messages import Bid
from node.web.dashboard import answers
from node.web.dashboard.paging import Paged, Paging
from node.web.dashboard.posted import OwnJobs, Posted
from node.web.dashboard.short_ids import AddressStart, JobStart, find_account, find_job
from node.web.dashboard.sources import Read, Sources

router = APIRouter()


@router.get("/leases")
def list_leases(
    sources: Read, paging: Paged, job: JobStart | None = None, miner: AddressStart | None = None
) -> answers.Page[answers.Lease]:
    """List leases, newest first."""
    own = sources.posted.read()
    return _leases(sources, own, paging, *_filters(sources, own, miner, job))


@router.get("/audits")
def list_audits(sources: Read, paging: Paged) -> answers.Audits:
    """List how many of each lease's tasks were replayed, newest lease first."""
    own = sources.posted.read()
    page = _leases(sources, own, paging, None, None if sources.has_verifier_books else own.keys())
    if sources.has_verifier_books:
        agreed, differed = sources.books.reports.replays()
        replayed = agreed + differed
        return answers.Audits(
            **dict(page), source="verifier", replayed=replayed, proved=None, differed=differed
        )
    checks = [job.checks() for job in own.values()]
    proved = sum(each.proved for each in checks)
    replayed = proved + sum(each.unproved for each in checks)
    return answers.Audits(
        **dict(page), source="poster", replayed=replayed, proved=proved, differed=None
    )


@router.get("/slashes")
def list_slashes(
    sources: Read, paging: Paged, miner: AddressStart | None = None, job: JobStart | None = None
) -> answers.Page[answers.Slash]:
    """List slashes, newest first."""
    own, reports = sources.posted.read(), sources.books.reports
    burns, cursor = paging.of_payments(
        reports, [PaymentKind.BURN], *_filters(sources, own, miner, job)
    )
    totals = reports.lease_totals(_jobs_by_lease(burns))
    items = [
        answers.Slash(
            **_origin(own, burn),
            miner=burn.account,
            compensation=totals[str(burn.lease)].of(PaymentKind.COMPENSATION),
            burned=burn.amount,
        )
        for burn in burns
    ]
    return answers.Page[answers.Slash](items=items, next=cursor)


@router.get("/payments")
def list_payments(
    sources: Read,
    paging: Paged,
    kind: Annotated[list[PaymentKind] | None, Query(max_length=len(PaymentKind))] = None,
    account: AddressStart | None = None,
    job: JobStart | None = None,
) -> answers.Page[answers.Payment]:
    """List every movement of tokens, newest first. `kind` may be given several times."""
    own, kinds = sources.posted.read(), sorted(set(kind or PaymentKind))
    rows, cursor = paging.of_payments(
        sources.books.reports, kinds, *_filters(sources, own, account, job)
    )
    items = [
        answers.Payment(**_origin(own, row), kind=row.kind, account=row.account, amount=row.amount)
        for row in rows
    ]
    return answers.Page[answers.Payment](items=items, next=cursor)


def _filters(
    sources: Sources, own: OwnJobs, account: str | None, job: str | None
) -> tuple[str | None, Jobs | None]:
    """Return the whole address and the whole id that a list is limited to."""
    jobs = [find_job(sources, own, job)] if job else None
    return account and find_account(sources, account), jobs


def _leases(
    sources: Sources, own: OwnJobs, paging: Paging, miner: str | None, among: Jobs | None
) -> answers.Page[answers.Lease]:
    reports = sources.books.reports
    bonds, cursor = paging.of_payments(reports, [PaymentKind.BOND], miner, among)
    jobs = _jobs_by_lease(bonds)
    rows, sums = reports.leases(jobs.keys()), reports.lease_totals(jobs)
    delivered, replays = reports.deliveries_of(jobs.keys()), reports.replays_of(jobs.keys())
    found = []
    # A reorg may have taken a lease away since its bond was read.
    for row, opened in ((rows[b.lease], b.time) for b in bonds if b.lease in rows):
        bid, totals, tasks = Bid.decode(row.bid), sums[row.id], delivered.get(row.id)
        found.append(
            answers.Lease(
                id=row.id,
                job=row.job,
                job_name=_name(own, row.job),
                miner=row.miner,
                wallet=bid.wallet,
                opened=opened,
                state=LeaseState(row.state),
                units=bid.units,
                sound_units=row.sound,
                price=bid.price,
                bond=bid.bond,
                paid=totals.of(PaymentKind.PAY),
                fees=totals.of(PaymentKind.FEE),
                slashed=totals.slashed,
                proved=own[row.job].proved(row.id) if row.job in own else None,
                is_inexact=bid.arithmetic == INEXACT,
                **_audit_counts(sources, own.get(row.job), row, tasks, replays.get(row.id)),
            )
        )
    return answers.Page[answers.Lease](items=found, next=cursor)


def _audit_counts(
    sources: Sources,
    job: Posted | None,
    lease: LeaseRow,
    tasks: int | None,
    replays: Replays | None,
) -> Mapping[str, int | None]:
    if sources.has_verifier_books and (tasks or replays):
        agreed, differed = replays or Replays()
        return {"tasks": tasks, "replayed": agreed + differed, "differed": differed}
    if job and (counts := job.progress.leases.get(lease.id)):
        proved = job.proved(lease.id)
        replayed = counts.audited if lease.state == LeaseState.OPEN or proved is None else proved
        return {"tasks": counts.tasks, "replayed": replayed, "differed": None}
    return {"tasks": tasks, "replayed": None, "differed": None}


def _origin(own: OwnJobs, row: PaymentRow) -> Mapping[str, object]:
    place = {"time": row.time, "block": row.block, "transaction": row.transaction}
    return {**place, "job": row.job, "job_name": _name(own, row.job), "lease": row.lease}


def _name(own: OwnJobs, job: Digest | None) -> str | None:
    return own[job].record.name if job and job in own else None


def _jobs_by_lease(rows: Sequence[PaymentRow]) -> dict[Digest, Digest]:
    return {str(row.lease): str(row.job) for row in rows}
