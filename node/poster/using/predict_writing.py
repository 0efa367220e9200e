"""Write rows of predictions as CSV or as JSON Lines."""

import csv
import json
from collections.abc import Sequence
from typing import TextIO

from node.poster.records.spreadsheets import value_cell
from node.poster.using.predict_request import Cell

JSON_SUFFIXES = (".jsonl", ".ndjson")


class RowWriter:
    def __init__(self, file: TextIO, *, as_json: bool) -> None:
        self._file, self._csv = file, None if as_json else csv.writer(file, lineterminator="\n")
        self._names: Sequence[Cell] = ()
        self.examples = 0

    def write(self, cells: Sequence[Cell]) -> None:
        if self._csv:
            self._csv.writerow(map(_csv_cell, cells))
        elif self._names:
            self._file.write(json.dumps(dict(zip(self._names, cells, strict=True))) + "\n")
        self.examples += bool(self._names)
        self._names = self._names or cells


def _csv_cell(cell: Cell) -> str:
    return value_cell(" ".join(cell) if isinstance(cell, list) else str(cell))
