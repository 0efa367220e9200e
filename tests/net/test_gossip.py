from contextlib import asynccontextmanager, suppress

import pytest
import trio

from market.base.errors import PeerError
from market.protocol.messages import Card, Offer
from market.protocol.signing import sign
from market.protocol.spec import Announcement, Posting
from node.net.gossip import open_gossip
from node.net.host import Contact, dial, open_host
from node.net.places import LOOPBACK
from tests.parties import DOMAIN, MINER, NETWORK, POSTER, STRANGER, VERIFIER, make_spec, make_terms

pytestmark = pytest.mark.slow


def announcement(signer=POSTER):
    card = sign(Card(peer="peer", addresses=()), POSTER, DOMAIN)
    offer = Offer(job=make_terms().digest(DOMAIN), auction=1, units=1, bond=1, expiry=1)
    posting = Posting(terms=make_terms(), spec=make_spec(), card=card)
    return Announcement(posting=posting, offer=sign(offer, signer, DOMAIN))


@asynccontextmanager
async def member(key, hub=None, listens=True):
    """Yield the host, its gossip, and a channel of what it hears."""
    heard, hearing = trio.open_memory_channel(1000)

    async def listen():
        async for each in gossip.listen():
            heard.send_nowait(each)

    async def stay_connected():
        while True:
            with suppress(PeerError):
                await dial(host, Contact("hub", hub.get_id(), hub.listening))
            await trio.sleep(0.4)

    async with (
        open_host(bytes(key.key), LOOPBACK) as host,
        open_gossip(host, NETWORK) as gossip,
        trio.open_nursery() as nursery,
    ):
        host.roster.follow(NETWORK)
        if listens:
            nursery.start_soon(listen)
        if hub:
            nursery.start_soon(stay_connected)
        yield host, gossip, hearing
        nursery.cancel_scope.cancel()


async def repeat_until_heard(gossip, hearing):
    with trio.fail_after(30):
        while True:
            await gossip.publish(announcement())
            with trio.move_on_after(0.1):
                return await hearing.receive()


async def test_an_offer_crosses_a_verifier_and_a_forged_one_does_not():
    async with (
        member(VERIFIER) as (hub, *_),
        member(MINER, hub) as (_, _, hearing),
        member(POSTER, hub, listens=False) as (_, gossip, _),
    ):
        gossip._pubsub.remove_topic_validator(gossip._topic)
        assert await repeat_until_heard(gossip, hearing) == announcement()
        await gossip.publish(announcement(signer=STRANGER))
        for _ in range(3):
            assert await repeat_until_heard(gossip, hearing) == announcement()


async def test_a_miner_whose_old_connection_never_closed_hears_offers_again(monkeypatch):
    monkeypatch.setattr("node.net.host.CROSSED_DIAL_SECONDS", 0)
    async with (
        member(VERIFIER) as (hub, *_),
        member(POSTER, hub, listens=False) as (_, gossip, _),
        member(MINER) as (old, _, old_hearing),
    ):
        await dial(old, Contact("hub", hub.get_id(), hub.listening))
        await repeat_until_heard(gossip, old_hearing)
        async with member(MINER, hub) as (_, _, hearing):
            assert await repeat_until_heard(gossip, hearing) == announcement()
