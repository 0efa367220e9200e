"""Compares names of columns and classes, whose spelling often varies by accident."""

import re
import unicodedata
from collections.abc import Sequence

from node.poster.data.faults import MAX_COLUMNS, DataError, quote_all

FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
"""This makes `str.translate` turn the letters and digits of East Asian keyboards into ASCII."""

_TIDY = FULL_WIDTH | dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060"))
_PANDAS_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__", re.IGNORECASE)
_TOTALS = {"total", "totals", "grand total", "subtotal", "sum"}
_CLASS_NAME = re.compile(r"(.* )?(class|category|species|code|id)")


def tidy(text: str) -> str:
    """Drop the differences that a reader cannot see."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_TIDY).split())


def fold(name: str) -> str:
    """Return what all spellings of a column's name have in common."""
    return tidy(name.replace("_", " ")).casefold()


def names_a_total(cell: str) -> bool:
    """Tell whether a cell holds a word that spreadsheets put before a row of totals."""
    return fold(cell).rstrip(":") in _TOTALS


def names_classes(name: str) -> bool:
    """Tell whether a column's name says that it holds classes, as `product_code` does."""
    return bool(_CLASS_NAME.fullmatch(fold(name)))


def column_name(text: str) -> str:
    """Return the tidied name, or '' for a column that pandas named itself."""
    name = tidy(text)
    return "" if _PANDAS_INDEX.fullmatch(name) else name


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise DataError(f"The table is over the limit of {MAX_COLUMNS:,} columns. Save it as NPZ.")


def matches(wanted: str, names: Sequence[str]) -> list[int]:
    """Return the columns with exactly this name or, failing that, with another spelling of it."""
    exact = [i for i, name in enumerate(names) if name and name == wanted]
    return exact or [i for i, name in enumerate(names) if name and fold(name) == fold(wanted)]


def split_names(given: Sequence[str], names: Sequence[str]) -> list[str]:
    """Read each "a,b" in a list of columns as two names, unless a column has that very name."""
    parts = ([text] if "," in text and matches(text, names) else text.split(",") for text in given)
    return [name.strip() for part in parts for name in part if name.strip()]


def positions_of(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the position among another file's `names` of each of the training file's columns."""
    columns, exact = {name: i for i, name in enumerate(names)}, set(wanted)
    respelled: dict[str, list[int]] = {}
    for name, column in columns.items():
        if name not in exact:
            respelled.setdefault(fold(name), []).append(column)
    found = {
        name: [columns[name]] if name in columns else respelled.pop(fold(name), [])
        for name in wanted
    }
    if missing := [name for name, places in found.items() if not places]:
        raise DataError(
            f"The training file has {quote_all(missing)} and this one does not. "
            "Give both the same columns."
        )
    if unclear := [name for name, places in found.items() if len(places) > 1]:
        raise DataError(f"Several columns are named like {quote_all(unclear)}. Rename the others.")
    return [found[name][0] for name in wanted]
