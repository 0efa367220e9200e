"""Reads numbers as spreadsheets write them, with either decimal mark and groups of thousands."""

import re
from collections.abc import Iterable
from typing import Literal

from node.poster.data.faults import DataError, quote
from node.poster.data.names import FULL_WIDTH

Mark = Literal[".", ","]

_TRUTHS = {"true": "1", "false": "0"}
_NEGATIVE = re.compile(r"\(([^()]+)\)|([^-]+)-")
_TIDY = FULL_WIDTH | str.maketrans("\u2212\u2019\u00a0\u202f\u2009", "-'   ")


def _pattern(mark: Mark, group: Mark) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}([{group} '])\d{{3}}(?:\1\d{{3}})*"
    number = rf"(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+"
    return re.compile(rf"[+-]?(?:{number})(?:[eE][+-]?\d{{1,4}})?", re.ASCII)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def plain_number(cell: str, mark: Mark) -> str | None:
    """Return the number as Python writes it, or None if the cell is none with this mark."""
    text = cell.translate(_TIDY).strip()
    if negative := _NEGATIVE.fullmatch(text):  # Accountants write -3 as (3) or 3-.
        text = "-" + (negative[1] or negative[2])
    match = _PATTERNS[mark].fullmatch(text)
    if match is None:
        return None
    return (text.replace(match[1], "") if match[1] else text).replace(mark, ".")


def is_number(cell: str) -> bool:
    return plain_number(cell, ".") is not None or plain_number(cell, ",") is not None


def quantity(cell: str, mark: Mark) -> float | None:
    """Return the value of a number, or of `true` or `false`."""
    text = plain_number(cell, mark) or _TRUTHS.get(cell.strip().lower())
    return None if text is None else float(text)


def rough_value(cell: str) -> float:
    return quantity(cell, ".") or quantity(cell, ",") or 0


def find_decimal_mark(cells: Iterable[tuple[str, str]], *, semicolons: bool) -> Mark:
    """Return the mark of the first cell that has only one reading, such as 0,5 or 1,234.5.

    Each of `cells` is the name of a row and the text of a cell.
    """
    doubtful: tuple[str, str] | None = None
    for row, cell in cells:
        with_point, with_comma = plain_number(cell, "."), plain_number(cell, ",")
        if (with_point is None) != (with_comma is None):
            return "." if with_comma is None else ","
        # Semicolons come from the countries where 1.234 is a thousand and more.
        if with_point != with_comma and ("," in cell or semicolons):
            doubtful = doubtful or (row, cell.strip())
    if doubtful is None:
        return "."
    row, cell = doubtful
    raise DataError(
        f"{row}: {quote(cell)} may have decimals or a thousands separator, and no other cell "
        "tells which.\nSave the table with commas between cells, decimal points and no separators."
    )
