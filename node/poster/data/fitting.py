"""Learns a table's recipe from its training rows: the medians, the categories and the rest."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from market.base.errors import InputError
from market.compute.program.tensors import Array, Arrays, vector
from market.compute.training.batches import random_words
from market.compute.training.columns import INPUT, LABEL
from node.poster.data.examples import Examples, rows_per_block
from node.poster.data.faults import MAX_COLUMNS, DataError, quote, quote_all
from node.poster.data.recipe import OTHER, DatePart, Encoder, Ingredient, date_parts
from node.poster.data.spool import Spool

RECIPE = "recipe"
"""This is the recipe's key in `preprocessing.json`."""
MAX_FOUND_CATEGORIES = 100
_RARE_ROWS, _RARE_SHARE = 5, 0.01
"""A category is rare if it has fewer training rows than both of these."""
_LEAST_UNIQUE, _UNIQUE_SHARE = 8, 0.9
_SAMPLE_CELLS, _LEAST_SAMPLE_ROWS = 1 << 23, 100
"""In a larger table, medians are those of a random sample of the training rows."""
_ORDERS = {None: "", "dmy": " with the day first", "mdy": " with the month first"}


@dataclass(frozen=True)
class ParsedTable:
    """A table's cells on disk, with a column for each of `columns`, as `Encoder` takes them."""

    cells: Spool
    labels: Spool
    columns: Sequence[Ingredient]
    categories: Mapping[int, Sequence[str]]
    named: Collection[int] = ()
    """The job names these columns as categories, so no value of theirs counts as rare."""
    keeps_width: bool = False
    """The model is the user's own, and expects as many features as the user counts."""

    def encoded(self, examples: Examples, recipe: Mapping[int, Ingredient]) -> Examples:
        """Return `examples` with the rows that a recipe makes of this table."""
        encoder = Encoder(recipe, self.categories)
        if encoder.width > MAX_COLUMNS:
            raise DataError(
                f"The columns make {encoder.width:,} features, over the limit of {MAX_COLUMNS:,}. "
                "Name some with [data] ignore."
            )
        columns = (vector(INPUT, encoder.width), self.labels.spec(LABEL))
        size = min(rows_per_block(columns), rows_per_block([self.cells.spec(INPUT)]))

        def blocks() -> Iterator[Arrays]:
            for start in range(0, self.cells.count, size):
                x = encoder.encode(self.cells.read(start, size))
                yield {INPUT: x, LABEL: self.labels.read(start, size)}

        kept = recipe.values()
        categories = {each.name: list(each.values) for each in kept if each.kind == "category"}
        preprocessing = {k: v for k, v in examples.preprocessing.items() if k != "categories"}
        preprocessing |= {"categories": categories} if categories else {}
        preprocessing[RECIPE] = [each.model_dump(exclude_defaults=True) for each in kept]
        features = tuple(name for each in kept for name in each.features)
        return replace(
            examples, columns=columns, blocks=blocks, features=features, preprocessing=preprocessing
        )

    def fitted(self, examples: Examples, held_rows: Array) -> Examples:
        """Return `examples` with the recipe that is learnt from all rows but `held_rows`."""
        seen = _Statistics(self, held_rows)
        names = {column.name for column in self.columns}
        left_out = {name: why for name, why in examples.left_out.items() if name not in names}
        recipe, decisions = {}, {}
        for place, column in enumerate(self.columns):
            fit = _fit_categories if column.kind == "category" else _fit_quantities
            ingredient, words = fit(self, place, seen)
            if ingredient is None:
                left_out[column.name] = words
                continue
            recipe[place] = ingredient
            if words:
                decisions[column.name] = words
        if not recipe:
            first = self.columns[0].name
            raise DataError(
                f"No feature is left of {quote_all([column.name for column in self.columns])}: "
                f"{quote(first)} is left out ({left_out[first]}).\nAdd a column for each feature. "
                "To learn from a column of texts, name it with [data] text."
            )
        return self.encoded(replace(examples, left_out=left_out, decisions=decisions), recipe)


@dataclass(frozen=True, eq=False)
class TableExamples(Examples):
    """A table's examples, whose recipe is learnt from all of its rows until some are held out."""

    parsed: ParsedTable = field(kw_only=True)

    def fitted_without(self, held_rows: Array) -> Examples:
        try:
            return self.parsed.fitted(self, held_rows)
        except DataError as error:
            raise InputError(f"In the rows that are trained on: {error}") from None


