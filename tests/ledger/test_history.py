"""Parties can join a network whose history takes more requests than anyone should wait for."""

import shutil
from contextlib import suppress

import pytest
import trio

from ledger.books import Books
from ledger.chain.client import ChainError
from ledger.keys import new_key
from market.base.errors import PeerError
from market.protocol.lease import LeaseState
from market.protocol.signing import sign
from market.settings.network import Timing
from node.runtime.connection import Connection, open_books
from node.runtime.vouchers import secure_lease
from node.runtime.watch import ChainWatch
from tests.ledger.chains import CLOSING_FEE, Deal
from tests.parties import POSTER, VERIFIER, make_bid, make_terms

pytestmark = pytest.mark.slow
AGE = 400
QUICK = Timing(poll=0.02, chain=20)


class Past:
    """Holds old jobs, and a poster's books as they were before the first was settled."""

    def __init__(self, chain, folder):
        self.settled, self.stale_books = Deal(chain, new_key()), folder
        books = open_books(folder, chain.network)
        books.follow(chain.view)
        books.database.engine.dispose()
        # A final voucher that finds no fault cannot take back a running one.
        running = {VERIFIER.address: self.settled.voucher(9)}
        self.settled.poster.account.redeem(self.settled.lease, running)
        self.settled.finish(4)
        self.settled.close()
        self.open = Deal(chain, new_key())
        self.abandoned = []
        for poster in (chain.connect(), chain.connect()):
            terms = make_terms(poster=poster.key.address)
            poster.account.open(terms)
            self.abandoned.append((poster.key, terms))
        chain.age(AGE)


@pytest.fixture(scope="module")
def past(chain, tmp_path_factory):
    return Past(chain, tmp_path_factory.mktemp("stale"))


@pytest.fixture
def join(chain, proxy, tmp_path):
    """Open a key's books anew, behind an endpoint that serves ten blocks of logs a request."""
    proxy.limit_logs(10)
    network = chain.network.model_copy(update={"rpc_url": proxy.url, "timing": QUICK})
    return lambda key: Connection.open(chain.home, network, key, tmp_path)


@pytest.fixture(params=["old state", "only new state"])
def either_endpoint(request, proxy):
    if request.param == "only new state":
        proxy.prune_state(16)


def everything(books, accounts):
    reports = books.reports
    return (
        [payment.model_dump(exclude={"id"}) for payment in books.payments()],
        [reports.totals(account) for account in (None, *accounts)],
        (reports.counts(), books.stakes(), books.open_leases(), books.reputations(accounts)),
    )


async def test_joining_takes_a_few_requests_and_history_is_read_later(
    chain, past, join, proxy, tmp_path, caplog
):
    caplog.set_level("INFO", "ledger")
    newcomer = join(new_key())
    watch = ChainWatch(newcomer)
    await watch.refresh()
    assert (watch.block, watch.trouble) == (chain.view.chain.height(), None)
    assert len(proxy.methods) < 60
    assert await watch.is_job_open(past.open.lease.bid.job)
    assert not await watch.is_job_open(past.settled.lease.bid.job)

    recent = Deal(chain, new_key())
    recent.finish(3)
    await watch.refresh()
    while newcomer.books.unread_blocks():
        newcomer.books.reader(newcomer.view).read_history()
        assert past.settled.lease not in newcomer.books.open_leases()
    assert "Reading the network's history in the background" in caplog.text
    whole = Books(tmp_path / "whole.sqlite")
    whole.follow(chain.view)
    accounts = [deal.miner.key.address for deal in (past.open, past.settled, recent)]
    assert everything(newcomer.books, accounts) == everything(whole, accounts)


async def test_a_newcomer_sees_its_lease_on_a_job_older_than_its_books(chain, past, join):
    miner = join(chain.connect().key)
    watch = ChainWatch(miner)
    await watch.refresh()
    bid = make_bid(past.open.terms, past.open.domain, miner=miner.key.address, units=5, bond=0)
    past.open.poster.account.hire(past.open.terms, [sign(bid, miner.key, past.open.domain)])
    await watch.refresh()
    lease = watch.open_leases[bid.digest(past.open.domain)]
    assert (lease.terms, lease.bid, bool(miner.books.unread_blocks())) == (
        past.open.terms,
        bid,
        True,
    )


