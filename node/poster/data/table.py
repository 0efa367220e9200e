"""Reads a table's examples, each of which has numeric features or a text, and a label."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa

from market.compute.program.tensors import Array
from market.compute.training.columns import INPUT, LABEL
from node.poster.data.categories import find_categories, one_hot
from node.poster.data.cells import (
    NESTED,
    NESTED_FAULT,
    NumberReader,
    RowBatch,
    Table,
    as_text,
    check_lists,
    distinct_texts,
    is_list,
    list_lengths,
)
from node.poster.data.classes import Labels
from node.poster.data.examples import UNIQUE_ID, Examples, Reading
from node.poster.data.faults import MAX_CLASSES, DataError, quote, quote_all
from node.poster.data.ids import find_ids
from node.poster.data.names import (
    check_width,
    in_order,
    matches,
    names_a_total,
    names_classes,
    split_names,
)
from node.poster.data.numbers import Mark
from node.poster.data.spool import Spool, spooled
from node.poster.data.texts import LONGEST_DEFAULT_CONTEXT, PaddedTexts, language_model_rows

_SURELY_QUANTITIES = 10_000
"""Labels with so many different numbers, not all of which could number a class, are quantities."""
_IGNORED = "ignored"
_UNUSED = "neither the text nor the label"


def read_table(table: Table, reading: Reading, scratch: Path, like: Examples | None) -> Examples:
    """Read a table of features, or of texts if `reading` names a column of text."""
    reading = replace(
        reading,
        include=tuple(split_names(reading.include, table.names)),
        categories=tuple(split_names(reading.categories, table.names)),
    )
    if like is None and table.late_names is None:
        _find_ignored(table, reading.ignore)
    read = _read_features if reading.text is None else _read_texts
    examples = read(table, reading, scratch, like)
    if like is None and table.late_names is not None:
        _find_ignored(replace(table, names=(*table.names, *table.late_names)), reading.ignore)
    late = dict.fromkeys(sorted(table.late_names or ()), _UNUSED if reading.text else _IGNORED)
    left_out = {**table.left_out, **examples.left_out, **late}
    return replace(examples, format=table.format, left_out=left_out)


def _read_texts(table: Table, reading: Reading, scratch: Path, like: Examples | None) -> Examples:
    for key, value in {"categories": reading.categories, "include": reading.include}.items():
        if value:
            raise DataError(f"A job on text has no other features. Remove [data] {key}.")
    text = _find(table, "text", reading.text)
    label = None if reading.label is None else _find(table, "label", reading.label)
    if label == text:
        raise DataError(
            "The label and the text are the same column. Change [data] label or [data] text."
        )
    if both := _ignored(table, reading) & {text, label}:
        name = quote(table.names[min(both)])
        raise DataError(f"{name} is the text or the label. Remove it from [data] ignore.")
    if label is None:
        batches = _batches(table, [text])
        documents = ([cell] for batch in batches for cell in _texts(table, text, batch))
        examples = language_model_rows(documents, reading, scratch)
    else:
        examples = _read_labelled_texts(table, text, label, reading, scratch, like)
    unused = (name for i, name in enumerate(table.names) if name and i not in (text, label))
    return replace(examples, left_out={**dict.fromkeys(unused, _UNUSED), **examples.left_out})


def _read_labelled_texts(
    table: Table, text: int, label: int, reading: Reading, scratch: Path, like: Examples | None
) -> Examples:
    labels = _LabelColumn(table, label, NumberReader(table, [label]), reading, scratch)
    texts = PaddedTexts(reading, scratch)
    for batch in _batches(table, [text, label]):
        texts.add(_texts(table, text, batch))
        labels.add(batch)
    y, classes = labels.finish(like)
    if like is None and (reading.context or 0) > max(LONGEST_DEFAULT_CONTEXT, 8 * texts.longest):
        raise DataError(
            f"The longest text has {texts.longest:,} tokens, so an example of {reading.context:,} "
            "would be nearly all padding. Remove [data] context, and it will fit the texts."
        )
    return texts.examples(y, classes)


def _with_categories(
    table: Table, reading: Reading, like: Examples | None
) -> tuple[Table, dict[str, list[str]]]:
    """Give each category its own column. Eval data gets the training data's categories."""
    columns = {_find(table, "categories", name): name for name in reading.categories}
    if not columns:
        return table, {}
    label = _find(table, "label", reading.label)
    if both := columns.keys() & {label, *_ignored(table, reading)}:
        name = quote(columns[min(both)])
        raise DataError(f"{name} is not a feature. Remove it from [data] categories.")
    if like is None:
        found = dict(zip(columns.values(), find_categories(table, [*columns], label), strict=True))
    else:
        found = cast(dict[str, list[str]], like.preprocessing["categories"])
    return one_hot(table, {column: (name, found[name]) for column, name in columns.items()}), found


