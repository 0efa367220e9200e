"""When an auction may close, and which bids its listings rule out."""

from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
import trio

from ledger.chain.contracts import Stake
from market.base.errors import PeerError
from market.protocol.arithmetic import EXACT, INEXACT, class_digest
from market.protocol.rigs import in_parts
from market.protocol.signing import sign
from node.poster.hiring import bids as module
from node.poster.hiring.auctioneer import Auctioneer, ShortageError
from node.poster.hiring.bids import Bids
from tests.parties import (
    DOMAIN,
    MINER,
    NETWORK,
    STRANGER,
    WALLET,
    make_bid,
    make_lease,
    make_spec,
    make_terms,
)
from tests.poster.test_named_miners import OFFER
from tests.poster.test_quote import THIRD, listed, supply


def auction(barred=(), **spec):
    return Bids(SimpleNamespace(terms=make_terms(), spec=make_spec(**spec)), OFFER, barred)


def bid(bids, key):
    bids.take(sign(make_bid(miner=key.address), key, DOMAIN), None)


def test_an_auction_is_complete_once_all_that_are_listed_have_bid():
    bids = auction()
    bid(bids, MINER)
    assert not bids.is_complete
    bids.compare_with(supply([listed(MINER, 7), listed(STRANGER, 7)]))
    bid(bids, THIRD)
    assert not bids.is_complete
    bid(bids, STRANGER)
    assert bids.is_complete


@pytest.mark.parametrize(
    ("other", "job"),
    [
        ({"price": 11}, {}),
        ({"stake": 1}, {}),
        ({"classes": ("other",)}, {}),
        ({"memory": 1}, {"memory": 2}),
        ({}, {"barred": {STRANGER.address}}),
    ],
)
def test_a_miner_that_cannot_bid_is_not_waited_for(other, job):
    bids = auction(**job)
    bids.compare_with(supply([listed(MINER, 7), listed(STRANGER, **{"price": 7} | other)]))
    bid(bids, MINER)
    assert bids.is_complete


def test_only_miners_of_the_exact_class_are_hired():
    for name in (EXACT, in_parts(EXACT)):
        auction().validate(make_bid(arithmetic=class_digest(name)))
    for arithmetic in (INEXACT, class_digest("torch 2.13.0, rules 2, portable x86_64")):
        with pytest.raises(PeerError, match=r"inexact|another release"):
            auction().validate(make_bid(arithmetic=arithmetic))


def test_named_miners_need_no_listing():
    bids = auction(miners=(MINER.address, STRANGER.address))
    bid(bids, MINER)
    assert not bids.is_complete
    bid(bids, STRANGER)
    assert bids.is_complete


@pytest.mark.parametrize("resources", [[], [listed(MINER, 7)]], ids=["empty", "full"])
def test_a_board_that_may_lack_miners_closes_nothing(resources, monkeypatch):
    monkeypatch.setattr(module, "MAX_LISTINGS", 1)
    bids = auction()
    bids.compare_with(supply(resources))
    bid(bids, MINER)
    assert not bids.is_complete


def test_a_bid_from_a_miner_that_lists_other_hardware_is_dropped_and_refused():
    bids = auction(device="cuda", memory=1 << 30, miners=(MINER.address, STRANGER.address))
    bid(bids, MINER)
    bid(bids, STRANGER)
    assert not bids.is_complete
    bids.compare_with(supply([listed(MINER, 7), listed(STRANGER, 7, other_devices=("cuda:1",))]))
    assert (list(bids.taken), bids.is_complete) == ([STRANGER.address], True)
    with pytest.raises(PeerError, match="needs a cuda device with 1 GiB of memory"):
        bid(bids, MINER)


def auctioneer_of(**spec):
    node = Mock(network=NETWORK, domain=DOMAIN)
    node.books.reputations.return_value = {}
    posting = SimpleNamespace(terms=make_terms(), spec=make_spec(**spec))
    return Auctioneer(node, posting, Mock()), node


