"""Slots of real workers."""

import pytest
import trio

from market.base.errors import TaskError
from market.protocol.arithmetic import INEXACT
from node.blobs.store import BlobStore
from node.worker.calls import Screen, WorkerCall
from node.worker.pool import open_workers
from tests.commands import processes_under

pytestmark = pytest.mark.slow


async def call(worker, folder):
    """The quickest that only a running worker can answer."""
    store = BlobStore(folder / "blobs")
    blob = store.write(b"")
    with pytest.raises(TaskError, match="does not run unknown tasks"):
        await worker.call(
            WorkerCall(kind="unknown", work=blob, action=Screen(output=blob)), store, (), 60
        )


async def test_a_slot_computes_one_call_at_a_time_and_starts_on_demand(tmp_path):
    folder, answers = tmp_path / "workers", []

    async def ask(worker):
        await call(worker, tmp_path)
        answers.append(worker)

    async with open_workers(folder, sandbox=True, devices=["cpu"] * 2) as workers:
        first, second = workers.slots
        assert await second.ready() == await first.ready()
        (busy,) = processes_under(folder)
        busy.suspend()
        async with trio.open_nursery() as nursery:
            with first.bound():
                assert await workers.choose(INEXACT, workers.slots) is second
            nursery.start_soon(ask, first.first)
            await trio.testing.wait_all_tasks_blocked()
            nursery.start_soon(ask, workers.other)
            await ask(second.first)
            assert (answers, len(processes_under(folder))) == ([second.first], 2)
            nursery.cancel_scope.cancel()


async def test_an_idle_worker_is_let_go_and_remembered(tmp_path):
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
        await call(workers.first, tmp_path)
