"""A batch job's output folder: a file for each input, and a signed record that vouches for them."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from eth_account.signers.local import LocalAccount
from pydantic import ConfigDict, Field

from market.base.blobs import digest_of
from market.base.errors import InputError, PeerError
from market.base.files import write_file
from market.base.record import Digest, Record
from market.compute.batch.groups import Outcome, pack_outcomes, unpack_outcomes
from market.compute.batch.work import ContainerWork, Work, read_work
from market.protocol.lease import Contribution
from node.blobs.store import BlobStore
from node.poster.batch.plan import FAILURES, OWN_FOLDER, RECORD, BatchPlan, Finished
from node.poster.records.folder import Failure, JobRecord
from node.poster.records.sealing import JobHistory, Sealed, seal_history

_LIMITS = {"fuel": "fuel", "time": "seconds", "memory": "memory", "output": "output"}
"""This maps each reason for stopping a program to the key of [task] that sets the limit."""


class RecordedGroup(Record):
    """The fields that version 1 lacks are left out where they are unset, so its seals hold."""

    version: Literal[1, 2] = 2
    group: int
    contribution: Contribution
    rest: bytes
    """The task's output without what the files hold: exit codes, stderr and fuel."""
    second: Contribution | None = Field(default=None, exclude_if=lambda second: second is None)
    """Another miner's result that agrees."""
    second_rest: bytes = Field(default=b"", exclude_if=lambda rest: not rest)
    """That result's `rest`, if a container's stderr made it differ."""
    is_replayed: bool = Field(default=False, exclude_if=lambda is_replayed: not is_replayed)
    """Whether a threshold of verifiers told the poster that their replays had passed it."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class BatchHistory(JobHistory):
    work: str
    plan: BatchPlan
    entries: tuple[RecordedGroup, ...]


@dataclass(frozen=True)
class VerifiedBatch:
    job: Digest
    poster: str
    inputs: int
    inputs_done: int
    inputs_failed: int
    miners: dict[str, int]
    """How many inputs each miner signed for, not counting second runs."""
    inputs_confirmed: int
    """A second miner signed for this many of the inputs that are done."""
    inputs_replayed: int
    """By the poster's word, the verifiers replayed this many of the others."""

    def __str__(self) -> str:
        return (
            f"The {self.inputs_done - self.inputs_failed} outputs are those that "
            f"{len(self.miners)} miners signed for job {self.job[:10]} of {self.poster}. Of its "
            f"{self.inputs} inputs, {self.inputs_failed} failed and "
            f"{self.inputs - self.inputs_done} were not run. A second miner signed for "
            f"{self.inputs_confirmed}, and the poster says that verifiers replayed "
            f"{self.inputs_replayed} others."
        )


@dataclass(frozen=True)
class OutputFolder:
    """Writes a job's outputs and its record. Every method blocks."""

    path: Path
    plan: BatchPlan
    work: Work
    store: BlobStore

    def write(self, group: int, output: Digest) -> list[Failure]:
        """Write a group's outputs. A failed input gets no file, since its output may be partial."""
        if not (self.path / OWN_FOLDER).exists():
            write_file(self.path / FAILURES, b"")
        failures = []
        for name, outcome in zip(self.plan.names_in(group), self._read(group, output), strict=True):
            if outcome.failure:
                failures.append(describe_failure(name, outcome, self.work))
            elif not _holds(self.path / name, outcome.stdout):
                write_file(self.path / name, outcome.stdout)
        return failures

    def remove(self, group: int) -> None:
        for name in self.plan.names_in(group):
            (self.path / name).unlink(missing_ok=True)

    def finish(
        self, record: JobRecord, lines: list[Finished], failures: list[Failure], key: LocalAccount
    ) -> Path:
        """Write the failures and the signed record, and return the folder that holds them."""
        by_name = sorted(failures, key=lambda failure: failure.input)
        write_file(self.path / FAILURES, b"".join(each.encode() + b"\n" for each in by_name))
        history = BatchHistory(
            **JobHistory.fields_of(record),
            work=self.store.read(record.spec.work).decode(),
            plan=self.plan,
            entries=tuple(map(self._entry, lines)),
        )
        write_file(self.path / RECORD, seal_history(history, key))
        return self.path / OWN_FOLDER

    def _entry(self, line: Finished) -> RecordedGroup:
        first, second = line.contribution, line.second.contribution if line.second else None
        others = (
            self._read(line.group, second.output)
            if second and second.output != first.output
            else None
        )
        return RecordedGroup(
            group=line.group,
            contribution=first,
            rest=_without_files(self._read(line.group, first.output)),
            second=second,
            second_rest=_without_files(others) if others else b"",
            is_replayed=line.is_replayed,
        )

    def _read(self, group: int, output: Digest) -> list[Outcome]:
        units = len(self.plan.groups[group].inputs)
        return unpack_outcomes(self.store.read(output), self.work, units)


