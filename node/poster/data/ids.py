"""Finds the columns that only identify a row. As features, they let a model memorise its data."""

import re
from collections.abc import Sequence

import numpy as np

from node.poster.data.cells import Table, as_text, is_list, looking_ahead
from node.poster.data.numbers import rough_value

SAMPLE_ROWS = 10_000
_LEAST_DISTINCT = 0.9
"""Real tables repeat a few of their ids."""
_LEAST_RUN = 20
_LEAST_CORRELATION = 0.7

_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*"
    r"|(row|serial|record|case|account|customer|order|invoice)[\W_]?(number|num|no|nr|id)\.?)"
    r"|.*[a-z](Id|ID)"
)
_AMBIGUOUS_NAME = re.compile(r"index|idx|key|row|no\.?|nr\.?|#", re.I)
"""These also name measurements, such as a price index or nitric oxide."""
_MEASURE_NAME = re.compile(
    r"year|month|week|day|date|hour|minute|second|time|step|epoch|age|period|cycle"
    r"|size|length|width|height|depth|weight|mass|area|volume|distance|radius|angle|degree"
    r"|temp|pressure|speed|freq|volt|dose|level|rate|percent|price|cost|amount|quantity|[(\[%]",
    re.I,
)
"""This matches the names of measurements. A bracket counts, since it holds a unit."""
_FRACTION = re.compile(r"[+-]?\d*[.,]\d*[1-9]\d*([eE].*)?")
_WHOLE = re.compile(r"(\d{1,18})(\.0*)?", re.ASCII)


def find_ids(table: Table, columns: Sequence[int], label: int) -> list[int]:
    """Return those of `columns` that hold an id, judging by the table's first rows.

    A column is an id if it is named like one and nearly every row has its own value. Under an
    ambiguous name, every row must. The first column is also an id if it counts the rows, unless it
    is named like a measurement or the label is a quantity that rises or falls with it.
    """
    first = next(column for column, name in enumerate(table.names) if name)
    named = {column: share for column in columns if (share := _least_distinct(table.names[column]))}
    # A name as short as x or t is that of a variable.
    name = table.names[first]
    may_count = first in columns and len(name) > 2 and not _MEASURE_NAME.search(name)
    suspects = sorted({*named, first} if may_count else named)
    if not suspects:
        return []
    *samples, labels = _sample(table, [*suspects, label])
    return [
        column
        for column, cells in zip(suspects, samples, strict=True)
        if (
            _is_unique(cells, named[column])
            if column in named
            else _counts_rows(cells) and not _predicts(cells, labels)
        )
    ]


def _least_distinct(name: str) -> float | None:
    """Return the share of distinct values that makes a column of this name an id, if any does."""
    if _ID_NAME.fullmatch(name[-100:]):
        return _LEAST_DISTINCT
    return 1 if _AMBIGUOUS_NAME.fullmatch(name) else None


def _sample(table: Table, columns: list[int]) -> list[list[str]]:
    """Return each column's first cells. The label must be last, as the CSV reader expects."""
    samples: list[list[str]] = [[] for _ in columns]
    rows = 0
    for batch in looking_ahead(table, columns):
        for sample, cells in zip(samples, batch.columns, strict=True):
            if not is_list(cells):
                sample += map(str.strip, as_text(cells[: SAMPLE_ROWS - rows]).to_pylist())
        if (rows := rows + len(batch.rows)) >= SAMPLE_ROWS:
            break
    return samples


def _is_unique(cells: list[str], share: float) -> bool:
    is_measured = any(_FRACTION.fullmatch(cell[:100]) for cell in cells)
    return not is_measured and len(set(cells)) >= max(share * len(cells), 2)


def _counts_rows(cells: list[str]) -> bool:
    """Tell whether the cells, once sorted, count up from 0, 1, 1000 or the like."""
    wholes = [_WHOLE.fullmatch(cell) for cell in cells]
    numbers = np.sort([int(whole[1]) for whole in wholes if whole])
    if len(numbers) < max(len(cells), _LEAST_RUN):
        return False
    return bool(numbers[0] % 1000 <= 1 and (np.diff(numbers) == 1).all())


def _predicts(cells: list[str], labels: list[str]) -> bool:
    """Tell whether the labels are quantities that rise or fall with a column of whole numbers.

    Classes do not count, since a table is often sorted by class.
    """
    values = list(map(rough_value, labels))
    if len(set(values)) < _LEAST_RUN:
        return False
    ranks = [np.unique(each, return_inverse=True)[1] for each in (np.array(cells, float), values)]
    return bool(abs(np.asarray(np.corrcoef(ranks))[0, 1]) >= _LEAST_CORRELATION)
