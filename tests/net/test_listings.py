"""A verifier's listings and their users run as real libp2p hosts. The chain is faked."""

import time
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock, Mock

import pytest
import trio

from ledger.chain.contracts import Stake
from market.protocol.arithmetic import EXACT
from market.protocol.auction import Reputation
from market.protocol.rigs import Pace
from market.protocol.signing import sign
from market.protocol.wire import LIST, RefusedError
from market.settings.hours import Hours
from market.settings.network import Timing, Verifier
from node.miner.lister import Lister
from node.net import browse
from node.net.host import dial, open_host
from node.net.peers import Peers
from node.net.places import LOOPBACK
from node.net.swarm import close_links
from node.operator import survey
from node.system.waiting import Signal
from node.verifier import listings
from tests.parties import DOMAIN, MINER, NETWORK, POSTER, STRANGER, VERIFIER, make_listing

pytestmark = pytest.mark.slow
STAKES = {MINER.address: 5, POSTER.address: 9}


@asynccontextmanager
async def node(key, network=NETWORK):
    workers = Mock(classes=(EXACT,), kinds=("training",))
    workers.first, workers.memory = Mock(device="cuda:1", memory=1 << 30), 1 << 30
    workers.first.worker.known_speed = 7
    workers.pace = AsyncMock(return_value=Pace(ranks=1, speed=7))
    slots = [Mock(device=name) for name in ("cuda:1", "cpu", "cpu")]
    workers.working = AsyncMock(return_value=slots)
    async with open_host(bytes(key.key), LOOPBACK) as host:
        made = Mock(key=key, address=key.address, network=network, domain=DOMAIN, workers=workers)
        made.peers, made.watch.signal = Peers(host, key, network), Signal()
        made.connection.view.stake_of = lambda miner: Stake(STAKES.get(miner, 0), 0)
        made.books.reputations = lambda _: {MINER.address: Reputation(3, 1)}
        yield made


def network_of(verifier):
    peer = str(verifier.peers.host.get_addrs()[0])
    verifiers = [Verifier(address=VERIFIER.address, peer=peer)]
    return NETWORK.model_copy(update={"verifiers": verifiers, "timing": Timing(poll=0.02)})


async def send_listing(caller, key=None, seconds=60, rate=1):
    key = key or caller.key
    listing = make_listing(miner=key.address, rate=rate, expiry=int(time.time()) + seconds)
    await caller.peers.call(
        caller.peers.verifiers[VERIFIER.address], LIST, sign(listing, key, DOMAIN)
    )


async def shown(registry):
    return [each.listing.message.miner for each in (await registry._browse(None, None)).resources]


async def test_the_registry_keeps_only_the_best_staked_miners_own_listings(monkeypatch):
    monkeypatch.setattr(listings, "MAX_LISTINGS", 1)
    async with node(VERIFIER) as verifier:
        registry, network = listings.ListingRegistry(verifier), network_of(verifier)
        async with (
            node(MINER, network) as small,
            node(POSTER, network) as large,
            node(STRANGER, network) as stranger,
        ):
            await send_listing(small)
            await send_listing(large)
            for arguments, reason in (
                ((small,), "most stake"),
                ((stranger,), "no stake"),
                ((stranger, None, 60, 0), "most stake"),
                ((stranger, MINER), "another miner's"),
                ((large, None, -1), "clock"),
            ):
                with pytest.raises(RefusedError, match=reason):
                    await send_listing(*arguments)
            assert await shown(registry) == [POSTER.address]


async def test_a_flood_of_listings_is_answered_from_the_books():
    async with node(VERIFIER) as verifier:
        registry, network = listings.ListingRegistry(verifier), network_of(verifier)
        on_chain = verifier.connection.view.stake_of = Mock(return_value=Stake(5, 0))
        verifier.watch.trouble, verifier.books.unread_blocks = None, lambda: 0
        verifier.books.stake = STAKES.get
        async with node(MINER, network) as miner:
            for _ in range(100):
                await send_listing(miner)
            assert await shown(registry) == [MINER.address]
    assert on_chain.call_count < 80


async def test_a_miner_is_listed_while_it_is_connected():
    accepted = trio.Event()

    class Watched(Lister):
        async def _list(self, verifier):
            is_listed = await super()._list(verifier)
            accepted.set()
            return is_listed

    async def until_shown(miners):
        with trio.fail_after(30):
            while await shown(registry) != miners:
                miner.watch.signal.notify()
                await trio.sleep(0.02)

    async with node(VERIFIER) as verifier:
        registry, network = listings.ListingRegistry(verifier), network_of(verifier)
        async with node(MINER, network) as miner, trio.open_nursery() as nursery:
            contact = miner.peers.verifiers[VERIFIER.address]
            nursery.start_soon(Watched(miner, 42, Hours()).keep_listed, contact)
            await dial(miner.peers.host, contact)
            await until_shown([MINER.address])
            # A miner that is cut off before the verifier's answer dials again at once.
            with trio.fail_after(30):
                await accepted.wait()
            await close_links(miner.peers.host.get_network().get_connections())
            await until_shown([])
            await dial(miner.peers.host, contact)
            await until_shown([MINER.address])
            (found,) = (await survey.ask_verifiers(network)).resources
            nursery.cancel_scope.cancel()
    listing = found.listing.message
    assert (listing.device, listing.memory, listing.speed, listing.rate) == ("cuda:1", 2**30, 7, 42)
    assert (found.stake, found.finished, found.slashed) == (5, 3, 1)


async def test_a_verifier_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr(browse, "BROWSE_SECONDS", 0.2)

    async def stall(_caller, _request):
        await trio.sleep_forever()

    async with node(VERIFIER) as verifier:
        verifier.peers.handle(browse.BROWSE, stall)
        assert await survey.ask_verifiers(network_of(verifier)) is None
