"""Every request that one node can make of another, and its reply."""

from dataclasses import dataclass
from typing import Annotated, Generic, Self, TypeVar

from pydantic import Field

from market.base.blobs import CHUNK_BYTES, MAX_BLOB_BYTES
from market.base.errors import PeerError
from market.base.record import Digest, Record
from market.protocol.lease import MAX_LEASE_TASKS, Delivery, Order
from market.protocol.listings import Catalogue
from market.protocol.messages import Bid, ClassNames, Kinds, Listing, Result, Verdict, Voucher
from market.protocol.runs import MAX_STAGE_BLOBS
from market.protocol.signing import Signature, Signed
from market.protocol.spec import Posting

CALL_SECONDS = 30
"""A request fails after this long, unless it states a time of its own."""

Q = TypeVar("Q", bound=Record)
R = TypeVar("R", bound=Record | bytes)
Count = Annotated[int, Field(ge=0, lt=2**63)]
Deliveries = Annotated[tuple[Delivery, ...], Field(max_length=MAX_LEASE_TASKS)]


class RefusedError(PeerError):
    """The peer answered, and said no."""

    def __init__(self, reason: str, *, blames_task: bool) -> None:
        super().__init__(reason)
        self.blames_task = blames_task


@dataclass(frozen=True, eq=False)
class Method(Generic[Q, R]):
    """Asking twice has the same effect as asking once, so any request may be retried."""

    name: str
    request: type[Q]
    reply: type[R]


class Done(Record):
    pass


class Traffic(Record):
    """Bytes of blobs that a node has received for one job, by purpose."""

    data: Count = 0
    updates: Count = 0
    audits: Count = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(**{k: min(v + getattr(other, k), 2**62) for k, v in self})


class BlobName(Record):
    job: Digest
    blob: Digest


class ChunkName(BlobName):
    index: Annotated[int, Field(ge=0, lt=MAX_BLOB_BYTES // CHUNK_BYTES)]


class LeaseName(Record):
    lease: Digest


class Introduction(LeaseName):
    """Carries the job, since this may be the first that a verifier hears of it."""

    posting: Posting


class Greeting(Introduction):
    """A miner's first word to a verifier, which it repeats while it has nothing to deliver."""

    voucher: Signed[Voucher] | None
    """The verifier's own highest running voucher, in case it has lost its books."""


class Release(LeaseName):
    tasks: Count
    """How many of the lease's results the verifier holds."""


class Refusal(Introduction):
    """An order that starts from no carried state, and that its miner says cannot be run."""

    order: Order


class Trial(Record):
    reason: Annotated[str, Field(max_length=2000)] | None
    """Why the verifier cannot run the task either, or None if it can."""


class Classes(Record):
    """The arithmetic that a verifier can replay in."""

    names: ClassNames
    kinds: Kinds = ("training",)
    """The kinds of task that it can replay, and what else jobs may need of it."""
    memory: Count = 0
    """What it gives a replay."""
    trouble: Annotated[str, Field(max_length=200)] | None = None
    """Why it can take no results just now, if it cannot."""


class Probed(Record):
    output: Digest
    state: Digest


class Report(Record):
    """How far a verifier is with a lease."""

    tasks: Count = 0
    passed: Count = 0
    audited: Count = 0
    voucher: Signed[Voucher] | None = None
    traffic: Traffic = Traffic()


class Acknowledgement(Record):
    probed: Probed | None
    """It is None if the greeting had a voucher, which shows that the probe was passed before."""
    memory: Count
    """The bytes that the verifier gives a replay."""
    report: Report


class ResultName(LeaseName):
    number: Count
    passed: bool
    """Answer only once the task has passed its audit."""


class Collected(Record):
    result: Signed[Result]
    report: Report


class Finishing(Record):
    final: Signed[Voucher] | None


class Holdings(Finishing):
    """What members of a committee show each other when a lease ends."""

    deliveries: Deliveries
    passed: Count
    takes_results: bool
    """Whether the member still takes results from the miner."""


class Accusation(Introduction):
    evidence: Deliveries


class Seat(LeaseName):
    """What a lease needs before it can take live calls."""

    shard: Count
    snapshot: Digest | None
    blobs: Annotated[tuple[Digest, ...], Field(max_length=MAX_STAGE_BLOBS)]
    memory: Count
    worker_memory: Count
    """Needed once, however many seats share the worker."""


class Parcel(Record):
    """Bytes that follow the record's line of JSON as they are, or that a `blob` holds."""

    blob: Digest | None = None
    data: Annotated[bytes, Field(exclude=True)] = b""

    def encode(self) -> bytes:
        return super().encode() + b"\n" + self.data

    @classmethod
    def decode(cls, data: bytes | str) -> Self:
        head, _, rest = (data.encode() if isinstance(data, str) else data).partition(b"\n")
        return super().decode(head).model_copy(update={"data": rest})


class LiveCall(Parcel):
    order: Order
    """For this call and those before it in the task."""
    after: Digest | None
    """The task that the call before it ordered, if there is one."""


class LiveReply(Parcel):
    signature: Signature
    """The miner's, on its attestation of this reply and those before it in the task."""


class Evidence(Record):
    """What a miner has signed for its caller and the committee has not confirmed."""

    deliveries: Deliveries


class RunName(LeaseName):
    number: Count
    keeps_state: bool = False
    """Keep the state that it leaves until another is asked for."""


class Sealed(Record):
    result: Signed[Result]
    traffic: Traffic


# Between all of a job's parties. `blob` gives a blob of one chunk, or a larger one's manifest.
BLOB = Method("blob", BlobName, bytes)
CHUNK = Method("chunk", ChunkName, bytes)

# Of a poster.
BID = Method("bid", Signed[Bid], Done)
EVIDENCE = Method("evidence", LeaseName, Evidence)

# Of a miner. `assign` is answered once a threshold of verifiers holds the result, and `release`
# once the miner has delivered all that it ever will.
ASSIGN = Method("assign", Order, Traffic)
RELEASE = Method("release", Release, Done)

# Of a miner, for a live kind. `seal` makes a task of the calls that were answered.
SEAT = Method("seat", Seat, Done)
CALL = Method("call", LiveCall, LiveReply)
SEAL = Method("seal", RunName, Sealed)

# Of a verifier.
LIST = Method("list", Signed[Listing], Done)
BROWSE = Method("browse", Done, Catalogue)
CLASSES = Method("classes", Done, Classes)
ACKNOWLEDGE = Method("acknowledge", Greeting, Acknowledgement)
DELIVER = Method("deliver", Delivery, Report)
COLLECT = Method("collect", ResultName, Collected)
TRY = Method("try", Refusal, Trial)
REPORT = Method("report", LeaseName, Report)
FINISH = Method("finish", Introduction, Finishing)
EXCHANGE = Method("exchange", Introduction, Holdings)
ACCUSE = Method("accuse", Accusation, Signed[Verdict])
