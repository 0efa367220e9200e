"""Presents a table of any format as batches of Arrow columns, and reads their cells."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from market.compute.program.tensors import Array
from node.poster.data.examples import Format
from node.poster.data.faults import DataError, quote
from node.poster.data.numbers import Mark, find_decimal_mark, is_number, quantity
from node.poster.data.problems import SHOWN_PLACES, Problems

NESTED = "\0nested"
"""This stands for a cell that holds an object, or anything else but a number or a text."""
NESTED_FAULT = "the cell holds a nested or binary value. Give each value a column of its own"

_MAY_SHOW_THE_MARK = r"^[^a-df-zA-DF-Z]*[.,\x{ff0c}\x{ff0e}][^a-df-zA-DF-Z]*$"
_READS_BOTH_WAYS = r"^\s*[+-]?[1-9]\d{{0,2}}[{}]\d{{3}}\s*$"


@dataclass(frozen=True)
class RowBatch:
    rows: Array
    """These are the numbers by which the user finds the rows."""
    columns: Sequence[pa.Array]
    """Each holds strings, numbers, or lists of either."""


@dataclass(frozen=True)
class Table:
    names: tuple[str, ...]
    """A column named '' is left out."""
    batches: Callable[[list[int]], Iterator[RowBatch]]
    """Each call yields the given columns of all rows, in batches that are never empty."""
    format: Format
    header: str = "The table"
    """This says, in a message, where the names are."""
    unit: str = "Row"
    semicolons: bool = False
    late_names: set[str] | None = None
    """These are the JSON keys that the first example lacks. `batches` adds each that it meets."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """This maps what the file holds beside its named columns to the reason why it is not read."""

    def place(self, row: int, column: str) -> str:
        return f"{self.unit} {row}, column {quote(column)}"


def is_list(column: pa.Array) -> bool:
    return bool(pa.types.is_list(column.type))


def as_text(column: pa.Array) -> pa.Array:
    return column.cast(pa.string()).fill_null("")


class NumberReader:
    """A reader of numbers. It looks for the decimal mark only once a cell needs it."""

    def __init__(self, table: Table, columns: list[int], problems: Problems) -> None:
        self._table, self._columns, self.problems = table, columns, problems
        self._mark: Mark | None = None

    @property
    def mark(self) -> Mark:
        if self._mark is None:
            self._mark = "."
            with self.problems.collecting(self):
                self._mark = find_decimal_mark(
                    self._cells_with_marks(), semicolons=self._table.semicolons
                )
        return self._mark

    def read(self, columns: Sequence[pa.Array]) -> Array:
        """Return float32 of shape (rows, values), which is not finite wherever a cell is bad."""
        rows = len(columns[0])
        values = None
        if all(column.type == pa.string() for column in columns):
            values = self._plain(pa.concat_arrays(columns))
        if values is None:
            values = np.hstack([self._column(column).reshape(rows, -1) for column in columns])
        else:
            values = values.reshape(-1, rows).T
        with np.errstate(over="ignore"):
            floats = values.astype(np.float32, order="C")
        floats += 0  # This turns -0 into 0, as a spreadsheet would save it.
        return floats

    def fault(self, cell: object, remedy: str) -> str:
        """Explain why `read` gave no finite number for this cell."""
        text = str(cell).strip()
        if text == NESTED:
            return f"{NESTED_FAULT}, or {remedy}."
        if not is_number(text):
            return (
                f"{quote(text)} is not a finite number. "
                f"Write a plain number, with no unit, or {remedy}."
            )
        if isinstance(cell, str) and quantity(text, self.mark) is None:
            return (
                f"{quote(text)} does not fit the decimal mark {self.mark!r} of earlier cells. "
                "Use one decimal mark throughout."
            )
        return f"{quote(text)} is too large for float32. Scale the column down."

    def _column(self, column: pa.Array) -> Array:
        cells = column.flatten() if is_list(column) else column
        if cells.type != pa.string():
            return _floats(cells)
        if (plain := self._plain(pc.ascii_trim_whitespace(cells))) is not None:
            return plain
        encoded = as_text(cells).dictionary_encode()
        mark = self.mark_for(encoded.dictionary)
        values = [quantity(cell, mark) for cell in encoded.dictionary.to_pylist()]
        chosen: Array = np.array(values, np.float64)[encoded.indices.to_numpy()]
        return chosen

    def _plain(self, cells: pa.Array) -> Array | None:
        """Let Arrow read the cells if all are plain numbers, which is many times faster."""
        data = bytes(cells.buffers()[2] or b"")
        if (b"." in data or b"," in data) and self.mark == ",":
            if b"." in data:
                return None
            cells = pc.replace_substring(cells, ",", ".")
        # Arrow tries every cell before it reports the first failure, and failures are slow.
        with suppress(pa.ArrowInvalid):
            _floats(cells[:: len(cells) // 64 + 1])
            return _floats(cells)
        return None

    def mark_for(self, cells: pa.Array) -> Mark:
        """Return the decimal mark. If no cell has one, either serves, and no search is made."""
        if self._mark is None and not _matching([cells], _MAY_SHOW_THE_MARK).any():
            return "."
        return self.mark

    def _cells_with_marks(self) -> Iterator[tuple[str, str]]:
        """Yield the cells that may show the mark. Of those like 1.234, the first is enough."""
        for batch in looking_ahead(self._table, self._columns):
            columns = [column for column in batch.columns if column.type == pa.string()]
            if not columns:
                continue
            has_mark = _matching(columns, _MAY_SHOW_THE_MARK)
            for mark in ".,":
                alike = _matching(columns, _READS_BOTH_WAYS.format(mark))
                has_mark[np.flatnonzero(alike)[1:]] = False
            for index in np.flatnonzero(has_mark):
                row, column = divmod(int(index), len(columns))
                yield f"{self._table.unit} {batch.rows[row]}", columns[column][row].as_py()


def looking_ahead(table: Table, columns: list[int]) -> Iterator[RowBatch]:
    """Yield the batches that can be read. Any fault is left to the pass that reads every row."""
    with suppress(DataError):
        yield from table.batches(columns)


def note_cells(
    problems: Problems,
    table: Table,
    name: str,
    rows: Array,
    cells: pa.Array,
    wrong: Array,
    explain: Callable[[object], str],
) -> None:
    """Add the `wrong` cells of a column to `problems`. `explain` says what is wrong with one."""
    if first := np.flatnonzero(wrong)[:SHOWN_PLACES].tolist():
        fault = f"{table.place(rows[first[0]], name)}: {explain(cells[first[0]].as_py())}"
        texts = as_text(cells.take(first)).to_pylist()
        places = [
            f"{table.unit.lower()} {row}" + (f" ({quote(text)})" if text != NESTED else "")
            for row, text in zip(rows[first], texts, strict=True)
        ]
        problems.add(name, fault, places, int(wrong.sum()))


def check_lists(
    table: Table, name: str, batch: RowBatch, column: pa.Array, width: int | None
) -> None:
    """Check that every cell holds a list of `width` values or, if that is None, no list."""
    lengths = list_lengths(column)
    wrong = lengths != (-1 if width is None else width)
    if wrong.any():
        index = int(wrong.argmax())
        found = f"a list of {lengths[index]}" if lengths[index] >= 0 else "no list"
        wanted = "a single value" if width is None else f"a list of {width}"
        raise DataError(
            f"{table.place(batch.rows[index], name)}: the cell holds {found}, where {wanted} "
            "belongs. Mend or remove the row."
        )


def distinct_texts(
    table: Table, name: str, batch: RowBatch, cells: pa.Array
) -> tuple[list[str], Array]:
    """Return the distinct texts of a column of single values, and which of them each cell has."""
    check_lists(table, name, batch, cells, None)
    encoded = as_text(cells).dictionary_encode()
    spellings, choices = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    if NESTED in spellings:
        row = batch.rows[(choices == spellings.index(NESTED)).argmax()]
        raise DataError(f"{table.place(row, name)}: {NESTED_FAULT}.")
    return spellings, choices


def list_lengths(column: pa.Array) -> Array:
    """Return the length of each cell's list, or -1 where the cell is not a list."""
    if not is_list(column):
        return np.full(len(column), -1)
    return np.asarray(column.value_lengths().fill_null(-1))


def _floats(cells: pa.Array) -> Array:
    return np.asarray(cells.cast(pa.float64(), safe=False))


def _matching(columns: list[pa.Array], pattern: str) -> Array:
    """Return whether each cell matches the pattern, row by row."""
    found = pc.match_substring_regex(as_text(pa.concat_arrays(columns)), pattern)
    return np.asarray(found).reshape(len(columns), -1).T.flatten()
