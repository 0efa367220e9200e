"""Gathers all that the books need to enter some events, whatever they have read before.

An event names its job and its lease only by their ids. If the books never read how those began,
the terms and the bid come from the transaction that made the event, which has to carry them.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from sqlmodel import Session, col, select

from ledger.books.database import Database
from ledger.books.tables import JobRow, LeaseRow, PaymentRow
from ledger.chain.contracts import Event, MarketView
from market.base.record import Digest
from market.protocol.messages import Bid, Terms

_IDS_PER_QUERY = 500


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
    events = [event for event in events if event.name != "BidSkipped"]
    if database is not None and is_late:
        with database.reading() as session:
            entered = entered_transactions(session, events)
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


def entered_transactions(session: Session, events: Sequence[Event]) -> set[str]:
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
