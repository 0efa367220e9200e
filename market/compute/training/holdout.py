"""Score a checkpoint on the held-out rows, and export it. Only the poster's worker does this."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import numpy as np

from market.base.blobs import ReadBlob
from market.base.errors import TaskError
from market.base.record import Digest, Record
from market.compute.program.building.randomness import SEED
from market.compute.program.machines.interface import Fixed, Loaded, Machine
from market.compute.program.tensors import (
    Arrays,
    TensorSpec,
    unpack,
    versions_up_to,
    write_safetensors,
)
from market.compute.training.batches import Chunk, count_rows, cut, with_rows
from market.compute.training.columns import IGNORED_LABEL, LABEL, TOKENS
from market.compute.training.optimizers import DIVERGED
from market.compute.training.programs import HITS, LOSS, read_program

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

    @property
    def blobs(self) -> tuple[Digest, ...]:
        chunks = (chunk.digest for part in self.parts for chunk in part.chunks)
        return (self.fixed, *self.files.values(), *chunks, *(part.program for part in self.parts))


class Scorer:
    """This keeps the programs of a holdout loaded, from one checkpoint to the next."""

    def __init__(
        self, holdout: Holdout, frozen: Arrays, read_blob: ReadBlob, machine: Machine
    ) -> None:
        self._holdout, self._read_blob, self._machine = holdout, read_blob, machine
        fixed = Fixed(_fixed(holdout, read_blob) | frozen)
        programs = (read_program(part.program, read_blob) for part in holdout.parts)
        self._programs = [machine.load(program, fixed) for program in programs]

    def score(self, trained: Arrays, most: int | None) -> dict[str, float]:
        """Return the loss and, for a classifier, its accuracy and the commonest label's share.

        It stops once it has seen `most` rows.
        """
        machine, ignored = self._machine, self._holdout.ignored_label
        tensors = {name: machine.put(array) for name, array in trained.items()}
        loss, hits, rows = 0.0, np.zeros(2, np.int64), 0
        answers = Counter[int]()
        for program, batch in self._batches():
            found, count = program(tensors | batch | {SEED: np.array(rows)}), count_rows(batch)
            loss, rows = loss + machine.get(found[LOSS]).item() * count, rows + count
            if HITS in found:
                hits += machine.get(found[HITS])
                targets = batch[TOKENS][:, 1:] if TOKENS in batch else batch[LABEL]
                answers.update(targets[targets != ignored].tolist())
            if most is not None and rows >= most:
                break
        if not math.isfinite(loss):
            raise TaskError(DIVERGED.format("the held-out loss"))
        right, labels = hits.tolist()
        if not labels:
            return {"loss": loss / rows}
        majority = max(answers.values()) / labels
        return {"loss": loss / rows, "accuracy": right / labels, "majority": majority}

    def _batches(self) -> Iterator[tuple[Loaded, Arrays]]:
        for part, program in zip(self._holdout.parts, self._programs, strict=True):
            for chunk in part.chunks:
                specs = with_rows(self._holdout.columns, chunk.rows)
                rows = unpack("held-out chunk", self._read_blob(chunk.digest), specs)
                yield from ((program, batch) for batch in cut(rows, part.batch_size))


def export(holdout: Holdout, trained: Arrays, read_blob: ReadBlob) -> dict[str, bytes]:
    arrays = _fixed(holdout, read_blob) | trained
    model = write_safetensors({k: arrays[name] for k, name in holdout.keys.items()}, format="pt")
    files = {name: read_blob(blob) for name, blob in holdout.files.items()}
    return {holdout.model_file: model, **files}


def _fixed(holdout: Holdout, read_blob: ReadBlob) -> Arrays:
    return unpack("fixed", read_blob(holdout.fixed), holdout.fixed_specs)