def _read_features(
    table: Table, reading: Reading, scratch: Path, like: Examples | None
) -> Examples:
    left_out = _left_out(table, reading, like)
    table, categories = _with_categories(table, reading, like)
    left_out |= {name: "empty" for name, values in categories.items() if not values}
    label = _find(table, "label", reading.label)
    named = (i for i, name in enumerate(table.names) if name and name not in left_out)
    if not (columns := [column for column in named if column != label]):
        raise DataError("The label is the only named column. Add a column for each feature.")
    numbers = NumberReader(table, [*columns, label])
    labels = _LabelColumn(table, label, numbers, reading, scratch)
    x, features = Spool(scratch), None
    for batch in _batches(table, [*columns, label]):
        features = features or _Features(table, columns, batch, like)
        x.add(features.read(batch, numbers))
        labels.add(batch)
    y, classes = labels.finish(like)
    names = features.names if features else None
    examples = spooled({INPUT: x, LABEL: y}, classes)
    preprocessing = {"categories": categories} if categories else {}
    return replace(examples, features=names, preprocessing=preprocessing, left_out=left_out)


def _left_out(table: Table, reading: Reading, like: Examples | None) -> dict[str, str]:
    """Name the columns that are not features. Eval data loses those that training data lost."""
    label = _find(table, "label", reading.label)
    ignored = _ignored(table, reading) - {label}
    if like is None:
        included = {_find(table, "include", name) for name in reading.include}
        if both := included & {label, *ignored}:
            name = quote(table.names[min(both)])
            raise DataError(f"{name} is not a feature. Remove it from [data] include.")
        kept = included | {_find(table, "categories", name) for name in reading.categories}
        features = [i for i, name in enumerate(table.names) if name and i != label]
        features = [column for column in features if column not in ignored]
        ids = find_ids(table, [column for column in features if column not in kept], label)
        ids = ids if len(ids) < len(features) else []
    else:
        ids = [column for name in like.ids for column in matches(name, table.names)]
    reasons = dict.fromkeys(ids, UNIQUE_ID) | dict.fromkeys(ignored, _IGNORED)
    return {table.names[column]: reasons[column] for column in sorted(reasons)}


def _ignored(table: Table, reading: Reading) -> set[int]:
    names = split_names(reading.ignore, table.names)
    return {column for name in names for column in matches(name, table.names)}


def _find_ignored(table: Table, ignore: Sequence[str]) -> None:
    """Refuse a name that no column has, or the column that was meant would be a feature."""
    for name in split_names(ignore, table.names):
        if not matches(name, table.names):
            _find(table, "ignore", name)


def _batches(table: Table, columns: list[int]) -> Iterator[RowBatch]:
    counts = Counter(table.names)
    if repeated := sorted({table.names[i] for i in columns if counts[table.names[i]] > 1}):
        raise DataError(
            f"{table.header} has {quote_all(repeated)} more than once. "
            "Give each column its own name."
        )
    batch = None
    for batch in table.batches(columns):
        yield batch
    if batch is None:
        raise DataError("The table has a header but no rows. Add the examples under it.")


def _find(table: Table, key: str, name: str | None) -> int:
    found = [] if name is None else matches(name, table.names)
    if name is None or not found:
        cause = f"No {key} column is set" if name is None else f"There is no column {quote(name)}"
        other = ", or with [data] text for a language model" if name is None else ""
        raise DataError(
            f"{cause}. {table.header} has {quote_all([name for name in table.names if name])}.\n"
            f"Name one of them with [data] {key}{other}."
        )
    if len({table.names[column] for column in found}) > 1:
        raise DataError(f"Several columns are named like {quote(name)}. Spell it exactly.")
    return found[0]


