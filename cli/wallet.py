"""The `wallet` commands make and import keys, and show and send their tokens."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli import options
from cli.opening import open_network, open_poster, unlock
from cli.output import emit, emit_amounts, note, warn
from market.base.amounts import format_amount
from market.base.errors import InputError
from node.system.home import Home

if TYPE_CHECKING:
    from eth_account.signers.local import LocalAccount

app = typer.Typer(name="wallet", help="Manage keys, in standard encrypted keystores.")


@app.command()
def new(
    keystore: options.Keystore = None,
    password_file: options.PasswordFile = None,
    as_json: options.Json = False,
) -> None:
    """Make a new key."""
    from ledger.keys import new_key

    _save(new_key(), keystore, password_file, as_json)


@app.command("import")
def import_key(
    key_file: Annotated[
        Path | None, typer.Option(help="A file with the key in hex.", show_default="ask, or stdin")
    ] = None,
    keystore: options.Keystore = None,
    password_file: options.PasswordFile = None,
    as_json: options.Json = False,
) -> None:
    """Encrypt a private key that you already have."""
    from ledger.keys import parse_key, read_password

    if key_file is None:
        text = options.ask_secret("Private key") if sys.stdin.isatty() else sys.stdin.read(1024)
    elif key_file.exists():
        text = read_password(key_file)
    else:
        # The error does not quote the argument, since it may be the key itself.
        raise InputError("--key-file names no file. Give a path there, never the key itself.")
    _save(parse_key(text), keystore, password_file, as_json)


@app.command()
def show(
    keystore: options.Keystore = None,
    password_file: options.PasswordFile = None,
    rpc_url: options.RpcUrl = None,
    as_json: options.Json = False,
) -> None:
    """Show a wallet's address and, where there is a network, what it holds."""
    from ledger.chain.client import ChainError
    from ledger.chain.contracts import MarketView
    from ledger.keys import stated_address

    home = Home.default()
    path = keystore or home.wallet
    address = stated_address(path) or unlock(path, password_file).address
    value: dict[str, object] = {"address": address, "keystore": str(path)}
    lines = dict(value)
    value |= {"balance": None, "gas": None}
    network = open_network(rpc_url) if home.network.exists() else None
    if network and network.has_chain:
        view = MarketView(network)
        try:
            balance, gas = view.balance(address), view.chain.gas_balance(address)
        except ChainError as error:
            warn(str(error))
        else:
            value |= {"balance": str(balance), "gas": str(gas)}
            lines |= {"balance": network.show(balance), "gas": format_amount(gas, 18)}
    emit(as_json, value, lines)


@app.command()
def send(
    address: Annotated[str, typer.Argument(help="The address that gets the tokens.")],
    amount: Annotated[str, typer.Argument(help="Tokens, such as 12.5.")],
    yes: options.Yes = False,
    keystore: options.Keystore = None,
    password_file: options.PasswordFile = None,
    rpc_url: options.RpcUrl = None,
    as_json: options.Json = False,
) -> None:
    """Send the network's tokens to another address."""
    recipient, network = options.parse_address(address), open_network(rpc_url)
    if recipient in (network.market, network.token):
        raise InputError("That is one of the network's contracts, where tokens would be lost.")
    connection = open_poster(network, keystore, password_file)
    connection.require_chain()
    if not (units := network.parse(amount)):
        raise InputError("There is nothing to send. Give an amount above zero.")
    account = connection.account
    with account.transferring(recipient, units) as earlier:
        if earlier is None:
            account.validate_balance(units)
            if not yes:
                options.confirm(f"Send {network.show(units)} to {recipient}?", "Nothing was sent.")
            account.transfer(recipient, units)
        amounts = {"sent": units, "balance": connection.view.balance(account.address)}
        emit_amounts(as_json, network, {"address": account.address, "to": recipient}, amounts)


def _save(
    key: "LocalAccount", keystore: Path | None, password_file: Path | None, as_json: bool
) -> None:
    from ledger.keys import password_path, read_password, save_key, validate_vacant

    path = (keystore or Home.default().wallet).absolute()
    validate_vacant(path)
    password = None
    if password_file is not None:
        password = read_password(password_file)
    elif sys.stdin.isatty():
        password = options.ask_secret("Choose a password", twice=True)
    save_key(key, path, password)
    if password is None:
        note(f"Its password is in {password_path(path)}. Back up both files.")
    value = {"address": key.address, "keystore": str(path)}
    emit(as_json, value, value)
