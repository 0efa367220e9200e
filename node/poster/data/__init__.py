"""Reads a poster's data into examples. Where it can, it tells a file's format from its content.

Arrow and Pillow take long to import, so each is imported when its format is read.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from market.base.errors import InputError
from market.base.text import printable
from market.compute.program.tensors import TensorSpec
from market.compute.training.columns import INPUT, LABEL, MASK
from node.poster.data import idx, npz
from node.poster.data.arrays import StoredArray, read_arrays
from node.poster.data.examples import Examples, Reading
from node.poster.data.faults import DataError
from node.poster.data.files import files_under, is_gzipped, suffix, text_pieces, unpacked
from node.poster.data.items import read_items
from node.poster.data.texts import language_model_rows

if TYPE_CHECKING:
    from node.poster.data.cells import Table

_OTHER_FORMATS = {
    (b"\xd0\xcf\x11\xe0",): "This is an old or locked Excel workbook. Save it as .xlsx or CSV.",
    (b"\x93NUMPY",): "This is a single array. Save two with numpy.savez(path, x=x, y=y).",
    (b"ARROW1",): "This is an Arrow file. Export it as Parquet.",
    (b"%PDF-", b"{\\rtf"): "This is a formatted document. Save it as plain text.",
    (b"\x89PNG", b"\xff\xd8\xff"): "This is one image. Name a folder with a folder for each class.",
    (
        b"BZh91AY",
        b"\xfd7zXZ",
        b"\x28\xb5\x2f\xfd",
        b"7z\xbc\xaf",
    ): "This file is packed. Unpack it.",
}
_PARQUET = b"PAR1"
_JSON = re.compile(r'\s*(\{\s*"|\[\s*\{)')
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".psv", *_JSON_SUFFIXES}
_TEXT_SUFFIXES = {".txt", ".md"}
# HEIC, AVIF and JPEG XL cannot be read. They are listed so that an error names such a file.
_IMAGE = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|webp|tiff?|p[bgnp]m|hei[cf]|avif|jxl)$", re.I)
_EVAL_FOLDERS = {"test", "val", "valid", "validation", "eval"}


def read_examples(
    path: Path, reading: Reading, scratch: Path, like: Examples | None = None
) -> Examples:
    """Read and check a whole file or folder. The rows are kept in `scratch`, an existing folder.

    `like` is the training data, whose columns and class numbers eval data must follow.
    """
    if like is not None:
        labels = [column.dtype for column in like.columns if column.name == LABEL]
        reading = replace(reading, categorical=labels == ["int64"], chooses_task=False)
    with blaming(path):
        read = _read_folder if path.is_dir() else _read_file
        return _check_alike(read(path, reading, scratch, like), like)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn a reader's errors into ones that name the file."""
    try:
        yield
    except DataError as error:
        raise InputError(f"{printable(str(path))}: {error}") from None
    except OSError as error:
        raise InputError(
            f"Cannot read {printable(str(error.filename or path))}: {error.strerror}. "
            "Check the path."
        ) from None


def read_dataset(dataset: Any, scratch: Path, like: Examples | None = None) -> Examples:
    """Read and check a map-style `torch.utils.data.Dataset`, or any sequence."""
    try:
        return _check_alike(read_items(dataset, scratch, like), like)
    except DataError as error:
        raise InputError(f"The {'eval ' if like else ''}dataset: {error}") from None


def _read_file(path: Path, reading: Reading, scratch: Path, like: Examples | None) -> Examples:
    start = _first_bytes(path)
    if (_is_parquet(start) or start.startswith(npz.MAGIC)) and is_gzipped(path):
        raise DataError(
            "Parquet, NPZ and Excel cannot be read while they are gzipped. Unpack the file."
        )
    if start.startswith(npz.MAGIC + idx.MAGIC) and not npz.is_workbook(path):
        is_npz = start.startswith(npz.MAGIC)
        inputs, y, others = npz.open_npz(path, scratch) if is_npz else (*idx.open_idx(path), [])
        _refuse_columns(reading, "This file holds arrays")
        _check_kind(like, has_features=False)
        examples = read_arrays(inputs, y, reading, scratch, like)
        return replace(examples, left_out=dict.fromkeys(others, "neither x nor y"))
    names_columns = reading.label is not None or reading.text is not None
    if names_columns or is_table(path):
        from node.poster.data.table import read_table

        _check_kind(like, has_features=reading.text is None)
        return read_table(open_table(path, reading), reading, scratch, like)
    _refuse_columns(reading, "With no [data] label or [data] text, this file is plain text")
    return _read_plain([path], reading, scratch)


def _read_plain(paths: list[Path], reading: Reading, scratch: Path) -> Examples:
    documents = (text_pieces(path, reading.encoding) for path in paths)
    return replace(language_model_rows(documents, reading, scratch), format="plain text")


