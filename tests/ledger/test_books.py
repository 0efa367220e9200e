"""The books behave the same on SQLite and on PostgreSQL."""

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from random import Random

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text
from sqlalchemy.exc import IntegrityError
from sqlmodel import SQLModel

from ledger.books import Books, BooksError, PaymentKind, Schema
from ledger.books.database import REVISION
from ledger.books.payments import Payment, append_payments
from ledger.books.tables import JobRow, ReputationRow, StakeRow
from ledger.chain.contracts import MarketView
from ledger.keys import new_key
from market.base.errors import InputError
from market.protocol.lease import LeaseState, Worklog
from node.operator.config import init_node
from node.operator.connecting import connect_node
from node.runtime.connection import books_schema
from node.runtime.watch import ChainWatch
from node.web.dashboard.parties import vouchered_pay
from tests.ledger.chains import Deal
from tests.ledger.postgres import PASSWORD
from tests.parties import MINER, VERIFIER, answer, make_spec, next_order, true_result

pytestmark = pytest.mark.slow


@pytest.fixture(params=["sqlite", "postgresql"])
def place(request, tmp_path, postgres):
    if request.param == "sqlite":
        return tmp_path / "books.sqlite"
    return Schema(postgres.url, f"books_{new_key().address.lower()}")


@pytest.fixture(scope="module")
def deal(chain):
    return Deal(chain, terms={"budget": 10**21})


def payments(books):
    return [payment.model_dump(exclude={"id"}) for payment in books.payments()]


def first_delivery(deal):
    order = next_order(Worklog(deal.lease, make_spec(), deal.domain))
    return answer(order, domain=deal.domain)


def test_the_migrations_give_the_tables_that_the_code_uses(place):
    with Books(place).database.engine.connect() as link:
        context = MigrationContext.configure(link)
        assert compare_metadata(context, SQLModel.metadata) == []
        assert context.get_current_revision() == REVISION


def test_books_from_a_later_version_are_refused(place):
    with Books(place).database.writing() as session:
        session.exec(text("UPDATE alembic_version SET version_num = 'later'"))
    with pytest.raises(BooksError, match="newer Tensorbid"):
        Books(place)


def test_what_a_node_stores_is_there_after_a_restart(place, deal):
    books, delivery = Books(place), first_delivery(deal)
    books.store_delivery(delivery)
    with pytest.raises(IntegrityError):
        books.store_delivery(delivery)
    books.store_audit(
        delivery, true_result(delivery.order, deal.domain), delivery.result.message.state
    )
    for voucher in (deal.voucher(1), deal.voucher(2**64 - 1), deal.voucher(3, final=True)):
        books.store_voucher(VERIFIER.address, voucher)

    books, lease = Books(place), deal.lease.id
    assert (books.deliveries(lease), books.count_deliveries(lease)) == ([delivery], 1)
    assert [audit.agrees for audit in books.audits(lease)] == [True]
    assert books.vouchers(lease, final=False) == {VERIFIER.address: deal.voucher(2**64 - 1)}

    assert books.unarchived_leases() == [lease]
    for time in (5, 6):
        books.archive_lease(lease, time)
    assert (books.unarchived_leases(), books.vouchers(lease, final=True)) == ([], {})
    assert [(row.tasks, row.time) for row in books.archives().values()] == [(1, 5)]
    assert books.reports.deliveries_of([lease]) == {lease: 1}


def test_programs_that_open_and_follow_at_once_enter_each_event_once(place, chain, deal):
    with ThreadPoolExecutor(4) as pool:
        blocks = set(pool.map(lambda _: Books(place).follow(chain.view), range(4)))
    assert blocks == {deal.poster.books.follow(chain.view)}
    assert payments(Books(place)) == payments(deal.poster.books)
    assert deal.terms.budget in [payment["amount"] for payment in payments(Books(place))]


