"""The `testnet` and `demo` commands run a whole network on this machine."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from cli.options import Json, parse_address
from cli.output import console, emit, emit_amounts, emit_json, note, say_fields, table
from node.system.home import Home

if TYPE_CHECKING:
    from node.testnet.testnet import Testnet

app = typer.Typer(name="testnet", help="Run a whole network on this machine.")


@app.command()
def up(
    miners: Annotated[int | None, typer.Option(min=0, max=64, show_default="3")] = None,
    verifiers: Annotated[int | None, typer.Option(min=1, max=9, show_default="1")] = None,
    cheaters: Annotated[
        int | None,
        typer.Option(min=0, max=16, help="Extra miners that underbid and fake their work."),
    ] = None,
    containers: Annotated[
        Literal["podman", "docker"] | None,
        typer.Option(help="Have every node run container jobs, with this engine."),
    ] = None,
    block_time: Annotated[
        float | None, typer.Option(help="Seconds between blocks.", show_default="mine at once")
    ] = None,
    confirmations: Annotated[
        int | None,
        typer.Option(min=0, max=64, help="How many later blocks confirm one.", show_default="0"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Start a chain, the contracts and nodes in the background, or resume them."""
    from node.testnet.genesis import BlockTiming, Size

    given = {
        "miners": miners,
        "verifiers": verifiers,
        "cheaters": cheaters,
        "containers": containers,
    }
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    is_timed = (block_time, confirmations) != (None, None)
    blocks = BlockTiming(block_time or 0, confirmations or 0) if is_timed else None
    testnet = _testnet()
    testnet.up(Size(**chosen) if chosen else None, blocks=blocks)
    _describe(testnet, as_json)


@app.command()
def status(as_json: Json = False) -> None:
    """Show the chain and the nodes."""
    _describe(_testnet(), as_json)


@app.command()
def down(
    wipe: Annotated[bool, typer.Option("--wipe", help="Also delete its chain and nodes.")] = False,
    as_json: Json = False,
) -> None:
    """Stop every process of the testnet."""
    _testnet().down(wipe=wipe)
    emit(as_json, {"running": False}, "The testnet is deleted." if wipe else "The testnet is down.")


@app.command()
def faucet(address: str, as_json: Json = False) -> None:
    """Give an address gas and tokens."""
    testnet, recipient = _testnet(), parse_address(address)
    amount = testnet.faucet(recipient)
    emit_amounts(as_json, testnet.network, {"address": recipient}, {"sent": amount})


def demo(as_json: Json = False) -> None:
    """Train on a throwaway testnet with one cheating miner, settle, claim and report."""
    from cli.jobview import emit_summary, live_view
    from node.testnet.demo import run_demo

    with live_view() as show:
        result = run_demo(Home.default(), show)
    emit_summary(as_json, result.network, result.summary)
    for finding in result.findings:
        note(f"Checked: {finding}", "green")


def _testnet() -> "Testnet":
    from node.testnet.testnet import Testnet

    return Testnet(Home.default())


def _describe(testnet: "Testnet", as_json: bool) -> None:
    view = testnet.view()
    if as_json:
        emit_json(view.model_dump(mode="json"))
        return
    say_fields({**view.model_dump(exclude={"nodes"}), "running": "yes" if view.running else "no"})
    rows = [
        ("cheater" if node.cheats else node.role, node.address, node.pid or "stopped")
        for node in view.nodes
    ]
    console().print(table(("node", "address", "process"), rows))
