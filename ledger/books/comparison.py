"""Compares the books' jobs, leases and tokens with what the contract held at the books' block."""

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
NO_ENDING_READ = col(LeaseRow.state) == LeaseState.OPEN
SEEMS_OPEN = NO_ENDING_READ & ~col(LeaseRow.has_ended)


class Comparison:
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
        leased = select(LeaseRow.job).where(NO_ENDING_READ if with_unbalanced else SEEMS_OPEN)
        is_wanted = col(JobRow.is_open) | col(JobRow.id).in_(leased)
        if with_unbalanced:
            escrows = self._reports.page([PaymentKind.ESCROW], _NEWEST_JOBS, account=poster)
            totals = self._reports.job_totals([str(escrow.job) for escrow in escrows])
            is_wanted |= col(JobRow.id).in_([job for job in totals if totals[job].in_escrow])
        rows = self._database.all(select(JobRow).where(JobRow.poster == poster, is_wanted))
        return {row.id: Terms.decode(row.terms) for row in rows}

    def open_jobs_after(self, job: Digest, limit: int) -> list[Digest]:
        query = select(JobRow.id).where(col(JobRow.is_open), JobRow.id > job)
        return self._database.all(query.order_by(col(JobRow.id)).limit(limit))

    def open_leases_after(self, lease: Digest, limit: int) -> dict[Digest, Digest]:
        """Return the next open leases in the order of their ids, each with its job."""
        query = select(LeaseRow.id, LeaseRow.job).where(NO_ENDING_READ, LeaseRow.id > lease)
        return dict(self._database.rows(query.order_by(col(LeaseRow.id)).limit(limit)))

    def own_open_leases(self, jobs: Collection[Digest], with_judged: bool) -> dict[Digest, Digest]:
        """Return the job of each lease that the owner works on, or that is one of these jobs'.

        `with_judged` adds those whose committee the owner is on.
        """
        is_own = (col(LeaseRow.miner) == self.owner) | col(LeaseRow.job).in_(jobs)
        if with_judged and self.owner:
            is_own |= col(JobRow.terms).contains(self.owner)
        query = select(LeaseRow.id, LeaseRow.job).join(JobRow).where(SEEMS_OPEN, is_own)
        return dict(self._database.rows(query))

    def leases_in_doubt(self, job: Digest) -> list[Digest]:
        """Return a job's leases, beginning with those whose ending the books lack."""
        query = select(LeaseRow.id).where(LeaseRow.job == job)
        return self._database.all(query.order_by(col(LeaseRow.has_ended).desc()))

    def opening_block(self, job: Digest) -> int:
        """Return the block that opened a job, or the market's first if the books lack it."""
        is_escrow = col(PaymentRow.kind) == PaymentKind.ESCROW
        found = self._database.all(select(PaymentRow.block).where(PaymentRow.job == job, is_escrow))
        return next(iter(found), 0) or self._view.network.first_block

    def mark_lease(self, lease: Digest) -> bool:
        """Note and return whether the contract has closed a lease that the books have open."""
        if self._view.is_lease_open(lease, self.block()) is not False:
            return False
        change = update(LeaseRow).where(col(LeaseRow.id) == lease, NO_ENDING_READ)
        self._database.execute(change.values(has_ended=True))
        return True

    def mark_job(self, job: Digest) -> None:
        """Close a job in the books if the contract has closed it."""
        if self._view.job_state(job, self.block()).is_open is False:
            self._close_job(job)

    def job_agrees(self, job: Digest) -> bool:
        """Whether the books hold the job's opening, and all that has moved its money since."""
        block, (row, money, unknown) = self._with_block(lambda: self._read_job(job))
        state = self._view.job_state(job, block)
        if row is None or state.is_open is None:
            return state.is_open is None
        if row.is_open and not state.is_open:
            self._close_job(job)
        reserved = sum(self._view.lease_state(lease, block)[2] for lease in unknown)
        return money == state.escrow + reserved

    def lacks_lease(self, lease: Digest) -> bool:
        """Whether the contract has an open lease that the books know nothing of."""
        is_held = self._database.get(LeaseRow, lease) is not None
        return not is_held and bool(self._view.is_lease_open(lease, self.block()))

    def holds_bonds(self, miner: str) -> bool:
        """Whether the miner's open leases in the books account for all its bonded stake."""
        query = select(LeaseRow.bid).where(LeaseRow.miner == miner, SEEMS_OPEN)
        block, bids = self._with_block(lambda: self._database.all(query))
        return sum(Bid.decode(bid).bond for bid in bids) >= self._view.stake_of(miner, block).bonded

    def surplus(self) -> tuple[int, int]:
        """Return the books' block, and the tokens that the market held then beyond their sum."""
        block, totals = self._with_block(self._reports.totals)
        held = totals.credit + totals.stake + totals.bonded + totals.in_escrow
        return block, self._view.balance(self._view.network.market, block) - held

    def last_balance(self) -> BalanceRow:
        network = self._view.network
        found = self._database.get(BalanceRow, network.market)
        return found or BalanceRow(market=network.market, block=network.first_block - 1)

    def store_balance(self, block: int, surplus: int, searches: int) -> None:
        market = self._view.network.market
        row = BalanceRow(market=market, block=block, surplus=surplus, searches=searches)
        self._database.insert(row, replacing=True)

    def _read_job(self, job: Digest) -> tuple[JobRow | None, int | None, list[Digest]]:
        """Return a job's row and money, and the open leases whose reserves that still includes.

        The money is None if the books lack events. Only the first contract's reserves follow from
        its events, and the second is asked for them.
        """
        with self._database.reading() as session:
            row = session.get(JobRow, job)
            leases = list(session.exec(select(LeaseRow).where(LeaseRow.job == job)))
        if row is None:
            return None, None, []
        terms, totals = Terms.decode(row.terms), self._reports.job_totals([job])[job]
        bids = {lease.id: Bid.decode(lease.bid) for lease in leases}
        still_open = [lease for lease in leases if lease.state == LeaseState.OPEN]
        if (
            totals.of(PaymentKind.ESCROW) != terms.budget
            or totals.of(PaymentKind.BOND) != sum(bid.bond for bid in bids.values())
            or any(lease.has_ended for lease in still_open)
        ):
            return row, None, []
        if not self._view.network.has_first_contract:
            return row, totals.in_escrow, [lease.id for lease in still_open]
        paid = self._reports.lease_totals({lease.id: job for lease in still_open})
        fees = terms.fee * len(terms.committee)
        reserved = (bids[n].units * (bids[n].price + fees) - paid[n].earned for n in paid)
        return row, totals.in_escrow - sum(reserved), []

    def _close_job(self, job: Digest) -> None:
        self._database.execute(update(JobRow).where(col(JobRow.id) == job).values(is_open=False))

    def _with_block(self, read: Callable[[], T]) -> tuple[int, T]:
        """Return what `read` gives, and the block at which the books stood all the while."""
        while True:
            block, value = self.block(), read()
            if self.block() == block:
                return block, value
