"""Parses the cells of a table's features, each to one float32, and notes those that are faulty."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from market.compute.program.tensors import Array
from node.poster.data.categories import KEPT_BYTES, MAX_CATEGORIES, Categories
from node.poster.data.cells import (
    NumberReader,
    RowBatch,
    Table,
    as_text,
    check_lists,
    distinct_texts,
    is_list,
    list_lengths,
    looking_ahead,
    note_cells,
)
from node.poster.data.dates import readings, shown_order
from node.poster.data.faults import quote
from node.poster.data.gaps import are_gaps, is_gap
from node.poster.data.kinds import TRUTHS
from node.poster.data.names import check_width, positions_of
from node.poster.data.problems import Problems
from node.poster.data.recipe import DateOrder, Ingredient

_FAULT = math.inf
_OR_NAME_IT = (
    ".\nIf the column holds categories or is not a feature, name it with [data] categories or "
    "[data] ignore"
)


@dataclass(frozen=True)
class Source:
    """This is a column of single values, or one place in a column of lists."""

    name: str
    column: int
    part: int = 0
    width: int | None = None


def find_sources(table: Table, columns: Sequence[int], first: RowBatch) -> list[Source]:
    """Return the sources in `columns`, given their first batch. Each value in a list is one."""
    widths = [
        max(int(list_lengths(cells)[0]), 1) if is_list(cells) else None
        for cells in first.columns[: len(columns)]
    ]
    check_width(sum(width or 1 for width in widths))
    return [
        Source(table.names[column] + (f"[{part}]" if width else ""), column, part, width)
        for column, width in zip(columns, widths, strict=True)
        for part in range(width or 1)
    ]


class FeatureReader:
    """A reader of batches that start with its `columns`. A gap becomes NaN."""

    def __init__(
        self,
        table: Table,
        recipe: Mapping[Source, Ingredient],
        categories: Mapping[int, Categories],
        problems: Problems,
        date_order: DateOrder | None,
        *,
        label: int | None,
        is_learning: bool,
    ) -> None:
        self._table, self._problems, self._is_learning = table, problems, is_learning
        self.sources, self._recipe = list(recipe), list(recipe.values())
        self._categories = categories
        self.columns = list(dict.fromkeys(source.column for source in recipe))
        last = [] if label is None else [label]
        self._numeric = [p for p, each in enumerate(self._recipe) if each.kind == "number"]
        self._widths = {self.sources[p].column: self.sources[p].width for p in self._numeric}
        self.numbers = NumberReader(table, [*self._widths, *last], problems)
        sizes = np.cumsum([0, *(width or 1 for width in self._widths.values())]).tolist()
        starts = dict(zip(self._widths, sizes, strict=False))
        picks = [starts[self.sources[p].column] + self.sources[p].part for p in self._numeric]
        self._picks = slice(None) if picks == list(range(sizes[-1])) else picks
        self._dates = {
            place: _Dates(table, [source.column, *last], date_order or each.order)
            for place, (source, each) in enumerate(recipe.items())
            if each.kind == "date"
        }
        self._parsers: dict[int, Callable[[str], float]] = {
            **{p: _truth for p, each in enumerate(self._recipe) if each.kind == "boolean"},
            **{place: each.number for place, each in categories.items()},
            **{place: each.hour for place, each in self._dates.items()},
        }

    @classmethod
    def learning(
        cls,
        table: Table,
        recipe: Mapping[Source, Ingredient],
        named: Mapping[int, str],
        problems: Problems,
        date_order: DateOrder | None,
        label: int,
    ) -> Self:
        """Read training data, in which the job names the columns `named` as categories."""
        found = {p: s for p, (s, each) in enumerate(recipe.items()) if each.kind == "category"}
        categories = {
            place: Categories(room=KEPT_BYTES // len(found), is_named=source.column in named)
            for place, source in found.items()
        }
        return cls(table, recipe, categories, problems, date_order, label=label, is_learning=True)

    @classmethod
    def following(
        cls,
        table: Table,
        sources: Sequence[Source],
        recipe: Sequence[Ingredient],
        problems: Problems,
        date_order: DateOrder | None,
        label: int | None,
    ) -> Self:
        """Read other data by the training data's recipe, from whichever `sources` it names."""
        places = positions_of([each.name for each in recipe], [each.name for each in sources])
        chosen = {sources[place]: each for place, each in zip(places, recipe, strict=True)}
        known = {p: Categories(e.values) for p, e in enumerate(recipe) if e.kind == "category"}
        return cls(table, chosen, known, problems, date_order, label=label, is_learning=False)

    @property
    def recipe(self) -> list[Ingredient]:
        """Return each column's ingredient, with the order that its dates turned out to have."""
        orders = {place: dates.used_order for place, dates in self._dates.items()}
        return [
            each.model_copy(update={"order": orders[place]}) if place in orders else each
            for place, each in enumerate(self._recipe)
        ]

    @property
    def categories(self) -> dict[int, list[str]]:
        return {place: list(each.numbers) for place, each in self._categories.items()}

    def read(self, batch: RowBatch) -> Array:
        """Return float32 of shape (rows, sources), which is of no use once there are problems."""
        cells = dict(zip(self.columns, batch.columns, strict=False))
        values = np.zeros((len(batch.rows), len(self.sources)), np.float32)
        if self._numeric:
            numbers = self._read_numbers(batch, cells)
            if self._parsers:
                values[:, self._numeric] = numbers
            else:
                values = numbers
        for place, parse in self._parsers.items():
            source = self.sources[place]
            with self._problems.collecting(source.name):
                texts, choices = distinct_texts(
                    self._table, source.name, batch, cells[source.column]
                )
                values[:, place] = np.array(list(map(parse, texts)), np.float32)[choices]
        for place in np.flatnonzero(~np.isfinite(values).all(0)).tolist():
            self._check(place, batch, cells[self.sources[place].column], values[:, place])
        return values

    def finish(self) -> None:
        """Note the faults that only all rows together show."""
        for place, each in self._categories.items():
            if each.is_named and len(each.numbers) > MAX_CATEGORIES:
                self._problems.add(
                    place,
                    f"{quote(self.sources[place].name)} has over {MAX_CATEGORIES} categories. "
                    "Remove it from [data] categories, and the rare ones will share a feature.",
                )

    def _read_numbers(self, batch: RowBatch, cells: dict[int, pa.Array]) -> Array:
        for column, width in self._widths.items():
            if width or is_list(cells[column]):
                name, found = self._table.names[column], cells[column]
                # If the check fails, zeros stand in, so that the other columns are still checked.
                zeros = pa.array(np.zeros(len(found) * (width or 1)))
                starts = np.arange(len(found) + 1) * (width or 1)
                cells[column] = pa.ListArray.from_arrays(starts, zeros)
                with self._problems.collecting(name):
                    check_lists(self._table, name, batch, found, width)
                    cells[column] = found
        return self.numbers.read([cells[column] for column in self._widths])[:, self._picks]

    def _check(self, place: int, batch: RowBatch, cells: pa.Array, values: Array) -> None:
        source, ingredient = self.sources[place], self._recipe[place]
        if is_list(cells):
            cells = cells.flatten()[source.part :: source.width or 1]
        wrong = np.isinf(values)
        if ingredient.kind != "category":
            takes_gaps = self._is_learning or ingredient.fill is not None
            wrong |= np.isnan(values) & ~(are_gaps(cells) & takes_gaps)

        def explain(cell: object) -> str:
            remedy = "empty the cell" + _OR_NAME_IT * self._is_learning
            if cell is None or is_gap(str(cell)):
                return "the cell is a gap, and the job kept no value to fill it with. Fill it in."
            if place in self._dates:
                return self._dates[place].fault(str(cell), remedy)
            if ingredient.kind == "boolean":
                return f"{quote(str(cell))} is neither yes nor no. Correct it, or {remedy}."
            return self.numbers.fault(cell, remedy)

        note_cells(self._problems, self._table, source.name, batch.rows, cells, wrong, explain)


