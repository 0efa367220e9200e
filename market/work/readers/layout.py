"""Finds the table in a delimited text: its delimiter, its header and its rows."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from market.work.readers.faults import DataError, quote
from market.work.readers.names import check_width, column_name, fold
from market.work.readers.numbers import is_number, plain_number
from market.work.readers.records import Records, Row

DELIMITERS = ",;\t|"

_SAMPLE_ROWS = 50


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header: Row
    names: tuple[str, ...]
    """One for each column up to the last that has a name. An index or a margin has ''."""

    @cached_property
    def header_may_repeat(self) -> bool:
        """As in files joined with `cat`. A header of numbers cannot be told from an example."""
        return not _may_be_data(self.header[1])

    def examples(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Of rows under the header, those that hold data. None is shorter than `names`."""
        header_row, header = self.header
        width = len(self.names)
        unnamed = [column for column, name in enumerate(self.names) if not name]
        repeats = [header, ["\ufeff" + header[0], *header[1:]]] if self.header_may_repeat else []
        for row, cells in rows:
            if cells in repeats:
                continue
            if len(cells) < width or "".join(cells[width:]).strip():
                raise DataError(
                    f"The header (row {header_row}) has {width} cells, but row {row} has "
                    f"{_used_width(cells)}. Mend or remove the row; a cell that holds "
                    f"{quote(self.delimiter)} needs quotes."
                )
            for column in unnamed:
                self._check_unnamed(row, column, cells[column])
            yield row, cells

    def _check_unnamed(self, row: int, column: int, cell: str) -> None:
        """A column with no name is left out, so it must be empty or a leading row index."""
        fractional = "." in (plain_number(cell, ".") or plain_number(cell, ",") or "")
        if cell.strip() and (fractional or any(self.names[:column])):
            raise DataError(
                f"Column {column + 1} has no name in the header, but row {row} holds "
                f"{quote(cell)} there. Name the column or remove it."
            )


def find_layout(start: str, delimiters: str, label: str | None, text: str | None) -> Layout:
    """From the first lines of a file, and the columns that the job names."""
    samples = {delimiter: _sample(start, delimiter) for delimiter in delimiters}
    widths = {delimiter: _usual_width(sample) for delimiter, sample in samples.items()}
    named = [name for name in (label, text) if name is not None]
    least_width = 1 if label is None and text is not None else 2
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
    _check_header(header, samples[delimiter])
    return Layout(delimiter, header, _names(header[1]))


def _sample(start: str, delimiter: str) -> list[Row]:
    """The first rows. A quote that is left open, as under the wrong delimiter, ends them."""
    sample: list[Row] = []
    with suppress(DataError):
        sample.extend(islice(Records(iter(()), delimiter).parse(start), _SAMPLE_ROWS))
    for _, cells in sample:
        check_width(len(cells))
    return sample


def _used_width(cells: list[str]) -> int:
    return next((end for end in range(len(cells), 0, -1) if cells[end - 1].strip()), 0)


def _usual_width(sample: list[Row]) -> int:
    counts = Counter(_used_width(cells) for _, cells in sample)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _possible_headers(sample: list[Row], least: int) -> Iterator[Row]:
    """Numbers can be names, such as years or wavelengths, but only in a table's first row."""
    widths = set()
    for row, cells in sample:
        width = _used_width(cells)
        if width >= least and not (width in widths and _may_be_data(cells)):
            yield row, cells
        widths.add(width)


def _header_score(cells: list[str], width: int, named: list[str]) -> tuple[int, bool, int]:
    """A header has the job's columns, is as wide as the data, and has more words than a title."""
    names = _names(cells)
    words = sum(1 for name in names if name and not is_number(name))
    return len(set(map(fold, named)) & set(map(fold, names))), len(names) == width, words


def _names(cells: list[str]) -> tuple[str, ...]:
    first, *others = map(column_name, cells[: _used_width(cells)])
    return (first.removeprefix("# "), *others)  # numpy.savetxt writes its header as a comment


def _may_be_data(cells: list[str]) -> bool:
    """Whether all cells but a label are numbers."""
    words = (cell for cell in cells if cell.strip() and not is_number(cell))
    return len(list(islice(words, 2))) < 2 and any(map(is_number, cells))


def _counts_columns(cells: list[str]) -> bool:
    """Whether the numbers run 0, 1, 2..., as pandas names the columns of an array."""
    numbers = [cell.strip() for cell in cells if is_number(cell)]
    return numbers in ([str(first + i) for i in range(len(numbers))] for first in (0, 1))


def _check_header(header: Row, sample: list[Row]) -> None:
    """Refuse to take an example for the header, or for a title above it."""
    header_row, names = header
    if all(is_number(name) for name in names if name.strip()) and not _counts_columns(names):
        raise DataError("The table has no header. Add a first row that names each column.")
    for row, cells in sample:
        if row < header_row and _used_width(cells) == _used_width(names) and _may_be_data(cells):
            raise DataError(
                f"Row {row} looks like an example, but no header comes before it. "
                "Start the table with a row that names each column."
            )
