"""The rows of a delimited text that comes in pieces, where a quoted cell may span two of them."""

import csv
import io
import re
from collections.abc import Callable, Iterator

from node.poster.data.faults import MAX_ROW_CHARACTERS, DataError

Row = tuple[int, list[str]]
"""Cells, with the row number that a spreadsheet shows for them."""


def used_width(cells: list[str]) -> int:
    """Count a row's cells up to the last that is not blank."""
    return next((end for end in range(len(cells), 0, -1) if cells[end - 1].strip()), 0)


def has_quoted_start(text: str, delimiter: str) -> bool:
    """Whether a cell may go on after its closing quote, as `"Hi" she said` does."""
    edge = re.escape(delimiter)
    return bool(re.search(rf'"(?<![^{edge}\n ]")(?:[^"]++|"")*+" *+[^{edge}\n]', text))


def _with_quotes_kept(line: str, delimiter: str, cells: list[str]) -> list[str]:
    """Give its quotes back to each cell that only starts with a quotation."""
    edge = re.escape(delimiter)
    written = re.findall(rf'{edge} *+("(?:[^"]++|"")*+"|)([^{edge}\n]*+)', delimiter + line)
    return [
        quoted + rest if quoted and rest.strip() else cell
        for (quoted, rest), cell in zip(written, cells, strict=False)
    ]


class Records:
    def __init__(
        self,
        pieces: Iterator[str],
        delimiter: str,
        quotes: bool | None,
        check_lines: Callable[[int, list[str]], None] | None = None,
    ) -> None:
        """`check_lines` is given the number and the lines of each row that has several."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        self.row = 0
        """How many rows came before the next piece."""
        self._pieces = pieces
        self._delimiter = delimiter
        self._has_quotes = quotes is not False
        self._check_lines = check_lines
        self._unread = io.StringIO()

    def next_piece(self) -> str:
        """Whole lines, the first of which starts a row. Empty at the end."""
        return self._unread.read() or next(self._pieces, "")

    def parse(self, piece: str) -> Iterator[Row]:
        """The rows that start in `piece` and are not blank. Any not taken are the next piece."""
        self._unread = own = io.StringIO(piece)
        lines: list[str] = []
        try:
            for cells in self._reader(self._lines(lines), strict=False):
                if len(lines) > 1:
                    # A stray quote would join rows up to the next one, wherever that stands.
                    next(self._reader(iter(lines), strict=True))
                    if self._check_lines:
                        self._check_lines(self.row + 1, lines)
                elif self._has_quotes and has_quoted_start(lines[0], self._delimiter):
                    cells = _with_quotes_kept(lines[0], self._delimiter, cells)
                lines.clear()
                self.row += 1
                if any(map(str.strip, cells)):
                    yield self.row, cells
                if self._unread is not own or own.tell() == len(piece):
                    return
        except csv.Error:
            raise DataError(
                f"Row {self.row + 1} has a quote that is never closed, or is over the limit of "
                f'{MAX_ROW_CHARACTERS:,} characters. In a quoted cell, write a quote as "".\n'
                "If no cell is quoted, and quotes are just text, set [data] quotes = false."
            ) from None

    def _reader(self, lines: Iterator[str], *, strict: bool) -> Iterator[list[str]]:
        return csv.reader(
            lines,
            delimiter=self._delimiter,
            quoting=csv.QUOTE_MINIMAL if self._has_quotes else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )

    def _lines(self, of_this_row: list[str]) -> Iterator[str]:
        size = 0
        while line := self._unread.readline() or self._first_line_of_next_piece():
            size = len(line) + (size if of_this_row else 0)
            if size > MAX_ROW_CHARACTERS:
                raise csv.Error
            of_this_row.append(line)
            yield line

    def _first_line_of_next_piece(self) -> str:
        self._unread = io.StringIO(next(self._pieces, ""))
        return self._unread.readline()
