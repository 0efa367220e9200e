"""Summarise a job in numbers. The amounts come from the chain's events, as the books hold them."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import PlainSerializer

from ledger.books import Books, PaymentKind, PaymentRow
from market.base.record import Digest, Record
from market.protocol.lease import Lease, LeaseState
from market.protocol.wire import Traffic
from node.poster.records.folder import Failure, JobRecord, JobState, LeaseCounts, Progress
from node.poster.records.verdict import training_warnings, up_to_kept

Amount = Annotated[int, PlainSerializer(str, when_used="json")]


class LeaseItem(Record):
    lease: Digest
    miner: str
    wallet: str
    state: LeaseState
    units: int
    """The committee stood behind this many units when the lease closed."""
    price: Amount
    """This is the price of one unit."""
    pay: Amount
    fees: Amount
    tasks: int
    audited: int
    slashed: Amount


class MinerSummary(Record):
    address: str
    wallet: str
    tasks: int
    audited: int
    earned: Amount
    slashed: Amount


class Count(NamedTuple):
    """This says how many rounds, inputs or tasks a job has finished."""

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
    """These are the held-out scores of the output, and the latest ones until there is an output."""
    kept_round: int | None = None
    """The output holds the weights after this round."""
    train_loss: float | None = None
    lr: float | None = None
    """This and `train_loss` are those of the latest round."""
    warnings: tuple[str, ...] = ()
    """Each is a sentence that gives a reason to doubt the model of a job that is over."""
    model: str | None
    inputs: int
    inputs_done: int
    inputs_failed: int
    failures: tuple[Failure, ...]
    """Only the first few are kept."""
    out: str
    budget: Amount
    compensation: Amount
    paid: Amount
    fees: Amount
    refunded: Amount
    spent: Amount
    """This is the pay and fees so far, with what open leases have earned but not been credited."""
    gas_used: int
    train_seconds: float
    bytes: Traffic
    miners: tuple[MinerSummary, ...]
    coordinator: str | None = None
    """The job was handed off to this verifier."""

    @property
    def count(self) -> Count:
        if self.rounds:
            return Count("round", self.rounds_done, self.rounds)
        if self.inputs:
            return Count("input", self.inputs_done, self.inputs)
        return Count("task", sum(miner.tasks for miner in self.miners), None)


def summarise(record: JobRecord, progress: Progress, books: Books) -> Summary:
    payments, leases = books.payments(record.id), books.leases_of_job(record.id)
    items = [itemise_lease(lease, progress, payments) for lease in leases]
    miners = dict.fromkeys((item.miner, item.wallet) for item in items)
    has_model = progress.state.is_over and progress.model is not None
    hand_off = None if record.is_stand_in else record.hand_off
    curve, trained = up_to_kept(progress.curve), progress.trained
    kept = next((score.round for score in curve if score.is_kept), progress.rounds_done)
    spent = 0
    for lease, item in zip(leases, items, strict=True):
        units = progress.leases.get(lease.id, LeaseCounts()).units if lease.is_open else 0
        unit_cost = lease.bid.price + lease.terms.fee * len(lease.terms.committee)
        unit_cost += hand_off.fee if hand_off else 0
        spent += max(item.pay + item.fees, units * unit_cost)
    return Summary(
        job=record.id,
        name=record.name,
        kind=record.spec.kind,
        state=progress.state,
        error=progress.error,
        rounds=record.rounds,
        rounds_done=progress.rounds_done,
        metrics=curve[-1].metrics if curve else {},
        kept_round=kept if has_model and curve else None,
        train_loss=trained.loss if trained else None,
        lr=trained.lr if trained else None,
        warnings=training_warnings(progress.curve, progress.rounds_done) if has_model else (),
        model=progress.model,
        inputs=record.inputs,
        inputs_done=progress.inputs_done,
        inputs_failed=progress.inputs_failed,
        failures=progress.failures,
        out=record.out,
        budget=total(payments, PaymentKind.ESCROW),
        compensation=total(payments, PaymentKind.COMPENSATION)
        - total(payments, PaymentKind.SURPLUS),
        paid=total(payments, PaymentKind.PAY),
        fees=total(payments, PaymentKind.FEE),
        refunded=total(payments, PaymentKind.REFUND),
        spent=spent,
        gas_used=sum(progress.gas.values()),
        train_seconds=round(progress.train_seconds, 3),
        bytes=sum(progress.traffic.values(), Traffic()),
        miners=tuple(_miner(*miner, items) for miner in miners),
        coordinator=hand_off.coordinator if hand_off else None,
    )


def total(payments: Sequence[PaymentRow], *kinds: PaymentKind) -> int:
    return sum(payment.amount for payment in payments if payment.kind in kinds)


def itemise_lease(lease: Lease, progress: Progress, payments: Sequence[PaymentRow]) -> LeaseItem:
    own = [payment for payment in payments if payment.lease == lease.id]
    counts = progress.leases.get(lease.id, LeaseCounts())
    return LeaseItem(
        lease=lease.id,
        miner=lease.bid.miner,
        wallet=lease.bid.wallet,
        state=lease.state,
        units=lease.sound,
        price=lease.bid.price,
        pay=total(own, PaymentKind.PAY),
        fees=total(own, PaymentKind.FEE),
        tasks=counts.tasks,
        audited=counts.audited if lease.is_open or counts.proved is None else counts.proved,
        slashed=total(own, PaymentKind.COMPENSATION, PaymentKind.BURN),
    )


def _miner(address: str, wallet: str, items: Sequence[LeaseItem]) -> MinerSummary:
    own = [item for item in items if (item.miner, item.wallet) == (address, wallet)]
    return MinerSummary(
        address=address,
        wallet=wallet,
        tasks=sum(item.tasks for item in own),
        audited=sum(item.audited for item in own),
        earned=sum(item.pay for item in own),
        slashed=sum(item.slashed for item in own),
    )
