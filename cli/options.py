"""Flags that several commands share, and what they open."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from market.base.errors import InputError, TensorbidError

if TYPE_CHECKING:
    from eth_account.signers.local import LocalAccount

    from ledger.keys import AskPassword
    from market.settings.network import Network
    from node.operator.config import NodeFiles
    from node.runtime.connection import Connection

Json = Annotated[bool, typer.Option("--json", help="Print one JSON value on stdout.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before paying.")]
Config = Annotated[
    Path | None, typer.Option(help="The node's config.", show_default="node.toml in the home")
]
Keystore = Annotated[Path | None, typer.Option(help="The encrypted key to use.")]
PasswordFile = Annotated[Path | None, typer.Option(help="A file with the keystore's password.")]
RpcUrl = Annotated[str | None, typer.Option(help="Reach the chain here, not as network.toml says.")]


def parse_address(text: str) -> str:
    from market.settings.network import check_address

    try:
        return check_address(text)
    except ValueError as error:
        raise InputError(f"{error}.") from None


def unlock(keystore: Path, password_file: Path | None) -> "LocalAccount":
    from ledger.keys import load_key

    return load_key(keystore, password_file, password_asker())


def password_asker() -> "AskPassword | None":
    return (lambda path: ask_secret(f"Password for {path}")) if sys.stdin.isatty() else None


def open_node(
    config: Path | None, rpc_url: str | None, keystore: Path | None, password_file: Path | None
) -> tuple["NodeFiles", "Connection"]:
    from node.operator.config import NodeFiles, load_network
    from node.runtime.connection import Connection
    from node.system.home import Home

    home = Home.default()
    files = NodeFiles.load(config or home.node_config)
    network = load_network(home, files.config.network, rpc_url)
    key = unlock_node(files, keystore, password_file)
    return files, Connection.open(home, network, key, files.data, files.config.books)


def unlock_node(
    files: "NodeFiles", keystore: Path | None, password_file: Path | None
) -> "LocalAccount":
    if keystore is None and not files.keystore.exists():
        raise InputError(
            f"The node has no key at {files.keystore}. Restore it, or make one with "
            f"`tensorbid node init --config {files.path}`."
        )
    return unlock(keystore or files.keystore, password_file)


def open_poster(
    network: "Network", keystore: Path | None, password_file: Path | None
) -> "Connection":
    from node.runtime.connection import Connection
    from node.system.home import Home

    home = Home.default()
    key = unlock(keystore or home.wallet, password_file)
    return Connection.open(home, network, key, home.poster_data)


def confirm(question: str, otherwise: str) -> None:
    try:
        agreed = typer.confirm(question, err=True)
    except typer.Abort:
        raise InputError(f"{otherwise} Answer y, or add --yes.") from None
    if not agreed:
        raise TensorbidError(otherwise)


def ask_secret(question: str, *, twice: bool = False) -> str:
    answer = typer.prompt(question, hide_input=True, err=True, confirmation_prompt=twice)
    return str(answer)
