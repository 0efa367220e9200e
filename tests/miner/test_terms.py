"""The terms that a miner refuses, however its operator has set it up."""

import logging

import pytest

from market.protocol.arithmetic import EXACT, INEXACT, class_digest
from tests.miner.stage import staged
from tests.parties import MINER, NETWORK, POSTER, STRANGER, VERIFIER, WALLET

GOING = 10**15
UNITS = 1000
BOND = 2 * 10 * 2 * GOING * 20
"""Twice a task of ten units at twice the going price, over a coverage of 5%."""
FIVE = [WALLET, *(key.address for key in (VERIFIER, POSTER, MINER, STRANGER))]


def network_of(addresses, threshold):
    verifiers = [NETWORK.verifiers[0].model_copy(update={"address": each}) for each in addresses]
    return NETWORK.model_copy(update={"verifiers": verifiers, "threshold": threshold})


@pytest.mark.parametrize(
    ("inflated", "reason"),
    [
        ({"bond": BOND + 1}, "bond is out of proportion"),
        ({"bond": 101 * 10 * GOING, "units": 10, "spec": {"coverage": 1}}, "out of proportion"),
        ({"bond": 81 * 2 * GOING, "units": 2, "spec": {"task_units": 10**6}}, "out of proportion"),
        ({"max_price": 10 * GOING + 1}, "maximum price is over 10 times"),
        ({"fee": GOING + 1}, "fee is over"),
        ({"shards": 257}, "the limit is 256"),
        ({"shards": 256, "units": 10, "budget": 20 * GOING}, "cannot pay for its shards"),
    ],
)
async def test_it_refuses_terms_that_would_pay_the_poster_more_for_a_slash(
    caplog, inflated, reason
):
    caplog.set_level(logging.INFO)
    async with staged(stake=10**24) as stage:
        assert await stage.offer(units=UNITS, bond=BOND)
        assert not await stage.offer(**{"units": UNITS, "bond": BOND} | inflated)
    assert reason in caplog.text


@pytest.mark.parametrize(("members", "threshold"), [(3, 3), (4, 3), (5, 4), (5, 5)])
async def test_where_anyone_can_name_a_committee_it_requires_the_networks_own(members, threshold):
    network = network_of(FIVE, 3).model_copy(update={"version": 1})
    async with staged(network=network) as stage:
        assert await stage.offer(committee=network.committee, threshold=3)
        assert not await stage.offer(committee=network.committee[:members], threshold=threshold)


async def test_it_bids_while_a_threshold_of_a_jobs_verifiers_are_members(caplog):
    caplog.set_level(logging.INFO)
    job = {"committee": network_of(FIVE[:3], 2).committee, "threshold": 2}
    async with staged(network=network_of(FIVE[1:4], 2)) as stage:
        assert await stage.offer(**job)
        stage.node.network = network_of(FIVE[2:], 2)
        assert not await stage.offer(**job)
        assert await stage.offer(committee=stage.node.network.committee, threshold=2)
    assert "have left the network's committee" in caplog.text


async def test_the_operators_own_list_binds_whomever_the_chain_adds(caplog):
    caplog.set_level(logging.INFO)
    async with staged(network=network_of(FIVE[:3], 2), trusted_verifiers=FIVE[:3]) as stage:
        assert await stage.offer(committee=stage.node.network.committee, threshold=2)
        stage.node.network = network_of(FIVE[1:4], 2)
        assert not await stage.offer(committee=stage.node.network.committee, threshold=2)
    assert f"{FIVE[3]} is not in trusted_verifiers" in caplog.text


async def test_it_takes_inexact_work_only_with_its_operators_consent(caplog):
    caplog.set_level(logging.INFO)
    job = {"accepts_inexact": True}
    async with staged() as stage:
        stage.classes = ("exact 0",)
        assert not await stage.offer(spec=job)
    assert "inexact = true" in caplog.text
    async with staged(inexact=True) as stage:
        assert (await stage.offer(spec=job)).arithmetic == class_digest(EXACT)
        stage.classes = ("exact 0",)
        assert (await stage.offer(spec=job)).arithmetic == INEXACT
        assert not await stage.offer()
