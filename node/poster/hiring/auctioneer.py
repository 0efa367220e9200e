"""Holds a job's auctions, and turns the winning bids into leases."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, islice

import trio

from market.base.errors import PeerError, TensorbidError
from market.protocol.auction import Reputation, pick_winners, without_failures
from market.protocol.lease import Lease
from market.protocol.listings import Supply
from market.protocol.messages import Bid, Offer
from market.protocol.pricing import LeaseCost, largest_fair_bond, lease_units, rent, required_bond
from market.protocol.signing import Signed, sign
from market.protocol.spec import Announcement, Posting
from market.protocol.terms import dearest_price
from market.protocol.wire import BID, Done
from node.net.browse import browse
from node.net.host import Contact
from node.poster.hiring.bids import Bids
from node.poster.hiring.committee import wait_for_committee, why_unhirable
from node.poster.hiring.quote import NOBODY_IS_FREE
from node.poster.records.tracker import Tracker
from node.runtime.context import NodeContext
from node.system.waiting import Signal, blocking, every

log = logging.getLogger(__name__)

_REPEATS = 4
"""How often an offer is gossiped in the time that an auction takes."""
_REPEATS_AN_AUCTION = 16
"""A miner answers an auction once, so a long wait for bids opens new ones."""
_AUCTIONS_IN_A_QUEUE = 10
_LATE_OFFERS = 2
"""A bid stays valid for so many more offers."""


class ShortageError(TensorbidError):
    """There are no bids, or no money to accept them with."""


class NoMoneyError(ShortageError):
    """The escrow cannot reserve the leases that are needed."""


Pick = Callable[[Sequence[Bid], Supply | None], list[Bid]]
"""Chooses the winners among ranked bids, or raises `ShortageError`."""


@dataclass(frozen=True)
class Need:
    leases: int
    units: int
    """`units` and `tasks` are for each lease."""
    tasks: int


class Auctioneer:
    def __init__(self, node: NodeContext, posting: Posting, tracker: Tracker) -> None:
        self._node = node
        self._posting = posting
        self._tracker = tracker
        self._timing = node.network.timing
        self._lateness = math.ceil(_LATE_OFFERS * (self._timing.bids + self._timing.auction))
        self._bids: Bids | None = None
        """This is None unless the job is hiring."""
        self._stakes: Mapping[str, int] = {}
        self._signal = Signal()
        node.peers.handle(BID, self._take_bid)

    async def hire(
        self,
        need: Need,
        burdens: Mapping[str, int],
        barred: Collection[str],
        pick: Pick | None = None,
    ) -> list[tuple[Contact, Lease | None]]:
        """Return the winners with their leases. A lease is None if the contract skipped the bid."""
        node, terms = self._node, self._posting.terms
        try:
            auction = await self._hold_auctions(need, barred)
        finally:
            self._bids = None
        bids = dict(auction.taken)
        messages = [signed.message for signed, _ in bids.values()]
        records = await self._reputations(bids.keys(), auction.supply)
        wanted = len(messages) if pick else need.leases
        winners = await self._choose(pick_winners(messages, len(bids), records, burdens), wanted)
        if pick:
            winners = pick(winners, auction.supply)
        else:
            winners = without_failures(winners, burdens, terms.shards)
        if not winners:
            return []
        receipt = await blocking(node.account.hire, terms, [bids[w.miner][0] for w in winners])
        self._tracker.note_gas(receipt)
        await node.watch.reach(receipt["blockNumber"])
        return [
            (bids[bid.miner][1], await blocking(node.books.lease, bid.digest(node.domain)))
            for bid in winners
        ]

    async def funds(self, tasks: int) -> tuple[int, LeaseCost]:
        """Return what the job may still reserve, and what a lease of so many tasks would."""
        node, terms, record = self._node, self._posting.terms, self._tracker.record
        escrow = await blocking(node.connection.view.escrow, record.id)
        closing_fee = 0 if terms.is_free else node.network.closing_cost
        bond = required_bond(self._posting.spec, terms.max_price, tasks)
        seconds = max(0, terms.deadline - node.watch.now())
        fees = terms.fee * len(terms.committee)
        if record.hand_off and node.account.address != record.payer:
            # A coordinator's leases pay its fee, and no rent.
            fees, seconds = fees + record.hand_off.fee, 0
        cost = LeaseCost(terms.max_price, fees, closing_fee, rent(bond, closing_fee, seconds))
        overhead = terms.shards * (cost.rent + closing_fee)
        escrow -= await blocking(node.connection.view.unusable_advance, record.id, overhead)
        return max(0, escrow - (terms.budget - record.max_cost)), cost

    async def _hold_auctions(self, need: Need, barred: Collection[str]) -> Bids:
        """Hold auctions until one gets bids. Keep trying for a while if miners may just be busy."""
        for earlier in range(_AUCTIONS_IN_A_QUEUE):
            if why := why_unhirable(self._node, self._posting.terms):
                raise ShortageError(why)
            busy = self._busy_miners()
            bids = await self._collect_bids(await self._make_offer(need), barred)
            if bids.taken:
                return bids
            if why_unhirable(self._node, self._posting.terms) or await wait_for_committee(
                self._node, self._posting.terms
            ):
                continue
            is_queued = bids.expected & (busy | self._busy_miners())
            # On a busy machine or a slow link, a listed miner's bid may still be on its way.
            may_be_late = not earlier and (bids.expected or bids.supply is None)
            if self._is_bond_unfair(bids.offer) or not (is_queued or may_be_late):
                raise ShortageError(self._explain_silence(bids))
            if is_queued and not earlier:
                log.info("The miners that could take the job are busy. Waiting for one.")
        raise ShortageError(
            f"No miner bid in {_AUCTIONS_IN_A_QUEUE * self._timing.bids:g} s. Those that could "
            "take the job are busy, or refuse it. Submit it again later, or raise pay.max_price."
        )

    def _busy_miners(self) -> set[str]:
        """Return the miners on other jobs. A committee that anyone made up does not count."""
        job, network = self._tracker.record.id, self._node.network
        return {
            lease.bid.miner
            for lease in self._node.watch.open_leases.values()
            if lease.bid.job != job
            and (network.has_committee_on_chain or lease.terms.committee == network.committee)
        }

    def _is_bond_unfair(self, offer: Offer) -> bool:
        rate = self._node.network.going_rate
        return offer.bond > largest_fair_bond(rate, self._posting.spec, offer.units)

    async def _free_stakes(self) -> Counter[str]:
        stakes = Counter(await blocking(self._node.books.stakes))
        for lease in self._node.watch.open_leases.values():
            stakes[lease.bid.miner] -= lease.bid.bond
        return stakes

    async def _reputations(
        self, miners: Collection[str], supply: Supply | None
    ) -> dict[str, Reputation]:
        """Return each miner's record. Verifiers' counts fill in while the books lack history."""
        node = self._node
        records = await blocking(node.books.reputations, list(miners))
        if await blocking(node.books.unread_blocks):
            supply = supply or await browse(node.peers, node.network)
            for told in supply.resources if supply else ():
                own = records.get(miner := told.listing.message.miner, Reputation())
                records[miner] = Reputation(
                    max(own.finished, told.finished), max(own.slashed, told.slashed)
                )
        return records

    async def _choose(self, bids: Sequence[Bid], leases: int) -> list[Bid]:
        """Return the best bids whose stake is still free. Another job may have taken it."""
        ranked = iter(bids)
        winners: list[Bid] = []
        while best := list(islice(ranked, leases - len(winners))):
            winners += compress(best, await every(partial(self._can_bond, bid) for bid in best))
        return winners

    async def _can_bond(self, bid: Bid) -> bool:
        stake_of = self._node.connection.view.stake_of
        return not bid.bond or (await blocking(stake_of, bid.miner)).free >= bid.bond

    async def _make_offer(self, need: Need) -> Offer:
        terms, timing = self._posting.terms, self._timing
        units = lease_units(need.units, need.leases, *await self.funds(need.tasks))
        if units < need.units:
            raise NoMoneyError(self._explain_cost())
        return Offer(
            job=self._tracker.record.id,
            auction=0,
            units=units,
            bond=required_bond(self._posting.spec, terms.max_price, need.tasks, units),
            expiry=self._node.watch.now()
            + int(timing.bids + timing.auction + timing.chain)
            + self._lateness,
        )

    async def _collect_bids(self, offer: Offer, barred: Collection[str]) -> Bids:
        self._stakes = await self._free_stakes()
        bids = Bids(self._posting, offer, barred, self._lateness)
        if self._bids:
            bids.take_over(self._bids)
        self._bids = bids
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._announce, offer)
            nursery.start_soon(self._browse, bids)
            await self._wait_for_bids(bids)
            nursery.cancel_scope.cancel()
        return bids

    async def _wait_for_bids(self, bids: Bids) -> None:
        give_up = trio.current_time() + self._timing.bids
        # Listings that arrive late may rule out every bid so far.
        while not bids.taken and trio.current_time() < give_up:
            with trio.move_on_at(give_up):
                await self._signal.until(lambda: bids.taken)
            if bids.taken:
                with trio.move_on_after(self._timing.auction):
                    await self._signal.until(lambda: bids.is_complete)

    async def _browse(self, bids: Bids) -> None:
        if supply := await browse(self._node.peers, self._node.network):
            bids.compare_with(supply)
            self._signal.notify()

    async def _announce(self, offer: Offer) -> None:
        node = self._node
        while True:
            numbered = offer.model_copy(update={"auction": time.time_ns()})
            signed = sign(numbered, node.key, node.domain)
            for _ in range(_REPEATS_AN_AUCTION):
                await node.gossip.publish(Announcement(posting=self._posting, offer=signed))
                await trio.sleep(self._timing.auction / _REPEATS)

    async def _take_bid(self, caller: Contact, signed: Signed[Bid]) -> Done:
        bid = signed.signed_by(caller.address, self._node.domain)
        if bid.miner != caller.address:
            raise PeerError("the bid is another miner's")
        self._open_bids().validate(bid)
        # The contract would skip such a bid, but only after it had beaten the honest ones.
        if bid.wallet == self._node.network.market:
            raise PeerError("the bid names the market as its wallet")
        # The books may lag, so the chain has the last word.
        if self._stakes.get(bid.miner, 0) < bid.bond and not await self._can_bond(bid):
            raise PeerError("the miner's free stake does not cover the bond")
        self._open_bids().take(signed, caller)
        self._signal.notify()
        return Done()

    def _open_bids(self) -> Bids:
        if self._bids is None:
            raise PeerError("the auction is closed")
        return self._bids

    def _explain_cost(self) -> str:
        """Suggest a larger budget only if the budget is what sets the job's `max_cost`."""
        record, network = self._tracker.record, self._node.network
        spent = f"Redone work has brought the job to its max_cost, {network.show(record.max_cost)}."
        if record.max_cost >= record.terms.budget:
            return f"{spent} That is the whole budget: submit it again with a larger pay.budget."
        if record.terms.max_price >= dearest_price(network.going_rate, record.spec):
            return f"{spent} Submit it again, with miners.only naming miners that did not fail."
        return (
            f"{spent} Submit it again with a pay.max_price above "
            f"{network.show(record.terms.max_price)}, which raises that limit but not the bids."
        )

    def _explain_silence(self, bids: Bids) -> str:
        bond, named = self._node.network.show(bids.offer.bond), set(self._posting.spec.miners)
        if named and named <= set(bids.barred):
            return "Every miner in miners.only was caught cheating on this job. Name others."
        if lack := bids.supply and bids.supply.lack(self._posting.spec):
            return lack
        waited = f"bid in {self._timing.bids:g} s."
        if not self._posting.terms.max_price:
            is_priced = self._node.network.going_rate
            fix = NOBODY_IS_FREE if is_priced else "Start one with `tensorbid node run`."
            return f"No miner {waited} {fix}"
        change = "Lower" if self._is_bond_unfair(bids.offer) else "Raise"
        if named:
            return (
                f"No miner in miners.only {waited} Name nodes that `tensorbid resources` lists, "
                f"with {bond} of free stake, or {change.lower()} pay.max_price."
            )
        return (
            f"No miner {waited} {change} pay.max_price, or start a miner with {bond} of free "
            "stake (`tensorbid node run`)."
        )
