"""A job's outcome in numbers. The money comes from the chain's events, as the books hold them."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import PlainSerializer

from ledger.books import Books, PaymentKind, PaymentRow
from market.base.record import Digest, Record
from market.protocol.lease import Lease
from market.protocol.wire import Traffic
from node.poster.records.folder import Failure, JobRecord, JobState, LeaseCounts, Progress
from node.poster.records.verdict import training_warnings

Amount = Annotated[int, PlainSerializer(str, when_used="json")]


class MinerSummary(Record):
    address: str
    wallet: str
    tasks: int
    audited: int
    earned: Amount
    slashed: Amount


class Count(NamedTuple):
    """How far a job has come."""

    noun: str
    done: int
    total: int | None

    def __str__(self) -> str:
        return f"{self.done}/{self.total}" if self.total else str(self.done)


class Summary(Record):
    """Once the job is over, budget + compensation = paid + fees + refunded."""

    job: Digest
    name: str
    kind: str
    state: JobState
    error: str | None
    rounds: int
    rounds_done: int
    metrics: dict[str, float]
    warnings: tuple[str, ...] = ()
    """Reasons to doubt the model of a job that is over, as sentences."""
    model: str | None
    inputs: int
    inputs_done: int
    inputs_failed: int
    failures: tuple[Failure, ...]
    """The first few."""
    out: str
    budget: Amount
    compensation: Amount
    paid: Amount
    fees: Amount
    refunded: Amount
    spent: Amount
    """Pay and fees so far, with what open leases have earned and not yet been credited."""
    gas_used: int
    train_seconds: float
    bytes: Traffic
    miners: tuple[MinerSummary, ...]

    @property
    def count(self) -> Count:
        if self.rounds:
            return Count("round", self.rounds_done, self.rounds)
        if self.inputs:
            return Count("input", self.inputs_done, self.inputs)
        return Count("task", sum(miner.tasks for miner in self.miners), None)


def summarise(record: JobRecord, progress: Progress, books: Books) -> Summary:
    payments, leases = books.payments(record.id), books.leases_of_job(record.id)
    paid, fees = total(payments, PaymentKind.PAY), total(payments, PaymentKind.FEE)
    miners = dict.fromkeys((lease.bid.miner, lease.bid.wallet) for lease in leases)
    has_model = progress.state.is_over and progress.model is not None
    return Summary(
        job=record.id,
        name=record.name,
        kind=record.spec.kind,
        state=progress.state,
        error=progress.error,
        rounds=record.rounds,
        rounds_done=progress.rounds_done,
        metrics=progress.curve[-1].metrics if progress.curve else {},
        warnings=training_warnings(progress.curve, progress.rounds_done) if has_model else (),
        model=progress.model,
        inputs=record.inputs,
        inputs_done=progress.inputs_done,
        inputs_failed=progress.inputs_failed,
        failures=progress.failures,
        out=record.out,
        budget=total(payments, PaymentKind.ESCROW),
        compensation=total(payments, PaymentKind.COMPENSATION),
        paid=paid,
        fees=fees,
        refunded=total(payments, PaymentKind.REFUND),
        spent=sum(_spent(lease, progress, payments) for lease in leases),
        gas_used=sum(progress.gas.values()),
        train_seconds=round(progress.train_seconds, 3),
        bytes=sum(progress.traffic.values(), Traffic()),
        miners=tuple(_miner(*miner, leases, progress, payments) for miner in miners),
    )


def total(payments: Sequence[PaymentRow], *kinds: PaymentKind) -> int:
    return sum(payment.amount for payment in payments if payment.kind in kinds)


def _spent(lease: Lease, progress: Progress, payments: Sequence[PaymentRow]) -> int:
    own = [payment for payment in payments if payment.lease == lease.id]
    credited = total(own, PaymentKind.PAY, PaymentKind.FEE)
    if not lease.is_open:
        return credited
    unit_cost = lease.bid.price + lease.terms.fee * len(lease.terms.committee)
    return max(credited, progress.leases.get(lease.id, LeaseCounts()).units * unit_cost)


def _miner(
    address: str,
    wallet: str,
    leases: Sequence[Lease],
    progress: Progress,
    payments: Sequence[PaymentRow],
) -> MinerSummary:
    held = {
        lease.id for lease in leases if (lease.bid.miner, lease.bid.wallet) == (address, wallet)
    }
    counts = [progress.leases.get(lease, LeaseCounts()) for lease in held]
    own = [payment for payment in payments if payment.lease in held]
    return MinerSummary(
        address=address,
        wallet=wallet,
        tasks=sum(count.tasks for count in counts),
        audited=sum(count.audited for count in counts),
        earned=total(own, PaymentKind.PAY),
        slashed=total(own, PaymentKind.COMPENSATION, PaymentKind.BURN),
    )
