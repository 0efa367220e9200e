"""A poster stores each job in a folder, so that a later process can report on it or resume it."""

import fcntl
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import Literal, Self, TypeVar

from filelock import BaseFileLock, FileLock
from pydantic import ConfigDict

from market.base.errors import InputError, PeerError, TensorbidError
from market.base.files import WriteError, write_file, writing
from market.base.record import Digest, Record
from market.base.text import printable
from market.protocol.confirming import Claim
from market.protocol.lease import Contribution
from market.protocol.messages import HandOff, Terms
from market.protocol.spec import Spec
from market.protocol.training_rounds import Round
from market.protocol.wire import Traffic
from market.settings.network import Network
from node.poster.records.custody import Custody
from node.poster.records.mirror import MirroredFile
from node.system.home import Home

S = TypeVar("S", bound=Record)
UNKNOWN_KIND = "unknown"
_RUNNING_LOCK = "running.lock"
_RECORD, _PLAN, _PROGRESS, _JOURNAL = "job.json", "plan.json", "progress.json", "journal.jsonl"
_SHOWN_STDERR = 300


class DamagedJobError(TensorbidError):
    """A file that a job needs to carry on is lost. Its money can still be taken back."""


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
    """This is written before the escrow is opened. What only the scheduler needs is in the plan."""

    version: Literal[1, 2] = 2
    id: Digest
    name: str
    created: int
    network: Network
    terms: Terms
    spec: Spec
    max_cost: int
    out: str
    units: int = 0
    """All shards together take this many if nothing is redone. It is 0 if that is not known."""
    rounds: int = 0
    """Only a training job has rounds."""
    inputs: int = 0
    """Only a batch job has inputs."""
    hand_off: HandOff | None = None

    @property
    def payer(self) -> str:
        """The wallet that escrows the budget and gets the refunds."""
        return self.hand_off.sponsor if self.hand_off else self.terms.poster

    @property
    def is_stand_in(self) -> bool:
        """Whether it was made from the chain's terms, because the job's own record is lost."""
        return self.spec.kind == UNKNOWN_KIND

    @property
    def can_resume(self) -> bool:
        """Whether the kind has a scheduler. Any other job got its tasks from a caller's program."""
        return bool(self.spec.traits.scheduler)


class Glance(Record):
    """This is a checkpoint's loss on the first held-out rows, by which checkpoints are compared."""

    checkpoint: Digest
    loss: float


class Score(Record):
    round: int
    step: int
    metrics: dict[str, float]
    """These are on the first held-out rows, until the job's end scores a few rounds on all."""
    glance: Glance | None = None
    """Only a score that this machine computed has one."""
    is_kept: bool = False
    """Whether the job's output is this round's checkpoint."""


class Trained(Record):
    """This holds the step, training loss, learning rate and time at the end of one round."""

    step: int
    loss: float | None
    """This is the median of the losses that the round's updates state, if any does."""
    lr: float
    """The round's last step had this learning rate."""
    seconds: float
    """The job had trained for this long."""


class LeaseCounts(Record):
    tasks: int = 0
    audited: int = 0
    """A verifier has said that it made this many replays."""
    units: int = 0
    proved: int | None = None
    """A verifier has proved this many. It is None until they are asked, as the lease ends."""


class Failure(Record):
    """A batch job's program failed on this input."""

    input: str
    exit_code: int | None
    """This is None if the program was stopped."""
    reason: str
    stderr: str
    """Only the end of the stream is kept."""

    def __str__(self) -> str:
        last = printable(self.stderr.strip()[-_SHOWN_STDERR:], _SHOWN_STDERR)
        return f"On {self.input!r} the program {self.reason}{f': {last}' if last else '.'}"


class Progress(Record):
    version: Literal[1, 2] = 2
    state: JobState = JobState.OPEN
    error: str | None = None
    train_seconds: float = 0
    """This runs from the first assignment to the latest result, in a job of any kind."""
    leases: dict[Digest, LeaseCounts] = {}
    traffic: dict[str, Traffic] = {}
    """Each key is the address that received the bytes."""
    gas: dict[str, int] = {}
    """Each key is a transaction's hash."""

    model: str | None = None
    rounds_done: int = 0
    curve: tuple[Score, ...] = ()
    trained: Trained | None = None
    """This tells of the latest round."""

    inputs_done: int = 0
    inputs_failed: int = 0
    """These are also counted in `inputs_done`."""
    failures: tuple[Failure, ...] = ()
    """Only the first few are kept."""


