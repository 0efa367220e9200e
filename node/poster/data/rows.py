"""The CSV parser. It splits a delimited text into rows and cells, a piece at a time.

Arrow's CSV reader needs rows of one width, and reports no stray quote. The `csv` module makes a
Python object of every cell, which is several times slower. Here one pattern finds the quoted cells,
and Arrow splits the text around them.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from market.compute.program.tensors import Array
from node.poster.data.faults import MAX_ROW_CHARACTERS, DataError

Row = tuple[int, list[str]]
"""A row is the number that a spreadsheet shows for it, and its cells."""

# Decoded text never holds these two characters, so they can stand in for others within quotes.
_QUOTED_DELIMITER, _QUOTED_LINE_END = "\0", "\r"
_WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))


@dataclass(frozen=True)
class Rows:
    """The rows of one piece that are not blank. `cells` holds their cells, row after row."""

    numbers: Array
    cells: pa.Array
    starts: Array
    widths: Array
    used_widths: Array

    def row(self, index: int) -> Row:
        cells = self.cells.slice(self.starts[index], self.widths[index]).to_pylist()
        return int(self.numbers[index]), [cell.lstrip(" ") for cell in cells]

    def column(self, column: int) -> pa.Array:
        """Return a column's cells. A row that is too short gives its last cell."""
        return self.cells.take(self.starts + np.minimum(column, self.widths - 1))


def used_width(cells: list[str]) -> int:
    """Count a row's cells up to the last that is not blank."""
    return next((end for end in range(len(cells), 0, -1) if cells[end - 1].strip()), 0)


class RowParser:
    """A parser for one delimiter. It shows `check_lines` each row that has several lines."""

    def __init__(
        self,
        delimiter: str,
        quotes: bool | None,
        check_lines: Callable[[int, list[str]], None] = lambda row, lines: None,
    ) -> None:
        self._delimiter, self._quotes, self._check_lines = delimiter, quotes, check_lines
        # The groups are the edge of the cell, the quoted text, and what follows the closing quote.
        edge = re.escape(delimiter) + "\n"
        self._quoted_cell = re.compile(rf'([{edge}]) *+"((?:[^"]++|"")*+)"?([^{edge}]*+)')

    def parse(self, pieces: Iterable[str]) -> Iterator[Rows]:
        """Parse pieces of whole lines. The rows above a stray quote come before its error."""
        first, unfinished = 1, ""
        for piece in pieces:
            written, unfinished = unfinished + piece, ""
            text = self._unquote(written)
            if _QUOTED_LINE_END in text:
                rows, lines = text.split("\n")[:-1], iter(written.split("\n"))
                for index, row in enumerate(rows):
                    own_lines = list(islice(lines, row.count(_QUOTED_LINE_END) + 1))
                    try:
                        self._check_row(first + index, own_lines)
                    except DataError:
                        yield self._split("\n".join([*rows[:index], ""]), first)
                        raise
                unfinished = "\n".join(lines)
            yield self._split(text, first)
            first += text.count("\n")
            if len(unfinished) > MAX_ROW_CHARACTERS:
                raise _unclosed_quote(first)
        if unfinished.count("\n") > 1:
            raise _unclosed_quote(first)
        if unfinished:  # A quote in the last line joins no rows, so the end of the text closes it.
            yield self._split(self._unquote(unfinished[:-1] + '"\n'), first)

    def _unquote(self, text: str) -> str:
        """Return the text with no quoting, so that it can be split at each delimiter and line."""
        if self._quotes is False or '"' not in text:
            return text
        parts = self._quoted_cell.split("\n" + text)
        quoted, rests = parts[2::4], parts[3::4]
        within = "".join(quoted)
        # Most quoted cells need no more than to lose their quotes, and a call for each is slow.
        if any(rests) or any(special in within for special in ('"', "\n", self._delimiter)):
            parts[2::4] = map(self._unquote_cell, quoted, rests)
        return "".join(parts)[1:]

    def _unquote_cell(self, quoted: str, rest: str) -> str:
        """Unquote a cell, unless it goes on after its closing quote, as `"Hi" she said` does."""
        text = f'"{quoted}"' if rest.strip() else quoted.replace('""', '"')
        return text.replace(self._delimiter, _QUOTED_DELIMITER).replace("\n", _QUOTED_LINE_END)

    def _check_row(self, row: int, lines: list[str]) -> None:
        """Refuse a stray quote, which would join the rows up to the next quote, wherever it is."""
        if len(lines) == 1:
            return
        text = "\n" + "\n".join(lines)
        if len(text) > MAX_ROW_CHARACTERS or any(self._quoted_cell.split(text)[3::4]):
            raise _unclosed_quote(row)
        self._check_lines(row, lines)

    def _split(self, text: str, first: int) -> Rows:
        rows = pc.split_pattern(pa.array([text]), "\n").flatten()[:-1]
        trimmed = pc.utf8_rtrim(rows, _WHITE_SPACE + self._delimiter)
        filled = np.flatnonzero(pc.binary_length(trimmed))
        lists = pc.split_pattern(rows.take(filled), self._delimiter)
        cells, offsets = lists.flatten(), lists.offsets.to_numpy()
        for stand_in, meaning in ((_QUOTED_DELIMITER, self._delimiter), (_QUOTED_LINE_END, "\n")):
            if stand_in in text:
                cells = pc.replace_substring(cells, stand_in, meaning)
        widths = used_widths = np.diff(offsets)
        if not trimmed.equals(rows):  # Counting is slow, and few files have blank ends of rows.
            used_widths = pc.count_substring(trimmed, self._delimiter).to_numpy()[filled] + 1
        return Rows(first + filled, cells, offsets[:-1], widths, used_widths)


def _unclosed_quote(row: int) -> DataError:
    return DataError(
        f"Row {row} has a quote that is never closed, or is over the limit of "
        f'{MAX_ROW_CHARACTERS:,} characters. In a quoted cell, write a quote as "".\n'
        "If no cell is quoted, and quotes are just text, set [data] quotes = false."
    )
