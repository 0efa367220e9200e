"""Whatever a poster does, its miners are paid for their work and keep their bonds."""

import pytest
import trio

from market.base.errors import PeerError, TensorbidError
from market.protocol.lease import LeaseState, Worklog
from node.poster.hiring.auctioneer import Auctioneer
from node.poster.hiring.lease import PosterLeaseDriver
from node.poster.hiring.pool import LeasePool
from node.poster.output.verify import verify_output
from node.poster.records.history import job_summary
from node.runtime.context import NodeContext
from tests.markets import write_job
from tests.waiting import wait_for

pytestmark = pytest.mark.slow
ROUNDS = 6
PHASES = {
    "before hiring": (Auctioneer, "hire", 0, []),
    "having hired and never assigned": (PosterLeaseDriver, "perform", 0, [0, 0]),
    "in the middle": (LeasePool, "perform", 3, [3, 3]),
    "with all the work": (LeasePool, "disband", 0, [ROUNDS, ROUNDS]),
}
"""The call at which the poster vanishes, how many of them it makes first, and what is then owed."""


def vanish_at(monkeypatch, owner, name, calls):
    real, made = getattr(owner, name), []

    async def until_gone(*arguments):
        made.append(name)
        if len(made) > calls:
            raise TensorbidError("vanished")
        return await real(*arguments)

    monkeypatch.setattr(owner, name, until_gone)


def test_a_poster_that_vanishes_in_any_phase_pays_what_it_owes_and_can_come_back(market, tmp_path):
    folders = {}
    for phase, (owner, name, calls, _) in PHASES.items():
        folders[phase] = market.file(write_job(tmp_path / phase, steps=ROUNDS), waits=True)
        with pytest.MonkeyPatch.context() as monkeypatch:
            vanish_at(monkeypatch, owner, name, calls)
            with pytest.raises(TensorbidError, match="vanished"):
                market.run(folders[phase])
        assert job_summary(market.home, folders[phase]).state == "paused"

    wait_for(lambda: not any(each.is_open for f in folders.values() for each in market.leases(f)))
    for phase, folder in folders.items():
        leases = market.leases(folder)
        assert [lease.sound for lease in leases] == PHASES[phase][-1]
        assert all(lease.state is LeaseState.FINISHED for lease in leases)
        assert all(
            market.view.credit(each.bid.wallet) >= each.sound * each.bid.price for each in leases
        )
        if not any(PHASES[phase][-1]):
            folder.cancel_flag.touch()
            summary = market.run(folder)
            assert summary.state == "cancelled"
            # A lease that got no task costs only its closing fee and the rent of its time.
            assert summary.fees == len(leases) * market.poster.network.closing_cost
            assert summary.paid <= sum(each.bid.price for each in leases)
            assert summary.refunded == summary.budget - summary.fees - summary.paid
        else:
            assert market.run(folder).state == "done"
            assert verify_output(tmp_path / phase / "out").rounds == ROUNDS
            assert sum(lease.sound for lease in market.leases(folder)) == 2 * ROUNDS


def test_an_assignment_past_the_reserve_is_refused(market, tmp_path, monkeypatch, caplog):
    make_offer = Auctioneer._make_offer

    async def small_offer(auctioneer, need):
        return (await make_offer(auctioneer, need)).model_copy(update={"units": 2})

    monkeypatch.setattr(Auctioneer, "_make_offer", small_offer)
    monkeypatch.setattr(Worklog, "has_room", lambda *_: True)
    folder = market.file(write_job(tmp_path, shards=1, steps=3))
    market.run(folder)
    assert "past the lease's reserve" in caplog.text
    assert [lease.sound for lease in market.leases(folder)] == [2, 1]


def test_inputs_that_the_poster_withholds_come_from_the_miners(market, tmp_path, monkeypatch):
    store_for, served = NodeContext._store_for, set()

    async def not_for_verifiers(node, caller, name):
        if caller.address in node.network.committee:
            raise PeerError("withheld")
        served.add(caller.address)
        return await store_for(node, caller, name)

    monkeypatch.setattr(NodeContext, "_store_for", not_for_verifiers)
    summary = market.run(market.file(write_job(tmp_path, steps=ROUNDS, coverage=1)))
    assert served == {miner.address for miner in summary.miners}
    assert [(miner.audited, miner.earned > 0) for miner in summary.miners] == [(ROUNDS, True)] * 2


def test_a_job_cancelled_during_its_auction_locks_no_stake(market, tmp_path, monkeypatch):
    collect_bids, folder = Auctioneer._collect_bids, market.file(write_job(tmp_path))

    async def then_cancel(auctioneer, *arguments):
        assert await collect_bids(auctioneer, *arguments)
        folder.cancel_flag.touch()
        await trio.sleep_forever()

    monkeypatch.setattr(Auctioneer, "_collect_bids", then_cancel)
    summary = market.run(folder)
    assert (summary.state, summary.refunded, summary.miners) == ("cancelled", summary.budget, ())
