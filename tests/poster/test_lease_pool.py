"""What a poster believes of its verifiers, and what it advises when the money runs out."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from market.base.errors import TensorbidError
from market.protocol.pricing import Costs
from market.protocol.wire import Account, Report
from market.settings.network import GWEI
from node.poster.hiring.auctioneer import Auctioneer, Need, NoMoneyError
from node.poster.hiring.closer import LeaseCloser
from node.poster.hiring.recruiter import Recruiter, Vacancy
from node.system.waiting import Signal
from tests.parties import (
    DOMAIN,
    MINER,
    NETWORK,
    POSTER,
    VERIFIER,
    make_lease,
    make_spec,
    make_terms,
)

GOING, BUDGET, STEPS = 10**15, 10**20, 100


async def test_one_verifier_cannot_inflate_a_leases_count_of_tasks():
    reports = {"a": Report(tasks=5, audited=2), "b": Report(tasks=5), "c": Report(tasks=9999)}
    terms = make_terms(
        committee=tuple(key.address for key in (POSTER, MINER, VERIFIER)), threshold=2
    )
    node, tracker = Mock(network=NETWORK, domain=DOMAIN), Mock()
    node.committee = lambda _: [Mock(address=name) for name in reports]
    node.peers.call = AsyncMock(
        side_effect=lambda member, *_: Account.model_construct(report=reports[member.address])
    )
    closer = LeaseCloser(node, Mock(posting=Mock(terms=terms)), tracker)
    closer._count_proved = lambda _, account: account.report.tasks
    await closer.gather_reports([replace(make_lease(), terms=terms)])
    noted = [call.args[2] for call in tracker.note_report.call_args_list]
    assert [(each.tasks, each.audited) for each in noted] == [(5, 2), (5, 0), (5, 0)]
    assert tracker.note_proved.call_args.args[1] == 5


@pytest.mark.parametrize(("gwei", "is_the_cause"), [(100_000, True), (1, False)])
async def test_leases_that_stay_open_while_gas_is_dear_are_put_down_to_that(
    gwei, is_the_cause, autojump_clock
):
    lease, node = make_lease(), Mock(network=NETWORK, domain=DOMAIN)
    node.watch = Mock(open_leases={lease.id: lease}, signal=Signal())
    node.connection.view = Mock(claim_window=lambda: 0, chain=Mock(gas_price=lambda: gwei * GWEI))
    posting = Mock(terms=make_terms(deadline=0))
    blobs = SimpleNamespace(job=lease.bid.job, posting=posting, spec=make_spec())
    closer = LeaseCloser(node, blobs, Mock())
    closer.retire(lease)
    with pytest.raises(TensorbidError, match="have not closed") as raised:
        await closer.wait_for_retired()
    assert ("Gas costs 100,000 gwei" in str(raised.value)) == is_the_cause


@pytest.mark.parametrize(("sound", "burden"), [(10, 0), (9, 3)])
async def test_a_miner_whose_work_went_unpaid_ranks_last_in_later_auctions(
    monkeypatch, sound, burden
):
    lease = make_lease()
    driver = Mock(lease=lease, worklog=SimpleNamespace(units=10))
    monkeypatch.setattr("node.poster.hiring.recruiter.PosterLeaseDriver", lambda *_: driver)
    monkeypatch.setattr("node.poster.hiring.recruiter.Auctioneer", Mock())
    closer = Mock(open_leases=list, closed_leases=AsyncMock(return_value={}))
    blobs = Mock(posting=Mock(terms=make_terms(shards=3)), spec=make_spec())
    recruiter = Recruiter(Mock(network=NETWORK), blobs, Mock(), closer)
    hire = recruiter.auctioneer.hire = AsyncMock(side_effect=[[(Mock(), lease)], [], []])
    await recruiter.fill([0], Vacancy(10, 1))

    closer.closed_leases.return_value = {lease.id: replace(lease, sound=sound)}
    for _ in range(2):
        await recruiter.fill([0], Vacancy(10, 1))
        assert +hire.call_args.args[1] == +Counter({lease.bid.miner: burden})


async def offer_after_redone_work(budget, max_price):
    """Asks for every step again, when 90 have been paid at the going price."""
    terms, spec = make_terms(shards=1, budget=budget, max_price=max_price, fee=0), make_spec()
    max_cost = Costs(shards=1, units=STEPS, max_price=max_price, fees=0).max_cost(budget)
    record = SimpleNamespace(
        id=terms.digest(DOMAIN), terms=terms, spec=spec, max_cost=max_cost, hand_off=None
    )
    node = Mock(network=NETWORK, domain=DOMAIN)
    node.watch.now = lambda: 0
    node.connection.view.escrow = lambda _: budget - 90 * GOING
    node.connection.view.unusable_advance = lambda *_: 0
    auctioneer = Auctioneer(node, SimpleNamespace(terms=terms, spec=spec), Mock(record=record))
    return await auctioneer._make_offer(Need(1, STEPS, STEPS))


async def test_the_advice_for_a_job_at_its_max_cost_works():
    for budget in (BUDGET, 100 * BUDGET):
        with pytest.raises(NoMoneyError, match=r"pay\.max_price above 0\.002 TBID") as raised:
            await offer_after_redone_work(budget, 2 * GOING)
        assert "budget" not in str(raised.value)
    assert (await offer_after_redone_work(BUDGET, 4 * GOING)).units >= STEPS
    with pytest.raises(NoMoneyError, match=r"larger pay\.budget"):
        await offer_after_redone_work(400 * GOING, 4 * GOING)
