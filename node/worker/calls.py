"""A node and its worker exchange these messages, one line of JSON at a time.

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
    """This names everything that determines the bits of the worker's results."""
    speed: int
    """The speed is in operations a second."""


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
    """A poster scores or exports a checkpoint on its own worker."""

    action: Literal["glance", "score", "export"]
    checkpoint: Digest
    holdout: Digest


class Open(Record):
    action: Literal["open"] = "open"
    session: Digest
    state: Digest | None


class Ask(Record):
    """Neither this nor `Save` produces a file if the worker has lost the session."""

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
    """The address of the job's poster chooses the process. None means the operator's own call."""
    memory: int | None = None
    """The call may use at most this many bytes, if that is less than the worker has."""


class Answer(Record):
    files: tuple[Annotated[str, Field(pattern=r"^\w[\w.-]{0,63}$")], ...] = ()
    numbers: dict[str, int | float] = {}
    rejected: str | None = None
    """This gives the reason if the inputs are at fault."""
    is_out_of_memory: bool = False
    damaged: Digest | None = None
    """The local copy of this blob does not match its digest."""
