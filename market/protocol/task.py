"""Defines the one thing that is sold: a pure function from inputs and state to output and state.

The auction, escrow, audit and transfer know only what is in this file. A kind of work plugs in by
implementing `Runner`.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, Protocol, runtime_checkable

from pydantic import Field

from market.base.record import Digest, Record

MAX_UPCOMING = 64
UPGRADE = "upgrade"
"""This parameter says how many of a task's last inputs are the pieces of its program.

Only a training job of version 1 has it. Its signed spec can name no program, nor a larger blob.
"""
ANTICIPATES = "anticipates"
"""After a task with this parameter, the runner can begin the next one before that is assigned."""
Parameters = Annotated[dict[str, int | Digest | tuple[int, ...]], Field(max_length=16)]


class Step(Record):
    """A step is one change to a blob, such as merging a round's updates (`parts`) into weights."""

    parts: Annotated[tuple[Digest, ...], Field(max_length=1024)]
    parameters: Parameters


class Recipe(Record):
    """A recipe lets whoever holds `base` compute `target` instead of downloading it."""

    target: Digest
    base: Digest
    step: Step


class Task(Record):
    units: Annotated[int, Field(ge=1, lt=2**32)]
    """The task is this much work. Pay is a price per unit."""
    inputs: Annotated[tuple[Digest, ...], Field(max_length=4096)]
    """The task reads these blobs, beyond those that the job's spec lists for all tasks.

    The first is the one that its output changes, if there is such a one.
    """
    recipes: Annotated[tuple[Recipe, ...], Field(max_length=4)] = ()
    upcoming: Annotated[tuple[Digest, ...], Field(max_length=MAX_UPCOMING)] = ()
    """The lease's next task will likely read these blobs, so they are fetched in advance."""
    parameters: Parameters


class Finished(NamedTuple):
    output: bytes
    state: bytes
    secret: bytes
    """These 32 bytes hash by-products of the work, which its inputs, output and states hide.

    Knowing them shows that one did the work, so they are never stored, served or logged. They must
    repeat bit for bit, as the output does.
    """


class Computed(NamedTuple):
    """This is a `Finished` task, once its output and its carried state are in the store."""

    output: Digest
    state: Digest
    secret: Digest


class Runner(Protocol):
    """A runner computes one job's tasks. It is built as `Runner(work, read_blob, device)`.

    `work` is the kind's own description of the job. It and all arguments come from strangers:
    whatever is wrong with them raises `TaskError`. A runner may cache, but each answer depends on
    the arguments alone. A kind whose outputs change a base that later tasks read also has `harm`,
    `derive` and `pool`, of which the last two give the same bytes on any hardware. It may have
    `anticipate`, which only fills a cache.
    """

    @property
    def inputs(self) -> tuple[Digest, ...]:
        """Return the blobs that it may cache. Every call brings them, so a cache alters nothing."""

    def effort(self, task: Task) -> int:
        """Return the floating-point operations in one unit of `task`, the same on any machine."""

    def run(self, task: Task, state: bytes | None) -> Finished:
        """Do exactly `task.units` of work, from the carried `state`."""

    def screen(self, output: bytes) -> tuple[float, ...]:
        """Cheaply reject an output that no honest run could have given.

        Return measures of its size, which are alike for honest tasks of one job and length. A
        kind whose honest outputs vary in size returns none.
        """

    def distance(self, output: bytes, reference: bytes) -> float:
        """Return how far apart two outputs of one task are, relative to the size of `reference`."""


class Session(Protocol):
    """A session is a carried state that is loaded, and answers calls as they come.

    It is only ever a cache. Whatever it has answered before, one that is opened from its `state`
    in another process must give the same bits, or an honest miner would be slashed.
    """

    def answer(self, call: bytes, most_units: int) -> tuple[bytes, int]:
        """Return the reply, and the units that the call is worth.

        A call that is worth over `most_units` raises `TaskError` before it runs. After any error,
        the session is thrown away.
        """

    def state(self) -> bytes: ...


@runtime_checkable
class Foreseeing(Protocol):
    """Such a session answers faster if it knows what will be asked, as it does in a replay."""

    def foresee(self, calls: Sequence[bytes]) -> None:
        """Note the calls that follow the one in hand. Each is taken out before it is asked."""


class LiveRunner(Protocol):
    """A live runner serves a kind whose task is a run of calls. It is built as a `Runner` is.

    `RunOfCalls` makes a `Runner` of it. Only a session may cache a blob that is not in `inputs`.
    """

    @property
    def inputs(self) -> tuple[Digest, ...]: ...
    def effort(self, task: Task) -> int: ...
    def open(self, state: bytes | None) -> Session: ...
