"""Reads NumPy archives of inputs and `y`. An array's header is checked before it is unpacked."""

import lzma
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from market.base.text import printable
from market.compute.program.tensors import Array
from market.compute.training.columns import INPUT, LABEL
from node.poster.data.arrays import StoredArray, block_rows, stream_blocks
from node.poster.data.faults import DataError, quote_all
from node.poster.data.files import suffix
from node.poster.data.names import matches

MAGIC = (b"PK\x03\x04", b"PK\x05\x06")

_MAX_INPUTS = 64
_ADVICE = "Save it with numpy.savez(path, x=x, y=y)."
# zipfile raises RuntimeError for encryption and unknown methods, and OSError for a bad offset.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError)
_NPY_ERRORS = (ValueError, TypeError, SyntaxError, TokenError, OverflowError)


def open_npz(path: Path, scratch: Path) -> tuple[dict[str, StoredArray], StoredArray, list[str]]:
    """Return the inputs by the name of their column, the labels, and the other arrays' names."""
    with _opened(path) as archive:
        inputs, y = _choose(archive.namelist())
        stored = partial(_stored, archive, path, scratch)
        names = {name.removesuffix(".npy") for name in archive.namelist()}
        others = sorted(names - {*inputs.values(), y})
        return {column: stored(name) for column, name in inputs.items()}, stored(y), others


def open_columns(path: Path, inputs: Sequence[str], scratch: Path) -> dict[str, StoredArray]:
    """Return the arrays for a job's columns `inputs`, and any labels."""
    with _opened(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        wanted = {column: column.removeprefix(f"{INPUT}.") for column in (*inputs, LABEL)}
        found = {column: matches(name, names) for column, name in wanted.items()}
        if missing := [wanted[column] for column in inputs if not found[column]]:
            raise DataError(
                f"The model takes the arrays {quote_all(missing)}, and the archive holds "
                f"{quote_all(names) or 'none'}. Name them so in numpy.savez."
            )
        return {c: _stored(archive, path, scratch, names[at[0]]) for c, at in found.items() if at}


def is_workbook(path: Path) -> bool:
    """Tell whether a file is an .xlsx workbook, which is a ZIP archive as NPZ is."""
    with path.open("rb") as file:
        if not file.read(4).startswith(MAGIC):
            return False
    if suffix(path) == ".xlsx" and not zipfile.is_zipfile(path):
        raise DataError("The workbook is damaged or cut short. Save or download it again.")
    with _opened(path) as archive:
        return "xl/workbook.xml" in archive.namelist()


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except _ZIP_ERRORS + _NPY_ERRORS:
        raise DataError(f"The archive is damaged or cut short. {_ADVICE}") from None


def _choose(members: list[str]) -> tuple[dict[str, str], str]:
    if {"xl/workbook.bin", "content.xml"} & set(members):
        raise DataError("This is a spreadsheet workbook. Save it as .xlsx or CSV.")
    if "word/document.xml" in members:
        raise DataError("This is a formatted document. Save it as plain text.")
    if any(name.endswith("/data.pkl") for name in members):
        raise DataError(f"This is a pickle from torch.save, which is never loaded. {_ADVICE}")
    names = sorted({name.removesuffix(".npy") for name in members if name.endswith(".npy")})
    if members and not names:
        raise DataError("This is a ZIP archive. Unpack it, and name the file or folder inside.")
    x, y = (next((n for n in (key, key.upper()) if n in names), None) for key in (INPUT, LABEL))
    others = [name for name in names if name != y]
    if y is None or not others:
        raise DataError(
            f"There is no array {INPUT if y else LABEL!r}; the archive holds "
            f"{quote_all(names) or 'nothing'}. {_ADVICE}"
        )
    if x is not None or others == [f"{INPUT}0"]:
        return {INPUT: x or others[0]}, y
    if len(others) > _MAX_INPUTS or max(map(len, others)) > 200:
        raise DataError(f"Over {_MAX_INPUTS} arrays, or a very long name, is too much. {_ADVICE}")
    numbered = [f"{INPUT}{i}" for i in range(len(others))]
    if set(numbered) == set(others):
        return {name: name for name in numbered}, y
    return {f"{INPUT}.{name}": name for name in others}, y


def _stored(archive: zipfile.ZipFile, path: Path, scratch: Path, key: str) -> StoredArray:
    member, name = f"{key}.npy", printable(key)
    with archive.open(member) as file:
        shape, is_fortran, dtype = _read_header(file)
    if dtype.hasobject:
        raise DataError(
            f"{name} holds pickled Python objects, which are never loaded. "
            f'Save {name}.astype("float32"), or astype(str) for text labels.'
        )
    if dtype.itemsize == 0:
        raise DataError(f"{name} holds no values. {_ADVICE}")

    def blocks() -> Iterator[Array]:
        with _opened(path) as again, again.open(member) as file:
            _read_header(file)
            if is_fortran:
                yield from _transposed_blocks(file, shape, dtype, scratch)
            else:
                yield from stream_blocks(file, shape, dtype)

    return StoredArray(name, shape, dtype, blocks)


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    first_version = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(file)


def _transposed_blocks(
    file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, scratch: Path
) -> Iterator[Array]:
    """Read an array that is stored by column, as pandas stores it, from a copy that can seek."""
    size, columns = block_rows(shape, dtype), math.prod(shape[1:])
    with tempfile.TemporaryFile(dir=scratch) as copy:
        shutil.copyfileobj(file, copy)
        if copy.tell() != math.prod(shape) * dtype.itemsize:
            raise EOFError
        for start in range(0, shape[0], size):
            rows, data = min(size, shape[0] - start), bytearray()
            for column in range(columns):
                copy.seek((column * shape[0] + start) * dtype.itemsize)
                data += copy.read(rows * dtype.itemsize)
            yield np.frombuffer(data, dtype).reshape((rows, *shape[1:]), order="F")
