from collections import Counter

import pytest

from market.base.errors import PeerError
from market.protocol.arithmetic import choose_class
from market.protocol.auction import (
    Prospect,
    Reputation,
    pick_winners,
    validate_bid,
    without_failures,
)
from market.protocol.lease import common_count
from market.protocol.messages import Offer
from market.protocol.pricing import Costs, lease_units, required_bond, unit_price, verifier_fee
from market.protocol.sampling import Sampler
from market.protocol.screens import PeerSizes
from tests.parties import DOMAIN, make_bid, make_spec, make_terms, named

A, B, C = ("0x" + digit * 40 for digit in "123")


def winners(bids, count=1, reputations=None, burdens=None):
    made = [make_bid(miner=miner, price=price, speed=speed) for miner, price, speed in bids]
    return [bid.miner for bid in pick_winners(made, count, reputations or {}, burdens or {})]


def test_the_cheapest_bids_win():
    assert winners([(A, 300, 1), (B, 100, 1), (C, 200, 1)], count=2) == [B, C]


def test_speed_and_a_good_record_break_near_ties_only():
    seasoned = {B: Reputation(finished=10**6)}
    assert winners([(A, 100, 1), (B, 105, 10**18)]) == [B]
    assert winners([(A, 100, 1), (B, 105, 1)], reputations=seasoned) == [B]
    assert winners([(A, 100, 1), (B, 130, 10**18)], reputations=seasoned) == [A]


def test_a_slashed_miner_loses_even_at_half_the_price():
    assert winners([(A, 50, 1), (B, 100, 1)], reputations={A: Reputation(slashed=1)}) == [B]


def test_an_idle_miner_comes_before_a_second_lease():
    assert winners([(A, 1, 1), (B, 100, 1)], burdens={A: 1}) == [B]


@pytest.mark.parametrize(
    "change",
    [
        {"bond": 1},
        {"units": 1},
        {"price": 11},
        {"expiry": 5},
        {"job": named(1)},
        {"wallet": "0x" + "0" * 40},
    ],
)
def test_a_bid_must_answer_the_offer(change):
    terms = make_terms()
    offer = Offer(job=terms.digest(DOMAIN), auction=1, units=1000, bond=4000, expiry=100)
    validate_bid(make_bid(), offer, terms)
    with pytest.raises(PeerError):
        validate_bid(make_bid(**change), offer, terms)


def test_prices_round_up_and_the_fee_pays_for_the_replays():
    assert unit_price(1, make_spec(effort=1)) == 1
    assert unit_price(0, make_spec()) == 0
    assert verifier_fee(10**6, make_spec()) == 100
    assert verifier_fee(10**6, make_spec(coverage=1_000_000)) == 1050


def test_the_bond_is_twice_one_frauds_gain_over_the_real_coverage():
    assert required_bond(make_spec(), max_price=3, tasks=1000) == 2 * 30 * 20
    assert required_bond(make_spec(), max_price=3, tasks=4) == 2 * 30 * 4


def test_a_generous_budget_does_not_raise_the_most_a_job_costs():
    costs = Costs(shards=2, units=100, max_price=10, fees=1)
    assert (costs.at([4, 6]), costs.least_budget) == (1200, 2200)
    assert (costs.max_cost(2300), costs.max_cost(10**9)) == (2300, 2750)
    assert lease_units(100, leases=2, spendable=2750, cost=costs) == 125
    assert lease_units(100, leases=2, spendable=2199, cost=costs) == 99


def test_a_lease_reserves_its_closing_and_the_greater_of_its_work_and_its_rent():
    costs = Costs(shards=2, units=100, max_price=10, fees=1, closing_fee=30, rent=400)
    assert (costs.of(100), costs.of(10), costs.at([4, 6])) == (1130, 440, 1260)
    assert (costs.least_budget, costs.max_cost(10**9)) == (2260, 2 * 1405 + 6 * 30)
    assert [costs.units_within(amount, 500) for amount in (430, 440, 1129, 1130)] == [
        0,
        10,
        99,
        100,
    ]


def sample(secret, tasks, coverage=50_000):
    sampler = Sampler(secret.to_bytes(32), coverage)
    return [number for number in range(tasks) if sampler.selects(named(number))]


def test_the_sample_is_secret_but_repeatable():
    assert sample(1, 400) == sample(1, 400) != sample(2, 400)


def test_task_k_is_replayed_with_a_chance_of_coverage_or_one_in_k():
    leases = 1000
    hits = Counter(number for secret in range(leases) for number in sample(secret, 60))
    assert hits[0] == leases
    assert hits[1] / leases == pytest.approx(1 / 2, abs=0.05)
    assert hits[4] / leases == pytest.approx(1 / 5, abs=0.04)
    assert 0.045 < sum(hits[number] for number in range(50, 60)) / (10 * leases) < 0.06
    assert sample(1, 50, coverage=1_000_000) == list(range(50))


@pytest.mark.parametrize(
    ("members", "chosen"),
    [
        ([("fast", "common")] * 3, "fast"),
        ([("fast", "common"), ("fast", "common"), ("other", "common")], "common"),
        ([("fast", "common"), ("fast", "common"), ()], "fast"),
        ([("fast", "common")], None),
        ([("other",)] * 3, None),
    ],
)
def test_a_miner_bids_its_first_class_that_the_committee_has(members, chosen):
    assert choose_class(["fast", "common"], members, threshold=2) == chosen


def test_an_outputs_size_is_held_against_its_peers_whatever_its_length():
    sizes = PeerSizes()
    assert not sizes.is_unusual(20, (1e9, 0.0))
    for lease, size in enumerate((1.0, 1.2, 900.0)):
        sizes.note(named(lease), 20, (size, 0.0))
    assert [sizes.is_unusual(20, (size, 0.0)) for size in (0.0, 2.0, 10.0)] == [True, False, True]
    assert sizes.is_unusual(20, (1.0, 5.0))
    odd = [sizes.is_unusual(2, (size, 0.0)) for size in (0.0, 0.1, 1e3)]
    assert odd == [True, False, True]


def test_members_that_stopped_at_different_tasks_meet_but_cannot_be_talked_down():
    terms = make_terms(committee=(A, B, C), threshold=2)
    assert common_count(90, [20, 50], terms) == common_count(50, [20, 90], terms) == 50
    assert common_count(20, [50, 90], terms) == 20
    assert common_count(90, [0], terms) == common_count(90, [0, 90], terms) == 90


def test_a_miner_that_has_failed_is_hired_only_if_no_better_one_bids():
    good, busy, failed = (Prospect(name, 1, 1, Reputation()) for name in ("good", "busy", "failed"))
    burdens = {"busy": 2, "failed": 3}
    assert without_failures([good, busy, failed], burdens, 3) == [good, busy]
    assert without_failures([failed], burdens, 3) == [failed]
