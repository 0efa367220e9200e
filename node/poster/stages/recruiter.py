"""Adds to a job's `Recruiter` what stages need: lease sizes, seating, successors and patience."""

import logging
from collections import Counter
from collections.abc import Sequence

import trio

from ledger.chain.client import ChainError
from market.base.errors import TensorbidError
from market.protocol.listings import Supply
from market.protocol.messages import MAX_LEASE_TASKS
from market.protocol.pricing import largest_fair_bond, required_bond
from market.protocol.seating import seat_stages
from market.protocol.spec import Spec
from node.poster.hiring.auctioneer import NoMoneyError, ShortageError
from node.poster.hiring.committee import CommitteeError
from node.poster.hiring.lease import PosterLeaseDriver
from node.poster.hiring.recruiter import Vacancy
from node.poster.scheduler import JobContext
from node.poster.stages.interface import PipelinePlan
from node.system.waiting import Signal

log = logging.getLogger(__name__)

_RESERVED_SHARE = 2
"""Leases reserve one part in this many of the money left, so that a dead lease can be replaced."""
_LEAST_SHARE = 3
"""They reserve at least one part in this many of the budget while it lasts, as each costs gas."""
_LARGEST_TASKS_A_LEASE = 256
_PATIENCE_IN_AUCTIONS = 10
"""A stage that has been running waits this many times `timing.bids` for a new miner."""


class StageRecruiter:
    """Holds the auctions in the background, so that a shard can work while its successor is won."""

    def __init__(self, context: JobContext, plan: PipelinePlan) -> None:
        self.is_patient = False
        """Whether a shard with no lease repeats a failed auction for a while."""
        self._context = context
        self._plan = plan
        self._recruiter = context.pool.recruiter
        self._vacancies = self._recruiter.vacancies
        self._errors: dict[int, TensorbidError] = {}
        """Why each shard that has given up could get no lease."""
        self._last_miners: dict[int, str] = {}
        """The miner that last held each shard, unless it failed. It has the shard's blobs."""
        self._signal = Signal()

    def look_ahead(self, shard: int) -> None:
        """Try once to have a successor ready for the lease that the shard is using."""
        if shard not in self._vacancies and not self._is_decided(shard):
            self._vacancies[shard] = Vacancy(1, MAX_LEASE_TASKS)
            self._signal.notify()

    def has_successor(self, shard: int) -> bool:
        return shard in self._recruiter.leases

    async def hire(self, shard: int, units: int) -> PosterLeaseDriver:
        """Return a lease of at least `units`, or raise why none can be had."""
        if units > self._context.blobs.spec.task_units:
            raise NoMoneyError
        if not self.has_successor(shard):
            self._errors.pop(shard, None)
            patience = _PATIENCE_IN_AUCTIONS * self._context.node.network.timing.bids
            give_up = trio.current_time() + patience * self.is_patient
            self._vacancies[shard] = Vacancy(units, MAX_LEASE_TASKS, give_up)
            self._signal.notify()
        await self._signal.until(lambda: self._is_decided(shard))
        if shard in self._errors:
            raise self._errors.pop(shard)
        return self._recruiter.leases.pop(shard)

    def release(self, driver: PosterLeaseDriver, failure: str | None = None) -> None:
        """End a lease. If its miner failed, also give up the shard's successor."""
        if failure is None:
            self._recruiter.release(driver)
        else:
            shard = self._recruiter.held[driver]
            self._last_miners.pop(shard, None)
            self.withdraw(shard)
            self._recruiter.dismiss(driver, shard, failure)

    def withdraw(self, shard: int) -> None:
        """Stop looking for a successor for the shard, and release one that is already won."""
        self._vacancies.pop(shard, None)
        self._errors.pop(shard, None)
        if self.has_successor(shard):
            self._recruiter.release(self._recruiter.leases.pop(shard))

    async def run(self) -> None:
        """Fill the vacancies as they come. Shards with no lease go before successors."""
        while True:
            await self._signal.until(lambda: self._vacancies)
            urgent = {shard: v for shard, v in self._vacancies.items() if v.give_up is not None}
            vacancies = urgent or dict(self._vacancies)
            try:
                units = await self._units(max(each.units for each in vacancies.values()))
                size = Vacancy(units, MAX_LEASE_TASKS)
                for shard in await self._recruiter.fill(list(vacancies), size, self._seat):
                    self._last_miners[shard] = self._recruiter.leases[shard].miner.address
            except (ShortageError, ChainError, CommitteeError) as error:
                await self._give_up_or_pause(vacancies, error)
            self._signal.notify()

    def _is_decided(self, shard: int) -> bool:
        return self.has_successor(shard) or shard in self._errors

    async def _give_up_or_pause(self, tried: dict[int, Vacancy], error: TensorbidError) -> None:
        unfilled = {shard: v for shard, v in tried.items() if self._vacancies.get(shard) is v}
        for shard, vacancy in unfilled.items():
            if isinstance(error, NoMoneyError) or trio.current_time() > (vacancy.give_up or 0):
                del self._vacancies[shard]
                self._errors[shard] = error
        if unfilled.keys() & self._vacancies.keys():
            log.warning("%s Trying again.", error)
            await trio.sleep(self._context.node.network.timing.auction)

    async def _units(self, least: int) -> int:
        """Return the size of the next leases, which is large enough to justify the job's bond."""
        spec, node = self._context.blobs.spec, self._context.node
        spendable, cost = await self._recruiter.auctioneer.funds(MAX_LEASE_TASKS)
        units = _LARGEST_TASKS_A_LEASE * spec.task_units
        if cost.of(1):
            least_part = min(spendable, self._context.tracker.record.max_cost // _LEAST_SHARE)
            reserved = max(spendable // _RESERVED_SHARE, least_part)
            units = cost.units_within(reserved // len(self._plan.stages), units)
        max_price = self._context.tracker.record.terms.max_price
        return max(least, units, least_lease_units(spec, max_price, node.network.going_rate))

    def _seat(
        self, shards: Sequence[int], bidders: Sequence[str], supply: Supply | None
    ) -> dict[str, int]:
        """Return the shard that each winner gets. A shard stays with its last miner if that bid.

        A miner bids once in an auction, so it wins at most one shard.
        """
        plan, failures = self._plan, self._recruiter.failures
        held = {(driver.miner.address, shard) for driver, shard in self._recruiter.held.items()}
        held |= {(miner, shard) for shard, miner in self._last_miners.items()}
        seats = {s: self._last_miners[s] for s in shards if self._last_miners.get(s) in bidders}
        listings = [each.listing.message for each in supply.resources] if supply else []
        offered = {each.miner: each.memory - plan.worker_memory for each in listings}
        rooms = {miner: offered[miner] for miner in bidders if miner in offered}
        burdens = Counter({miner: len(plan.stages) for miner in rooms if miner in failures})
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
