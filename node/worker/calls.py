"""A node and its worker exchange these messages, one line of JSON at a time.

Blobs do not cross the pipe. The node links a call's inputs into the worker's `in` folder, and takes
what the worker leaves in `out`. A live call and its reply pass through those folders too.
Before a call and during it, a line with only a number says how many threads it may use.
"""

from typing import Annotated, Literal

from pydantic import Field

from market.base.record import Digest, Record
from market.protocol.bound import Findings, Sizes
from market.protocol.rigs import Pace, Split
from market.protocol.task import Step, Task

MESSAGE_FILE = "message"
REPLY_FILE = "reply"
RANKS_USED = "ranks"
"""An answer's numbers have this key if a rig's ranks shared its task."""


class Ready(Record):
    arithmetic: str
    speed: int
    """The speed is in operations a second, with all the threads."""
    kernels: Annotated[str, Field(max_length=200)] = ""
    """This says what computes, for the operator. It changes no result."""
    threads: Annotated[int, Field(ge=1)] = 1
    gpu_memory: int | None = None
    """The worker's GPU has this many bytes."""


class Run(Record):
    action: Literal["run"] = "run"
    task: Task
    state: Digest | None
    takes_shortcuts: bool = True
    """If false, a run of calls is answered one by one, as its miner did."""


class Anticipate(Record):
    """Begin the task that will follow `task`, which left `state`."""

    action: Literal["anticipate"] = "anticipate"
    task: Task
    state: Digest


class Measure(Record):
    action: Literal["measure"] = "measure"
    task: Task


class Screen(Record):
    action: Literal["screen"] = "screen"
    output: Digest


class MeasureHarm(Record):
    action: Literal["trial"] = "trial"
    task: Task
    output: Digest


class Compare(Record):
    action: Literal["compare"] = "compare"
    output: Digest
    reference: Digest


class Derive(Record):
    action: Literal["derive"] = "derive"
    base: Digest
    steps: tuple[Step, ...]


class Pool(Record):
    action: Literal["pool"] = "pool"
    step: Step


class Review(Record):
    """A poster looks for updates that stand out in a round."""

    action: Literal["review"] = "review"
    tasks: tuple[Task, ...]
    updates: tuple[Digest, ...]
    earlier: Sizes | None
    is_strict: bool


class Evaluate(Record):
    """A poster scores or exports a checkpoint on its own worker."""

    action: Literal["glance", "score", "export"]
    checkpoint: Digest
    holdout: Digest


class Open(Record):
    action: Literal["open"] = "open"
    session: Digest
    state: Digest | None


class Ask(Record):
    """Answer a live call. Like `Save`, this produces no file if the worker has lost the session."""

    action: Literal["ask"] = "ask"
    session: Digest
    units: int


class Save(Record):
    action: Literal["save"] = "save"
    session: Digest


class Drop(Record):
    action: Literal["drop"] = "drop"
    session: Digest


Live = Open | Ask | Save | Drop
Action = (
    Run
    | Anticipate
    | Measure
    | Screen
    | MeasureHarm
    | Compare
    | Derive
    | Pool
    | Review
    | Evaluate
    | Live
)


class WorkerCall(Record):
    kind: str
    work: Digest
    action: Annotated[Action, Field(discriminator="action")]
    poster: str | None = None
    """The address of the job's poster chooses the process. None means the operator's own call."""
    memory: int | None = None
    """The call may use at most this many bytes, if that is less than the worker has."""


class Answer(Record):
    files: tuple[Annotated[str, Field(pattern=r"^\w[\w.-]{0,63}$")], ...] = ()
    numbers: dict[str, int | float] = {}
    secret: Annotated[Digest | None, Field(repr=False)] = None
    """A task's secret crosses the pipe, since every file becomes a blob."""
    findings: Findings | None = None
    rejected: str | None = None
    """This gives the reason if the inputs are at fault."""
    is_out_of_memory: bool = False
    damaged: Digest | None = None
    """The local copy of this blob does not match its digest."""


class RigPlace(Record):
    rank: int
    ranks: int
    neighbours: int
    """This many ranks compute on this host's CPU."""
    address: str
    """This is the IP address of the first rank's host."""
    backend: Literal["gloo", "nccl"]
    min_gain: float


class Introductions(Record):
    """Ranks exchange these through the node before they connect. The values are hexadecimal."""

    entries: dict[str, str]


class Formed(Ready):
    """A rig's first rank sends this in place of `Ready`. `speed` is that of the one rank alone."""

    pace: Pace

    def gains(self, split: Split, least: float) -> bool:
        return self.pace.speed_on(split) >= least * self.speed


class Launch(Record):
    """This says how a worker process is to run. The node passes it on the command line."""

    folder: str
    device: str
    threads: int
    """The worker starts this many, and each call uses as many as the node says."""
    sandbox: bool
    memory: int | None
    """This limit in bytes also bounds what a call writes, which was all in memory first."""
    seat: RigPlace | None = None
    heap_fill: int | None = None
    """If this is set, the C library fills memory from this byte as it allocates and frees it."""

    @property
    def uses_cuda(self) -> bool:
        return self.device.partition(":")[0] == "cuda"