def test_a_deep_reorg_rebuilds_the_chains_part_and_keeps_the_nodes_own(place, chain, tmp_path):
    trusted = chain.network.verifiers[0].model_copy(update={"address": VERIFIER.address})
    view = MarketView(chain.network.model_copy(update={"verifiers": [trusted]}))
    books, deal = Books(place), Deal(chain, miner=new_key())
    miner, delivery = deal.miner.key.address, first_delivery(deal)
    books.store_delivery(delivery)
    books.store_voucher(VERIFIER.address, deal.voucher(10))
    deal.finish(10)
    books.follow(view)
    assert books.lease(deal.lease.id).state is LeaseState.FINISHED
    assert books.reputations([miner])[miner].finished == 1

    chain.reorganise(1)
    assert books.follow(view) == chain.view.chain.height()
    assert deal.lease in books.open_leases()
    assert books.reputations([miner]) == {}
    assert books.deliveries(deal.lease.id) == [delivery]
    assert books.vouchers(deal.lease.id, final=False) == {VERIFIER.address: deal.voucher(10)}

    chain.reorganise(2)
    chain.mine(12)
    fresh = Books(tmp_path / "fresh.sqlite")
    assert books.follow(view) == fresh.follow(view)
    assert books.lease(deal.lease.id) is None
    assert payments(books) == payments(fresh)


def test_nodes_and_deployments_share_a_database_and_not_their_books(
    chain, postgres, deal, tmp_path
):
    values = {"wallet": MINER.address, "network": chain.home.network, "books": postgres.url}
    first, second = (init_node(tmp_path / f"{name}.toml", values) for name in "ab")
    node = connect_node(chain.home, first)
    node.books.store_delivery(first_delivery(deal))
    elsewhere = chain.network.model_copy(update={"market": MINER.address})
    others = [
        connect_node(chain.home, first).books,
        connect_node(chain.home, second).books,
        Books(books_schema(postgres.url, elsewhere, node.key.address)),
    ]
    assert [books.count_deliveries(deal.lease.id) for books in others] == [1, 0, 0]
    assert not list(tmp_path.rglob("*.sqlite"))
    assert PASSWORD not in repr(first)


