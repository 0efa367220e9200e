"""What a node and its worker say to each other, one line of JSON at a time.

Blobs do not cross the pipe. The node links a call's inputs into the worker's `in` folder, and takes
what the worker leaves in `out`. A live call and its reply pass through those folders too.
"""

from typing import Annotated, Literal

from pydantic import Field

from market.base.record import Digest, Record
from market.protocol.task import Step, Task

MESSAGE_FILE = "message"
REPLY_FILE = "reply"


class Ready(Record):
    arithmetic: str
    """Names what fixes the bits of this worker's results."""
    speed: int
    """Operations a second."""


class Run(Record):
    action: Literal["run"] = "run"
    task: Task
    state: Digest | None


class Measure(Record):
    action: Literal["measure"] = "measure"
    task: Task


class Screen(Record):
    action: Literal["screen"] = "screen"
    output: Digest


class Trial(Record):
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


class Evaluate(Record):
    """A poster's own look at a checkpoint."""

    action: Literal["glance", "score", "export"]
    checkpoint: Digest
    holdout: Digest


class Open(Record):
    action: Literal["open"] = "open"
    session: Digest
    state: Digest | None


class Ask(Record):
    """It gives no file if the worker has lost the session, and neither does `Save`."""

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
Action = Run | Measure | Screen | Trial | Compare | Derive | Pool | Evaluate | Live


class WorkerCall(Record):
    kind: str
    work: Digest
    action: Annotated[Action, Field(discriminator="action")]
    poster: str | None = None
    """The address of the job's poster, which chooses the process. None is the operator's own."""
    memory: int | None = None
    """The most bytes that this call may use, if that is less than the worker has."""


class Answer(Record):
    files: tuple[Annotated[str, Field(pattern=r"^\w[\w.-]{0,63}$")], ...] = ()
    numbers: dict[str, int | float] = {}
    rejected: str | None = None
    """The inputs are at fault."""
    is_out_of_memory: bool = False
    damaged: Digest | None = None
    """This machine's copy of a blob does not match its digest."""
