"""CSV and TSV. Arrow splits the pieces that hold one example a line, and `csv` the others."""

import csv
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from node.poster.data.cells import RowBatch, Table
from node.poster.data.examples import Reading
from node.poster.data.files import whole_lines
from node.poster.data.layout import DELIMITERS, TableLayout, find_layout
from node.poster.data.records import Records, has_quoted_start

_DECLARED_DELIMITER = re.compile(rf'"?sep=([{DELIMITERS}])"?[,;\t ]*\n', re.IGNORECASE)
_MAX_ARROW_COLUMNS = 5000
"""Arrow's cost for each column outweighs its speed in a wider table."""


def open_delimited(path: Path, reading: Reading) -> Table:
    pieces = partial(whole_lines, path, reading.encoding)
    start = "".join(islice(pieces(), 2))
    declared = _DECLARED_DELIMITER.match(start)
    skipped, delimiters = (declared.end(), declared[1]) if declared else (0, DELIMITERS)
    layout = find_layout(start[skipped:], delimiters, reading)
    header_row = layout.header[0]
    return Table(
        layout.names,
        partial(_batches, pieces, skipped, layout),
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


def _batches(
    pieces: Callable[[], Iterator[str]], skipped: int, layout: TableLayout, wanted: list[int]
) -> Iterator[RowBatch]:
    text = pieces()
    text = chain(filter(None, [next(text, "")[skipped:]]), text)
    records = Records(text, layout.delimiter, layout.quotes, layout.check_lines)
    while records.row < layout.header[0] and (piece := records.next_piece()):
        next(records.parse(piece), None)
    last_line = ""
    while piece := records.next_piece():
        last_line = piece.rstrip(DELIMITERS + " \n").rpartition("\n")[2] or last_line
        if columns := _split_quickly(piece, layout, wanted):
            first, records.row = records.row + 1, records.row + len(columns[0])
            yield RowBatch(np.arange(first, records.row + 1), columns)
        elif rows := list(layout.examples(records.parse(piece))):
            cells = pa.array([row[i] for i in wanted for _, row in rows], pa.string())
            columns = [cells.slice(start, len(rows)) for start in range(0, len(cells), len(rows))]
            yield RowBatch(np.array([number for number, _ in rows]), columns)
    layout.check_last_line(last_line, wanted[-1])


def _split_quickly(piece: str, layout: TableLayout, wanted: list[int]) -> list[pa.Array] | None:
    """The wanted columns, if every line is an example that both readers would split alike."""
    width = len(layout.header[1])
    if width > _MAX_ARROW_COLUMNS or piece.startswith("\ufeff") or _has_odd_quotes(piece, layout):
        return None
    names, data = [str(column) for column in range(width)], piece.encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter,
                quote_char=layout.quotes is not False and '"',
                newlines_in_values=True,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.string())
            ),
        )
    except pa.ArrowInvalid:
        return None
    if table.num_rows != data.count(b"\n"):
        return None
    columns = table.combine_chunks().to_batches()[0].columns
    return [columns[i] for i in wanted] if _are_examples(columns, layout, wanted[-1]) else None


def _has_odd_quotes(piece: str, layout: TableLayout) -> bool:
    """Whether Arrow would misread a quote: after a space, closed in mid-cell, or left open."""
    if layout.quotes is False or '"' not in piece:
        return False
    last_line = piece[piece.rfind("\n", 0, -1) + 1 :]
    rows = csv.reader([last_line, "\n"], delimiter=layout.delimiter)
    return ' "' in piece or has_quoted_start(piece, layout.delimiter) or len(list(rows)) == 1


def _are_examples(columns: list[pa.Array], layout: TableLayout, probe: int) -> bool:
    """Whether no row is blank or a header, and unnamed columns hold only a leading index."""
    for index, column in enumerate(columns):
        if index >= len(layout.names) or not layout.names[index]:
            allowed = "^$" if any(layout.names[:index]) else "^[^.,]*$"
            if not pc.all(pc.match_substring_regex(column, allowed)).as_py():
                return False
    cells = pc.utf8_trim_whitespace(columns[probe])
    header = layout.header[1][probe].strip()
    suspects = ["", header, "\ufeff" + header] if layout.header_may_repeat else [""]
    return not pc.any(pc.is_in(cells, pa.array(suspects))).as_py()
