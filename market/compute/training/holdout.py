"""Score a checkpoint on the held-out rows, and export it. Only the poster's worker does this."""

import math
from collections.abc import Iterator
from typing import Annotated

import numpy as np

from market.base.blobs import ReadBlob
from market.base.errors import TaskError
from market.base.record import Digest, Record
from market.compute.program.building.randomness import SEED
from market.compute.program.machines.interface import BFLOAT16, Fixed, Loaded, Machine, widened
from market.compute.program.tensors import (
    Arrays,
    TensorSpec,
    unpack,
    versions_up_to,
    write_safetensors,
)
from market.compute.training.batches import Chunk, count_rows, cut, with_rows
from market.compute.training.columns import IGNORED_LABEL, LABEL, TOKENS
from market.compute.training.metrics import Labels, Tally
from market.compute.training.optimizers import DIVERGED
from market.compute.training.programs import read_program

HOLDOUT_VERSION = 2
"""Version 1 holds graphs of ATen's operators, and the poster upgrades it before it is used."""


class Portion(Record):
    """This is a program in evaluation mode, with chunks whose rows are a multiple of its batch."""

    program: Digest
    batch_size: int
    chunks: tuple[Chunk, ...]


class Holdout(Record):
    version: Annotated[int, versions_up_to(HOLDOUT_VERSION)] = HOLDOUT_VERSION
    columns: tuple[TensorSpec, ...]
    parts: tuple[Portion, ...]
    fixed: Digest
    """This blob holds the tensors that training neither reads nor changes."""
    fixed_specs: tuple[TensorSpec, ...]
    model_file: str
    keys: dict[str, str]
    """This maps each key of the model's file to the name of its tensor."""
    files: dict[str, Digest]
    """These files also go into the output folder."""
    ignored_label: int = IGNORED_LABEL
    """The loss and the accuracy skip this label."""
    labels: Labels | None = None
    """This decides which metrics there are beside the loss and the accuracy."""
    tags: tuple[str, ...] = ()
    """These name the classes of a job that labels tokens."""

    @property
    def blobs(self) -> tuple[Digest, ...]:
        chunks = (chunk.digest for part in self.parts for chunk in part.chunks)
        return (self.fixed, *self.files.values(), *chunks, *(part.program for part in self.parts))


class Scorer:
    """This keeps the programs of a holdout loaded, from one checkpoint to the next."""

    def __init__(
        self, holdout: Holdout, frozen: Fixed, read_blob: ReadBlob, machine: Machine
    ) -> None:
        self._holdout, self._read_blob, self._machine = holdout, read_blob, machine
        fixed = Fixed({**_fixed(holdout, read_blob), **frozen.arrays}, frozen.derived)
        programs = (read_program(part.program, read_blob) for part in holdout.parts)
        self._programs = [machine.load(program, fixed) for program in programs]

    def score(self, trained: Arrays, most: int | None) -> dict[str, float]:
        """Return the metrics. It stops once it has seen `most` rows."""
        machine, holdout = self._machine, self._holdout
        tensors = {name: machine.put(array) for name, array in trained.items()}
        tally = Tally(holdout.labels, holdout.tags, holdout.ignored_label)
        for program, batch in self._batches():
            found = program(tensors | batch | {SEED: np.array(tally.rows)})
            targets = batch[TOKENS][:, 1:] if TOKENS in batch else batch.get(LABEL)
            arrays = {name: machine.get(each) for name, each in found.items()}
            tally.add(arrays, targets, count_rows(batch))
            if most is not None and tally.rows >= most:
                break
        if not math.isfinite(tally.loss):
            raise TaskError(DIVERGED.format("the held-out loss"))
        return tally.metrics()

    def _batches(self) -> Iterator[tuple[Loaded, Arrays]]:
        for part, program in zip(self._holdout.parts, self._programs, strict=True):
            for chunk in part.chunks:
                specs = with_rows(self._holdout.columns, chunk.rows)
                rows = unpack("held-out chunk", self._read_blob(chunk.digest), specs)
                yield from ((program, batch) for batch in cut(rows, part.batch_size))


def export(holdout: Holdout, trained: Arrays, read_blob: ReadBlob) -> dict[str, bytes]:
    arrays = _fixed(holdout, read_blob) | trained
    saved = {key: arrays[name] for key, name in holdout.keys.items()}
    saved |= {key: widened(array) for key, array in saved.items() if array.dtype == BFLOAT16}
    model = write_safetensors(saved, format="pt")
    files = {name: read_blob(blob) for name, blob in holdout.files.items()}
    return {holdout.model_file: model, **files}


def _fixed(holdout: Holdout, read_blob: ReadBlob) -> Arrays:
    return unpack("fixed", read_blob(holdout.fixed), holdout.fixed_specs)