async def test_a_winner_whose_stake_is_no_longer_free_gives_way_to_the_next():
    auctioneer, node = auctioneer_of()
    free = {MINER.address: 0, STRANGER.address: 4000, THIRD.address: 4000, WALLET: None}
    node.connection.view.stake_of = lambda miner: Stake(free[miner], 0)
    bids = [make_bid(miner=miner, price=price) for price, miner in enumerate(free)]
    assert await auctioneer._choose(bids, 2) == bids[1:3]


async def test_bonded_stake_does_not_count_as_free():
    auctioneer, node = auctioneer_of()
    node.books.stakes.return_value = {MINER.address: 5000}
    node.watch.open_leases = {"other": make_lease(bond=4000)}
    assert await auctioneer._free_stakes() == {MINER.address: 1000}


@pytest.mark.parametrize(
    ("busy_for", "rate", "auctions", "reason"),
    [(3, "1", 4, "Raise pay"), (99, "1", 10, "are busy"), (99, "0", 1, "Lower pay")],
)
async def test_a_job_waits_a_while_for_busy_miners(busy_for, rate, auctions, reason, monkeypatch):
    monkeypatch.setattr(
        "node.poster.hiring.auctioneer.wait_for_committee", AsyncMock(return_value=False)
    )

    async def silence(offer, barred):
        held.append(bids := auction())
        bids.compare_with(supply([listed(MINER, 7)]))
        if len(held) == busy_for:
            node.watch.open_leases = {}
        return bids

    (auctioneer, node), held = auctioneer_of(), []
    node.network = NETWORK.model_copy(update={"rate": rate})
    node.watch.open_leases = {"other": make_lease()}
    auctioneer._make_offer, auctioneer._collect_bids = AsyncMock(), silence
    with pytest.raises(ShortageError, match=reason):
        await auctioneer._hold_auctions(None, ())
    assert len(held) == auctions


async def test_a_job_whose_verifiers_were_replaced_holds_no_auction():
    (auctioneer, node), (former,) = auctioneer_of(), NETWORK.verifiers
    verifiers = [former.model_copy(update={"address": MINER.address})]
    node.network = NETWORK.model_copy(update={"verifiers": verifiers})
    with pytest.raises(ShortageError, match="replaced 1 of the job's 1 verifiers"):
        await auctioneer._hold_auctions(None, ())


def test_the_poster_is_told_which_hardware_nobody_has():
    (auctioneer, _), bids = auctioneer_of(device="cuda"), auction(device="cuda")
    bids.compare_with(supply([listed(MINER, 7)]))
    assert auctioneer._explain_silence(bids) == (
        "No miner online has a cuda device. `tensorbid resources` lists what they have: change "
        "miners.device."
    )


async def test_a_bid_that_comes_after_its_offer_has_closed_wins_the_next(
    autojump_clock, monkeypatch
):
    async def bid_late():
        await trio.sleep(1)
        first = auctioneer._bids.offer
        await trio.sleep(NETWORK.timing.bids + 1)
        assert auctioneer._bids.offer.expiry > first.expiry
        await auctioneer._take_bid(MINER, sign(make_bid(expiry=first.expiry), MINER, DOMAIN))

    async def make_offer(_need):
        return OFFER.model_copy(update={"expiry": 100 + int(trio.current_time())})

    posting = SimpleNamespace(terms=make_terms(), spec=make_spec())
    auctioneer = Auctioneer(Mock(network=NETWORK, domain=DOMAIN), posting, Mock())
    auctioneer._make_offer, auctioneer._announce, auctioneer._busy_miners = (
        make_offer,
        AsyncMock(),
        set,
    )
    auctioneer._free_stakes = AsyncMock(return_value={MINER.address: OFFER.bond})
    auctioneer._is_bond_unfair = lambda _: False
    for name, stand_in in {
        "browse": AsyncMock(return_value=supply([listed(MINER, 7)])),
        "why_unhirable": lambda *_: None,
        "wait_for_committee": AsyncMock(return_value=False),
    }.items():
        monkeypatch.setattr(f"node.poster.hiring.auctioneer.{name}", stand_in)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(bid_late)
        assert list((await auctioneer._hold_auctions(None, ())).taken) == [MINER.address]
