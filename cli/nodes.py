from contextlib import suppress
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from cli.options import (
    Config,
    Json,
    Keystore,
    PasswordFile,
    RpcUrl,
    parse_address,
    unlock,
    unlock_node,
)
from cli.output import emit, emit_json, note, say, set_up_logging, warn

if TYPE_CHECKING:
    from node.operator.config import NodeFiles

app = typer.Typer(name="node", help="Run a miner, a verifier or a relay.")


class Role(StrEnum):
    MINER = "miner"
    VERIFIER = "verifier"
    RELAY = "relay"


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
    from market.base.errors import InputError
    from node.operator.config import init_node
    from node.system.home import Home

    path = config or Home.default().node_config
    if wallet is None and role in (None, Role.MINER) and not path.exists():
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
    from market.base.errors import InputError
    from node.operator.config import load_network
    from node.system.home import Home

    with suppress(InputError):
        if not load_network(Home.default(), files.config.network).has_chain:
            return f"Next, have {address} listed in network.toml, and run `tensorbid node run`."
    if files.config.role == "relay":
        return "Next, list the peer under bootstrap in network.toml, and run `tensorbid node run`."
    stake = "`tensorbid stake add AMOUNT` and " if files.config.role == "miner" else ""
    return (
        f"Next, send {address} gas and tokens (on a testnet, `tensorbid testnet faucet {address}`)."
        f"\nThen run {stake}`tensorbid node run`."
    )


@app.command()
def run(
    wallet: Annotated[
        str | None, typer.Option(help="The address that rewards go to, if there is no config yet.")
    ] = None,
    config: Config = None,
    rpc_url: RpcUrl = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Run the node. At Ctrl-C a miner finishes its task and leaves; a second stops it at once."""
    from node.operator.config import NodeFiles, init_node, load_network
    from node.operator.connecting import connect_when_there_is_room
    from node.operator.funds import money_troubles
    from node.service import run_node, run_relay
    from node.system.home import Home

    set_up_logging(unattended=True)
    path = config or Home.default().node_config
    values: dict[str, object] = {"wallet": parse_address(wallet)} if wallet is not None else {}
    files = init_node(path, values, with_key=False) if values else NodeFiles.load(path)
    # A node that has run before may have stake, and a new key would hide the loss of the old.
    if keystore is None and not files.keystore.exists() and not files.data.exists():
        init_node(path, {})
        note(f"Made the node's key, {files.keystore}. Back it up with the password beside it.")
    home, key = Home.default(), unlock_node(files, keystore, password_file)
    if files.config.role == "relay":
        run_relay(files, load_network(home, files.config.network), key)
    else:
        network = load_network(home, files.config.network, rpc_url)
        connection = connect_when_there_is_room(home, network, key, files)
        for trouble in money_troubles(files.config, connection.view, key.address):
            warn(trouble)
        run_node(files, connection)
    emit(as_json, {"address": key.address, "running": False}, "Stopped.")


@app.command()
def status(
    config: Config = None,
    rpc_url: RpcUrl = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Show what the node has done and earned, and any trouble."""
    from cli.nodeview import show_status
    from ledger.books import BooksError
    from ledger.chain.client import ChainError
    from node.operator.config import NodeFiles, load_network
    from node.operator.report import MorningReport, make_report
    from node.runtime.connection import Connection
    from node.system.home import Home

    home = Home.default()
    files = NodeFiles.load(config or home.node_config)
    network = load_network(home, files.config.network, rpc_url)
    key, report = unlock_node(files, keystore, password_file), MorningReport()
    try:
        if files.config.role != "relay":
            connection = Connection.open(home, network, key, files.data, files.config.books)
            report = make_report(files, connection)
    except (ChainError, BooksError) as error:
        report = MorningReport(troubles=(str(error),))
    show_status(as_json, files, network, key.address, report)


@app.command()
def doctor(
    config: Config = None,
    rpc_url: RpcUrl = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Check all that the node needs, and give the fix for each failure."""
    from dataclasses import asdict

    from node.operator.doctor import Doctor
    from node.system.home import Home

    home, findings = Home.default(), []
    open_key = partial(unlock_node, keystore=keystore, password_file=password_file)
    for finding in Doctor(home, config or home.node_config, rpc_url, open_key).examine():
        findings.append(finding)
        (note if as_json else say)(f"{finding.check:<12}  {finding.state:<7}  {finding.detail}")
    is_well = all(finding.state != "failed" for finding in findings)
    if as_json:
        emit_json({"ok": is_well, "checks": [asdict(finding) for finding in findings]})
    raise typer.Exit(0 if is_well else 1)


@app.command()
def unit(config: Config = None, as_json: Json = False) -> None:
    """Print a systemd unit that keeps the node running."""
    from node.operator.config import NodeFiles
    from node.operator.unit import systemd_unit
    from node.system.home import Home

    home = Home.default()
    text = systemd_unit(home, NodeFiles.load(config or home.node_config))
    emit(as_json, {"unit": text}, text.rstrip())
