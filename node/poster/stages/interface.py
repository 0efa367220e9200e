"""What a caller needs of hired stages. Calls, replies and states are opaque bytes here."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from market.base.errors import TensorbidError
from market.base.record import Digest
from market.protocol.kinds import STAGE
from node.blobs.store import BlobStore

if TYPE_CHECKING:
    from node.poster.records.summary import Summary


class PipelineClosedError(TensorbidError):
    """The pipeline takes no more calls. The message says why."""


class BudgetSpentError(PipelineClosedError):
    """What is left of the budget cannot pay for another lease."""


@dataclass(frozen=True)
class Stage:
    """What one shard's miner holds."""

    memory: int = 0
    """The most bytes that its session takes, beyond `PipelinePlan.worker_memory`."""
    state: Digest | None = None
    """The state from which its first session is opened."""
    blobs: tuple[Digest, ...] = ()
    """The blobs that its sessions may read, such as its weights. Other stages do not get them."""


@dataclass(frozen=True)
class ShardCall:
    data: bytes
    units: int


@dataclass(frozen=True)
class PipelinePlan:
    name: str
    work: Digest
    stages: tuple[Stage, ...]
    probe_stage: Stage
    """Every miner and verifier loads this one too, so it should be tiny."""
    probe_calls: tuple[ShardCall, ...]
    effort: int
    """The number of operations in one unit."""
    call_units: int
    """The most units in one call, and in one task. Bonds grow with it."""
    max_blob_bytes: int
    """The size of the largest carried state, call or reply."""
    state_units: int | None = 0
    """The most work on one stage that a carried state feeds. None if states last to the end.

    One forged state could make all of that work cheap, so bonds and audits follow from it.
    """
    replays_cheaply: bool = False
    """Whether a replay takes far less than the calls did, as that of a generated answer does."""
    worker_memory: int = 0
    """The memory that a miner needs once, however many stages it holds."""
    inputs: tuple[Digest, ...] = ()
    """The blobs that the runner itself needs."""
    kind: str = STAGE


@dataclass(frozen=True)
class FalseWork:
    """Replies that reached the caller and cannot be trusted."""

    shard: int
    miner: str
    calls: range
    """Each shard numbers its answered calls from 0."""
    reason: str
    is_certain: bool = True
    """This is False if nothing speaks against the replies, but no audit covers them either."""


class Pipeline(Protocol):
    """A job's hired stages. Any thread may use it."""

    @property
    def job(self) -> Digest: ...

    @property
    def false_work(self) -> Sequence[FalseWork]:
        """The findings so far, the oldest first. They are complete once `close` returns."""

    def call(self, shard: int, data: bytes, units: int) -> Future[bytes]:
        """Send a call without waiting. A shard answers its calls in the order that they were made.

        The future raises `TaskError` if the stage rejects the call, which then has no effect and
        no cost, and `PipelineClosedError` if the job is over. It cannot be cancelled, and its
        callbacks must not block.
        """

    def wait_for_audits(self) -> None:
        """Return once the committee has judged every call that has been answered.

        `false_work` then holds all that their audits found.
        """

    def snapshot(self, shard: int) -> bytes | None:
        """Return the shard's last saved state, after `PipelineClosedError` and until `close`.

        If the budget ran out, that follows all the calls that were answered. It is None if the
        shard has only ever had a fresh state.
        """

    def close(self) -> "Summary":
        """Settle the job, and fail the calls that have no reply yet. It may be called again."""


class Marketplace(Protocol):
    """Where one pipeline is planned and then hired."""

    @property
    def store(self) -> BlobStore:
        """The store into which the plan's blobs are written."""

    def offered_memory(self) -> list[int]:
        """Return the memory of each miner online that could be hired, the largest first.

        Each is capped at what the verifiers can replay.
        """

    def open(self, plan: PipelinePlan) -> Pipeline:
        """Escrow the budget and hire the miners. Return once every stage has its blobs."""

    def close(self) -> None:
        """Delete the blobs of a plan that was never opened."""
