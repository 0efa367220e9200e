"""Write rows of predictions as CSV or as JSON Lines."""

import csv
import json
import re
from collections.abc import Sequence
from typing import TextIO

from market.base.text import printable
from node.poster.using.predict_request import Cell

JSON_SUFFIXES = (".jsonl", ".ndjson")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_FORMULA = re.compile(r'(?:^|(?<=[;\t]))(?=[\s"]*[=+@-])')
"""Where semicolons or tabs part the cells, a spreadsheet also starts one after each of those."""


class RowWriter:
    def __init__(self, file: TextIO, *, as_json: bool) -> None:
        self._file, self._csv = file, None if as_json else csv.writer(file, lineterminator="\n")
        self._names: Sequence[Cell] = ()
        self.examples = 0

    def write(self, cells: Sequence[Cell]) -> None:
        if self._csv:
            self._csv.writerow(map(_as_text, cells))
        elif self._names:
            self._file.write(json.dumps(dict(zip(self._names, cells, strict=True))) + "\n")
        self.examples += bool(self._names)
        self._names = self._names or cells


def _as_text(cell: Cell) -> str:
    """Keep a spreadsheet from reading a cell as a formula, and a terminal from obeying it."""
    text = " ".join(cell) if isinstance(cell, list) else str(cell)
    if _NUMBER.fullmatch(text):
        return text
    lines = (printable(line, len(line)) for line in text.split("\n"))
    return "\n".join(_FORMULA.sub("'", line) for line in lines)
