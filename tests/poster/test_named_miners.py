from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from market.base.errors import PeerError
from market.protocol.messages import MAX_COMMITTEE, Card, Offer
from market.protocol.signing import sign
from market.protocol.spec import MAX_NAMED_MINERS, Announcement, Posting
from market.protocol.task import Task
from node.net.gossip import MAX_ANNOUNCEMENT_BYTES
from node.poster.hiring.auctioneer import Auctioneer
from node.poster.hiring.bids import Bids
from tests.parties import (
    DOMAIN,
    MINER,
    NETWORK,
    POSTER,
    STRANGER,
    WALLET,
    make_bid,
    make_spec,
    make_terms,
    named,
)

OFFER = Offer(job=make_terms().digest(DOMAIN), auction=1, units=1000, bond=4000, expiry=1)


def test_the_most_names_fit_in_a_gossiped_offer():
    blobs, large = (named(1),) * 3, 2**128 - 1
    probe = Task(units=2, inputs=blobs, parameters={"checkpoint": blobs[0], "probe": 1})
    spec = make_spec(miners=(WALLET,) * MAX_NAMED_MINERS, inputs=blobs, probe=probe)
    terms = make_terms(committee=(WALLET,) * MAX_COMMITTEE, budget=large, max_price=large)
    card = sign(Card(peer="p" * 128, addresses=("a" * 256,) * 8), POSTER, DOMAIN)
    posting = Posting(terms=terms, spec=spec, card=card)
    offer = sign(OFFER.model_copy(update={"auction": 2**63, "bond": large}), POSTER, DOMAIN)
    assert len(Announcement(posting=posting, offer=offer).encode()) <= MAX_ANNOUNCEMENT_BYTES


async def test_the_poster_refuses_a_bid_from_another_miner_and_says_why_none_came():
    posting = SimpleNamespace(terms=make_terms(), spec=make_spec(miners=(STRANGER.address,)))
    auctioneer = Auctioneer(Mock(network=NETWORK, domain=DOMAIN), posting, Mock())
    bids = auctioneer._bids = Bids(posting, OFFER, ())
    with pytest.raises(PeerError, match="names other miners"):
        await auctioneer._take_bid(MINER, sign(make_bid(), MINER, DOMAIN))
    assert "No miner in miners.only bid" in auctioneer._explain_silence(bids)
    bids.barred = {STRANGER.address}
    assert "caught cheating" in auctioneer._explain_silence(bids)
