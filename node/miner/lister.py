"""Keeps a miner's listing fresh with the verifiers."""

import logging
import time

import psutil
import trio

from market.errors import TensorbidError
from market.listings import LISTING_SECONDS
from market.messages import Listing
from market.signing import sign
from node.net.host import Contact, open_links
from node.net.wire import LIST
from node.party import Party
from node.waiting import backing_off
from node.worker.calls import KINDS

log = logging.getLogger(__name__)

_RENEWAL_SECONDS = LISTING_SECONDS / 4


class Lister:
    def __init__(self, party: Party, device: str, rate: int) -> None:
        self._party = party
        self._device = device
        self._rate = rate

    async def keep_listed(self, verifier: Contact) -> None:
        """A verifier forgets a listing with its connection, so a new one is told at once."""
        host, signal = self._party.peers.host, self._party.watch.signal
        while True:
            await signal.until(lambda: open_links(host, verifier))
            links = open_links(host, verifier)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_renewing, verifier)
                while open_links(host, verifier) == links:
                    await signal.changed()
                nursery.cancel_scope.cancel()

    async def _keep_renewing(self, verifier: Contact) -> None:
        party = self._party
        while True:
            for pause in backing_off(party.network.timing.poll):
                try:
                    signed = sign(await self._listing(), party.key, party.domain)
                    await party.peers.call(verifier, LIST, signed)
                    break
                except TensorbidError as error:
                    log.debug("Not listed with %s: %s", verifier.address, error)
                await trio.sleep(pause)
            await trio.sleep(_RENEWAL_SECONDS)

    async def _listing(self) -> Listing:
        workers = self._party.workers
        return Listing(
            miner=self._party.address,
            device=self._device,
            memory=workers.first.memory or psutil.virtual_memory().total,
            speed=(await workers.first.ready()).speed,
            rate=self._rate,
            kinds=tuple(KINDS),
            classes=tuple(await workers.classes()),
            expiry=int(time.time()) + LISTING_SECONDS,
        )
