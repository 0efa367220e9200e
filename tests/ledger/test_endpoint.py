"""Tests the faults of an RPC endpoint, which a proxy in front of a real chain makes."""

from functools import partial

import pytest

from ledger.chain.client import Chain, ChainError, RejectedError, SlowError
from ledger.chain.contracts import MarketView
from ledger.chain.endpoint import Retries
from ledger.chain.tokens import inspect_token
from ledger.keys import new_key
from node.operator.deploy import free_ports
from tests.ledger.chains import Deal, failure

pytestmark = pytest.mark.slow
QUICK = Retries(answer=0.3, first_pause=0.01, deadline=20)
LIMITED = (429, b"Too Many Requests", {})


@pytest.fixture(scope="module")
def deal(chain):
    made = Deal(chain)
    chain.mine(12)
    return made


@pytest.mark.parametrize(
    "fault",
    [
        LIMITED,
        failure(-32005, "limit exceeded", data={"backoff_seconds": 1}),
        failure(-32000, "Rate limit reached", data=None),
        (403, failure(-32007, "25/second request limit reached"), {}),
        (502, b"Bad Gateway", {}),
        failure(-32019, "block is out of range"),
        "hang up",
        "stall",
    ],
)
def test_a_read_outlasts_a_passing_fault(chain, proxy, fault):
    proxy.fail("eth_call", fault, fault)
    market = Chain(proxy.url, QUICK).contract("Market", chain.network.market)
    assert market.functions.TOKEN().call() == chain.network.token


@pytest.mark.parametrize(
    ("fault", "message", "most_tries"),
    [
        (LIMITED, "limiting the rate", 8),
        ((429, b"", {"Retry-After": "3600"}), "limiting the rate", 1),
        ("stall", "does not answer in time", 2),
        ((402, failure(402, "Payment Required", details="0 credits"), {}), "0 credits.*quota", 1),
        ((429, failure(429, "Too Many", details="over 500 a second"), {}), "over 500 a second", 8),
        ((503, b"", {}), "HTTP 503.*server is failing", 3),
        ((401, b"bad key", {}), "HTTP 401.*API key", 1),
        ((200, b"\xff<html>", {}), "Cannot reach", 1),
    ],
)
def test_a_lasting_fault_is_named_after_a_few_tries(proxy, fault, message, most_tries):
    proxy.on("eth_blockNumber", lambda _: fault)
    retries = Retries(answer=0.3 if fault == "stall" else 20, first_pause=0.01, deadline=0.5)
    with pytest.raises(ChainError, match=message) as raised:
        Chain(proxy.url + "/hidden", retries).height()
    assert len(proxy.methods) <= most_tries
    assert "hidden" not in str(raised.value)


def test_an_endpoint_that_is_down_is_not_waited_for(monkeypatch):
    monkeypatch.setattr("ledger.chain.endpoint.time.sleep", lambda _: pytest.fail("it waited"))
    with pytest.raises(ChainError, match="Cannot reach the chain"):
        Chain(f"http://127.0.0.1:{free_ports(1)[0]}").height()


def test_an_endpoints_error_is_not_taken_for_a_contracts(chain, proxy):
    proxy.fail("eth_call", failure(-32603, "out of memory", data=None))
    with pytest.raises(RejectedError, match="answered: out of memory"):
        MarketView(chain.network.model_copy(update={"rpc_url": proxy.url})).claim_window()


def test_an_endpoints_error_is_not_taken_for_a_bad_token(chain, proxy):
    proxy.fail("eth_call", failure(-32603, "no healthy backend"))
    with pytest.raises(RejectedError, match="no healthy backend"):
        inspect_token(Chain(proxy.url), chain.network.token)


def test_a_transaction_whose_answer_is_lost_happens_once(chain, proxy):
    account, recipient = chain.connect(rpc_url=proxy.url).account, new_key().address
    send = "eth_sendRawTransaction"
    proxy.on(send, lambda params: proxy.forward(send, params) and "hang up")
    account.transfer(recipient, 5)
    proxy.fail(send, LIMITED)
    account.transfer(recipient, 2)
    assert (chain.view.balance(recipient), proxy.methods.count(send)) == (7, 3)


