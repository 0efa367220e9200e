"""These routes describe jobs, leases and payments, from the books and this home's own jobs.

Each route's handler runs in a thread, and its docstring goes into the OpenAPI document.
"""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Path, Query
from pydantic import AfterValidator

from ledger.books import Books, PaymentKind, PaymentRow
from ledger.books.reports import OPEN_JOBS, Jobs, Replays, Totals
from ledger.books.tables import LeaseRow
from market.base.record import Digest
from market.protocol.lease import LeaseState
from market.protocol.messages import Bid, Terms
from market.settings.network import TypedAddress
from node.poster.records.summary import summarise
from node.poster.records.verdict import training_warnings
from node.web.dashboard import answers
from node.web.dashboard.paging import Paged, Paging
from node.web.dashboard.posted import Posted
from node.web.dashboard.sources import Read, Sources

_JOB_ID = r"^0x[0-9a-fA-F]{64}$"
_CURVE_POINTS = 400
_LISTED_CURVE_POINTS = 24

Scope = Literal["all", "open", "posted"]
JobId = Annotated[str, AfterValidator(str.lower)]
OfJob = Annotated[JobId | None, Query(pattern=_JOB_ID)]
OwnJobs = Mapping[Digest, Posted]

router = APIRouter()


@router.get("/jobs")
def list_jobs(
    sources: Read, paging: Paged, scope: Scope = "all", poster: TypedAddress | None = None
) -> answers.Page[answers.Job]:
    """List jobs, newest first. `open` jobs can still hire, and `posted` ones are this home's."""
    own = sources.posted.read()
    if scope == "posted":
        chosen = [job for job, each in own.items() if poster in (None, each.record.payer)]
        jobs, cursor = paging.of_list(lambda start, stop: chosen[start:stop])
    else:
        reports, among = sources.books.reports, OPEN_JOBS if scope == "open" else None
        escrows, cursor = paging.of_payments(reports, [PaymentKind.ESCROW], poster, among)
        jobs = [str(escrow.job) for escrow in escrows]
    items = _jobs(sources.books, own, jobs, _LISTED_CURVE_POINTS)
    return answers.Page[answers.Job](items=items, next=cursor)


@router.get("/jobs/{job}")
def get_job(sources: Read, job: Annotated[JobId, Path(pattern=_JOB_ID)]) -> answers.Job:
    """Return one job, with more points of its curve than the list gives."""
    if found := _jobs(sources.books, sources.posted.read(), [job], _CURVE_POINTS):
        return found[0]
    raise HTTPException(HTTPStatus.NOT_FOUND, "The books show no such job. Check its id.")


@router.get("/leases")
def list_leases(
    sources: Read, paging: Paged, job: OfJob = None, miner: TypedAddress | None = None
) -> answers.Page[answers.Lease]:
    """List leases, newest first."""
    return _leases(sources, sources.posted.read(), paging, miner, [job] if job else None)


@router.get("/audits")
def list_audits(sources: Read, paging: Paged) -> answers.Audits:
    """List how many of each lease's tasks were replayed, newest lease first."""
    own = sources.posted.read()
    page = _leases(sources, own, paging, None, None if sources.has_verifier_books else own.keys())
    if sources.has_verifier_books:
        agreed, differed = sources.books.reports.replays()
        replayed = agreed + differed
        return answers.Audits(**dict(page), source="verifier", replayed=replayed, differed=differed)
    counts = (each for job in own.values() for each in job.progress.leases.values())
    replayed = sum(each.audited if each.proved is None else each.proved for each in counts)
    return answers.Audits(**dict(page), source="poster", replayed=replayed, differed=None)


