"""Each of the operator's controls, by its effect on bids and leases."""

import logging
import time
from contextlib import aclosing
from datetime import datetime
from functools import partial
from unittest.mock import Mock

import pytest
import trio

from market.base.errors import WorkerError
from market.protocol.arithmetic import EXACT, class_digest
from market.protocol.lease import Worklog
from market.protocol.messages import new_salt
from node.miner.lease import MinerLeaseDriver
from node.service import _drain
from node.worker.calls import Ready
from node.worker.pool import RETRY_SECONDS
from tests.miner.stage import SPEED, staged
from tests.parties import DOMAIN, POSTER, STRANGER, VERIFIER, make_lease, make_spec

GOING_PRICE = 10**15


@pytest.fixture(autouse=True)
def noon(monkeypatch):
    now = datetime.fromisoformat("2026-01-05 12:00").timestamp()
    monkeypatch.setattr(time, "time", lambda: now)


@pytest.mark.parametrize(
    ("allows", "refuses", "reason"),
    [
        ({"min_rate": "2"}, {"min_rate": "2.1"}, "min_rate"),
        ({"blocked_posters": STRANGER.address}, {"blocked_posters": POSTER.address}, "blocked"),
        ({"trusted_verifiers": VERIFIER.address}, {"trusted_verifiers": []}, "trusted_verifiers"),
        ({"limits": {"lease": "11m"}}, {"limits": {"lease": "10m"}}, "limits.lease"),
        ({"hours": "11:00-13:00"}, {"hours": "22:00-07:00"}, "outside this node's working hours"),
        ({"hours": "11:00-12:11"}, {"hours": "11:00-12:10"}, "would not end within"),
    ],
)
async def test_a_setting_decides_whether_it_bids(caplog, allows, refuses, reason):
    caplog.set_level(logging.INFO)
    async with staged(**allows) as stage:
        assert await stage.offer(units=600)
    async with staged(**refuses) as stage:
        job = new_salt()
        assert [await stage.offer(job, units=600) for _ in range(3)] == [None] * 3
    assert caplog.text.count(reason) == 1


async def test_by_default_it_trusts_the_networks_verifiers_alone():
    async with staged() as stage:
        assert not await stage.offer(committee=(VERIFIER.address, STRANGER.address), threshold=2)


async def test_auctions_that_run_at_once_cannot_take_it_past_its_jobs():
    async with staged(limits={"jobs": 2}) as stage, trio.open_nursery() as nursery:
        for _ in range(6):
            nursery.start_soon(stage.offer)
    assert len(stage.bids) == 2


@pytest.mark.parametrize("settings", [{"limits": {"jobs": 1}}, {"stake": 199}])
@pytest.mark.parametrize("ending", ["lost", "cancelled", "lapsed"])
async def test_a_bid_counts_until_it_cannot_be_won(settings, ending, autojump_clock):
    async with staged(**settings) as stage:
        bid = await stage.offer()
        assert not await stage.offer()
        if ending == "lost":
            stage.hire(bid, miner=STRANGER.address)
        stage.closed.update([bid.job] * (ending == "cancelled"))
        await trio.sleep(71 * (ending == "lapsed"))
        assert await stage.offer()


async def test_a_job_that_never_hires_cannot_keep_a_miner_off_the_market(autojump_clock):
    async with staged(limits={"jobs": 1}) as stage:
        assert not await stage.offer(budget=0)
        job = new_salt()
        for _ in range(3):
            assert await stage.offer(job)
            await trio.sleep(30)
        assert await stage.offer()


async def test_a_lease_that_brings_no_work_stops_counting(autojump_clock):
    async with staged(limits={"jobs": 1}) as stage:
        idle = admit(stage)
        stage.hire(idle.worklog.lease.bid)
        assert not await stage.offer()
        await trio.sleep(241)
        assert (await stage.offer()).price == GOING_PRICE
        assert not admit(stage).is_leaving
        stage.miner._leave_unless_room(idle)
        assert idle.is_leaving


async def test_a_full_miner_takes_more_shards_of_its_job_at_the_same_price():
    async with staged(limits={"jobs": 1}) as stage:
        first = await stage.offer()
        stage.hire(first)
        assert not await stage.offer()
        assert (await stage.offer(first.job)).price == first.price == GOING_PRICE


async def test_its_price_follows_the_load_of_other_posters():
    async with staged() as stage:
        lease, other = stage.hire(await stage.offer()), {"poster": STRANGER.address}
        assert (await stage.offer()).price == GOING_PRICE
        assert (await stage.offer(**other)).price == 1.5 * GOING_PRICE
        assert not await stage.offer(max_price=GOING_PRICE, **other)
        del stage.node.watch.open_leases[lease.id]
        assert await stage.offer(max_price=GOING_PRICE, **other)


async def test_leases_spread_over_the_devices_that_fit_their_job():
    async with staged(devices=("cuda:0", "cuda:1", "cpu")) as stage:
        first, second, cpu = stage.node.workers.slots
        with first.bound():
            assert (await stage.offer()).arithmetic == class_digest(EXACT)
        assert [slot.worker.wake.call_count for slot in (first, second, cpu)] == [0, 1, 0]
        assert (await stage.offer(spec={"device": "cpu"})).arithmetic == class_digest(EXACT)
        assert cpu.worker.wake.call_count == 1
        assert not await stage.offer(spec={"device": "tpu"})
        assert not await stage.offer(spec={"memory": 2 << 30})


