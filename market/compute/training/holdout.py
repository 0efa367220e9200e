"""Score a checkpoint on the held-out rows, and export it. Only the poster's worker does this."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import torch

from market.base.blobs import ReadBlob
from market.base.errors import TaskError
from market.base.record import Digest, Record
from market.compute.program.graph import Graph
from market.compute.program.interpreter import Program, seed_device, to_tensor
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

HOLDOUT_VERSION = 2
"""Version 1 has no `ignored_label`."""


class Portion(Record):
    """This is a graph in evaluation mode, with chunks whose rows are a multiple of its batch."""

    graph: Graph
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
        return (self.fixed, *self.files.values(), *chunks)


def score(
    holdout: Holdout, trained: Arrays, read_blob: ReadBlob, device: torch.device, most: int | None
) -> dict[str, float]:
    """Return the loss and, for a classifier, its accuracy and the commonest label's share.

    It stops once it has seen `most` rows.
    """
    arrays = _fixed(holdout, read_blob) | trained
    tensors = {name: to_tensor(array, device) for name, array in arrays.items()}
    seed_device(device, 0)
    loss, hits, rows = 0.0, torch.zeros(2, dtype=torch.int64), 0
    answers = Counter[int]()
    for program, batch in _batches(holdout, read_blob, device):
        with torch.no_grad():
            mean, *counts = program(batch, tensors)
        loss, rows = loss + mean.item() * count_rows(batch), rows + count_rows(batch)
        if counts:
            hits += counts[0].cpu()
            targets = batch[TOKENS][:, 1:] if TOKENS in batch else batch[LABEL]
            answers.update(targets[targets != holdout.ignored_label].tolist())
        if most is not None and rows >= most:
            break
    if not math.isfinite(loss):
        raise TaskError(DIVERGED.format("the held-out loss"))
    right, labels = hits.tolist()
    if not labels:
        return {"loss": loss / rows}
    majority = max(answers.values()) / labels
    return {"loss": loss / rows, "accuracy": right / labels, "majority": majority}


def export(holdout: Holdout, trained: Arrays, read_blob: ReadBlob) -> dict[str, bytes]:
    arrays = _fixed(holdout, read_blob) | trained
    model = write_safetensors({k: arrays[name] for k, name in holdout.keys.items()}, format="pt")
    files = {name: read_blob(blob) for name, blob in holdout.files.items()}
    return {holdout.model_file: model, **files}


def _batches(
    holdout: Holdout, read_blob: ReadBlob, device: torch.device
) -> Iterator[tuple[Program, Arrays]]:
    for part in holdout.parts:
        program = Program(part.graph, device)
        for chunk in part.chunks:
            specs = with_rows(holdout.columns, chunk.rows)
            rows = unpack("held-out chunk", read_blob(chunk.digest), specs)
            yield from ((program, batch) for batch in cut(rows, part.graph.batch[0].shape[0]))


def _fixed(holdout: Holdout, read_blob: ReadBlob) -> Arrays:
    return unpack("fixed", read_blob(holdout.fixed), holdout.fixed_specs)
