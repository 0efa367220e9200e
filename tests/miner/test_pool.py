"""Slots of real workers."""

import pytest
import trio

from market.arithmetic import INEXACT
from node.store import BlobStore
from node.worker import client
from node.workers import open_workers
from tests.commands import processes_under
from tests.worker.harness import ERRANDS, send_on_errand

pytestmark = pytest.mark.slow
FOREVER = "while True: pass"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "COMMAND", ERRANDS)
    return BlobStore(tmp_path / "blobs")


async def test_a_slot_computes_one_call_at_a_time_and_starts_on_demand(tmp_path, store):
    folder, answers = tmp_path / "workers", []

    async def ask(worker):
        answers.append(await send_on_errand(worker, store, "said = 1"))

    async with open_workers(folder, sandbox=True, devices=["cpu"] * 2) as workers:
        first, second = workers.slots
        assert await second.ready() == await first.ready()
        assert len(processes_under(folder)) == 1
        async with trio.open_nursery() as nursery:
            with first.bound():
                assert await workers.choose(INEXACT, workers.slots) is second
            nursery.start_soon(send_on_errand, first.first, store, FOREVER)
            await trio.testing.wait_all_tasks_blocked()
            nursery.start_soon(ask, workers.other)
            await ask(second.first)
            assert (answers, len(processes_under(folder))) == (["1"], 2)
            nursery.cancel_scope.cancel()


async def test_an_idle_worker_is_let_go_and_remembered(tmp_path, store):
    folder = tmp_path / "workers"
    async with open_workers(folder, sandbox=True) as workers:
        ready, classes = await workers.first.ready(), list(await workers.classes())
        await workers.rest(3600)
        with workers.slots[0].bound():
            await workers.rest(0)
        assert processes_under(folder)
        await workers.rest(0)
        assert (await workers.first.ready(), list(await workers.classes())) == (ready, classes)
        assert not processes_under(folder)
        assert await send_on_errand(workers.first, store, "said = 2") == "2"
