"""Answers offers with bids, within the operator's limits."""

import logging
from collections import deque
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trio

from market.base.errors import PeerError, TensorbidError, WorkerError
from market.base.record import Digest
from market.base.text import printable
from market.protocol.arithmetic import INEXACT, choose_class, class_digest, usable_classes
from market.protocol.messages import Bid, Terms, new_salt
from market.protocol.pacing import lease_seconds
from market.protocol.pricing import loaded_rate, unit_price
from market.protocol.signing import sign
from market.protocol.spec import Announcement
from market.protocol.wire import BID, CLASSES, Classes, Done
from node.miner.commitments import Commitments
from node.miner.policy import NotNowError, Policy
from node.net.host import is_connected
from node.runtime.context import NodeContext
from node.system.disk import lack_of_room
from node.system.waiting import blocking, each
from node.worker.pool import Slot

log = logging.getLogger(__name__)

_PENDING_OFFERS = 32
_CLASSES_SECONDS = 3
_REMEMBERED = 256


@dataclass
class Bidder:
    node: NodeContext
    wallet: str
    min_rate: int
    policy: Policy
    commitments: Commitments
    data_folder: Path

    def __post_init__(self) -> None:
        self.unreproduced: deque[tuple[Digest, Digest]] = deque(maxlen=_REMEMBERED)
        """The probe of each of these jobs failed in the class that it is paired with."""
        self.too_large: deque[Digest] = deque(maxlen=_REMEMBERED)
        """These jobs ran a worker out of memory."""
        self._answered: dict[tuple[Digest, int], int] = {}
        """This maps each auction that has been dealt with to the time its offer expires."""
        self._explained: deque[tuple[Digest, str]] = deque(maxlen=_REMEMBERED)
        self._bidding = trio.Semaphore(_PENDING_OFFERS)

    def rate(self, poster: str | None = None) -> int:
        """Return the rate that the miner asks of `poster`, or of a newcomer."""
        others = sum(lease.terms.poster != poster for lease in self.commitments.leases)
        return loaded_rate(self.min_rate, others, len(self.node.workers.slots))

    async def run(self) -> None:
        async for announcement in self.node.gossip.listen():
            offer, now = announcement.offer.message, self.node.watch.now()
            self._answered = {k: expiry for k, expiry in self._answered.items() if expiry >= now}
            is_new = (offer.job, offer.auction) not in self._answered
            if is_new and offer.expiry >= now and self._bidding.value:
                self._bidding.acquire_nowait()
                self._answered[offer.job, offer.auction] = min(offer.expiry, now + 600)
                self.node.nursery.start_soon(self._consider, announcement)

    async def _consider(self, announcement: Announcement) -> None:
        offer = announcement.offer.message
        try:
            await self._answer(announcement)
        except TensorbidError as error:
            if isinstance(error, NotNowError):
                # The offer will be repeated.
                self._answered.pop((offer.job, offer.auction), None)
            if (said := (offer.job, str(error).rstrip("."))) not in self._explained:
                self._explained.append(said)
                log.info("No bid on job %.10s: %s.", *said)
        finally:
            self._bidding.release()

    async def _answer(self, announcement: Announcement) -> None:
        node, offer = self.node, announcement.offer.message
        terms = announcement.posting.terms
        await self._validate_committee(terms)
        self._validate_announcement(announcement)
        await node.watch.refresh()
        if node.watch.trouble or not await node.watch.is_job_open(offer.job):
            # Our view of the chain may lag. The offer will be repeated.
            self._answered.pop((offer.job, offer.auction), None)
            return
        await node.watch.find_verifiers(terms)
        await blocking(self.policy.validate_sponsor, node.connection.view, offer.job)
        await self.commitments.review()
        self.commitments.validate_room(offer.job)
        free = (await blocking(node.connection.view.stake_of, node.address)).free
        if free < offer.bond:
            raise PeerError(
                f"it needs a bond of {node.network.show(offer.bond)} and this node has "
                f"{node.network.show(free)} free. Add more with `tensorbid stake add`"
            )
        bid, slot = await self._make_bid(announcement)
        self.policy.validate_job(terms)
        self.commitments.pledge(bid, free)
        try:
            poster = await node.store_posting(offer.job, announcement.posting)
            await node.peers.call(poster, BID, sign(bid, node.key, node.domain))
        except TensorbidError:
            self.commitments.withdraw(bid)
            raise
        log.info("Bid %s a unit on job %.10s.", node.network.show(bid.price), offer.job)
        try:
            # A worker that was resting loads while the auction runs.
            await slot.of_class(bid.arithmetic).wake(terms.poster)
        except WorkerError as error:
            log.warning("Cannot start a worker: %s", error)

    async def _validate_committee(self, terms: Terms) -> None:
        try:
            self.node.network.validate_committee(terms)
        except PeerError as error:
            if not self.node.network.has_committee_on_chain:
                raise
            # The job may have opened under a committee that this node has not read yet.
            await self.node.watch.refresh()
            raise NotNowError(str(error)) from None

    def _validate_announcement(self, announcement: Announcement) -> None:
        node, offer, posting = self.node, announcement.offer.message, announcement.posting
        terms, spec = posting.terms, posting.spec
        if not spec.admits(node.address):
            raise PeerError("it names other miners")
        self.policy.validate_job(terms)
        node.network.validate_offer(offer, posting)
        if missing := spec.lacking(node.workers.kinds):
            raise PeerError(f"it needs {' and '.join(missing)}, which this node does not offer")
        if offer.job in self.too_large:
            raise PeerError("its tasks need more than this node's limits.memory, or its verifiers'")
        if unit_price(self.min_rate, spec) > terms.max_price:
            raise PeerError("it pays less than this node's min_rate")
        if trouble := lack_of_room(self.data_folder):
            raise NotNowError(trouble)

    async def _make_bid(self, announcement: Announcement) -> tuple[Bid, Slot]:
        """Return a bid, and the slot that would take its lease at present."""
        node, offer = self.node, announcement.offer.message
        terms, spec = announcement.posting.terms, announcement.posting.spec
        if terms.deadline > node.watch.now() + node.network.timing.longest_job:
            raise PeerError("its deadline is too far away")
        if (price := unit_price(self.rate(terms.poster), spec)) > terms.max_price:
            raise NotNowError("it pays less than this node asks while it is busy")
        if offer.units * price > terms.budget:
            raise PeerError("its budget cannot pay for the work")
        if (slot := await node.workers.choose(spec)) is None:
            raise PeerError(f"it needs {spec.hardware}")
        arithmetic = await self._choose_arithmetic(announcement)
        parted = await slot.class_in_parts(spec, arithmetic)
        if parted and (offer.job, parted) not in self.unreproduced:
            arithmetic = parted
        speed = await node.workers.speed_on(slot, spec, arithmetic)
        self.policy.validate_length(lease_seconds(spec, offer.units, speed))
        bid = Bid(
            job=offer.job,
            miner=node.address,
            wallet=self.wallet,
            price=price,
            units=offer.units,
            bond=offer.bond,
            speed=speed,
            arithmetic=arithmetic,
            expiry=min(offer.expiry, terms.deadline),
            salt=new_salt(),
        )
        return bid, slot

    async def _choose_arithmetic(self, announcement: Announcement) -> Digest:
        node, job = self.node, announcement.offer.message.job
        terms, spec = announcement.posting.terms, announcement.posting.spec
        ask = partial(node.peers.call, method=CLASSES, request=Done(), seconds=_CLASSES_SECONDS)
        live = [m for m in node.committee(terms) if is_connected(node.peers.host, m)]
        answers = await each(partial(ask, member) for member in live)
        members = [each for each in answers if isinstance(each, Classes) and not each.trouble]
        if len(members) < terms.threshold:
            raise NotNowError("too few of its verifiers answer and can work")
        members = [member for member in members if member.memory >= spec.replay_memory]
        if len(members) < terms.threshold:
            raise PeerError("too few of its verifiers have the memory to replay it")
        if sum(not spec.lacking(member.kinds) for member in members) < terms.threshold:
            needs = " and ".join((spec.kind, *spec.needs))
            raise PeerError(f"too few of its verifiers offer {needs}, so they could not replay it")
        theirs = [usable_classes(spec, member.kinds, member.names) for member in members]
        own = [
            name
            for name in usable_classes(spec, node.workers.kinds, node.workers.classes)
            if (job, class_digest(name)) not in self.unreproduced
        ]
        if (chosen := choose_class(own, theirs, terms.threshold)) is not None:
            return class_digest(chosen)
        if spec.accepts_inexact and self.policy.takes_inexact:
            return INEXACT
        if not own:
            raise PeerError("its probe gave another result here than on its verifiers")
        others = printable("; ".join(sorted({name for names in theirs for name in names})))
        consent = ". With inexact = true in node.toml it would bid" if spec.accepts_inexact else ""
        raise PeerError(
            f"its verifiers compute with {others}, and this node with {'; '.join(own)}{consent}"
        )
