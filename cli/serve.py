"""The `serve` command hosts a model on miners, behind an HTTP API."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli.opening import open_network, password_asker
from cli.options import LOOPBACK, Json, Keystore, Listen, PasswordFile, RpcUrl
from cli.output import emit, note, warn

if TYPE_CHECKING:
    from market.settings.network import Tariff
    from node.poster.records.summary import Summary
    from node.web.inference.api import Api

_WORDING = {
    "pay.budget": "--budget",
    "pay.max_price": "--max-price",
    "audit.coverage": "--coverage",
    "miners.device": "--device",
    **{f"{flag}=": f"--{flag}" for flag in ("keystore", "listen", "stages", "replicas")},
}


def serve(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face name, or a folder of a model or of adapters.")
    ],
    budget: Annotated[str, typer.Option(metavar="TOKENS", help="The most it can cost.")] = "100",
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 picks a free port.")] = 8000,
    host: Annotated[str, typer.Option(help="The IP address to listen on.")] = "127.0.0.1",
    api_key_file: Annotated[
        Path | None,
        typer.Option(help="The key that clients must send.", show_default="$TENSORBID_API_KEY"),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="What clients call the model.", show_default="MODEL")
    ] = None,
    stages: Annotated[
        int | None,
        typer.Option(min=1, help="How many parts to split it into.", show_default="by memory"),
    ] = None,
    replicas: Annotated[int, typer.Option(min=1, help="How many copies of it to run.")] = 1,
    concurrency: Annotated[int, typer.Option(min=1, max=64, help="Parallel answers.")] = 8,
    coverage: Annotated[
        float | None,
        typer.Option(
            help="The share of the work to audit.", show_default="all, for a language model"
        ),
    ] = None,
    max_price: Annotated[
        str | None, typer.Option(metavar="TOKENS", help="The most to pay for one unit of work.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="KIND", help="Hire only cpu miners, or only cuda.")
    ] = None,
    listen: Listen = LOOPBACK,
    rpc_url: RpcUrl = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Host a model on miners, behind an API like OpenAI's. Ctrl-C ends it and settles."""
    from market.settings.jobfile import MarketSettings
    from market.settings.request import job_from, rewording
    from node.web.inference.access import Access
    from node.web.server import validate_free

    # Run every check that costs nothing before the budget is escrowed.
    access = Access.of(host, port, api_key_file)
    validate_free(access.address)
    network = open_network(rpc_url)

    from node.poster.stages.marketplace import LiveMarketplace
    from node.web.inference.vocabulary import validate_has_tokenizer
    from tensorbid.distributed import DistributedModel

    validate_has_tokenizer(Path(model).expanduser())
    with rewording(_WORDING):
        values: dict[str, object] = {"pay.budget": budget, "pay.max_price": max_price}
        values |= {"audit.coverage": coverage, "miners.device": device}
        settings = job_from(values, MarketSettings, "The flags")
        ask = password_asker()
        market = LiveMarketplace(settings, None, rpc_url, keystore, password_file, listen, ask)
        if escrow := settings.pay.escrow(network):
            note(f"It costs at most {network.show(escrow)}. What is not spent comes back.")
        note("Loading the model and hiring miners.")
        hosted = DistributedModel(model, stages=stages, replicas=replicas, marketplace=market)
    with hosted, suppress(KeyboardInterrupt):
        api = hosted.launch_api(access=access, concurrency=concurrency, model_name=name or model)
        _announce(as_json, api, hosted.job)
        try:
            api.wait()
        finally:
            note("Paying the miners, and getting the rest back.")
    if hosted.summary:
        _report(as_json, network, hosted.summary)


def _announce(as_json: bool, api: "Api", job: str | None) -> None:
    route = f"{api.url}/v1" if api.room else f"{api.url}/infer"
    value = {"url": api.url, "model": api.name, "job": job}
    emit(as_json, value, f"{api.name} is at {route} until you press Ctrl-C.")
    if api.room:
        note(f"The miners' caches have room for {api.room:,} tokens at once.")
    else:
        note("It cannot write text on miners. They are hired at the first request.")
    if not api.address.is_loopback:
        warn("There is no TLS, so the key and the prompts cross the network in the clear.")


def _report(as_json: bool, tariff: "Tariff", summary: "Summary") -> None:
    from cli.jobview import emit_summary

    if as_json:
        # With --json, stdout holds one value, and that was the address.
        note(f"It cost {tariff.show(summary.spent)}. See `tensorbid job status {summary.job:.10}`.")
    else:
        emit_summary(False, tariff, summary)
    if summary.error:
        warn(f"Error: {summary.error}")
        raise typer.Exit(1)
