"""Numbers the values of a column of categories, whatever their letter case or spacing."""

import math
from collections.abc import Sequence

from node.poster.data.classes import shortest_decimal
from node.poster.data.gaps import NO_NAME, is_gap
from node.poster.data.names import tidy
from node.poster.data.numbers import plain_number
from node.poster.data.recipe import OTHER

MAX_CATEGORIES = 256
"""A column that the job names as categories has at most this many."""
KEPT_BYTES = 64 << 20
"""The values of all columns take about this much memory at most. Later ones count as rare."""
_ENTRY_BYTES = 150


class Categories:
    def __init__(self, known: Sequence[str] = (), room: int = 0, *, is_named: bool = False) -> None:
        """New values may take `room` bytes. If the job names the column, `NA` is a value too."""
        self.numbers = {name: number for number, name in enumerate(known)}
        self.is_named, self._room = is_named, room

    def number(self, spelling: str) -> float:
        """Return the number of a cell's category, `OTHER` if it gets none, or NaN for a gap."""
        name = _category(spelling)
        if name in self.numbers:
            return self.numbers[name]
        if not name or (is_gap(spelling, NO_NAME) and not self.is_named):
            return math.nan
        if not (len(self.numbers) <= MAX_CATEGORIES if self.is_named else self._room > 0):
            return OTHER
        self._room -= _ENTRY_BYTES + len(name)
        return self.numbers.setdefault(name, len(self.numbers))


def _category(spelling: str) -> str:
    number = plain_number(spelling, ".") or plain_number(spelling, ",")
    return shortest_decimal(number) if number else tidy(spelling).casefold().rstrip(".,;")
