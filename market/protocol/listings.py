"""Verifiers tell who is online and at what rate. None of it binds a miner or a poster."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import median_low
from typing import Annotated, Self

from pydantic import Field

from market.base.errors import PeerError
from market.base.record import Record
from market.protocol.arithmetic import choose_class, usable_classes
from market.protocol.auction import Prospect, Reputation, pick_winners
from market.protocol.kinds import CONTAINER, REGISTRY
from market.protocol.messages import ClassNames, Kinds, Listing
from market.protocol.pricing import unit_price
from market.protocol.rigs import listed_speed
from market.protocol.signing import Domain, Signed, Uint64, Uint128
from market.protocol.spec import Spec, show_memory

MAX_LISTINGS = 512
LISTING_SECONDS = 600
"""A listing lasts this long by the wall clock, so that reading one needs no chain."""


class Resource(Record):
    """A verifier pairs a miner's listing with what the chain shows of that miner."""

    listing: Signed[Listing]
    stake: Uint128
    finished: Uint64
    slashed: Uint64


class Catalogue(Record):
    """A verifier answers `browse` with what it can replay, and the miners that it lists."""

    classes: ClassNames
    kinds: Kinds = ("training",)
    memory: Uint64 = 0
    """The verifier gives a replay this many bytes."""
    speed: Uint64 = 0
    """A replay does this many operations a second, or 0 if that is not known."""
    uses_hub: bool = True
    resources: Annotated[tuple[Resource, ...], Field(max_length=MAX_LISTINGS)]


def validate_listing(signed: Signed[Listing], domain: Domain, now: float) -> Listing:
    # The second lifetime allows for clocks that differ.
    if not now < signed.message.expiry <= now + 2 * LISTING_SECONDS:
        raise PeerError("the listing has expired or lasts too long. Check this machine's clock")
    return signed.signed_by(signed.message.miner, domain)


@dataclass(frozen=True)
class Supply:
    resources: tuple[Resource, ...]
    """Each miner has one, cheapest first. Those with no stake come last, since keys are free."""
    classes: tuple[Sequence[str], ...]
    """This and `kinds` have an entry for each verifier that answered."""
    kinds: tuple[Sequence[str], ...]
    replay_memory: int
    """Most of those verifiers give a replay at least this many bytes."""
    replay_speed: int = 0
    uses_hub: bool = True
    """Whether they all fetch public weights from a hub."""
    link_speed: float | None = None
    """The asker has sent one of them this many bytes a second, if it has tried."""

    @classmethod
    def of(cls, catalogues: Sequence[Catalogue], domain: Domain, now: float) -> Self:
        """Keep each miner's latest listing that it did sign, and that has not expired."""
        told = [resource for catalogue in catalogues for resource in catalogue.resources]
        latest: dict[str, Resource] = {}
        for resource in sorted(told, key=lambda each: -each.listing.message.expiry):
            if resource.listing.message.miner not in latest:
                with suppress(PeerError):
                    latest[validate_listing(resource.listing, domain, now).miner] = resource
        miners = sorted(
            latest, key=lambda m: (not latest[m].stake, latest[m].listing.message.rate, m)
        )
        classes = tuple(each.classes for each in catalogues)
        kinds = tuple(each.kinds for each in catalogues)
        memory = median_low([each.memory for each in catalogues] or [0])
        speed = median_low([each.speed for each in catalogues] or [0])
        uses_hub = all(each.uses_hub for each in catalogues)
        return cls(tuple(latest[m] for m in miners), classes, kinds, memory, speed, uses_hub)

    def unfit(self, spec: Spec) -> set[str]:
        """Return the miners whose listed hardware or kinds are not what the job requires."""
        listings = (resource.listing.message for resource in self.resources)
        return {
            each.miner
            for each in listings
            if spec.lacking(each.kinds)
            or not any(spec.fits(device, each.memory) for device in each.devices)
        }

    def lack(self, spec: Spec) -> str | None:
        """Explain to a poster why no admitted miner can run its job, or nobody can replay it."""
        listings = [each.listing.message for each in self.resources]
        admitted = [each for each in listings if spec.admits(each.miner)]
        if admitted and (missing := min((spec.lacking(e.kinds) for e in admitted), key=len)):
            return f"No miner online can take this job, which needs {_explain(missing[0])}"
        unable = [missing for missing in map(spec.lacking, self.kinds) if missing]
        if unable and 2 * len(unable) >= len(self.kinds):
            return f"Too few verifiers can replay this job, which needs {_explain(unable[0][0])}"
        is_batch = spec.traits.is_batch
        if admitted and {each.miner for each in admitted} <= self.unfit(spec):
            is_tasks = is_batch and spec.memory == spec.replay_memory
            memory = "task.memory" if is_tasks else "miners.memory"
            keys = {"miners.device": spec.device, memory: spec.memory}
            return (
                f"No miner online has {spec.hardware}. `tensorbid resources` lists what they have: "
                f"change {' or '.join(key for key, value in keys.items() if value)}."
            )
        if spec.replay_memory > self.replay_memory:
            fix = "Lower task.memory, or cut the largest inputs" if is_batch else "Use more stages"
            return (
                f"Replaying this job needs {show_memory(spec.replay_memory)} of memory, and the "
                f"verifiers have {show_memory(self.replay_memory)}. {fix}."
            )
        return None

    def prospects(self, spec: Spec, bond: int, threshold: int) -> list[Prospect]:
        """Return the miners that could take the job, whatever their price."""
        if spec.replay_memory > self.replay_memory:
            return []
        found, unfit = [], self.unfit(spec)
        members = zip(self.kinds, self.classes, strict=True)
        theirs = [usable_classes(spec, kinds, classes) for kinds, classes in members]
        for resource in self.resources:
            listing = resource.listing.message
            own = usable_classes(spec, listing.kinds, listing.classes)
            chosen = choose_class(own, theirs, min(threshold, len(theirs)))
            can_run = chosen is not None or spec.accepts_inexact
            is_wanted = spec.admits(listing.miner) and listing.miner not in unfit
            if can_run and is_wanted and resource.stake >= bond:
                price = unit_price(listing.rate, spec)
                speed = listed_speed(listing.speed, listing.ranks, spec.split)
                reputation = Reputation(resource.finished, resource.slashed)
                found.append(Prospect(listing.miner, price, speed, reputation))
        return found


def _explain(need: str) -> str:
    if need == REGISTRY:
        return "a registry. Give the job an image archive in place of the image's name."
    if need == CONTAINER:
        return (
            "containers. A node opts in with [containers] in its config. For a testnet, "
            "use `tensorbid testnet up --containers podman`."
        )
    return f"{need}. `tensorbid resources` lists what miners have."


def likely_winners(prospects: Iterable[Prospect], shards: int, max_price: int) -> list[Prospect]:
    """Return a miner for each shard, or none. With too few, later auctions hire the same again."""
    bids = [prospect for prospect in prospects if prospect.price <= max_price]
    winners = pick_winners(bids, shards, {bid.miner: bid.reputation for bid in bids}, {})
    return list(islice(cycle(winners), shards))
