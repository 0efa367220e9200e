import typer

from cli.options import Config, Json, Keystore, PasswordFile, RpcUrl, open_node
from cli.output import emit_amounts

app = typer.Typer(name="rewards", help="What a node has earned.")


@app.command()
def show(
    config: Config = None,
    rpc_url: RpcUrl = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Show what the node's wallet can claim, and what it holds."""
    from node.operator.rewards import claimable_rewards, wallet_holdings

    files, connection = open_node(config, rpc_url, keystore, password_file)
    connection.require_chain()
    wallet = files.payout(connection.key.address)
    claimable = claimable_rewards(connection, wallet)
    balance, confirming = wallet_holdings(connection, wallet)
    amounts = {"claimable": claimable, "confirming": confirming, "balance": balance}
    emit_amounts(as_json, connection.network, {"wallet": wallet}, amounts)


@app.command()
def claim(
    config: Config = None,
    rpc_url: RpcUrl = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Send the node's rewards to its wallet. The node's key pays the gas."""
    from node.operator.rewards import claim_rewards, wallet_holdings

    files, connection = open_node(config, rpc_url, keystore, password_file)
    connection.require_chain()
    wallet = files.payout(connection.key.address)
    claimed = claim_rewards(connection, wallet)
    amounts = {"claimed": claimed, "balance": wallet_holdings(connection, wallet)[0]}
    emit_amounts(as_json, connection.network, {"wallet": wallet}, amounts)
