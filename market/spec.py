"""What miners and verifiers learn about a job before they fetch any of it."""

from typing import Annotated, Literal

from pydantic import Field

from market.blobs import MAX_BLOB_BYTES, digest_of
from market.errors import PeerError
from market.messages import Card, Kind, Offer, Terms
from market.record import Digest, Record
from market.signing import Address, Domain, Signed
from market.task import Task

FULL_COVERAGE = 1_000_000
MAX_TASK_SECONDS = 86_400
MAX_NAMED_MINERS = 256
"""As many as fit in a gossiped offer."""
_QUIET_TASKS = 4


class Spec(Record):
    version: Literal[1] = 1
    kind: Kind
    work: Digest
    """The blob in which the kind describes the job."""
    inputs: Annotated[tuple[Digest, ...], Field(max_length=64)]
    """Blobs that every task reads."""
    probe: Task
    """A short task that miners and verifiers must agree on before any bond is at risk."""
    effort: Annotated[int, Field(ge=1, lt=2**63)]
    """Operations in one unit of work. Prices follow from it."""
    task_units: Annotated[int, Field(ge=1, lt=2**32)]
    """The most units in one task."""
    task_seconds: Annotated[int, Field(ge=1, le=MAX_TASK_SECONDS)]
    """How long a miner has to fetch, compute and deliver one task."""
    max_blob_bytes: Annotated[int, Field(ge=1, le=MAX_BLOB_BYTES)]
    coverage: Annotated[int, Field(ge=1, le=FULL_COVERAGE)]
    """The share of tasks that each verifier replays, in millionths."""
    accepts_inexact: bool = False
    """Whether miners may bid with arithmetic that the committee cannot reproduce."""
    miners: Annotated[tuple[Address, ...], Field(max_length=MAX_NAMED_MINERS)] = ()
    """The only ones that the poster will hire. If there are none, any."""

    def admits(self, miner: str) -> bool:
        return not self.miners or miner in self.miners

    @property
    def digest(self) -> Digest:
        return digest_of(self.encode())

    @property
    def quiet_seconds(self) -> int:
        """A lease with no new result for this long is ended. It outlasts a straggler's rehiring."""
        return _QUIET_TASKS * self.task_seconds


class Posting(Record):
    """A job as a stranger sees it: the escrow's terms, the work, and where its poster is."""

    terms: Terms
    spec: Spec
    card: Signed[Card]

    def validate_for(self, job: Digest, domain: Domain) -> None:
        if self.terms.digest(domain) != job or self.spec.digest != self.terms.spec:
            raise PeerError(f"the posting does not describe job {job}")
        self.card.signed_by(self.terms.poster, domain)


class Announcement(Record):
    """What is gossiped."""

    posting: Posting
    offer: Signed[Offer]

    def validate_for(self, domain: Domain) -> None:
        offer = self.offer.signed_by(self.posting.terms.poster, domain)
        self.posting.validate_for(offer.job, domain)
