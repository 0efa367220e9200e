"""Hires a miner with enough memory for each shard that lacks one, within the budget."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import trio

from ledger.chain.client import ChainError
from market.base.errors import TensorbidError
from market.protocol.lease import MAX_LEASE_TASKS
from market.protocol.listings import Supply
from market.protocol.messages import Bid
from market.protocol.pricing import largest_fair_bond, required_bond
from market.protocol.seating import seat_stages
from market.protocol.spec import Spec
from node.poster.driver import JobContext
from node.poster.hiring.auctioneer import Need, NoMoneyError, ShortageError
from node.poster.hiring.committee import CommitteeError
from node.poster.hiring.lease import PosterLeaseDriver
from node.poster.stages.interface import Plan
from node.system.waiting import Signal

log = logging.getLogger(__name__)

_RESERVED_SHARE = 2
"""Leases take one part in this many of what is left, so that a dead one's can be replaced."""
_LEAST_SHARE = 3
"""But this part of the budget while that lasts, since every lease costs gas."""
_LARGEST_TASKS_A_LEASE = 256
_PATIENCE_IN_AUCTIONS = 10
"""A stage that has been running waits this many times `timing.bids` for a new miner."""


@dataclass(frozen=True, eq=False)
class _Wish:
    units: int
    give_up: float | None
    """None if the shard still has a lease, so that one try is enough."""


