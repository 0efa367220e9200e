"""A program that prints one sheet of the workbook on its input as CSV, within limits.

A small workbook can ask its parser for any amount of memory, so this runs in a process of its own.
It takes the limits and any sheet's name, and imports nothing of Tensorbid's.
"""

import csv
import io
import json
import resource
import sys
from contextlib import suppress
from functools import partial

MAX_CELLS = 20_000_000
NO_SUCH_SHEET, TOO_LARGE, TOO_MANY_CELLS, DAMAGED = 3, 4, 5, 6
"""These are exit statuses. The first prints the sheets' names as JSON, and the last a reason."""
_WHOLE_UP_TO = 1e15


def main(memory: int, most_bytes: int, wanted: str | None) -> int:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    for limit, most in ((resource.RLIMIT_DATA, memory), (resource.RLIMIT_CORE, 0)):
        hard = resource.getrlimit(limit)[1]
        with suppress(ValueError):  # macOS takes no limit on a process's data.
            resource.setrlimit(limit, (most if hard < 0 else min(most, hard), hard))
    try:
        book = CalamineWorkbook.from_filelike(sys.stdin.buffer)
        open_sheet = partial(book.get_sheet_by_name, load_merged_cells=False)
        sheets = book.sheets_metadata
        names = [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]
        if wanted is not None:
            chosen = [n for n in book.sheet_names if n.strip().lower() == wanted.strip().lower()]
        elif len(chosen := names) > 1:
            chosen = names = [name for name in names if open_sheet(name).height]
        if len(chosen) != 1:
            print(json.dumps(names))
            return NO_SUCH_SHEET
        sheet = open_sheet(chosen[0])
        if sheet.end and (sheet.end[0] + 1) * sheet.width > MAX_CELLS:
            return TOO_MANY_CELLS
        # The rows start at the first of the sheet, but the cells at the first column in use.
        rows = sheet.iter_rows(preserve_errors=True) if sheet.height else ()
    except CalamineError as error:
        print(error)
        return DAMAGED
    for row in rows:
        cells = () if row.count("") == len(row) else map(_spelling, row)
        csv.writer(line := io.StringIO(), lineterminator="\n").writerow(cells)
        most_bytes -= sys.stdout.buffer.write(line.getvalue().encode(errors="replace"))
        if most_bytes < 0:
            return TOO_LARGE
    return 0


def _spelling(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < _WHOLE_UP_TO:
        return str(int(cell))
    text = str(getattr(cell, "value", cell))  # An error's value is its name, such as #N/A.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "")


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), next(iter(sys.argv[3:]), None)))
