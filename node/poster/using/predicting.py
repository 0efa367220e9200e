"""Run an output folder's model on new data, on this machine, and write its predictions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from market.base.errors import InputError
from market.base.files import writing
from node.poster.data import blaming
from node.poster.records.predictor import PREDICTOR_FILE
from node.poster.usercode import UserFiles
from node.poster.using.predict_answers import Answers
from node.poster.using.predict_inputs import read_rows
from node.poster.using.predict_program import LoadedModel, open_program, read_predictor
from node.poster.using.predict_request import Cell, Evaluation, PredictRequest, WriteRow
from node.poster.using.predict_writing import JSON_SUFFIXES, RowWriter

_WRITING_TASKS = ("chat", "preference", "seq2seq", "language-model")


@dataclass(frozen=True)
class Predicted:
    out: str
    examples: int
    scored: int
    metrics: Mapping[str, float]


def predict(request: PredictRequest, out: Path) -> Predicted:
    """Write the predictions to `out`, which appears whole or not at all."""
    place = _place_for(out, request.data)
    with writing(out), TemporaryDirectory(prefix=".predicting-", dir=place.parent) as scratch:
        part = Path(scratch, "predictions")
        with part.open("w", encoding="utf-8", errors="replace", newline="") as file:
            writer = RowWriter(file, as_json=out.suffix.lower() in JSON_SUFFIXES)

            def write(cells: Sequence[Cell]) -> None:
                with writing(out):
                    writer.write(cells)

            with blaming(request.data):
                score = _run_task(request, write, Path(scratch))
        part.replace(place)
    return Predicted(str(place), writer.examples, score.scored, score.metrics)


def _run_task(request: PredictRequest, write: WriteRow, scratch: Path) -> Evaluation:
    about, task = request.about, request.about.task_name
    is_of_texts = task in (*_WRITING_TASKS, "token-classification")
    if request.only_held_out and (is_of_texts or not about.table.label):
        raise InputError("--held-out is for a job on a table with a label. Remove it.")
    if not is_of_texts:
        return _write_labels(request, write, scratch)
    from node.poster.using.predict_texts import write_answers, write_tags  # These need torch.

    return (write_answers if task in _WRITING_TASKS else write_tags)(request, write)


def _write_labels(request: PredictRequest, write: WriteRow, scratch: Path) -> Evaluation:
    """Predict a class or a number for each row, text, image or array."""
    answers = None
    with _open_model(request) as trained:
        for rows in read_rows(request, trained, scratch):
            outputs = trained.run(rows.inputs)
            if not np.isfinite(outputs).all():
                raise InputError(
                    f"The model's output for an example in {request.data} is not finite. Look for "
                    "values far outside those that it was trained on."
                )
            if answers is None:
                answers = Answers(request.about, trained.loss, outputs.shape[1:])
                write([*rows.places, *answers.header])
            for *places, cells in zip(*rows.places.values(), answers.cells(outputs), strict=True):
                write([*places, *cells])
            if rows.labels is not None:
                answers.score(outputs, rows.labels)
    return Evaluation(answers.scored, answers.metrics) if answers else Evaluation()


@contextmanager
def _open_model(request: PredictRequest) -> Iterator[LoadedModel]:
    folder = request.folder
    predictor = read_predictor(folder) if (folder / PREDICTOR_FILE).is_file() else None
    if predictor and request.factory is None:
        with open_program(folder, predictor) as trained:
            yield trained
        return
    from node.poster.using.predict_modules import open_module  # Only this needs torch.

    with UserFiles() as files:
        trained = open_module(folder, request.about, request.factory, files)
        yield replace(trained, loss=predictor.header.loss) if predictor else trained


def _place_for(out: Path, data: Path) -> Path:
    with blaming(data):
        data.stat()
    with writing(out):
        if out.exists() and not out.is_file():
            raise InputError(
                f"{out} is not a file. Give --out a file's name, like predictions.csv."
            )
        if out.suffix.lower() in (".json", ".tsv", ".xlsx", ".parquet", ".npy", ".npz", ".gz"):
            raise InputError("Predictions are CSV or JSON Lines. End --out in .csv or .jsonl.")
        if out.exists() and out.samefile(data):
            raise InputError(f"{out} is the data itself. Give --out another name.")
        (place := out.resolve()).parent.mkdir(parents=True, exist_ok=True)
    return place
