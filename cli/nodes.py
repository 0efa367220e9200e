"""The `node` commands set up, run and inspect a miner, a verifier or a relay."""

from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from cli.opening import NodeFlags, open_network, takes_node, unlock
from cli.options import Config, Json, parse_address
from cli.output import emit, emit_json, note, say, set_up_logging, warn
from market.base.errors import InputError
from node.system.home import Home

if TYPE_CHECKING:
    from node.operator.config import NodeFiles

Role = Literal["miner", "verifier", "relay"]

app = typer.Typer(name="node", help="Run a miner, a verifier or a relay.")


@app.command()
def init(
    wallet: Annotated[str | None, typer.Option(help="The address that rewards go to.")] = None,
    role: Annotated[Role | None, typer.Option(show_default="miner")] = None,
    listen: Annotated[
        str | None, typer.Option(help="A multiaddr to listen on.", show_default="loopback")
    ] = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Write a node's config and make its key."""
    from ledger.keys import stated_address
    from node.operator.config import init_node

    path = config or Home.default().node_config
    if wallet is None and role in (None, "miner") and not path.exists():
        raise InputError("A miner needs an address for its rewards. Give it with --wallet.")
    given = {"wallet": wallet and parse_address(wallet), "role": role, "listen": listen}
    files = init_node(path, {key: str(value) for key, value in given.items() if value is not None})
    address = stated_address(files.keystore)
    value = {
        "role": files.config.role,
        "address": address,
        "wallet": files.payout(str(address)),
        "config": str(files.path),
        "keystore": str(files.keystore),
    }
    if files.config.role != "miner":
        from node.runtime.context import node_peer

        value["peer"] = node_peer(unlock(files.keystore, None), files.config.listen)
    emit(as_json, value, value)
    note(_next_steps(files, str(address)))


def _next_steps(files: "NodeFiles", address: str) -> str:
    with suppress(InputError):
        if not open_network(path=files.config.network).has_chain:
            return f"Next, have {address} listed in network.toml, and run `tensorbid node run`."
    if files.config.role == "relay":
        return "Next, list the peer under bootstrap in network.toml, and run `tensorbid node run`."
    stake = "`tensorbid stake add AMOUNT` and " if files.config.role == "miner" else ""
    return (
        f"Next, send {address} gas and tokens (on a testnet, `tensorbid testnet faucet {address}`)."
        f"\nThen run {stake}`tensorbid node run`."
    )


@app.command()
@takes_node
def run(
    node: NodeFlags,
    wallet: Annotated[
        str | None, typer.Option(help="The address that rewards go to, if there is no config yet.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run the node. At Ctrl-C a miner finishes its task and leaves; a second stops it at once."""
    from node.operator.config import init_node
    from node.operator.connecting import connect_when_there_is_room
    from node.operator.funds import money_troubles
    from node.service import run_node, run_relay

    set_up_logging(unattended=True)
    if wallet is not None:
        init_node(node.path, {"wallet": parse_address(wallet)}, with_key=False)
    files = node.files
    # A node that has run before may have stake, and a new key would hide the loss of the old.
    if node.keystore is None and not files.keystore.exists() and not files.data.exists():
        init_node(node.path, {})
        note(f"Made the node's key, {files.keystore}. Back it up with the password beside it.")
    key = node.unlock(files)
    if files.config.role == "relay":
        run_relay(files, open_network(path=files.config.network), key)
    else:
        connection = connect_when_there_is_room(Home.default(), node.network, key, files)
        for trouble in money_troubles(files.config, connection.view, key.address):
            warn(trouble)
        run_node(files, connection)
    emit(as_json, {"address": key.address, "running": False}, "Stopped.")


@app.command()
@takes_node
def status(node: NodeFlags, as_json: Json = False) -> None:
    """Show what the node has done and earned, and any trouble."""
    from cli.nodeview import show_status
    from ledger.books import BooksError
    from ledger.chain.client import ChainError
    from node.operator.connecting import open_connection
    from node.operator.report import NodeReport, make_report

    files, network = node.files, node.network
    key, report = node.unlock(files), NodeReport()
    try:
        if files.config.role != "relay":
            connection = open_connection(Home.default(), network, key, files)
            network, report = connection.network, make_report(files, connection)
    except (ChainError, BooksError) as error:
        report = NodeReport(troubles=(str(error),))
    show_status(as_json, files, network, key.address, report)


@app.command()
@takes_node
def doctor(node: NodeFlags, as_json: Json = False) -> None:
    """Check all that the node needs, and give the fix for each failure."""
    from node.operator.doctor import Doctor

    findings = []
    for finding in Doctor(Home.default(), node.path, node.rpc_url, node.unlock).examine():
        findings.append(finding)
        (note if as_json else say)(f"{finding.check:<12}  {finding.state:<7}  {finding.detail}")
    is_well = all(finding.state != "failed" for finding in findings)
    if as_json:
        emit_json({"ok": is_well, "checks": [asdict(finding) for finding in findings]})
    raise typer.Exit(0 if is_well else 1)


@app.command()
def unit(config: Config = None, as_json: Json = False) -> None:
    """Print a systemd unit that keeps the node running."""
    from node.operator.unit import systemd_unit

    text = systemd_unit(Home.default(), NodeFlags(config).files)
    emit(as_json, {"unit": text}, text.rstrip())
