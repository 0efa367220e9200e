"""Reads totals and pages of the books, at a cost that does not grow with their payments."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Select,
    String,
    cast,
    literal,
    true,
    tuple_,
    union_all,
)
from sqlmodel import col, func, select

from ledger.books.database import Database
from ledger.books.payments import latest, payments_of
from ledger.books.tables import (
    ArchiveRow,
    AuditRow,
    CursorRow,
    JobRow,
    LeaseRow,
    PaymentKind,
    PaymentRow,
    ReputationRow,
    ResultRow,
    StakeRow,
)
from market.base.record import Digest

Mark = tuple[int, int]
"""A mark is a payment's time and id. A page starts after the previous page's last mark."""
Jobs = Collection[Digest] | Select[Any]
OPEN_JOBS = select(JobRow.id).where(col(JobRow.is_open) == literal(True))

_DIGEST_LENGTH = 66
_TIME, _ID, _KIND = col(PaymentRow.time), col(PaymentRow.id), col(PaymentRow.kind)


@dataclass(frozen=True)
class Totals:
    """Holds the sums of some payments by kind, and derives balances from them."""

    sums: Mapping[str, int]

    def of(self, *kinds: PaymentKind) -> int:
        return sum(self.sums.get(kind, 0) for kind in kinds)

    @property
    def earned(self) -> int:
        return self.of(PaymentKind.PAY, PaymentKind.FEE)

    @property
    def slashed(self) -> int:
        return self.of(PaymentKind.COMPENSATION, PaymentKind.BURN)

    @property
    def compensation(self) -> int:
        """A job keeps this much of its cheats' bonds, or has it as an advance until it is over."""
        return self.of(PaymentKind.COMPENSATION) - self.of(PaymentKind.SURPLUS)

    @property
    def credit(self) -> int:
        return self.earned + self.of(PaymentKind.REFUND) - self.of(PaymentKind.CLAIM)

    @property
    def bonded(self) -> int:
        return self.of(PaymentKind.BOND) - self.of(PaymentKind.UNBOND) - self.slashed

    @property
    def stake(self) -> int:
        """This is the stake that no lease has bonded."""
        added = self.of(PaymentKind.STAKE, PaymentKind.UNBOND)
        return added - self.of(PaymentKind.UNSTAKE, PaymentKind.BOND)

    @property
    def in_escrow(self) -> int:
        """This has a meaning for a job's totals or the whole market's, but not an account's."""
        came_in = self.of(PaymentKind.ESCROW) + self.compensation
        return came_in - self.earned - self.of(PaymentKind.REFUND)


class Counts(NamedTuple):
    jobs: int
    open_jobs: int
    leases: int
    open_leases: int
    slashes: int


class Replays(NamedTuple):
    agreed: int = 0
    differed: int = 0


