"""Splits lists into pages. A cursor into the books names a payment, so new rows never shift it."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Query

from ledger.books import PaymentKind, PaymentRow
from ledger.books.reports import Jobs, Mark, Reports
from market.base.errors import InputError
from market.base.record import Digest

T = TypeVar("T")
MAX_LIMIT = 100
_MARK_DIGITS = 14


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
        rows = reports.page(kinds, self.limit + 1, self._mark(), account, jobs)
        return self._newest({(row.time, row.id or 0): row for row in rows})

    def of_jobs(
        self,
        reports: Reports,
        poster: str | None,
        among: Jobs | None,
        unseen: Mapping[Digest, int],
    ) -> tuple[list[Digest], str | None]:
        """Page the books' jobs together with `unseen` ones, which map to when they were made."""
        mark = self._mark()
        rows = reports.page([PaymentKind.ESCROW], self.limit + 1, mark, poster, among)
        jobs = {(row.time, row.id or 0): str(row.job) for row in rows}
        for job in unseen.keys() - jobs.values():
            # The job's first digits take the place of a payment's id.
            place = unseen[job], int(job[2:][:_MARK_DIGITS], 16)
            if mark is None or place < mark:
                jobs[place] = job
        return self._newest(jobs)

    def of_list(self, take: Callable[[int, int], Sequence[T]]) -> tuple[list[T], str | None]:
        """Return a page and the next cursor of a list that `take(start, stop)` slices."""
        (start,) = self._numbers(r"([0-9]{1,9})") or (0,)
        stop = start + self.limit
        found = take(start, stop + 1)
        return list(found[: self.limit]), str(stop) if len(found) > self.limit else None

    def _mark(self) -> Mark | None:
        numbers = self._numbers(r"([0-9]{1,18})-([0-9]{1,18})")
        return (numbers[0], numbers[1]) if numbers else None

    def _newest(self, items: Mapping[Mark, T]) -> tuple[list[T], str | None]:
        marks = sorted(items, reverse=True)[: self.limit]
        cursor = "{}-{}".format(*marks[-1]) if len(items) > self.limit else None
        return [items[mark] for mark in marks], cursor

    def _numbers(self, pattern: str) -> list[int]:
        if self.cursor is None:
            return []
        if match := re.fullmatch(pattern, self.cursor):
            return [int(number) for number in match.groups()]
        raise InputError("cursor: it is not from this list. Give the `next` of its last page.")


Paged = Annotated[Paging, Depends()]
