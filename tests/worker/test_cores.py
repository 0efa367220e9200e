from types import SimpleNamespace

import pytest

from node.worker import cores
from node.worker.cores import SpareCores


@pytest.fixture
def host(monkeypatch):
    """It has four cores, and a clock that moves only when the test says."""

    def pass_time(seconds, load):
        host.now, host.spent = host.now + seconds, host.spent + seconds * load

    host = SimpleNamespace(now=0, spent=0, pass_time=pass_time)
    monkeypatch.setattr(cores, "time", SimpleNamespace(monotonic=lambda: host.now))
    monkeypatch.setattr(cores, "_spent_outside", lambda _: host.spent)
    monkeypatch.setattr(cores, "count_cores", lambda: 4)
    monkeypatch.setattr(cores.psutil, "cpu_count", lambda: 4)
    return host


def test_a_call_leaves_other_programs_the_cores_that_they_are_using(host):
    with SpareCores().sharing(1) as share:
        for load, threads in [(0.3, 4), (2, 2), (4, 1), (0, 4)]:
            host.pass_time(1, load)
            assert share() == threads


def test_only_the_load_during_recent_calls_counts(host):
    spare = SpareCores()
    for during, between, pause, threads in [(0, 4, 1, 4), (3, 0, 1, 1), (3, 0, 60, 4)]:
        for _ in range(50):
            with spare.sharing(1):
                host.pass_time(0.02, during)
        host.pass_time(pause, between)
        with spare.sharing(1) as share:
            assert share() == threads
