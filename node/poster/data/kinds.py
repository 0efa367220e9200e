"""Tells from a column's first values whether it holds numbers, booleans, dates or categories."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from node.poster.data.cells import Table, as_text, is_list, looking_ahead
from node.poster.data.classes import count_units
from node.poster.data.dates import readings
from node.poster.data.gaps import are_gaps
from node.poster.data.ids import SAMPLE_ROWS
from node.poster.data.numbers import is_number
from node.poster.data.recipe import Kind

TRUTHS = dict.fromkeys(("true", "yes", "t", "y", "1", "1.0"), 1.0)
TRUTHS |= dict.fromkeys(("false", "no", "f", "n", "0", "0.0"), 0.0)

_PLAIN_TRUTHS = {"true", "false"}
_FEW_LEVELS, _ROWS_OF_A_LEVEL = 12, 10
"""In a scale such as 1, 2, 3+ there are few values, and a word is too common to be a slip."""
_MANY_VALUES, _FEW_WORDS, _CODES_SHARE = 20, 5, 0.1
_KEPT_CHARACTERS = 100


def find_kinds(table: Table, columns: Sequence[int], label: int) -> dict[int, Kind]:
    """Return the kind of each of `columns`, judging by its first cells that are not gaps."""
    tallies = {column: Counter[str]() for column in columns}
    unsure, kinds = set(columns), dict[int, Kind]()
    for batch in looking_ahead(table, [*columns, label]):
        for column, cells in zip(columns, batch.columns, strict=False):
            if column not in unsure:
                continue
            tally = tallies[column]
            if not tally and _are_plain_numbers(cells):
                kinds[column] = "number"
            elif not is_list(cells):
                values = as_text(cells.filter(~are_gaps(cells))[: SAMPLE_ROWS - tally.total()])
                starts = pc.utf8_slice_codeunits(values, 0, _KEPT_CHARACTERS).to_pylist()
                tally.update(start.strip().lower() for start in starts)
            if column in kinds or tally.total() >= SAMPLE_ROWS:
                unsure.remove(column)
        if not unsure:
            break
    return {column: kinds.get(column) or _kind(tallies[column]) for column in columns}


def _are_plain_numbers(cells: pa.Array) -> bool:
    if is_list(cells) or pa.types.is_boolean(cells.type):
        return is_list(cells)
    with suppress(pa.ArrowInvalid):
        cells[:8].cast(pa.float64(), safe=False)  # Arrow is slow to fail on many cells.
        numbers = np.asarray(cells[:SAMPLE_ROWS].cast(pa.float64(), safe=False))
        return bool(np.isfinite(numbers).any())
    return False


def _kind(tally: Counter[str]) -> Kind:
    """Choose a kind. Numbers or dates with a few other cells keep theirs, and those are faults."""
    words = Counter({text: count for text, count in tally.items() if not is_number(text)})
    if not words:
        return "number"
    if tally.keys() <= TRUTHS.keys():
        # A lone F may be an initial, and beside a lone yes a gap means no.
        is_clear = len({TRUTHS[text] for text in tally}) == 2 or words.keys() <= _PLAIN_TRUTHS
        return "boolean" if is_clear else "category"
    if words.keys() <= _PLAIN_TRUTHS:
        return "number"
    if 2 * sum(count for text, count in words.items() if readings(text)) >= tally.total():
        return "date"
    return "number" if _are_quantities(tally, words) else "category"


def _are_quantities(tally: Counter[str], words: Counter[str]) -> bool:
    cells, numbers = tally.total(), len(tally) - len(words)
    if len(tally) <= _FEW_LEVELS and min(words.values()) >= _ROWS_OF_A_LEVEL:
        return False
    if 2 * count_units(words) > len(words) and len(tally) > min(_MANY_VALUES, cells / 2):
        return True
    if len(words) > _MANY_VALUES and words.total() >= _CODES_SHARE * cells:
        return False  # These are codes, of which some have only digits.
    return 2 * words.total() <= cells or (numbers > _MANY_VALUES and len(words) <= _FEW_WORDS)
