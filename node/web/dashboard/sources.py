"""All that the dashboard reads."""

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
    lookout: NetworkPoller
    posted: PostedJobs
    miners: HomeMiners
    node: Node | None

    @classmethod
    def open(cls, home: Home, network: Network, files: NodeFiles | None = None) -> Self:
        """With a node's books, or else the home's own. It waits for neither chain nor peer."""
        node = None if files is None else _describe(files)
        books = node_books(files, network) if files else open_books(home.poster_data, network)
        lookout = NetworkPoller(
            books, open_view(home, network), partial(require_supply, network, home)
        )
        posted, miners = PostedJobs(home, network.domain), HomeMiners(home, network)
        return cls(network, books, lookout, posted, miners, node)

    @property
    def is_verifiers(self) -> bool:
        return self.node is not None and self.node.role == "verifier"


def _describe(files: NodeFiles) -> Node:
    address = stated_address(files.keystore)
    return Node(role=files.config.role, address=address, wallet=files.config.wallet or address)
