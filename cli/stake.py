from typing import TYPE_CHECKING, Annotated

import typer

from cli.options import Config, Json, Keystore, PasswordFile, RpcUrl, open_node
from cli.output import emit_amounts
from market.base.errors import InputError

if TYPE_CHECKING:
    from node.runtime.connection import Connection

app = typer.Typer(name="stake", help="The tokens that a miner's bonds are locked from.")


@app.command()
def add(
    amount: Annotated[str, typer.Argument(help="Tokens, such as 12.5.")],
    config: Config = None,
    rpc_url: RpcUrl = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Stake tokens that the node's key holds."""
    _, connection = open_node(config, rpc_url, keystore, password_file)
    connection.require_chain()
    units = connection.network.parse(amount)
    if not units:
        raise InputError("There is nothing to stake. Give an amount above zero.")
    with connection.account.staking(units) as earlier:
        if earlier is None:
            connection.account.stake(units)
        _report(connection, "added", units, as_json)


@app.command()
def withdraw(
    amount: Annotated[str | None, typer.Argument(show_default="all that is free")] = None,
    config: Config = None,
    rpc_url: RpcUrl = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Return stake that no lease has bonded to the node's key."""
    _, connection = open_node(config, rpc_url, keystore, password_file)
    connection.require_chain()
    if amount is None:
        connection.account.flush()
        units = connection.view.stake_of(connection.key.address).free
        _unstake(connection, units)
        _report(connection, "withdrawn", units, as_json)
        return
    units = connection.network.parse(amount)
    with connection.account.unstaking(units) as earlier:
        if earlier is None:
            _unstake(connection, units)
        _report(connection, "withdrawn", units, as_json)


def _unstake(connection: "Connection", units: int) -> None:
    stake = connection.view.stake_of(connection.key.address)
    if units > stake.free:
        fix = "Ask for less, or wait for leases to close." if stake.bonded else "Ask for less."
        raise InputError(f"Only {connection.network.show(stake.free)} is free. {fix}")
    if units:
        connection.account.unstake(units)


def _report(connection: "Connection", change: str, amount: int, as_json: bool) -> None:
    address = connection.key.address
    stake = connection.view.stake_of(address)
    amounts = {change: amount, "stake": stake.free, "bonded": stake.bonded}
    emit_amounts(as_json, connection.network, {"address": address}, amounts)
