"""What a poster stores about a job, so that any later process can report on it or carry it on."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Literal, Self, TypeVar, cast

from filelock import BaseFileLock, FileLock, Timeout

from market.errors import InputError, PeerError, TensorbidError
from market.files import write_file
from market.lease import Delivery, Lease
from market.messages import Terms
from market.network import Network
from market.record import Digest, Record
from market.spec import Spec
from market.task import Recipe
from market.text import printable
from node.home import Home
from node.net.wire import Traffic

S = TypeVar("S", bound=Record)
_SHOWN_STDERR = 300


class JobState(StrEnum):
    OPEN = "open"
    RUNNING = "running"
    PAUSED = "paused"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_over(self) -> bool:
        return self in (JobState.DONE, JobState.FAILED, JobState.CANCELLED)


class JobRecord(Record):
    """Written once, before the escrow is opened. What only its driver needs is in its plan."""

    version: Literal[1] = 1
    id: Digest
    name: str
    created: int
    network: Network
    terms: Terms
    spec: Spec
    max_cost: int
    out: str
    rounds: int = 0
    """Of a training job."""
    inputs: int = 0
    """Of a batch job."""


class Contribution(Record):
    delivery: Delivery
    units: int
    """The lease's units up to and including this task."""

    @property
    def output(self) -> Digest:
        return self.delivery.result.message.output

    def is_false(self, closed: Mapping[Digest, Lease]) -> bool:
        """Whether its lease is among the `closed`, and the committee did not stand behind it."""
        lease = closed.get(self.delivery.result.message.lease)
        return lease is not None and self.units > lease.sound


class Round(Record):
    """One line of a training job's journal: a merge, and the signed results that went into it."""

    version: Literal[1] = 1
    recipe: Recipe
    contributions: tuple[Contribution, ...]
    seconds: float
    """Of training, from the job's first assignment to this merge."""

    @property
    def stops(self) -> list[int]:
        """How many steps each shard has taken by now."""
        tasks = (contribution.delivery.order.task for contribution in self.contributions)
        return [cast(int, task.parameters["start"]) + task.units for task in tasks]


class Score(Record):
    round: int
    step: int
    metrics: dict[str, float]


class LeaseCounts(Record):
    tasks: int = 0
    audited: int = 0
    units: int = 0


class Failure(Record):
    """An input on which a batch job's program failed."""

    input: str
    exit_code: int | None
    """None if the program was stopped."""
    reason: str
    stderr: str
    """Its end."""

    def __str__(self) -> str:
        last = printable(self.stderr.strip()[-_SHOWN_STDERR:], _SHOWN_STDERR)
        return f"On {self.input!r} the program {self.reason}{f': {last}' if last else '.'}"


class Progress(Record):
    version: Literal[1] = 1
    state: JobState = JobState.OPEN
    error: str | None = None
    train_seconds: float = 0
    """From the first assignment to the latest result, in a job of any kind."""
    leases: dict[Digest, LeaseCounts] = {}
    traffic: dict[str, Traffic] = {}
    """By the address that received it."""
    gas: dict[str, int] = {}
    """By transaction."""

    model: str | None = None
    rounds_done: int = 0
    curve: tuple[Score, ...] = ()

    inputs_done: int = 0
    inputs_failed: int = 0
    """Among those that are done."""
    failures: tuple[Failure, ...] = ()
    """The first few."""


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @classmethod
    def find(cls, home: Home, name: str) -> Self:
        """`name` is a job's id or the start of it."""
        digits = name.strip().lower().removeprefix("0x")
        is_hex = re.fullmatch(r"[0-9a-f]{4,64}", digits)
        found = [f for f in cls.all(home) if is_hex and f.path.name.startswith("0x" + digits)]
        if len(found) != 1:
            problem = "Several jobs start with" if found else "There is no job"
            raise InputError(f"{problem} {name!r:.70}. `tensorbid job list` shows their ids.")
        return found[0]

    @classmethod
    def all(cls, home: Home) -> list[Self]:
        return [cls(path.parent) for path in sorted(home.jobs.glob("0x*/job.json"))]

    @property
    def blobs(self) -> Path:
        return self.path / "blobs"

    @property
    def cancel_flag(self) -> Path:
        return self.path / "cancel"

    def lock(self) -> BaseFileLock:
        """Held by the process that runs the job."""
        return FileLock(self.path / "running.lock", timeout=1)

    def is_running(self) -> bool:
        try:
            with self.lock().acquire(blocking=False):
                return False
        except Timeout:
            return True

    def has_started(self) -> bool:
        return (self.path / "progress.json").exists()

    def write_record(self, record: JobRecord) -> None:
        # The network's RPC URL may hold an API key.
        write_file(self.path / "job.json", record.encode(), mode=0o600)

    def record(self) -> JobRecord:
        return self._decode(JobRecord, (self.path / "job.json").read_bytes())

    def write_plan(self, plan: Record) -> None:
        write_file(self.path / "plan.json", plan.encode())

    def plan(self, kind: type[S]) -> S:
        return self._decode(kind, (self.path / "plan.json").read_bytes())

    def write_progress(self, progress: Progress) -> None:
        write_file(self.path / "progress.json", progress.encode())

    def progress(self) -> Progress:
        path = self.path / "progress.json"
        return self._decode(Progress, path.read_bytes()) if path.exists() else Progress()

    def current_progress(self) -> Progress:
        """A job that is not over, and that no process runs, is paused."""
        # The lock comes first: a job that ends in between has by then stored its last state.
        is_running, progress = self.is_running(), self.progress()
        if is_running or progress.state.is_over:
            return progress
        return progress.model_copy(update={"state": JobState.PAUSED})

    def append_to_journal(self, line: Record) -> None:
        with self._journal.open("ab") as file:
            file.write(line.encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def write_journal(self, lines: Iterable[Record]) -> None:
        write_file(self._journal, b"".join(line.encode() + b"\n" for line in lines))

    def journal(self, kind: type[S]) -> list[S]:
        """A last line that a crash cut short is left out."""
        lines = self._journal.read_bytes().split(b"\n")[:-1] if self._journal.exists() else []
        return [self._decode(kind, line) for line in lines]

    def rounds(self) -> list[Round]:
        return self.journal(Round)

    @property
    def _journal(self) -> Path:
        return self.path / "journal.jsonl"

    def _decode(self, kind: type[S], data: bytes) -> S:
        try:
            return kind.decode(data)
        except PeerError as error:
            raise TensorbidError(
                f"Cannot read the job in {self.path} ({error}). If a newer Tensorbid wrote it, "
                "upgrade this one; else restore the folder from a backup."
            ) from None
