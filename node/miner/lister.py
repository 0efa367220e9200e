"""Keeps a miner's listing fresh with the verifiers."""

import logging
import time
from dataclasses import dataclass

import trio

from market.base.errors import TensorbidError
from market.protocol.listings import LISTING_SECONDS
from market.protocol.messages import Listing
from market.protocol.signing import sign
from market.protocol.wire import LIST
from market.settings.hours import Hours
from node.net.host import Contact
from node.runtime.context import NodeContext
from node.system.waiting import Signal, backing_off

log = logging.getLogger(__name__)

_RENEWAL_SECONDS = LISTING_SECONDS / 4
_OFF_HOURS_SECONDS = 20
_LONGEST_PAUSE_SECONDS = 10
"""A miner that was refused for having no stake is listed this soon after it gets some."""


@dataclass
class Lister:
    node: NodeContext
    rate: int
    hours: Hours

    def __post_init__(self) -> None:
        self._repriced = Signal()

    def ask(self, rate: int) -> None:
        if rate != self.rate:
            self.rate = rate
            self._repriced.notify()

    async def run(self) -> None:
        """Stay listed with each of the network's verifiers, whoever they come to be."""
        await self.node.overlay.run_for_each(lambda: self.node.peers.committee, self.keep_listed)

    async def keep_listed(self, verifier: Contact) -> None:
        """List the miner anew on each connection, since a verifier forgets it with the last."""
        host, signal = self.node.peers.host, self.node.watch.signal
        while True:
            await signal.until(lambda: host.connections(verifier.peer))
            links = host.connections(verifier.peer)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_renewing, verifier)
                while host.connections(verifier.peer) == links:
                    await signal.changed()
                nursery.cancel_scope.cancel()

    async def _keep_renewing(self, verifier: Contact) -> None:
        while True:
            rate = self.rate
            is_listed = await self._list(verifier)
            with trio.move_on_after(_RENEWAL_SECONDS if is_listed else _OFF_HOURS_SECONDS):
                while self.rate == rate:
                    await self._repriced.changed()

    async def _list(self, verifier: Contact) -> bool:
        """Send the listing until it is accepted. Return False outside the working hours."""
        node, pauses = self.node, backing_off(self.node.network.timing.poll)
        while seconds := min(self.hours.seconds_left(time.time()), LISTING_SECONDS):
            try:
                signed = sign(await self._listing(seconds), node.key, node.domain)
                await node.peers.call(verifier, LIST, signed)
                return True
            except TensorbidError as error:
                log.debug("Not listed with %s: %s", verifier.address, error)
            await trio.sleep(min(next(pauses), _LONGEST_PAUSE_SECONDS))
        return False

    async def _listing(self, seconds: float) -> Listing:
        workers = self.node.workers
        devices = {slot.device for slot in await workers.working()}
        pace, device = await workers.pace(), workers.first.device
        return Listing(
            miner=self.node.address,
            device=device,
            other_devices=tuple(sorted(devices - {device})),
            memory=workers.first.memory,
            speed=pace.ranks * pace.speed,
            ranks=pace.ranks,
            rate=self.rate,
            kinds=workers.kinds,
            classes=workers.classes,
            expiry=int(time.time() + seconds),
        )
