"""Splits lists into pages. A cursor into the books names a payment, so new rows never shift it."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Query

from ledger.books import PaymentKind, PaymentRow
from ledger.books.reports import Jobs, Reports
from market.base.errors import InputError

T = TypeVar("T")
MAX_LIMIT = 100


@dataclass(frozen=True)
class Paging:
    limit: Annotated[int, Query(ge=1, le=MAX_LIMIT)] = 25
    cursor: Annotated[str | None, Query(description="The `next` of the last page.")] = None

    def of_payments(
        self,
        reports: Reports,
        kinds: Collection[PaymentKind],
        account: str | None = None,
        jobs: Jobs | None = None,
    ) -> tuple[list[PaymentRow], str | None]:
        numbers = self._numbers(r"([0-9]{1,18})-([0-9]{1,18})")
        mark = (numbers[0], numbers[1]) if numbers else None
        rows = reports.page(kinds, self.limit + 1, mark, account, jobs)
        shown = rows[: self.limit]
        return shown, f"{shown[-1].time}-{shown[-1].id}" if len(rows) > self.limit else None

    def of_list(self, take: Callable[[int, int], Sequence[T]]) -> tuple[list[T], str | None]:
        """Return a page and the next cursor of a list that `take(start, stop)` slices."""
        (start,) = self._numbers(r"([0-9]{1,9})") or (0,)
        stop = start + self.limit
        found = take(start, stop + 1)
        return list(found[: self.limit]), str(stop) if len(found) > self.limit else None

    def _numbers(self, pattern: str) -> list[int]:
        if self.cursor is None:
            return []
        if match := re.fullmatch(pattern, self.cursor):
            return [int(number) for number in match.groups()]
        raise InputError("cursor: it is not from this list. Give the `next` of its last page.")


Paged = Annotated[Paging, Depends()]
