"""What a rig claims, and the `[rig]` table."""

from unittest.mock import AsyncMock

import pytest

from market.base.errors import InputError
from market.protocol.arithmetic import EXACT, class_digest
from market.protocol.rigs import Pace, Split, in_parts, listed_speed
from node.operator.slots import plan_slots
from node.worker.calls import Formed, Launch
from node.worker.pool import Slot, Workers
from node.worker.rig.client import Rig
from node.worker.rig.settings import RigSettings
from tests.miner.stage import SPEED, configured, staged

HEAVY = {"part_effort": 10**9, "common_effort": 10**6, "size": 1000, "is_optional": False}


def split(parts, **changes):
    return Split(**HEAVY | {"parts": parts, "whole_effort": parts * 10**9 + 10**6} | changes)


def formed_rig(ranks):
    launch = Launch(folder="", device="cpu", threads=1, sandbox=True, memory=1 << 30)
    rig, pace = Rig(launch, RigSettings(ranks=ranks)), Pace(ranks=ranks, speed=SPEED)
    rig.wake = AsyncMock(return_value=Formed(arithmetic=EXACT, speed=SPEED, pace=pace))
    return Workers([Slot("cpu", rig)])


@pytest.mark.parametrize(
    ("ranks", "shared", "gain", "arithmetic"),
    [
        (3, None, 1, EXACT),
        (3, split(6), 3, EXACT),
        (3, split(4), 2, EXACT),
        (3, split(2), 2, EXACT),
        (3, split(6, size=10**9), 1, EXACT),
        (3, split(6, is_optional=True), 3, in_parts(EXACT)),
        (3, split(6, is_optional=True, size=10**9), 1, EXACT),
        (1, split(6, is_optional=True), 1, EXACT),
    ],
)
async def test_a_bid_claims_only_the_speed_that_the_job_allows(ranks, shared, gain, arithmetic):
    async with staged() as stage:
        if ranks > 1:
            stage.node.workers = formed_rig(ranks)
        bid = await stage.offer(spec={"split": shared})
    assert bid.arithmetic == class_digest(arithmetic)
    assert max(1, 0.85 * gain) <= bid.speed / SPEED <= gain
    assert listed_speed(ranks * SPEED, ranks, shared) == bid.speed


async def test_a_rig_whose_parts_failed_the_probe_bids_for_whole_batches():
    async with staged() as stage:
        stage.node.workers, job = formed_rig(2), "0x" + "11" * 32
        stage.miner.bidder.unreproduced.append((job, class_digest(in_parts(EXACT))))
        bid = await stage.offer(job, spec={"split": split(2, is_optional=True)})
    assert (bid.arithmetic, bid.speed) == (class_digest(EXACT), SPEED)


def test_a_rig_is_one_slot_whose_ranks_here_share_the_memory():
    rig = {"ranks": 4, "hosts": {"me@box": "2"}, "address": "10.0.0.1"}
    assert plan_slots(configured(rig=rig, limits={"memory": "8GiB"})) == (["cpu"], 2 << 30)


@pytest.mark.parametrize(
    ("values", "fix"),
    [
        ({"rig": {"ranks": 1}}, "from 2 to 32"),
        ({"rig": {"ranks": 10**12}}, "from 1 to 32"),
        ({"rig": {"ranks": ["cpu", "cuda:0"], "backend": "nccl"}}, "a GPU for every rank"),
        ({"rig": {"ranks": ["cuda:0", "cuda:0"]}}, "its own"),
        ({"rig": {"ranks": "cuda"}}, "cuda:0"),
        ({"rig": {"ranks": 2, "backend": "nccl"}}, "Remove backend"),
        ({"rig": {"ranks": 1, "hosts": {"box": 1}}}, "address ="),
        ({"rig": {"ranks": 1, "hosts": {"box": 1}, "address": "box"}}, "not an IP address"),
        ({"rig": {"ranks": 1, "hosts": {"-oProxyCommand=x": 1}, "address": "::1"}}, "hosts"),
        ({"rig": {"rank": 2}}, "Did you mean 'ranks'"),
        ({"rig": {"ranks": 2}, "limits": {"threads": 2}}, "Remove devices and limits.threads"),
        ({"rig": {"ranks": 2}, "limits": {"workers": 2}}, "Remove limits.workers"),
        ({"rig": {"ranks": 2}, "role": "verifier", "wallet": None}, "only a miner has rig"),
    ],
)
def test_a_mistake_in_the_table_is_named(values, fix):
    with pytest.raises(InputError, match=fix):
        configured(**values)
