"""A batch job's output folder: a file for each input, and a signed record that vouches for them."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from eth_account.signers.local import LocalAccount
from pydantic import ConfigDict

from market.base.blobs import digest_of
from market.base.errors import InputError, PeerError
from market.base.files import write_file
from market.base.record import Digest
from market.compute.batch.groups import Outcome, pack_outcomes, unpack_outcomes
from market.compute.batch.work import Work, read_work
from node.blobs.store import BlobStore
from node.poster.batch.plan import FAILURES, OWN_FOLDER, RECORD, BatchPlan, Finished
from node.poster.records.folder import Failure, JobRecord
from node.poster.records.sealing import JobHistory, Sealed, seal_history

_LIMITS = {"fuel": "fuel", "time": "seconds", "memory": "memory", "output": "output"}
"""This maps each reason for stopping a program to the key of [task] that sets the limit."""


class RecordedGroup(Finished):
    rest: bytes
    """The task's output without what the files hold: exit codes, stderr and fuel."""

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
    """How many inputs each miner signed for."""

    def __str__(self) -> str:
        return (
            f"The {self.inputs_done - self.inputs_failed} outputs are those that "
            f"{len(self.miners)} miners signed for job {self.job[:10]} of {self.poster}. Of its "
            f"{self.inputs} inputs, {self.inputs_failed} failed and "
            f"{self.inputs - self.inputs_done} were not run."
        )


@dataclass(frozen=True)
class OutputFolder:
    """Writes a job's outputs and its record. Every method blocks."""

    path: Path
    plan: BatchPlan
    work: Work
    store: BlobStore

    def write(self, line: Finished) -> list[Failure]:
        """Write a group's outputs. A failed input gets no file, since its output may be partial."""
        if not (self.path / OWN_FOLDER).exists():
            write_file(self.path / FAILURES, b"")
        failures = []
        for name, outcome in zip(self.plan.names_in(line.group), self._read(line), strict=True):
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
        entries = (
            RecordedGroup(**dict(line), rest=_without_files(self._read(line))) for line in lines
        )
        history = BatchHistory(
            **JobHistory.fields_of(record),
            work=self.store.read(record.spec.work).decode(),
            plan=self.plan,
            entries=tuple(entries),
        )
        write_file(self.path / RECORD, seal_history(history, key))
        return self.path / OWN_FOLDER

    def _read(self, line: Finished) -> list[Outcome]:
        units = len(self.plan.groups[line.group].inputs)
        return unpack_outcomes(self.store.read(line.contribution.output), self.work, units)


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
    work, miners, failed = read_work(history.spec.kind, blob), Counter[str](), 0
    for entry in history.entries:
        names, delivery = plan.names_in(entry.group), entry.contribution.delivery
        if delivery.order.task.inputs != (plan.groups[entry.group].blob,):
            raise PeerError(f"the output for {names[0]!r} is another input's")
        rest = unpack_outcomes(entry.rest, work, len(names))
        outcomes = [
            each if each.failure else replace(each, stdout=(out / name).read_bytes())
            for name, each in zip(names, rest, strict=True)
        ]
        if digest_of(pack_outcomes(outcomes)) != entry.contribution.output:
            others = f" or one of the {len(names) - 1} in its group" if names[1:] else ""
            raise PeerError(f"{names[0]!r}{others} has been changed")
        miners[history.signer_of(delivery)] += len(names)
        failed += sum(bool(outcome.failure) for outcome in outcomes)
    done = sum(miners.values())
    return VerifiedBatch(
        history.job, history.terms.poster, len(plan.names), done, failed, dict(miners)
    )


def _without_files(outcomes: Sequence[Outcome]) -> bytes:
    return pack_outcomes([each if each.failure else replace(each, stdout=b"") for each in outcomes])


def _holds(path: Path, data: bytes) -> bool:
    with suppress(OSError):
        return path.read_bytes() == data
    return False
