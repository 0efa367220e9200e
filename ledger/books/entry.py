"""Enters the market's events in the books, whatever those have read before.

An event names its job and its lease only by their ids. If the books never read how those began,
the terms and the bid come from the transaction that made the event, which has to carry them.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import attrgetter

from sqlmodel import Session, col, select

from ledger.books.database import Database
from ledger.books.payments import Payment, append_payments
from ledger.books.tables import JobRow, LeaseRow, PaymentKind, PaymentRow, ReputationRow, StakeRow
from ledger.chain.contracts import ENDINGS, Event, MarketView
from market.base.record import Digest
from market.protocol.lease import LeaseState
from market.protocol.messages import Bid, Terms
from market.settings.network import Network

_IDS_PER_QUERY = 500
_ACCOUNT_EVENTS = {
    "Staked": (PaymentKind.STAKE, "miner"),
    "Unstaked": (PaymentKind.UNSTAKE, "miner"),
    "Refunded": (PaymentKind.REFUND, "poster"),
    "FeePaid": (PaymentKind.FEE, "account"),
    "Claimed": (PaymentKind.CLAIM, "account"),
}
_STAKE_SIGNS = {
    PaymentKind.STAKE: 1,
    PaymentKind.UNSTAKE: -1,
    PaymentKind.COMPENSATION: -1,
    PaymentKind.BURN: -1,
}


@dataclass
class EventBatch:
    events: Sequence[Event] = ()
    """The events are in the chain's order, and each has its time."""
    terms: dict[Digest, Terms] = field(default_factory=dict)
    bids: dict[Digest, Bid] = field(default_factory=dict)
    """Neither the books nor the events hold these bids and `terms`."""
    closed: set[Digest] = field(default_factory=set)
    """The events leave these jobs and leases open, and the contract has closed them since."""
    orphans: set[Digest] = field(default_factory=set)
    """These jobs have an event whose job or lease the books never saw opened."""


def prepare_batch(
    view: MarketView, database: Database | None, events: Sequence[Event], *, is_late: bool = False
) -> EventBatch:
    """Gather what the events need. Pass no `database` for books that will be emptied first.

    `is_late` says that the books have gone past these blocks. They may then hold some of the
    events already, and may lack later ones.
    """
    events = _with_sponsors([event for event in events if event.name != "BidSkipped"])
    if database is not None and is_late:
        with database.reading() as session:
            entered = _entered_transactions(session, events)
        events = [event for event in events if event.transaction not in entered]
    batch = EventBatch(events)
    named = {name for event in events for name in (event.job, event.lease) if name}
    held = _held(database, named) if database and named else set()
    known = set(held)
    for event in events:
        if event.name == "JobOpened":
            known.add(event.job)
        elif event.name == "LeaseOpened":
            known.add(event.lease)
        if any(name and name not in known for name in (event.job, event.lease)):
            batch.orphans.add(event.job)
            known |= _add_arguments(batch, view, event)
    if is_late:
        batch.closed = _closed_since(view, events, known - held)
    return batch


def _with_sponsors(events: Sequence[Event]) -> list[Event]:
    """Put each `HandedOff` into the `JobOpened` that follows it in the same transaction."""
    sponsors = {e.job: e.values["sponsor"] for e in events if e.name == "HandedOff"}
    return [
        replace(event, values={**event.values, "sponsor": sponsors[event.job]})
        if event.name == "JobOpened" and event.job in sponsors
        else event
        for event in events
        if event.name != "HandedOff"
    ]


def _add_arguments(batch: EventBatch, view: MarketView, event: Event) -> set[Digest]:
    """Add the terms and the bid that the event's transaction carries, and return their ids."""
    terms, bid = view.arguments_of(event.transaction)
    found = set()
    if terms is not None and terms.digest(view.network.domain) == event.job:
        batch.terms[event.job] = terms
        found.add(event.job)
    if found and bid is not None and bid.digest(view.network.domain) == event.lease:
        batch.bids[event.lease] = bid
        found.add(event.lease)
    return found


def _closed_since(view: MarketView, events: Sequence[Event], new: set[Digest]) -> set[Digest]:
    jobs = {event.job for event in events} - {e.job for e in events if e.name == "JobClosed"}
    leases = {e.lease for e in events} - {e.lease for e in events if e.name == "LeaseClosed"}
    if not new & (jobs | leases):
        return set()
    block = max(events[-1].block, view.chain.height() - view.network.confirmations)
    closed = {job for job in jobs & new if view.job_state(job, block).is_open is False}
    return closed | {each for each in leases & new if view.is_lease_open(each, block) is False}


def _entered_transactions(session: Session, events: Sequence[Event]) -> set[str]:
    """Return the transactions in the events' blocks that the books hold. Each left a payment."""
    if not events:
        return set()
    blocks = col(PaymentRow.block).between(events[0].block, events[-1].block)
    return set(session.exec(select(PaymentRow.transaction).where(blocks)))


