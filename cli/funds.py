"""The `stake` and `rewards` commands move a node's tokens."""

from typing import TYPE_CHECKING, Annotated

import typer

from cli.opening import NodeFlags, takes_node
from cli.options import Json
from cli.output import emit_amounts
from market.base.errors import InputError

if TYPE_CHECKING:
    from node.runtime.connection import Connection

stake = typer.Typer(name="stake", help="Manage the tokens that a miner's bonds come from.")
rewards = typer.Typer(name="rewards", help="Show or claim what a node has earned.")


@stake.command()
@takes_node
def add(
    node: NodeFlags,
    amount: Annotated[str, typer.Argument(help="Tokens, such as 12.5.")],
    as_json: Json = False,
) -> None:
    """Stake tokens that the node's key holds."""
    connection = node.connect_to_chain()
    units = connection.network.parse(amount)
    if not units:
        raise InputError("There is nothing to stake. Give an amount above zero.")
    with connection.account.staking(units) as earlier:
        if earlier is None:
            connection.account.stake(units)
        _report_stake(connection, "added", units, as_json)


@stake.command()
@takes_node
def withdraw(
    node: NodeFlags,
    amount: Annotated[str | None, typer.Argument(show_default="all that is free")] = None,
    as_json: Json = False,
) -> None:
    """Return free stake to the node's key. Stake that a lease has bonded stays."""
    connection = node.connect_to_chain()
    if amount is None:
        connection.account.flush()
        units = connection.view.stake_of(connection.key.address).free
        _unstake(connection, units)
        _report_stake(connection, "withdrawn", units, as_json)
        return
    units = connection.network.parse(amount)
    with connection.account.unstaking(units) as earlier:
        if earlier is None:
            _unstake(connection, units)
        _report_stake(connection, "withdrawn", units, as_json)


@rewards.command()
@takes_node
def show(node: NodeFlags, as_json: Json = False) -> None:
    """Show what the node's wallet can claim, and what it holds."""
    from node.operator.rewards import claimable_rewards, wallet_holdings

    connection = node.connect_to_chain()
    wallet = node.files.payout(connection.key.address)
    claimable = claimable_rewards(connection, wallet)
    balance, confirming = wallet_holdings(connection, wallet)
    amounts = {"claimable": claimable, "confirming": confirming, "balance": balance}
    emit_amounts(as_json, connection.network, {"wallet": wallet}, amounts)


@rewards.command()
@takes_node
def claim(node: NodeFlags, as_json: Json = False) -> None:
    """Send the node's rewards to its wallet. The node's key pays the gas."""
    from node.operator.rewards import claim_rewards, wallet_holdings

    connection = node.connect_to_chain()
    wallet = node.files.payout(connection.key.address)
    claimed = claim_rewards(connection, wallet)
    amounts = {"claimed": claimed, "balance": wallet_holdings(connection, wallet)[0]}
    emit_amounts(as_json, connection.network, {"wallet": wallet}, amounts)


def _unstake(connection: "Connection", units: int) -> None:
    held = connection.view.stake_of(connection.key.address)
    if units > held.free:
        fix = "Ask for less, or wait for leases to close." if held.bonded else "Ask for less."
        raise InputError(f"Only {connection.network.show(held.free)} is free. {fix}")
    if units:
        connection.account.unstake(units)


def _report_stake(connection: "Connection", change: str, amount: int, as_json: bool) -> None:
    address = connection.key.address
    held = connection.view.stake_of(address)
    amounts = {change: amount, "stake": held.free, "bonded": held.bonded}
    emit_amounts(as_json, connection.network, {"address": address}, amounts)
