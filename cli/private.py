"""`network join` and `network create`: one's own machines, with no chain."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from cli.options import Json, parse_address
from cli.output import emit, note

_PORT = 4801


def join(as_json: Json = False) -> None:
    """Make this machine's keys for a private network, and print its addresses."""
    from node.operator.founding import enrol_machine
    from node.system.home import Home

    home = Home.default()
    machine = enrol_machine(home)
    value = {"miner": machine.miner, "poster": machine.poster, "config": str(machine.config)}
    emit(as_json, value, f"--member {machine.miner} --member {machine.poster}")
    note(
        "Those are this machine's miner and poster. Give them to `tensorbid network create`, or "
        f"add them to members in the network's file.\nThen copy that file to {home.network}, and "
        f"run {_run_command(machine.config, home.node_config)}."
    )


def create(
    host: Annotated[
        str, typer.Option(help="This machine's IP address, as the others reach it.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65_535, help="The port to listen on.")] = _PORT,
    member: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS", help="Once for each that `network join` printed."),
    ] = None,
    verifier: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS=MULTIADDR", help="Once for each further verifier."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Start a private network with no chain and no money. This machine keeps its log."""
    from cli.network import parse_verifier
    from node.operator.founding import found_network
    from node.system.home import Home

    home = Home.default()
    members = [parse_address(text) for text in member or ()]
    others = [parse_verifier(text) for text in verifier or ()]
    network, files = found_network(home, host, port, members, others)
    value = {
        "network": str(home.network),
        "config": str(files.path),
        "peer": network.verifiers[0].peer,
        "members": network.members,
    }
    emit(as_json, value, {**value, "members": ", ".join(network.members)})
    note(
        f"Run {_run_command(files.path, home.node_config)} here, and leave it running. Copy "
        "network.toml into the home of every other machine, and start its miner."
    )
    if host.startswith("127.") or host == "::1":
        note("Only this machine can reach the network. For others, create it with --host.")


def _run_command(config: Path, default: Path) -> str:
    flag = "" if config == default else f" --config {shlex.quote(str(config))}"
    return f"`tensorbid node run{flag}`"
