"""Slots of real workers."""

import pytest
import trio

from market.base.errors import TaskError
from node.blobs.store import BlobStore
from node.worker import client
from node.worker.calls import Screen, WorkerCall
from node.worker.pool import open_workers
from tests.commands import processes_under
from tests.waiting import wait_for
from tests.worker.harness import ERRANDS, send_on_errand

pytestmark = pytest.mark.slow
WATCH_THREADS = """
import time
from market.compute.program.devices import open_machine
machine, said = open_machine("cpu"), []
while len(said) < {}:
    if said[-1:] != [threads := machine.threads]:
        said.append(threads)
        open(OUT + str(len(said)), "w").close()
    time.sleep(0.01)
"""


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
                assert workers.least_busy() is second
            nursery.start_soon(ask, first.worker)
            await trio.testing.wait_all_tasks_blocked()
            nursery.start_soon(ask, first.worker.fresh)
            await ask(second.worker)
            assert (answers, len(processes_under(folder))) == ([second.worker], 2)
            nursery.cancel_scope.cancel()


async def test_a_call_has_all_the_cores_that_no_other_is_using(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "COMMAND", ERRANDS)
    store, seen = BlobStore(tmp_path / "blobs"), {}

    async def watch(number, changes):
        source = f"OUT = '{tmp_path}/worker-{number}/out/'{WATCH_THREADS.format(changes)}"
        if number:
            source += f"while not os.path.exists('{tmp_path}/worker-0/out/2'): time.sleep(0.01)"
        seen[number] = await send_on_errand(workers.slots[number].worker, store, source)

    async with (
        open_workers(tmp_path, sandbox=True, devices=["cpu"] * 2, threads=5) as workers,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(watch, 0, 3)
        await trio.to_thread.run_sync(wait_for, (tmp_path / "worker-0/out/1").exists)
        await watch(1, 1)
    assert seen == {0: "[5, 3, 5]", 1: "[2]"}


async def test_an_idle_worker_is_let_go_and_remembered(tmp_path):
    folder = tmp_path / "workers"
    async with open_workers(folder, sandbox=True) as workers:
        ready = await workers.first.ready()
        await workers.rest(3600)
        with workers.slots[0].bound():
            await workers.rest(0)
        assert processes_under(folder)
        await workers.rest(0)
        assert await workers.first.ready() == ready
        assert not processes_under(folder)
        await call(workers.first.worker, tmp_path)
