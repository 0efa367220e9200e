"""Answers about jobs, leases and payments: the chain's facts, with what this home knows of them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from ledger.books import PaymentKind, PaymentRow
from ledger.books.reports import OPEN_JOBS, Replays, Totals
from market.base.record import Digest
from market.protocol.lease import LeaseState
from market.protocol.messages import Bid, Terms
from node.poster.records.summary import summarise
from node.poster.records.verdict import training_warnings
from node.web.dashboard import answers
from node.web.dashboard.paging import Paging
from node.web.dashboard.posted import Posted
from node.web.dashboard.sources import Sources

Scope = Literal["all", "open", "posted"]
_CURVE_POINTS = 400
_LISTED_CURVE_POINTS = 24


class JobViews:
    """For one request."""

    def __init__(self, sources: Sources) -> None:
        self._books = sources.books
        self._reports = sources.books.reports
        self._posted = sources.posted.read()
        self._is_verifiers = sources.is_verifiers

    def job(self, job: Digest) -> answers.Job | None:
        return next(iter(self._jobs([job], _CURVE_POINTS)), None)

    def jobs(self, paging: Paging, scope: Scope, poster: str | None) -> answers.Page[answers.Job]:
        if scope == "posted":
            own = [
                job for job, p in self._posted.items() if poster in (None, p.record.terms.poster)
            ]
            jobs, cursor = paging.of_list(lambda start, stop: own[start:stop])
        else:
            among = OPEN_JOBS if scope == "open" else None
            escrows, cursor = paging.of_payments(self._reports, [PaymentKind.ESCROW], poster, among)
            jobs = [str(escrow.job) for escrow in escrows]
        return answers.Page[answers.Job](items=self._jobs(jobs, _LISTED_CURVE_POINTS), next=cursor)

    def leases(
        self, paging: Paging, miner: str | None, jobs: Collection[Digest] | None
    ) -> answers.Page[answers.Lease]:
        bonds, cursor = paging.of_payments(self._reports, [PaymentKind.BOND], miner, jobs)
        return answers.Page[answers.Lease](items=self._leases(bonds), next=cursor)

    def audits(self, paging: Paging) -> answers.Audits:
        if self._is_verifiers:
            page, (agreed, differed) = self.leases(paging, None, None), self._reports.replays()
            return answers.Audits(
                **dict(page), source="verifier", replayed=agreed + differed, differed=differed
            )
        counts = (each for job in self._posted.values() for each in job.progress.leases.values())
        page, replayed = (
            self.leases(paging, None, self._posted.keys()),
            sum(c.audited for c in counts),
        )
        return answers.Audits(**dict(page), source="poster", replayed=replayed, differed=None)

    def slashes(self, paging: Paging, miner: str | None) -> answers.Page[answers.Slash]:
        burns, cursor = paging.of_payments(self._reports, [PaymentKind.BURN], miner)
        totals = self._reports.lease_totals(_jobs_by_lease(burns))
        items = [
            answers.Slash(
                **self._whereabouts(burn),
                miner=burn.account,
                compensation=totals[str(burn.lease)].of(PaymentKind.COMPENSATION),
                burned=burn.amount,
            )
            for burn in burns
        ]
        return answers.Page[answers.Slash](items=items, next=cursor)

    def payments(
        self,
        paging: Paging,
        kinds: Collection[PaymentKind],
        account: str | None,
        jobs: Collection[Digest] | None,
    ) -> answers.Page[answers.Payment]:
        rows, cursor = paging.of_payments(self._reports, kinds, account, jobs)
        items = [
            answers.Payment(
                **self._whereabouts(row), kind=row.kind, account=row.account, amount=row.amount
            )
            for row in rows
        ]
        return answers.Page[answers.Payment](items=items, next=cursor)

    def _jobs(self, jobs: Sequence[Digest], points: int) -> list[answers.Job]:
        """Those of them that the books or this home know."""
        rows, sums = self._reports.jobs(jobs), self._reports.job_totals(jobs)
        found = []
        for job in jobs:
            posted, totals = self._posted.get(job), sums[job]
            if job in rows:
                row, opened = rows[job]
                terms, escrow = Terms.decode(row.terms), "open" if row.is_open else "closed"
            elif posted is not None:
                terms, opened, escrow = posted.record.terms, posted.record.created, "unseen"
            else:
                continue
            found.append(
                answers.Job(
                    id=job,
                    poster=terms.poster,
                    opened=opened,
                    escrow=escrow,
                    deadline=terms.deadline,
                    shards=terms.shards,
                    budget=terms.budget,
                    max_cost=None if posted is None else posted.record.max_cost,
                    spent=self._spent(posted, totals),
                    compensation=totals.of(PaymentKind.COMPENSATION),
                    paid=totals.of(PaymentKind.PAY),
                    fees=totals.of(PaymentKind.FEE),
                    refunded=totals.of(PaymentKind.REFUND),
                    in_escrow=totals.in_escrow,
                    progress=None if posted is None else _progress(posted, points),
                )
            )
        return found

    def _spent(self, posted: Posted | None, totals: Totals) -> int:
        """Return the job's spending as `job status` does. With no escrow, nothing is owed."""
        if posted is None or not totals.in_escrow:
            return totals.earned
        return summarise(posted.record, posted.progress, self._books).spent

    def _leases(self, bonds: Sequence[PaymentRow]) -> list[answers.Lease]:
        jobs, reports = _jobs_by_lease(bonds), self._reports
        rows, sums = reports.leases(jobs.keys()), reports.lease_totals(jobs)
        delivered, replays = reports.deliveries_of(jobs.keys()), reports.replays_of(jobs.keys())
        found = []
        # A reorg may have taken a lease away since its bond was read.
        for row, opened in ((rows[b.lease], b.time) for b in bonds if b.lease in rows):
            bid, totals = Bid.decode(row.bid), sums[row.id]
            found.append(
                answers.Lease(
                    id=row.id,
                    job=row.job,
                    job_name=self._name(row.job),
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
                    **self._checks(row.job, row.id, delivered.get(row.id), replays.get(row.id)),
                )
            )
        return found

    def _checks(
        self, job: Digest, lease: Digest, tasks: int | None, replays: Replays | None
    ) -> Mapping[str, int | None]:
        if self._is_verifiers and (tasks or replays):
            agreed, differed = replays or Replays()
            return {"tasks": tasks, "replayed": agreed + differed, "differed": differed}
        if job in self._posted and (told := self._posted[job].progress.leases.get(lease)):
            return {"tasks": told.tasks, "replayed": told.audited, "differed": None}
        return {"tasks": tasks, "replayed": None, "differed": None}

    def _whereabouts(self, row: PaymentRow) -> Mapping[str, object]:
        place = {"time": row.time, "block": row.block, "transaction": row.transaction}
        return {**place, "job": row.job, "job_name": self._name(row.job), "lease": row.lease}

    def _name(self, job: Digest | None) -> str | None:
        return self._posted[job].record.name if job in self._posted else None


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