def open_table(path: Path, reading: Reading) -> "Table":
    """Open a file of any table's format. This raises `DataError`."""
    from node.poster.data import delimited, json_lines

    if _is_parquet(_first_bytes(path)):
        from node.poster.data.parquet import open_parquet

        return open_parquet(path)
    if npz.is_workbook(path):
        from node.poster.data.excel import open_excel

        return open_excel(path, reading)
    if suffix(path) in _JSON_SUFFIXES or _JSON.match(next(text_pieces(path, reading.encoding))):
        return json_lines.open_json(path, reading)
    return delimited.open_delimited(path, reading)


def open_arrays(
    path: Path, inputs: Sequence[TensorSpec], scratch: Path
) -> dict[str, StoredArray] | None:
    """Open a job's `inputs` and any labels, if the file holds arrays. This raises `DataError`."""
    start, names = _first_bytes(path), [spec.name for spec in inputs]
    if start.startswith(npz.MAGIC):
        return npz.open_columns(path, names, scratch)
    return idx.open_columns(path) if start.startswith(idx.MAGIC) and names == [INPUT] else None


def has_image_suffix(name: str) -> bool:
    return bool(_IMAGE.search(name))


def is_table(path: Path) -> bool:
    """Whether a file's name or its content says that it has columns. This raises `DataError`."""
    return not path.is_dir() and (
        _is_parquet(_first_bytes(path)) or suffix(path) in _TABLE_SUFFIXES or npz.is_workbook(path)
    )


def _is_parquet(start: bytes) -> bool:
    return start.startswith(_PARQUET) and not start[4:5].isalnum()


def _read_folder(folder: Path, reading: Reading, scratch: Path, like: Examples | None) -> Examples:
    files = files_under(folder)
    _refuse_splits({parts[0] for parts in files if len(parts) > 1})
    images = [parts for parts in files if has_image_suffix(parts[-1])]
    if in_classes := [parts for parts in images if len(parts) > 1]:
        from node.poster.data.images import read_images

        _refuse_columns(reading, "This folder holds images")
        if reading.categorical is False:
            raise DataError('The labels of images are classes. Set [model] loss = "cross_entropy".')
        examples = read_images(folder, in_classes, reading, scratch, like)
        left_out = _unused_files(files, in_classes, "not an image in a class's folder")
        return replace(examples, left_out=left_out)
    texts = [parts for parts in files if suffix(Path(parts[-1])) in _TEXT_SUFFIXES]
    # A note beside images or tables is not the data.
    if 2 * len(texts) <= len(files):
        raise DataError(
            "This folder holds neither a folder of images for each class, nor mostly .txt files. "
            "Arrange it so, or name one data file."
        )
    _refuse_columns(reading, "This folder holds plain text")
    examples = _read_plain([folder.joinpath(*parts) for parts in texts], reading, scratch)
    others = _unused_files(files, texts, "not a .txt or .md file")
    return replace(examples, left_out={**others, **examples.left_out})


def _unused_files(
    files: list[tuple[str, ...]], used: list[tuple[str, ...]], reason: str
) -> dict[str, str]:
    return {printable("/".join(parts)): reason for parts in sorted(set(files) - set(used))}


def _first_bytes(path: Path) -> bytes:
    if path.exists() and not path.is_file():
        raise DataError("This is not a regular file. Name the data file itself.")
    with unpacked(path) as file:
        start = file.read(262)
    for magic, advice in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise DataError(advice)
    if start[257:] == b"ustar" and b"\0" in start:
        raise DataError("This is a tar archive. Unpack it, and name the file or folder inside.")
    return start


def _refuse_splits(folders: set[str]) -> None:
    train = [name for name in folders if name.lower() in ("train", "training")]
    held_out = sorted(name for name in folders if name.lower() in _EVAL_FOLDERS)
    if train and held_out and len(train + held_out) == len(folders):
        raise DataError(
            "This folder holds splits, not classes. Set [data] path to its "
            f"{train[0]!r} folder and [data] eval to its {held_out[-1]!r} folder."
        )


def _refuse_columns(reading: Reading, content: str) -> None:
    label = None if reading.label == LABEL else reading.label
    lists = {"ignore": reading.ignore, "include": reading.include, "categories": reading.categories}
    for key, value in {"label": label, "text": reading.text, **lists}.items():
        if value:
            raise DataError(f"{content} and has no columns. Remove [data] {key}.")


def _check_kind(like: Examples | None, *, has_features: bool) -> None:
    if like is not None and has_features != (like.features is not None):
        raise DataError(
            "Only one of the training and eval data is a table of features. "
            "Save both in the same format."
        )


def _check_alike(examples: Examples, like: Examples | None) -> Examples:
    # `with_one_context` later gives labelled texts one width.
    if like and examples.columns != like.columns and not (examples.has(MASK) and like.has(MASK)):
        found, wanted = (
            printable(", ".join(f"{c.name} {c.dtype}{list(c.shape)}" for c in one.columns))
            for one in (examples, like)
        )
        raise DataError(
            f"An example here is {found}, but in the training data it is {wanted}.\n"
            "Prepare both in the same way."
        )
    return examples
