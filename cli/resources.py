"""The `resources` command lists the miners that are online."""

from typing import TYPE_CHECKING

from cli.opening import default_home, open_network
from cli.options import Json
from cli.output import console, emit_json, say, table

if TYPE_CHECKING:
    from market.protocol.listings import Resource
    from market.settings.network import Tariff

_HEADINGS = (
    "miner",
    "device",
    "memory",
    "speed",
    "runs",
    "price of 10^12 operations",
    "reputation",
)


def resources(as_json: Json = False) -> None:
    """List the miners that are online, cheapest first."""
    network = open_network()

    from node.operator.survey import require_supply

    supply = require_supply(network, default_home())
    if as_json:
        emit_json([_as_json(resource) for resource in supply.resources])
    elif supply.resources:
        console().print(table(_HEADINGS, [_as_row(network, each) for each in supply.resources]))
    else:
        say("No miner is online. Start one with `tensorbid node run`.")


def _as_json(resource: "Resource") -> dict[str, object]:
    listing = resource.listing.message
    return {
        "address": listing.miner,
        **listing.model_dump(include={"device", "memory", "speed", "ranks", "kinds", "classes"}),
        "devices": listing.devices,
        "price": str(listing.rate),
        "stake": str(resource.stake),
        "reputation": {"finished": resource.finished, "slashed": resource.slashed},
    }


def _as_row(tariff: "Tariff", resource: "Resource") -> tuple[str, ...]:
    listing = resource.listing.message
    return (
        listing.miner,
        ", ".join(listing.devices) + f" ({listing.ranks} ranks)" * (listing.ranks > 1),
        f"{listing.memory / 2**30:,.1f} GiB",
        f"{listing.speed / 1e9:,.0f} GFLOP/s",
        ", ".join(listing.kinds),
        tariff.show(listing.rate),
        f"{resource.finished:,} finished, {resource.slashed:,} slashed",
    )
