"""Tracks what a miner has promised: its leases, and the bids that may yet become leases."""

from collections.abc import Callable
from dataclasses import dataclass

import trio

from market.base.record import Digest
from market.protocol.lease import Lease
from market.protocol.messages import Bid
from node.miner.policy import NotNowError
from node.runtime.context import NodeContext
from node.system.waiting import blocking

_POLLS_TO_OPEN_A_LEASE = 30
_REMEMBERED_JOBS = 4096


@dataclass(frozen=True)
class _OutstandingBid:
    bid: Bid
    earlier: frozenset[Digest]
    """The job had these leases at the time of the bid. One more shows that the auction is over."""
    made: float


@dataclass
class Commitments:
    node: NodeContext
    most_jobs: int
    is_working: Callable[[Lease], bool]

    def __post_init__(self) -> None:
        self._bids: dict[Digest, _OutstandingBid] = {}
        self._first_bids: dict[tuple[Digest, frozenset[Digest]], float] = {}
        """Offers are free to repeat, so a bid is timed from the first since the job last hired."""

    @property
    def leases(self) -> list[Lease]:
        return list(filter(self.is_working, self.node.watch.open_leases.values()))

    @property
    def last_bid(self) -> float | None:
        """Return the time of the newest bid that is still outstanding."""
        return max((each.made for each in self._outstanding()), default=None)

    @property
    def _bid_seconds(self) -> float:
        """Return how long a bid counts. Its expiry is not used, since the poster chooses that."""
        timing = self.node.network.timing
        hiring = 2 * timing.auction + _POLLS_TO_OPEN_A_LEASE * timing.poll
        return hiring + self.node.watch.confirmation_seconds

    def validate_room(self, job: Digest) -> None:
        jobs = {each.bid.job for each in self._outstanding()}
        jobs |= {lease.bid.job for lease in self.leases}
        if job not in jobs and len(jobs) >= self.most_jobs:
            raise NotNowError(f"this node has as many jobs and bids as limits.jobs, {len(jobs)}")

    def pledge(self, bid: Bid, free_stake: int) -> None:
        """Count a bid from before it is sent, since every auction might be won."""
        self.validate_room(bid.job)
        others = sum(each.bid.bond for each in self._outstanding() if each.bid.job != bid.job)
        if bid.bond and bid.bond + others > free_stake:
            raise NotNowError("this node's free stake is pledged to other bids")
        earlier = self._leases_of(bid.job)
        made = self._first_bids.setdefault((bid.job, earlier), trio.current_time())
        if len(self._first_bids) > _REMEMBERED_JOBS:
            del self._first_bids[next(iter(self._first_bids))]
        self._bids[bid.job] = _OutstandingBid(bid, earlier, made)
        self.node.watch.stay_alert(made + self._bid_seconds - trio.current_time())

    def note_lease(self, job: Digest) -> None:
        """Time a job's next bid afresh, since a job that hired this miner holds real auctions."""
        self._first_bids = {key: at for key, at in self._first_bids.items() if key[0] != job}

    def withdraw(self, bid: Bid) -> None:
        if bid.job in self._bids and self._bids[bid.job].bid == bid:
            del self._bids[bid.job]

    async def review(self) -> None:
        """Forget the bids on jobs that have closed."""
        for each in self._outstanding():
            if await blocking(self.node.books.is_job_open, each.bid.job) is False:
                self.withdraw(each.bid)

    def _outstanding(self) -> list[_OutstandingBid]:
        since = trio.current_time() - self._bid_seconds
        self._bids = {
            job: each
            for job, each in self._bids.items()
            if each.made >= since and self._leases_of(job) <= each.earlier
        }
        return list(self._bids.values())

    def _leases_of(self, job: Digest) -> frozenset[Digest]:
        leases = self.node.watch.open_leases.values()
        return frozenset(lease.id for lease in leases if lease.bid.job == job)
