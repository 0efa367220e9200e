"""Opens the home, the network, the keys and the node that a command's flags name."""

import sys
from dataclasses import dataclass
from functools import cached_property, wraps
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cli.options import Command, Config, Keystore, PasswordFile, RpcUrl, ask_secret, with_parameters
from market.base.errors import InputError
from node.system.home import Home

if TYPE_CHECKING:
    from eth_account.signers.local import LocalAccount

    from ledger.keys import AskPassword
    from market.settings.network import Network
    from node.operator.config import NodeFiles
    from node.runtime.connection import Connection


def unlock(keystore: Path, password_file: Path | None) -> "LocalAccount":
    from ledger.keys import load_key

    return load_key(keystore, password_file, password_asker())


def password_asker() -> "AskPassword | None":
    return (lambda path: ask_secret(f"Password for {path}")) if sys.stdin.isatty() else None


def open_network(rpc_url: str | None = None, path: Path | None = None) -> "Network":
    """Load the network file at `path`, or else the home's."""
    from node.operator.config import load_network

    return load_network(Home.default(), path, rpc_url)


def open_current_network() -> "Network":
    """Load the home's network with its present verifiers, for a command that connects no key."""
    from ledger.chain.committee import current_network

    return current_network(open_network())


def open_poster(
    network: "Network", keystore: Path | None, password_file: Path | None
) -> "Connection":
    from node.runtime.connection import Connection

    home = Home.default()
    key = unlock(keystore or home.wallet, password_file)
    return Connection.open(home, network, key, home.poster_data)


@dataclass(frozen=True)
class NodeFlags:
    """These flags choose the node that a command acts on. Each file is read when first needed."""

    config: Config = None
    rpc_url: RpcUrl = None
    keystore: Keystore = None
    password_file: PasswordFile = None

    @property
    def path(self) -> Path:
        return self.config or Home.default().node_config

    @cached_property
    def files(self) -> "NodeFiles":
        from node.operator.config import NodeFiles

        return NodeFiles.load(self.path)

    @cached_property
    def network(self) -> "Network":
        return open_network(self.rpc_url, self.files.config.network)

    def unlock(self, files: "NodeFiles") -> "LocalAccount":
        if self.keystore is None and not files.keystore.exists():
            raise InputError(
                f"The node has no key at {files.keystore}. Restore it, or make one with "
                f"`tensorbid node init --config {files.path}`."
            )
        return unlock(self.keystore or files.keystore, self.password_file)

    def connect_to_chain(self, previous: bool = False) -> "Connection":
        from node.operator.connecting import open_connection

        files, network = self.files, self.network.previous_network if previous else self.network
        connection = open_connection(Home.default(), network, self.unlock(files), files)
        connection.require_chain()
        return connection


def takes_node(command: Command) -> Command:
    """Build the command's first argument, a `NodeFlags`, from one flag for each of its fields."""
    _, *own, as_json = signature(command).parameters.values()
    fields = signature(NodeFlags).parameters

    @wraps(command)
    def run(**options: Any) -> None:
        node = NodeFlags(**{name: options.pop(name) for name in fields})
        command(node, **options)

    return with_parameters(run, [*own, *fields.values(), as_json])
