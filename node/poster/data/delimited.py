"""Opens a CSV or TSV file as a table, by finding its delimiter, its header and its rows."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from market.compute.program.tensors import Array
from node.poster.data.cells import RowBatch, Table
from node.poster.data.examples import Reading
from node.poster.data.faults import DataError, quote
from node.poster.data.files import whole_lines
from node.poster.data.headers import check_header, may_be_data
from node.poster.data.names import check_width, column_name, fold, names_a_total
from node.poster.data.numbers import is_number, plain_number
from node.poster.data.problems import Problems
from node.poster.data.rows import Row, RowParser, Rows, used_width

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 50
_DECLARED_DELIMITER = re.compile(rf'"?sep=([{_DELIMITERS}])"?[,;\t ]*\n', re.IGNORECASE)


def open_delimited(path: Path, reading: Reading) -> Table:
    declared = _DECLARED_DELIMITER.match(next(whole_lines(path, reading.encoding), ""))
    skipped, delimiters = (declared.end(), declared[1]) if declared else (0, _DELIMITERS)

    def pieces() -> Iterator[str]:
        text = whole_lines(path, reading.encoding)
        yield next(text, "")[skipped:]
        yield from text

    return open_pieces(pieces, delimiters, reading)


def open_pieces(pieces: Callable[[], Iterator[str]], delimiters: str, reading: Reading) -> Table:
    """Open a text, which `pieces` yields in whole lines, whose delimiter is among `delimiters`."""
    layout = _find_layout(list(islice(pieces(), 2)), delimiters, reading)
    header_row = layout.header[0]
    return Table(
        layout.names,
        lambda wanted: layout.batches(pieces(), wanted),
        "CSV or TSV",
        header=f"Row {header_row}, the header," if header_row else "The table",
        semicolons=layout.delimiter == ";",
        left_out=layout.left_out(),
    )


@dataclass(frozen=True)
class _TableLayout:
    delimiter: str
    quotes: bool | None
    header: Row
    """A table with no header gets a row 0 that holds the columns' numbers."""
    names: tuple[str, ...]
    """These run up to the last column that has a name. An index or a margin is named ''."""
    sample: list[Row]
    """These are the first rows of the file."""

    def left_out(self) -> dict[str, str]:
        reasons = {f"row {r}": "above the header" for r, _ in self.sample if r < self.header[0]}
        for column in self._unnamed:
            if any(cell.strip() for cell in self._sampled(column)):
                reasons[f"column {column + 1}"] = "a row index"
        return reasons

    def batches(self, pieces: Iterator[str], wanted: list[int]) -> Iterator[RowBatch]:
        """Yield the rows that hold data. At the end, refuse all that do not fit."""
        last_row, problems = None, Problems()
        parser = RowParser(self.delimiter, self.quotes, self._check_lines)
        for rows in problems.until_broken(parser.parse(pieces)):
            is_example = rows.numbers > self.header[0]
            for index in np.flatnonzero(is_example & self._are_doubtful(rows)).tolist():
                try:
                    is_example[index] = self._is_example(*rows.row(index))
                except DataError as error:
                    is_example[index] = False
                    problems.add_broken_row(error, f"row {rows.numbers[index]}")
            examples = np.flatnonzero(is_example)
            if count := len(examples):
                last_row = rows.row(examples[-1])[1]
                cells = rows.cells.take(np.add.outer(wanted, rows.starts[examples]).ravel())
                columns = [cells.slice(start, count) for start in range(0, len(cells), count)]
                yield RowBatch(rows.numbers[examples], columns)
        if last_row:
            with problems.collecting("totals"):
                self._check_last_row(last_row, wanted[-1])
        problems.refuse()

    def _sampled(self, column: int) -> list[str]:
        rows = (cells for row, cells in self.sample if row > self.header[0])
        return [cells[column] for cells in rows if column < len(cells)]

    def _check_lines(self, row: int, lines: list[str]) -> None:
        """Refuse a quoted cell whose lines could as well be rows between two stray quotes."""
        rows = [line.split(self.delimiter) for line in lines if line.strip()]
        if self.quotes is None and len(self.names) > 1 and all(map(self._could_be_row, rows)):
            raise DataError(
                f"A quote in row {row} joins {len(lines):,} lines into one row, but each of them "
                "looks like a row of its own.\nIf quotes are just text, set [data] quotes = false. "
                "If that cell does span lines, set [data] quotes = true."
            )

    def _check_last_row(self, cells: list[str], label: int) -> None:
        """Refuse a row of totals. A label named like one is checked with the other labels."""
        word, *others = (cell.strip(' "') for cell in cells)
        are_numbers = any(others) and all(map(is_number, filter(None, others)))
        is_rare = sum(sampled[0].strip() == word for _, sampled in self.sample) <= 1
        if label and names_a_total(word) and are_numbers and is_rare:
            raise DataError("The last row holds totals, not an example. Remove it.")

    def _are_doubtful(self, rows: Rows) -> Array:
        """Mark, for all rows at once, those that `_is_example` may skip or refuse."""
        width = len(self.names)
        doubtful: Array = (rows.widths < width) | (rows.used_widths > width)
        last_cells = pc.utf8_ltrim(rows.column(width - 1), " \ufeff")
        last_name = pa.scalar(self.header[1][width - 1].lstrip(" \ufeff"))
        doubtful |= np.asarray(pc.equal(last_cells, last_name))
        for column in self._unnamed:
            pattern = r"\S" if any(self.names[:column]) else r"[.,\x{ff0c}\x{ff0e}]"
            doubtful |= np.asarray(pc.match_substring_regex(rows.column(column), pattern))
        return doubtful

    def _is_example(self, row: int, cells: list[str]) -> bool:
        if cells in self._repeated_headers:
            return False
        if not used_width(cells) <= len(self.names) <= len(cells):
            raise DataError(self._wrong_width(row, cells))
        # A column with no name is left out, so it must be empty or a leading row index.
        for column in self._unnamed:
            cell = cells[column]
            fractional = "." in (plain_number(cell, ".") or plain_number(cell, ",") or "")
            if cell.strip() and (fractional or any(self.names[:column])):
                raise DataError(
                    f"Column {column + 1} has no name in the header, but row {row} holds "
                    f"{quote(cell)} there. Name the column or remove it."
                )
        return True

    @cached_property
    def _unnamed(self) -> list[int]:
        return [column for column, name in enumerate(self.names) if not name]

    @cached_property
    def _repeated_headers(self) -> list[list[str]]:
        """Files joined with `cat` repeat the header. One of numbers cannot be told from data."""
        header = self.header[1]
        return [] if may_be_data(header) else [header, ["\ufeff" + header[0], *header[1:]]]

    def _could_be_row(self, cells: list[str]) -> bool:
        """Whether a line inside a quoted cell could be a row of the table.

        It must have the table's width. Prose has commas and semicolons, so with those delimiters
        one of its cells must also be like the others in its column.
        """
        if not used_width(cells) <= len(self.names) <= len(cells):
            return False
        return self.delimiter in "\t|" or any(
            _kind(cell) in kinds for cell, kinds in zip(cells, self._kinds, strict=False)
        )

    @cached_property
    def _kinds(self) -> list[set[str]]:
        """Return the texts that each column holds in the first rows, with all numbers as one."""
        return [set(map(_kind, self._sampled(column))) - {""} for column in range(len(self.names))]

    def _wrong_width(self, row: int, cells: list[str]) -> str:
        first = f"The header (row {self.header[0]})" if self.header[0] else "A row of this table"
        fault = f"{first} has {len(self.names)} cells, but row {row} has {used_width(cells)}."
        delimiter = quote(self.delimiter)
        if len(cells) < len(self.names):
            return f"{fault} Add the missing cells, or remove the row."
        if self.quotes is False:
            return (
                f"{fault} With [data] quotes = false, no cell can hold {delimiter}. Mend the row."
            )
        return f"{fault} Mend or remove the row; a cell that holds {delimiter} needs quotes."