def test_a_receipt_that_is_slow_to_be_served_does_not_cause_a_second_payment(chain, proxy):
    account, recipient = chain.connect(rpc_url=proxy.url).account, new_key().address
    proxy.fail("eth_getTransactionReceipt", *[{"result": None}] * 5)
    account.transfer(recipient, 5)
    assert chain.view.balance(recipient) == 5


def test_a_nonce_that_runs_ahead_of_its_block_does_not_cause_a_second_payment(chain, proxy):
    """While anvil makes a block, it gives the new state for the number of the last one."""

    def stay_behind(params):
        head = proxy.forward("eth_getBlockByNumber", ["latest", False])
        proxy.fail("eth_getBlockByNumber", head)
        proxy.fail("eth_getTransactionReceipt", {"result": None})
        sent = proxy.forward("eth_sendRawTransaction", params)
        ahead = proxy.forward("eth_getTransactionCount", [address, "latest"])
        proxy.fail("eth_getTransactionCount", ahead)
        proxy.on("eth_sendRawTransaction", partial(proxy.forward, "eth_sendRawTransaction"))
        return sent

    connection, recipient = chain.connect(rpc_url=proxy.url), new_key().address
    address = connection.key.address
    proxy.on("eth_sendRawTransaction", stay_behind)
    connection.account.transfer(recipient, 5)
    assert chain.view.balance(recipient) == 5


def test_a_stale_nonce_from_a_lagging_endpoint_is_corrected(chain, proxy):
    account, recipient = chain.connect(rpc_url=proxy.url).account, new_key().address
    account.transfer(recipient, 1)
    proxy.fail("eth_getTransactionCount", {"result": "0x0"})
    account.transfer(recipient, 2)
    assert chain.view.balance(recipient) == 3


def test_a_chain_with_no_base_fee_gets_a_gas_price(chain, proxy):
    def old_block(params):
        answer = proxy.forward("eth_getBlockByNumber", params)
        del answer["result"]["baseFeePerGas"]
        return answer

    proxy.on("eth_getBlockByNumber", old_block)
    assert chain.connect(rpc_url=proxy.url).account.transfer(new_key().address, 5)["type"] == 0


@pytest.mark.parametrize(
    "refusal",
    [
        failure(-32005, "query returned more than 10000 results"),
        (400, failure(-32600, "up to a 3 block range"), {}),
        (413, b"", {}),
    ],
)
def test_the_books_are_built_through_a_capped_log_range(chain, proxy, deal, refusal):
    def capped(params):
        first, last = (int(params[0].get(end, "0"), 16) for end in ("fromBlock", "toBlock"))
        return refusal if last - first > 2 else proxy.forward("eth_getLogs", params)

    proxy.on("eth_getLogs", capped)
    fresh = chain.connect(funded=False, rpc_url=proxy.url)
    assert fresh.books.follow(fresh.view) == deal.poster.books.follow(chain.view)
    assert fresh.books.payments() == deal.poster.books.payments()
    assert deal.lease in fresh.books.open_leases()


def test_a_log_range_that_times_out_is_halved_for_the_next_look(chain, proxy, deal):
    view = MarketView(chain.network)
    view.chain = Chain(proxy.url, Retries(answer=0.3, deadline=0))
    proxy.fail("eth_getLogs", "stall")
    with pytest.raises(SlowError):
        view.events(1, 12)
    assert view.page_end(1, 12) == 6


def test_an_endpoint_whose_head_lags_loses_no_event_and_undoes_none(chain, proxy, caplog):
    miner = chain.connect(rpc_url=proxy.url)
    follow, old = lambda: miner.books.follow(miner.view), chain.view.chain.height()
    follow()
    block = miner.account.stake(5)[-1]["blockNumber"]

    # Behind one URL, the server that gives the logs has not seen the newest blocks.
    unknown = failure(-32000, "unknown block")
    proxy.on("eth_getLogs", lambda params: unknown if "blockHash" in params[0] else {"result": []})
    assert follow() == old
    proxy.answer = proxy.forward
    assert follow() == block

    proxy.fail("eth_getBlockByNumber", proxy.forward("eth_getBlockByNumber", [hex(old), False]))
    assert follow() == block
    assert [p.amount for p in miner.books.payments() if p.account == miner.key.address] == [5]
    assert "reorganised" not in caplog.text
