"""Which of a home's keys may speak for it on a network that has members."""

from itertools import chain

from eth_account.signers.local import LocalAccount

from ledger.keys import load_key, password_path, stated_address
from market.base.errors import InputError
from market.settings.network import Network
from node.operator.config import NodeFiles
from node.system.home import Home


def member_key(home: Home, network: Network) -> LocalAccount:
    """For a command that only reads, and so asks for no password."""
    configs = (home.node_config, home.root / "miner.toml", home.root / "verifier.toml")
    nodes = (NodeFiles.load(path).keystore for path in configs if path.exists())
    for keystore in chain([home.wallet], nodes):
        is_at_hand = keystore.exists() and password_path(keystore).exists()
        if is_at_hand and network.admits(str(stated_address(keystore))):
            return load_key(keystore)
    raise InputError(
        f"Only members may read this network, and {home.root} has no member's key with its "
        "password beside it. Run `tensorbid network join`, and have its addresses added to members."
    )
