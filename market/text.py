"""Text files as people save them, and text that must stay text on a terminal."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain
from pathlib import Path

from market.errors import InputError

MAX_JSON_DEPTH = 200

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_NOT_TEXT = "is not a text file in one known encoding: see line {:,}. Save it as UTF-8."
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)
_DEPTH_CHANGES = {"[": 1, "{": 1, "]": -1, "}": -1}


class NotTextError(ValueError):
    """Its message follows the name of the file."""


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
        raise InputError(f"{path} {error}") from None


def decode(pieces: Iterable[bytes]) -> Iterator[str]:
    """UTF-8, UTF-16, UTF-32 or Windows-1252 with any line ends, to text with line feeds."""
    decoder: codecs.IncrementalDecoder | None = None
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for index, data in enumerate(chain(filter(None, pieces), [b""])):
        if decoder is None and (encoding := _encoding(data, is_start=index == 0)):
            decoder = codecs.getincrementaldecoder(encoding)()
        try:
            text = decoder.decode(data, final=not data) if decoder else data.decode("ascii")
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise NotTextError(_NOT_TEXT.format(line)) from None
        text = newlines.decode(text, final=not data)
        if "\0" in text:
            raise NotTextError(_NOT_TEXT.format(line + text.count("\n", 0, text.index("\0"))))
        line += text.count("\n")
        yield text


def _encoding(data: bytes, *, is_start: bool) -> str | None:
    """None while the file has been ASCII, which fits both UTF-8 and Windows-1252."""
    if is_start:
        for mark, encoding in _MARKS:
            if data.startswith(mark):
                return encoding
        if b"\0" in data[:2]:
            return "utf-16-be" if data[0] == 0 else "utf-16-le"
    if data.isascii():
        return None
    # A stray byte in UTF-8 must be reported, and not garble all the other letters.
    text, used = codecs.utf_8_decode(data, "ignore", False)
    stray_bytes = used - len(text.encode())
    letters = len(text) - len(text.encode("ascii", "ignore"))
    return "utf-8" if letters >= stray_bytes else "cp1252"


def check_json_depth(text: str) -> None:
    """Importing py_ecc lifts the recursion limit so far that `json` would overflow the C stack."""
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH:
        changes = (_DEPTH_CHANGES.get(part, 0) for part in _STRING_OR_BRACKET.findall(text))
        if max(accumulate(changes)) > MAX_JSON_DEPTH:
            raise RecursionError


def printable(text: str, limit: int = 400) -> str:
    """Shorten a stranger's text and disarm its control characters."""
    return "".join(c if c.isprintable() else " " for c in text[:limit])
