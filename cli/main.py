"""This is the entry point of the `tensorbid` command.

Commands import what they need when they run, because web3, libp2p and torch take seconds to load
and `--help` must be quick.
"""

import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

from cli import dashboard, funds, job, network, nodes, resources, rig, serve, testnet, wallet
from cli.output import emit_json, set_up_logging, warn
from market.base.errors import InputError, TensorbidError
from node.system.heap import start_loading

app = typer.Typer(
    help="Train a PyTorch model on strangers' machines and pay only for real work.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(testnet.demo)
app.command()(resources.resources)
app.command()(serve.serve)
app.command()(dashboard.dashboard)
app.command(context_settings=rig.SETTINGS)(rig.rig)
_groups = testnet.app, network.app, wallet.app, nodes.app, funds.stake, funds.rewards, job.app
for group in _groups:
    app.add_typer(group, no_args_is_help=True)


def _print_version(wanted: bool) -> None:
    if wanted:
        from tensorbid import __version__

        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    set_up_logging()


def main() -> None:
    start_loading()
    # Unwind on `kill` or a closed terminal as on Ctrl-C, so that nothing is left running.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        # A shell starts background commands with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        app(prog_name="tensorbid")
    except Exception as error:
        if os.environ.get("TENSORBID_DEBUG") == "1":
            raise
        _fail(error)


def _fail(error: Exception) -> NoReturn:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    message = str(error)
    if isinstance(error, OSError) and error.filename:
        message = f"Cannot use {error.filename}: {error.strerror}. Check the path and its rights."
    elif not isinstance(error, TensorbidError):
        message = f"Unexpected {error!r:.300}. Set TENSORBID_DEBUG=1 to see the traceback."
    warn(f"Error: {message}")
    if "--json" in sys.argv:
        emit_json({"error": message})
    sys.exit(2 if isinstance(error, InputError) else 1)
