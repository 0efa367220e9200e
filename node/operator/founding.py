"""Makes the keys, the configs and the `network.toml` of a private network."""

import ipaddress
import secrets
from collections.abc import Sequence
from pathlib import Path

import tomli_w

from ledger.keys import load_key
from ledger.private.logbook import Logbook
from market.base.errors import InputError
from market.base.files import write_file
from market.protocol.signing import MARKET_VERSION
from market.settings.network import Network, Timing, Verifier
from market.settings.reading import validate_settings
from node.operator.config import NodeFiles, init_node
from node.operator.deploy import make_verifier
from node.operator.membership import ensure_wallet, key_address
from node.runtime.context import node_peer
from node.system.home import Home

TIMING = Timing(poll=0.25, chain=120, auction=2, bids=60)
"""Waits are short, because the log answers at once and polling it costs almost nothing."""


def enrol_machine(home: Home) -> tuple[str, str, Path]:
    """Return the home's poster, its miner and the miner's config. Make whichever are missing."""
    poster, path = ensure_wallet(home), _config_for(home, "miner")
    # Nothing is ever paid, but a miner's bids must name a wallet.
    files = init_node(path, {} if path.exists() else {"wallet": poster})
    return poster, key_address(files.keystore), path


def found_network(
    home: Home, host: str, port: int, members: Sequence[str], others: Sequence[Verifier]
) -> tuple[Network, NodeFiles]:
    """Create a network whose log this home's verifier keeps. Its poster and miner are members."""
    if home.network.exists():
        raise InputError(
            f"{home.network} exists, and is never overwritten. To let a machine in, add its "
            "addresses to members in that file. For a new network, move the file away."
        )
    listen = _listen_address(host, port)
    files = init_node(_config_for(home, "verifier"), {"role": "verifier", "listen": listen})
    key = load_key(files.keystore)
    verifiers = [make_verifier(key.address, node_peer(key, listen)), *others]
    own = [ensure_wallet(home)]
    if (miner := _config_for(home, "miner")).exists():
        own.append(key_address(NodeFiles.load(miner).keystore))
    values = {
        "version": MARKET_VERSION,
        "market": "0x" + secrets.token_hex(20),
        "members": list(dict.fromkeys([*own, *members])),
        "threshold": len(verifiers) // 2 + 1,
        "timing": TIMING.model_dump(exclude_defaults=True),
        "verifiers": [verifier.model_dump() for verifier in verifiers],
    }
    network = validate_settings(values, Network, source="network create", folder=Path())
    Logbook.create(files.data, network)
    write_file(home.network, tomli_w.dumps(values).encode())
    return network, files


def _listen_address(host: str, port: int) -> str:
    try:
        address = ipaddress.ip_address(host.strip())
    except ValueError:
        address = None
    if address is None or address.is_unspecified:
        raise InputError(
            f"Other machines cannot dial {host!r:.80}. Give --host this machine's IP address, "
            "such as 192.168.1.10."
        )
    return f"/ip{address.version}/{address}/tcp/{port}"


def _config_for(home: Home, role: str) -> Path:
    """Return the path of the role's config, which is `node.toml` unless another role has that."""
    path = home.node_config
    is_taken = path.exists() and NodeFiles.load(path).config.role != role
    return home.root / f"{role}.toml" if is_taken else path
