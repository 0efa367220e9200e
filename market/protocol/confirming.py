"""Decides when a batch job's output is believed, and what has to happen until then."""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from market.base.record import Digest, Record
from market.protocol.lease import Contribution, Lease
from market.protocol.signing import Address

Confirm = Literal["miner", "replay", "sample"]
"""An output needs a second miner's agreement, or the verifiers' replay, or nothing more."""

_MINERS_TO_OUTRUN_A_VERIFIER = 3
"""Two miners that both run every input are no faster than a verifier that replays them all."""


class Claim(Record):
    """One miner's result for a group of inputs."""

    contribution: Contribution
    owners: tuple[Address, ...] = ()
    """The miner and its wallet. Claims that share an address count as one."""
    answer: Digest | None = None
    """The digest of the part of the output that an honest run must repeat."""
    is_replayed: bool = False
    """Whether a threshold of verifiers has replayed the task and passed it."""


Claims = tuple[Claim, ...]
"""A group has at most two claims. The first one's output is the one that is used."""


class Run(NamedTuple):
    """Step: have the group run by a miner that has none of the `barred` addresses."""

    barred: frozenset[str] = frozenset()


class AwaitReplay(NamedTuple):
    """Step: wait for the replay that the verifiers make of every task."""

    claim: Claim


class Dispute(NamedTuple):
    """Step: ask the verifiers to replay claims that disagree."""

    claims: Claims


def choose_confirm(miners: int) -> Confirm:
    """Return the default for a job on which so many different miners can work at once."""
    return "miner" if miners >= _MINERS_TO_OUTRUN_A_VERIFIER else "replay"


def count_runs(confirm: Confirm) -> int:
    """Return how often miners run each input, if no work is redone."""
    return 2 if confirm == "miner" else 1


def next_step(confirm: Confirm, claims: Claims) -> Run | AwaitReplay | Dispute | None:
    """Return what a group needs, or None if its first claim is confirmed."""
    if not claims:
        return Run()
    first = claims[0]
    if confirm == "sample" or first.is_replayed:
        return None
    if confirm == "replay":
        return AwaitReplay(first)
    if len(claims) == 1:
        return Run(barred=frozenset(first.owners))
    return None if claims[1].answer == first.answer else Dispute(claims)


def with_claim(claims: Claims, claim: Claim) -> Claims:
    """Add the result of a `Run`. An owner that only repeats itself adds nothing."""
    is_echo = any(
        each.answer == claim.answer and set(each.owners) & set(claim.owners) for each in claims
    )
    return claims if is_echo else (*claims, claim)


def after_replays(claims: Claims, passed: Collection[Claim]) -> Claims:
    """Return what is left once the verifiers have answered. If both claims lose, both go."""
    for claim in claims:
        if claim in passed:
            return (_replayed(claim),)
    return claims if len(claims) == 1 else ()


def after_closings(confirm: Confirm, claims: Claims, closed: Mapping[Digest, Lease]) -> Claims:
    """Drop the claims that closed leases were not paid for, whichever of the two they are.

    Where every task is replayed, a task that was paid for has passed its replay.
    """
    return tuple(
        _replayed(claim) if confirm == "replay" and _lease_of(claim) in closed else claim
        for claim in claims
        if not claim.contribution.is_false(closed)
    )


def _replayed(claim: Claim) -> Claim:
    return claim if claim.is_replayed else claim.model_copy(update={"is_replayed": True})


def _lease_of(claim: Claim) -> Digest:
    return claim.contribution.delivery.result.message.lease
