"""The one thing that is sold: a pure function from inputs and carried state to an output and state.

The auction, escrow, audit and transfer know only what is in this file. A kind of work plugs in by
implementing `Runner`.
"""

from typing import Annotated, Protocol

from pydantic import Field

from market.base.record import Digest, Record

MAX_UPCOMING = 64
Parameters = Annotated[dict[str, int | Digest | tuple[int, ...]], Field(max_length=16)]


class Step(Record):
    """One change to a blob, such as merging a round's updates (`parts`) into its weights."""

    parts: Annotated[tuple[Digest, ...], Field(max_length=1024)]
    parameters: Parameters


class Recipe(Record):
    """How whoever holds `base` can compute `target` and need not download it."""

    target: Digest
    base: Digest
    step: Step


class Task(Record):
    units: Annotated[int, Field(ge=1, lt=2**32)]
    """How much work this is. Pay is a price per unit."""
    inputs: Annotated[tuple[Digest, ...], Field(max_length=4096)]
    """Every blob that the task reads, beyond those that the job's spec lists for all tasks.

    The first is the one that its output changes, if there is such a one.
    """
    recipes: Annotated[tuple[Recipe, ...], Field(max_length=4)] = ()
    upcoming: Annotated[tuple[Digest, ...], Field(max_length=MAX_UPCOMING)] = ()
    """Blobs that the lease's next task will likely read, to fetch while this one computes."""
    parameters: Parameters


class Runner(Protocol):
    """Computes one job's tasks. It is built as `Runner(work, read_blob, device)`.

    `work` is the kind's own description of the job. It and all arguments come from strangers:
    whatever is wrong with them raises `TaskError`. A runner may cache, but each answer depends on
    the arguments alone.
    """

    @property
    def inputs(self) -> tuple[Digest, ...]:
        """Blobs that it may cache. Every call must bring them, so that a cache changes nothing."""

    def effort(self, task: Task) -> int:
        """The cost of one unit of `task` in floating-point operations, the same on any machine."""

    def run(self, task: Task, state: bytes | None) -> tuple[bytes, bytes]:
        """Do exactly `task.units` of work. Returns the output and the next carried state."""

    def screen(self, output: bytes) -> tuple[float, ...]:
        """Cheaply reject an output that no honest run could have given.

        Returns measures of its size, which are alike for honest tasks of one job and length. A
        kind whose honest outputs vary in size returns none.
        """

    def distance(self, output: bytes, reference: bytes) -> float:
        """How far apart two outputs of one task are, relative to the size of `reference`."""


class Improver(Runner, Protocol):
    """A kind whose outputs change a base that later tasks read."""

    def harm(self, task: Task, output: bytes) -> float:
        """The factor by which `output` worsens what `task` started from, on the probe's data."""

    def derive(self, base: bytes, steps: tuple[Step, ...]) -> bytes:
        """Apply `steps` to `base`, giving the same bytes on any hardware."""

    def pool(self, step: Step) -> bytes:
        """One part that can stand for all of a step's, the same on any hardware."""


class Session(Protocol):
    """A carried state that is loaded, and answers calls as they come.

    It is only ever a cache. Whatever it has answered before, one that is opened from its `state`
    in another process must give the same bits, or an honest miner would be slashed.
    """

    def answer(self, call: bytes, most_units: int) -> tuple[bytes, int]:
        """The reply, and the units that the call is worth.

        A call that is worth over `most_units` raises `TaskError` before it runs. After any error,
        the session is thrown away.
        """

    def state(self) -> bytes: ...


class LiveRunner(Protocol):
    """A kind whose task is a run of calls. It is built as `LiveRunner(work, read_blob, device)`.

    `RunOfCalls` makes a `Runner` of it. Only a session may cache a blob that is not in `inputs`.
    """

    @property
    def inputs(self) -> tuple[Digest, ...]:
        """As for a `Runner`."""

    def effort(self, task: Task) -> int:
        """As for a `Runner`."""

    def open(self, state: bytes | None) -> Session: ...
