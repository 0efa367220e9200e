"""Test whose reports of a miner's record an auction believes."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from market.protocol.auction import Reputation
from market.protocol.listings import Resource
from market.protocol.signing import sign
from node.poster.hiring.auctioneer import Auctioneer
from tests.parties import DOMAIN, MINER, NETWORK, make_listing


@pytest.mark.parametrize(("unread", "expected"), [(0, Reputation(2, 0)), (9, Reputation(2, 3))])
async def test_the_verifiers_count_what_the_books_have_not_read(unread, expected):
    node = Mock(network=NETWORK)
    node.books.unread_blocks = lambda: unread
    node.books.reputations = lambda _: {MINER.address: Reputation(2, 0)}
    told = Resource(listing=sign(make_listing(), MINER, DOMAIN), stake=1, finished=1, slashed=3)
    auctioneer = Auctioneer(node, Mock(), Mock())
    found = await auctioneer._reputations([MINER.address], SimpleNamespace(resources=[told]))
    assert found == {MINER.address: expected}
