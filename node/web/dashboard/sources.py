"""Opens everything that the dashboard reads, and opens it again if the network is replaced."""

import logging
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Self

import trio
from fastapi import Depends, Request

from ledger.books import Books
from ledger.keys import stated_address
from market.base.errors import InputError, TensorbidError
from market.settings.network import Network
from node.operator.config import NodeFiles, load_network
from node.operator.connecting import open_view
from node.operator.survey import require_supply
from node.runtime.connection import books_schema, open_books
from node.system.home import Home
from node.system.waiting import blocking
from node.web.dashboard.answers import Node
from node.web.dashboard.coordinators import Coordinators
from node.web.dashboard.poller import NetworkPoller
from node.web.dashboard.posted import PostedJobs

log = logging.getLogger(__name__)

_FILE_POLL_SECONDS = 1


class NoNetworkError(TensorbidError):
    """The files that describe the network are gone, or cannot be used."""


def node_books(files: NodeFiles, network: Network) -> Books:
    """Open a node's books without unlocking its key."""
    if files.config.books is None:
        return open_books(files.data, network)
    if (address := stated_address(files.keystore)) is None:
        raise InputError(
            f"{files.keystore} does not state its address, by which the node's books are "
            "found. Leave out --config."
        )
    return Books(books_schema(files.config.books, network, address))


class HomeMiners:
    """The books of a home's miners hold the vouchers for their open leases."""

    def __init__(self, home: Home, network: Network) -> None:
        self._home = home
        self._network = network
        self._opened: dict[Path, Books] = {}
        self._lock = threading.Lock()

    def books_for(self, wallet: str) -> list[Books]:
        """Return the books of the home's and its testnet's miners that pay `wallet`. It blocks."""
        found = []
        for config in (self._home.node_config, *self._home.testnet.glob("*/node.toml")):
            # A home need not have a node, and one that cannot be read adds nothing.
            with suppress(TensorbidError), self._lock:
                files = NodeFiles.load(config)
                if files.config.wallet == wallet and files.data.exists():
                    if config not in self._opened:
                        self._opened[config] = node_books(files, self._network)
                    found.append(self._opened[config])
        return found


@dataclass(frozen=True)
class Sources:
    books: Books
    poller: NetworkPoller
    posted: PostedJobs
    miners: HomeMiners
    node: Node | None

    @classmethod
    def open(cls, home: Home, network: Network, files: NodeFiles | None = None) -> Self:
        """Open a node's books, or else the home's own, and wait for neither chain nor peer."""
        if files is None:
            node, books = None, open_books(home.poster_data, network)
        else:
            config, address = files.config, stated_address(files.keystore)
            node = Node(role=config.role, address=address, wallet=config.wallet or address)
            books = node_books(files, network)
        view, posted = open_view(home, network), PostedJobs(home, network.domain)
        # The first reading is slow, and no request should have to wait for it.
        posted.read()
        coordinators = Coordinators(home, books, view, posted)
        poller = NetworkPoller(books, view, partial(require_supply, home=home), coordinators)
        return cls(books, poller, posted, HomeMiners(home, network), node)

    @property
    def network(self) -> Network:
        return self.poller.committee.network

    @property
    def has_verifier_books(self) -> bool:
        return self.node is not None and self.node.role == "verifier"


class CurrentSources:
    """Follows the network's file and the node's config, which a new testnet replaces."""

    def __init__(self, home: Home, config: Path | None = None, rpc_url: str | None = None) -> None:
        self._home = home
        self._config = config
        self._rpc_url = rpc_url
        self._settings = self._load_settings()
        self._sources: Sources | None = Sources.open(home, *self._settings)
        self._trouble = ""

    def get(self) -> Sources:
        if (sources := self._sources) is None:
            raise NoNetworkError(self._trouble)
        return sources

    async def run(self) -> None:
        """Run the poller of whichever sources are current."""
        while True:
            async with trio.open_nursery() as nursery:
                if (sources := self._sources) is not None:
                    nursery.start_soon(sources.poller.run)
                while self._sources is sources:
                    await trio.sleep(_FILE_POLL_SECONDS)
                    await blocking(self._reopen_if_changed)
                nursery.cancel_scope.cancel()

    def _reopen_if_changed(self) -> None:
        try:
            settings = self._load_settings()
            if settings != self._settings or self._sources is None:
                self._settings, self._sources = settings, Sources.open(self._home, *settings)
        except (TensorbidError, OSError) as error:
            if str(error) != self._trouble or self._sources is not None:
                log.warning("%s", error)
            self._trouble, self._sources = str(error), None

    def _load_settings(self) -> tuple[Network, NodeFiles | None]:
        files = NodeFiles.load(self._config) if self._config else None
        path = files.config.network if files else None
        return load_network(self._home, path, self._rpc_url), files


async def _sources(request: Request) -> Sources:
    sources: Sources = request.app.state.sources.get()
    await sources.poller.note_request()
    return sources


Read = Annotated[Sources, Depends(_sources)]