def _texts(table: Table, column: int, batch: RowBatch) -> list[str]:
    """Return the batch's first column as trimmed texts whose lines end in line feeds."""
    name, cells = table.names[column], batch.columns[0]
    if is_list(cells):
        raise DataError(
            f"{table.place(batch.rows[0], name)}: the cell holds a list and not a text. "
            "If it is a chat, write all of its messages as one text, in every row."
        )
    texts = [
        text.strip().replace("\r\n", "\n").replace("\r", "\n")
        for text in as_text(cells).to_pylist()
    ]
    for wrong, fault in (("", "the text is empty. Fill it in"), (NESTED, NESTED_FAULT + ",")):
        if wrong in texts:
            place = table.place(batch.rows[texts.index(wrong)], name)
            raise DataError(f"{place}: {fault} or remove the row.")
    return texts


class _Features:
    """A reader of all of a batch's columns but the last. Each value in a list is one feature."""

    def __init__(
        self, table: Table, columns: list[int], first: RowBatch, like: Examples | None
    ) -> None:
        self._table = table
        self._columns = [table.names[column] for column in columns]
        self._widths = [
            max(int(list_lengths(cells)[0]), 1) if is_list(cells) else None
            for cells in first.columns[:-1]
        ]
        check_width(sum(width or 1 for width in self._widths))
        self._sources = [
            (column, part)
            for column, width in enumerate(self._widths)
            for part in (range(width) if width else [None])
        ]
        self._own_names = tuple(
            self._columns[column] + ("" if part is None else f"[{part}]")
            for column, part in self._sources
        )
        self.names = like.features if like and like.features else self._own_names
        same = self.names == self._own_names
        self._order = slice(None) if same else in_order(self._own_names, self.names)

    def read(self, batch: RowBatch, numbers: NumberReader) -> Array:
        columns = batch.columns[:-1]
        for name, cells, width in zip(self._columns, columns, self._widths, strict=True):
            if width or is_list(cells):
                check_lists(self._table, name, batch, cells, width)
        values = numbers.read(columns)
        if (wrong := _first_not_finite(values)) is not None:
            row, feature = wrong
            column, part = self._sources[feature]
            cell = columns[column][row].as_py()
            remedy = (
                "remove the row.\nIf the column holds categories or is not a feature, name it with "
                "[data] categories or [data] ignore"
            )
            fault = numbers.fault(cell if part is None else cell[part], remedy)
            place = self._table.place(batch.rows[row], self._own_names[feature])
            raise DataError(f"{place}: {fault}")
        return values[:, self._order]


class _LabelColumn:
    """A batch's last column, kept both as classes and as quantities while either may be meant."""

    def __init__(
        self, table: Table, column: int, numbers: NumberReader, reading: Reading, scratch: Path
    ) -> None:
        self._table, self._name, self._numbers = table, table.names[column], numbers
        self._labels = None if reading.categorical is False else Labels(scratch, self._place)
        self._quantities = None if reading.categorical else Spool(scratch)
        self._class_numbers: set[float] | None = set()
        """These are the quantities so far, as long as all of them could number classes."""
        self._chooses_task = reading.chooses_task
        self._last = (0, "")

    def add(self, batch: RowBatch) -> None:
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

    def _are_classes(self, labels: Labels, mark: Mark) -> bool:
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
        if (wrong := _first_not_finite(values)) is None:
            spool.add(values[:, 0])
            whole = (values == np.floor(values)) & (values >= 0) & (values < MAX_CLASSES)
            if self._labels and self._class_numbers is not None and whole.all():
                self._class_numbers.update(np.unique(values).tolist())
            else:
                self._class_numbers = None
        elif self._labels:
            self._quantities = None
        else:
            fault = self._numbers.fault(batch.columns[-1][wrong[0]].as_py(), "remove the row")
            raise DataError(f"{self._place(batch.rows[wrong[0]])}: {fault}")

    def _place(self, row: int) -> str:
        return self._table.place(row, self._name)


def _first_not_finite(values: Array) -> tuple[int, int] | None:
    finite = np.isfinite(values)
    return None if finite.all() else divmod(int(finite.argmin()), values.shape[1])
