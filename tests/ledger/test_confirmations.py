"""Transactions and the books respect block times, confirmations and reorgs."""

import pytest

from ledger.books import PaymentKind
from ledger.keys import new_key
from market.base.errors import InputError
from market.settings.network import Timing
from node.operator.rewards import claim_rewards, wallet_holdings
from node.runtime.watch import ChainWatch
from node.system.home import Home
from node.testnet.genesis import BlockTiming, Size
from node.testnet.testnet import Testnet
from tests.ledger.chains import Deal, LocalChain
from tests.waiting import wait_for

pytestmark = pytest.mark.slow


def wait_for_looks(proxy):
    """Wait until a sender has seen the chain as it is now, and has gone on waiting."""
    proxy.methods.clear()
    wait_for(lambda: proxy.methods.count("eth_getTransactionCount") >= 2, 10)


def test_a_claim_is_paid_only_once_confirmed_and_is_sent_again_after_a_reorg(chain, proxy):
    deal = Deal(chain)
    deal.finish(100)
    chain.mine(2)
    miner = chain.connect(confirmations=2, rpc_url=proxy.url)
    observer = chain.connect(funded=False, confirmations=2)

    def claims():
        observer.books.follow(observer.view)
        return [p.amount for p in observer.books.payments() if p.kind == PaymentKind.CLAIM]

    with chain.by_hand() as pool:
        claiming = pool.submit(claim_rewards, miner, deal.wallet)
        first = chain.waiting()[0]
        chain.mine(2)
        wait_for_looks(proxy)
        assert chain.view.balance(deal.wallet) == 700
        assert (wallet_holdings(observer, deal.wallet), claims()) == ((0, 700), [])

        chain.reorganise(2)
        assert chain.view.balance(deal.wallet) == 0
        assert chain.waiting()[0]["nonce"] == first["nonce"]
        assert not claiming.done()
        chain.mine(3)
        assert claiming.result() == 700
    assert (wallet_holdings(observer, deal.wallet), claims()) == ((700, 0), [700])


def test_transactions_await_their_confirmations_together_and_survive_one_reorg(chain):
    account, recipient = chain.connect(confirmations=3).account, new_key().address
    with chain.by_hand() as pool:
        sending = [pool.submit(account.transfer, recipient, amount) for amount in (1, 2)]
        for _ in sending:
            chain.waiting()
            chain.mine()
        assert chain.view.balance(recipient) == 3
        chain.reorganise(2)
        wait_for(lambda: len(chain.waiting()) == 2, 10)
        chain.mine(4)
        assert [each.result()["status"] for each in sending] == [1, 1]
    assert (chain.view.balance(recipient), chain.view.chain.nonce(account.address)) == (3, 2)


def test_a_nonce_lost_to_a_block_that_is_then_reorganised_pays_once(chain, proxy):
    connection = chain.connect(confirmations=2, rpc_url=proxy.url)
    key, recipient = connection.key, new_key().address
    rival = {"to": key.address, "gas": 21_000, "gasPrice": 10**12, "nonce": 0, "chainId": 31337}
    with chain.by_hand() as pool:
        sending = pool.submit(connection.account.transfer, recipient, 5)
        chain.waiting()
        chain.rpc("eth_sendRawTransaction", key.sign_transaction(rival).raw_transaction.to_0x_hex())
        chain.mine()
        wait_for_looks(proxy)
        chain.reorganise(1)
        assert [offer["nonce"] for offer in chain.waiting()] == ["0x0"]
        chain.mine(3)
        sending.result()
    assert chain.view.balance(recipient) == 5


async def test_a_node_sees_a_lease_reopen_in_a_reorg_that_adds_no_block(chain, caplog):
    deal = Deal(chain)
    deal.finish(10)
    watch = ChainWatch(deal.miner)
    await watch.refresh()
    assert deal.lease.id not in watch.open_leases
    block = watch.block
    chain.reorganise(1)
    await watch.refresh()
    assert (watch.block, watch.open_leases[deal.lease.id]) == (block, deal.lease)
    assert "reorganised past its 0 confirmations" in caplog.text


async def test_a_node_takes_no_work_while_its_endpoint_shows_no_new_block(chain, mock_clock):
    watch = ChainWatch(chain.connect(funded=False, confirmations=1))
    await watch.refresh()
    mock_clock.jump(chain.network.timing.chain + 1)
    await watch.refresh()
    assert "no new block" in watch.trouble
    chain.mine()
    mock_clock.jump(1)
    await watch.refresh()
    assert watch.trouble is None


def test_a_testnet_keeps_its_block_time_and_its_blocks_through_a_restart(tmp_path, caplog):
    testnet, size, timing = Testnet(Home(tmp_path)), Size(miners=0), Timing(chain=20)
    try:
        testnet.start_chain(size, timing, BlockTiming(block_time=0.05, confirmations=2))
        chain = LocalChain(testnet.home, testnet.network)
        miner = chain.connect()
        block = miner.account.stake(5)[-1]["blockNumber"]
        assert miner.books.follow(chain.view) >= block
        testnet.down()
        with pytest.raises(InputError, match=r"--block-time 0\.05 --confirmations 2"):
            testnet.up(blocks=BlockTiming())
        testnet.start_chain(size, timing)
        block = miner.account.unstake(5)["blockNumber"]
        assert miner.books.follow(chain.view) >= block
        assert [payment.kind for payment in miner.books.payments()] == ["stake", "unstake"]
        assert "reorganised" not in caplog.text
    finally:
        testnet.down()


def test_confirmations_need_a_block_time():
    with pytest.raises(InputError, match="Add --block-time"):
        BlockTiming(confirmations=1)
