"""A batch job's work blob names its program, and the most that one input may use.

A unit is one input, and is priced as if it used all that it may.
"""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from market.base.errors import TaskError
from market.base.framing import decode_record
from market.base.record import Digest, Record
from market.protocol.kinds import CONTAINER, REGISTRY, WASM
from market.settings import limits

MAX_WORK_BYTES = 256 << 10
MAX_MODULE_BYTES = 32 << 20
START_SECONDS = 10
"""An engine may take this long to start a container."""
STDERR_BYTES = 4096
"""This much of the end of a program's stderr is kept."""


_OPERATIONS_A_SECOND = 2 * 10**10
"""A core is paid for this many operations in a second of training."""
_OPERATIONS_A_FUEL = 5
_FUEL_TO_START = 2 * 10**6
_SLOWEST_FUEL_A_SECOND = 2 * 10**8
_SECONDS_TO_START = 1
_RUNNER_BYTES = 256 << 20
_COPIES = 3

Variable = Annotated[str, Field(max_length=8192, pattern=r"^[A-Za-z_][A-Za-z0-9_.]*=[^\x00]*$")]


class _Work(Record):
    version: Literal[1] = 1
    output: Annotated[int, Field(ge=1, le=limits.MAX_OUTPUT_BYTES)] = 1 << 20
    """A program may write this many bytes to stdout, and as many to stderr."""
    environment: Annotated[tuple[Variable, ...], Field(max_length=256)] = ()
    """Each variable is written as NAME=value."""

    @classmethod
    def read(cls, blob: bytes) -> Self:
        if len(blob) > MAX_WORK_BYTES:
            raise TaskError(f"the job's description is over {MAX_WORK_BYTES:,} bytes")
        return decode_record(cls, blob)

    def largest_output(self, units: int) -> int:
        """Return the most bytes in the output of a task with `units` inputs."""
        return 64 + units * (self.output + STDERR_BYTES + 256)


class WasmWork(_Work):
    kind: ClassVar[str] = WASM
    meter: ClassVar[str] = "fuel"
    needs: ClassVar[tuple[str, ...]] = ()

    module: Digest
    arguments: limits.Words = ()
    """These follow the program's name."""
    memory: Annotated[int, Field(ge=1 << 16, le=limits.MAX_WASM_MEMORY)] = 256 << 20
    fuel: Annotated[int, Field(ge=1, le=limits.MAX_FUEL)] = 10**10
    """An instruction uses about one unit of fuel."""
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0

    @property
    def inputs(self) -> tuple[Digest, ...]:
        return (self.module,)

    @property
    def effort(self) -> int:
        return (self.fuel + _FUEL_TO_START) * _OPERATIONS_A_FUEL

    @property
    def longest_seconds(self) -> float:
        """One input may take this long on a slow machine."""
        return (self.fuel + _FUEL_TO_START) / _SLOWEST_FUEL_A_SECOND


class ContainerWork(_Work):
    kind: ClassVar[str] = CONTAINER
    meter: ClassVar[str] = "seconds"

    image: Annotated[str, Field(max_length=400, pattern=limits.IMAGE_NAME)] | None = None
    files: Digest | None = None
    """This replaces `image` with the blob that the poster made of an image archive."""
    command: limits.Words = ()
    """This is the program and its arguments. If it is empty, a named image runs its own."""
    directory: Annotated[str, Field(max_length=1024, pattern=r"^/[^\x00]*$")] | None = None
    machine: Literal["amd64", "arm64"] = "amd64"
    memory: Annotated[int, Field(ge=limits.LEAST_CONTAINER_MEMORY, lt=2**48)] = 256 << 20
    seconds: Annotated[int, Field(ge=1, le=limits.MAX_SECONDS)] = 10
    processes: Annotated[int, Field(ge=1, le=limits.MAX_PROCESSES)] = 64

    @model_validator(mode="after")
    def _one_program(self) -> Self:
        if (self.image is None) == (self.files is None):
            raise ValueError("it needs either an image's name or its files")
        if self.command[:1] == ("",) or (self.files and not self.command):
            raise ValueError("it has no command")
        return self

    @property
    def needs(self) -> tuple[str, ...]:
        """A node must offer these to run the job. They go into `Spec.needs`."""
        return (self.machine, REGISTRY) if self.image else (self.machine,)

    @property
    def inputs(self) -> tuple[Digest, ...]:
        return (self.files,) if self.files else ()

    @property
    def effort(self) -> int:
        return (self.seconds + _SECONDS_TO_START) * _OPERATIONS_A_SECOND

    @property
    def longest_seconds(self) -> float:
        return self.seconds + START_SECONDS


Work = WasmWork | ContainerWork


def read_work(kind: str, blob: bytes) -> Work:
    return WasmWork.read(blob) if kind == WASM else ContainerWork.read(blob)


def memory_needed(work: Work, units: int, input_bytes: int) -> int:
    """Return `Spec.memory` for tasks of at most `units` inputs and `input_bytes` in all."""
    return work.memory + _RUNNER_BYTES + _COPIES * (input_bytes + work.largest_output(units))
