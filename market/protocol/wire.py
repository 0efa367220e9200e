"""Defines every request that one node can make of another, and its reply."""

from dataclasses import dataclass
from typing import Annotated, Generic, Self, TypeVar

from pydantic import Field

from market.base.blobs import CHUNK_BYTES, MAX_BLOB_BYTES
from market.base.errors import PeerError
from market.base.record import Digest, Record
from market.protocol.lease import Delivery, Order
from market.protocol.listings import Catalogue
from market.protocol.messages import (
    MAX_COMMITTEE,
    MAX_LEASE_TASKS,
    Bid,
    ClassNames,
    Kinds,
    Listing,
    Result,
    Verdict,
    Voucher,
)
from market.protocol.proofs import AuditProof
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
    """This counts the bytes of blobs that a node has received for one job, by purpose."""

    data: Count = 0
    updates: Count = 0
    audits: Count = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(**{k: min(v + getattr(other, k), 2**62) for k, v in self})


ChunkSet = Annotated[
    str, Field(pattern="^[0-9a-f]+$", max_length=MAX_BLOB_BYTES // CHUNK_BYTES // 4)
]


class BlobName(Record):
    job: Digest
    blob: Digest


class ChunkName(BlobName):
    index: Annotated[int, Field(ge=0, lt=MAX_BLOB_BYTES // CHUNK_BYTES)]


class Holding(Record):
    """A peer holds some of a blob's chunks, and has asked for others. Bit `i` is chunk `i`."""

    held: ChunkSet
    coming: ChunkSet


class LeaseName(Record):
    lease: Digest


class Introduction(LeaseName):
    """This carries the job, since it may be the first that a verifier hears of it."""

    posting: Posting


class Greeting(Introduction):
    """A miner sends this to a verifier first, and repeats it while it has nothing to deliver."""

    voucher: Signed[Voucher] | None
    """This is the verifier's own highest running voucher, in case it has lost its books."""


class Release(LeaseName):
    tasks: Count
    """The verifier holds this many of the lease's results."""


class Refusal(Introduction):
    """This shows an order that starts from no carried state, and that its miner cannot run."""

    order: Order


class Trial(Record):
    reason: Annotated[str, Field(max_length=2000)] | None
    """This says why the verifier cannot run the task either, and is None if it can."""


class Classes(Record):
    """A verifier can replay in these arithmetic classes."""

    names: ClassNames
    kinds: Kinds = ("training",)
    """It can replay these kinds of task, and meet these other needs of jobs."""
    memory: Count = 0
    """It gives a replay this many bytes."""
    trouble: Annotated[str, Field(max_length=200)] | None = None
    """This says why it can take no results at present, if it cannot."""


class Probed(Record):
    output: Digest
    state: Digest


class Report(Record):
    """A report says how far a verifier is with a lease."""

    tasks: Count = 0
    passed: Count = 0
    audited: Count = 0
    voucher: Signed[Voucher] | None = None
    traffic: Traffic = Traffic()
    takes_results: bool = True


class Account(Record):
    """A verifier's account of a lease, open or closed, with the proof of its replays."""

    report: Report
    proof: AuditProof
    results: Annotated[tuple[Signed[Result], ...], Field(max_length=MAX_LEASE_TASKS)]
    """The miner's results for the tasks that the proof names."""


class Acknowledgement(Record):
    probed: Probed | None
    """It is None if the greeting had a voucher, which shows that the probe was passed before."""
    memory: Count
    """The verifier gives a replay this many bytes."""
    report: Report


class TaskName(LeaseName):
    number: Count


class ResultName(TaskName):
    passed: bool
    """Answer only once the task has passed its audit."""


class Collected(Record):
    result: Signed[Result]
    report: Report


class Fraud(Record):
    """A miner's false result, and enough verdicts on it for anyone to slash the miner."""

    result: Signed[Result]
    verdicts: Annotated[dict[str, Signed[Verdict]], Field(max_length=MAX_COMMITTEE)]


class Finishing(Record):
    final: Signed[Voucher] | None
    fraud: Fraud | None = None


class Holdings(Finishing):
    """The members of a committee show each other this when a lease ends."""

    deliveries: Deliveries
    passed: Count
    takes_results: bool
    """This is true while the member still takes results from the miner."""
    proofs: Annotated[tuple[AuditProof, ...], Field(max_length=MAX_COMMITTEE)] = ()
    """The best proof that it has of each member's replays, so that all come to hold the same."""
    is_proving: bool = False
    """This is true while its own proof is out of date."""


class Accusation(Introduction):
    evidence: Deliveries


class Seat(LeaseName):
    """A seat is the stage that a lease must hold before it can take live calls."""

    shard: Count
    snapshot: Digest | None
    blobs: Annotated[tuple[Digest, ...], Field(max_length=MAX_STAGE_BLOBS)]
    memory: Count
    worker_memory: Count
    """This memory is needed once, however many seats share the worker."""


class Parcel(Record):
    """A parcel's bytes follow its line of JSON as they are, or else a `blob` holds them."""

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
    """The order covers this call and those before it in the task."""
    after: Digest | None
    """The call before it ordered this task, if there was such a call."""


class LiveReply(Parcel):
    signature: Signature
    """The miner signs its attestation of this reply and those before it in the task."""


class Evidence(Record):
    """A miner has signed these for its caller, and the committee has not confirmed them."""

    deliveries: Deliveries


class RunName(LeaseName):
    number: Count
    keeps_state: bool = False
    """If true, the miner keeps the state that the task leaves until another is asked for."""


class Sealed(Record):
    result: Signed[Result]
    traffic: Traffic


# All of a job's parties serve these. `blob` gives a blob of one chunk, or else its manifest.
# That reply, and a chunk, is one frame of Zstandard.
BLOB = Method("blob", BlobName, bytes)
CHUNK = Method("chunk", ChunkName, bytes)
HOLDING = Method("holding", BlobName, Holding)

# A poster serves these.
BID = Method("bid", Signed[Bid], Done)
EVIDENCE = Method("evidence", LeaseName, Evidence)

# A miner serves these. `assign` is answered once a threshold of verifiers holds the result, and
# `release` once the miner has delivered all that it ever will.
ASSIGN = Method("assign", Order, Traffic)
RELEASE = Method("release", Release, Done)

# A miner serves these for a live kind. `seal` makes a task of the calls that were answered.
SEAT = Method("seat", Seat, Done)
CALL = Method("call", LiveCall, LiveReply)
SEAL = Method("seal", RunName, Sealed)

# A verifier serves these.
LIST = Method("list", Signed[Listing], Done)
BROWSE = Method("browse", Done, Catalogue)
DISCARD = Method("discard", Parcel, Done)
"""A poster times this to learn the speed of its link."""
CLASSES = Method("classes", Done, Classes)
ACKNOWLEDGE = Method("acknowledge", Greeting, Acknowledgement)
DELIVER = Method("deliver", Delivery, Report)
COLLECT = Method("collect", ResultName, Collected)
TRY = Method("try", Refusal, Trial)
REPLAY = Method("replay", TaskName, Done)
REPORT = Method("report", LeaseName, Account)
FINISH = Method("finish", Introduction, Finishing)
EXCHANGE = Method("exchange", Introduction, Holdings)
ACCUSE = Method("accuse", Accusation, Signed[Verdict])