class Stop(Record):
    """This says why a job's last process left it paused."""

    version: Literal[1] = 1
    reason: str
    cause: Literal["output", "damage", "other"]


class Heard(Record):
    """A poster last heard this from its job's coordinator. None of it has been checked."""

    version: Literal[1] = 1
    progress: Progress = Progress()
    trouble: str | None = "The coordinator has not confirmed that it holds the job."
    """This says why the job is not known to be running or over."""
    is_silent: bool = False
    kept_until: int | None = None
    is_copied: bool = False
    """Whether the poster's copy of the journal was whole when this was heard."""
    is_refused: bool = False
    """Whether the finished job's journal has been found false."""

    @property
    def state(self) -> JobState:
        is_paused = self.trouble or self.progress.state is JobState.PAUSED
        return JobState.PAUSED if is_paused else self.progress.state


class _JournalLine(Record):
    """These are the fields from which progress is counted, in the journal of any kind of job."""

    model_config = ConfigDict(extra="ignore")

    contributions: tuple[Contribution, ...] = ()
    group: int = 0
    contribution: Contribution | None = None
    second: Claim | None = None
    seconds: float = 0


@dataclass(frozen=True)
class JobFolder:
    path: Path
    stand_in: JobRecord | None = field(default=None, compare=False)
    """If the job's own record is lost, this one is made from what the chain knows."""

    @classmethod
    def find(cls, home: Home, name: str, besides: Iterable[Self] = ()) -> Self:
        """Return the job whose id starts with `name`, in `home` or among `besides`."""
        digits = name.strip().lower().removeprefix("0x")
        is_hex = re.fullmatch(r"[0-9a-f]{4,64}", digits)
        known = dict.fromkeys((*besides, *cls.all(home)))
        found = [f for f in known if is_hex and f.path.name.startswith("0x" + digits)]
        if len(found) != 1:
            problem = "Several jobs start with" if found else "There is no job"
            raise InputError(f"{problem} {name!r:.70}. `tensorbid job list` shows their ids.")
        return found[0]

    @classmethod
    def all(cls, home: Home) -> list[Self]:
        """Return the jobs that were stored whole, even if their files cannot be read any more."""
        folders = (cls(path) for path in sorted(home.jobs.glob("0x*")))
        return [each for each in folders if each._file(_RECORD).exists() or each.has_started()]

    @property
    def blobs(self) -> Path:
        return self.path / "blobs"

    @property
    def custody(self) -> Custody:
        return Custody(self.path / "coordinator")

    @property
    def is_held(self) -> bool:
        """Whether the job was handed off, and its poster has not taken it back."""
        return self.custody.path.is_dir()

    def write_heard(self, heard: Heard) -> None:
        write_file(self.custody.status, heard.encode(), durable=False)

    def heard(self) -> Heard:
        with suppress(OSError, PeerError):
            return Heard.decode(self.custody.status.read_bytes())
        return Heard()

    @property
    def cancel_flag(self) -> Path:
        return self.path / "cancel"

    @property
    def follows_network(self) -> Path:
        """This file exists if the job's RPC URL came from network.toml, and not from a flag."""
        return self.path / "follows-network"

    @property
    def is_closing(self) -> bool:
        """Whether the escrow may be closed by now, so that the job can never hire again."""
        return (self.path / "closing").exists()

    def mark_closing(self) -> None:
        self._touch(self.path / "closing")

    def request_cancel(self) -> None:
        if self.stand_in:
            self.write_record(self.stand_in)
        self._touch(self.cancel_flag)

    def withdraw_cancel(self) -> None:
        """Forget a request to cancel that no process has acted on."""
        if not self.is_running() and not self.is_closing:
            self.cancel_flag.unlink(missing_ok=True)

    def lock(self) -> BaseFileLock:
        """Return the lock that is held by the process that runs the job."""
        return FileLock(self.path / _RUNNING_LOCK, timeout=1)

    def is_running(self) -> bool:
        """Try the lock as a shared one, so that two callers do not mistake each other for a run."""
        try:
            with (self.path / _RUNNING_LOCK).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    def has_started(self) -> bool:
        return self._file(_PROGRESS).exists()

    def write_record(self, record: JobRecord) -> None:
        self._file(_RECORD).write([record])

    def record(self) -> JobRecord:
        return self._required(_RECORD, JobRecord, self.stand_in)

    def write_plan(self, plan: Record) -> None:
        self._file(_PLAN).write([plan])

    def plan(self, kind: type[S]) -> S:
        return self._required(_PLAN, kind)

    def write_progress(self, progress: Progress) -> None:
        self._file(_PROGRESS).write([progress])

    def progress(self) -> Progress:
        return self._file(_PROGRESS).read(Progress) or self._rebuilt_progress()

    def current_progress(self) -> Progress:
        """Return the progress, in which a job that is neither over nor running is paused."""
        if self.is_held:
            return (heard := self.heard()).progress.model_copy(update={"state": heard.state})
        # The lock comes first: a job that ends in between has by then stored its last state.
        is_running, progress = self.is_running(), self.progress()
        if is_running or progress.state.is_over:
            return progress
        return progress.model_copy(update={"state": JobState.PAUSED})

    def write_stop(self, stop: Stop | None) -> None:
        """Store why the job paused. That only explains the pause, so a failed write is ignored."""
        path = self.path / "stop.json"
        with suppress(OSError, WriteError):
            path.unlink(missing_ok=True)
            if stop:
                write_file(path, stop.encode(), durable=False)

    def stop(self) -> Stop | None:
        with suppress(OSError, PeerError):
            return Stop.decode((self.path / "stop.json").read_bytes())
        return None

    def append_to_journal(self, line: Record) -> None:
        self._file(_JOURNAL).append(line)

    def write_journal(self, lines: Iterable[Record]) -> None:
        self._file(_JOURNAL).write(lines, end=b"\n")

    def journal(self, kind: type[S]) -> list[S]:
        """Return the journal's lines, up to the first that is cut short or damaged."""
        return self._file(_JOURNAL).read_lines(kind)

    def journal_text(self) -> bytes:
        return self._file(_JOURNAL).read_bytes()

    def progress_text(self) -> bytes:
        return self._file(_PROGRESS).read_bytes()

    def rounds(self) -> list[Round]:
        return self.journal(Round)

    def _file(self, name: str) -> MirroredFile:
        return MirroredFile(self.path / name)

    def _touch(self, flag: Path) -> None:
        with writing(flag):
            flag.touch()

    def _required(self, name: str, kind: type[S], fallback: S | None = None) -> S:
        file = self._file(name)
        if (found := file.read(kind) or fallback) is None:
            raise DamagedJobError(f"{file.path} is missing or damaged, and so is its spare copy.")
        return found

    def _rebuilt_progress(self) -> Progress:
        """Count the progress again from the journal, which has no curve, gas or traffic."""
        if not (lines := self.journal(_JournalLine)):
            return Progress()
        # A batch job adds a line for each run and replay of a group, and the last one counts.
        groups = {line.group: line.contribution for line in lines if line.contribution}
        second_runs = (line.second.contribution for line in lines if line.second)
        results = chain(groups.values(), second_runs, *(line.contributions for line in lines))
        leases = {
            each.delivery.result.message.lease: LeaseCounts(
                tasks=each.delivery.number + 1, units=each.units
            )
            for each in sorted(results, key=lambda c: c.units)
        }
        rounds = sum(not line.contribution for line in lines)
        inputs = sum(each.delivery.order.task.units for each in groups.values())
        record = self.record()
        # The blobs are removed only once the money is back and the output is written.
        is_done = (rounds, inputs) == (record.rounds, record.inputs) and not self.blobs.exists()
        model = next(Path(record.out).glob("*model.safetensors"), None) if rounds else None
        return Progress(
            state=JobState.DONE if is_done else JobState.RUNNING,
            train_seconds=lines[-1].seconds,
            leases=leases,
            model=str(model) if model and is_done else None,
            rounds_done=rounds,
            inputs_done=inputs,
        )
