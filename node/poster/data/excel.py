"""Opens a sheet of an .xlsx workbook as a table, by the rules for a CSV file."""

import json
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from market.base.text import printable
from node.poster.data import sheet_text
from node.poster.data.cells import Table
from node.poster.data.delimited import open_pieces
from node.poster.data.examples import Reading
from node.poster.data.faults import DataError, quote, quote_all
from node.poster.data.files import PIECE_BYTES

MAX_UNPACKED_BYTES = 1 << 30
MAX_MEMORY_BYTES = 2 << 30
MAX_TEXT_BYTES = 256 << 20
MAX_SECONDS = 300
_FIX = "Save the sheet as CSV."


def open_excel(path: Path, reading: Reading) -> Table:
    text = _sheet_as_csv(path, reading.sheet)

    def pieces() -> Iterator[str]:
        start = 0
        while start < len(text):
            end = text.find(b"\n", start + PIECE_BYTES) + 1 or len(text)
            yield text[start:end].decode()
            start = end

    return replace(open_pieces(pieces, ",", replace(reading, quotes=True)), format="Excel")


def _sheet_as_csv(path: Path, sheet: str | None) -> bytes:
    with zipfile.ZipFile(path) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > MAX_UNPACKED_BYTES:
            raise DataError(
                f"The workbook unpacks to {size:,} bytes, over the limit of "
                f"{MAX_UNPACKED_BYTES:,}. {_FIX}"
            )
    command = [
        sys.executable,
        "-P",
        sheet_text.__file__,
        f"{MAX_MEMORY_BYTES}",
        f"{MAX_TEXT_BYTES}",
    ]
    command += [] if sheet is None else [sheet.replace("\0", "")]
    try:
        with path.open("rb") as file:
            done = subprocess.run(
                command, stdin=file, capture_output=True, timeout=MAX_SECONDS, check=False
            )
    except subprocess.TimeoutExpired:
        raise DataError(f"The workbook takes over {MAX_SECONDS} s to read. {_FIX}") from None
    match done.returncode:
        case 0:
            return done.stdout
        case sheet_text.NO_SUCH_SHEET:
            raise DataError(_which_sheet(json.loads(done.stdout), sheet))
        case sheet_text.TOO_LARGE:
            raise DataError(
                f"The sheet's text is over the limit of {MAX_TEXT_BYTES:,} bytes. {_FIX}"
            )
        case sheet_text.TOO_MANY_CELLS:
            raise DataError(
                f"The sheet spans over the limit of {sheet_text.MAX_CELLS:,} cells. Remove any "
                "cell that is far from the table, or save the sheet as CSV."
            )
        case sheet_text.DAMAGED:
            reason = printable(done.stdout.decode(errors="replace"), 120).strip().rstrip(".")
            raise DataError(f"The workbook cannot be read ({reason}). {_FIX}")
    raise DataError(
        f"The workbook is damaged, or needs over the limit of {MAX_MEMORY_BYTES >> 20:,} MiB of "
        f"memory, as a cell far from the table can make it. {_FIX}"
    )


def _which_sheet(names: list[str], wanted: str | None) -> str:
    if not names:
        return "The workbook is empty. Add a header row and a row for each example."
    cause = "Several sheets hold data" if wanted is None else f"There is no sheet {quote(wanted)}"
    return f"{cause}. The workbook has {quote_all(names)}.\nName one of them with [data] sheet."
