"""Tells the cells that hold no value, and leaves out the rows that have no label."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from market.compute.program.tensors import Array
from node.poster.data.cells import RowBatch, Table, as_text, is_list
from node.poster.data.faults import DataError, quote, quote_all

NO_NAME = frozenset({"", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", r"\n"})
GAPS = NO_NAME | {"none", "nil", "missing", ".", "-", "--", "\u2013", "\u2014"}
"""A gap has more spellings among numbers than among names, where `none` may well be one."""


def is_gap(cell: str, spellings: Collection[str] = GAPS) -> bool:
    return cell.strip().lower() in spellings


def are_gaps(cells: pa.Array, spellings: Collection[str] = GAPS) -> Array:
    """Return whether each of a column's single values is a gap."""
    if cells.type != pa.string():
        return np.asarray(cells.is_null(nan_is_null=True))
    plain = pc.ascii_lower(pc.utf8_trim_whitespace(as_text(cells)))
    return np.asarray(pc.is_in(plain, pa.array(list(spellings))))


class LabelledRows:
    """A view of a table without the rows that have no label."""

    def __init__(self, table: Table, label: int) -> None:
        self._whole, self._label = table, label
        self.table = replace(table, batches=self._batches)
        self.left_out: dict[str, str] = {}
        """This counts the rows that are left out, once all have been read."""

    def _batches(self, wanted: list[int]) -> Iterator[RowBatch]:
        kept, skipped, spellings = 0, 0, set[str]()
        columns = wanted if wanted[-1] == self._label else [*wanted, self._label]
        for batch in self._whole.batches(columns):
            labels, cells = batch.columns[-1], batch.columns[: len(wanted)]
            if is_list(labels) or not (gaps := are_gaps(labels, NO_NAME)).any():
                kept += len(batch.rows)
                yield RowBatch(batch.rows, cells)
                continue
            if labels.type == pa.string():
                words = pc.utf8_trim_whitespace(as_text(labels.filter(gaps)))
                spellings.update(filter(None, words.unique().to_pylist()))
            kept, skipped = kept + int((~gaps).sum()), skipped + int(gaps.sum())
            if not gaps.all():
                yield RowBatch(batch.rows[~gaps], [column.filter(~gaps) for column in cells])
        if skipped and not kept:
            name = quote(self._whole.names[self._label])
            raise DataError(f"No row has a label in {name}. Fill it in, or change [data] label.")
        if skipped:
            written = f", or only {quote_all(sorted(spellings))}" if spellings else ""
            self.left_out = {f"{skipped:,} row{'s' * (skipped > 1)}": f"no label{written}"}
