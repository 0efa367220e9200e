"""Learns who holds handed-off jobs, and how this home's stand. Only the poller waits for that."""

import logging
from functools import partial
from typing import NamedTuple

from ledger.books import Books
from ledger.chain.contracts import MarketView
from market.base.record import Digest
from market.protocol.coordinator_wire import JOB_STATUS
from node.poster.handoff.link import asking, open_link
from node.poster.records.folder import JobFolder
from node.system.home import Home
from node.system.waiting import each, run_trio, ungrouped
from node.web.dashboard.posted import PostedJobs

log = logging.getLogger(__name__)


class Holder(NamedTuple):
    address: str
    is_dismissed: bool


class Coordinators:
    def __init__(self, home: Home, books: Books, view: MarketView, posted: PostedJobs) -> None:
        self.holders: dict[Digest, Holder] = {}
        """The contract has named these for other homes' jobs. The books do not record them."""
        self._home = home
        self._books = books
        self._view = view
        self._posted = posted
        self._wanted: set[Digest] = set()

    def want(self, job: Digest) -> None:
        """Have the next poll of the chain look up who holds another home's job."""
        self._wanted.add(job)

    def read_contract(self) -> None:
        for job in self._wanted.copy():
            self._wanted.discard(job)
            if (known := self.holders.get(job)) is None:
                if (hand_off := self._view.hand_off(job)) is None:
                    continue
                address = hand_off.coordinator
            elif known.is_dismissed or not self._books.is_job_open(job):
                continue
            else:
                address = known.address
            self.holders[job] = Holder(address, not self._view.is_coordinated(job))

    def ask(self) -> None:
        """Store in each held job's folder what its coordinator says, as `job status` does."""
        held = [posted.folder for posted in self._posted.read().values() if posted.is_held]
        if calls := [partial(self._hear, folder) for folder in held if self._has_news(folder)]:
            for error in filter(None, run_trio(partial(each, calls))):
                log.debug("Cannot ask a coordinator. %s", error)

    def _has_news(self, folder: JobFolder) -> bool:
        """A job has none before its escrow, or once it is over and all its work is copied here."""
        heard, is_open = folder.heard(), self._books.is_job_open(folder.path.name)
        return is_open is not None and not (heard.is_copied and heard.state.is_over)

    async def _hear(self, folder: JobFolder) -> None:
        with ungrouped(), asking(folder, 0):
            # A command may have taken the job back, or copied the rest of it, in the meantime.
            if folder.is_held and self._has_news(folder):
                async with open_link(self._home, self._view.network, folder) as link:
                    await link.hear(JOB_STATUS)
