"""Reads a file's examples one at a time, as dicts whose values may be nested."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from node.poster.data import is_table, open_table
from node.poster.data.examples import Format, Reading
from node.poster.data.faults import DataError
from node.poster.data.files import each_line, suffix, text_pieces
from node.poster.data.names import fold

T = TypeVar("T")
Fields = dict[str, Any]
"""The keys are folded, so `Ner_Tags` is "ner tags". An empty cell has no key."""

MOST_SHOWN_FAULTS = 10
_MOST_COUNTED_FAULTS = 1000
_USUAL_KEYS = ("messages", "instruction", "question", "source", "answer", "chosen", "tokens")
"""These tell a CSV file's header and delimiter, where its texts are full of commas."""
_CONTINUATIONS = {"completion", "chosen"}
"""Beside one of these columns, a space at the end of a cell may be part of the text."""
_CONLL_SUFFIXES = {".conll", ".iob", ".iob2", ".bio"}


def holds_objects(path: Path, reading: Reading) -> bool:
    if not path.is_file():
        return False
    if is_table(path) or suffix(path) in _CONLL_SUFFIXES:
        return True
    return next(text_pieces(path, reading.encoding), "").lstrip().startswith(('{"', '[{"'))


def open_objects(path: Path, reading: Reading) -> tuple[Format, Iterator[tuple[str, Fields]]]:
    """Return the file's format, and each example with its place in the file."""
    from node.poster.data import json_lines, parquet

    if suffix(path) in _CONLL_SUFFIXES:
        return "plain text", _sentences(path, reading.encoding)
    table = open_table(path, replace(reading, text=reading.text or "prompt", wanted=_USUAL_KEYS))
    found: Iterator[tuple[int, dict[str, Any]]]
    if table.format == "JSON":
        batches = json_lines.open_batches(path, reading.encoding)[1]()
        found = (each for batch in batches for each in batch)
    elif table.format == "Parquet":
        found = enumerate(parquet.read_objects(path), 1)
    else:
        named = [column for column, name in enumerate(table.names) if name]
        names = [table.names[column] for column in named]
        tidied = str.strip if _CONTINUATIONS.isdisjoint(map(fold, names)) else str
        found = (
            (number, {n: tidied(c) for n, c in zip(names, cells, strict=True) if c is not None})
            for batch in table.batches(named)
            for number, *cells in zip(
                batch.rows.tolist(), *(each.to_pylist() for each in batch.columns), strict=True
            )
        )
    return table.format, (
        (f"{table.unit} {number}", {fold(k): v for k, v in row.items() if v not in (None, "")})
        for number, row in found
    )


def renamed(
    objects: Iterator[tuple[str, Fields]],
    names: Sequence[str | None],
    keys: Sequence[str],
    ignore: Sequence[str],
) -> Iterator[tuple[str, Fields]]:
    """Give the columns that a user `names` the `keys` of a format, or else drop ignored ones."""
    named = {key: fold(name) for key, name in zip(keys, names, strict=True) if name}
    ignored = {fold(name) for text in ignore for name in (text, *text.split(","))}
    for place, fields in objects:
        chosen = {key: fields[name] for key, name in named.items() if name in fields}
        yield place, chosen or {key: value for key, value in fields.items() if key not in ignored}


def convert_all(
    objects: Iterator[tuple[str, Fields]], convert: Callable[[Fields], T]
) -> Iterator[T]:
    """Convert each example. Those that raise `DataError` are reported together at the end."""
    places: dict[str, list[str]] = {}
    count = 0
    for place, fields in objects:
        try:
            yield convert(fields)
        except DataError as error:
            places.setdefault(str(error), []).append(place)
            if (count := count + 1) == _MOST_COUNTED_FAULTS:
                break
    lines = [
        f"{each[0]}{f' and {len(each) - 1:,} more' if each[1:] else ''}: {fault}"
        for fault, each in list(places.items())[:MOST_SHOWN_FAULTS]
    ]
    if len(places) > len(lines):
        lines.append(f"There are at least {len(places) - len(lines):,} other faults.")
    if lines:
        raise DataError("\n".join(lines))


def _sentences(path: Path, encoding: str | None) -> Iterator[tuple[str, Fields]]:
    """Read CoNLL's format: a word and its tag at the ends of each line, and blank lines between."""
    first, words = 0, list[list[str]]()

    def sentence() -> tuple[str, Fields]:
        tags = [cells[-1] for cells in words if cells[1:]]
        return f"Line {first}", {"tokens": [cells[0] for cells in words], "tags": tags}

    for number, line in enumerate(each_line(path, encoding), 1):
        if (cells := line.split()) and cells[0] != "-DOCSTART-":
            first = first if words else number
            words.append(cells)
        elif words:
            yield sentence()
            words = []
    if words:
        yield sentence()
