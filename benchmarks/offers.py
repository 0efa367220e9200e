"""How long an offer takes to reach every node of a network.

    python -m benchmarks.offers [--nodes 30] [--processes 3] [--verifiers 1] [--offers 10]

The nodes are real libp2p hosts on loopback with a miner's networking and no worker. They share a
few processes, and the verifiers, the bootstrap relay and the poster share this one. All know only
the relay's address. Each offer is published once, though a real poster repeats it.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from functools import partial

import trio
from eth_account.signers.local import LocalAccount

from ledger.keys import new_key
from market.protocol.messages import Offer
from market.protocol.signing import sign
from market.protocol.spec import Announcement, Posting
from market.settings.network import Network, Verifier
from node.net.gossip import Gossip, open_gossip
from node.net.overlay import Overlay, open_overlay
from node.net.places import LOOPBACK
from node.net.presence import Presence
from node.operator.deploy import free_ports
from node.runtime.context import node_peer
from tests.parties import NETWORK, POSTER, make_spec, make_terms

_SECONDS = 120


async def join(
    stack: AsyncExitStack, key: LocalAccount, network: Network, *, relay: bool = False
) -> tuple[Overlay, Gossip]:
    overlay = await stack.enter_async_context(
        open_overlay(key, network, LOOPBACK, Presence(relay=relay))
    )
    return overlay, await stack.enter_async_context(open_gossip(overlay.peers.host, network))


async def until_heard(gossip: Gossip) -> None:
    while not gossip.has_listeners:  # noqa: ASYNC110
        await trio.sleep(0.05)


async def run_nodes(network: Network, count: int) -> None:
    """Prints 0 for each node that has joined, and then the seconds that each offer took."""

    async def report(gossip: Gossip) -> None:
        await until_heard(gossip)
        print(0, flush=True)
        async for announcement in gossip.listen():
            print((time.time_ns() - announcement.offer.message.auction) / 1e9, flush=True)

    async with AsyncExitStack() as stack:
        nodes = [await join(stack, new_key(), network) for _ in range(count)]
        async with trio.open_nursery() as nursery:
            for _, gossip in nodes:
                nursery.start_soon(report, gossip)


async def measure(arguments: argparse.Namespace) -> None:
    async def pass_on(gossip: Gossip) -> None:
        async for _ in gossip.listen():
            pass

    async def start_nodes(count: int) -> None:
        command = [sys.executable, "-m", __spec__.name, "--nodes", str(count)]
        command += ["--join", network.model_dump_json()]
        run = partial(trio.run_process, command, stdout=subprocess.PIPE, check=False)
        unread = b""
        async for data in (await nursery.start(run)).stdout:
            *lines, unread = (unread + data).split(b"\n")
            for line in lines:
                await figures.send(float(line))

    async def from_every_node() -> list[float]:
        with trio.fail_after(_SECONDS):
            return [await heard.receive() for _ in range(arguments.nodes)]

    relay, keys = new_key(), [new_key() for _ in range(arguments.verifiers)]
    listen = f"/ip4/127.0.0.1/tcp/{free_ports(1)[0]}"
    bare = [Verifier(address=k.address, peer=node_peer(k, "").rpartition("/")[2]) for k in keys]
    changes = {"verifiers": bare, "threshold": len(keys) // 2 + 1}
    network = NETWORK.model_copy(update=changes | {"bootstrap": [node_peer(relay, listen)]})
    figures, heard = trio.open_memory_channel[float](0)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(open_overlay(relay, network, listen, Presence(relay=True)))
        verifiers = [await join(stack, key, network, relay=True) for key in keys]
        poster, gossip = await join(stack, POSTER, network)
        nursery = await stack.enter_async_context(trio.open_nursery())
        for _, each in verifiers:
            nursery.start_soon(pass_on, each)
        for first in range(arguments.processes):
            nursery.start_soon(start_nodes, len(range(first, arguments.nodes, arguments.processes)))
        await from_every_node()
        await until_heard(gossip)
        terms, slowest = make_terms(), []
        posting = Posting(terms=terms, spec=make_spec(), card=poster.peers.card)
        for _ in range(arguments.offers):
            job = terms.digest(network.domain)
            offer = Offer(job=job, auction=time.time_ns(), units=1, bond=1, expiry=1)
            signed = sign(offer, POSTER, network.domain)
            await gossip.publish(Announcement(posting=posting, offer=signed))
            slowest.append(max(await from_every_node()))
            await trio.sleep(0.5)
        nursery.cancel_scope.cancel()
    last = {"median": round(statistics.median(slowest), 3), "worst": round(max(slowest), 3)}
    print(json.dumps({"nodes": arguments.nodes, "seconds_to_the_last_node": last}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"nodes": 30, "processes": 3, "verifiers": 1, "offers": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--join", type=Network.model_validate_json, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.join:
        trio.run(run_nodes, arguments.join, arguments.nodes)
    else:
        trio.run(measure, arguments)


if __name__ == "__main__":
    main()
