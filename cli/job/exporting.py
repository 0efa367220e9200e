"""`job export` writes a trained model in the form that other programs load."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from cli.options import Json
from cli.output import emit


def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A job's output folder.")],
    merged: Annotated[Path, typer.Option(metavar="OUT", help="The new folder to write.")],
    as_json: Json = False,
) -> None:
    """Write a plain Hugging Face folder, with any LoRA adapters merged into the weights."""
    from node.poster.using.exporting import export_model

    done = export_model(folder.expanduser(), merged.expanduser())
    how = "with the adapters merged" if done.merged else "which had no adapters to merge"
    emit(as_json, asdict(done), f"{done.out} holds the model, {how}.")