@router.get("/slashes")
def list_slashes(
    sources: Read, paging: Paged, miner: TypedAddress | None = None
) -> answers.Page[answers.Slash]:
    """List slashes, newest first."""
    own, reports = sources.posted.read(), sources.books.reports
    burns, cursor = paging.of_payments(reports, [PaymentKind.BURN], miner)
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
    account: TypedAddress | None = None,
    job: OfJob = None,
) -> answers.Page[answers.Payment]:
    """List every movement of tokens, newest first. `kind` may be given several times."""
    own, kinds = sources.posted.read(), sorted(set(kind or PaymentKind))
    rows, cursor = paging.of_payments(sources.books.reports, kinds, account, [job] if job else None)
    items = [
        answers.Payment(**_origin(own, row), kind=row.kind, account=row.account, amount=row.amount)
        for row in rows
    ]
    return answers.Page[answers.Payment](items=items, next=cursor)


def _jobs(books: Books, own: OwnJobs, jobs: Sequence[Digest], points: int) -> list[answers.Job]:
    """Describe those of `jobs` that the books or this home know."""
    rows, sums = books.reports.jobs(jobs), books.reports.job_totals(jobs)
    found = []
    for job in jobs:
        posted, totals = own.get(job), sums[job]
        if job in rows:
            row, opened = rows[job]
            terms, escrow = Terms.decode(row.terms), "open" if row.is_open else "closed"
            payer = row.poster
        elif posted is not None:
            terms, opened, escrow = posted.record.terms, posted.record.created, "unseen"
            payer = posted.record.payer
        else:
            continue
        found.append(
            answers.Job(
                id=job,
                poster=payer,
                opened=opened,
                escrow=escrow,
                deadline=terms.deadline,
                shards=terms.shards,
                budget=terms.budget,
                max_cost=None if posted is None else posted.record.max_cost,
                spent=_spent(books, posted, totals),
                compensation=totals.compensation,
                paid=totals.of(PaymentKind.PAY),
                fees=totals.of(PaymentKind.FEE),
                refunded=totals.of(PaymentKind.REFUND),
                in_escrow=totals.in_escrow,
                progress=None if posted is None else _progress(posted, points),
            )
        )
    return found


def _spent(books: Books, posted: Posted | None, totals: Totals) -> int:
    """Return the job's spending as `job status` does. With no escrow, nothing is owed."""
    if posted is None or not totals.in_escrow:
        return totals.earned
    return summarise(posted.record, posted.progress, books).spent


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
        is_claimed = lease.state == LeaseState.OPEN or counts.proved is None
        replayed = counts.audited if is_claimed else counts.proved
        return {"tasks": counts.tasks, "replayed": replayed, "differed": None}
    return {"tasks": tasks, "replayed": None, "differed": None}


def _origin(own: OwnJobs, row: PaymentRow) -> Mapping[str, object]:
    place = {"time": row.time, "block": row.block, "transaction": row.transaction}
    return {**place, "job": row.job, "job_name": _name(own, row.job), "lease": row.lease}


def _name(own: OwnJobs, job: Digest | None) -> str | None:
    return own[job].record.name if job and job in own else None


def _jobs_by_lease(rows: Sequence[PaymentRow]) -> dict[Digest, Digest]:
    return {str(row.lease): str(row.job) for row in rows}


def _progress(posted: Posted, points: int) -> answers.Progress:
    progress, curve = posted.progress, posted.progress.curve
    has_model = progress.state.is_over and progress.model is not None
    warnings = training_warnings(curve, progress.rounds_done) if has_model else ()
    if len(curve) > points:
        curve = tuple(curve[index * (len(curve) - 1) // (points - 1)] for index in range(points))
    return answers.Progress(
        name=posted.record.name,
        kind=posted.record.spec.kind,
        state=progress.state,
        error=progress.error,
        rounds=posted.record.rounds,
        rounds_done=progress.rounds_done,
        inputs=posted.record.inputs,
        inputs_done=progress.inputs_done,
        inputs_failed=progress.inputs_failed,
        tasks=sum(counts.tasks for counts in progress.leases.values()),
        train_seconds=progress.train_seconds,
        warnings=list(warnings),
        curve=[answers.Score(round=s.round, step=s.step, metrics=s.metrics) for s in curve],
    )