@pytest.mark.usefixtures("either_endpoint")
def test_a_miner_with_new_books_redeems_its_old_lease(chain, past, join):
    miner = join(past.open.miner.key)
    earned = chain.view.paid_units(past.open.lease.id) + 10
    miner.books.store_voucher(VERIFIER.address, past.open.voucher(earned))
    miner.books.follow(miner.view)
    (lease,) = (
        each for each in miner.books.vouched_leases() if each.bid.wallet == past.open.wallet
    )
    secure_lease(miner, lease)
    assert chain.view.paid_units(past.open.lease.id) == earned


@pytest.mark.usefixtures("either_endpoint")
async def test_a_verifier_with_new_books_finds_an_old_lease_that_a_peer_names(past, join):
    watch, lease = ChainWatch(join(VERIFIER)), past.open.lease
    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch.run)
        with trio.fail_after(30):
            nursery.start_soon(ask_for, watch, lease.id)
            await watch.signal.until(lambda: lease.id in watch.open_leases)
        nursery.cancel_scope.cancel()
    found = watch.open_leases[lease.id]
    assert (found, found.block <= lease.block) == (lease, True)


async def ask_for(watch, lease):
    with suppress(PeerError):
        await watch.open_lease(lease)


@pytest.mark.usefixtures("either_endpoint")
def test_a_poster_with_nothing_but_its_key_takes_its_money_back(chain, past, join):
    key, terms = past.abandoned.pop()
    funds = chain.view.balance(key.address) + terms.budget
    poster = join(key)
    found = poster.books.reader(poster.view).unsettled_jobs(key.address, seconds=60)
    assert found == {terms.digest(chain.network.domain): terms}
    poster.account.close(terms)
    poster.account.claim(key.address)
    assert chain.view.balance(key.address) == funds
    assert poster.books.reader(poster.view).unsettled_jobs(key.address) == {}


@pytest.mark.usefixtures("either_endpoint")
async def test_a_poster_that_was_away_learns_how_its_lease_ended(past, join, tmp_path):
    shutil.copytree(past.stale_books, tmp_path, dirs_exist_ok=True)
    deal, poster, bystander = past.settled, join(POSTER), join(new_key())
    bystander.books.follow(bystander.view)

    watch = ChainWatch(poster)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch.run)
        await watch.find_job(deal.lease.bid.job)
        nursery.cancel_scope.cancel()
    lease = poster.books.lease(deal.lease.id)
    assert (lease.state, lease.sound, lease.id in watch.open_leases) == (
        LeaseState.FINISHED,
        9,
        False,
    )
    assert (
        poster.books.reports.job_totals([lease.bid.job])[lease.bid.job].earned
        == 9 * 7 + 4 + CLOSING_FEE
    )


async def test_a_verifier_that_was_away_takes_up_no_lease_that_has_closed(past, join, tmp_path):
    shutil.copytree(past.stale_books, tmp_path, dirs_exist_ok=True)
    watch = ChainWatch(join(VERIFIER))
    await watch.refresh()
    assert past.settled.lease.id not in watch.open_leases


async def test_a_lease_stays_open_for_its_node_when_a_reorg_empties_the_books(chain, past, join):
    verifier = join(VERIFIER)
    verifier.books.follow(chain.view)
    watch = ChainWatch(verifier)
    await watch.open_lease(past.open.lease.id)
    chain.faucet.pour(new_key().address)
    await watch.refresh()
    chain.reorganise(1)
    await watch.refresh()
    assert verifier.books.unread_blocks()
    assert watch.open_leases[past.open.lease.id] == past.open.lease


async def test_a_job_whose_logs_are_pruned_is_named_and_can_still_be_closed(chain, join, proxy):
    key = chain.connect().key
    terms = make_terms(poster=key.address)
    chain.connect(key).account.open(terms)
    proxy.on("eth_getLogs", lambda _: {"result": []})
    poster = join(key)
    watch = ChainWatch(poster)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch.run)
        with pytest.raises(ChainError, match="does not serve the events of job"):
            await watch.find_job(terms.digest(chain.network.domain))
        nursery.cancel_scope.cancel()
    poster.account.close(terms)
    assert chain.view.credit(key.address) == terms.budget
