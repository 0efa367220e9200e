"""A lease is a chain of numbered tasks, each starting from the state that the last one left."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Self

from market.base.blobs import digest_of
from market.base.errors import PeerError
from market.base.record import Digest, Record
from market.protocol.messages import (
    FRESH_STATE,
    MAX_LEASE_TASKS,
    Assignment,
    Bid,
    Result,
    Terms,
    Voucher,
)
from market.protocol.signing import Domain, M, Signed, sign
from market.protocol.spec import Spec
from market.protocol.task import Task

if TYPE_CHECKING:
    from eth_account.signers.local import LocalAccount

MAX_LEASE_BYTES = 16 << 20
"""This bounds the encoded tasks. Within both limits, a lease's log fits in one message."""


class LeaseState(StrEnum):
    OPEN = "open"
    FINISHED = "finished"
    SLASHED = "slashed"
    EXPIRED = "expired"


@dataclass(frozen=True)
class Lease:
    """A lease as the chain last showed it."""

    id: Digest
    terms: Terms
    bid: Bid
    state: LeaseState = LeaseState.OPEN
    sound: int = 0
    """Once it is closed, how many of its first units the committee stands behind."""
    block: int = field(default=0, compare=False)
    """The block in which it was opened, or 0 if the books do not say."""

    @property
    def is_open(self) -> bool:
        return self.state is LeaseState.OPEN


class Order(Record):
    """An assignment with the task that it names."""

    assignment: Signed[Assignment]
    task: Task


class Delivery(Record):
    """All that is needed to pay for a task, or to convict its miner."""

    order: Order
    result: Signed[Result]

    @property
    def number(self) -> int:
        return self.order.assignment.message.number


Chain = tuple[Delivery, ...]
"""A lease's first deliveries, in order."""


class Contribution(Record):
    """A result that a poster has used."""

    delivery: Delivery
    units: int
    """The lease's units up to and including this task."""

    @property
    def output(self) -> Digest:
        return self.delivery.result.message.output

    def is_false(self, closed: Mapping[Digest, Lease]) -> bool:
        """Return whether its lease is among the `closed`, and was not paid for this task."""
        lease = closed.get(self.delivery.result.message.lease)
        return lease is not None and self.units > lease.sound


@dataclass(frozen=True)
class Party:
    """One of a lease's parties, as its state machines need to know it."""

    key: "LocalAccount"
    address: str
    domain: Domain
    verifiers: tuple[str, ...]
    """The lease's verifiers that it knows how to reach, but for itself."""
    poll: float
    """The network's `timing.poll`, by which it paces its requests."""
    closing_fee: int = 0
    """What the contract pays for closing the lease."""

    def sign(self, message: M) -> Signed[M]:
        return sign(message, self.key, self.domain)

    def can_close(self, lease: Lease) -> bool:
        """Return whether enough of the lease's verifiers can be reached to close it."""
        return len(self.verifiers) >= lease.terms.threshold


def reached_by(threshold: int, counts: Iterable[int]) -> int:
    """Return the highest count that a threshold of members has reached, or 0 if too few count."""
    ranked = sorted(counts, reverse=True)
    return ranked[threshold - 1] if len(ranked) >= threshold else 0


def units_of(deliveries: Sequence[Delivery]) -> int:
    return sum(delivery.order.task.units for delivery in deliveries)


def agreeing_finals(
    finals: Mapping[str, Signed[Voucher]], threshold: int
) -> dict[str, Signed[Voucher]]:
    """Return those of the members' final vouchers that can close their lease, if any can."""
    for counts in (final.message for final in finals.values()):
        agreed = {member: final for member, final in finals.items() if final.message == counts}
        if counts.is_final and len(agreed) >= threshold:
            return agreed
    return {}


def common_count(own: int, others: Sequence[int], terms: Terms) -> int:
    """Return the final count to sign, given the other members' final counts.

    Members that stopped at different tasks meet at the threshold-th highest. That takes everyone's
    word, or one dishonest member could talk the rest down.
    """
    if len(others) + 1 < len(terms.committee):
        return own
    return min(own, reached_by(terms.threshold, [own, *others]))


class Worklog:
    """A lease's deliveries so far. It never changes, and all parties extend it by one rule."""

    def __init__(
        self, lease: Lease, spec: Spec, domain: Domain, deliveries: Sequence[Delivery] = ()
    ) -> None:
        self.lease = lease
        self.spec = spec
        self.domain = domain
        self.deliveries: Chain = tuple(deliveries)
        self.units = units_of(deliveries)
        self._bytes = sum(len(delivery.order.task.encode()) for delivery in deliveries)

    def __len__(self) -> int:
        return len(self.deliveries)

    @property
    def state(self) -> Digest:
        return self.deliveries[-1].result.message.state if self.deliveries else FRESH_STATE

    @property
    def head(self) -> Digest:
        last = self.deliveries[-1].result.message if self.deliveries else None
        return last.digest(self.domain) if last else self.lease.id

    def has_room(self, task: Task) -> bool:
        return (
            self.units + task.units <= self.lease.bid.units
            and len(self) < MAX_LEASE_TASKS
            and self._bytes + len(task.encode()) <= MAX_LEASE_BYTES
        )

    def validate_order(self, order: Order) -> None:
        assignment = order.assignment.signed_by(self.lease.terms.poster, self.domain)
        if assignment.lease != self.lease.id or assignment.task != digest_of(order.task.encode()):
            raise PeerError("the assignment names another lease or task")
        if assignment.number != len(self):
            raise PeerError(f"got assignment {assignment.number}, but {len(self)} is next")
        if assignment.previous != self.head:
            raise PeerError("the assignment follows another result than the lease's last")
        if assignment.state not in (self.state, FRESH_STATE):
            raise PeerError("the assignment starts from a state that the lease is not in")
        if order.task.units > self.spec.task_units:
            raise PeerError(f"the task is over the job's limit of {self.spec.task_units} units")
        if not self.has_room(order.task):
            raise PeerError("the assignment goes past the lease's reserve")

    def validate_delivery(self, delivery: Delivery) -> None:
        self.validate_order(delivery.order)
        result = delivery.result.signed_by(self.lease.bid.miner, self.domain)
        assignment = delivery.order.assignment.message.digest(self.domain)
        if result.lease != self.lease.id or result.assignment != assignment:
            raise PeerError("the result answers another assignment")
        # The signature covers the state and the witness as one word, so the form must be fixed.
        if (result.witness is not None) != self.domain.has_proofs:
            raise PeerError("the result is for another version of the market")

    def extended(self, delivery: Delivery) -> Self:
        """Return the log with one more delivery, which `validate_delivery` has accepted."""
        longer = type(self)(self.lease, self.spec, self.domain, (delivery,))
        longer.deliveries = self.deliveries + longer.deliveries
        longer.units += self.units
        longer._bytes += self._bytes
        return longer
