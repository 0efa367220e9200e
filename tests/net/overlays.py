"""These helpers run networks of real libp2p hosts on loopback. Not listening stands for NAT."""

from contextlib import asynccontextmanager
from dataclasses import dataclass

import trio
from eth_account import Account

from market.base.record import Record
from market.protocol.wire import Method
from market.settings.network import Timing, Verifier
from node.net.gossip import Gossip, open_gossip
from node.net.host import Contact
from node.net.overlay import Overlay, open_overlay
from node.net.presence import Presence
from node.operator.deploy import free_ports
from node.runtime.context import node_peer
from tests.parties import DOMAIN, NETWORK, VERIFIER

RELAY = Account.from_key(b"r" * 32)


class Text(Record):
    text: str


ECHO = Method("echo", Text, bytes)


@dataclass
class Node:
    overlay: Overlay
    gossip: Gossip
    scope: trio.CancelScope
    stopped: trio.Event

    def __post_init__(self):
        self.peers, self.host = self.overlay.peers, self.overlay.peers.host
        self.peers.handle(ECHO, self._echo)

    @property
    def contact(self):
        return Contact.from_card(self.peers.card, DOMAIN)

    async def ask(self, contact, text="hello"):
        return (await self.peers.call(contact, ECHO, Text(text=text))).decode()

    async def stop(self):
        self.scope.cancel()
        await self.stopped.wait()

    async def _echo(self, _caller, request):
        return request.text.encode()


class World:
    """Its file gives the bootstrap relay's address, and the verifier's peer id alone."""

    def __init__(self, nursery, **changes):
        self.listen = f"/ip4/127.0.0.1/tcp/{free_ports(1)[0]}"
        bare = Verifier(address=VERIFIER.address, peer=node_peer(VERIFIER, "").rpartition("/")[2])
        values = {"bootstrap": [node_peer(RELAY, self.listen)], "verifiers": [bare]}
        self.network = NETWORK.model_copy(update=values | {"timing": Timing(poll=0.05)} | changes)
        self._nursery = nursery

    async def bootstrap(self, **presence):
        return await self.start(RELAY, self.listen, relay=True, **presence)

    async def start(self, key, listen=None, network=None, **presence):
        async def run(task_status):
            stopped = trio.Event()
            with trio.CancelScope() as scope:
                async with (
                    open_overlay(key, network, listen, Presence(**presence)) as overlay,
                    open_gossip(overlay.peers.host, network) as gossip,
                ):
                    task_status.started(Node(overlay, gossip, scope, stopped))
                    await trio.sleep_forever()
            stopped.set()

        network = network or self.network
        return await self._nursery.start(run)


@asynccontextmanager
async def open_world(**changes):
    async with trio.open_nursery() as nursery:
        with trio.fail_after(120):
            yield World(nursery, **changes)
        nursery.cancel_scope.cancel()


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await trio.sleep(0.02)
