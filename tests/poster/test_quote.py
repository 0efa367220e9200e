"""Listings, and the quote that follows from them."""

from dataclasses import replace

import pytest
from eth_account import Account

from market.protocol.arithmetic import EXACT
from market.protocol.listings import LISTING_SECONDS, Catalogue, Resource, Supply
from market.protocol.pricing import Costs
from market.protocol.signing import sign
from market.protocol.spec import FULL_COVERAGE
from market.settings.network import Tariff
from node.poster.hiring.quote import Durations, Quote, Transfers
from tests.parties import DOMAIN, MINER, NETWORK, STRANGER, make_listing, make_spec

NOW = 1000
THIRD = Account.from_key(bytes([9]) * 32)
GOING, MOST, FEES, STEPS = 10**15, 2 * 10**15, 10**14, 100


def listed(key=MINER, price=GOING, stake=10**21, slashed=0, signer=None, **changes):
    """`price` is that of one unit of `make_spec()`."""
    values = {"miner": key.address, "rate": 1000 * price, "expiry": NOW + 1} | changes
    listing = sign(make_listing(**values), signer or key, DOMAIN)
    return Resource(listing=listing, stake=stake, finished=0, slashed=slashed)


def supply(*answers):
    catalogues = [Catalogue(classes=(EXACT,), speed=2**63, resources=a) for a in answers]
    return Supply.of(catalogues, DOMAIN, NOW)


def quote(*resources, tariff=NETWORK, answers=True, local=1000, **spec):
    return Quote(
        tariff=tariff,
        spec=make_spec(**spec),
        costs=Costs(shards=2, units=STEPS, max_price=MOST, fees=FEES),
        rounds=10,
        durations=Durations(shard=100, overhead=5, local=local, serial=20),
        own_speed=make_listing().speed,
        supply=supply(resources) if answers else None,
    )


def cost(*prices):
    return STEPS * (sum(prices) + 2 * FEES)


def test_the_asker_keeps_each_miners_latest_true_listing():
    old, new = listed(price=5), listed(price=7, expiry=NOW + 2)
    forged = listed(price=1, signer=STRANGER, expiry=NOW + 3)
    expired, endless = listed(THIRD, expiry=NOW), listed(THIRD, expiry=NOW + 3 * LISTING_SECONDS)
    cheap = listed(STRANGER, price=6)
    assert supply([old, forged, expired], [new, endless, cheap]).resources == (cheap, new)


def test_free_keys_are_shown_after_staked_miners():
    free, staked = listed(price=0, stake=0), listed(STRANGER)
    assert supply([free, staked]).resources == (staked, free)


def test_the_likely_cost_is_that_of_the_miners_that_would_win():
    found = quote(listed(price=300), listed(STRANGER, 200), listed(THIRD, 150, slashed=1))
    assert (found.likely_cost, found.miners, found.notes()) == (cost(200, 300), 3, [])


def test_no_listing_raises_the_most_that_a_job_costs():
    dear = quote(listed(price=MOST), listed(STRANGER, 10**30))
    assert dear.max_cost(10**30) == quote(answers=False).max_cost(10**30)
    assert dear.likely_cost == dear.costs.least_budget


def test_shards_that_share_a_miner_take_longer():
    alone = quote(listed(price=300))
    assert (alone.likely_cost, alone.train_seconds) == (cost(300, 300), 205)
    assert "Only 1 of the miners online" in alone.notes()[0]


def test_only_named_miners_count():
    named = quote(listed(price=300), listed(STRANGER, 1), miners=(MINER.address,))
    assert (named.likely_cost, named.miners) == (cost(300, 300), 1)


