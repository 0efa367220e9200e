"""Answers offers with bids, and takes up the leases that they win."""

import logging
from collections import deque
from functools import partial
from pathlib import Path

import trio

from market.arithmetic import INEXACT, choose_class, class_digest
from market.auction import class_speed
from market.errors import PeerError, TensorbidError
from market.lease import Lease, Order, Worklog
from market.messages import Bid, new_salt
from market.pricing import largest_fair_bond, unit_price
from market.record import Digest
from market.signing import sign
from market.spec import Announcement
from market.text import printable
from node.closing import outlast
from node.config import NodeConfig
from node.miner.lister import Lister
from node.miner.shift import Shift
from node.net.host import Contact, is_connected
from node.net.wire import ASSIGN, BID, CLASSES, RELEASE, Classes, Done, LeaseName, Traffic
from node.party import Party
from node.waiting import Signal, blocking, each
from node.worker.calls import KINDS

log = logging.getLogger(__name__)

_PENDING_OFFERS = 32
_CLASSES_SECONDS = 3


class Miner:
    shift_class: type[Shift] = Shift

    def __init__(self, party: Party, config: NodeConfig, blobs: Path) -> None:
        assert config.wallet is not None
        self._party = party
        self._wallet = config.wallet
        self._rate = self.asking(party.network.parse(config.min_rate or party.network.rate))
        self._lister = Lister(party, config.devices[0], self._rate)
        self._blobs = blobs
        self._shifts: dict[Digest, Shift] = {}
        self._started = Signal()
        self._unreproduced: deque[tuple[Digest, Digest]] = deque(maxlen=256)
        """Jobs, each with a class that failed its probe."""
        self._answered: dict[tuple[Digest, int], int] = {}
        """Auctions that have been dealt with, and when each offer expires."""
        self._bidding = trio.Semaphore(_PENDING_OFFERS)
        party.peers.handle(ASSIGN, self._assign)
        party.peers.handle(RELEASE, self._release)

    def asking(self, rate: int) -> int:
        """The rate to list and to bid, given the configured one."""
        return rate

    def serves(self, lease: Lease) -> bool:
        return lease.bid.miner == self._party.address

    async def run(self) -> None:
        self._party.nursery.start_soon(self._party.attend, self.serves, self._hold)
        for verifier in self._party.peers.verifiers.values():
            self._party.nursery.start_soon(self._lister.keep_listed, verifier)
        async for announcement in self._party.gossip.listen():
            offer, now = announcement.offer.message, self._party.watch.now()
            self._answered = {k: expiry for k, expiry in self._answered.items() if expiry >= now}
            is_new = (offer.job, offer.auction) not in self._answered
            if is_new and offer.expiry >= now and self._bidding.value:
                self._bidding.acquire_nowait()
                self._answered[offer.job, offer.auction] = min(offer.expiry, now + 600)
                self._party.nursery.start_soon(self._consider, announcement)

    async def _consider(self, announcement: Announcement) -> None:
        party, offer = self._party, announcement.offer.message
        try:
            if not announcement.posting.spec.admits(party.address):
                raise PeerError("it names other miners")
            await party.watch.refresh()
            if party.watch.trouble or not await blocking(party.books.is_job_open, offer.job):
                # Our view of the chain may lag. The offer will be repeated.
                self._answered.pop((offer.job, offer.auction), None)
                return
            bid = await self._make_bid(announcement)
            poster = await party.store_posting(offer.job, announcement.posting)
            await party.peers.call(poster, BID, sign(bid, party.key, party.domain))
            log.info("Bid %s a unit on job %.10s.", party.network.show(bid.price), offer.job)
        except TensorbidError as error:
            log.info("No bid on job %.10s: %s.", offer.job, str(error).rstrip("."))
        finally:
            self._bidding.release()

    async def _make_bid(self, announcement: Announcement) -> Bid:
        party, offer = self._party, announcement.offer.message
        terms, spec = announcement.posting.terms, announcement.posting.spec
        if terms.threshold < party.network.threshold:
            raise PeerError("its threshold is below the network's")
        if terms.deadline > party.watch.now() + party.network.timing.longest_job:
            raise PeerError("its deadline is too far away")
        if spec.kind not in KINDS:
            raise PeerError(f"this node does not run {spec.kind} tasks")
        if (price := unit_price(self._rate, spec)) > terms.max_price:
            raise PeerError("it pays less than this node's rate")
        if offer.bond > largest_fair_bond(party.network.going_rate, spec, offer.units):
            raise PeerError("its bond is out of proportion to its work")
        stake = await blocking(party.connection.view.stake_of, party.address)
        if stake.free < offer.bond:
            raise PeerError(
                f"it needs a bond of {party.network.show(offer.bond)} and this node has "
                f"{party.network.show(stake.free)} free. Add more with `tensorbid stake add`"
            )
        arithmetic = await self._choose_arithmetic(announcement)
        ready = await party.workers.first.ready()
        is_fastest = await party.workers.of_class(arithmetic) is party.workers.first
        return Bid(
            job=offer.job,
            miner=party.address,
            wallet=self._wallet,
            price=price,
            units=offer.units,
            bond=offer.bond,
            speed=class_speed(ready.speed, is_fastest),
            arithmetic=arithmetic,
            expiry=min(offer.expiry, terms.deadline),
            salt=new_salt(),
        )

    async def _choose_arithmetic(self, announcement: Announcement) -> Digest:
        party, job = self._party, announcement.offer.message.job
        terms, spec = announcement.posting.terms, announcement.posting.spec
        ask = partial(party.peers.call, method=CLASSES, request=Done(), seconds=_CLASSES_SECONDS)
        live = [m for m in party.committee(terms) if is_connected(party.peers.host, m)]
        answers = await each(partial(ask, member) for member in live)
        theirs = [answer.names for answer in answers if isinstance(answer, Classes)]
        if len(theirs) < terms.threshold:
            raise PeerError("too few of its verifiers answer")
        classes = await party.workers.classes()
        own = [name for name in classes if (job, class_digest(name)) not in self._unreproduced]
        if (chosen := choose_class(own, theirs, terms.threshold)) is not None:
            return class_digest(chosen)
        if spec.accepts_inexact:
            return INEXACT
        others = printable("; ".join(sorted({name for names in theirs for name in names})))
        raise PeerError(f"its verifiers compute with {others}, and this node with {'; '.join(own)}")

    async def _hold(self, lease: Lease) -> None:
        """See a lease through, also one from before a restart."""
        party = self._party
        log.info("Holding lease %.10s of job %.10s.", lease.id, lease.bid.job)
        posting = await blocking(party.books.posting, lease.bid.job)
        if posting is None:
            await outlast(party, lease)
        else:
            deliveries = await blocking(party.books.deliveries, lease.id)
            worklog = Worklog(lease, posting.spec, party.domain, deliveries)
            with party.workspace(posting, self._blobs / lease.bid.job) as workspace:
                async with trio.open_nursery() as nursery:
                    avoid = partial(
                        self._unreproduced.append, (lease.bid.job, lease.bid.arithmetic)
                    )
                    shift = self.shift_class(party, workspace, worklog, avoid)
                    self._shifts[lease.id] = shift
                    self._started.notify()
                    nursery.start_soon(shift.run)
                    await outlast(party, lease)
                    nursery.cancel_scope.cancel()
                del self._shifts[lease.id]
                await shift.close()
        if ended := await blocking(party.books.lease, lease.id):
            earned = party.network.show(ended.sound * lease.bid.price)
            log.info("Lease %.10s is %s. It earned %s.", lease.id, ended.state, earned)

    async def _shift(self, lease: Digest) -> Shift:
        if not self.serves(await self._party.watch.open_lease(lease)):
            raise PeerError("the lease is another miner's")
        with trio.move_on_after(5):
            await self._started.until(lambda: self._shifts.get(lease))
        if (shift := self._shifts.get(lease)) is None:
            raise PeerError("this node has no record of the lease's job")
        return shift

    async def _assign(self, _caller: Contact, order: Order) -> Traffic:
        return await (await self._shift(order.assignment.message.lease)).assign(order)

    async def _release(self, caller: Contact, name: LeaseName) -> Done:
        await (await self._shift(name.lease)).release(caller.address)
        return Done()
