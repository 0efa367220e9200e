"""Write what the poster keeps in order to score checkpoints and to export the last one."""

import json
import math

from market.base.blobs import WriteBlob
from market.compute.program.encoding import encode_program
from market.compute.program.tensors import VERSION, TensorSpec, pack
from market.compute.training.batches import Chunk
from market.compute.training.holdout import Holdout, Portion
from market.compute.training.plan import MODEL_PREFIX
from node.poster.models.averaging import capture_for_scoring
from node.poster.models.capture import named_tensors, to_array
from node.poster.models.compiling import LoweredStep, scoring_program
from node.poster.models.dataset import Dataset, RowQueue, rows_in_a_chunk
from node.poster.models.divisors import ignored_label
from node.poster.models.graph import Graph
from node.poster.models.model import Model
from node.poster.models.objective import Objective
from node.poster.models.predicting import predictor_files
from node.poster.records.model_folder import DESCRIPTION_FILE

EVAL_BATCHES = 4
"""Scoring keeps no activations, so its batch holds up to this many training batches."""
LARGE_VALUE = 1 << 24


def write_holdout(
    objective: Objective, model: Model, dataset: Dataset, step: LoweredStep, write_blob: WriteBlob
) -> Holdout:
    """Write the held-out rows and their programs. A scorer already has the tensors of `step`."""
    known = {spec.name for spec in step.graph.tensors}
    names = {id(tensor): name for name, tensor in named_tensors(objective).items()}
    saved = model.saved(model.module)
    keys = {key: names.get(id(tensor), MODEL_PREFIX + key) for key, tensor in saved.items()}
    fixed = {name: to_array(key, saved[key]) for key, name in keys.items() if name not in known}
    queue, parts = RowQueue(dataset.held_out.blocks()), []
    portions = _batches(dataset.held_out.count, step.graph)
    graphs = capture_for_scoring(objective, dataset, portions)
    for (rows, size), (captured, totals) in zip(portions, graphs, strict=True):
        fixed |= {name: array for name, array in captured.arrays.items() if name not in known}
        most = max(rows_in_a_chunk(dataset.source.columns) // size, 1) * size
        chunks = (
            Chunk(digest=write_blob(pack("held-out chunk", queue.take(count))), rows=count)
            for count in (min(most, rows - start) for start in range(0, rows, most))
        )
        program = encode_program(scoring_program(captured.graph, totals, is_wide=step.is_wide))
        parts.append(Portion(program=write_blob(program), batch_size=size, chunks=tuple(chunks)))
    files = {DESCRIPTION_FILE: _preprocessing(model, dataset), **model.files}
    files |= predictor_files(objective, model, dataset, step)
    return Holdout(
        columns=dataset.source.columns,
        parts=tuple(parts),
        fixed=write_blob(pack("fixed", fixed)),
        fixed_specs=tuple(TensorSpec.of(name, array) for name, array in fixed.items()),
        model_file=model.file,
        keys=keys,
        ignored_label=ignored_label(step.graph),
        labels=objective.measures.labels,
        tags=(dataset.source.classes or ()) if model.labels == "tags" else (),
        files={name: write_blob(content) for name, content in files.items()},
    )


def _batches(rows: int, trained: Graph) -> list[tuple[int, int]]:
    """Return counts of rows, each with a batch size that divides it. Each size costs a trace."""
    largest = max(math.prod(shape) for node in trained.nodes for shape in node.shapes)
    most = trained.batch[0].shape[0] * min(max(LARGE_VALUE // max(largest, 1), 1), EVAL_BATCHES)
    for size in range(min(rows, most), most // 8, -1):
        if rows % size == 0:
            return [(rows, size)]
    return [part for part in ((rows - rows % most, most), (rows % most,) * 2) if part[0]]


def _preprocessing(model: Model, dataset: Dataset) -> bytes:
    source, scaling = dataset.source, model.scaling
    description = {
        "version": VERSION,
        "columns": {c.name: {"dtype": c.dtype, "shape": c.shape} for c in source.columns},
        "features": source.features,
        "classes": source.classes,
        "normalization": scaling and {"mean": scaling[0].tolist(), "std": scaling[1].tolist()},
        **({} if model.class_weights is None else {"class_weights": model.class_weights.tolist()}),
        **source.preprocessing,
        **model.origin,
    }
    return (json.dumps(description, indent=2, ensure_ascii=False) + "\n").encode()
