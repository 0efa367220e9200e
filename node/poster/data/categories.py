"""Turns a table's column of categories into a column of ones and zeros for each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from market.compute.program.tensors import Array
from node.poster.data.cells import RowBatch, Table, distinct_texts
from node.poster.data.classes import shortest_decimal
from node.poster.data.faults import DataError, quote
from node.poster.data.names import tidy
from node.poster.data.numbers import plain_number

MAX_CATEGORIES = 256
_BATCH_CELLS = 1 << 21


def find_categories(table: Table, columns: Sequence[int], label: int) -> list[list[str]]:
    """Return the sorted categories of each of the columns."""
    found: dict[int, set[str]] = {column: set() for column in columns}
    # The CSV reader takes the last column for the label, to tell a row of totals.
    for batch in table.batches([*columns, label]):
        for column, cells in zip(columns, batch.columns[:-1], strict=True):
            found[column].update(filter(None, _read(table, column, batch, cells)[0]))
            if len(found[column]) > MAX_CATEGORIES:
                raise DataError(
                    f"{quote(table.names[column])} has over {MAX_CATEGORIES} categories. Group "
                    "them, or move it from [data] categories to [data] ignore."
                )
    return [sorted(found[column]) for column in columns]


def one_hot(table: Table, categories: Mapping[int, tuple[str, Sequence[str]]]) -> Table:
    """Give each category a column. A value that is not among `categories` gives only zeros."""
    sources: list[tuple[int, str | None]] = []
    for column in range(len(table.names)):
        values = categories[column][1] if column in categories else [None]
        sources += [(column, value) for value in values]

    def batches(wanted: list[int]) -> Iterator[RowBatch]:
        chosen = [sources[index] for index in wanted]
        columns = list(dict.fromkeys(column for column, _ in chosen))
        for batch in _in_slices(table.batches(columns), max(_BATCH_CELLS // len(wanted), 1)):
            cells = dict(zip(columns, batch.columns, strict=True))
            read = {c: _read(table, c, batch, cells[c]) for c in columns if c in categories}
            yield RowBatch(
                batch.rows, [cells[c] if v is None else _ones(*read[c], v) for c, v in chosen]
            )

    names = (table.names[c] if v is None else f"{categories[c][0]}={v}" for c, v in sources)
    return replace(table, names=tuple(names), batches=batches)


def _read(table: Table, column: int, batch: RowBatch, cells: pa.Array) -> tuple[list[str], Array]:
    """Return the category of each spelling, and the spelling of each cell."""
    spellings, choices = distinct_texts(table, table.names[column], batch, cells)
    return list(map(_category, spellings)), choices


def _category(spelling: str) -> str:
    number = plain_number(spelling, ".") or plain_number(spelling, ",")
    return shortest_decimal(number) if number else tidy(spelling).casefold().rstrip(".,;")


def _ones(found: list[str], choices: Array, wanted: str) -> pa.Array:
    return pa.array(np.array([each == wanted for each in found], np.int8)[choices])


def _in_slices(batches: Iterator[RowBatch], rows: int) -> Iterator[RowBatch]:
    for batch in batches:
        for start in range(0, len(batch.rows), rows):
            columns = [column.slice(start, rows) for column in batch.columns]
            yield RowBatch(batch.rows[start : start + rows], columns)
