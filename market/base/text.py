"""Reads text files as people save them, and makes a stranger's text safe for a terminal."""

import codecs
import io
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from market.base.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32"),
    (codecs.BOM_UTF32_BE, "UTF-32"),
    (codecs.BOM_UTF16_LE, "UTF-16"),
    (codecs.BOM_UTF16_BE, "UTF-16"),
    (codecs.BOM_UTF8, "UTF-8-sig"),
)


class NotTextError(ValueError):
    """Bytes that are not text in their encoding. The message follows the name of the file."""

    def __init__(self, encoding: str, line: int, fault: str = "") -> None:
        super().__init__(f"is not {encoding} text: see line {line:,}{fault}.")


class RepeatedKeyError(ValueError):
    """A JSON object gives one key two different values."""


def read_text(path: Path, limit: int) -> str:
    """Read a text file of at most `limit` bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise InputError(f"{path} is over the limit of {limit:,} bytes. Is it the right file?")
    try:
        return "".join(decode([data]))
    except NotTextError as error:
        raise InputError(f"{path} {error} Save it as UTF-8.") from None


def decode(pieces: Iterable[bytes], encoding: str | None = None) -> Iterator[str]:
    """Decode a file's pieces, and end every line with a line feed.

    The encoding is the one that a byte-order mark names, else `encoding`, else UTF-8.
    """
    pieces = iter(pieces)
    first = next(pieces, b"")
    marked = (name for mark, name in _MARKS if first.startswith(mark))
    encoding = next(marked, encoding or "UTF-8")
    name = encoding.removesuffix("-sig")
    newlines, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    try:
        for text in map(newlines.decode, codecs.iterdecode(chain([first], pieces), encoding)):
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise NotTextError(name, line, ", which holds a zero byte")
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        raise NotTextError(name, line + error.object.count(b"\n", 0, error.start)) from None
    except UnicodeError:  # With no mark, "utf-16" does not say which byte comes first.
        raise NotTextError(name, line) from None
    yield newlines.decode("", final=True)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object for `json`, which by itself would keep the last value of a repeated key."""
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if values[key] != value:
                raise RepeatedKeyError(f"the key {key!r:.50} is given twice")
    return values


def printable(text: str, limit: int = 400) -> str:
    """Shorten a stranger's text, and replace its control characters with spaces."""
    return "".join(c if c.isprintable() else " " for c in text[:limit])