@pytest.mark.parametrize(
    ("speed", "seconds"),
    [(10**9, 105), (10**9 // 3, 305), (0, 405), (4 * 10**9, 45), (2**63, 25.8)],
)
def test_the_slowest_winner_sets_the_time_within_bounds(speed, seconds):
    found = quote(listed(speed=speed), listed(STRANGER, speed=2**63))
    assert found.train_seconds == pytest.approx(seconds)


def test_public_weights_count_as_an_upload_where_nodes_use_no_hub():
    found = replace(quote(listed(), listed(STRANGER)), transfers=Transfers(published=50))
    without = replace(found, supply=replace(found.supply, uses_hub=False))
    assert (found.upload_bytes, without.upload_bytes) == (0, 3 * 50)


def test_slow_verifiers_set_the_time_and_the_quote_says_so():
    fast = quote(listed(speed=2**63), listed(STRANGER, speed=2**63), coverage=FULL_COVERAGE)
    slow = replace(fast, supply=replace(fast.supply, replay_speed=fast.own_speed))
    assert slow.train_seconds == 5 + 2 * 100
    assert "The verifiers will set the pace" in slow.notes()[0]
    assert not quote(listed(), listed(STRANGER)).notes()


def test_the_states_that_replays_fetch_can_set_the_time():
    found = quote(listed(), listed(STRANGER), coverage=FULL_COVERAGE)
    found = replace(found, supply=replace(found.supply, link_speed=1))
    slowed = replace(found, transfers=Transfers(state=50))
    assert found.train_seconds == 105
    assert slowed.train_seconds == pytest.approx(5 + 2 * 9 * 50 + 2 * 20, abs=2)
    assert "The verifiers will set the pace" in slowed.notes()[0]


@pytest.mark.parametrize(
    ("moved", "seconds", "uploaded"),
    [
        ({"shared": 10}, 105 + 30, 30),
        ({"shared": 10, "published": 50}, 105 + 50, 30),
        ({"data": 50}, 105, 50),
        ({"data": 500}, 5 + 500, 500),
        ({"shared": 100 << 20}, 105 + (128 << 20), 128 << 20),
        ({"results": 20, "merges": 10}, 105 + 40, 10),
    ],
)
def test_transfers_take_their_time_at_the_measured_speed(moved, seconds, uploaded):
    found = quote(listed(), listed(STRANGER))
    found = replace(found, transfers=Transfers(**moved), supply=replace(found.supply, link_speed=1))
    assert (found.train_seconds, found.upload_bytes) == (pytest.approx(seconds), uploaded)


@pytest.mark.parametrize(
    ("miner", "job", "cause"),
    [
        (None, {"tariff": Tariff(), "answers": False}, "There is no network"),
        (None, {"answers": False}, "No verifier answers"),
        (None, {}, "No miner is online"),
        ({"price": 3 * GOING}, {}, "Raise pay.max_price to 0.003 TBID"),
        ({"price": 1}, {"miners": (THIRD.address,)}, "No miner in miners.only is online"),
        ({"price": 1}, {"device": "cuda"}, "No miner online has a cuda device."),
        ({"price": 1}, {"memory": 3 << 29}, "has 1.5 GiB of memory."),
        ({"price": 1, "stake": 1}, {}, "needs 0.4 TBID of stake"),
        ({"price": 1, "classes": ("other",)}, {}, "can take this job"),
        ({"price": 1, "kinds": ("other",)}, {}, "can take this job"),
    ],
)
def test_with_no_live_price_the_quote_says_why_and_uses_the_going_rate(miner, job, cause):
    found = quote(*[listed(**miner)] if miner else [], **job)
    (line,) = found.notes()
    assert cause in line
    assert "going rate" in line
    assert (found.likely_cost, found.train_seconds) == (cost(GOING, GOING), 105)


def test_a_miner_with_other_arithmetic_counts_for_an_inexact_job():
    assert quote(listed(classes=("other",)), accepts_inexact=True).miners == 1


def test_the_quote_says_when_this_machine_would_be_faster():
    (line,) = quote(listed(), listed(STRANGER), local=60).notes()
    assert line == "This machine alone would be faster: about 60 s, against 105 s on the market."
