"""Reads and writes the books in the market's own types. Each call blocks, and is atomic."""

from collections.abc import Collection
from pathlib import Path

from sqlalchemy import ColumnElement
from sqlmodel import SQLModel, col, delete, func, select

from ledger.books.database import Database, Schema
from ledger.books.follower import Position
from ledger.books.gaps import list_gaps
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

_SEARCH_SECONDS = 10


class Books:
    def __init__(self, place: Path | Schema, owner: str | None = None) -> None:
        """The jobs and leases of `owner` are found at once, however old they are."""
        self.database = Database(place)
        self.reports = Reports(self.database)
        self._owner = owner
        self._readers: dict[MarketView, ChainReader] = {}

    def reader(self, view: MarketView) -> ChainReader:
        """Return what fills these books from that endpoint."""
        if view not in self._readers:
            self._readers.setdefault(view, ChainReader(view, self.database, self._owner))
        return self._readers[view]

    def follow(self, view: MarketView) -> int:
        """Catch up with the chain, and return the last block in the books."""
        return self.catch_up(view).block

    def catch_up(self, view: MarketView) -> Position:
        return self.reader(view).catch_up()

    def read_history(self, view: MarketView) -> float:
        """Read one page of history, if any is left. Return the seconds to pause before the next."""
        return self.reader(view).read_history()

    def unread_blocks(self) -> int:
        """While there are any, totals, stakes and reputations count only a part of the history."""
        with self.database.reading() as session:
            return sum(len(gap.blocks) for gap in list_gaps(session))

    def unsettled_jobs(
        self, view: MarketView, poster: str, seconds: float = _SEARCH_SECONDS
    ) -> dict[Digest, Terms]:
        """Find a poster's jobs that are open or have an open lease, also from empty books."""
        return self.reader(view).unsettled_jobs(poster, seconds)

    def is_job_open(self, job: Digest) -> bool | None:
        """None if the chain has not shown the job."""
        with self.database.reading() as session:
            row = session.get(JobRow, job)
            return None if row is None else row.is_open

    def lease(self, lease: Digest) -> Lease | None:
        return next(iter(self._leases(col(LeaseRow.id) == lease)), None)

    def leases_of_job(self, job: Digest) -> list[Lease]:
        return self._leases(col(LeaseRow.job) == job)

    def leases_of_miner(self, miner: str) -> list[Lease]:
        return self._leases(col(LeaseRow.miner) == miner)

    def open_leases(self) -> list[Lease]:
        """Its poster must learn how a lease ended, so for that owner it stays open until then."""
        is_live = ~col(LeaseRow.has_ended) | (col(JobRow.poster) == self._owner)
        return self._leases((col(LeaseRow.state) == LeaseState.OPEN) & is_live)

    def vouched_leases(self) -> list[Lease]:
        """The open ones that this node holds a voucher for."""
        held = select(VoucherRow.lease).where(VoucherRow.lease == LeaseRow.id).exists()
        is_live = ~col(LeaseRow.has_ended)
        return self._leases((col(LeaseRow.state) == LeaseState.OPEN) & is_live & held)

    def payments(self, job: Digest | None = None) -> list[PaymentRow]:
        """One job's payments, or the whole market's, in the chain's order."""
        query = select(PaymentRow).order_by(col(PaymentRow.block), col(PaymentRow.id))
        with self.database.reading() as session:
            return list(session.exec(query if job is None else query.where(PaymentRow.job == job)))

    def reputations(self, miners: Collection[str]) -> dict[str, Reputation]:
        columns = select(ReputationRow.miner, ReputationRow.finished, ReputationRow.slashed)
        query = columns.where(col(ReputationRow.miner).in_(miners))
        with self.database.reading() as session:
            return {miner: Reputation(*counts) for miner, *counts in session.exec(query).all()}

    def stakes(self) -> dict[str, int]:
        """Free and bonded together, of every miner that has ever staked."""
        with self.database.reading() as session:
            rows = session.exec(select(StakeRow.miner, StakeRow.amount))
            return {miner: max(0, amount) for miner, amount in rows}

    def stake(self, miner: str) -> int:
        with self.database.reading() as session:
            row = session.get(StakeRow, miner)
            return 0 if row is None else max(0, row.amount)

    def claimed(self, wallet: str) -> int:
        return self.reports.totals(wallet).of(PaymentKind.CLAIM)

    def store_posting(self, job: Digest, posting: Posting) -> None:
        self._store(PostingRow(job=job, posting=posting.model_dump_json()))

    def posting(self, job: Digest) -> Posting | None:
        with self.database.reading() as session:
            row = session.get(PostingRow, job)
            return None if row is None else Posting.decode(row.posting)

    def forget_postings(self) -> None:
        """Those of closed jobs with no open lease. No bid on such a job can be taken up."""
        job = col(PostingRow.job)
        closed = select(JobRow.id).where(col(JobRow.id) == job, ~col(JobRow.is_open))
        busy = select(LeaseRow.job).where(LeaseRow.state == LeaseState.OPEN)
        with self.database.writing() as session:
            session.exec(delete(PostingRow).where(closed.exists(), job.not_in(busy)))

    def store_delivery(self, delivery: Delivery) -> None:
        """Never replaces: a lease has one result for each number."""
        lease, text = delivery.result.message.lease, delivery.model_dump_json()
        self.database.insert(ResultRow(lease=lease, number=delivery.number, delivery=text))

    def deliveries(self, lease: Digest) -> list[Delivery]:
        """A lease's log has no holes, so results that follow a lost one are dropped."""
        is_its = col(ResultRow.lease) == lease
        with self.database.reading() as session:
            rows = session.exec(select(ResultRow).where(is_its).order_by(col(ResultRow.number)))
            found = [Delivery.decode(row.delivery) for row in rows]
        whole = [each for number, each in enumerate(found) if each.number == number]
        if len(whole) < len(found):
            with self.database.writing() as session:
                session.exec(delete(ResultRow).where(is_its, col(ResultRow.number) >= len(whole)))
        return whole

    def count_deliveries(self, lease: Digest) -> int:
        with self.database.reading() as session:
            return session.exec(select(func.count()).where(col(ResultRow.lease) == lease)).one()

    def archive_lease(self, lease: Digest, time: int) -> None:
        """Keep only the number of a closed lease's results, and none of its vouchers."""
        with self.database.writing() as session:
            row = session.get(ArchiveRow, lease) or ArchiveRow(lease=lease, time=time)
            row.tasks += session.exec(
                delete(ResultRow).where(col(ResultRow.lease) == lease)
            ).rowcount
            session.exec(delete(VoucherRow).where(col(VoucherRow.lease) == lease))
            session.add(row)

    def archives(self) -> dict[Digest, ArchiveRow]:
        with self.database.reading() as session:
            return {row.lease: row for row in session.exec(select(ArchiveRow))}

    def unarchived_leases(self) -> list[Digest]:
        with self.database.reading() as session:
            return list(session.exec(select(ResultRow.lease).distinct()))

    def store_audit(self, delivery: Delivery, replayed: Result) -> None:
        self._store(
            AuditRow(
                lease=replayed.lease,
                assignment=replayed.assignment,
                number=delivery.number,
                output=replayed.output,
                state=replayed.state,
                agrees=replayed == delivery.result.message,
            )
        )

    def audits(self, lease: Digest) -> list[AuditRow]:
        with self.database.reading() as session:
            return list(session.exec(select(AuditRow).where(AuditRow.lease == lease)))

    def store_voucher(self, verifier: str, voucher: Signed[Voucher]) -> None:
        self._store(
            VoucherRow(
                lease=voucher.message.lease,
                verifier=verifier,
                is_final=voucher.message.is_final,
                voucher=voucher.model_dump_json(),
            )
        )

    def vouchers(self, lease: Digest, *, final: bool) -> dict[str, Signed[Voucher]]:
        """By verifier."""
        query = select(VoucherRow).where(VoucherRow.lease == lease, VoucherRow.is_final == final)
        with self.database.reading() as session:
            return {r.verifier: Signed[Voucher].decode(r.voucher) for r in session.exec(query)}

    def _store(self, row: SQLModel) -> None:
        self.database.insert(row, replacing=True)

    def _leases(self, condition: ColumnElement[bool]) -> list[Lease]:
        query = select(LeaseRow, JobRow).join(JobRow).where(condition)
        with self.database.reading() as session:
            rows = session.exec(query.order_by(col(LeaseRow.block), col(LeaseRow.id)))
            return [
                Lease(
                    lease.id,
                    Terms.decode(job.terms),
                    Bid.decode(lease.bid),
                    LeaseState(lease.state),
                    lease.sound,
                    lease.block,
                )
                for lease, job in rows
            ]
