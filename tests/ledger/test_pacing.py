"""Tests how often a node asks its endpoint, and how long it waits for the chain."""

from types import SimpleNamespace

import pytest

from ledger.keys import new_key
from market.settings.network import Timing
from node.miner.commitments import Commitments
from node.miner.policy import NotNowError
from node.operator.deploy import paced
from node.runtime.watch import ChainWatch
from tests.ledger.chains import Deal
from tests.ledger.steady import FREE_CREDITS, SteadyChain, measure_idling
from tests.parties import make_bid, named

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("block_seconds", "confirmations"), [(0.25, 6), (2, 6), (2, 0), (12, 0), (60, 1)]
)
def test_an_idle_node_fits_a_free_plan(chain, proxy, block_seconds, confirmations):
    Deal(chain, new_key())
    proxy.answer = (steady := SteadyChain(proxy.forward, block_seconds)).answer
    node = chain.connect(
        funded=False, rpc_url=proxy.url, confirmations=confirmations, timing=Timing()
    )
    day = measure_idling(node, steady, seconds=600)
    assert day.credits < FREE_CREDITS / 1.5
    assert day.lag_seconds < 61 + 9 * block_seconds


def test_a_node_with_a_lease_looks_at_every_poll(chain, proxy):
    miner = Deal(chain, new_key()).miner.key
    proxy.answer = (steady := SteadyChain(proxy.forward, block_seconds=2)).answer
    node = chain.connect(miner, rpc_url=proxy.url, timing=Timing())
    assert measure_idling(node, steady, seconds=60).lag_seconds <= 4


async def test_a_bid_holds_its_stake_until_a_hire_could_be_confirmed(chain, proxy, mock_clock):
    proxy.answer = (steady := SteadyChain(proxy.forward, block_seconds=12)).answer
    steady.seconds = 3600
    timing = paced(Timing(), 12, 6)
    node = chain.connect(funded=False, rpc_url=proxy.url, confirmations=6, timing=timing)
    watch = ChainWatch(node)
    await watch.refresh()
    node = SimpleNamespace(network=node.network, watch=watch)
    commitments = Commitments(node, 4, is_working=lambda _: False)
    first, second = (make_bid(job=named(name), bond=100) for name in "ab")
    commitments.pledge(first, free_stake=100)
    mock_clock.jump(timing.auction + 8 * 12)
    with pytest.raises(NotNowError, match="pledged"):
        commitments.pledge(second, free_stake=100)
    mock_clock.jump(120)
    commitments.pledge(second, free_stake=100)


@pytest.mark.parametrize(
    ("gaps", "expected"), [((12, 24, 12, 12), 12), ((900,) * 4, 0), ((5, 40, 9, 300), 0)]
)
def test_a_chain_that_rests_between_transactions_has_no_block_time(chain, gaps, expected):
    reader = chain.view.chain
    chain.mine()
    for gap in gaps:
        chain.rpc("evm_mine", reader.block().time + gap)
    assert reader.block_seconds(reader.block(), may_rest=True) == expected
