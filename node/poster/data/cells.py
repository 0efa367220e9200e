"""A table of any format as batches of Arrow columns, and their cells as numbers or text."""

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

NESTED = "\0nested"
"""Stands for a cell that holds an object, or anything else that is not a number or a text."""
NESTED_FAULT = "the cell holds a nested or binary value. Give each value a column of its own"

_MAY_TELL_THE_MARK = r"^[^a-df-zA-DF-Z]*[.,\x{ff0c}\x{ff0e}][^a-df-zA-DF-Z]*$"
_READS_BOTH_WAYS = r"^\s*[+-]?[1-9]\d{{0,2}}[{}]\d{{3}}\s*$"


@dataclass(frozen=True)
class RowBatch:
    rows: Array
    """The number by which the user finds each row."""
    columns: Sequence[pa.Array]
    """Each holds strings, numbers, or lists of either."""


@dataclass(frozen=True)
class Table:
    names: tuple[str, ...]
    """A column named '' is left out."""
    batches: Callable[[list[int]], Iterator[RowBatch]]
    """Gives these columns of all rows. No batch is empty. It may be called again."""
    format: Format
    header: str = "The table"
    """Where the names are."""
    unit: str = "Row"
    semicolons: bool = False
    late_names: set[str] | None = None
    """These are the JSON keys that the first example lacks. `batches` adds each that it meets."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """What the file holds beside its named columns, with the reason why it is not read."""

    def place(self, row: int, column: str) -> str:
        return f"{self.unit} {row}, column {quote(column)}"


def is_list(column: pa.Array) -> bool:
    return bool(pa.types.is_list(column.type))


def as_text(column: pa.Array) -> pa.Array:
    return column.cast(pa.string()).fill_null("")


class Numbers:
    """Reads cells as numbers. It looks for the decimal mark only once a cell needs it."""

    def __init__(self, table: Table, columns: list[int]) -> None:
        self._table, self._columns = table, columns
        self._mark: Mark | None = None

    @property
    def mark(self) -> Mark:
        if self._mark is None:
            self._mark = find_decimal_mark(self._telling(), semicolons=self._table.semicolons)
        return self._mark

    def read(self, columns: Sequence[pa.Array]) -> Array:
        """Float32 of shape (rows, values), which is not finite wherever a cell is bad."""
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
        floats += 0  # -0 becomes 0, as a spreadsheet would save it
        return floats

    def fault(self, cell: object, remedy: str) -> str:
        """Why `read` gave no finite number for this cell."""
        text = "" if cell is None else str(cell).strip()
        if not text:
            return f"the cell is empty. Fill it in or {remedy}."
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
        values = self._plain(pc.ascii_trim_whitespace(cells))
        return self._spelled(cells) if values is None else values

    def _plain(self, cells: pa.Array) -> Array | None:
        """Most cells are plain numbers, which Arrow reads many times faster."""
        data = _characters(cells)
        if _has_mark(data) and self.mark == ",":
            if b"." in data:
                return None
            cells = pc.replace_substring(cells, ",", ".")
        # Arrow tries every cell before it reports the first failure, and failures are slow.
        with suppress(pa.ArrowInvalid):
            _floats(cells[:: len(cells) // 64 + 1])
            return _floats(cells)
        return None

    def _spelled(self, cells: pa.Array) -> Array:
        encoded = as_text(cells).dictionary_encode()
        mark = self.mark_for(encoded.dictionary)
        values = [quantity(cell, mark) for cell in encoded.dictionary.to_pylist()]
        chosen: Array = np.array(values, np.float64)[encoded.indices.to_numpy()]
        return chosen

    def mark_for(self, cells: pa.Array) -> Mark:
        """Either mark serves where no number has one, and that saves a pass over the table."""
        if self._mark is None and not pc.any(_matching(cells, _MAY_TELL_THE_MARK)).as_py():
            return "."
        return self.mark

    def _telling(self) -> Iterator[tuple[str, str]]:
        """The cells that may show the mark, row by row. One like 1.234 stands for all such."""
        for batch in self._table.batches(self._columns):
            columns = [column for column in batch.columns if column.type == pa.string()]
            if not columns:
                continue
            cells = as_text(pa.concat_arrays(columns))
            telling = _mask(_matching(cells, _MAY_TELL_THE_MARK), len(columns))
            for mark in ".,":
                alike = _mask(_matching(cells, _READS_BOTH_WAYS.format(mark)), len(columns))
                telling[np.flatnonzero(alike)[1:]] = False
            for index in np.flatnonzero(telling):
                row, column = divmod(int(index), len(columns))
                yield f"{self._table.unit} {batch.rows[row]}", columns[column][row].as_py()


def check_lists(
    table: Table, name: str, batch: RowBatch, column: pa.Array, width: int | None
) -> None:
    """Every row must hold a list of `width` values or, if that is None, no list."""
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


def spell_out(table: Table, name: str, batch: RowBatch, cells: pa.Array) -> tuple[list[str], Array]:
    """The distinct texts of a column of single values, and which of them each cell has."""
    check_lists(table, name, batch, cells, None)
    encoded = as_text(cells).dictionary_encode()
    spellings, choices = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    if NESTED in spellings:
        row = batch.rows[(choices == spellings.index(NESTED)).argmax()]
        raise DataError(f"{table.place(row, name)}: {NESTED_FAULT}.")
    return spellings, choices


def list_lengths(column: pa.Array) -> Array:
    """-1 where a cell is not a list."""
    if not is_list(column):
        return np.full(len(column), -1)
    lengths: Array = column.value_lengths().fill_null(-1).to_numpy()
    return lengths


def _floats(cells: pa.Array) -> Array:
    values: Array = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return values


def _characters(cells: pa.Array) -> bytes:
    data = cells.buffers()[2]
    return b"" if data is None else bytes(data.to_pybytes())


def _has_mark(data: bytes) -> bool:
    return b"." in data or b"," in data


def _matching(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, pattern)


def _mask(found: pa.Array, columns: int) -> Array:
    """From column by column to row by row."""
    mask: Array = found.to_numpy(zero_copy_only=False).reshape(columns, -1).T.flatten()
    return mask
