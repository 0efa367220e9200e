"""The `dashboard` command serves a read-only view of the network."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from cli.options import Json, RpcUrl
from cli.output import emit, warn
from market.base.errors import InputError
from node.system.home import Home


def dashboard(
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 picks a free port.")] = 8470,
    host: Annotated[str, typer.Option(help="The IP address to listen on.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A DNS name to answer to, besides localhost."),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="Show this node's books: its vouchers, or its audits.")
    ] = None,
    rpc_url: RpcUrl = None,
    as_json: Json = False,
) -> None:
    """Serve a web page and a JSON API over the ledger, until Ctrl-C."""
    from node.operator.web_address import HttpAddress

    try:
        address = HttpAddress.of(host, port)
    except ValueError as error:
        raise InputError(f"--host: {error}.") from None
    home = Home.default()

    from node.web.dashboard.app import load_key, run_dashboard
    from node.web.dashboard.sources import CurrentSources

    def announce(bound: HttpAddress) -> None:
        url = f"http://{bound}/"
        emit(as_json, {"url": url}, f"The dashboard is at {url} until you press Ctrl-C.")
        if not bound.is_loopback:
            warn(
                f"From another machine, the password is the key in {home.dashboard_key}, with any "
                "user name. There is no TLS, so it crosses the network in the clear."
            )

    with suppress(KeyboardInterrupt):
        sources, key = CurrentSources(home, config, rpc_url), load_key(home.dashboard_key)
        run_dashboard(sources, address, allow_host or (), key, announce)
