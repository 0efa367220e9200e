"""Defines what miners and verifiers learn about a job before they fetch any of it."""

from collections.abc import Collection
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from market.base.blobs import MAX_BLOB_BYTES, digest_of
from market.base.errors import PeerError
from market.base.record import Digest, Record
from market.protocol.kinds import KINDS, UNKNOWN, TaskKind
from market.protocol.messages import Card, Kind, Offer, Terms
from market.protocol.rigs import Split
from market.protocol.signing import Address, Domain, Signed
from market.protocol.task import Task

FULL_COVERAGE = 1_000_000
MAX_TASK_SECONDS = 86_400
MAX_NAMED_MINERS = 256
"""This many addresses fit in a gossiped offer."""
_QUIET_TASKS = 4

DeviceKind = Annotated[str, Field(pattern=r"^[a-z]{1,16}$")]


def show_memory(size: int) -> str:
    return f"{size / 2**30:,.3g} GiB"


class Spec(Record):
    version: Literal[1] = 1
    kind: Kind
    needs: Annotated[tuple[Kind, ...], Field(max_length=4)] = ()
    """A node must have these beside the kind's runner, such as "registry"."""
    work: Digest
    """The kind describes the job in this blob."""
    inputs: Annotated[tuple[Digest, ...], Field(max_length=64)]
    """Every task reads these blobs."""
    probe: Task
    """Miners and verifiers must agree on this short task before any bond is at risk."""
    effort: Annotated[int, Field(ge=1, lt=2**63)]
    """One unit of work takes this many operations. Prices follow from it."""
    split: Split | None = None
    """This says how a rig's ranks can share a unit. Bids estimate their speed by it."""
    task_units: Annotated[int, Field(ge=1, lt=2**32)]
    """One task has at most this many units."""
    task_seconds: Annotated[int, Field(ge=1, le=MAX_TASK_SECONDS)]
    """A miner has this long to fetch, compute and deliver one task."""
    max_blob_bytes: Annotated[int, Field(ge=1, le=MAX_BLOB_BYTES)]
    coverage: Annotated[int, Field(ge=1, le=FULL_COVERAGE)]
    """Each verifier replays this share of the tasks, in millionths."""
    accepts_inexact: bool = False
    """If true, miners may bid with arithmetic that the committee cannot reproduce."""
    miners: Annotated[tuple[Address, ...], Field(max_length=MAX_NAMED_MINERS)] = ()
    """The poster hires only these miners, or any if none is named."""
    device: DeviceKind | None = None
    """A miner must compute on this kind of device, if one is named."""
    memory: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """A miner must give a task at least this many bytes."""
    replay_memory: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """A verifier needs this many bytes to replay any shard. It is 0 if the probe tests that."""
    published: Annotated[Digest | None, Field(exclude_if=lambda blob: blob is None)] = None
    """This input is a `Published`, which says where a hub has some of the others."""

    @model_validator(mode="after")
    def _publishes_an_input(self) -> Self:
        """Every replay needs that blob, and only inputs are sure to be kept."""
        if self.published not in (None, *self.inputs):
            raise ValueError("the list of published files must be one of the inputs")
        return self

    @property
    def traits(self) -> TaskKind:
        """Return what sets the job's kind of task apart from the others."""
        return KINDS.get(self.kind, UNKNOWN)

    def admits(self, miner: str) -> bool:
        return not self.miners or miner in self.miners

    def lacking(self, kinds: Collection[str]) -> list[str]:
        """Return what the job needs that is not among the `kinds` that a node advertises."""
        return [each for each in (self.kind, *self.needs) if each not in kinds]

    def fits(self, device: str, memory: int) -> bool:
        """Return whether the hardware suits the job. `device` may be numbered, as in "cuda:1"."""
        return self.device in (None, device.partition(":")[0]) and memory >= self.memory

    @property
    def hardware(self) -> str:
        """Describe the hardware that the job requires, for a person."""
        memory = f"{show_memory(self.memory)} of memory" if self.memory else None
        return " with ".join(filter(None, (self.device and f"a {self.device} device", memory)))

    @property
    def digest(self) -> Digest:
        return digest_of(self.encode())

    @property
    def quiet_seconds(self) -> int:
        """Return how long a lease may go with no new result. It outlasts replacing a straggler."""
        return _QUIET_TASKS * self.task_seconds


class Posting(Record):
    """A posting is a job as a stranger sees it: its terms, its work, and where its poster is."""

    terms: Terms
    spec: Spec
    card: Signed[Card]

    def validate_for(self, job: Digest, domain: Domain) -> None:
        if self.terms.digest(domain) != job or self.spec.digest != self.terms.spec:
            raise PeerError(f"the posting does not describe job {job}")
        self.card.signed_by(self.terms.poster, domain)


class Announcement(Record):
    """A poster gossips this to hold an auction."""

    posting: Posting
    offer: Signed[Offer]

    def validate_for(self, domain: Domain) -> None:
        offer = self.offer.signed_by(self.posting.terms.poster, domain)
        self.posting.validate_for(offer.job, domain)
