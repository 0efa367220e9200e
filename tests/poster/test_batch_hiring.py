"""Who may bid for the second run of a group."""

import pytest

from market.base.errors import PeerError
from tests.parties import MINER, STRANGER, WALLET
from tests.poster.test_bids import auction, bid


def test_another_key_with_the_first_miners_wallet_may_not_bid():
    with pytest.raises(PeerError, match="may not bid"):
        bid(auction(barred={MINER.address, WALLET}), STRANGER)
    bid(bids := auction(barred={MINER.address}), STRANGER)
    assert bids.taken.keys() == {STRANGER.address}
