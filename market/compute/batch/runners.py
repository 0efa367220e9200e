"""Each of the two kinds of batch work has a `Runner` here."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Generic, TypeVar

from blake3 import blake3

from market.base.blobs import ReadBlob
from market.base.errors import TaskError
from market.base.record import Digest
from market.compute.batch import groups
from market.compute.batch.groups import PROBE, Outcome
from market.compute.batch.work import ContainerWork, WasmWork
from market.protocol.task import Finished, Task

if TYPE_CHECKING:
    from market.compute.batch.wasm.program import WasmProgram

W = TypeVar("W", WasmWork, ContainerWork)


class _Batch(ABC, Generic[W]):
    _work_type: type[W]

    def __init__(self, work: bytes, read_blob: ReadBlob, device: str) -> None:
        self.work: W = self._work_type.read(work)
        self._read = read_blob

    @property
    def inputs(self) -> tuple[Digest, ...]:
        return self.work.inputs

    def effort(self, task: Task) -> int:
        return self.work.effort

    def run(self, task: Task, state: bytes | None) -> Finished:
        if task == PROBE:
            return _finished([self._probe()])
        if len(task.inputs) != 1:
            raise TaskError("a task of a batch job reads one group of inputs")
        group = groups.unpack_inputs(self._read(task.inputs[0]), task.units)
        return _finished(self.run_all(group))

    def screen(self, output: bytes) -> tuple[float, ...]:
        """Check the output's format. Its size is up to the program, so none counts as unusual."""
        self._outcomes(output)
        return ()

    def distance(self, output: bytes, reference: bytes) -> float:
        """Return 0 if the outputs agree, or else 1. Stderr often holds times, and is ignored."""
        ours, theirs = (
            [replace(outcome, stderr=b"") for outcome in self._outcomes(blob)]
            for blob in (output, reference)
        )
        return float(ours != theirs)

    def _outcomes(self, output: bytes) -> list[Outcome]:
        return groups.unpack_outcomes(output, self.work, groups.count_outcomes(output))

    def _probe(self) -> Outcome:
        return self.run_all([b""])[0]

    @abstractmethod
    def run_all(self, group: Sequence[bytes]) -> list[Outcome]: ...


def _finished(outcomes: Sequence[Outcome]) -> Finished:
    """A container leaves nothing to hash, so all such tasks have one secret."""
    secrets = b"".join(each.secret for each in outcomes)
    secret = blake3(secrets, derive_key_context="tensorbid batch secret 1").digest()
    return Finished(groups.pack_outcomes(outcomes), b"", secret)


class WasmRunner(_Batch[WasmWork]):
    _work_type = WasmWork

    def run_all(self, group: Sequence[bytes]) -> list[Outcome]:
        return [self._program.run(stdin) for stdin in group]

    @cached_property
    def _program(self) -> "WasmProgram":
        # The import is here so that a worker that only trains never loads wasmtime.
        from market.compute.batch.wasm.program import WasmProgram

        return WasmProgram(self.work, self._read(self.work.module))


class ContainerRunner(_Batch[ContainerWork]):
    """This only judges outputs. No sandbox can start an engine, so the node runs containers."""

    _work_type = ContainerWork

    def run_all(self, group: Sequence[bytes]) -> list[Outcome]:
        raise TaskError("the lease's class is not one that runs containers")
