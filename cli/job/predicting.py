"""`job predict` runs a trained model on new data, on this machine."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from cli.options import Json
from cli.output import emit

_KEYS = ("label", "text", "encoding", "header", "quotes", "sheet", "date_order")
_WORDING = {f"data.{key}": f"--{key.replace('_', '-')}" for key in _KEYS}


def _flag(metavar: str, text: str) -> object:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="How DATA is read")


def predict(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A job's output folder.")],
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="A file like the job's data, or an image.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .csv or .jsonl file to write.")],
    model: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:FUNCTION", help="Build the module by running this code."),
    ] = None,
    held_out: Annotated[
        bool, typer.Option("--held-out", help="Take only the job's held-out rows of its own table.")
    ] = False,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer to write.")] = 256,
    label: Annotated[
        str | None, _flag("COLUMN", "The labels, if not named as in training.")
    ] = None,
    text: Annotated[str | None, _flag("COLUMN", "The texts, if not named as in training.")] = None,
    encoding: Annotated[str | None, _flag("NAME", "The text's encoding, if not UTF-8.")] = None,
    header: Annotated[str | None, _flag("BOOL", "Whether a CSV names its columns.")] = None,
    quotes: Annotated[str | None, _flag("BOOL", "false, if quotes are just text.")] = None,
    sheet: Annotated[str | None, _flag("NAME", "The sheet that holds the table.")] = None,
    date_order: Annotated[str | None, _flag("ORDER", "dmy or mdy, for 01/02/2024.")] = None,
    as_json: Json = False,
) -> None:
    """Run an output folder's model on new data, and score it if the data has labels."""
    from market.settings.jobfile import DataSection
    from market.settings.reading import SettingsFile, validate_settings
    from market.settings.request import rewording
    from node.poster.data.examples import Reading
    from node.poster.records.metrics import show_metrics
    from node.poster.using import predicting
    from node.poster.using.predict_folder import Preprocessing
    from node.poster.using.predict_request import PredictRequest

    class Flags(SettingsFile):
        data: DataSection

    values = (label, text, encoding, header, quotes, sheet, date_order)
    given = {key: value for key, value in zip(_KEYS, values, strict=True) if value is not None}
    with rewording(_WORDING):
        flags = {"data": {"path": str(data), **given}}
        section = validate_settings(flags, Flags, source="The flags", folder=Path.cwd()).data
        reading = Reading(**section.model_dump(include=set(_KEYS)))
        about = Preprocessing.of(folder := folder.expanduser())
        request = PredictRequest(
            folder, about, data.expanduser(), reading, model, max_tokens, held_out
        )
        done = predicting.predict(request, out.expanduser())
    lines = {"predictions": f"{done.examples:,}, in {done.out}"}
    if done.scored:
        lines["scored"] = f"{done.scored:,} that have a label which the model knows"
        lines["metrics"] = show_metrics(done.metrics)
    emit(as_json, asdict(done), lines)
