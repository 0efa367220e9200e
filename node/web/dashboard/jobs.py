"""These routes describe jobs, from the books and this home's own folders.

Each route's handler runs in a thread, and its docstring goes into the OpenAPI document.
"""

from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Literal, NamedTuple

from fastapi import APIRouter, HTTPException

from ledger.books import Books, PaymentKind
from ledger.books.reports import OPEN_JOBS, Totals
from market.base.record import Digest
from market.protocol.messages import Terms
from node.poster.records.summary import summarise
from node.poster.records.verdict import training_warnings
from node.web.dashboard import answers
from node.web.dashboard.paging import Paged
from node.web.dashboard.posted import OwnJobs, Posted
from node.web.dashboard.short_ids import AddressStart, JobStart, find_account, find_job
from node.web.dashboard.sources import Read, Sources

_CURVE_POINTS = 400
_LISTED_CURVE_POINTS = 24

Scope = Literal["all", "open", "posted"]

router = APIRouter()


class _KnownJob(NamedTuple):
    id: Digest
    terms: Terms
    payer: str
    opened: int
    escrow: Literal["unseen", "open", "closed"]
    totals: Totals
    posted: Posted | None


@router.get("/jobs")
def list_jobs(
    sources: Read, paging: Paged, scope: Scope = "all", poster: AddressStart | None = None
) -> answers.Page[answers.Job]:
    """List jobs, newest first. `open` jobs can still hire, and `posted` ones are this home's."""
    own, reports = sources.posted.read(), sources.books.reports
    poster = poster and find_account(sources, poster)
    chosen = [job for job, each in own.items() if poster in (None, each.record.payer)]
    if scope == "posted":
        jobs, cursor = paging.of_list(lambda start, stop: chosen[start:stop])
    elif scope == "open":
        jobs, cursor = paging.of_jobs(reports, poster, OPEN_JOBS, {})
    else:
        unseen = {job: own[job].record.created for job in set(chosen) - reports.escrowed(chosen)}
        jobs, cursor = paging.of_jobs(reports, poster, None, unseen)
    known = _look_up(sources.books, own, jobs)
    items = [_describe(sources, each, _LISTED_CURVE_POINTS) for each in known]
    return answers.Page[answers.Job](items=items, next=cursor)


@router.get("/jobs/{job}")
def get_job(sources: Read, job: JobStart) -> answers.JobDetails:
    """Return one job, with its committee, its audits and more of its curve than the list gives."""
    own = sources.posted.read()
    known = next(_look_up(sources.books, own, [find_job(sources, own, job)]), None)
    if known is None:
        raise HTTPException(HTTPStatus.NOT_FOUND, "The books show no such job. Check its id.")
    if known.posted is None and known.payer != known.terms.poster:
        sources.poller.coordinators.want(known.id)
    fees = [each for each in sources.books.payments(known.id) if each.kind == PaymentKind.FEE]
    return answers.JobDetails(
        **dict(_describe(sources, known, _CURVE_POINTS)),
        committee=[
            answers.Member(address=member, fees=sum(f.amount for f in fees if f.account == member))
            for member in known.terms.committee
        ],
        threshold=known.terms.threshold,
        checks=known.posted.checks() if known.posted and known.posted.progress.leases else None,
    )


def _look_up(books: Books, own: OwnJobs, jobs: Sequence[Digest]) -> Iterator[_KnownJob]:
    """Yield those of `jobs` that the books or this home know."""
    rows, sums = books.reports.jobs(jobs), books.reports.job_totals(jobs)
    for job in jobs:
        posted, totals = own.get(job), sums[job]
        if job in rows:
            row, opened = rows[job]
            terms = Terms.decode(row.terms)
            # The books lack the time if the escrow is in history that they have not read yet.
            opened = opened or (posted.record.created if posted else 0)
            yield _KnownJob(
                job, terms, row.poster, opened, "open" if row.is_open else "closed", totals, posted
            )
        elif posted is not None:
            record = posted.record
            yield _KnownJob(
                job, record.terms, record.payer, record.created, "unseen", totals, posted
            )


def _describe(sources: Sources, job: _KnownJob, points: int) -> answers.Job:
    posted, totals = job.posted, job.totals
    return answers.Job(
        id=job.id,
        poster=job.payer,
        opened=job.opened,
        escrow=job.escrow,
        deadline=job.terms.deadline,
        shards=job.terms.shards,
        budget=job.terms.budget,
        max_cost=None if posted is None else posted.record.max_cost,
        spent=_spent(sources.books, posted, totals),
        compensation=totals.compensation,
        paid=totals.of(PaymentKind.PAY),
        fees=totals.of(PaymentKind.FEE),
        refunded=totals.of(PaymentKind.REFUND),
        in_escrow=totals.in_escrow,
        progress=None if posted is None else _progress(posted, points),
        hand_off=_hand_off(sources, job),
    )


def _hand_off(sources: Sources, job: _KnownJob) -> answers.HandOff | None:
    # Only a handed-off job is posted by a key other than the wallet that pays for it.
    if job.payer == job.terms.poster:
        return None
    if (posted := job.posted) and posted.record.hand_off:
        # A stand-in record does not know the coordinator.
        coordinator = None if posted.record.is_stand_in else posted.record.hand_off.coordinator
        return answers.HandOff(coordinator=coordinator, is_held=posted.is_held, asked=posted.asked)
    if (holder := sources.poller.coordinators.holders.get(job.id)) is None:
        return answers.HandOff(coordinator=None, is_held=None, asked=None)
    is_held = job.escrow == "open" and not holder.is_dismissed
    return answers.HandOff(coordinator=holder.address, is_held=is_held, asked=None)


def _spent(books: Books, posted: Posted | None, totals: Totals) -> int:
    """Return the job's spending as `job status` does. With no escrow, nothing is owed."""
    if posted is None or not totals.in_escrow:
        return totals.earned
    return summarise(posted.record, posted.progress, books).spent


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
        pause_reason=posted.pause_reason,
        next_steps=posted.next_steps,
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
