"""Tells a table's header from an example, so that a table with no header loses no row."""

from collections.abc import Sequence
from itertools import islice

from node.poster.data.faults import DataError
from node.poster.data.names import fold, matches, names_classes
from node.poster.data.numbers import is_number, rough_value
from node.poster.data.rows import Row, used_width

_LEAST_WORDS_OF_A_TEXT = 3
_LABEL_NAMES = ("label", "target")


def check_header(header: Row, sample: list[Row], label: str | None, text: str | None) -> None:
    """Refuse to take an example for the header, or for a title above it."""
    header_row, names = header
    width = used_width(names)
    alike = [(row, cells[:width]) for row, cells in sample if used_width(cells) == width]
    for row, cells in alike:
        if row < header_row and may_be_data(cells):
            raise DataError(
                f"Row {row} looks like an example, but no header comes before it. Start the table "
                f"with a row that names each column.\nOr {_read_by_number(names, label, text)}."
            )
    below = [cells for row, cells in alike if row > header_row and cells != names[:width]]
    if _is_example(names[:width], below):
        raise DataError(
            f"The table has no header: row {header_row} looks like an example. Add a first row "
            f"that names each column.\nOr {_read_by_number(names, label, text)}. If that row does "
            "name them, set [data] header = true."
        )


def may_be_data(cells: list[str]) -> bool:
    """Tell whether all cells are numbers, except for one that may be a label."""
    words = (cell for cell in cells if cell.strip() and not is_number(cell))
    return len(list(islice(words, 2))) < 2 and any(map(is_number, cells))


def _is_example(names: list[str], below: list[list[str]]) -> bool:
    if all(is_number(name) for name in names if name.strip()):
        return not _counts_columns(names)
    if not below or len(names) < 2:
        return False
    columns = list(zip(names, zip(*below, strict=True), strict=True))
    odd = [column for name, column in columns if not _is_like(name, column)]
    if not odd:
        # The questions of a survey are as long as its answers.
        return any(is_number(name) or _recurs(name, column) for name, column in columns if name)
    if len(odd) > 1 or any(map(is_number, odd[0])) or _counts_columns(names):
        return False
    if any(fold(name) in _LABEL_NAMES or names_classes(name) for name in names):
        return False
    # The first row may have a class that the next rows lack. But numbers can be names too.
    return may_be_data(names) and all(
        _is_in_range(name, column) for name, column in columns if is_number(name)
    )


def _is_like(name: str, column: Sequence[str]) -> bool:
    """Tell whether a cell of the supposed header could as well stand among those under it."""
    if is_number(name):
        return any(map(is_number, column))
    if _recurs(name, column):
        return True
    return all(len(cell.split()) >= _LEAST_WORDS_OF_A_TEXT for cell in (name, max(column, key=len)))


def _recurs(name: str, column: Sequence[str]) -> bool:
    return name.strip() in map(str.strip, column)


def _is_in_range(name: str, column: Sequence[str]) -> bool:
    own, *others = (rough_value(cell) for cell in (name, *column) if is_number(cell))
    spread = max(others) - min(others)
    return min(others) - spread <= own <= max(others) + spread


def _counts_columns(cells: list[str]) -> bool:
    """Tell whether the numbers run 0, 1, 2..., as pandas names the columns of an array."""
    numbers = [cell.strip() for cell in cells if is_number(cell)]
    runs = ([str(first + i) for i in range(len(numbers))] for first in (0, 1))
    return numbers in runs


def _read_by_number(names: list[str], label: str | None, text: str | None) -> str:
    """Spell out the settings that read this table with its columns numbered."""
    cells = [name.strip() for name in names[: used_width(names)]]
    longest = max(range(len(cells)), key=lambda column: len(cells[column]))
    texts = [] if text is None else (matches(text, cells) or [longest])[:1]
    others = [column for column in range(len(cells)) if column not in texts]
    settings = ["[data] header = false", *(f'[data] text = "{column + 1}"' for column in texts)]
    if others and (label is not None or text is None):
        settings.append(f'[data] label = "{(matches(label or "", cells) or others)[-1] + 1}"')
    return f"call the columns 1, 2 and so on, with {' and '.join(settings)}"