def _find_layout(start: list[str], delimiters: str, reading: Reading) -> _TableLayout:
    """Find the layout from the first pieces of a file, and the columns that the job names."""
    label, text, quotes = reading.label, reading.text, reading.quotes
    samples = {delimiter: _sample(start, delimiter, quotes) for delimiter in delimiters}
    widths = {delimiter: _usual_width(sample) for delimiter, sample in samples.items()}
    named = [name for name in (label, text, *reading.wanted[:_SAMPLE_ROWS]) if name is not None]
    least_width = 1 if len(reading.wanted) == 1 or (label is None and text is not None) else 2
    if reading.header is False and max(widths.values()):
        delimiter = max(delimiters, key=lambda each: (widths[each] > 1, _evenness(samples[each])))
        names = [str(column + 1) for column in range(widths[delimiter])]
        return _TableLayout(delimiter, quotes, (0, names), tuple(names), samples[delimiter])
    candidates = [
        (_header_score(cells, widths[delimiter], named), delimiter, (row, cells))
        for delimiter, sample in samples.items()
        for row, cells in _possible_headers(sample, least_width)
    ]
    if not candidates:
        raise DataError(
            "There is no table of two or more columns. Give a header row and a row for each "
            "example, with commas, semicolons or tabs between cells."
        )
    _, delimiter, header = max(candidates, key=lambda candidate: candidate[0])
    # Where the columns are known, a row that lacks their names is refused for that.
    if reading.header is None and not reading.wanted:
        check_header(header, samples[delimiter], label, text)
    return _TableLayout(delimiter, quotes, header, _names(header[1]), samples[delimiter])


