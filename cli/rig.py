"""The `rig` command starts a data-parallel script on the user's own machines."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from cli.options import Json
from cli.output import emit_json
from market.base.errors import InputError

SETTINGS = {"allow_interspersed_args": False}
"""Flags that follow the script's name are passed to the script."""

_MAX_RANKS = 4096


def rig(
    command: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT ...", help="A .py file or any command, with its arguments."),
    ],
    ranks: Annotated[
        int, typer.Option("-np", "--num-proc", min=1, max=_MAX_RANKS, help="The number of ranks.")
    ],
    hosts: Annotated[
        str | None,
        typer.Option("-H", "--hosts", metavar="HOST:SLOTS,...", show_default="this host alone"),
    ] = None,
    hostfile: Annotated[
        Path | None, typer.Option("-hostfile", "--hostfile", help="Lines of `HOST slots=N`.")
    ] = None,
    ssh_port: Annotated[int | None, typer.Option("-p", "--ssh-port", min=1, max=65_535)] = None,
    ssh_identity: Annotated[Path | None, typer.Option("-i", "--ssh-identity-file")] = None,
    interface: Annotated[
        str | None,
        typer.Option(
            "--network-interface",
            "--network-interfaces",
            metavar="NAME,...",
            help="The interface that joins the hosts.",
            show_default="the one that ssh uses",
        ),
    ] = None,
    start_timeout: Annotated[
        int, typer.Option(min=1, max=86_400, help="How many seconds the hosts may take to start.")
    ] = 120,
    _gloo: Annotated[bool, typer.Option("--gloo", hidden=True)] = False,
    as_json: Json = False,
) -> None:
    """Run a data-parallel script on your own machines, as horovodrun would."""
    from node.rig.launch.hosts import parse_hosts, place_ranks, read_hostfile
    from node.rig.launch.launcher import Rig, resolve_command, run_rig

    if hosts is not None and hostfile:
        raise InputError("Give -H or --hostfile, and not both.")
    if hostfile:
        slots = read_hostfile(hostfile)
    else:
        slots = {"localhost": ranks} if hosts is None else parse_hosts(hosts)
    chosen = Rig(place_ranks(ranks, slots), start_timeout, interface, ssh_port, ssh_identity)
    start = time.monotonic()
    run_rig(chosen, resolve_command(command), sys.stderr if as_json else sys.stdout)
    if as_json:
        emit_json({"ranks": ranks, "hosts": chosen.hosts, "seconds": time.monotonic() - start})