def _held(database: Database, names: Collection[Digest]) -> set[Digest]:
    held: set[Digest] = set()
    wanted = list(names)
    with database.reading() as session:
        for start in range(0, len(wanted), _IDS_PER_QUERY):
            for column in (col(JobRow.id), col(LeaseRow.id)):
                some = wanted[start : start + _IDS_PER_QUERY]
                held.update(session.exec(select(column).where(column.in_(some))))
    return held


def enter_batch(session: Session, batch: EventBatch, network: Network) -> bool:
    """Enter each transaction that the books lack, and return whether there was any.

    Batches may come in any order, and more than once.
    """
    for job, terms in batch.terms.items():
        _add_job(session, job, terms)
    for lease, bid in batch.bids.items():
        if session.get(JobRow, bid.job) is not None:
            _add_lease(session, lease, bid, block=0)
    entered = _entered_transactions(session, batch.events)
    payments: list[Payment] = []
    for transaction, group in groupby(batch.events, key=attrgetter("transaction")):
        events = list(group)
        if transaction not in entered and _knows_ids(session, events):
            payments += (p for event in events for p in _enter_event(session, event, network))
    append_payments(session, payments)
    for name in batch.closed:
        if closed_job := session.get(JobRow, name):
            closed_job.is_open = False
        elif closed_lease := session.get(LeaseRow, name):
            closed_lease.has_ended = True
    return bool(payments)


def _knows_ids(session: Session, events: Sequence[Event]) -> bool:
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
    """Add a lease if it is new. `block` is the one that opened it, or 0 if that is not known."""
    if (row := session.get(LeaseRow, lease)) is None:
        text, state = bid.model_dump_json(), LeaseState.OPEN
        row = LeaseRow(id=lease, job=bid.job, miner=bid.miner, bid=text, block=0, state=state)
    row.block = max(row.block, block)
    session.add(row)
    session.flush()


def _enter_event(session: Session, event: Event, network: Network) -> Iterator[Payment]:
    """Write all that an event changes except for its payments, and yield those."""
    time, job, lease = event.time or 0, event.job or None, event.lease or None
    for kind, account, amount in _apply(session, event, network):
        if kind in _STAKE_SIGNS:
            stake = session.get(StakeRow, account) or StakeRow(miner=account)
            stake.amount += _STAKE_SIGNS[kind] * amount
            session.add(stake)
        yield Payment(event.block, time, event.transaction, kind, account, amount, job, lease)
    session.flush()


def _apply(
    session: Session, event: Event, network: Network
) -> Iterator[tuple[PaymentKind, str, int]]:
    """Update the event's job or lease, and yield the kind, account and amount of each payment."""
    values = event.values
    match event.name:
        case name if name in _ACCOUNT_EVENTS:
            kind, account = _ACCOUNT_EVENTS[name]
            yield kind, values[account], values["amount"]
        case "JobOpened":
            _add_job(session, event.job, terms := Terms.from_struct(values["terms"]))
            # A handed-off job is the wallet's that paid for it, not its own key's.
            job = session.get_one(JobRow, event.job)
            job.poster = values.get("sponsor", terms.poster)
            yield PaymentKind.ESCROW, job.poster, terms.budget
        case "JobClosed":
            session.get_one(JobRow, event.job).is_open = False
        case "LeaseOpened":
            _add_lease(session, event.lease, bid := Bid.from_struct(values["bid"]), event.block)
            yield PaymentKind.BOND, bid.miner, bid.bond
        case "Paid":
            bid = Bid.decode(session.get_one(LeaseRow, event.lease).bid)
            yield PaymentKind.PAY, bid.wallet, values["pay"]
            # The first contract pays every member, and has no event for each.
            for member in _committee(session, event.job) if network.has_first_contract else ():
                yield PaymentKind.FEE, member, values["fee"]
        case "Slashed":
            miner = session.get_one(LeaseRow, event.lease).miner
            yield PaymentKind.COMPENSATION, miner, values["compensation"]
            yield PaymentKind.BURN, miner, values["burned"]
        case "AdvanceBurned":
            yield PaymentKind.SURPLUS, session.get_one(JobRow, event.job).poster, values["amount"]
        case "LeaseClosed":
            lease = session.get_one(LeaseRow, event.lease)
            lease.state, lease.sound = ENDINGS[values["ending"]], values["sound"]
            if lease.state != LeaseState.SLASHED:
                yield PaymentKind.UNBOND, lease.miner, Bid.decode(lease.bid).bond
            # On the first contract anyone can name a committee of their own, which does not count.
            is_ours = set(_committee(session, event.job)) <= set(network.committee)
            if is_ours or not network.has_first_contract:
                record = session.get(ReputationRow, lease.miner) or ReputationRow(miner=lease.miner)
                record.finished += lease.state == LeaseState.FINISHED and lease.sound > 0
                record.slashed += lease.state == LeaseState.SLASHED
                session.add(record)


def _committee(session: Session, job: Digest) -> tuple[str, ...]:
    return Terms.decode(session.get_one(JobRow, job).terms).committee