async def test_it_claims_the_speed_that_a_new_lease_would_get():
    async with staged(devices=("cpu", "cpu", "cuda:0")) as stage:
        first, _, gpu = stage.node.workers.slots
        listing = partial(stage.miner._lister._listing, 60)
        with gpu.bound():
            assert (await stage.offer()).speed == (await listing()).speed == SPEED
            with first.bound():
                assert (await stage.offer()).speed == (await listing()).speed == SPEED // 2


async def test_a_gpu_offers_no_more_memory_than_it_has():
    async with staged(devices=("cuda:0",)) as stage:
        ready = Ready(arithmetic=EXACT, speed=100 * SPEED, gpu_memory=1 << 29)
        stage.node.workers.first.worker.ready.return_value = ready
        listing = await stage.miner._lister._listing(60)
        assert (listing.device, listing.memory, listing.speed) == ("cuda:0", 1 << 29, 100 * SPEED)
        assert await stage.offer(spec={"memory": 1 << 29})
        assert not await stage.offer(spec={"memory": 1 << 30})


async def test_a_device_that_fails_the_vectors_never_bids_and_the_others_do(autojump_clock):
    async with staged(devices=("cuda:0", "cpu")) as stage:
        workers, (gpu, cpu) = stage.node.workers, stage.node.workers.slots
        gpu.worker.ready.side_effect = WorkerError("its products are wrong")
        assert not await stage.offer(spec={"device": "cuda"})
        assert await stage.offer()
        assert (await stage.miner._lister._listing(60)).devices == ("cpu",)
        assert workers.trouble == "Nothing can run on cuda:0. its products are wrong"
        assert (gpu.worker.ready.call_count, gpu.worker.wake.call_count) == (1, 0)
        cpu.worker.ready.side_effect, gpu.worker.ready.side_effect = WorkerError("so"), None
        assert not await stage.offer()
        await trio.sleep(RETRY_SECONDS)
        assert await stage.offer(spec={"device": "cuda"})


def admit(stage):
    lease = make_lease(job=new_salt())
    computer = Mock(blobs=Mock(job=lease.bid.job))
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("node.miner.lease.Contact", Mock())
        patched.setattr(stage.node, "committee", lambda _: [])
        worklog = Worklog(lease, make_spec(), DOMAIN)
        driver = MinerLeaseDriver(stage.node, computer, worklog, {}, Mock(), Mock(), Mock())
    stage.miner._admit(driver)
    return driver


async def test_a_lease_on_a_bid_that_seemed_lost_is_left_if_there_is_no_room():
    async with staged(limits={"jobs": 1}) as stage:
        assert [admit(stage).is_leaving for _ in range(2)] == [False, True]


@pytest.mark.parametrize("settings", [{"limits": {"lease": "1m"}}, {"hours": "11:00-12:01"}])
async def test_a_lease_that_outruns_its_estimate_is_left(settings, monkeypatch, autojump_clock):
    noon = time.time()
    monkeypatch.setattr(time, "time", lambda: noon + trio.current_time())
    async with staged(**settings) as stage, trio.open_nursery() as nursery:
        driver = admit(stage)
        nursery.start_soon(stage.miner._keep_adjusting)
        await trio.sleep(59)
        assert not driver.is_leaving
        await trio.sleep(4)
        assert driver.is_leaving
        nursery.cancel_scope.cancel()


async def test_its_listing_follows_its_load_and_ends_with_its_hours(monkeypatch, autojump_clock):
    async def call(_verifier, _method, signed):
        listed.append((signed.message.rate, signed.message.expiry - noon))

    noon, listed = time.time(), []
    monkeypatch.setattr(time, "time", lambda: noon + trio.current_time())
    async with staged(hours="11:00-12:02") as stage, trio.open_nursery() as nursery:
        stage.node.peers.call = call
        nursery.start_soon(stage.miner._keep_adjusting)
        nursery.start_soon(stage.miner._lister._keep_renewing, VERIFIER)
        await trio.sleep(1)
        stage.hire(make_lease().bid)
        await trio.sleep(400)
        nursery.cancel_scope.cancel()
    assert listed == [(10**18, 120), (15 * 10**17, 120)]


@pytest.mark.parametrize(("second_signal", "seconds"), [(1, 1), (500, 120)])
async def test_leaving_ends_at_a_second_signal_or_its_deadline(
    second_signal, seconds, autojump_clock
):
    async def signals():
        await trio.sleep(second_signal)
        yield

    async with staged() as stage, aclosing(signals()) as received:
        stage.node.peers.connected_verifiers = 1
        admit(stage)
        await _drain(stage.miner, 120, received)
        assert trio.current_time() == seconds
        assert not await stage.offer()


async def test_it_does_not_wait_to_leave_if_the_verifiers_have_gone(autojump_clock):
    async with staged() as stage:
        stage.node.peers.connected_verifiers = 0
        admit(stage)
        await stage.miner.drain()
    assert trio.current_time() == 0
