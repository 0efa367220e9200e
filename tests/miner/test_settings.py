"""What the operator's settings mean, with no node."""

import math
import time
from datetime import datetime
from fractions import Fraction
from types import SimpleNamespace

import pytest

from market.base.errors import InputError
from market.protocol.pricing import default_max_price, loaded_rate, unit_price, worth_claiming
from node.operator import slots
from node.operator.config import NodeFiles
from node.operator.slots import plan_slots
from node.system import cores
from tests.miner.stage import configured
from tests.parties import WALLET, make_spec

HOUR, GIB = 3600, 1 << 30


@pytest.fixture
def berlin(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("hours", "when", "left"),
    [
        ([], "2026-01-05 12:00", math.inf),
        ("22:00-07:00", "2026-01-05 21:59", 0),
        ("22:00-07:00", "2026-01-05 22:00", 9),
        ("22:00-07:00", "2026-01-06 06:30", 0.5),
        ("22:00-07:00", "2026-01-06 07:00", 0),
        ("Mon - Fri 22:00 \u2013 7:00", "2026-01-10 06:00", 1),
        ("mon-fri 22:00-07:00", "2026-01-05 06:00", 0),
        (["mon-fri 18:00-08:00", "sat, sunday"], "2026-01-09 19:00", 53),
        ("fri-mon", "2026-01-12 23:00", 1),
        (["00:00-12:00", "12:00-24:00"], "2026-01-05 09:00", math.inf),
        pytest.param("22:00-07:00", "2026-03-28 22:00", 8, id="the clocks go forward"),
        pytest.param("22:00-07:00", "2026-10-24 22:00", 10, id="the clocks go back"),
    ],
)
def test_hours_are_local_and_run_over_midnight(berlin, hours, when, left):
    now = datetime.fromisoformat(when).timestamp()
    assert configured(hours=hours).working_hours.seconds_left(now) == left * HOUR


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"hours": "10pm-7am"}, 'like "22:00-07:00"'),
        ({"hours": "25:00-07:00"}, "times of day"),
        ({"hours": "09:00-09:00"}, "two different"),
        ({"hours": "mon-fry"}, "'fry' is not a day"),
        ({"limits": {"lease": 6}}, 'like "90s"'),
        ({"limits": {"lease": "6 months"}}, "not a length of time"),
        ({"limits": {"threads": 0}}, "greater than or equal to 1"),
        ({"classes": ["fast"]}, "should be 'exact'"),
        ({"devices": "cpu:sse"}, "cpu:avx2"),
        ({"devices": ["cpu", "cpu:plain"]}, "Keep one"),
        ({"blocked_posters": ["0x12"]}, "40 hex digits"),
        ({"mining": True}, "no mining_script"),
        ({"threads": 2}, r"Move it under \[limits\]"),
        ({"role": "verifier", "wallet": None, "hours": "sat"}, "only a miner has hours"),
    ],
)
def test_a_mistake_is_named_with_its_fix(values, message):
    with pytest.raises(InputError, match=message):
        configured(**values)


@pytest.mark.parametrize("classes", [["native", "portable"], ["native"], ["portable"], ["exact"]])
def test_a_config_that_names_the_classes_of_an_earlier_release_offers_exact(tmp_path, classes):
    path = tmp_path / "node.toml"
    path.write_text(f'version = 1\nwallet = "{WALLET}"\nclasses = {classes}\n')
    assert set(NodeFiles.load(path).config.classes) == {"exact"}


def test_a_quota_on_any_control_group_above_the_node_limits_its_cores(monkeypatch, tmp_path):
    (tmp_path / "slice/node").mkdir(parents=True)
    (tmp_path / "slice/node/cpu.max").write_text("max 100000\n")
    (tmp_path / "own").write_text("1:cpu:/\n0::/slice/node\n")
    monkeypatch.setattr(cores, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(cores, "_OWN_GROUP", tmp_path / "own")
    monkeypatch.setattr(cores.psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(cores.psutil.Process, "cpu_affinity", lambda _: range(16))
    assert cores.count_cores() == 8
    (tmp_path / "slice/cpu.max").write_text("250000 100000\n")
    assert cores.count_cores() == 3


def test_limits_are_read_as_people_write_them():
    config = configured(limits={"lease": "1.5 hours", "drain": "2m", "bandwidth": "2 MB/s"})
    assert (config.limits.lease, config.limits.drain) == (5400, 120)
    assert config.limits.bandwidth == 2_000_000


@pytest.mark.parametrize(
    ("values", "devices", "gibs"),
    [
        ({}, ["cpu"] * 6, 32 / 6),
        ({"limits": {"memory": "9GiB"}}, ["cpu"] * 2, 4.5),
        ({"limits": {"memory": "1GiB"}}, ["cpu"], 1),
        ({"limits": {"memory": "6GiB", "threads": 3}}, ["cpu"], 6),
        ({"limits": {"memory": "6GiB", "workers": 3}}, ["cpu"] * 3, 2),
        ({"limits": {"workers": 1}, "devices": "cpu:avx2"}, ["cpu:avx2"], 32),
        ({"limits": {"threads": 2}, "devices": ["cpu:0", "cpu:1"]}, ["cpu"] * 2, 16),
        ({"devices": "cuda"}, ["cuda:0", "cuda:1"], 16),
        ({"devices": ["cuda:1", "cuda:1"], "limits": {"threads": 4}}, ["cuda:1"], 32),
        ({"devices": ["cpu", "cuda:0"], "limits": {"threads": 3}}, ["cuda:0", *["cpu"] * 3], 8),
        ({"role": "verifier", "wallet": None}, ["cpu"], 32),
        ({"role": "verifier", "wallet": None, "limits": {"threads": 2}}, ["cpu"] * 2, 16),
    ],
)
def test_each_worker_gets_a_slot_and_a_share(monkeypatch, values, devices, gibs):
    monkeypatch.setattr(slots, "count_gpus", lambda: 2)
    monkeypatch.setattr(slots, "count_cores", lambda: 6)
    monkeypatch.setattr(slots.psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    assert plan_slots(configured(**values)) == (devices, int(gibs * GIB))


def test_more_workers_than_the_memory_holds_are_refused():
    with pytest.raises(InputError, match="256 MiB each"):
        plan_slots(configured(limits={"memory": "1GiB", "workers": 4}))


@pytest.mark.parametrize("rate", [0, 1, 999, 10**18 + 1])
def test_load_raises_a_rate_within_the_default_maximum_price(rate):
    rates = [loaded_rate(rate, leases, workers=2) for leases in range(9)]
    assert rates == sorted(rates)
    assert (rates[0], rates[2], rates[-1]) == (rate, rate + rate // 2, 2 * rate)
    assert unit_price(rates[-1], make_spec()) <= default_max_price(rate, make_spec())


def test_a_claim_is_worth_making_at_a_multiple_of_its_gas():
    assert worth_claiming(10**14, 1000 * 10**6, Fraction(1, 100)) == 10 * 10**6
    assert worth_claiming(0, 1000, Fraction(1, 100)) == 1