async def test_a_node_names_a_server_that_is_down_and_carries_on_after(chain, postgres):
    watch = ChainWatch(chain.connect(funded=False, books=postgres.url))
    postgres.stop()
    try:
        await watch.refresh()
    finally:
        postgres.start()
    assert "Cannot use the books at postgresql" in watch.trouble
    assert PASSWORD not in watch.trouble
    await watch.refresh()
    assert (watch.trouble, watch.block) == (None, chain.view.chain.height())


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgresql://books:hidden@{server}", "authentication failed"),
        ("postgres://books@{server}?password=hidden", "authentication failed"),
        ("postgresql://books:a@hidden@{server}", "%40"),
        ("postgresql://books:hidden/postgres", "not a PostgreSQL URL"),
        ("mysql://books:hidden@{server}", "not a PostgreSQL URL"),
        ("hidden", "not a PostgreSQL URL"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(postgres, url, message):
    with pytest.raises((BooksError, InputError), match=message) as raised:
        Books(Schema(url.format(server=postgres.url.partition("@")[2]), "books"))
    assert "hidden" not in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_missing_driver_gives_the_install_command(postgres, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(InputError, match=r"pip install 'psycopg\[binary\]"):
        Books(Schema(postgres.url, "books"))


def test_running_totals_equal_the_contracts_balances_also_after_a_reorg(place, chain):
    def assert_level():
        books.follow(chain.view)
        for account in (deal.wallet, deal.terms.poster, miner, VERIFIER.address):
            totals, stake = reports.totals(account), chain.view.stake_of(account)
            assert totals.credit == chain.view.credit(account)
            assert (totals.stake, totals.bonded) == (stake.free, stake.bonded)
            assert books.stakes().get(account, 0) == stake.free + stake.bonded
        market, rows = reports.totals(), books.payments()
        held = market.credit + market.stake + market.bonded + market.in_escrow
        assert held == chain.view.balance(chain.network.market)
        assert reports.counts().open_leases == len(books.open_leases())
        assert [row.time for row in rows] == [chain.view.chain.block(r.block).time for r in rows]

    books, price = Books(place), 2**64 + 1
    deal = Deal(
        chain, new_key(), terms={"budget": 10**21, "max_price": price}, price=price, units=20
    )
    reports, miner = books.reports, deal.miner.key.address
    assert_level()
    deal.poster.account.redeem(deal.lease, {VERIFIER.address: deal.voucher(3)})
    deal.finish(10)
    deal.poster.account.claim(deal.wallet)
    assert_level()
    assert (reports.totals(deal.wallet).credit, books.claimed(deal.wallet)) == (0, 10 * price)
    chain.reorganise(1)
    assert_level()
    assert (reports.totals(deal.wallet).credit, books.claimed(deal.wallet)) == (10 * price, 0)
    chain.reorganise(2)
    assert_level()
    assert reports.totals(deal.wallet).credit == 0
    books.store_voucher(VERIFIER.address, deal.voucher(5))
    assert [vouchered_pay(books, wallet) for wallet in (deal.wallet, miner)] == [5 * price, 0]


def test_pages_and_series_agree_with_the_payments_themselves(place):
    books, draw = Books(place), Random(0)
    reports, kinds = books.reports, [PaymentKind.PAY, PaymentKind.FEE]
    for start in range(1000, 1090, 30):
        # Some times run backwards, as a careless endpoint's might.
        times = [start + step + draw.randint(-2, 2) for step in range(30)]
        batch = [
            Payment(1, t, "", draw.choice(kinds), draw.choice("ab"), draw.getrandbits(127), j, None)
            for t, j in zip(times, cycle("xyz"))
        ]
        with books.database.writing() as session:
            append_payments(session, batch)

    rows = sorted(books.payments(), key=lambda row: (row.time, row.id), reverse=True)
    for account, jobs in ((None, None), ("a", None), ("b", ["x"])):
        own = [r for r in rows if account in (None, r.account) and r.job in (jobs or "xyz")]
        paged, mark = [], None
        while page := reports.page(kinds, 7, mark, account, jobs):
            paged, mark = paged + page, (page[-1].time, page[-1].id)
        assert [row.id for row in paged] == [row.id for row in own]
    for account in (None, "a"):
        own = [r for r in rows if r.kind == PaymentKind.PAY and account in (None, r.account)]
        assert reports.series(PaymentKind.PAY, account, range(1010, 1111, 20)) == [
            sum(r.amount for r in own if t <= r.time < t + 20) for t in range(1010, 1110, 20)
        ]
        assert reports.totals(account).of(PaymentKind.PAY) == sum(r.amount for r in own)


def test_a_miners_pay_and_short_ids_are_found_and_a_stake_alone_lists_a_miner(place):
    books, (first, second) = Books(place), ("0xab" + digit * 62 for digit in "0f")
    reports, wallet = books.reports, "0xAbCd"
    leases = (("0xAbc1", first, "a", 2**127), ("0xabC2", first, "b", 5), ("0xAbc1", second, "c", 7))
    payments = [Payment(1, 1, "", PaymentKind.ESCROW, "0x12", 9, first, None)]
    for miner, job, lease, pay in leases:
        payments.append(Payment(1, 1, "", PaymentKind.BOND, miner, 1, job, lease))
        payments += [Payment(1, 1, "", PaymentKind.PAY, wallet, pay, job, lease)] * 2
    with books.database.writing() as session:
        append_payments(session, payments)
        session.add_all(JobRow(id=job, poster="0x12", terms="") for job in (first, second))
        session.add_all(StakeRow(miner=m, amount=n) for m, n in (("a", 1), ("b", 0), ("c", 1)))
        session.add_all(ReputationRow(miner=miner, finished=1) for miner in "cd")

    assert [reports.pay_of_miner("0xAbc1", leases) for leases in (1, 9)] == [14, 2**128 + 14]
    assert reports.pay_of_miner(wallet, 9) == 0
    assert reports.escrowed([first, second]) == {first}
    assert sorted(reports.jobs_starting("0xab", 9)) == [first, second]
    assert reports.jobs_starting("0xabf", 9) == [second]
    assert set(reports.accounts_starting("0xabc", 9)) == {"0xAbc1", "0xabC2", wallet}
    assert reports.accounts_starting("0xabcd", 9) == [wallet]
    assert reports.miners([], 0, 9) == ["c", "d", "a"]
    assert reports.miners(["c"], 1, 9) == ["a"]


def test_times_that_logs_leave_out_are_estimated_with_no_further_requests(
    chain, proxy, deal, tmp_path
):
    def undated(params):
        answer = proxy.forward("eth_getLogs", params)
        for log in answer["result"]:
            del log["blockTimestamp"]
        return answer

    view = MarketView(chain.network.model_copy(update={"rpc_url": proxy.url}))
    told, estimated = Books(tmp_path / "told.sqlite"), Books(tmp_path / "estimated.sqlite")
    told.follow(view)
    requests = len(proxy.methods)
    proxy.on("eth_getLogs", undated)
    estimated.follow(view)
    assert len(proxy.methods) == 2 * requests
    assert payments(estimated) == payments(told)
    first, last = view.chain.block(chain.network.first_block), view.chain.block()
    assert all(first.time <= row.time <= last.time for row in estimated.payments())
