"""Keeps one set of books up to date from one endpoint, reading the newest blocks first."""

import logging
import threading
import time
from contextlib import suppress
from functools import partial

from ledger.books.checker import Checker, explain_missing
from ledger.books.comparison import Comparison
from ledger.books.database import Database
from ledger.books.entry import EventBatch, enter_batch
from ledger.books.follower import PAGES_AT_ONCE, Follower, Position
from ledger.books.history import HistoryReader, NoOldStateError
from ledger.chain.client import BehindError, Block, ChainError, RejectedError
from ledger.chain.contracts import MarketView
from market.base.record import Digest
from market.protocol.lease import Lease
from market.protocol.messages import Terms

log = logging.getLogger(__name__)

_SHORT_HISTORY_PAGES = 2000
_USUAL_SECONDS = 1.0
_SLOW_SECONDS = 45.0
"""A long history is read with this pause between pages, so that it fits a provider's free plan."""
_URGENT_SECONDS = 0.02
_NOTHING_LEFT_SECONDS = 5.0
_PAGES_BETWEEN_CHECKS = 200
_SEARCH_SECONDS = 10


class ChainReader:
    """Follows the chain, checks the books and reads history. Calls block, and are thread-safe."""

    def __init__(self, view: MarketView, database: Database, owner: str | None) -> None:
        self.is_check_due = True
        """Whether something has happened that `check` should look into soon."""
        self._view = view
        self._database = database
        self._owner = owner
        self._comparison = Comparison(view, database, owner)
        self._history = HistoryReader(view, database)
        self._checker = Checker(view, self._comparison, self._history)
        self._checking = threading.Lock()

    @property
    def lacks_urgently(self) -> bool:
        """Whether the last check missed something that cannot wait. This does not block."""
        return bool(self._checker.sought)

    def is_searching(self) -> bool:
        """Whether something urgent is missing, and unread history may still hold it."""
        return self.lacks_urgently and bool(self._history.gaps())

    def catch_up(self) -> Position:
        """Return once the books are level with the chain and hold all that concerns their owner."""
        while True:
            position = self.advance(self._view.chain.block())
            self.check()
            if not self.is_searching():
                return position
            for _ in range(_PAGES_BETWEEN_CHECKS):
                if not self.is_check_due:
                    self.read_history()

    def advance(self, head: Block, *, is_thrifty: bool = False) -> Position:
        """Read the blocks since the books' position, or skip them if they are too many."""
        follower = Follower(self._view, self._database, self._owner)
        position = follower.advance(head, is_thrifty=is_thrifty)
        self._checker.suspects |= follower.orphans | follower.refunded
        self._checker.has_skipped |= follower.has_skipped
        if follower.has_skipped or (follower.orphans and not self._history.gaps()):
            self.is_check_due = True
        return position

    def check(self) -> None:
        """Compare the books with the contract, and repair what a few requests can.

        Call it just after `advance`, while every endpoint still has the state of the books' block.
        """
        checker, network = self._checker, self._view.network
        with self._checking:
            self.is_check_due = False
            if network.has_chain and self._comparison.block() >= network.first_block:
                try:
                    with suppress(BehindError):
                        checker.check()
                        if self._read_short_history():
                            checker.check()
                    return
                except RejectedError as error:
                    # Books with no gaps can do with an endpoint that has only the newest state.
                    if self._history.gaps():
                        raise
                    log.debug("The books cannot be checked: %s", error)
            checker.wanted_jobs.clear()
            checker.wanted_leases.clear()

    def read_history(self) -> float:
        """Read one page of history, if any is left. Return the seconds to pause before the next."""
        if not self._history.gaps():
            return _NOTHING_LEFT_SECONDS
        sought = next(iter(self._checker.sought), None)
        self._history.report(sought)
        has_gained = self._history.read_gap(newest=sought is not None)
        left = self._history.pages_left()
        if not left:
            log.info("The books now hold the network's whole history.")
        if not left or (sought and has_gained):
            self.is_check_due = True
        if sought:
            return _URGENT_SECONDS
        return _USUAL_SECONDS if left <= _SHORT_HISTORY_PAGES else _SLOW_SECONDS

    def want_job(self, job: Digest) -> None:
        """Have the next checks find all of a job's events, until `lacks` says that they have."""
        self._checker.wanted_jobs.add(job)
        self.is_check_due = True

    def want_lease(self, lease: Digest) -> None:
        """Have the next checks find a lease's opening, until `lacks` says that they have."""
        self._checker.wanted_leases.add(lease)
        self.is_check_due = True

    def lacks(self, wanted: Digest) -> bool:
        return wanted in self._checker.wanted_jobs or wanted in self._checker.wanted_leases

    def missing(self, job: Digest) -> ChainError:
        """Return the error for a wanted job that the whole history has not shown."""
        return ChainError(explain_missing(self._view, f"job {job:.10}"))

    def find_job(self, job: Digest) -> None:
        """Return once the books agree with the contract about a job, however long that takes."""
        self.want_job(job)
        self.catch_up()
        if self.lacks(job):
            raise self.missing(job)

    def restore_lease(self, lease: Lease) -> None:
        """Put back a lease that the books have lost, if the contract has it open."""
        view, block = self._view, self._comparison.block()
        if view.network.has_chain and view.is_lease_open(lease.id, block):
            job = lease.bid.job
            batch = EventBatch(terms={job: lease.terms}, bids={lease.id: lease.bid})
            if not view.job_state(job, block).is_open:
                batch.closed.add(job)
            with self._database.writing() as session:
                enter_batch(session, batch, view.network)

    def unsettled_jobs(self, poster: str, seconds: float = _SEARCH_SECONDS) -> dict[Digest, Terms]:
        """Find a poster's jobs that are open or have an open lease, searching for up to `seconds`.

        A search that runs out of time says so, and the next one goes on where it stopped.
        """
        self.advance(self._view.chain.block())
        self.check()
        if not self._read_transactions_of(poster, time.monotonic() + seconds):
            log.warning(
                "Older jobs may be missing: %s serves few logs at a time. Run the command again to "
                "search further back, or use another RPC URL.",
                self._view.chain.name,
            )
        self.advance(self._view.chain.block())
        for job in self._comparison.unsettled_jobs(poster, with_unbalanced=True):
            self.want_job(job)
        if self.is_check_due:
            self.check()
        return self._comparison.unsettled_jobs(poster)

    def _read_short_history(self) -> bool:
        """Read all the gaps if that takes only a few requests. Return whether there were any."""
        has_read = False
        # An endpoint that refuses old logs is still good for new ones.
        with suppress(RejectedError):
            while 0 < self._history.pages_left() <= PAGES_AT_ONCE:
                self._history.read_gap()
                has_read = True
        return has_read

    def _read_transactions_of(self, sender: str, deadline: float) -> bool:
        """Return whether there was time to read every skipped block in which `sender` sent one."""
        history, nonce = self._history, partial(self._view.chain.nonce, sender)
        has_old_state = True
        while gaps := [gap for gap in history.gaps() if gap.searched_for != sender]:
            if time.monotonic() > deadline:
                return False
            blocks = gaps[-1].blocks
            if not has_old_state:
                history.report(f"the jobs of {sender}")
                history.read_page(blocks, newest=True)
                continue
            try:
                for number, _ in history.read_changes(nonce, blocks):
                    if time.monotonic() > deadline:
                        history.reopen(range(number, blocks.stop), searched_for=sender)
                        return False
                history.note_searched(blocks, sender)
            except NoOldStateError:
                has_old_state = False
        return True
