"""A miner claims by itself."""

import pytest
import trio

from ledger.keys import new_key
from market.settings.network import Timing
from node.miner.bookkeeper import Bookkeeper
from node.operator.config import Claiming
from node.operator.rewards import CLAIM_GAS, claim_if_worthwhile, claim_threshold
from tests.ledger.chains import Deal

pytestmark = pytest.mark.slow
ALWAYS = Claiming(coin_price="0")


async def until(condition):
    with trio.fail_after(30):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.02)


def test_a_reward_is_claimed_once_it_is_worth_the_gas(chain):
    deal = Deal(chain)
    deal.finish(100)
    dear, cheap = (Claiming(coin_price=price) for price in ("0.000000000001", "0.00000000000001"))
    assert claim_threshold(deal.miner, cheap) < 700 < claim_threshold(deal.miner, dear)
    assert claim_if_worthwhile(deal.miner, deal.wallet, dear) == 0
    assert claim_if_worthwhile(deal.miner, deal.wallet, Claiming(auto=False, coin_price="0")) == 0
    assert claim_if_worthwhile(deal.miner, deal.wallet, cheap) == 700
    used = chain.view.chain.web3.eth.get_block("latest")["gasUsed"]
    assert used == pytest.approx(CLAIM_GAS, rel=0.1)


async def test_a_claim_outlasts_an_empty_key_and_a_reorg(chain):
    deal = Deal(chain)
    deal.finish(100)
    miner = chain.connect(new_key(), funded=False, timing=Timing(poll=0.002, chain=8))
    bookkeeper = Bookkeeper(miner, deal.wallet, ALWAYS)

    def claimed():
        miner.books.follow(miner.view)
        return miner.books.claimed(deal.wallet)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(bookkeeper.run)
        await until(lambda: bookkeeper.trouble)
        assert f"{miner.key.address} needs" in bookkeeper.trouble
        chain.faucet.pour(miner.key.address)
        await until(lambda: not bookkeeper.trouble)
        assert claimed() == 700
        nursery.cancel_scope.cancel()

    chain.reorganise(1)
    assert claimed() == 0
    async with trio.open_nursery() as nursery:
        nursery.start_soon(bookkeeper.run)
        await until(lambda: claimed() == 700)
        nursery.cancel_scope.cancel()
