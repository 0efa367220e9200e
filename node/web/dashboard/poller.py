"""Asks the chain, verifiers and coordinators in the background, so that no request waits."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import trio

from ledger.books import Books
from ledger.chain.client import ChainError
from ledger.chain.committee import CommitteeReader, current_network
from ledger.chain.contracts import MarketView, Stake
from market.base.errors import TensorbidError
from market.protocol.arithmetic import choose_class
from market.protocol.listings import Resource, Supply
from market.settings.network import Network
from node.system.waiting import Signal
from node.web.dashboard.answers import Source
from node.web.dashboard.coordinators import Coordinators

log = logging.getLogger(__name__)

T = TypeVar("T")

_LEAST_POLL_SECONDS = 0.5
_POLLS_BETWEEN_SURVEYS = 10
_IDLE_SECONDS = 60
"""After this long with no request, it polls only this often, since endpoints ration their calls."""
_WAKING_SECONDS = 1


class NetworkPoller:
    def __init__(
        self,
        books: Books,
        view: MarketView,
        survey: Callable[[Network], Supply],
        coordinators: Coordinators,
    ) -> None:
        self.chain = Source()
        self.verifiers = Source()
        self.head: int | None = None
        """The books are catching up with this block."""
        self.online: dict[str, Resource] = {}
        """The miners are cheapest first. There are none while no verifier answers."""
        self.committee = CommitteeReader(view)
        self.coordinators = coordinators
        self._verifiers_classes: tuple[Sequence[str], ...] = ()
        self._books = books
        self._view = view
        self._survey = survey
        self._last_request = 0.0
        self._is_stale = False
        self._signal = Signal()

    async def note_request(self) -> None:
        """Note a request. The first after an idle period waits a moment for a new poll."""
        self._last_request = trio.current_time()
        self._signal.notify()
        if self._is_stale:
            with trio.move_on_after(_WAKING_SECONDS):
                await self._signal.until(lambda: not self._is_stale)
            self._is_stale = False

    async def run(self) -> None:
        self._last_request = trio.current_time()
        poll = max(self._view.network.timing.poll, _LEAST_POLL_SECONDS)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._follow_chain, poll)
            nursery.start_soon(self._read_history)
            nursery.start_soon(self._follow_verifiers, _POLLS_BETWEEN_SURVEYS * poll)
            nursery.start_soon(self._follow_coordinators, _POLLS_BETWEEN_SURVEYS * poll)

    async def _follow_chain(self, poll: float) -> None:
        while True:
            await _in_thread(self.poll_chain)
            self._is_stale = False
            self._signal.notify()
            await trio.sleep(poll)
            self._is_stale = not self._is_watched()
            with trio.move_on_after(_IDLE_SECONDS):
                await self._signal.until(self._is_watched)

    async def _follow_verifiers(self, seconds: float) -> None:
        while True:
            self.verifiers = await _in_thread(partial(_attempt, self._list_miners, self.verifiers))
            if self.verifiers.state == "down":
                self.online = {}
            await trio.sleep(seconds)

    async def _follow_coordinators(self, seconds: float) -> None:
        while True:
            await self._signal.until(lambda: self._is_watched() and self.chain.state != "starting")
            try:
                await _in_thread(self.coordinators.ask)
            except TensorbidError as error:
                log.debug("Cannot ask the coordinators. %s", error)
            await trio.sleep(seconds)

    async def _read_history(self) -> None:
        """Read old blocks into the books. Totals are partial until it reaches the first."""
        while True:
            await self._signal.until(lambda: self.chain.state == "up")
            try:
                seconds = await _in_thread(self._books.reader(self._view).read_history)
            except TensorbidError as error:
                log.warning("Cannot read the network's history. %s", error)
                seconds = _IDLE_SECONDS
            await trio.sleep(seconds)

    def balances(self, account: str) -> tuple[int, Stake]:
        """Return an account's credit and stake. The contract is asked if the books lack history."""
        if self.chain.state == "up" and self._books.unread_blocks():
            with suppress(ChainError):
                return self._view.credit(account), self._view.stake_of(account)
        totals = self._books.reports.totals(account)
        return totals.credit, Stake(totals.stake, totals.bonded)

    def is_replayable(self, name: str) -> bool:
        """Whether enough verifiers have an arithmetic class, by the rule that a quote uses."""
        theirs = self._verifiers_classes
        threshold = min(self.committee.network.threshold, len(theirs))
        return choose_class([name], theirs, threshold) is not None

    def _is_watched(self) -> bool:
        return trio.current_time() < self._last_request + _IDLE_SECONDS

    def poll_chain(self) -> None:
        self.chain = _attempt(self._catch_up, self.chain)
        self.head = None

    def _catch_up(self) -> None:
        if self.chain.state != "up":
            # A poster or a node shares these books, and another chain's blocks would corrupt them.
            self._view.validate_deployment()
            self.head = self._view.chain.height()
        # A node that shares these books may be the one to read the event of a change.
        self.committee.read()
        self._books.follow(self._view)
        self.coordinators.read_contract()

    def _list_miners(self) -> None:
        network = self.committee.network
        # The first survey does not wait for the books to catch up.
        supply = self._survey(network if self.verifiers.answered else current_network(network))
        self._verifiers_classes = supply.classes
        self.online = {each.listing.message.miner: each for each in supply.resources}


async def _in_thread(call: Callable[[], T]) -> T:
    # Each write to the books is atomic, so Ctrl-C need not wait for a long catch-up.
    return await trio.to_thread.run_sync(call, abandon_on_cancel=True)  # type: ignore[call-arg]


def _attempt(call: Callable[[], None], before: Source) -> Source:
    try:
        call()
    except TensorbidError as error:
        if before.state != "down":
            log.warning("%s", error)
        return Source(state="down", error=str(error), answered=before.answered)
    return Source(state="up", answered=int(time.time()))