class _Dates:
    """A reader of one column's dates. It looks for their order only once a cell needs it."""

    def __init__(self, table: Table, columns: list[int], stated: DateOrder | None) -> None:
        self._table, self._columns, self._stated = table, columns, stated
        self.used_order: DateOrder | None = None

    @cached_property
    def _order(self) -> DateOrder | None:
        self.used_order = shown_order(self._cells()) or self._stated
        return self.used_order

    def hour(self, cell: str) -> float:
        if is_gap(cell):
            return math.nan
        found = readings(cell)
        if len(found) == 2 and found["dmy"] == found["mdy"]:
            return found["dmy"]
        return found.get(self._order, _FAULT) if found and self._order else _FAULT

    def fault(self, cell: str, remedy: str) -> str:
        if not readings(cell):
            return f"{quote(cell)} is not a date. Write it like 2024-01-31, or {remedy}."
        if self._order:
            return f"{quote(cell)} has its day and month in another order than earlier cells."
        return (
            f"{quote(cell)} may have the day or the month first, and no other cell tells which.\n"
            'Set [data] date_order = "dmy" for the day, or [data] date_order = "mdy" for the month.'
        )

    def _cells(self) -> Iterator[str]:
        for batch in looking_ahead(self._table, self._columns):
            if not is_list(batch.columns[0]):
                yield from as_text(batch.columns[0]).unique().to_pylist()


def _truth(cell: str) -> float:
    return math.nan if is_gap(cell) else TRUTHS.get(cell.strip().lower(), _FAULT)