def answer_in(output: bytes, work: Work, units: int) -> Digest:
    """Return the digest of what an honest run must repeat. A container's stderr need not."""
    if isinstance(work, ContainerWork):
        outcomes = unpack_outcomes(output, work, units)
        output = pack_outcomes([replace(outcome, stderr=b"") for outcome in outcomes])
    return digest_of(output)


def describe_failure(name: str, outcome: Outcome, work: Work) -> Failure:
    key = _LIMITS.get(outcome.stop or "", "")
    limit = f" (task.{key} is {getattr(work, key):,})" if hasattr(work, key) else ""
    return Failure(
        input=os.fsencode(name).decode(errors="backslashreplace"),
        exit_code=outcome.exit_code,
        reason=f"{outcome.failure}{limit}",
        stderr=outcome.stderr.decode(errors="replace"),
    )


def read_failures(out: Path) -> list[Failure]:
    return [Failure.decode(line) for line in (out / FAILURES).read_bytes().splitlines()]


def validate_vacant(out: Path, names: Sequence[str]) -> None:
    """Raise if a name is taken, so that no file is overwritten and no existing link is followed."""
    for name in sorted({OWN_FOLDER, *(name.partition("/")[0] for name in names)}):
        if os.path.lexists(out / name):
            held = "a job's output" if name == OWN_FOLDER else repr(name)
            raise InputError(f"{out} already holds {held}. Choose another folder with --out.")


def verify_batch(out: Path) -> VerifiedBatch:
    """Check that each file is what a miner signed as its input's output. No task is replayed."""
    history = Sealed[BatchHistory].decode((out / RECORD).read_bytes()).opened()
    plan, blob = history.plan, history.work.encode()
    listed = sorted(index for group in plan.groups for index in group.inputs)
    groups = {entry.group for entry in history.entries if 0 <= entry.group < len(plan.groups)}
    is_whole = listed == list(range(len(set(plan.names)))) and len(groups) == len(history.entries)
    if not is_whole or digest_of(blob) != history.spec.work:
        raise PeerError("the record does not fit the job")
    work, miners, counts = read_work(history.spec.kind, blob), Counter[str](), Counter[str]()
    for entry in history.entries:
        names = plan.names_in(entry.group)
        rest = unpack_outcomes(entry.rest, work, len(names))
        files = [
            b"" if o.failure else (out / n).read_bytes() for n, o in zip(names, rest, strict=True)
        ]
        check = partial(_check_result, history, work, entry.group, files)
        miner, answer = check(entry.contribution, entry.rest)
        if entry.second:
            other, same = check(entry.second, entry.second_rest or entry.rest)
            if other == miner or same != answer:
                raise PeerError(f"the second result for {names[0]!r} does not confirm the first")
        elif not (entry.is_replayed or plan.confirm == "sample"):
            raise PeerError(f"nothing confirms the output for {names[0]!r}")
        miners[miner] += len(names)
        counts["failed"] += sum(bool(outcome.failure) for outcome in rest)
        counts["confirmed"] += len(names) * bool(entry.second)
        counts["replayed"] += len(names) * entry.is_replayed
    return VerifiedBatch(
        job=history.job,
        poster=history.terms.poster,
        inputs=len(plan.names),
        inputs_done=miners.total(),
        inputs_failed=counts["failed"],
        miners=dict(miners),
        inputs_confirmed=counts["confirmed"],
        inputs_replayed=counts["replayed"],
    )


def _check_result(
    history: BatchHistory,
    work: Work,
    group: int,
    files: Sequence[bytes],
    result: Contribution,
    rest: bytes,
) -> tuple[str, Digest]:
    """Return a result's miner and answer, if it is for this group and its output is these files."""
    names = history.plan.names_in(group)
    if result.delivery.order.task.inputs != (history.plan.groups[group].blob,):
        raise PeerError(f"the output for {names[0]!r} is another input's")
    pairs = zip(unpack_outcomes(rest, work, len(names)), files, strict=True)
    output = pack_outcomes([o if o.failure else replace(o, stdout=file) for o, file in pairs])
    if digest_of(output) != result.output:
        others = f" or one of the {len(names) - 1} in its group" if names[1:] else ""
        raise PeerError(f"{names[0]!r}{others} has been changed")
    return history.signer_of(result.delivery), answer_in(output, work, len(names))


def _without_files(outcomes: Sequence[Outcome]) -> bytes:
    return pack_outcomes([each if each.failure else replace(each, stdout=b"") for each in outcomes])


def _holds(path: Path, data: bytes) -> bool:
    with suppress(OSError):
        return path.read_bytes() == data
    return False
