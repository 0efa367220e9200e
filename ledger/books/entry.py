"""What each of the market's events does to the books."""

from collections.abc import Iterable

from sqlmodel import Session

from ledger.books.payments import Payment, append_payments
from ledger.books.tables import JobRow, LeaseRow, PaymentKind, ReputationRow, StakeRow
from ledger.contracts import Event
from market.lease import LeaseState
from market.messages import Bid, Terms
from market.network import Network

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


def enter(session: Session, events: Iterable[Event], network: Network) -> None:
    """The events are in the chain's order, and each has its time."""
    entries = (_Entry(session, event, network) for event in events)
    append_payments(session, [payment for entry in entries for payment in entry.process()])


class _Entry:
    """Writes one event, but for its payments, which it returns."""

    def __init__(self, session: Session, event: Event, network: Network) -> None:
        self._session = session
        self._event = event
        self._network = network
        self._payments: list[Payment] = []
        self._job, self._lease = (
            "0x" + event.values[key].hex() if key in event.values else ""
            for key in ("job", "lease")
        )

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
        self._session.add(JobRow(id=self._job, poster=terms.poster, terms=terms.model_dump_json()))
        self._payment(PaymentKind.ESCROW, terms.poster, terms.budget)

    def _open_lease(self, bid: Bid) -> None:
        self._session.add(
            LeaseRow(
                id=self._lease,
                job=self._job,
                miner=bid.miner,
                bid=bid.model_dump_json(),
                block=self._event.block,
                state=LeaseState.OPEN,
            )
        )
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
