"""Reads plain and gzipped files a piece at a time, and lists the files of a folder."""

import gzip
import io
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from market.base.text import NotTextError, decode
from node.poster.data.faults import MAX_ROW_CHARACTERS, DataError, quote

PIECE_BYTES = 1 << 21
MAX_BLANK_LINES = 2_000_000
"""A spreadsheet can save about a million empty rows under a small table."""
MAX_BLANK_CHARACTERS = 1 << 28

_BLANK_LINE = re.compile(r'\n(?:[^\S\n]++|[,;|"]++)*+(?=\n|\Z)')
_MOST_BLANK = 0.9
_GZIP = b"\x1f\x8b"
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}


@contextmanager
def unpacked(path: Path) -> Iterator[io.BufferedIOBase]:
    with path.open("rb") as file:
        try:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        except (gzip.BadGzipFile, zlib.error, EOFError):
            raise DataError(
                f"{quote(path.name)} is damaged or cut short. Download it again."
            ) from None


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == _GZIP


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def text_pieces(path: Path, encoding: str | None) -> Iterator[str]:
    """Decode a file a piece at a time. There is always at least one piece."""
    with unpacked(path) as file:
        pieces = decode(iter(lambda: file.read(PIECE_BYTES), b""), encoding)
        try:
            yield from _unless_blank(pieces, path)
        except NotTextError as error:
            raise DataError(
                f"{quote(path.name)} {error} Save it as UTF-8, or name its encoding:\n"
                '[data] encoding = "cp1252" for Western European Windows, "cp1251" for Cyrillic, '
                '"cp932" for Japanese, "utf-16-le" and so on.'
            ) from None


def _unless_blank(pieces: Iterator[str], path: Path) -> Iterator[str]:
    """Refuse a file of little but blank lines, of which a small gzip file can hold billions."""
    size = blank_size = blank_lines = 0
    for piece in pieces:
        rest, lines = _BLANK_LINE.subn("", "\n" + piece)
        size += len(piece)
        blank_size += len(piece) + 1 - len(rest)
        blank_lines += lines
        is_many = blank_lines > MAX_BLANK_LINES or blank_size > MAX_BLANK_CHARACTERS
        if is_many and blank_size > _MOST_BLANK * size:
            raise DataError(
                f"{quote(path.name)} is nearly all blank lines, over the limit of "
                f"{MAX_BLANK_LINES:,} such lines or {MAX_BLANK_CHARACTERS:,} characters. "
                "Remove them."
            )
        yield piece


def whole_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield the text in pieces that each end with a line feed."""
    rest, lines_before = "", 0
    for piece in text_pieces(path, encoding):
        if len(rest) + len(piece.partition("\n")[0]) > MAX_ROW_CHARACTERS:
            raise DataError(
                f"Line {lines_before + 1} is over the limit of {MAX_ROW_CHARACTERS:,} characters. "
                "Give each example a line of its own."
            )
        text = rest + piece
        end = text.rfind("\n") + 1
        rest, lines_before = text[end:], lines_before + piece.count("\n")
        if end:
            yield text[:end]
    if rest := rest.removesuffix("\x1a"):  # DOS ends a file with this character.
        yield rest + "\n"


def each_line(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield the file's lines one at a time, without their line feeds."""
    return (line for piece in whole_lines(path, encoding) for line in piece.split("\n")[:-1])


def files_under(folder: Path, above: frozenset[Path] = frozenset()) -> list[tuple[str, ...]]:
    """List the relative paths that are not hidden, in an order that every system agrees on."""
    if (real := folder.resolve()) in above:  # A link leads back up.
        return []
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: unicodedata.normalize("NFC", entry.name))
    found = []
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
            continue
        if entry.is_dir():
            found += [(entry.name, *parts) for parts in files_under(Path(entry), above | {real})]
        elif entry.is_file() or not Path(entry).exists():  # Reading a broken link will name it.
            found.append((entry.name,))
    return found
