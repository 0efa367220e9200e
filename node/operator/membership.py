"""Finds and makes the keys by which a home takes part in a network."""

from itertools import chain
from pathlib import Path

from eth_account.signers.local import LocalAccount

from ledger.keys import load_key, new_key, password_path, save_key, stated_address
from market.base.errors import InputError
from market.settings.network import Network
from node.operator.config import NodeFiles
from node.system.home import Home


def member_key(home: Home, network: Network) -> LocalAccount:
    """Return a member's key that needs no typed password, for a command that only reads."""
    configs = (home.node_config, home.root / "miner.toml", home.root / "verifier.toml")
    nodes = (NodeFiles.load(path).keystore for path in configs if path.exists())
    for keystore in chain([home.wallet], nodes):
        can_unlock = keystore.exists() and password_path(keystore).exists()
        if can_unlock and network.admits(str(stated_address(keystore))):
            return load_key(keystore)
    raise InputError(
        f"Only members may read this network, and {home.root} has no member's key with its "
        "password beside it. Run `tensorbid network join`, and have its addresses added to members."
    )


def ensure_wallet(home: Home) -> str:
    """Return the address of the home's wallet, and make the wallet if there is none."""
    if not home.wallet.exists():
        save_key(new_key(), home.wallet, password=None)
    return key_address(home.wallet)


def key_address(keystore: Path) -> str:
    return stated_address(keystore) or load_key(keystore).address
