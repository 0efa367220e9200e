"""Opens everything that the dashboard reads."""

from dataclasses import dataclass
from functools import partial
from typing import Self

from ledger.books import Books
from ledger.keys import stated_address
from market.settings.network import Network
from node.operator.config import NodeFiles
from node.operator.connecting import open_view
from node.operator.survey import require_supply
from node.runtime.connection import open_books
from node.system.home import Home
from node.web.dashboard.answers import Node
from node.web.dashboard.miners import HomeMiners, node_books
from node.web.dashboard.poller import NetworkPoller
from node.web.dashboard.posted import PostedJobs


@dataclass(frozen=True)
class Sources:
    network: Network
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
        survey = partial(require_supply, network, home)
        poller = NetworkPoller(books, open_view(home, network), survey)
        posted, miners = PostedJobs(home, network.domain), HomeMiners(home, network)
        return cls(network, books, poller, posted, miners, node)

    @property
    def has_verifier_books(self) -> bool:
        return self.node is not None and self.node.role == "verifier"
