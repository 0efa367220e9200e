"""Reads dates and times as whole hours since 1970, by the clock time that is written."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date

from node.poster.data.names import tidy
from node.poster.data.recipe import DateOrder

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_MONTH_NUMBERS = {
    name[:end]: number for number, name in enumerate(_MONTHS, 1) for end in (3, 4, None)
}
_TIME = (
    r"(?:(?:t|,? )(?P<hour>\d\d?):[0-5]\d(?::[0-6]\d(?:[.,]\d+)?)? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY, _MONTH = r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"(?P<month>[a-z]{3,9})\.?"
_FORMS = [
    re.compile(form + _TIME, re.ASCII)
    for form in (
        r"(?P<year>\d{4})([-/.])(?P<month>\d\d?)\2(?P<day>\d\d?)",
        r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)",
        r"(?P<year>\d{4})年(?P<month>\d\d?)月(?P<day>\d\d?)日",
        r"(?P<first>\d\d?)([-/.])(?P<second>\d\d?)\2(?P<year>\d{4})",
        r"(?P<first>\d\d?)/(?P<second>\d\d?)/(?P<year>\d\d)",
        r"(?P<first>\d\d)\.(?P<second>\d\d)\.(?P<year>\d\d)",
        rf"{_WEEKDAY}{_DAY}\.?[- /]?{_MONTH},?[- /]?(?P<year>\d{{4}}|\d\d)",
        rf"{_WEEKDAY}{_MONTH} {_DAY},? (?P<year>\d{{4}})",
    )
]
_LONGEST = 120
_EPOCH = date(1970, 1, 1).toordinal()
_FIRST_SHORT_YEAR = 1969
"""A year of two digits lies in the century from this one on, as POSIX says."""


def readings(cell: str) -> dict[DateOrder, int]:
    """Return the cell's hour under each order of day and month that makes it a date."""
    text = tidy(cell[:_LONGEST]).lower()
    match = next(filter(None, (form.fullmatch(text) for form in _FORMS)), None)
    if match is None:
        return {}
    parts = match.groupdict()
    hour, year = int(parts["hour"] or 0), int(parts["year"])
    if hour > (12 if parts["half"] else 23):
        return {}
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"] == "pm")
    if len(parts["year"]) == 2:
        year = _FIRST_SHORT_YEAR + (year - _FIRST_SHORT_YEAR) % 100
    first, second = (
        (parts["first"], parts["second"])
        if "first" in parts
        else (parts.get("day", "1"), parts["month"])
    )
    swapped = (second, first) if "first" in parts else (first, second)
    orders: dict[DateOrder, tuple[str, str]] = {"dmy": (first, second), "mdy": swapped}
    found = {}
    for order, (day, month) in orders.items():
        with suppress(ValueError):
            days = date(year, _MONTH_NUMBERS.get(month) or int(month), int(day)).toordinal()
            found[order] = (days - _EPOCH) * 24 + hour
    return found


def shown_order(cells: Iterable[str]) -> DateOrder | None:
    """Return the order of the first cell that has only one reading, such as 13/02/2024."""
    return next((next(iter(found)) for found in map(readings, cells) if len(found) == 1), None)
