"""A key's way to one network's money: the contracts and its own books. Every call blocks."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from eth_account.signers.local import LocalAccount

from ledger.books import Books, Schema
from ledger.chain.contracts import MarketAccount, MarketView
from ledger.private.chainless import Log, LogAccount, LogView, NoChainError
from ledger.private.logbook import Logbook
from market.base.blobs import digest_of
from market.base.files import make_private
from market.settings.network import Network
from node.system.home import Home

_CANCEL_POLL_SECONDS = 0.25


def open_books(data: Path, network: Network, owner: str | None = None) -> Books:
    """Each deployment has its own books, so one folder can serve several networks."""
    make_private(data)
    return Books(data / f"books-{network.chain_id}-{network.market.lower()}.sqlite", owner)


def books_schema(url: str, network: Network, address: str) -> Schema:
    """Each key has its own for each deployment, so one database can serve many nodes."""
    owner = digest_of(f"{network.market}{address}".encode())
    return Schema(url, f"tensorbid_{network.chain_id}_{owner[2:26]}")


@dataclass(frozen=True)
class Connection:
    network: Network
    key: LocalAccount
    view: MarketView
    account: MarketAccount
    books: Books
    home: Home

    @classmethod
    def open(
        cls, home: Home, network: Network, key: LocalAccount, data: Path, books: str | None = None
    ) -> Self:
        """The books are in `data`, unless `books` is the URL of a PostgreSQL database."""
        view: MarketView
        is_poster = data == home.poster_data
        if network.has_chain:
            view = MarketView(network)
            account = MarketAccount.of(view, key, home.locks, _sleep_unless_cancelled)
            view.validate_deployment()
        else:
            is_keeper = key.address == network.verifiers[0].address and not is_poster
            view = LogView(
                network, Logbook(data, network) if is_keeper else link_to_keeper(network, key)
            )
            account = LogAccount(view, key.address)
            # Other nodes may start before the keeper does.
            if is_keeper or is_poster:
                view.validate_deployment()
        if books is None:
            opened = open_books(data, network, key.address)
        else:
            opened = Books(books_schema(books, network, key.address), key.address)
        return cls(network, key, view, account, opened, home)

    def require_chain(self) -> None:
        if not self.network.has_chain:
            raise NoChainError


def _sleep_unless_cancelled(seconds: float) -> None:
    """Sleep, but raise as soon as the trio task that waits for this thread is cancelled."""
    # Most commands do without it.
    import trio

    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        # It raises this in a thread that trio did not start.
        with suppress(RuntimeError):
            trio.from_thread.check_cancelled()
        time.sleep(min(left, _CANCEL_POLL_SECONDS))


def link_to_keeper(network: Network, key: LocalAccount) -> Log:
    # It loads libp2p, which most commands do without.
    from node.private.link import KeeperLink

    return KeeperLink(network, key)
