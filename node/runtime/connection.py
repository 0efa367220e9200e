"""A connection gives one key a network's contracts and its own books. Every call blocks."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from eth_account.signers.local import LocalAccount

from ledger.books import Books, Schema
from ledger.chain.account import MarketAccount
from ledger.chain.committee import CommitteeReader
from ledger.chain.contracts import MarketView
from ledger.private.chainless import Log, LogAccount, LogView, NoChainError
from ledger.private.logbook import Logbook
from market.base.blobs import digest_of
from market.base.files import make_private
from market.settings.network import Network
from node.system.home import Home

_CANCEL_POLL_SECONDS = 0.25


def open_books(data: Path, network: Network, owner: str | None = None) -> Books:
    """Open the books. Each deployment has its own, so one folder can serve several networks."""
    make_private(data)
    return Books(data / f"books-{network.chain_id}-{network.market.lower()}.sqlite", owner)


def books_schema(url: str, network: Network, address: str) -> Schema:
    """Return the schema for one key on one deployment, so that many nodes can share a database."""
    owner = digest_of(f"{network.market}{address}".encode())
    return Schema(url, f"tensorbid_{network.chain_id}_{owner[2:26]}")


@dataclass(frozen=True)
class Connection:
    network: Network
    """This has the verifiers of the moment of connecting. A `ChainWatch` follows their changes."""
    key: LocalAccount
    view: MarketView
    account: MarketAccount
    books: Books
    home: Home

    @classmethod
    def open(
        cls, home: Home, network: Network, key: LocalAccount, data: Path, books: str | None = None
    ) -> Self:
        """Connect. The books are in `data`, unless `books` is the URL of a PostgreSQL database."""
        view: MarketView
        is_poster = data == home.poster_data
        if network.has_chain:
            view = MarketView(network)
            account = MarketAccount.of(view, key, home.locks, _sleep_unless_cancelled)
            view.validate_deployment()
            network = CommitteeReader(view).read()
        else:
            is_log_server = key.address == network.verifiers[0].address and not is_poster
            log = Logbook(data, network) if is_log_server else open_log_client(network, key)
            view = LogView(network, log)
            account = LogAccount(view, key.address)
            # Other nodes may start before the log server does.
            if is_log_server or is_poster:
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
    # Most commands do not need trio, so it is loaded only here.
    import trio

    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        # The check raises RuntimeError in a thread that trio did not start.
        with suppress(RuntimeError):
            trio.from_thread.check_cancelled()
        time.sleep(min(left, _CANCEL_POLL_SECONDS))


def open_log_client(network: Network, key: LocalAccount) -> Log:
    # This import loads libp2p, which most commands do not need.
    from node.private.log_client import LogClient

    return LogClient(network, key)
