"""Keeps a lease on each shard of a job. Shards that wait at the same time share an auction."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import trio

from market.base.record import Digest
from market.protocol.lease import Lease, LeaseState
from market.protocol.listings import Supply
from market.protocol.messages import Bid
from node.blobs.job_blobs import JobBlobs
from node.poster.hiring.auctioneer import Auctioneer, Need, Pick, ShortageError
from node.poster.hiring.closer import LeaseCloser
from node.poster.hiring.lease import PosterLeaseDriver
from node.poster.records.tracker import Tracker
from node.runtime.context import NodeContext

log = logging.getLogger(__name__)

_SPARE_AUCTIONS = 12
"""One task may take this many more auctions than the job has shards. Each costs the poster gas."""
_KEEP_FAILING = "Miners keep failing. Submit the job again."

Seating = Callable[[Sequence[int], Sequence[str], Supply | None], Mapping[str, int]]
"""Given the vacant shards and the ranked bidders, returns the shard that each winner gets."""


@dataclass(frozen=True)
class Vacancy:
    """A shard waits for a lease with room for this many units and tasks."""

    units: int
    tasks: int
    give_up: float | None = None
    """A failed auction is repeated until this time. It is None if one attempt is enough."""
    barred: frozenset[str] = frozenset()
    """The lease's miner and its wallet may have none of these addresses."""


class Recruiter:
    def __init__(
        self, node: NodeContext, blobs: JobBlobs, tracker: Tracker, closer: LeaseCloser
    ) -> None:
        self.auctioneer = Auctioneer(node, blobs.posting, tracker)
        self.vacancies: dict[int, Vacancy] = {}
        self.leases: dict[int, PosterLeaseDriver] = {}
        """The lease that each shard uses next. Whoever removes one must release or dismiss it."""
        self.held: dict[PosterLeaseDriver, int] = {}
        """The shard of every lease that has been won and not yet released."""
        self.failures: Counter[str] = Counter()
        """How often each miner has failed this job."""
        self.last_failure = ""
        """A sentence about the latest failure, to append to an error message."""
        self._node = node
        self._blobs = blobs
        self._tracker = tracker
        self._closer = closer
        self._unjudged: list[PosterLeaseDriver] = []
        """These leases had not closed by the last auction."""
        self._auction_lock = trio.StrictFIFOLock()
        self._auctions: Counter[int] = Counter()
        """How many auctions `hire` has held for each shard since the shard last finished a task."""

    async def hire(self, shards: Collection[int], vacancy: Vacancy) -> None:
        """Hold auctions until each of `shards` has a lease. Calls may run concurrently."""
        self.vacancies |= {shard: vacancy for shard in shards if shard not in self.leases}
        most = self._blobs.posting.terms.shards + _SPARE_AUCTIONS
        try:
            while self.vacancies.keys() & shards:
                async with self._auction_lock:
                    if self.vacancies.keys() & shards:
                        alike = [shard for shard, v in self.vacancies.items() if v == vacancy]
                        self._auctions.update(alike)
                        if any(self._auctions[shard] > most for shard in alike):
                            raise ShortageError(f"{_KEEP_FAILING}{self.last_failure}")
                        await self.fill(alike, vacancy)
        finally:
            for shard in shards:
                self.vacancies.pop(shard, None)

    async def fill(
        self, shards: Sequence[int], size: Vacancy, seating: Seating | None = None
    ) -> list[int]:
        """Hold one auction for vacant `shards`, and return those that got a lease.

        Without `seating`, the best bids win. Only one call may run at a time.
        """
        seats: dict[str, int] = {}

        def pick(bids: Sequence[Bid], supply: Supply | None) -> list[Bid]:
            assert seating
            seats.update(seating(shards, [bid.miner for bid in bids], supply))
            return [bid for bid in bids if bid.miner in seats]

        need, filled = Need(len(shards), size.units, size.tasks), []
        won = await self._open_leases(need, pick if seating else None, size.barred)
        for rank, driver in enumerate(won):
            shard = self.held[driver] = seats[driver.miner.address] if seating else shards[rank]
            if self.vacancies.pop(shard, None) is None:
                self.release(driver)
                continue
            self.leases[shard] = driver
            filled.append(shard)
            bid, unit = driver.lease.bid, self._blobs.spec.traits.unit
            price = self._node.network.show(bid.price)
            log.info("Hired %.10s for shard %d at %s a %s.", bid.miner, shard, price, unit)
        return filled

    def note_task_done(self, shard: int) -> None:
        del self._auctions[shard]

    def release(self, driver: PosterLeaseDriver) -> None:
        """End a lease without blaming its miner."""
        self.held.pop(driver, None)
        self._closer.retire(driver.lease)

    def dismiss(self, driver: PosterLeaseDriver, shard: int, reason: str) -> None:
        """End a lease whose miner failed. That miner ranks lower in the job's later auctions."""
        miner, reason = driver.lease.bid.miner, reason.rstrip(".")
        self.release(driver)
        self.failures[miner] += 1
        self.last_failure = f" The last miner dropped out: {reason}."
        log.warning("Replacing %.10s on shard %d: %s.", miner, shard, reason)

    def retire_idle(self) -> list[Lease]:
        """End and return the open leases that are on no shard, such as those before a restart."""
        held = {driver.lease.id for driver in self.held}
        idle = [lease for lease in self._closer.open_leases() if lease.id not in held]
        for lease in idle:
            self._closer.retire(lease)
        return idle

    async def _open_leases(
        self, need: Need, pick: Pick | None, barred: frozenset[str]
    ) -> list[PosterLeaseDriver]:
        """Hold an auction, and return the leases that it opens.

        If it fails while idle leases reserve money, wait for those to close and return none.
        """
        could_free_money = bool(self.retire_idle())
        closed = await self._closer.closed_leases()
        self._count_unpaid_work(closed)
        barred |= {each.bid.miner for each in closed.values() if each.state is LeaseState.SLASHED}
        # A miner that has failed ranks below one that is already busy with every shard.
        shards = self._blobs.posting.terms.shards
        burdens = Counter(driver.lease.bid.miner for driver in self.held)
        burdens.update({miner: shards * count for miner, count in self.failures.items()})
        try:
            winners = await self.auctioneer.hire(need, burdens, barred, pick)
        except ShortageError as error:
            if not could_free_money:
                raise type(error)(f"{error}{self.last_failure}") from None
            self.retire_idle()
            await self._closer.wait_for_retired()
            return []
        won = []
        for contact, lease in winners:
            if lease is None:
                self.failures[contact.address] += 1
                self.last_failure = " The last winning bid had gone stale."
                continue
            won.append(PosterLeaseDriver(self._node, self._blobs, self._tracker, lease, contact))
        self._unjudged += won
        return won

    def _count_unpaid_work(self, closed: Mapping[Digest, Lease]) -> None:
        """Blame the miners whose results were not paid. One that cannot be slashed bids again."""
        for driver in self._unjudged:
            if (lease := closed.get(driver.lease.id)) and lease.sound < driver.worklog.units:
                self.failures[lease.bid.miner] += 1
        self._unjudged = [driver for driver in self._unjudged if driver.lease.id not in closed]
