"""The `job new` command writes a job from a template, with sample data so that it runs as it is."""

import csv
import io
import shlex
from enum import StrEnum
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from cli.job.sample_notes import sample_notes
from cli.options import Json
from cli.output import emit
from market.base.errors import InputError
from market.base.files import write_file

_SAMPLE_IMAGES = 500
_DIGIT_SIDE, _MAX_PIXEL = 8, 16


class Template(StrEnum):
    CHAT = "chat"
    PREFERENCE = "preference"
    SEQ2SEQ = "seq2seq"
    TOKEN_CLASSIFICATION = "token-classification"
    TABLE = "table"
    IMAGES = "images"
    TEXT = "text"
    LORA = "lora"
    WASM = "wasm"
    CONTAINER = "container"


def new(
    template: Annotated[Template, typer.Argument(help="The kind of job.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where its files go.")],
    as_json: Json = False,
) -> None:
    """Write a job.toml with sample data, to run as it is or to make your own."""
    shipped = (files("cli.job") / "templates" / template).iterdir()
    sample, contents = _sample(template)
    contents |= {file.name: file.read_bytes() for file in shipped if file.is_file()}
    names = sorted({Path(name).parts[0] for name in contents})
    for path in (folder / name for name in names):
        if path.exists() or path.is_symlink():
            raise InputError(f"{path} already exists. Choose another folder.")
    for name, content in contents.items():
        write_file(folder / name, content)
    job, context, archive = (shlex.quote(str(folder / n)) for n in ("job.toml", "", "image.tar"))
    build = f"  podman build -t count {context} && podman save -o {archive} count\n"
    emit(
        as_json,
        {"job": str(folder.absolute() / "job.toml"), "files": names},
        f"Wrote {', '.join(names)} in {folder}.\n"
        f"The sample data is in {sample}. To use your own, name it in job.toml. Then:\n"
        f"{build if template is Template.CONTAINER else ''}"
        f"  tensorbid job check {job}    # a free trial and a quote\n"
        f"  tensorbid job submit {job}",
    )


def _sample(template: Template) -> tuple[str, dict[str, bytes]]:
    """Return the data path that the template's job.toml names, and the files to put there."""
    from pydoc_data.topics import topics

    match template:
        case Template.TABLE:
            return "data.csv", {"data.csv": _digits()}
        case Template.IMAGES:
            return "images", _digit_images()
        case Template.TEXT | Template.LORA:
            characters = 200_000 if template is Template.TEXT else 30_000
            return "data.txt", {"data.txt": "\n".join(topics.values())[:characters].encode()}
        case Template.WASM | Template.CONTAINER:
            return "pages", {f"pages/{name}.txt": text.encode() for name, text in topics.items()}
        case _:
            return "data.jsonl", {"data.jsonl": sample_notes(template)}


def _digits() -> bytes:
    return (files("node") / "testnet" / "digits" / "digits.csv").read_bytes()


def _digit_images() -> dict[str, bytes]:
    from PIL import Image

    rows = list(csv.reader(_digits().decode().splitlines()))[1:]
    images = {}
    for number, (*pixels, digit) in enumerate(rows[:_SAMPLE_IMAGES]):
        shades, file = bytes(int(pixel) * 255 // _MAX_PIXEL for pixel in pixels), io.BytesIO()
        Image.frombytes("L", (_DIGIT_SIDE, _DIGIT_SIDE), shades).save(file, "PNG")
        images[f"images/{digit}/{number:03}.png"] = file.getvalue()
    return images
