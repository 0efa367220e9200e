"""The `resources` command lists the miners that are online."""

from typing import TYPE_CHECKING

from cli.opening import open_current_network
from cli.options import Json
from cli.output import console, emit_json, say, table
from node.system.home import Home

if TYPE_CHECKING:
    from market.protocol.listings import Resource
    from market.settings.network import Tariff


def resources(as_json: Json = False) -> None:
    """List the miners that are online, cheapest first."""
    network = open_current_network()

    from node.operator.survey import require_supply

    supply = require_supply(network, Home.default())
    if as_json:
        emit_json([_as_json(resource) for resource in supply.resources])
    elif supply.resources:
        rows = [_as_row(network, each) for each in supply.resources]
        console().print(table(rows[0].keys(), (row.values() for row in rows)))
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


def _as_row(tariff: "Tariff", resource: "Resource") -> dict[str, str]:
    listing = resource.listing.message
    return {
        "miner": listing.miner,
        "device": ", ".join(listing.devices) + f" ({listing.ranks} ranks)" * (listing.ranks > 1),
        "memory": f"{listing.memory / 2**30:,.1f} GiB",
        "speed": f"{listing.speed / 1e9:,.0f} GFLOP/s",
        "runs": ", ".join(listing.kinds),
        "price of 10^12 operations": tariff.show(listing.rate),
        "reputation": f"{resource.finished:,} finished, {resource.slashed:,} slashed",
    }
