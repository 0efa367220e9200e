"""Decides a coordinator's fee, which jobs it takes and drops, and what a poster believes of it."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from math import ceil
from typing import NamedTuple

from market.base.blobs import digest_of
from market.base.errors import PeerError
from market.base.record import Digest
from market.protocol.confirming import Claims, Confirm, with_claim
from market.protocol.coordinator_wire import (
    PAGE_BYTES,
    Capacity,
    Handover,
    HeldResults,
    JournalPage,
    JournalPlace,
)
from market.protocol.lease import Contribution, Lease
from market.protocol.messages import HandOff
from market.protocol.pricing import unit_price
from market.protocol.signing import Domain
from market.protocol.spec import Spec, show_memory
from market.protocol.terms import MAX_SHARDS

_SHARE = Fraction(1, 10)
_SPARE_TRANSACTIONS = 2


def coordinator_fee(going_rate: int, closing_fee: int, spec: Spec, shards: int, units: int) -> int:
    """Return the fee for each of a job's `units`, which count the work of all shards.

    A share of the going price pays for merging, scoring and storage. So that a tiny job pays for
    its gas too, each hiring and the closing add what the network pays for closing a lease.
    """
    gas = (shards + _SPARE_TRANSACTIONS) * closing_fee
    return ceil(_SHARE * unit_price(going_rate, spec) + Fraction(gas, max(1, units)))


def validate_handover(request: Handover, agreed: HandOff | None, own: str, least_fee: int) -> None:
    """Raise `PeerError` unless the coordinator `own` should run the job that the chain shows."""
    terms, spec = request.terms, request.spec
    if agreed is None or agreed.coordinator != own:
        raise PeerError("the chain does not show the job as handed off to this node")
    if spec.digest != terms.spec:
        raise PeerError("the spec is not the job's")
    if not spec.traits.scheduler:
        raise PeerError(f"a job of the kind {spec.kind} cannot be handed off")
    if not 1 <= terms.shards <= MAX_SHARDS:
        raise PeerError(f"it has {terms.shards:,} shards, and the limit is {MAX_SHARDS}")
    if agreed.fee < least_fee:
        raise PeerError("its coordinator's fee is below the network's")
    if request.units * agreed.fee > terms.budget:
        raise PeerError("its budget cannot pay the coordinator's fee")


def lack_of_capacity(capacity: Capacity, disk: int) -> str | None:
    """Return why a coordinator cannot take a job of so many bytes, if it cannot."""
    if not capacity.jobs:
        return "it runs as many jobs as it takes"
    if disk > capacity.disk:
        return f"the job needs {show_memory(disk)} of disk, and it has {show_memory(capacity.disk)}"
    return None


class DiskUse(NamedTuple):
    stated: int
    """The poster said that the job would take this many bytes."""
    used: int


def free_disk(limit: int, jobs: Mapping[Digest, DiskUse]) -> int:
    return max(0, limit - sum(map(max, jobs.values())))


def overgrown(limit: int, jobs: Mapping[Digest, DiskUse]) -> set[Digest]:
    """Return the jobs to give up: once no disk is free, those that took more than was stated."""
    is_full = not free_disk(limit, jobs)
    return {job for job, use in jobs.items() if is_full and use.used > use.stated}


def journal_page(journal: bytes, place: JournalPlace) -> JournalPage:
    """Return the next whole lines for a poster that holds the journal up to `place`."""
    is_held = place.offset <= len(journal) and digest_of(journal[: place.offset]) == place.digest
    start, whole = place.offset if is_held else 0, journal.rfind(b"\n") + 1
    stop = journal.find(b"\n", start + PAGE_BYTES) + 1 or whole
    lines = journal[start:stop].decode(errors="replace")
    return JournalPage(offset=start, lines=lines, is_last=stop == whole)


class UnconfirmedError(PeerError):
    """Too few verifiers have answered to tell whether a coordinator's journal is true."""


def validate_contribution(
    contribution: Contribution,
    lease: Lease | None,
    others: Sequence[HeldResults | None],
    domain: Domain,
) -> None:
    """Raise `PeerError` unless the chain and the committee stand behind a coordinator's result.

    `lease` is the job's lease that it names. `others` has the answer of each verifier but the
    coordinator, or None. If that one lies, any `threshold - 1` of them include an honest one.
    """
    if lease is None:
        raise PeerError("a result is from no lease of this job")
    result = contribution.delivery.result.signed_by(lease.bid.miner, domain).digest(domain)
    if not lease.is_open and contribution.units > lease.sound:
        raise PeerError("a result was not paid as sound")
    units = contribution.units
    words = [held.units.get(result) == units if held else None for held in others]
    _require_others(lease, words, "the other verifiers never received one of its results")


def validate_claims(
    confirm: Confirm,
    claims: Claims,
    leases: Mapping[Digest, Lease],
    others: Mapping[Digest, Sequence[HeldResults | None]],
    domain: Domain,
) -> None:
    """Raise `PeerError` unless what confirms a batch job's valid contributions is true too."""
    for claim in claims:
        result = claim.contribution.delivery.result.message
        lease, digest = leases[result.lease], result.digest(domain)
        if claim.owners != (lease.bid.miner, lease.bid.wallet):
            raise PeerError("a result is put down to another miner")
        # Where every task is replayed, one that was paid for has passed.
        if claim.is_replayed and (confirm != "replay" or lease.is_open):
            words = [digest in held.replayed if held else None for held in others[lease.id]]
            _require_others(lease, words, "the other verifiers did not replay a result")
    if len(claims) > 1 and with_claim(claims[:1], claims[1]) != claims:
        raise PeerError("a miner confirms its own result")


def _require_others(lease: Lease, words: Sequence[bool | None], denial: str) -> None:
    agreed, needed = words.count(True), lease.terms.threshold - 1
    if agreed + words.count(None) < needed:
        raise PeerError(denial)
    if agreed < needed:
        raise UnconfirmedError("Too few of the job's verifiers answer to check its results.")