class Reports:
    """Answers the questions of the dashboard and of status commands. Each call blocks."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def last_block(self) -> int | None:
        ((next_block,),) = self._database.rows(select(func.max(CursorRow.next_block)))
        return None if next_block is None else int(next_block) - 1

    def totals(self, account: str | None = None) -> Totals:
        """Return the totals of one account, or of the whole market."""
        sums = self._scalars(*(_total(kind, account) for kind in PaymentKind))
        return Totals(dict(zip(PaymentKind, sums, strict=True)))

    def counts(self) -> Counts:
        kinds = PaymentKind.ESCROW, PaymentKind.BOND, PaymentKind.UNBOND, PaymentKind.BURN
        jobs, leases, freed, slashes, open_jobs = self._scalars(
            *(latest(payments_of(kind, None), PaymentRow.ordinal) for kind in kinds),
            select(func.count()).select_from(OPEN_JOBS.subquery()),
        )
        return Counts(jobs, open_jobs, leases, max(0, leases - freed - slashes), slashes)

    def first_time(self, kind: PaymentKind, account: str | None = None) -> int | None:
        return self._scalars(select(func.min(_TIME)).where(payments_of(kind, account)))[0] or None

    def series(self, kind: PaymentKind, account: str | None, edges: range) -> list[int]:
        """Return the sum of the payments between each time in `edges` and the next."""
        first = select(cast(literal(edges.start, BigInteger), BigInteger).label("time"))
        edge = first.cte("edges", recursive=True)
        edge = edge.union_all(select(edge.c.time + edges.step).where(edge.c.time < edges[-1]))
        before = _total(kind, account).where(edge.c.time > _TIME).scalar_subquery()
        rows = self._database.rows(select(edge.c.time, before).order_by(edge.c.time))
        sums = [total or 0 for _, total in rows]
        return [later - earlier for earlier, later in pairwise(sums)]

    def page(
        self,
        kinds: Collection[PaymentKind],
        limit: int,
        before: Mark | None = None,
        account: str | None = None,
        jobs: Jobs | None = None,
    ) -> list[PaymentRow]:
        """Return payments, newest first. Escrows stand for jobs, and bonds for leases."""
        mark = tuple_(*(literal(number, BigInteger) for number in before or ()))
        older = [tuple_(_TIME, _ID) < mark] if before else []
        newest = _TIME.desc(), _ID.desc()
        each_kind = (
            select(_ID).where(_among(kind, account, jobs), *older).order_by(*newest).limit(limit)
            for kind in kinds
        )
        found = union_all(*(query.subquery().select() for query in each_kind))
        query = select(PaymentRow).where(_ID.in_(found))
        return self._database.all(query.order_by(*newest).limit(limit))

    def job_totals(self, jobs: Collection[Digest]) -> dict[Digest, Totals]:
        return self._totals_by(col(PaymentRow.job), jobs, jobs)

    def lease_totals(self, leases: Mapping[Digest, Digest]) -> dict[Digest, Totals]:
        """Return each lease's totals. `leases` maps each lease to its job."""
        return self._totals_by(col(PaymentRow.lease), leases.keys(), set(leases.values()))

    def jobs(self, jobs: Collection[Digest]) -> dict[Digest, tuple[JobRow, int]]:
        """Return each job with the time when it was opened, or 0 if that is in unread history."""
        escrow = select(_TIME).where(
            PaymentRow.job == JobRow.id, PaymentRow.kind == PaymentKind.ESCROW
        )
        query = select(JobRow, escrow.scalar_subquery()).where(col(JobRow.id).in_(jobs))
        with self._database.reading() as session:
            return {row.id: (row, time or 0) for row, time in session.exec(query)}

    def escrowed(self, jobs: Collection[Digest]) -> set[Digest]:
        """Return those of `jobs` whose escrow is in the books."""
        query = select(PaymentRow.job).where(_among(PaymentKind.ESCROW, None, jobs))
        return {job for (job,) in self._database.rows(query)}

    def jobs_starting(self, start: str, limit: int) -> list[Digest]:
        """Return jobs whose ids start with `start`, which is 0x and lower-case digits."""
        lowest, highest = (start.ljust(_DIGEST_LENGTH, digit) for digit in "0f")
        query = select(JobRow.id).where(col(JobRow.id).between(lowest, highest))
        return self._database.all(query.limit(limit))

    def accounts_starting(self, start: str, limit: int) -> list[str]:
        """Return accounts with a payment whose addresses start with `start`, which is lower case.

        Addresses are stored in mixed case, so this steps through the index one account at a time.
        """
        account = col(PaymentRow.account)
        each = select(func.min(account).label("account")).cte("accounts", recursive=True)
        following = select(func.min(account)).where(account > each.c.account).scalar_subquery()
        each = each.union_all(select(following).where(each.c.account.is_not(None)))
        query = select(each.c.account).where(func.lower(each.c.account).startswith(start))
        return [found for (found,) in self._database.rows(query.limit(limit))]

    def leases(self, leases: Collection[Digest]) -> dict[Digest, LeaseRow]:
        query = select(LeaseRow).where(col(LeaseRow.id).in_(leases))
        return {row.id: row for row in self._database.all(query)}

    def miners(self, besides: Collection[str], skip: int, limit: int) -> list[str]:
        """Return miners that have a record or a stake, those with most finished leases first."""
        staked = select(StakeRow.miner, literal(0)).where(col(StakeRow.amount) != 0)
        known = union_all(select(ReputationRow.miner, ReputationRow.finished), staked).subquery()
        query = select(known.c.miner).where(known.c.miner.not_in(besides)).group_by(known.c.miner)
        query = query.order_by(func.max(known.c.finished).desc(), known.c.miner)
        return [miner for (miner,) in self._database.rows(query.offset(skip).limit(limit))]

    def pay_of_miner(self, miner: str, leases: int) -> int:
        """Return what a miner's newest `leases` have paid, to whichever wallets they named."""
        bonds = latest(payments_of(PaymentKind.BOND, miner), PaymentRow.job, PaymentRow.lease)
        own = bonds.limit(leases).subquery()
        # A subquery for each lease keeps the database from scanning the whole market's pay.
        is_own = (col(PaymentRow.job) == own.c.job) & (col(PaymentRow.lease) == own.c.lease)
        paid = select(func.aggregate_strings(cast(PaymentRow.amount, String), " "))
        paid = paid.where(is_own, _KIND == PaymentKind.PAY)
        rows = self._database.rows(select(paid.scalar_subquery()).select_from(own))
        return sum(int(amount) for (amounts,) in rows for amount in (amounts or "").split())

    def count_leases(self, miner: str) -> int:
        return self._scalars(select(func.count()).where(col(LeaseRow.miner) == miner))[0]

    def replays(self) -> Replays:
        """Count all the replays that this node has made."""
        count = select(func.count()).select_from(AuditRow)
        made, differed = self._scalars(count, count.where(col(AuditRow.agrees) == literal(False)))
        return Replays(made - differed, differed)

    def replays_of(self, leases: Collection[Digest]) -> dict[Digest, Replays]:
        agreed = func.count().filter(col(AuditRow.agrees))
        query = select(AuditRow.lease, agreed, func.count()).where(col(AuditRow.lease).in_(leases))
        rows = self._database.rows(query.group_by(col(AuditRow.lease)))
        return {lease: Replays(good, made - good) for lease, good, made in rows}

    def deliveries_of(self, leases: Collection[Digest]) -> dict[Digest, int]:
        query = select(ResultRow.lease, func.count()).where(col(ResultRow.lease).in_(leases))
        past = select(ArchiveRow.lease, ArchiveRow.tasks).where(col(ArchiveRow.lease).in_(leases))
        counts = dict(self._database.rows(query.group_by(col(ResultRow.lease))))
        return counts | dict(self._database.rows(past))

    def _totals_by(
        self, key: Any, wanted: Collection[Digest], jobs: Collection[Digest]
    ) -> dict[Digest, Totals]:
        sums: dict[Digest, dict[str, int]] = {name: defaultdict(int) for name in wanted}
        query = select(key, _KIND, col(PaymentRow.amount)).where(col(PaymentRow.job).in_(jobs))
        for name, kind, amount in self._database.rows(query):
            if name in sums:
                sums[name][kind] += amount
        return {name: Totals(each) for name, each in sums.items()}

    def _scalars(self, *queries: Select[Any]) -> list[int]:
        """Run queries as one statement, so that they are consistent. One with no row gives zero."""
        (row,) = self._database.rows(select(*(query.scalar_subquery() for query in queries)))
        return [value or 0 for value in row]


def _among(kind: PaymentKind, account: str | None, jobs: Jobs | None) -> ColumnElement[bool]:
    if jobs is None:
        return payments_of(kind, account)
    # Appending "" avoids the account's index, since a verifier has far more payments than a job.
    whose = true() if account is None else col(PaymentRow.account) + "" == account
    return col(PaymentRow.job).in_(jobs) & (col(PaymentRow.kind) == kind) & whose


def _total(kind: PaymentKind, account: str | None) -> Select[Any]:
    column = PaymentRow.market_total if account is None else PaymentRow.account_total
    return latest(payments_of(kind, account), column)
