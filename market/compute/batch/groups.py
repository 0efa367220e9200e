"""A task is a group of inputs, and its output holds an outcome for each.

Both blobs are `framed`, with a header of sizes. Names stay with the poster. No state is carried.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Annotated, Literal

from pydantic import Field

from market.base.blobs import CHUNK_BYTES
from market.base.errors import TaskError
from market.base.framing import framed, unframed
from market.base.record import Digest, Record
from market.compute.batch.work import STDERR_BYTES, WasmWork, Work
from market.protocol.task import Task

MAX_GROUP = 1024
PROBE = Task(units=1, inputs=(), parameters={})
"""The probe loads the program and runs it on an empty input. The program may fail on that."""

Stop = Literal["fuel", "time", "memory", "output", "stack", "abort", "access", "arithmetic", "call"]
_REASONS: dict[Stop, str] = {
    "fuel": "ran out of fuel",
    "time": "ran out of time",
    "memory": "ran out of memory",
    "output": "wrote more than its limit of output",
    "stack": "nested its calls too deeply",
    "abort": "aborted",
    "access": "reached outside its memory",
    "arithmetic": "divided by zero or overflowed an integer",
    "call": "called a function that is not there",
}
_BY_AN_ENGINE = ("time", "memory", "output")

Size = Annotated[int, Field(ge=0, lt=2**63)]


@dataclass(frozen=True)
class Outcome:
    """This is what a program did with one input."""

    exit_code: int | None
    """This is None if the program was stopped."""
    stdout: bytes = b""
    stderr: bytes = b""
    """Only the last `STDERR_BYTES` are kept."""
    stop: Stop | None = None
    fuel: int = 0
    """A WebAssembly program that exited used this much fuel."""
    secret: bytes = field(default=b"", compare=False, repr=False)
    """This hashes the memory that such a program left. It is no part of the task's output."""

    @property
    def failure(self) -> str | None:
        """These words complete "the program ...". They are None if the program succeeded."""
        if self.stop:
            return _REASONS[self.stop]
        return f"exited with code {self.exit_code}" if self.exit_code else None


class _Inputs(Record):
    version: Literal[1] = 1
    sizes: Annotated[tuple[Size, ...], Field(min_length=1, max_length=MAX_GROUP)]


class _Ending(Record):
    end: Annotated[int, Field(ge=0, lt=2**32)] | Stop
    stdout: Size
    stderr: Annotated[int, Field(ge=0, le=STDERR_BYTES)]
    fuel: Size


class _Outcomes(Record):
    version: Literal[1] = 1
    endings: Annotated[tuple[_Ending, ...], Field(max_length=MAX_GROUP)]


def group_task(group: Digest, units: int, upcoming: Sequence[Digest] = ()) -> Task:
    """Return the task for `group`, the blob that `pack_inputs` made of `units` inputs."""
    return Task(units=units, inputs=(group,), upcoming=tuple(upcoming), parameters={})


def pack_inputs(inputs: Sequence[bytes]) -> bytes:
    return framed(_Inputs(sizes=tuple(map(len, inputs))), inputs)


def unpack_inputs(blob: bytes, units: int) -> list[bytes]:
    header, body = unframed(_Inputs, blob, CHUNK_BYTES)
    if len(header.sizes) != units:
        raise TaskError(f"the task has {len(header.sizes)} inputs and pays for {units}")
    return _cut(body, header.sizes)


def pack_outcomes(outcomes: Sequence[Outcome]) -> bytes:
    endings = tuple(
        _Ending(
            end=each.stop or each.exit_code or 0,
            stdout=len(each.stdout),
            stderr=len(each.stderr),
            fuel=each.fuel,
        )
        for each in outcomes
    )
    streams = (stream for each in outcomes for stream in (each.stdout, each.stderr))
    return framed(_Outcomes(endings=endings), streams)


def count_outcomes(blob: bytes) -> int:
    return len(unframed(_Outcomes, blob, CHUNK_BYTES)[0].endings)


def validate_outcomes(start: bytes, size: int, work: Work, units: int) -> None:
    """Raise `TaskError` if no honest run of `units` inputs could have given this output blob.

    The blob has `size` bytes, and `start` holds at least its first chunk.
    """
    header, body = unframed(_Outcomes, start, CHUNK_BYTES)
    if len(header.endings) != units:
        raise TaskError(f"the output answers {len(header.endings)} inputs, not {units}")
    if any(ending.stdout > work.output for ending in header.endings):
        raise TaskError("an output is over the job's limit")
    if not all(_is_possible(ending, work) for ending in header.endings):
        raise TaskError("the output tells of an ending that this job's program cannot have")
    if sum(each.stdout + each.stderr for each in header.endings) != size - len(start) + len(body):
        raise TaskError("the output is not as long as its header says")


def unpack_outcomes(blob: bytes, work: Work, units: int) -> list[Outcome]:
    validate_outcomes(blob, len(blob), work, units)
    header, body = unframed(_Outcomes, blob, CHUNK_BYTES)
    streams = _cut(body, [size for each in header.endings for size in (each.stdout, each.stderr)])
    return [
        Outcome(each.end, stdout, stderr, fuel=each.fuel)
        if isinstance(each.end, int)
        else Outcome(None, stdout, stderr, stop=each.end)
        for each, stdout, stderr in zip(header.endings, streams[::2], streams[1::2], strict=True)
    ]


def _is_possible(ending: _Ending, work: Work) -> bool:
    if isinstance(ending.end, int):
        return ending.fuel <= (work.fuel if isinstance(work, WasmWork) else 0)
    is_known = ending.end != "time" if isinstance(work, WasmWork) else ending.end in _BY_AN_ENGINE
    return is_known and not ending.stdout and not ending.fuel


def _cut(body: memoryview, sizes: Sequence[int]) -> list[bytes]:
    if sum(sizes) != len(body):
        raise TaskError("the blob is not as long as its header says")
    return [bytes(body[start:end]) for start, end in pairwise(accumulate(sizes, initial=0))]
