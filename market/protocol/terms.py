"""Decides which terms a miner accepts. A slash pays the poster by them, so none may be inflated."""

from market.base.errors import PeerError
from market.protocol.messages import MAX_LEASE_TASKS, Offer, Terms
from market.protocol.pricing import largest_fair_bond, required_bond, unit_price, verifier_fee
from market.protocol.spec import Posting, Spec

MAX_SHARDS = 256
DEAREST_MULTIPLE = 10
"""A job's maximum price is at most this many times the going price."""


def dearest_price(going_rate: int, spec: Spec) -> int:
    return DEAREST_MULTIPLE * unit_price(going_rate, spec)


def validate_committee(
    terms: Terms, committee: tuple[str, ...], threshold: int, *, is_on_chain: bool
) -> None:
    """Raise `PeerError` unless a job's verifiers can be trusted as the network's present ones.

    A contract that holds the committee opens no job with another. It may have changed since, and
    those who have left must then be too few to convict a miner or to withhold its pay.
    """
    if is_on_chain:
        if sum(member in committee for member in terms.committee) < terms.threshold:
            raise PeerError("too many of its verifiers have left the network's committee")
    # With fewer members than the network has, one of them could withhold the pay.
    elif (terms.committee, terms.threshold) != (committee, threshold):
        raise PeerError("its committee or its threshold is not the network's")


def validate_offer(offer: Offer, posting: Posting, rate: int) -> None:
    """Raise `PeerError` if a job's terms are not what its work and the going rate give."""
    terms, spec = posting.terms, posting.spec
    if terms.max_price > dearest_price(rate, spec):
        raise PeerError(f"its maximum price is over {DEAREST_MULTIPLE} times the going price")
    if terms.fee > verifier_fee(DEAREST_MULTIPLE * rate, spec):
        raise PeerError(f"its verifiers' fee is over {DEAREST_MULTIPLE} times the network's")
    if not 1 <= terms.shards <= MAX_SHARDS:
        raise PeerError(f"it has {terms.shards:,} shards, and the limit is {MAX_SHARDS}")
    if terms.shards * (terms.max_price + terms.fee * len(terms.committee)) > terms.budget:
        raise PeerError("its budget cannot pay for its shards")
    needed = required_bond(spec, terms.max_price, MAX_LEASE_TASKS, offer.units)
    if offer.bond > min(needed, largest_fair_bond(rate, spec, offer.units)):
        raise PeerError("its bond is out of proportion to its work")
