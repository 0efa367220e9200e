"""The `stake` and `rewards` commands move a node's tokens."""

from typing import TYPE_CHECKING, Annotated

import typer

from cli.opening import NodeFlags, open_network, open_poster, takes_node
from cli.options import Agreed, Json, confirm, parse_address
from cli.output import emit_amounts, note, warn
from market.base.errors import InputError

if TYPE_CHECKING:
    from node.operator.stakes import StakeAccess

stake = typer.Typer(name="stake", help="Manage the tokens that a miner's bonds come from.")
rewards = typer.Typer(name="rewards", help="Show or claim what a node has earned.")

Miner = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS", help="Act on this miner's stake with its owner's wallet, and no node."
    ),
]
Previous = Annotated[
    bool, typer.Option("--previous", help="Use the market that the network had before its upgrade.")
]


@stake.command()
@takes_node
def add(
    node: NodeFlags,
    amount: Annotated[str, typer.Argument(help="Tokens, such as 12.5.")],
    miner: Miner = None,
    as_json: Json = False,
) -> None:
    """Stake tokens that the stake's owner holds. At first that is the node's key."""
    access = _open_stake(node, miner)
    connection = access.connection
    units = connection.network.parse(amount)
    if not units:
        raise InputError("There is nothing to stake. Give an amount above zero.")
    with connection.account.staking(units, access.miner) as earlier:
        if earlier is None:
            access.add(units)
        _report_stake(access, {"added": units}, as_json)


@stake.command()
@takes_node
def withdraw(
    node: NodeFlags,
    amount: Annotated[str | None, typer.Argument(show_default="all that is free")] = None,
    miner: Miner = None,
    previous: Previous = False,
    as_json: Json = False,
) -> None:
    """Return free stake to its owner. Stake that a lease has bonded stays."""
    access = _open_stake(node, miner, previous)
    connection = access.connection
    if amount is None:
        connection.account.flush()
        units = connection.view.stake_of(access.miner).free
        access.withdraw(units)
        _report_stake(access, {"withdrawn": units}, as_json)
        return
    units = connection.network.parse(amount)
    with connection.account.unstaking(units, access.miner) as earlier:
        if earlier is None:
            access.withdraw(units)
        _report_stake(access, {"withdrawn": units}, as_json)


@stake.command()
@takes_node
def hand_over(
    node: NodeFlags,
    owner: Annotated[str, typer.Argument(help="The wallet's address, with its capitals.")],
    miner: Miner = None,
    yes: Agreed = False,
    as_json: Json = False,
) -> None:
    """Give the stake to a wallet. Only that wallet can then withdraw it, or hand it on."""
    if (address := parse_address(owner)) != owner.strip():
        raise InputError(
            "That address has no checksum, so a slip in it would go unseen and lose the stake. "
            "Copy it with its capitals, as `tensorbid wallet show` prints it."
        )
    access = _open_stake(node, miner)
    account = access.connection.account
    access.connection.network.validate_current()
    account.flush()
    if access.owner == address:
        note(f"The stake already belongs to {address}. Nothing was sent now.")
    else:
        for doubt in access.validate_new_owner(address):
            warn(doubt)
        if not yes:
            question = f"Give the stake of {access.miner} to {address}? This key cannot undo that."
            confirm(question, "The stake has the owner that it had.")
        account.change_owner(access.miner, address)
    _report_stake(access, {}, as_json)


@stake.command("show")
@takes_node
def show_stake(
    node: NodeFlags, miner: Miner = None, previous: Previous = False, as_json: Json = False
) -> None:
    """Show a stake and its owner."""
    _report_stake(_open_stake(node, miner, previous), {}, as_json)


@rewards.command()
@takes_node
def show(node: NodeFlags, previous: Previous = False, as_json: Json = False) -> None:
    """Show what the node's wallet can claim, what open leases will add, and what it holds."""
    from node.operator.rewards import rewards_of, wallet_holdings

    connection = node.connect_to_chain(previous)
    wallet = node.files.payout(connection.key.address)
    amounts = rewards_of(connection, wallet)._asdict()
    balance, confirming = wallet_holdings(connection, wallet)
    amounts |= {"confirming": confirming, "balance": balance}
    emit_amounts(as_json, connection.network, {"wallet": wallet}, amounts)


@rewards.command()
@takes_node
def claim(node: NodeFlags, previous: Previous = False, as_json: Json = False) -> None:
    """Send the node's rewards to its wallet. The node's key pays the gas."""
    from node.operator.rewards import claim_rewards, rewards_of, wallet_holdings

    connection = node.connect_to_chain(previous)
    wallet = node.files.payout(connection.key.address)
    claimed = claim_rewards(connection, wallet)
    amounts = {"claimed": claimed, "balance": wallet_holdings(connection, wallet)[0]}
    emit_amounts(as_json, connection.network, {"wallet": wallet}, amounts)
    if pending := rewards_of(connection, wallet).pending:
        note(f"{connection.network.show(pending)} more is paid when its leases close.")


def _open_stake(node: NodeFlags, miner: str | None, previous: bool = False) -> "StakeAccess":
    from node.operator.stakes import StakeAccess

    if miner is None:
        connection = node.connect_to_chain(previous)
        return StakeAccess(connection, connection.key.address)
    address = parse_address(miner)
    network = node.network if node.config else open_network(node.rpc_url)
    if previous or network.has_first_contract:
        raise InputError("On the first contract a stake has no other owner. Leave out --miner.")
    connection = open_poster(network, node.keystore, node.password_file)
    connection.require_chain()
    return StakeAccess(connection, address)


def _report_stake(access: "StakeAccess", change: dict[str, int], as_json: bool) -> None:
    held = access.connection.view.stake_of(access.miner)
    who = {"address": access.miner, "owner": access.owner}
    amounts = {**change, "stake": held.free, "bonded": held.bonded}
    emit_amounts(as_json, access.connection.network, who, amounts)
