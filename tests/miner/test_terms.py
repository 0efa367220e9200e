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
async def test_it_requires_the_networks_whole_committee_and_its_threshold(members, threshold):
    (first,) = NETWORK.verifiers
    addresses = [WALLET, *(key.address for key in (VERIFIER, POSTER, MINER, STRANGER))]
    verifiers = [first.model_copy(update={"address": each}) for each in addresses]
    network = NETWORK.model_copy(update={"verifiers": verifiers, "threshold": 3})
    async with staged(network=network) as stage:
        assert await stage.offer(committee=network.committee, threshold=3)
        assert not await stage.offer(committee=network.committee[:members], threshold=threshold)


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
