from concurrent.futures import ThreadPoolExecutor

import pytest

from ledger.chain.account import MarketAccount
from ledger.chain.client import Chain, ChainError, RevertedError
from ledger.chain.contracts import MarketView
from ledger.chain.sender import Sender
from ledger.keys import load_key, new_key
from node.operator.config import init_node
from node.operator.deploy import free_ports
from tests.commands import Terminal
from tests.waiting import wait_for

pytestmark = pytest.mark.slow


def test_two_programs_with_one_key_each_get_every_transaction_through_once(chain, tmp_path):
    key, recipient = chain.connect().key, new_key().address
    accounts = [
        MarketAccount(chain.view, Sender(chain.view.chain, key, tmp_path / name, 30))
        for name in "ab"
    ]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda n: accounts[n % 2].transfer(recipient, 1 << n), range(10)))
    assert chain.view.balance(recipient) == 2**10 - 1


def test_a_dropped_transaction_is_sent_again_for_more(
    chain,
):
    account, recipient = chain.connect().account, new_key().address
    with chain.by_hand() as pool:
        sending = pool.submit(account.transfer, recipient, 5)
        first = chain.waiting()[0]
        chain.rpc("anvil_dropTransaction", first["hash"])
        second = chain.waiting()[0]
        chain.rpc("evm_mine")
        sending.result()
    assert second["nonce"] == first["nonce"]
    assert int(second["maxFeePerGas"], 16) > int(first["maxFeePerGas"], 16)
    assert chain.view.balance(recipient) == 5


def test_a_transaction_that_the_base_fee_has_passed_is_replaced(chain):
    account, recipient = chain.connect().account, new_key().address
    with chain.by_hand() as pool:
        sending = pool.submit(account.transfer, recipient, 5)
        first = chain.waiting()[0]
        base = 100 * int(first["maxFeePerGas"], 16)
        chain.rpc("anvil_setNextBlockBaseFeePerGas", hex(base))
        chain.mine()
        wait_for(lambda: int(chain.waiting()[0]["maxFeePerGas"], 16) > base, 10)
        chain.mine()
        receipt = sending.result()
    chain.rpc("anvil_setNextBlockBaseFeePerGas", hex(10**9))
    assert receipt["type"] == 2
    assert receipt["effectiveGasPrice"] > int(first["maxFeePerGas"], 16)
    assert chain.view.balance(recipient) == 5


def test_fees_stop_rising_on_a_stalled_chain_and_the_next_sender_finishes(chain):
    key, recipient = chain.connect().key, new_key().address
    hasty = MarketAccount(chain.view, Sender(chain.view.chain, key, chain.home.locks, 0.3))
    base, tip = chain.view.chain.fees()
    with chain.by_hand():
        for _ in range(5):
            with pytest.raises(ChainError, match="may still be"):
                hasty.transfer(recipient, 5)
        (offer,) = chain.waiting()
        assert 2 * base + tip < int(offer["maxFeePerGas"], 16) <= 5 * (2 * base + tip) + 1
        chain.rpc("anvil_dropAllTransactions")
    chain.connect(key).account.flush()
    assert chain.view.balance(recipient) == 5


def test_what_a_killed_process_left_in_flight_happens_once(chain):
    files = init_node(chain.home.node_config, {"wallet": new_key().address})
    account = chain.connect(load_key(files.keystore)).account
    with chain.by_hand():
        process = Terminal(chain.home.root).start("stake", "add", "7")
        try:
            chain.waiting()
            chain.mine()
            wait_for(lambda: chain.waiting()[0]["nonce"] == "0x1")
        finally:
            process.kill()
            process.communicate()
        chain.rpc("anvil_dropAllTransactions")
    assert chain.view.stake_of(account.address).free == 0
    account.stake(1)
    account.flush()
    assert chain.view.stake_of(account.address).free == chain.network.parse("7") + 1
    assert not list(chain.home.locks.glob(f"{account.address}-*"))


def test_a_key_with_no_gas_is_named_and_works_once_topped_up(chain):
    connection = chain.connect(funded=False)
    with pytest.raises(ChainError, match=f"{connection.key.address} needs .* for gas"):
        connection.account.claim(connection.key.address)
    chain.faucet.pour(connection.key.address)
    connection.account.stake(3)
    assert chain.view.stake_of(connection.key.address).free == 3


def test_a_contracts_refusal_carries_its_values(chain):
    with pytest.raises(RevertedError, match=r"InsufficientStake .*free 0, needed 9"):
        chain.connect().account.unstake(9)


def test_an_unreachable_chain_is_named_without_its_api_key():
    with pytest.raises(ChainError, match="Cannot reach the chain") as raised:
        Chain(f"http://me:hidden@127.0.0.1:{free_ports(1)[0]}/hidden").height()
    assert "hidden" not in str(raised.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chain_id": 1}, "serves chain"),
        ({"market": "0x" + "12" * 20}, "no market"),
        ({"market": "0x" + "12" * 20, "first_block": 10**6}, "still syncing"),
    ],
)
def test_a_network_file_for_another_chain_is_refused(chain, change, message):
    with pytest.raises(ChainError, match=message):
        MarketView(chain.network.model_copy(update=change)).validate_deployment()
