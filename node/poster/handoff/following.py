"""Asks a coordinator how a job stands, and copies the work so far. It needs no wallet."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import trio

from market.base.errors import PeerError, TensorbidError
from market.protocol.coordinator_wire import JOB_STATUS
from market.settings.network import Network
from node.poster.handoff.link import BusyError, Link, asking, open_link
from node.poster.records.folder import JobFolder
from node.poster.records.history import checked_view, job_network
from node.runtime.connection import open_books
from node.system.home import Home
from node.system.waiting import blocking, run_trio

log = logging.getLogger(__name__)

_COPYING_SECONDS = 5
"""One look copies for this long, and the next goes on from there."""
_POLLS_BETWEEN_LOOKS = 3


def ask_coordinator(home: Home, folder: JobFolder, rpc_url: str | None = None) -> None:
    """Bring a held job's folder and books up to date. Any other job is left alone."""
    follow_coordinator(home, folder, lambda: None, 0, rpc_url)


def follow_coordinator(
    home: Home,
    folder: JobFolder,
    show: Callable[[], None],
    seconds: float = math.inf,
    rpc_url: str | None = None,
) -> None:
    """Keep asking until the job is over or has stopped, or for `seconds`. Call `show` each time.

    A coordinator that restarts is waited for as long as a committee is.
    """
    if folder.is_held and not folder.record().is_stand_in:
        network = job_network(home, folder, rpc_url)
        run_trio(partial(_follow, home, network, folder, show, time.monotonic() + seconds))


async def _follow(
    home: Home, network: Network, folder: JobFolder, show: Callable[[], None], until: float
) -> None:
    answered, books = time.monotonic(), _Books(home, network, folder.path.name)
    async with open_link(home, network, folder) as link:
        while True:
            with suppress(BusyError), asking(folder, 0):
                if folder.is_held:
                    await _look(link)
            await blocking(books.catch_up)
            show()
            heard, now = folder.heard(), time.monotonic()
            answered = answered if heard.is_silent else now
            may_return = heard.is_silent and now < answered + network.timing.bids
            has_stopped = heard.state.is_over or (heard.trouble and not may_return)
            if has_stopped or now >= until or not folder.is_held:
                return
            await trio.sleep(min(_POLLS_BETWEEN_LOOKS * network.timing.poll, until - now))


async def _look(link: Link) -> None:
    if not (await link.hear(JOB_STATUS)).is_silent:
        # What cannot be copied now is reported when the job is taken back.
        with trio.move_on_after(_COPYING_SECONDS), suppress(PeerError):
            await link.copy_journal()


class _Books:
    """This keeps the job's amounts up to date from the chain, whatever the coordinator says."""

    def __init__(self, home: Home, network: Network, job: str) -> None:
        self._books = open_books(home.poster_data, network)
        self._open_view = cache(partial(checked_view, network))
        self._job = job
        self._has_warned = False

    def catch_up(self) -> None:
        try:
            self._books.reader(self._open_view()).find_job(self._job)
        except TensorbidError as error:
            if not self._has_warned:
                log.warning("The job's amounts may be out of date. %s", error)
            self._has_warned = True
