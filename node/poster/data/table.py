"""Reads a table's examples, each of which has features or a text, and a label."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from market.compute.training.columns import INPUT, LABEL
from node.poster.data.cells import (
    NESTED,
    NESTED_FAULT,
    NumberReader,
    RowBatch,
    Table,
    as_text,
    is_list,
    note_cells,
)
from node.poster.data.examples import UNIQUE_ID, Examples, Reading
from node.poster.data.faults import DataError, quote, quote_all
from node.poster.data.features import FeatureReader, Source, find_sources
from node.poster.data.fitting import RECIPE, ParsedTable, TableExamples
from node.poster.data.gaps import LabelledRows
from node.poster.data.ids import find_ids
from node.poster.data.kinds import find_kinds
from node.poster.data.label_column import LabelColumn
from node.poster.data.names import fold, matches, split_names
from node.poster.data.problems import Problems
from node.poster.data.recipe import Ingredient
from node.poster.data.spool import Spool, spooled
from node.poster.data.texts import LONGEST_DEFAULT_CONTEXT, PaddedTexts, language_model_rows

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
    label = None if reading.label is None else _find(table, "label", reading.label)
    labelled = None if label is None else LabelledRows(table, label)
    examples = read(labelled.table if labelled else table, reading, scratch, like)
    if like is None and table.late_names is not None:
        _find_ignored(replace(table, names=(*table.names, *table.late_names)), reading.ignore)
    late = dict.fromkeys(sorted(table.late_names or ()), _UNUSED if reading.text else _IGNORED)
    left_out = {**table.left_out, **examples.left_out, **late}
    preprocessing = dict(examples.preprocessing)
    if labelled:
        left_out |= labelled.left_out
        preprocessing["table"] = _describe(table, reading)
    return replace(examples, format=table.format, left_out=left_out, preprocessing=preprocessing)


def _describe(table: Table, reading: Reading) -> dict[str, object]:
    """Return what a prediction needs in order to find the label and the text in another file."""
    width = len(table.names) if reading.header is False else None
    facts = {"label": reading.label, "text": reading.text, "numbered_columns": width}
    return {key: fact for key, fact in facts.items() if fact is not None}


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
        examples = language_model_rows(_documents(table, text), reading, scratch)
    else:
        examples = _read_labelled_texts(table, text, label, reading, scratch, like)
    unused = (name for i, name in enumerate(table.names) if name and i not in (text, label))
    return replace(examples, left_out={**dict.fromkeys(unused, _UNUSED), **examples.left_out})


def _read_labelled_texts(
    table: Table, text: int, label: int, reading: Reading, scratch: Path, like: Examples | None
) -> Examples:
    problems = Problems()
    labels = LabelColumn(table, label, NumberReader(table, [label], problems), reading, scratch)
    texts = PaddedTexts(reading, scratch)
    for batch in problems.until_broken(checked_batches(table, [text, label])):
        texts.add(read_texts(table, text, batch, problems))
        labels.add(batch)
    y, classes = labels.finish(like)
    if like is None and (reading.context or 0) > max(LONGEST_DEFAULT_CONTEXT, 8 * texts.longest):
        raise DataError(
            f"The longest text has {texts.longest:,} tokens, so an example of {reading.context:,} "
            "would be nearly all padding. Remove [data] context, and it will fit the texts."
        )
    return texts.examples(y, classes)


def _read_features(
    table: Table, reading: Reading, scratch: Path, like: Examples | None
) -> Examples:
    label, problems = _find(table, "label", reading.label), Problems()
    named = {} if like else _named_categories(table, reading, label)
    left_out = _left_out(table, reading, like)
    kept = (i for i, name in enumerate(table.names) if name and name not in left_out)
    if not (columns := [column for column in kept if column != label]):
        raise DataError("The label is the only named column. Add a column for each feature.")
    sources = find_sources(table, columns, next(checked_batches(table, [*columns, label])))
    if like is None:
        kinds = find_kinds(table, [column for column in columns if column not in named], label)
        recipe = {
            source: Ingredient(
                name=named.get(source.column, source.name),
                kind=kinds.get(source.column, "category"),
            )
            for source in sources
        }
        reader = FeatureReader.learning(table, recipe, named, problems, reading.date_order, label)
    else:
        reader = _reader_like(table, sources, like, problems, reading, label)
    labels, cells = LabelColumn(table, label, reader.numbers, reading, scratch), Spool(scratch)
    for batch in problems.until_broken(checked_batches(table, [*reader.columns, label])):
        values = reader.read(batch)
        if not problems.count:
            cells.add(values)
        labels.add(batch)
    reader.finish()
    y, classes = labels.finish(like)
    places = {place for place, source in enumerate(reader.sources) if source.column in named}
    parsed = ParsedTable(cells, y, reader.recipe, reader.categories, places, reading.own_module)
    examples = replace(spooled({INPUT: cells, LABEL: y}, classes), left_out=left_out)
    if like is not None:
        return parsed.encoded(examples, dict(enumerate(reader.recipe)))
    return parsed.fitted(TableExamples(**vars(examples), parsed=parsed), np.zeros(0, np.int64))


def _named_categories(table: Table, reading: Reading, label: int) -> dict[int, str]:
    columns = {_find(table, "categories", name): name for name in reading.categories}
    if both := columns.keys() & {label, *_ignored(table, reading)}:
        name = quote(columns[min(both)])
        raise DataError(f"{name} is not a feature. Remove it from [data] categories.")
    return columns


def _reader_like(
    table: Table,
    sources: list[Source],
    like: Examples,
    problems: Problems,
    reading: Reading,
    label: int,
) -> FeatureReader:
    """Return a reader of eval data, which must have no column that the training data lacks."""
    recipe = [Ingredient(**each) for each in cast(list[dict[str, Any]], like.preprocessing[RECIPE])]
    reader = FeatureReader.following(table, sources, recipe, problems, reading.date_order, label)
    used, unused = set(reader.sources), set(map(fold, like.left_out))
    if extra := [s.name for s in sources if s not in used and fold(s.name) not in unused]:
        raise DataError(
            f"This file has {quote_all(extra)} and the training file does not. "
            "Give both the same columns."
        )
    return reader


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


def checked_batches(table: Table, columns: list[int]) -> Iterator[RowBatch]:
    """Yield the batches of columns that have names of their own. There is at least one."""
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


def read_texts(table: Table, column: int, batch: RowBatch, problems: Problems) -> list[str]:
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

    def explain(cell: object) -> str:
        fault = f"{NESTED_FAULT}," if cell == NESTED else "the text is empty. Fill it in"
        return f"{fault} or remove the row."

    wrong = np.array([text in ("", NESTED) for text in texts])
    note_cells(problems, table, name, batch.rows, cells, wrong, explain)
    return texts


def _documents(table: Table, text: int) -> Iterator[list[str]]:
    problems = Problems()
    for batch in problems.until_broken(checked_batches(table, [text])):
        yield from ([cell] for cell in read_texts(table, text, batch, problems))
    problems.refuse()
