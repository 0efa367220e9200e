"""The books recover from lost logs, a damaged file and a full disk."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from sqlalchemy import Engine, event, text

from ledger.books import Books, BooksError
from ledger.keys import new_key
from market.protocol.lease import LeaseState, Worklog
from market.protocol.signing import sign
from node.operator.config import init_node
from node.operator.connecting import connect_when_there_is_room
from node.operator.rewards import claim_rewards
from node.runtime.watch import ChainWatch
from tests.ledger.chains import Deal
from tests.parties import POSTER, VERIFIER, answer, make_bid, make_spec, next_order
from tests.waiting import wait_for

pytestmark = pytest.mark.slow
NOTHING = {"result": []}


@contextmanager
def losing_logs(proxy):
    """Make the next page of logs that has any come back empty."""
    lost = []

    def lose_once(params):
        true = proxy.forward("eth_getLogs", params)
        if true["result"] and not lost:
            lost.append(true)
            return NOTHING
        return true

    proxy.on("eth_getLogs", lose_once)
    yield
    proxy.answer = proxy.forward
    assert lost


def leave_no_room(connection, _record):
    """Make SQLite answer as it does on a full disk."""
    connection.execute("PRAGMA max_page_count = 1")


def payments(books):
    return [payment.model_dump(exclude={"id"}) for payment in books.payments()]


def true_payments(chain, tmp_path):
    books = Books(tmp_path / f"{new_key().address}.sqlite")
    books.follow(chain.view)
    return payments(books)


def store_results(books, deal, count):
    worklog = Worklog(deal.lease, make_spec(), deal.domain)
    for _ in range(count):
        worklog = worklog.extended(answer(next_order(worklog, 1), deal.miner.key, deal.domain))
        books.store_delivery(worklog.deliveries[-1])
    return list(worklog.deliveries)


def books_file(connection):
    (path,) = (connection.home.root / connection.key.address).glob("books-*.sqlite")
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return path


def test_an_event_whose_job_was_in_a_lost_page_mends_the_books(chain, proxy, tmp_path):
    node = chain.connect(funded=False, rpc_url=proxy.url)
    node.books.follow(node.view)
    deal = Deal(chain, new_key())
    chain.mine(10)
    with losing_logs(proxy):
        node.books.follow(node.view)
    deal.finish(10)
    node.books.follow(node.view)
    assert node.books.lease(deal.lease.id).state is LeaseState.FINISHED
    assert payments(node.books) == true_payments(chain, tmp_path)


def test_books_that_lost_a_page_long_ago_mend_once_the_endpoint_has_it(chain, proxy, tmp_path):
    node = chain.connect(funded=False, rpc_url=proxy.url)
    deal = Deal(chain, new_key())
    proxy.on("eth_getLogs", lambda _: NOTHING)
    for _ in range(5):
        node.books.follow(node.view)
    proxy.answer = proxy.forward
    deal.finish(10)
    restarted = chain.connect(node.key, funded=False)
    restarted.books.follow(restarted.view)
    assert restarted.books.payments(deal.lease.bid.job)[0].amount == deal.terms.budget
    restarted.books.follow(restarted.view)
    assert payments(restarted.books) == true_payments(chain, tmp_path)


def test_a_lost_stake_or_ending_is_noticed_with_no_later_event(chain, proxy):
    deal, node = Deal(chain, new_key()), chain.connect(rpc_url=proxy.url)
    node.books.follow(node.view)
    node.account.stake(5)
    with losing_logs(proxy):
        node.books.follow(node.view)
    assert node.books.stakes()[node.key.address] == 5
    deal.finish(10)
    with losing_logs(proxy):
        node.books.follow(node.view)
    assert node.books.lease(deal.lease.id).sound == 10


async def test_a_poster_does_not_take_a_lost_hire_for_a_skipped_bid(chain, proxy):
    deal, poster = Deal(chain, new_key()), chain.connect(POSTER, rpc_url=proxy.url)
    watch = ChainWatch(poster)
    await watch.refresh()
    bid = make_bid(deal.terms, deal.domain, miner=deal.miner.key.address, bond=0)
    receipt = poster.account.hire(deal.terms, [sign(bid, deal.miner.key, deal.domain)])
    with losing_logs(proxy):
        await watch.reach(receipt["blockNumber"])
    assert bid.digest(deal.domain) in watch.open_leases


def test_a_miners_books_cut_in_half_are_set_aside_and_its_pay_is_claimed(chain):
    deal = Deal(chain, new_key())
    deal.miner.books.store_voucher(VERIFIER.address, deal.voucher(10))
    results = store_results(deal.miner.books, deal, 200)
    path = books_file(deal.miner)
    deal.miner.books.database.engine.dispose()
    half = path.read_bytes()[: path.stat().st_size // 2]
    path.write_bytes(half)

    miner = chain.connect(deal.miner.key)
    assert [kept.read_bytes() for kept in path.parent.glob("*.damaged-*[0-9]")] == [half]
    kept = miner.books.deliveries(deal.lease.id)
    assert kept == results[: len(kept)]
    miner.books.follow(miner.view)
    assert deal.lease in miner.books.open_leases()
    deal.outlive(chain)
    assert claim_rewards(miner, deal.wallet) == 70


async def test_books_damaged_under_a_running_node_are_replaced_for_every_process(chain):
    deal = Deal(chain, new_key())
    watch, other = ChainWatch(deal.miner), chain.connect(deal.miner.key)
    await watch.refresh()
    store_results(deal.miner.books, deal, 2)
    path = books_file(deal.miner)
    deal.miner.books.database.engine.dispose()
    with path.open("r+b") as file:
        file.seek(8192)
        file.write(b"\xff" * (path.stat().st_size - 8192))
    for _ in range(2):
        chain.mine()
        await watch.refresh()
        assert deal.lease.id in watch.open_leases
    assert (watch.trouble, watch.block) == (None, chain.view.chain.height())
    assert other.books.reports.last_block() == watch.block
    assert len(list(path.parent.glob("*.damaged-*[0-9]"))) == 1


async def test_a_node_whose_books_have_no_room_says_so_and_carries_on_after(chain):
    deal = Deal(chain, new_key())
    books, watch = deal.miner.books, ChainWatch(deal.miner)
    event.listen(books.database.engine, "connect", leave_no_room)
    books.database.engine.dispose()
    with pytest.raises(BooksError, match="Free some space"):
        store_results(books, deal, 20)
    await watch.refresh()
    assert "Free some space" in watch.trouble
    event.remove(books.database.engine, "connect", leave_no_room)
    books.database.engine.dispose()
    await watch.refresh()
    assert (watch.trouble, deal.lease.id in watch.open_leases) == (None, True)


def test_a_node_that_starts_with_no_room_for_its_books_waits_for_some(chain, tmp_path, caplog):
    files = init_node(tmp_path / "node.toml", {"wallet": new_key().address})
    event.listen(Engine, "connect", leave_no_room)
    with ThreadPoolExecutor(1) as pool:
        try:
            arguments = chain.home, chain.network, new_key(), files
            starting = pool.submit(connect_when_there_is_room, *arguments)
            wait_for(lambda: starting.done() or "starts once there is room" in caplog.text)
            assert not starting.done()
        finally:
            event.remove(Engine, "connect", leave_no_room)
    assert starting.result().books.follow(chain.view) == chain.view.chain.height()


def test_results_after_a_lost_one_can_be_stored_again(chain):
    deal = Deal(chain, new_key())
    books, results = deal.miner.books, store_results(deal.miner.books, deal, 3)
    with books.database.writing() as session:
        session.exec(text("DELETE FROM results WHERE number = 1"))
    assert books.deliveries(deal.lease.id) == results[:1]
    for result in results[1:]:
        books.store_delivery(result)
    assert books.deliveries(deal.lease.id) == results


def test_tokens_sent_to_the_market_directly_are_looked_into_only_a_few_times(chain, proxy, caplog):
    node = chain.connect(rpc_url=proxy.url)
    node.books.follow(node.view)
    node.account.transfer(chain.network.market, 10**18)
    for _ in range(4):
        node.books.follow(node.view)
    assert "differ by 1 TBID" in caplog.text
    proxy.methods.clear()
    node.books.follow(node.view)
    assert "eth_getLogs" not in proxy.methods
