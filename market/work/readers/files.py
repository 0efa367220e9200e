"""Files, gzipped or not, read a piece at a time; and the files of a folder."""

import gzip
import io
import os
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from market.text import NotTextError, decode
from market.work.readers.faults import MAX_ROW_CHARACTERS, DataError, quote

PIECE_BYTES = 1 << 21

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


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def text_pieces(path: Path) -> Iterator[str]:
    with unpacked(path) as file:
        try:
            yield from decode(iter(lambda: file.read(PIECE_BYTES), b""))
        except NotTextError as error:
            raise DataError(f"{quote(path.name)} {error}") from None


def whole_lines(path: Path) -> Iterator[str]:
    """Pieces of the text that each end with a line feed."""
    rest, lines_before = "", 0
    for piece in text_pieces(path):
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
    if rest := rest.removesuffix("\x1a"):  # the end-of-file mark of DOS
        yield rest + "\n"


def files_under(folder: Path) -> list[tuple[str, ...]]:
    """The parts of each relative path, in an order that every system agrees on. None is hidden."""
    return list(_walk(folder, (), frozenset()))


def _walk(
    folder: Path, parts: tuple[str, ...], above: frozenset[Path]
) -> Iterator[tuple[str, ...]]:
    if (real := folder.resolve()) in above:  # a link that leads back up
        return
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: unicodedata.normalize("NFC", entry.name))
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
            continue
        if entry.is_dir():
            yield from _walk(folder / entry.name, (*parts, entry.name), above | {real})
        elif entry.is_file() or not Path(entry).exists():  # a broken link is named when it is read
            yield (*parts, entry.name)
