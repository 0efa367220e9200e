"""What each of the market's events does to the books."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from sqlmodel import Session

from ledger.books.batch import EventBatch, entered_transactions
from ledger.books.payments import Payment, append_payments
from ledger.books.tables import JobRow, LeaseRow, PaymentKind, ReputationRow, StakeRow
from ledger.chain.contracts import Event
from market.base.record import Digest
from market.protocol.lease import LeaseState
from market.protocol.messages import Bid, Terms
from market.settings.network import Network

_ENDINGS = (LeaseState.FINISHED, LeaseState.SLASHED, LeaseState.EXPIRED)
_ACCOUNT_EVENTS = {
    "Staked": (PaymentKind.STAKE, "miner"),
    "Unstaked": (PaymentKind.UNSTAKE, "miner"),
    "Refunded": (PaymentKind.REFUND, "poster"),
    "Claimed": (PaymentKind.CLAIM, "account"),
}
_STAKE_SIGNS = {
    PaymentKind.STAKE: 1,
    PaymentKind.UNSTAKE: -1,
    PaymentKind.COMPENSATION: -1,
    PaymentKind.BURN: -1,
}


def enter(session: Session, batch: EventBatch, network: Network) -> bool:
    """Enter each transaction that the books lack, and return whether there was any.

    Batches may come in any order, and more than once.
    """
    for job, terms in batch.terms.items():
        _add_job(session, job, terms)
    for lease, bid in batch.bids.items():
        if session.get(JobRow, bid.job) is not None:
            _add_lease(session, lease, bid, block=0)
    entered = entered_transactions(session, batch.events)
    payments: list[Payment] = []
    for transaction, group in groupby(batch.events, key=attrgetter("transaction")):
        events = list(group)
        if transaction not in entered and _is_grounded(session, events):
            payments += (p for event in events for p in _Entry(session, event, network).process())
    append_payments(session, payments)
    for name in batch.closed:
        if closed_job := session.get(JobRow, name):
            closed_job.is_open = False
        elif closed_lease := session.get(LeaseRow, name):
            closed_lease.has_ended = True
    return bool(payments)


def _is_grounded(session: Session, events: Sequence[Event]) -> bool:
    """Whether the books or these events hold every job and lease that the events name.

    They may not if another contract made the call. A later check then finds what was left out.
    """
    jobs = {e.job for e in events} - {e.job for e in events if e.name == "JobOpened"}
    leases = {e.lease for e in events} - {e.lease for e in events if e.name == "LeaseOpened"}
    return all(session.get(JobRow, job) for job in jobs if job) and all(
        session.get(LeaseRow, lease) for lease in leases if lease
    )


def _add_job(session: Session, job: Digest, terms: Terms) -> None:
    if session.get(JobRow, job) is None:
        session.add(JobRow(id=job, poster=terms.poster, terms=terms.model_dump_json()))
        session.flush()


def _add_lease(session: Session, lease: Digest, bid: Bid, block: int) -> None:
    """`block` is the one that opened it, or 0 if that is not known."""
    if (row := session.get(LeaseRow, lease)) is None:
        text, state = bid.model_dump_json(), LeaseState.OPEN
        row = LeaseRow(id=lease, job=bid.job, miner=bid.miner, bid=text, block=0, state=state)
    row.block = max(row.block, block)
    session.add(row)
    session.flush()


class _Entry:
    """Writes one event, but for its payments, which it returns."""

    def __init__(self, session: Session, event: Event, network: Network) -> None:
        self._session = session
        self._event = event
        self._network = network
        self._payments: list[Payment] = []
        self._job, self._lease = event.job, event.lease

    def process(self) -> list[Payment]:
        values = self._event.values
        match self._event.name:
            case name if name in _ACCOUNT_EVENTS:
                kind, account = _ACCOUNT_EVENTS[name]
                self._payment(kind, values[account], values["amount"])
            case "JobOpened":
                self._open_job(Terms.from_struct(values["terms"]))
            case "JobClosed":
                self._session.get_one(JobRow, self._job).is_open = False
            case "LeaseOpened":
                self._open_lease(Bid.from_struct(values["bid"]))
            case "Paid":
                self._payment(PaymentKind.PAY, self._bid().wallet, values["pay"])
                for member in self._terms().committee:
                    self._payment(PaymentKind.FEE, member, values["fee"])
            case "Slashed":
                self._payment(PaymentKind.COMPENSATION, self._bid().miner, values["compensation"])
                self._payment(PaymentKind.BURN, self._bid().miner, values["burned"])
            case "LeaseClosed":
                self._close_lease(_ENDINGS[values["ending"]], values["sound"])
        self._session.flush()
        return self._payments

    def _open_job(self, terms: Terms) -> None:
        _add_job(self._session, self._job, terms)
        self._payment(PaymentKind.ESCROW, terms.poster, terms.budget)

    def _open_lease(self, bid: Bid) -> None:
        _add_lease(self._session, self._lease, bid, self._event.block)
        self._payment(PaymentKind.BOND, bid.miner, bid.bond)

    def _close_lease(self, state: LeaseState, sound: int) -> None:
        lease = self._session.get_one(LeaseRow, self._lease)
        lease.state, lease.sound = state, sound
        if state is not LeaseState.SLASHED:
            self._payment(PaymentKind.UNBOND, lease.miner, self._bid().bond)
        # Anyone can name a committee of their own, so only this network's word counts.
        if set(self._terms().committee) <= set(self._network.committee):
            record = self._session.get(ReputationRow, lease.miner)
            record = record or ReputationRow(miner=lease.miner)
            record.finished += state is LeaseState.FINISHED and sound > 0
            record.slashed += state is LeaseState.SLASHED
            self._session.add(record)

    def _payment(self, kind: PaymentKind, account: str, amount: int) -> None:
        if kind in _STAKE_SIGNS:
            stake = self._session.get(StakeRow, account) or StakeRow(miner=account)
            stake.amount += _STAKE_SIGNS[kind] * amount
            self._session.add(stake)
        self._payments.append(
            Payment(
                block=self._event.block,
                time=self._event.time or 0,
                transaction=self._event.transaction,
                kind=kind,
                account=account,
                amount=amount,
                job=self._job or None,
                lease=self._lease or None,
            )
        )

    def _terms(self) -> Terms:
        return Terms.decode(self._session.get_one(JobRow, self._job).terms)

    def _bid(self) -> Bid:
        return Bid.decode(self._session.get_one(LeaseRow, self._lease).bid)
