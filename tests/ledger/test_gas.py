"""Transactions respect the ceiling on the price of gas."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import trio

from ledger.chain.client import ChainError
from ledger.keys import new_key
from market.settings.network import Timing
from node.system.waiting import blocking
from tests.ledger.chains import Deal
from tests.parties import POSTER, VERIFIER
from tests.waiting import wait_for

pytestmark = pytest.mark.slow
GWEI = 10**9
HASTY = Timing(chain=0.5)


def set_base_fee(chain, gwei):
    chain.rpc("anvil_setNextBlockBaseFeePerGas", hex(gwei * GWEI))
    chain.mine()


@contextmanager
def spike(chain):
    set_base_fee(chain, 100_000)
    try:
        yield
    finally:
        set_base_fee(chain, 1)


def test_a_settlement_waits_out_a_spike_and_says_so(chain, caplog):
    deal, verifier = Deal(chain), chain.connect(VERIFIER)
    finals = {VERIFIER.address: deal.voucher(10, final=True)}
    with ThreadPoolExecutor(1) as pool:
        with spike(chain):
            settling = pool.submit(verifier.account.redeem, deal.lease, finals)
            wait_for(lambda: settling.done() or "Waiting for it to fall" in caplog.text)
        assert settling.result()["effectiveGasPrice"] < 3 * GWEI
    assert "Gas costs 100,001 gwei, and max_gas_price in network.toml allows 500" in caplog.text


def test_a_spike_that_lasts_leaves_nothing_to_be_sent_later(chain):
    account = chain.connect(timing=HASTY).account
    with spike(chain), pytest.raises(ChainError, match=r"nothing was sent.*raise max_gas_price"):
        account.stake(5)
    account.flush()
    assert chain.view.chain.nonce(account.address) == 0


def test_an_offer_that_a_spike_overtakes_is_not_raised_past_the_ceiling(chain, caplog):
    account, recipient = chain.connect().account, new_key().address
    with chain.by_hand() as pool:
        sending = pool.submit(account.transfer, recipient, 5)
        first = chain.waiting()[0]
        with spike(chain):
            wait_for(lambda: "Waiting for it to fall" in caplog.text)
        wait_for(lambda: chain.mine() or sending.done())
    assert sending.result()["effectiveGasPrice"] <= 4 * int(first["maxFeePerGas"], 16)
    assert chain.view.balance(recipient) == 5


async def test_a_task_that_waits_for_cheaper_gas_can_be_cancelled(chain, caplog):
    deal = Deal(chain)
    with spike(chain):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(blocking, deal.poster.account.close, deal.terms)
            await blocking(wait_for, lambda: "Waiting for it to fall" in caplog.text)
            nursery.cancel_scope.cancel()
    deal.poster.account.flush()
    assert chain.view.is_job_open(deal.lease.bid.job)


def test_a_nodes_claim_to_its_own_key_waits_no_longer_than_any_other(chain):
    account = chain.connect(VERIFIER, timing=HASTY).account
    with ThreadPoolExecutor(1) as pool, spike(chain):
        claiming = pool.submit(account.claim, account.address)
        assert "nothing was sent" in str(claiming.exception(20))


def test_a_raised_ceiling_lets_a_transaction_through(chain):
    account = chain.connect(max_gas_price=200_000).account
    with spike(chain):
        assert account.transfer(new_key().address, 5)["status"] == 1


def test_the_ceiling_gives_way_only_to_pay_that_is_about_to_expire(chain):
    deal = Deal(chain)
    vouchers = {VERIFIER.address: deal.voucher(10)}
    miner, poster = (chain.connect(key, timing=Timing(chain=1)) for key in (deal.miner.key, POSTER))
    end = deal.terms.deadline + chain.view.claim_window()
    chain.rpc("evm_setNextBlockTimestamp", end - 600)
    with spike(chain), pytest.raises(ChainError, match="nothing was sent"):
        miner.account.redeem(deal.lease, vouchers)
    chain.rpc("evm_setNextBlockTimestamp", end - 3)
    with spike(chain):
        with pytest.raises(ChainError, match="nothing was sent"):
            poster.account.redeem(deal.lease, vouchers)
        miner.account.redeem(deal.lease, vouchers)
    assert chain.view.paid_units(deal.lease.id) == 10
