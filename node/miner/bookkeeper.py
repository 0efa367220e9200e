"""Prunes a miner's books and claims what is worth the gas, after each lease and periodically."""

import logging
import time
from functools import partial

import trio

from market.base.errors import TensorbidError
from node.operator.config import Claiming
from node.operator.rewards import claim_if_worthwhile
from node.runtime.connection import Connection
from node.system.waiting import blocking

log = logging.getLogger(__name__)

_POLLS_BETWEEN_CLAIMS = 300
_POLLS_BEFORE_RETRY = 15


class Bookkeeper:
    def __init__(self, connection: Connection, wallet: str, claiming: Claiming) -> None:
        self.trouble: str | None = None
        self._connection = connection
        self._claim = partial(claim_if_worthwhile, connection, wallet, claiming)
        self._wallet = wallet
        self._nudged = trio.Event()

    def nudge(self) -> None:
        self._nudged.set()

    async def run(self) -> None:
        """Keep claiming. The chain's credit decides, so a lost or undone claim is made again."""
        polls = 0
        while True:
            self._nudged = trio.Event()
            try:
                await blocking(self._prune)
                await self._claim_rewards()
                self.trouble, polls = None, _POLLS_BETWEEN_CLAIMS
            except TensorbidError as error:
                trouble = f"Cannot claim the rewards. {error}"
                if self.trouble is None:
                    log.warning("%s", trouble)
                # Each try takes a dozen requests, and a key may be out of gas for days.
                longer = min(2 * polls, _POLLS_BETWEEN_CLAIMS)
                polls = longer if self.trouble else _POLLS_BEFORE_RETRY
                self.trouble = trouble
            with trio.move_on_after(polls * self._connection.network.timing.poll):
                await self._nudged.wait()

    def _prune(self) -> None:
        books = self._connection.books
        for lease in filter(None, map(books.lease, books.unarchived_leases())):
            if not lease.is_open:
                books.archive_lease(lease.id, int(time.time()))
        books.forget_postings()

    async def _claim_rewards(self) -> None:
        # A claim can take minutes. If the node stops first, its journal lets the next run end it.
        claimed = await trio.to_thread.run_sync(self._claim, abandon_on_cancel=True)  # type: ignore[call-arg]
        if claimed:
            log.info("Claimed %s for %s.", self._connection.network.show(claimed), self._wallet)
