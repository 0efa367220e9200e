"""Reads JSON Lines with an object for each example, or a small JSON array of such objects."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from market.base.text import RepeatedKeyError, unique_keys
from node.poster.data.cells import NESTED, RowBatch, Table
from node.poster.data.examples import Reading
from node.poster.data.faults import MAX_COLUMNS, MAX_ROW_CHARACTERS, DataError, quote
from node.poster.data.files import text_pieces, whole_lines
from node.poster.data.names import check_width, column_name, fold, matches, split_names
from node.poster.data.problems import Problems

Objects = list[tuple[int, dict[str, Any]]]

_ADVICE = 'Write one object a line, like {"width": 1.5, "kind": "rose"}.'
_ARRAY = re.compile(r"\s*\[\s*[{\]]")
_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys, strict=False)
_LEAST_SHARE = 0.05
_SURROGATE = re.compile("[\ud800-\udfff]")


def open_batches(path: Path, encoding: str | None) -> tuple[str, Callable[[], Iterator[Objects]]]:
    """Return the word for a place in the file, and a function that yields its numbered objects."""
    if _ARRAY.match(next(text_pieces(path, encoding))):
        return "Item", partial(_array_items, path, encoding)
    return "Line", partial(_lines, path, encoding)


def open_json(path: Path, reading: Reading) -> Table:
    unit, objects = open_batches(path, reading.encoding)
    keys = _first_keys(next(objects(), []), reading)
    if not keys:
        raise DataError(f"There are no examples. {_ADVICE}")
    late: set[str] = set()

    def batches(wanted: list[int]) -> Iterator[RowBatch]:
        expected, problems = set(keys), Problems()
        for some in problems.until_broken(objects()):
            rows = [
                found
                if found.keys() <= expected
                else _respelled(found, keys, reading, late, f"{unit} {number}", problems)
                for number, found in some
            ]
            columns = [_column([row.get(keys[i]) for row in rows]) for i in wanted]
            yield RowBatch(np.array([number for number, _ in some]), columns)
        problems.refuse()

    return Table(tuple(map(column_name, keys)), batches, "JSON", unit=unit, late_names=late)


def _first_keys(objects: Objects, reading: Reading) -> list[str]:
    """Return the first object's keys, and any others that the job names or several objects have.

    A key that hardly any object has is more likely a slip than a column of gaps.
    """
    keys = list(objects[0][1]) if objects else []
    check_width(len(keys))
    counts = Counter(key for _, found in objects for key in found)
    lists = (*split_names((*reading.include, *reading.categories), list(counts)), *reading.wanted)
    named = {fold(name) for name in (reading.label, reading.text, *lists) if name}
    least = max(_LEAST_SHARE * len(objects), 2)
    known = set(map(fold, keys))
    for key, count in counts.items():
        if fold(key) not in known and (fold(key) in named or count >= least):
            keys.append(key)
            known.add(fold(key))
    return keys


def _respelled(
    found: dict[str, Any],
    keys: list[str],
    reading: Reading,
    late: set[str],
    place: str,
    problems: Problems,
) -> dict[str, Any]:
    row, absent = dict(found), [key for key in keys if key not in found]
    uses_all = reading.text is None and not reading.wanted
    for key in sorted(found.keys() - keys):
        if spelled := matches(key, absent):
            row[absent[spelled[0]]] = found[key]
        elif uses_all and not matches(key, split_names(reading.ignore, [key])):
            fault = (
                f"{place} has {quote(key)}, which the first example lacks. Remove it, name it "
                "with [data] ignore, or give it to the first example as null."
            )
            problems.add(key, fault, [place.lower()])
        elif len(late) < MAX_COLUMNS:
            late.add(key)
    return row


def _lines(path: Path, encoding: str | None) -> Iterator[Objects]:
    """Yield the objects. At the end, refuse all lines that hold none."""
    first, problems = 1, Problems()
    for piece in whole_lines(path, encoding):
        lines = [line.lstrip("\ufeff").strip() for line in piece.split("\n")[:-1]]
        objects = []
        for number, line in enumerate(lines, first):
            try:
                if line:
                    objects.append((number, _object(_parse(line, number), "Line", number)))
            except DataError as error:
                problems.add_broken_row(error, f"line {number}")
        first += len(lines)
        if objects:
            yield objects
    problems.refuse()


def _array_items(path: Path, encoding: str | None) -> Iterator[Objects]:
    text = ""
    for piece in text_pieces(path, encoding):
        text += piece
        if len(text) > MAX_ROW_CHARACTERS:
            raise DataError(
                f"This is one JSON array, over the limit of {MAX_ROW_CHARACTERS:,} characters. "
                'Save it as JSON Lines: in pandas, to_json(path, orient="records", lines=True).'
            )
    yield [(i, _object(item, "Item", i)) for i, item in enumerate(_parse(text, 1), 1)]


def _parse(text: str, line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise DataError(
            f"Line {line + error.lineno - 1} is not valid JSON at character {error.colno}: "
            f"{error.msg.removesuffix(' at')}. {_ADVICE}"
        ) from None
    except RepeatedKeyError as error:
        raise DataError(f"Line {line}: {error}. Remove one.") from None
    except (RecursionError, ValueError):
        raise DataError(f"Line {line} is nested too deeply or has too long a number.") from None


def _object(value: object, unit: str, number: int) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise DataError(f"{unit} {number} is not a JSON object. {_ADVICE}")
    return value


def _column(values: list[Any]) -> pa.Array:
    if not isinstance(values[0], list):
        return _scalars(values)
    lists = [value if isinstance(value, list) else [] for value in values]
    offsets = pa.array(np.cumsum([0, *map(len, lists)]), pa.int32())
    not_lists = pa.array([not isinstance(value, list) for value in values])
    return pa.ListArray.from_arrays(offsets, _scalars(list(chain(*lists))), mask=not_lists)


def _scalars(values: list[Any]) -> pa.Array:
    """Make an array. Values of mixed types become text, and are read as CSV cells are."""
    types = set(map(type, values))
    if types in ({int}, {float}, {int, float}, {str}):
        with suppress(OverflowError, pa.ArrowInvalid, UnicodeEncodeError):
            return pa.array(values)
    return pa.array(list(map(_spelling, values)), pa.string())


def _spelling(value: object) -> str | None:
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)  # A text that was cut may end in half an emoji.
    if isinstance(value, list | dict):
        return NESTED
    return None if value is None else json.dumps(value)
