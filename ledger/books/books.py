"""Reads and writes the books in the market's own types. Each call blocks, and is atomic."""

from collections.abc import Collection
from pathlib import Path

from sqlalchemy import ColumnElement
from sqlmodel import col, delete, func, select

from ledger.books.comparison import NO_ENDING_READ, SEEMS_OPEN
from ledger.books.database import Database, Schema
from ledger.books.gaps import ALL_GAPS
from ledger.books.reader import ChainReader
from ledger.books.reports import Reports
from ledger.books.tables import (
    ArchiveRow,
    AuditRow,
    JobRow,
    LeaseRow,
    PaymentKind,
    PaymentRow,
    PostingRow,
    ReputationRow,
    ResultRow,
    StakeRow,
    VoucherRow,
)
from ledger.chain.contracts import MarketView
from market.base.record import Digest
from market.protocol.auction import Reputation
from market.protocol.lease import Delivery, Lease, LeaseState
from market.protocol.messages import Bid, Result, Terms, Voucher
from market.protocol.signing import Signed
from market.protocol.spec import Posting


class Books:
    def __init__(self, place: Path | Schema, owner: str | None = None) -> None:
        """Open the books. They find the jobs and leases of `owner` at once, however old."""
        self.database = Database(place)
        self.reports = Reports(self.database)
        self._owner = owner
        self._readers: dict[MarketView, ChainReader] = {}

    def reader(self, view: MarketView) -> ChainReader:
        """Return the reader that fills these books from the view's endpoint."""
        if view not in self._readers:
            self._readers.setdefault(view, ChainReader(view, self.database, self._owner))
        return self._readers[view]

    def follow(self, view: MarketView) -> int:
        """Catch up with the chain, and return the last block in the books."""
        return self.reader(view).catch_up().block

    def unread_blocks(self) -> int:
        """Count the skipped blocks, which totals, stakes and reputations do not include yet."""
        return sum(len(gap.blocks) for gap in self.database.all(ALL_GAPS))

    def is_job_open(self, job: Digest) -> bool | None:
        """Return whether the job is open, or None if the chain has not shown it."""
        row = self.database.get(JobRow, job)
        return None if row is None else row.is_open

    def lease(self, lease: Digest) -> Lease | None:
        return next(iter(self._leases(col(LeaseRow.id) == lease)), None)

    def leases_of_job(self, job: Digest) -> list[Lease]:
        return self._leases(col(LeaseRow.job) == job)

    def leases_of_miner(self, miner: str) -> list[Lease]:
        return self._leases(col(LeaseRow.miner) == miner)

    def open_leases(self) -> list[Lease]:
        """Return the open leases, and those of the owner's jobs whose ending is still unread."""
        is_own = col(JobRow.poster) == self._owner
        return self._leases(NO_ENDING_READ & (~col(LeaseRow.has_ended) | is_own))

    def vouched_leases(self) -> list[Lease]:
        """Return the open leases that this node holds a voucher for."""
        held = select(VoucherRow.lease).where(VoucherRow.lease == LeaseRow.id).exists()
        return self._leases(SEEMS_OPEN & held)

    def payments(self, job: Digest | None = None) -> list[PaymentRow]:
        """Return one job's payments, or the whole market's, in the chain's order."""
        query = select(PaymentRow).order_by(col(PaymentRow.block), col(PaymentRow.id))
        return self.database.all(query if job is None else query.where(PaymentRow.job == job))

    def reputations(self, miners: Collection[str]) -> dict[str, Reputation]:
        columns = select(ReputationRow.miner, ReputationRow.finished, ReputationRow.slashed)
        rows = self.database.rows(columns.where(col(ReputationRow.miner).in_(miners)))
        return {miner: Reputation(*counts) for miner, *counts in rows}

    def stakes(self) -> dict[str, int]:
        """Return the free and bonded stake together of every miner that has ever staked."""
        rows = self.database.rows(select(StakeRow.miner, StakeRow.amount))
        return {miner: max(0, amount) for miner, amount in rows}

    def stake(self, miner: str) -> int:
        row = self.database.get(StakeRow, miner)
        return 0 if row is None else max(0, row.amount)

    def claimed(self, wallet: str) -> int:
        return self.reports.totals(wallet).of(PaymentKind.CLAIM)

    def store_posting(self, job: Digest, posting: Posting) -> None:
        row = PostingRow(job=job, posting=posting.model_dump_json())
        self.database.insert(row, replacing=True)

    def posting(self, job: Digest) -> Posting | None:
        row = self.database.get(PostingRow, job)
        return None if row is None else Posting.decode(row.posting)

    def forget_postings(self) -> None:
        """Delete the postings of closed jobs with no open lease. No bid on them can be hired."""
        job = col(PostingRow.job)
        closed = select(JobRow.id).where(col(JobRow.id) == job, ~col(JobRow.is_open))
        busy = select(LeaseRow.job).where(NO_ENDING_READ)
        self.database.execute(delete(PostingRow).where(closed.exists(), job.not_in(busy)))

    def store_delivery(self, delivery: Delivery) -> None:
        """Add a delivery. None is ever replaced, since a lease has one result for each number."""
        lease, text = delivery.result.message.lease, delivery.model_dump_json()
        self.database.insert(ResultRow(lease=lease, number=delivery.number, delivery=text))

    def deliveries(self, lease: Digest) -> list[Delivery]:
        """Return a lease's deliveries. Delete any after a lost one, since its log has no holes."""
        of_lease, number = col(ResultRow.lease) == lease, col(ResultRow.number)
        rows = self.database.all(select(ResultRow.delivery).where(of_lease).order_by(number))
        found = [Delivery.decode(row) for row in rows]
        whole = [each for position, each in enumerate(found) if each.number == position]
        if len(whole) < len(found):
            self.database.execute(delete(ResultRow).where(of_lease, number >= len(whole)))
        return whole

    def count_deliveries(self, lease: Digest) -> int:
        return self.database.all(select(func.count()).where(col(ResultRow.lease) == lease))[0]

    def archive_lease(self, lease: Digest, time: int) -> None:
        """Keep only the number of a closed lease's results, and none of its vouchers."""
        with self.database.writing() as session:
            row = session.get(ArchiveRow, lease) or ArchiveRow(lease=lease, time=time)
            deleted = session.exec(delete(ResultRow).where(col(ResultRow.lease) == lease))
            row.tasks += deleted.rowcount
            session.exec(delete(VoucherRow).where(col(VoucherRow.lease) == lease))
            session.add(row)

    def archives(self) -> dict[Digest, ArchiveRow]:
        return {row.lease: row for row in self.database.all(select(ArchiveRow))}

    def unarchived_leases(self) -> list[Digest]:
        return self.database.all(select(ResultRow.lease).distinct())

    def store_audit(self, delivery: Delivery, replayed: Result, secret: Digest) -> None:
        row = AuditRow(
            lease=replayed.lease,
            assignment=replayed.assignment,
            number=delivery.number,
            output=replayed.output,
            state=replayed.state,
            agrees=replayed == delivery.result.message,
            secret=secret,
        )
        self.database.insert(row, replacing=True)

    def audits(self, lease: Digest) -> list[AuditRow]:
        return self.database.all(select(AuditRow).where(AuditRow.lease == lease))

    def replay_secrets(self, lease: Digest) -> dict[Digest, Digest]:
        """Return what each replay yielded, by its assignment. The first release kept no secrets."""
        return {row.assignment: row.secret or row.output for row in self.audits(lease)}

    def store_voucher(self, verifier: str, voucher: Signed[Voucher]) -> None:
        lease, is_final = voucher.message.lease, voucher.message.is_final
        text = voucher.model_dump_json()
        row = VoucherRow(lease=lease, verifier=verifier, is_final=is_final, voucher=text)
        self.database.insert(row, replacing=True)

    def vouchers(self, lease: Digest, *, final: bool) -> dict[str, Signed[Voucher]]:
        """Return a lease's final or running vouchers, by their verifier's address."""
        query = select(VoucherRow).where(VoucherRow.lease == lease, VoucherRow.is_final == final)
        return {r.verifier: Signed[Voucher].decode(r.voucher) for r in self.database.all(query)}

    def _leases(self, condition: ColumnElement[bool]) -> list[Lease]:
        query = select(LeaseRow, JobRow.terms).join(JobRow).where(condition)
        with self.database.reading() as session:
            rows = session.exec(query.order_by(col(LeaseRow.block), col(LeaseRow.id)))
            return [_lease(row, Terms.decode(terms)) for row, terms in rows]


def _lease(row: LeaseRow, terms: Terms) -> Lease:
    return Lease(row.id, terms, Bid.decode(row.bid), LeaseState(row.state), row.sound, row.block)
