"""Opens the books of a home's miners, which hold the vouchers that `rewards claim` would redeem."""

import threading
from contextlib import suppress
from pathlib import Path

from ledger.books import Books
from ledger.keys import stated_address
from market.base.errors import InputError, TensorbidError
from market.settings.network import Network
from node.operator.config import NodeFiles
from node.runtime.connection import books_schema, open_books
from node.system.home import Home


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
