"""Reads a table's labels, as classes or as quantities."""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from node.poster.data.cells import (
    NumberReader,
    RowBatch,
    Table,
    check_lists,
    distinct_texts,
    note_cells,
)
from node.poster.data.classes import SpooledLabels
from node.poster.data.examples import Examples, Reading
from node.poster.data.faults import MAX_CLASSES, DataError
from node.poster.data.names import names_a_total, names_classes
from node.poster.data.numbers import Mark
from node.poster.data.spool import Spool

_SURELY_QUANTITIES = 10_000
"""Labels with so many different numbers, not all of which could number a class, are quantities."""


class LabelColumn:
    """A batch's last column, kept both as classes and as quantities while either may be meant."""

    def __init__(
        self, table: Table, column: int, numbers: NumberReader, reading: Reading, scratch: Path
    ) -> None:
        self._table, self._name, self._numbers = table, table.names[column], numbers
        self._labels = None if reading.categorical is False else SpooledLabels(scratch, self._place)
        self._quantities = None if reading.categorical else Spool(scratch)
        self._class_numbers: set[float] | None = set()
        """These are the quantities so far, as long as all of them could number classes."""
        self._chooses_task = reading.chooses_task
        self._last = (0, "")

    def add(self, batch: RowBatch) -> None:
        with self._numbers.problems.collecting(self._name):
            self._add(batch)

    def _add(self, batch: RowBatch) -> None:
        cells = batch.columns[-1]
        check_lists(self._table, self._name, batch, cells, None)
        if self._quantities:
            self._add_quantities(self._quantities, batch)
        if self._labels:
            spellings, choices = distinct_texts(self._table, self._name, batch, cells)
            self._labels.add(spellings, choices, batch.rows)
            self._last = (batch.rows[-1], spellings[choices[-1]])
            many = len(self._labels.spellings) > _SURELY_QUANTITIES
            if many and self._quantities and self._class_numbers is None:
                self._labels = None

    def finish(self, like: Examples | None) -> tuple[Spool, tuple[str, ...] | None]:
        """Return the labels and any classes, or raise every problem that the table has."""
        problems = self._numbers.problems
        if self._labels and len(self._labels.spellings) < 2:  # Broken rows may hold the others.
            problems.refuse()
        with problems.collecting(self._name):
            finished = self._finish(like)
        problems.refuse()
        return finished

    def _finish(self, like: Examples | None) -> tuple[Spool, tuple[str, ...] | None]:
        if self._labels:
            row, last = self._last
            if names_a_total(last) and self._labels.count([last]) == 1:
                raise DataError(
                    f"{self._table.unit} {row} holds totals, not an example. Remove it."
                )
            mark = self._numbers.mark_for(pa.array(list(self._labels.spellings), pa.string()))
            if self._are_classes(self._labels, mark):
                return self._labels.spool, self._labels.number(mark, like.classes if like else None)
        assert self._quantities is not None
        return self._quantities, None

    def _are_classes(self, labels: SpooledLabels, mark: Mark) -> bool:
        if not self._quantities:
            if self._chooses_task:
                labels.refuse_quantities_as_text(mark)
            return True
        if self._chooses_task:
            return not labels.are_quantities(mark, named_as_classes=names_classes(self._name))
        found = self._class_numbers
        return bool(found and len(found) == max(found) + 1)

    def _add_quantities(self, spool: Spool, batch: RowBatch) -> None:
        values = self._numbers.read(batch.columns[-1:])
        if not (wrong := ~np.isfinite(values[:, 0])).any():
            spool.add(values[:, 0])
            whole = (values == np.floor(values)) & (values >= 0) & (values < MAX_CLASSES)
            if self._labels and self._class_numbers is not None and whole.all():
                self._class_numbers.update(np.unique(values).tolist())
            else:
                self._class_numbers = None
        elif self._labels:
            self._quantities = None
        else:
            explain = partial(self._numbers.fault, remedy="empty the cell")
            cells, problems = batch.columns[-1], self._numbers.problems
            note_cells(problems, self._table, self._name, batch.rows, cells, wrong, explain)

    def _place(self, row: int) -> str:
        return self._table.place(row, self._name)
