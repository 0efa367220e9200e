"""What the books say of jobs, leases and tokens, beside what the contract held at their block."""

from collections.abc import Callable, Collection
from typing import TypeVar

from sqlmodel import col, select, update

from ledger.books.database import Database
from ledger.books.follower import read_position
from ledger.books.reports import Reports
from ledger.books.tables import BalanceRow, JobRow, LeaseRow, PaymentKind, PaymentRow
from ledger.chain.contracts import MarketView
from market.base.record import Digest
from market.protocol.lease import LeaseState
from market.protocol.messages import Bid, Terms

T = TypeVar("T")

_NEWEST_JOBS = 64
_IS_OPEN = col(LeaseRow.state) == LeaseState.OPEN
_SEEMS_OPEN = _IS_OPEN & ~col(LeaseRow.has_ended)


class Standing:
    def __init__(self, view: MarketView, database: Database, owner: str | None) -> None:
        self.owner = owner
        self._view = view
        self._database = database
        self._reports = Reports(database)

    def block(self) -> int:
        return read_position(self._database, self._view.network).block

    def unsettled_jobs(self, poster: str, *, with_unbalanced: bool = False) -> dict[Digest, Terms]:
        """Return the poster's jobs that are open or have an open lease.

        `with_unbalanced` adds those whose ending the books lack, or whose money does not add up.
        """
        leased = select(LeaseRow.job).where(_IS_OPEN if with_unbalanced else _SEEMS_OPEN)
        is_wanted = col(JobRow.is_open) | col(JobRow.id).in_(leased)
        if with_unbalanced:
            escrows = self._reports.page([PaymentKind.ESCROW], _NEWEST_JOBS, account=poster)
            totals = self._reports.job_totals([str(escrow.job) for escrow in escrows])
            is_wanted |= col(JobRow.id).in_([job for job in totals if totals[job].in_escrow])
        with self._database.reading() as session:
            rows = session.exec(select(JobRow).where(JobRow.poster == poster, is_wanted))
            return {row.id: Terms.decode(row.terms) for row in rows}

    def open_jobs_after(self, job: Digest, limit: int) -> list[Digest]:
        query = select(JobRow.id).where(col(JobRow.is_open), JobRow.id > job)
        with self._database.reading() as session:
            return list(session.exec(query.order_by(col(JobRow.id)).limit(limit)))

    def open_leases_after(self, lease: Digest, limit: int) -> dict[Digest, Digest]:
        """Return each one's job."""
        query = select(LeaseRow.id, LeaseRow.job).where(_IS_OPEN, LeaseRow.id > lease)
        with self._database.reading() as session:
            return dict(session.exec(query.order_by(col(LeaseRow.id)).limit(limit)).all())

    def own_open_leases(self, jobs: Collection[Digest], with_judged: bool) -> dict[Digest, Digest]:
        """Return the job of each lease that the owner works on, or that is one of these jobs'.

        `with_judged` adds those whose committee the owner is on.
        """
        is_own = (col(LeaseRow.miner) == self.owner) | col(LeaseRow.job).in_(jobs)
        if with_judged and self.owner:
            is_own |= col(JobRow.terms).contains(self.owner)
        query = select(LeaseRow.id, LeaseRow.job).join(JobRow).where(_SEEMS_OPEN, is_own)
        with self._database.reading() as session:
            return dict(session.exec(query).all())

    def leases_in_doubt(self, job: Digest) -> list[Digest]:
        """Return a job's leases, beginning with those whose ending the books lack."""
        query = select(LeaseRow.id).where(LeaseRow.job == job)
        with self._database.reading() as session:
            return list(session.exec(query.order_by(col(LeaseRow.has_ended).desc())))

    def opening_block(self, job: Digest) -> int:
        """Return the block that opened a job, or the market's first if the books lack it."""
        is_escrow = col(PaymentRow.kind) == PaymentKind.ESCROW
        with self._database.reading() as session:
            found = session.exec(select(PaymentRow.block).where(PaymentRow.job == job, is_escrow))
            return found.first() or self._view.network.first_block

    def mark_lease(self, lease: Digest) -> bool:
        """Note and return whether the contract has closed a lease that the books have open."""
        if self._view.is_lease_open(lease, self.block()) is not False:
            return False
        change = update(LeaseRow).where(col(LeaseRow.id) == lease, _IS_OPEN).values(has_ended=True)
        with self._database.writing() as session:
            session.exec(change)
        return True

    def mark_job(self, job: Digest) -> None:
        """Close a job in the books if the contract has closed it."""
        if self._view.job_state(job, self.block()).is_open is False:
            self._close_job(job)

    def job_agrees(self, job: Digest) -> bool:
        """Whether the books hold the job's opening, and all that has moved its money since."""
        block, (row, unreserved) = self._with_block(lambda: self._read_job(job))
        state = self._view.job_state(job, block)
        if row is None or state.is_open is None:
            return state.is_open is None
        if row.is_open and not state.is_open:
            self._close_job(job)
        return unreserved == state.escrow

    def lacks_lease(self, lease: Digest) -> bool:
        """Whether the contract has a lease open of which the books know nothing."""
        with self._database.reading() as session:
            is_held = session.get(LeaseRow, lease) is not None
        return not is_held and bool(self._view.is_lease_open(lease, self.block()))

    def holds_bonds(self, miner: str) -> bool:
        """Whether the miner's open leases in the books account for all its bonded stake."""

        def read() -> int:
            query = select(LeaseRow.bid).where(LeaseRow.miner == miner, _SEEMS_OPEN)
            with self._database.reading() as session:
                return sum(Bid.decode(bid).bond for bid in session.exec(query))

        block, bonds = self._with_block(read)
        return bonds >= self._view.stake_of(miner, block).bonded

    def surplus(self) -> tuple[int, int]:
        """Return the books' block, and the tokens that the market held then beyond their sum."""
        block, totals = self._with_block(self._reports.totals)
        held = totals.credit + totals.stake + totals.bonded + totals.in_escrow
        return block, self._view.balance(self._view.network.market, block) - held

    def last_balance(self) -> BalanceRow:
        network = self._view.network
        with self._database.reading() as session:
            found = session.get(BalanceRow, network.market)
            return found or BalanceRow(market=network.market, block=network.first_block - 1)

    def store_balance(self, block: int, surplus: int, searches: int) -> None:
        market = self._view.network.market
        row = BalanceRow(market=market, block=block, surplus=surplus, searches=searches)
        self._database.insert(row, replacing=True)

    def _read_job(self, job: Digest) -> tuple[JobRow | None, int | None]:
        """Return a job's row and unreserved money, which is None if the books lack events."""
        with self._database.reading() as session:
            row = session.get(JobRow, job)
            leases = list(session.exec(select(LeaseRow).where(LeaseRow.job == job)))
        if row is None:
            return None, None
        terms, totals = Terms.decode(row.terms), self._reports.job_totals([job])[job]
        bids = {lease.id: Bid.decode(lease.bid) for lease in leases}
        still_open = [lease for lease in leases if lease.state == LeaseState.OPEN]
        if (
            totals.of(PaymentKind.ESCROW) != terms.budget
            or totals.of(PaymentKind.BOND) != sum(bid.bond for bid in bids.values())
            or any(lease.has_ended for lease in still_open)
        ):
            return row, None
        paid = self._reports.lease_totals({lease.id: job for lease in still_open})
        fees = terms.fee * len(terms.committee)
        reserved = (bids[n].units * (bids[n].price + fees) - paid[n].earned for n in paid)
        return row, totals.in_escrow - sum(reserved)

    def _close_job(self, job: Digest) -> None:
        with self._database.writing() as session:
            session.exec(update(JobRow).where(col(JobRow.id) == job).values(is_open=False))

    def _with_block(self, read: Callable[[], T]) -> tuple[int, T]:
        """Return what `read` gives, and the block at which the books stood all the while."""
        while True:
            block, value = self.block(), read()
            if self.block() == block:
                return block, value