def _kind(cell: str) -> str:
    return "0" if is_number(cell) else cell.strip()


def _evenness(sample: list[Row]) -> tuple[float, bool]:
    """Score a delimiter by its share of even rows. A comma loses a tie with a semicolon."""
    width = _usual_width(sample)
    share = sum(used_width(cells) == width for _, cells in sample) / max(len(sample), 1)
    return share, not any(";" in cell or "\t" in cell for _, cells in sample for cell in cells)


def _sample(start: list[str], delimiter: str, quotes: bool | None) -> list[Row]:
    """Return the first rows. A quote left open, as under the wrong delimiter, ends them."""
    sample: list[Row] = []
    with suppress(DataError):
        for rows in RowParser(delimiter, quotes).parse(start):
            sample += map(rows.row, range(len(rows.numbers))[: _SAMPLE_ROWS - len(sample)])
            if len(sample) == _SAMPLE_ROWS:
                break
    for _, cells in sample:
        check_width(len(cells))
    return sample


def _usual_width(sample: list[Row]) -> int:
    counts = Counter(used_width(cells) for _, cells in sample)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _possible_headers(sample: list[Row], least: int) -> Iterator[Row]:
    """Yield the candidates. Numbers, such as years, can be names only in a table's first row."""
    widths = set()
    for row, cells in sample:
        width = used_width(cells)
        if width >= least and not (width in widths and may_be_data(cells)):
            yield row, cells
        widths.add(width)


def _header_score(cells: list[str], width: int, named: list[str]) -> tuple[int, bool, int]:
    """A header has the job's columns, is as wide as the data, and has more words than a title."""
    names = _names(cells)
    words = sum(1 for name in names if name and not is_number(name))
    return len(set(map(fold, named)) & set(map(fold, names))), len(names) == width, words


def _names(cells: list[str]) -> tuple[str, ...]:
    first, *others = map(column_name, cells[: used_width(cells)])
    return (first.removeprefix("# "), *others)  # numpy.savetxt makes its header a comment.
