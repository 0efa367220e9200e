"""Compares the books with the contract's state, and looks for the events that they lack.

Logs can be skipped, lost or pruned, but the state is always complete. Where the two differ, the
newest pages are read again, and then the blocks in which the state changed. If that is not enough,
the rest is left to the reading of the history, which hurries when the owner's money is concerned.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

from ledger.books.comparison import Comparison
from ledger.books.history import HistoryReader, NoOldStateError, Probe
from ledger.chain.contracts import MarketView
from market.base.record import Digest

log = logging.getLogger(__name__)

_NEWEST_PAGES = 4
_MOST_CHANGES = 256
_OTHERS_PER_CHECK = 3
"""Each check takes this many of other parties' open jobs, and of their leases, in turn."""
_SEARCHES_AT_ONCE = 3
_SEARCH_AGAIN_SECONDS = 600


@dataclass(frozen=True)
class _Subject:
    """A subject is something on which the books and the contract may differ."""

    name: str
    agrees: Callable[[], bool]
    probes: Callable[[], Iterable[Probe]]
    """The missing events are in the blocks in which one of these probes changes."""
    since: int
    is_urgent: bool


class Checker:
    """Remembers its searches from one check to the next. Only one thread may check at a time."""

    def __init__(self, view: MarketView, comparison: Comparison, history: HistoryReader) -> None:
        self.wanted_jobs: set[Digest] = set()
        self.wanted_leases: set[Digest] = set()
        """Someone waits for these leases, and for `wanted_jobs`, until the books have them."""
        self.suspects: set[Digest] = set()
        """These jobs are checked next, out of their turn."""
        self.sought: list[str] = []
        """This names the urgent subjects whose events the last check did not find."""
        self.has_skipped = False
        """Whether blocks were skipped since the last check, so that many leases may have ended."""
        self._view = view
        self._comparison = comparison
        self._history = history
        self._searches: dict[str, tuple[int, float]] = {}
        """This maps each subject to its number of searches and the time of the last."""
        self._last_job = self._last_lease = ""

    def check(self) -> None:
        comparison, owner = self._comparison, self._comparison.owner
        own_jobs = comparison.unsettled_jobs(owner, with_unbalanced=True) if owner else {}
        urgent = {*own_jobs, *self.wanted_jobs.copy()}
        others = self._mark_ended_leases(urgent) | self._take_other_jobs()
        subjects = [self._about_job(job, is_urgent=True) for job in urgent]
        subjects += map(self._about_lease, self.wanted_leases.copy())
        if owner:
            subjects.append(self._about_bonds(owner))
        if self._history.gaps():
            # The gaps explain any difference, so only learn which of these jobs have closed.
            for job in others - urgent:
                comparison.mark_job(job)
        else:
            subjects += [self._about_job(job, is_urgent=False) for job in others - urgent]
        differing = [subject for subject in subjects if not self._reconcile(subject)]
        self.sought = [subject.name for subject in differing if subject.is_urgent]
        if not self._history.gaps():
            self._check_balance()

    def _mark_ended_leases(self, urgent: set[Digest]) -> set[Digest]:
        """Return the jobs of the leases that the contract has closed and the books have not."""
        others = self._comparison.open_leases_after(self._last_lease, _OTHERS_PER_CHECK)
        self._last_lease = max(others) if len(others) == _OTHERS_PER_CHECK else ""
        leases = others | self._comparison.own_open_leases(urgent, with_judged=self.has_skipped)
        ended = {job for lease, job in leases.items() if self._comparison.mark_lease(lease)}
        self.has_skipped = False
        return ended

    def _take_other_jobs(self) -> set[Digest]:
        jobs = self._comparison.open_jobs_after(self._last_job, _OTHERS_PER_CHECK)
        self._last_job = jobs[-1] if len(jobs) == _OTHERS_PER_CHECK else ""
        suspects, self.suspects = self.suspects, set()
        return {*jobs, *islice(suspects, 2 * _OTHERS_PER_CHECK)}

    def _about_job(self, job: Digest, *, is_urgent: bool) -> _Subject:
        def agrees() -> bool:
            if is_found := self._comparison.job_agrees(job):
                self.wanted_jobs.discard(job)
            return is_found

        def probes() -> Iterator[Probe]:
            yield partial(self._view.job_state, job)
            for lease in self._comparison.leases_in_doubt(job):
                yield partial(self._view.lease_state, lease)

        since = self._comparison.opening_block(job)
        return _Subject(f"job {job:.10}", agrees, probes, since, is_urgent)

    def _about_lease(self, lease: Digest) -> _Subject:
        def agrees() -> bool:
            if is_found := not self._comparison.lacks_lease(lease):
                self.wanted_leases.discard(lease)
            return is_found

        probe, since = partial(self._view.is_lease_open, lease), self._view.network.first_block
        return _Subject(f"lease {lease:.10}", agrees, lambda: [probe], since, is_urgent=True)

    def _about_bonds(self, miner: str) -> _Subject:
        return _Subject(
            f"the open leases of {miner}",
            partial(self._comparison.holds_bonds, miner),
            lambda: [lambda block: self._view.stake_of(miner, block).bonded],
            self._view.network.first_block,
            is_urgent=True,
        )

    def _reconcile(self, subject: _Subject) -> bool:
        """Return whether the books agree with the contract, if need be after a short search."""
        if subject.agrees():
            self._searches.pop(subject.name, None)
            return True
        count, last = self._searches.get(subject.name, (0, 0))
        if count >= _SEARCHES_AT_ONCE and time.monotonic() < last + _SEARCH_AGAIN_SECONDS:
            return False
        if self._search(subject, may_reopen=not count):
            self._searches.pop(subject.name, None)
            return True
        self._searches[subject.name] = count + 1, time.monotonic()
        if count + 1 == _SEARCHES_AT_ONCE and not self._history.gaps():
            log.warning("%s", explain_missing(self._view, subject.name))
        return False

    def _search(self, subject: _Subject, *, may_reopen: bool) -> bool:
        blocks = left = range(subject.since, self._comparison.block() + 1)
        for _ in range(_NEWEST_PAGES):
            if left:
                read, has_gained = self._history.read_page(left, newest=True)
                if has_gained and subject.agrees():
                    return True
                left = range(left.start, read.start)
        with suppress(NoOldStateError):
            for probe in subject.probes():
                found = self._history.read_changes(probe, blocks)
                for _, has_gained in islice(found, _MOST_CHANGES):
                    if has_gained and subject.agrees():
                        return True
        # Another process may have found it meanwhile.
        if subject.agrees():
            return True
        if may_reopen and not any(gap.last >= subject.since for gap in self._history.gaps()):
            self._history.reopen(left)
        return False

    def _check_balance(self) -> None:
        """Check that the books explain the market's tokens, except those sent to it directly."""
        comparison, view = self._comparison, self._view
        known = comparison.last_balance()

        def agrees() -> bool:
            block, surplus = comparison.surplus()
            if surplus not in (0, known.surplus):
                return False
            if (block, surplus, 0) != (known.block, known.surplus, known.searches):
                comparison.store_balance(block, surplus, searches=0)
            return True

        if agrees():
            return
        probe = partial(view.balance, view.network.market)
        subject = _Subject("its tokens", agrees, lambda: [probe], known.block + 1, is_urgent=False)
        if known.searches >= _SEARCHES_AT_ONCE:
            block, surplus = comparison.surplus()
            log.warning(
                "The market's tokens differ by %s from what its events add up to. Someone sent "
                "them to it directly, or %s lacks old logs, so that totals here are wrong.",
                view.network.show(abs(surplus)),
                view.chain.name,
            )
            comparison.store_balance(block, surplus, searches=0)
        elif not self._search(subject, may_reopen=not known.searches):
            comparison.store_balance(known.block, known.surplus, known.searches + 1)


def explain_missing(view: MarketView, name: str) -> str:
    return (
        f"{view.chain.name} does not serve the events of {name}, which the contract shows to have "
        "happened. Use an RPC URL that keeps old logs."
    )
