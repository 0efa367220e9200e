"""Finds the columns that only identify a row. As features, they let a model memorise its data."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from market.work.readers.cells import Table, as_text, is_list

SAMPLE_ROWS = 10_000
_LEAST_DISTINCT = 0.9
"""Real tables repeat a few of their ids."""
_LEAST_RUN = 20

_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*|index|idx|key|row|no\.?|nr\.?|#"
    r"|(row|serial|record|case|account|customer|order|invoice)[\W_]?(number|num|no|nr|id)\.?)"
    r"|.*[a-z](Id|ID)"
)
_TIME_NAME = re.compile(r"year|month|week|day|date|hour|minute|second|time|step|epoch|age", re.I)
_FRACTION = re.compile(r"[+-]?\d*[.,]\d*[1-9]\d*([eE].*)?")
_WHOLE = re.compile(r"(\d{1,18})(\.0*)?", re.ASCII)


def find_ids(table: Table, columns: Sequence[int], label: int) -> list[int]:
    """Return those of `columns` that hold an id, judging by the table's first rows.

    A column does if it is named like an id and nearly every row has a value of its own. The
    table's first column also does if it counts the rows, unless its name speaks of time.
    """
    first = next(column for column, name in enumerate(table.names) if name)
    named = [column for column in columns if _ID_NAME.fullmatch(table.names[column][-100:])]
    may_count = first in columns and _may_count_rows(table.names[first])
    suspects = sorted({*named, first} if may_count else named)
    if not suspects:
        return []
    samples = zip(suspects, _sample(table, suspects, label), strict=True)
    return [
        column
        for column, cells in samples
        if (_is_unique(cells) if column in named else _counts_rows(cells))
    ]


def _may_count_rows(name: str) -> bool:
    """A name of a letter or two, such as x or t, is a variable's."""
    return len(name) > 2 and not _TIME_NAME.search(name)


def _sample(table: Table, columns: list[int], label: int) -> list[list[str]]:
    samples: list[list[str]] = [[] for _ in columns]
    rows = 0
    # A reader tells a blank row by its last column.
    for batch in table.batches([*columns, label]):
        for sample, cells in zip(samples, batch.columns[:-1], strict=True):
            sample += _texts(cells[: SAMPLE_ROWS - rows])
        if (rows := rows + len(batch.rows)) >= SAMPLE_ROWS:
            break
    return samples


def _texts(cells: pa.Array) -> list[str]:
    return [] if is_list(cells) else [cell.strip() for cell in as_text(cells).to_pylist()]


def _is_unique(cells: list[str]) -> bool:
    is_measured = any(_FRACTION.fullmatch(cell[:100]) for cell in cells)
    return not is_measured and len(set(cells)) >= max(_LEAST_DISTINCT * len(cells), 2)


def _counts_rows(cells: list[str]) -> bool:
    """Whether the cells are consecutive numbers, in any order, from 0, 1, 1000 or the like."""
    wholes = [_WHOLE.fullmatch(cell) for cell in cells]
    numbers = np.sort([int(whole[1]) for whole in wholes if whole])
    if len(numbers) < max(len(cells), _LEAST_RUN):
        return False
    return bool(numbers[0] % 1000 <= 1 and (np.diff(numbers) == 1).all())
