"""Make programs for a job that the first release paused, from the graphs that it stored.

The job's signed spec cannot change, so each of its later tasks brings the program with it.
"""

from dataclasses import dataclass

import numpy as np

from market.base.blobs import ReadBlob, WriteBlob
from market.base.record import Digest, Record
from market.compute.program.building.randomness import SEED
from market.compute.program.devices import open_machine
from market.compute.program.encoding import encode_program
from market.compute.program.machines.interface import Fixed
from market.compute.program.tensors import Arrays, unpack
from market.compute.training.batches import Chunk, cut, with_rows
from market.compute.training.checkpoint import Checkpoint
from market.compute.training.frozen import read_frozen
from market.compute.training.holdout import HOLDOUT_VERSION, Holdout, Portion
from market.compute.training.plan import PROBE_STEPS, Training
from node.poster.models.compiling import LoweredStep, scoring_program
from node.poster.models.graph import Graph
from node.poster.models.precision import StepResult, compare, feature_counts, needs_wide
from node.poster.models.upgrading import upgraded
from node.poster.records.prepared import Prepared


class _ReleasedPortion(Record):
    graph: Graph
    chunks: tuple[Chunk, ...]


class _ReleasedHoldout(Holdout):
    parts: tuple[_ReleasedPortion, ...]  # type: ignore[assignment]


@dataclass(frozen=True)
class Upgrade:
    pieces: tuple[Digest, ...]
    """These blobs, end to end, are the program of a step."""
    prepared: Prepared
    """This names the same work as before, and a holdout that has programs."""


def upgrade_job(prepared: Prepared, largest: int, read: ReadBlob, write: WriteBlob) -> Upgrade:
    """Write the programs. No piece is over `largest`, which is the spec's limit for a blob."""
    training = Training.decode(read(prepared.work))
    step = _lowered(training, prepared.checkpoint, read)
    program = encode_program(step.program(training.layout))
    pieces = (program[start : start + largest] for start in range(0, len(program), largest))
    old = _ReleasedHoldout.decode(read(prepared.holdout))
    parts = tuple(
        Portion(
            program=write(encode_program(scoring_program(upgraded(p.graph), is_wide=step.is_wide))),
            batch_size=p.graph.batch[0].shape[0],
            chunks=p.chunks,
        )
        for p in old.parts
    )
    holdout = Holdout(**vars(old) | {"version": HOLDOUT_VERSION, "parts": parts})
    digest = write(holdout.encode())
    private = tuple(dict.fromkeys((*prepared.private, digest, *holdout.blobs)))
    changed = prepared.model_copy(update={"holdout": digest, "private": private})
    return Upgrade(tuple(map(write, pieces)), changed)


def _lowered(training: Training, first: Digest, read: ReadBlob) -> LoweredStep:
    """Choose the width of the products. The module is gone, so the wide program stands for it."""

    def load_chunk(chunk: Chunk) -> Arrays:
        return unpack("chunk", read(chunk.digest), with_rows(training.columns, chunk.rows))

    graph, layout = upgraded(Graph.decode(read(training.graph))), training.layout
    trained = {spec.name for spec in layout.weights}
    narrow, wide = (LoweredStep(graph, trained, is_wide=is_wide) for is_wide in (False, True))
    fixed = Fixed(read_frozen(training.frozen, read))
    programs = [open_machine("cpu").load(step.program(layout), fixed) for step in (narrow, wide)]
    tensors, errors = Checkpoint.decode(layout, read(first)).tensors(layout), []
    for rows in training.probe_stream().batches(PROBE_STEPS, load_chunk):
        inputs = tensors | next(cut(rows, training.batch_size)) | {SEED: np.array(0)}
        found, expected = (StepResult.of(program, layout, inputs) for program in programs)
        errors.append(compare(found, expected, feature_counts(training.columns)))
    return wide if needs_wide(errors) else narrow
