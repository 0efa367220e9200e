"""The contract and a private network's log follow the same rules, so both take the same tests."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ledger.chain.client import ChainError, RevertedError
from ledger.private.chainless import MOST_PAGES, LogAccount, LogView, NoChainError
from ledger.private.logbook import Logbook
from market.protocol.lease import LeaseState
from market.protocol.messages import Result, Verdict, Voucher, new_salt
from market.protocol.signing import sign
from market.settings.network import Network
from node.runtime.connection import Connection, open_books
from node.system.home import Home
from tests.parties import (
    MINER,
    NETWORK,
    POSTER,
    STRANGER,
    VERIFIER,
    WALLET,
    make_bid,
    make_terms,
    named,
)

pytestmark = pytest.mark.slow
PRIVATE = Network(
    market=NETWORK.market,
    threshold=1,
    verifiers=NETWORK.verifiers,
    members=[POSTER.address, MINER.address, STRANGER.address],
)


class LocalLog:
    def __init__(self, folder):
        self.network, self.log = PRIVATE, Logbook.create(folder, PRIVATE)
        self.view, self._books = LogView(PRIVATE, self.log), open_books(folder, PRIVATE)
        self._home = Home(folder)

    def connect(self, key):
        account = LogAccount(self.view, key.address)
        return Connection(PRIVATE, key, self.view, account, self._books, self._home)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return LocalLog(tmp_path_factory.mktemp("log"))


@pytest.fixture(scope="module", params=["chain", "log"])
def market(request):
    return request.getfixturevalue(request.param)


class FreeJob:
    def __init__(self, market, **terms):
        self.domain, self.poster = market.network.domain, market.connect(POSTER)
        self.account, self.stranger = self.poster.account, market.connect(STRANGER).account
        free = {"budget": 0, "max_price": 0, "fee": 0, "deadline": int(time.time()) + 1000}
        self.terms = make_terms(salt=new_salt(), **free | terms)
        self.id = self.terms.digest(self.domain)
        self.account.open(self.terms)

    def bid(self, key=MINER, **changes):
        values = {"price": 0, "bond": 0, "salt": new_salt()} | changes
        return sign(make_bid(self.terms, self.domain, **values), key, self.domain)

    def hire(self, *bids):
        self.account.hire(self.terms, bids or [self.bid()])
        return self.leases()

    def leases(self):
        self.poster.books.follow(self.poster.view)
        return self.poster.books.leases_of_job(self.id)

    def finish(self, lease, key=VERIFIER, **changes):
        counts = {"lease": lease.id, "earned": 5, "judged": 6, "is_final": True} | changes
        self.stranger.redeem(lease, {VERIFIER.address: sign(Voucher(**counts), key, self.domain)})

    def slash(self, lease, miner=MINER, verifier=VERIFIER, **changes):
        task = {"lease": lease.id, "assignment": named(1), "output": named(2), "state": named(3)}
        verdict = Verdict(**task | {"output": named(4), "earned": 3, "judged": 6} | changes)
        verdicts = {VERIFIER.address: sign(verdict, verifier, self.domain)}
        self.stranger.slash(lease, sign(Result(**task), miner, self.domain), verdicts)


def refused(rule, act, *arguments, **options):
    with pytest.raises(RevertedError) as caught:
        act(*arguments, **options)
    assert caught.value.name == rule


def test_only_its_poster_opens_hires_for_and_closes_a_job(market):
    job = FreeJob(market)
    refused("NotThePoster", job.stranger.open, job.terms)
    refused("NotThePoster", job.stranger.hire, job.terms, [job.bid()])
    refused("NotThePoster", job.stranger.close, job.terms)
    refused("DeadlinePassed", FreeJob, market, deadline=1)
    refused("NotTheCommittee", FreeJob, market, threshold=2)
    assert (job.poster.view.is_job_open(job.id), job.poster.view.is_job_open(named(0))) == (
        True,
        None,
    )
    job.account.close(job.terms)
    refused("JobNotOpen", job.hire)
    assert (job.leases(), job.poster.books.is_job_open(job.id)) == ([], False)


def test_a_bid_that_cannot_be_honoured_is_skipped(market):
    job = FreeJob(market)
    good = job.bid()
    bad = [job.bid(STRANGER), job.bid(expiry=1), job.bid(price=1), job.bid(job=named(0))]
    assert [lease.bid for lease in job.hire(*bad, good, good)] == [good.message]
    assert len(job.hire(good)) == 1


def test_only_the_committees_final_voucher_finishes_a_lease(market):
    job = FreeJob(market)
    (lease,) = job.hire()
    refused("BadSignature", job.finish, lease, MINER)
    refused("BadCount", job.finish, lease, judged=lease.bid.units + 1)
    refused("TooFewTallies", job.stranger.redeem, lease, {})
    refused("ClaimWindowOpen", job.stranger.expire, lease)
    job.finish(lease)
    refused("LeaseNotOpen", job.finish, lease, earned=6)
    assert [(each.state, each.sound) for each in job.leases()] == [(LeaseState.FINISHED, 5)]


def test_only_a_replay_that_differs_from_the_miners_own_result_slashes(market):
    job = FreeJob(market)
    (lease,) = job.hire()
    refused("ReplayAgrees", job.slash, lease, output=named(2))
    refused("BadSignature", job.slash, lease, miner=STRANGER)
    refused("BadSignature", job.slash, lease, verifier=POSTER)
    refused("BadSignature", job.slash, lease, assignment=named(9))
    job.slash(lease)
    assert [(each.state, each.sound) for each in job.leases()] == [(LeaseState.SLASHED, 3)]


def test_the_log_takes_no_money_and_no_outsider(log):
    refused("NotFree", FreeJob, log, budget=1)
    job = FreeJob(log)
    refused("NotAMember", LogAccount(log.view, WALLET).close, job.terms)
    assert job.hire(job.bid(bond=1)) == []
    for act in (lambda: job.account.stake(1), lambda: job.account.claim(WALLET)):
        with pytest.raises(NoChainError):
            act()


def test_a_lease_that_nobody_closes_expires(log, monkeypatch, tmp_path):
    job = FreeJob(LocalLog(tmp_path))
    (lease,) = job.hire()
    late = job.terms.deadline + log.view.claim_window() + 1
    monkeypatch.setattr(time, "time", lambda: late)
    job.stranger.expire(lease)
    job.stranger.close(job.terms)
    assert [each.state for each in job.leases()] == [LeaseState.EXPIRED]


def test_calls_that_race_or_are_repeated_get_one_page_each(log):
    job = FreeJob(log)
    height, count = log.view.chain.height(), MOST_PAGES + 12
    bids = [[job.bid()] for _ in range(count)]
    with ThreadPoolExecutor(2) as pool:
        receipts = list(pool.map(lambda one: job.account.hire(job.terms, one), bids))
    assert job.account.hire(job.terms, bids[0]) == receipts[0]
    assert (log.view.chain.height(), len(job.leases())) == (height + count, count)


def test_a_lost_log_is_never_begun_again(tmp_path):
    with pytest.raises(ChainError, match="start a new network"):
        LogView(PRIVATE, Logbook(tmp_path, PRIVATE)).validate_deployment()
    assert not list(tmp_path.iterdir())
