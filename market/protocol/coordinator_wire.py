"""Defines the requests by which a poster hands a job off, follows it and takes it back."""

from typing import Annotated

from pydantic import Field

from market.base.blobs import digest_of
from market.base.record import Digest, Record
from market.protocol.messages import MAX_LEASE_TASKS, Terms
from market.protocol.spec import Spec
from market.protocol.wire import Count, Deliveries, Done, LeaseName, Method

MAX_LISTING_BYTES = 64 << 20
"""A job's plan and its list of blobs each have at most this many bytes."""
LEAST_BLOB_BYTES = 4096
"""A smaller blob counts as this much disk."""
PAGE_BYTES = 4 << 20
Reason = Annotated[str, Field(max_length=400)]
Seconds = Annotated[int, Field(ge=0, lt=2**35)]


def channel_of(job: Digest) -> Digest:
    """Return the name under which a poster and its coordinator ask each other for a job's blobs.

    It is not the job's id, since the coordinator holds other blobs under that as a verifier.
    """
    return digest_of(f"hand-off {job}".encode())


class Capacity(Record):
    """A coordinator can take this much more."""

    jobs: Count
    disk: Count
    keep_seconds: Seconds
    """It keeps a job's output for this long after the job has ended."""


class BlobList(Record):
    blobs: tuple[Digest, ...]


class Handover(Record):
    """A poster gives a coordinator all that it needs. Nothing here names a file or a place."""

    terms: Terms
    spec: Spec
    key: Annotated[Digest, Field(repr=False)]
    """This is the private key of `terms.poster`, which was made for this job alone."""
    plan: Digest
    blobs: Digest
    """This blob is a `BlobList`."""
    disk: Count
    """The job's inputs and outputs are expected to take this many bytes."""
    units: Count
    """This is the work of all shards together, if nothing is redone."""


class JobName(Record):
    job: Digest


class JobStatus(Record):
    progress: str
    """This is the job's `progress.json`, or empty before the job has started."""
    trouble: Reason | None = None
    """This says why the coordinator has given the job up, if it has."""
    kept_until: Seconds
    """It keeps the job's output at least until this time."""


class JournalPlace(JobName):
    """The poster holds the journal's first `offset` bytes, which have this digest."""

    offset: Count
    digest: Digest


class JournalPage(Record):
    offset: Count
    """The lines start here. It is 0 if the journal has been rewritten."""
    lines: str
    is_last: bool


class HeldResults(Record):
    """A verifier holds these results of a lease, each with the lease's units up to its end."""

    units: Annotated[dict[Digest, Count], Field(max_length=MAX_LEASE_TASKS)]
    replayed: Annotated[frozenset[Digest], Field(max_length=MAX_LEASE_TASKS)] = frozenset()
    """It has replayed the tasks of these. One that failed its replay is not paid as sound."""


class LeaseLog(Record):
    deliveries: Deliveries


# A coordinator serves these, all but the first only to the job's own key. `hand over` is answered
# once it holds every blob, and `stop` once it hands out no more tasks.
CAPACITY = Method("capacity", Done, Capacity)
HAND_OVER = Method("hand over", Handover, JobStatus)
JOB_STATUS = Method("job status", JobName, JobStatus)
JOURNAL = Method("journal", JournalPlace, JournalPage)
STOP = Method("stop", JobName, JobStatus)
FORGET = Method("forget", JobName, Done)

# Every verifier serves these, so that a poster can check its coordinator or do without it.
RESULTS = Method("results", LeaseName, HeldResults)
DELIVERIES = Method("deliveries", LeaseName, LeaseLog)
