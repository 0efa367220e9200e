"""Opens a CSV or TSV file as a table."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from node.poster.data.cells import RowBatch, Table
from node.poster.data.examples import Reading
from node.poster.data.files import whole_lines
from node.poster.data.layout import DELIMITERS, TableLayout, find_layout
from node.poster.data.rows import RowParser

_DECLARED_DELIMITER = re.compile(rf'"?sep=([{DELIMITERS}])"?[,;\t ]*\n', re.IGNORECASE)


def open_delimited(path: Path, reading: Reading) -> Table:
    declared = _DECLARED_DELIMITER.match(next(whole_lines(path, reading.encoding), ""))
    skipped, delimiters = (declared.end(), declared[1]) if declared else (0, DELIMITERS)

    def pieces() -> Iterator[str]:
        text = whole_lines(path, reading.encoding)
        yield next(text, "")[skipped:]
        yield from text

    layout = find_layout(list(islice(pieces(), 2)), delimiters, reading)
    header_row = layout.header[0]
    return Table(
        layout.names,
        lambda wanted: _batches(pieces(), layout, wanted),
        "CSV or TSV",
        header=f"Row {header_row}, the header," if header_row else "The table",
        semicolons=layout.delimiter == ";",
        left_out=_left_out(layout),
    )


def _left_out(layout: TableLayout) -> dict[str, str]:
    titles = (row for row, _ in layout.sample if row < layout.header[0])
    rows = [cells for row, cells in layout.sample if row > layout.header[0]]
    indexes = (
        column + 1
        for column, name in enumerate(layout.names)
        if not name and any("".join(cells[column : column + 1]).strip() for cells in rows)
    )
    return {f"row {row}": "above the header" for row in titles} | {
        f"column {column}": "a row index" for column in indexes
    }


def _batches(pieces: Iterator[str], layout: TableLayout, wanted: list[int]) -> Iterator[RowBatch]:
    last_row = None
    for rows in RowParser(layout.delimiter, layout.quotes, layout.check_lines).parse(pieces):
        examples = layout.find_examples(rows)
        if count := len(examples):
            last_row = rows.row(examples[-1])[1]
            cells = rows.cells.take(np.add.outer(wanted, rows.starts[examples]).ravel())
            columns = [cells.slice(start, count) for start in range(0, len(cells), count)]
            yield RowBatch(rows.numbers[examples], columns)
    if last_row:
        layout.check_last_row(last_row, wanted[-1])