class Recruiter:
    def __init__(self, context: JobContext, plan: Plan) -> None:
        self.is_patient = False
        self._context = context
        self._plan = plan
        self._wishes: dict[int, _Wish] = {}
        self._outcomes: dict[int, PosterLeaseDriver | TensorbidError] = {}
        self._shards: dict[PosterLeaseDriver, int] = {}
        self._homes: dict[int, str] = {}
        """The miner that last held each shard, unless it failed. It has the shard's blobs."""
        self._seats: dict[str, int] = {}
        """The shard that each winner of the last auction is for."""
        self._signal = Signal()

    def look_ahead(self, shard: int) -> None:
        """Try once to have a successor ready."""
        if shard not in self._wishes and shard not in self._outcomes:
            self._wishes[shard] = _Wish(1, None)
            self._signal.notify()

    def has_successor(self, shard: int) -> bool:
        return isinstance(self._outcomes.get(shard), PosterLeaseDriver)

    async def hire(self, shard: int, units: int) -> PosterLeaseDriver:
        """Return a lease of at least `units`, or raise why none can be had."""
        if units > self._context.blobs.spec.task_units:
            raise NoMoneyError
        if not self.has_successor(shard):
            self._outcomes.pop(shard, None)
            patience = _PATIENCE_IN_AUCTIONS * self._context.node.network.timing.bids
            self._wishes[shard] = _Wish(units, trio.current_time() + patience * self.is_patient)
            self._signal.notify()
        await self._signal.until(lambda: shard in self._outcomes)
        if isinstance(outcome := self._outcomes.pop(shard), TensorbidError):
            raise outcome
        return outcome

    def release(self, hire: PosterLeaseDriver, failure: str | None = None) -> None:
        shard = self._shards.pop(hire)
        if failure is None:
            self._context.pool.release(hire)
        else:
            self._homes.pop(shard, None)
            self.withdraw(shard)
            self._context.pool.dismiss(hire, shard, failure)

    def withdraw(self, shard: int) -> None:
        """The shard needs no successor after all."""
        self._wishes.pop(shard, None)
        if isinstance(outcome := self._outcomes.pop(shard, None), PosterLeaseDriver):
            self.release(outcome)

    async def run(self) -> None:
        while True:
            await self._signal.until(lambda: self._wishes)
            urgent = {shard: w for shard, w in self._wishes.items() if w.give_up is not None}
            wishes = urgent or dict(self._wishes)
            try:
                await self._hold_auction(wishes)
            except (ShortageError, ChainError, CommitteeError) as error:
                await self._disappoint(wishes, error)
            self._signal.notify()

    async def _hold_auction(self, wishes: dict[int, _Wish]) -> None:
        def pick(bids: Sequence[Bid], supply: Supply | None) -> list[Bid]:
            self._seats = self._seat(list(wishes), [bid.miner for bid in bids], supply)
            return [bid for bid in bids if bid.miner in self._seats]

        units = await self._units(max(wish.units for wish in wishes.values()))
        for hire in await self._context.pool.recruit(
            Need(len(wishes), units, MAX_LEASE_TASKS), pick
        ):
            shard = self._shards[hire] = self._seats[hire.miner.address]
            if self._wishes.pop(shard, None) is None:
                self.release(hire)
            else:
                self._outcomes[shard], self._homes[shard] = hire, hire.miner.address
                self._context.pool.announce(hire, shard)

    async def _disappoint(self, wishes: dict[int, _Wish], error: TensorbidError) -> None:
        for shard, wish in wishes.items():
            is_final = isinstance(error, NoMoneyError) or trio.current_time() > (wish.give_up or 0)
            if is_final and self._wishes.get(shard) is wish:
                del self._wishes[shard]
                self._outcomes[shard] = error
        if any(self._wishes.get(shard) is wish for shard, wish in wishes.items()):
            log.warning("%s Trying again.", error)
            await trio.sleep(self._context.node.network.timing.auction)

    async def _units(self, least: int) -> int:
        """No fewer than miners take for the bond that the job needs."""
        spec, node = self._context.blobs.spec, self._context.node
        spendable, unit_cost = await self._context.pool.auctioneer.funds()
        units = _LARGEST_TASKS_A_LEASE * spec.task_units
        if unit_cost:
            least_part = min(spendable, self._context.tracker.record.max_cost // _LEAST_SHARE)
            reserved = max(spendable // _RESERVED_SHARE, least_part)
            units = min(units, reserved // (len(self._plan.stages) * unit_cost))
        max_price = self._context.tracker.record.terms.max_price
        return max(least, units, least_lease_units(spec, max_price, node.network.going_rate))

    def _seat(self, shards: list[int], bidders: list[str], supply: Supply | None) -> dict[str, int]:
        """A shard stays at home if it can. A miner bids once, so it wins one in an auction."""
        plan, pool = self._plan, self._context.pool
        held = {(hire.miner.address, shard) for hire, shard in self._shards.items()}
        held |= {(miner, shard) for shard, miner in self._homes.items()}
        seats = {s: self._homes[s] for s in shards if self._homes.get(s) in bidders}
        listings = [each.listing.message for each in supply.resources] if supply else []
        offered = {each.miner: each.memory - plan.worker_memory for each in listings}
        rooms = {miner: offered[miner] for miner in bidders if miner in offered}
        burdens = Counter({miner: len(plan.stages) for miner in rooms if pool.has_failed(miner)})
        for miner, shard in held:
            burdens[miner] += 1
            if miner in rooms:
                rooms[miner] -= plan.stages[shard].memory
        needs = {shard: plan.stages[shard].memory for shard in shards if shard not in seats}
        if (found := seat_stages(needs, rooms, burdens)) is None:
            raise ShortageError(lack_of_memory(list(needs.values()), list(rooms.values())))
        return {miner: shard for shard, miner in (found | seats).items()}


def least_lease_units(spec: Spec, max_price: int, going_rate: int) -> int:
    """Return the size of the smallest lease for which miners will pledge the job's bond."""
    fair = largest_fair_bond(going_rate, spec, 1)
    if not fair or required_bond(spec, max_price, MAX_LEASE_TASKS, 1) <= fair:
        return 1
    return -(-required_bond(spec, max_price, MAX_LEASE_TASKS) // fair)


def lack_of_memory(needs: Sequence[int], rooms: Sequence[int]) -> str:
    def show(sizes: Sequence[int]) -> str:
        largest = sorted(sizes, reverse=True)
        return ", ".join(f"{max(size, 0) >> 20:,}" for size in largest[:8]) or "no"

    return (
        f"The stages need {show(needs)} MiB, and the miners that would take them have "
        f"{show(rooms)} MiB free. Start more miners, or raise their limits.memory."
    )