class _Statistics:
    """This gathers each column's gaps, category counts and sampled values, over training rows."""

    def __init__(self, table: ParsedTable, held_rows: Array) -> None:
        width, count = len(table.columns), table.cells.count
        self.rows = count - len(held_rows)
        self.gaps = np.zeros(width, np.int64)
        self.least = np.full(width, np.nan, np.float32)
        self.counts = {
            p: np.zeros(len(names) + 1, np.int64) for p, names in table.categories.items()
        }
        share = max(_SAMPLE_CELLS // width, _LEAST_SAMPLE_ROWS) / self.rows
        size, sample = rows_per_block([table.cells.spec(INPUT)]), []
        for start in range(0, count, size):
            cells = table.cells.read(start, size)
            is_trained = ~np.isin(np.arange(start, start + len(cells)), held_rows)
            is_drawn = random_words(len(cells), 0, "medians", start=start) < share * 2.0**64
            sample.append(cells[is_trained & is_drawn])
            self._add(cells[is_trained])
        self._sample = np.concatenate(sample)

    def _add(self, cells: Array) -> None:
        gaps = np.isnan(cells)
        self.gaps += gaps.sum(0)
        self.least = np.fmin(self.least, np.fmin.reduce(cells, initial=np.nan))
        for place, counts in self.counts.items():
            numbers = cells[~gaps[:, place], place].astype(np.int64) % len(counts)
            counts += np.bincount(numbers, minlength=len(counts))

    def values(self, place: int) -> Array:
        """Return a column's sampled values. Where the sample has only gaps, any value serves."""
        column = self._sample[:, place]
        values: Array = column[~np.isnan(column)]
        return values if len(values) else self.least[place : place + 1]


def _fit_quantities(
    table: ParsedTable, place: int, seen: _Statistics
) -> tuple[Ingredient | None, str]:
    """Return a column's ingredient and what it does, or None and why the column is left out."""
    column, gaps = table.columns[place], int(seen.gaps[place])
    if gaps == seen.rows:
        return None, "empty"
    values = seen.values(place)
    median = np.float32(np.median(values.astype(np.float64)))
    shown, words = str(median).removesuffix(".0"), []
    parts: list[DatePart] = []
    if column.kind == "boolean":
        words.append("yes or no, as 1 or 0")
    elif column.kind == "date":
        parts = [
            part for part, each in date_parts(values).items() if part == "days" or np.ptp(each)
        ]
        shown = str(np.datetime64(int(median) // 24, "D"))
        words.append(f"a date{_ORDERS[column.order]}, as {', '.join(parts)}")
    marks_gaps = bool(gaps) and not table.keeps_width
    if gaps:
        marked = ", and marked" * marks_gaps
        words.append(f"{_counted(gaps, 'gap')} filled with the median, {shown}{marked}")
    changes = {"fill": float(str(median)), "marks_gaps": marks_gaps, "parts": tuple(parts)}
    return column.model_copy(update=changes), "; ".join(words)


def _fit_categories(
    table: ParsedTable, place: int, seen: _Statistics
) -> tuple[Ingredient | None, str]:
    names, counts = table.categories[place], seen.counts[place]
    cells, found = int(counts.sum()), np.flatnonzero(counts[:OTHER]).tolist()
    if place in table.named:
        kept = list(range(len(names))) if table.keeps_width else found
    else:
        least = min(_RARE_ROWS, _RARE_SHARE * seen.rows)
        common = [number for number in found if counts[number] >= least]
        kept = sorted(common, key=lambda n: (-counts[n], names[n]))[:MAX_FOUND_CATEGORIES]
        if cells and (not kept or len(found) >= max(_LEAST_UNIQUE, _UNIQUE_SHARE * cells)):
            return None, "text that seldom repeats"
    if not kept:
        return None, "empty"
    others, gaps = cells - int(counts[kept].sum()), int(seen.gaps[place])
    words = [f"{len(kept):,} {'categories' if len(kept) > 1 else 'category'}"]
    words += [f"rarer ones share a feature, in {_counted(others, 'row')}"] * bool(others)
    words += [f"zeros for {_counted(gaps, 'gap')}"] * bool(gaps)
    if place in table.named and not gaps:
        words = []  # The job asked for just this.
    changes = {"values": tuple(sorted(names[n] for n in kept)), "has_other": bool(others)}
    return table.columns[place].model_copy(update=changes), "; ".join(words)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
