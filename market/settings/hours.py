"""Working hours are spans of the week, by the machine's local time."""

import math
import re
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from typing import Self

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY_MINUTES = 24 * 60
_SPAN = re.compile(r"([a-z, -]*?)(?:(\d\d?):([0-5]\d) ?- ?(\d\d?):([0-5]\d))?", re.ASCII)
_EXAMPLES = 'Write it like "22:00-07:00", "mon-fri 18:00-08:30" or "sat,sun"'


@dataclass(frozen=True)
class WeekSpan:
    days: frozenset[int]
    """The span begins on these days. Monday is 0."""
    start: int
    end: int
    """Both count minutes after that day's midnight, so the end may lie in the next day."""

    @classmethod
    def parse(cls, text: str) -> Self:
        tidy = " ".join(text.lower().replace("\u2013", "-").split())
        match = _SPAN.fullmatch(tidy) if 0 < len(tidy) <= 100 else None
        if match is None:
            raise ValueError(f"{text!r:.50} is not a span of hours. {_EXAMPLES}")
        start, end = 0, _DAY_MINUTES
        if match[2]:
            start, end = (60 * int(match[at]) + int(match[at + 1]) for at in (2, 4))
        if start >= _DAY_MINUTES or end > _DAY_MINUTES or start == end:
            raise ValueError(f"{text!r:.50} needs two different times of day. {_EXAMPLES}")
        return cls(_parse_days(match[1]), start, end if end > start else end + _DAY_MINUTES)


@dataclass(frozen=True)
class Hours:
    spans: tuple[WeekSpan, ...] = ()
    """With none, all hours are working hours."""

    def seconds_left(self, now: float) -> float:
        """Return the seconds until work must stop, or 0 outside the hours. Spans may adjoin."""
        if not self.spans:
            return math.inf
        today = datetime.combine(datetime.fromtimestamp(now), time())
        days = [today + timedelta(days=ahead) for ahead in range(-1, 9)]
        stretches = [
            [(day + timedelta(minutes=at)).timestamp() for at in (span.start, span.end)]
            for day in days
            for span in self.spans
            if day.weekday() in span.days
        ]
        until = now
        for start, end in sorted(stretches):
            if start <= until < end:
                until = end
        return math.inf if until >= days[-1].timestamp() else until - now


def _parse_days(text: str) -> frozenset[int]:
    days: set[int] = set()
    for part in re.sub(" ?- ?", "-", text).replace(",", " ").split():
        first, last = (_parse_day(name) for name in (part.split("-", 1) * 2)[:2])
        days.update((first + ahead) % 7 for ahead in range((last - first) % 7 + 1))
    return frozenset(days or range(7))


def _parse_day(name: str) -> int:
    for number, day in enumerate(_DAYS):
        if len(name) >= 3 and day.startswith(name):
            return number
    raise ValueError(f"{name!r} is not a day. {_EXAMPLES}")
