"""Decides who wins a job's leases."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from market.base.errors import PeerError
from market.protocol.messages import Bid, Offer, Terms

# Speed is the miner's own claim, and a record can be built on one's own jobs, so each moves a bid's
# price by a bounded factor. A slash cannot be claimed or washed away, so it weighs more.
_SPEED_WEIGHT = 0.10
_RECORD_WEIGHT = 0.10
_SLASH_WEIGHT = 2.0
_SEASONED_LEASES = 20
_ZERO_ADDRESS = "0x" + "00" * 20


@dataclass(frozen=True)
class Reputation:
    finished: int = 0
    slashed: int = 0


@dataclass(frozen=True)
class Prospect:
    """A prospect is the bid that a listing leads one to expect."""

    miner: str
    price: int
    speed: int
    reputation: Reputation
    salt: str = ""


B = TypeVar("B", Bid, Prospect)


def validate_bid(bid: Bid, offer: Offer, terms: Terms, lateness: int = 0) -> None:
    """A bid may answer a like offer from up to `lateness` seconds before this one."""
    if (bid.job, bid.units, bid.bond) != (offer.job, offer.units, offer.bond):
        raise PeerError("the bid does not answer the current offer")
    if bid.price > terms.max_price:
        raise PeerError("the bid is over the job's maximum price")
    if bid.expiry < offer.expiry - lateness:
        raise PeerError("the bid expires before the offer does")
    if bid.wallet == _ZERO_ADDRESS:
        raise PeerError("the bid names no wallet")


def pick_winners(
    bids: Sequence[B],
    count: int,
    reputations: Mapping[str, Reputation],
    burdens: Mapping[str, int],
) -> list[B]:
    """Return the best `count` of `bids`, which hold one bid for each miner.

    `burdens` counts the leases that a miner holds or has dropped in this job. Less burdened miners
    come first whatever their price, since shards on one machine would run one after the other.
    """
    fastest = max((bid.speed for bid in bids), default=0) or 1

    def rank(bid: B) -> tuple[int, float, str]:
        factor = _reputation_factor(reputations.get(bid.miner, Reputation()))
        factor *= 1 - _SPEED_WEIGHT * bid.speed / fastest
        return burdens.get(bid.miner, 0), (bid.price + 1) * factor, bid.salt

    return sorted(bids, key=rank)[:count]


def without_failures(ranked: Sequence[B], burdens: Mapping[str, int], shards: int) -> list[B]:
    """Leave out the miners that rank below the best even once that one holds every shard.

    Their shards stay vacant, and better miners take them in the next auction.
    """
    least = min((burdens.get(bid.miner, 0) for bid in ranked), default=0)
    return [bid for bid in ranked if burdens.get(bid.miner, 0) < least + shards]


def _reputation_factor(reputation: Reputation) -> float:
    seasoned = min(1.0, math.log1p(reputation.finished) / math.log1p(_SEASONED_LEASES))
    slashed_share = reputation.slashed / max(1, reputation.finished + reputation.slashed)
    return (1 - _RECORD_WEIGHT * seasoned) * (1 + _SLASH_WEIGHT * slashed_share)
