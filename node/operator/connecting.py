"""Connects a node to its network, as its config says. Every call blocks."""

import logging
import time

from eth_account.signers.local import LocalAccount

from ledger.chain.contracts import MarketView
from ledger.keys import load_key
from ledger.private.chainless import LogView
from market.base.files import NoRoomError
from market.settings.network import Network
from node.operator.config import NodeFiles, load_network
from node.operator.membership import member_key
from node.runtime.connection import Connection, open_log_client
from node.system.home import Home

log = logging.getLogger(__name__)

_MOST_ROOM_POLL_SECONDS = 20


def open_connection(
    home: Home, network: Network, key: LocalAccount, files: NodeFiles
) -> Connection:
    return Connection.open(home, network, key, files.data, files.config.books)


def connect_when_there_is_room(
    home: Home, network: Network, key: LocalAccount, files: NodeFiles
) -> Connection:
    """Open a node's connection. Wait for as long as its disk is full, as a running node does."""
    pause = first_pause = min(network.timing.poll, 1)
    while True:
        try:
            return open_connection(home, network, key, files)
        except NoRoomError as error:
            if pause == first_pause:
                log.warning("%s The node starts once there is room.", error)
        time.sleep(pause)
        pause = min(1.5 * pause, _MOST_ROOM_POLL_SECONDS)


def open_view(home: Home, network: Network) -> MarketView:
    """Open a view of the market for a reader that has no key of its own."""
    if network.has_chain:
        return MarketView(network)
    return LogView(network, open_log_client(network, member_key(home, network)))


def connect_node(home: Home, files: NodeFiles) -> Connection:
    """Open the connection of a node whose key needs no typed password."""
    network = load_network(home, files.config.network)
    return open_connection(home, network, load_key(files.keystore), files)
