"""These tests show what a job's own limits may and may not do to the work on it."""

from types import SimpleNamespace

import pytest
import trio

from market.base.errors import TaskError, WorkerError
from market.protocol.messages import FRESH_STATE
from node.blobs.job_blobs import JobBlobs
from node.blobs.store import BlobStore
from node.runtime.job_computer import JobComputer
from node.worker.process import Product
from tests.parties import make_spec, make_task, make_terms, named


class SlowWorker:
    """This worker needs 70 s for a task."""

    async def call(self, _call, store, _inputs, seconds, _message):
        await trio.sleep(min(seconds, 70))
        if seconds < 70:
            raise WorkerError(f"the worker took over {seconds:g} s")
        blobs = {"output": store.write(b"output"), "state": store.write(b"")}
        return Product(blobs, {}, secret=named("secret"))


def computer_in(folder, **spec):
    posting = SimpleNamespace(spec=make_spec(**spec), terms=make_terms())
    return JobComputer(JobBlobs(named("job"), posting, BlobStore(folder), *[None] * 3), None)


async def test_a_task_time_that_is_too_short_cannot_stop_a_replay(tmp_path, autojump_clock):
    computer = computer_in(tmp_path, task_seconds=5)
    for seconds in (20, 40):
        with pytest.raises(WorkerError, match=f"over {seconds} s"):
            await computer.run(SlowWorker(), make_task(), FRESH_STATE, (), "audits")
    output, *_ = await computer.run(SlowWorker(), make_task(), FRESH_STATE, (), "audits")
    assert computer.blobs.store.read(output) == b"output"
    with pytest.raises(WorkerError, match="over 20 s"):
        await computer.run(SlowWorker(), make_task(), FRESH_STATE, (), "data")


async def test_an_input_that_a_verifier_would_not_fetch_is_refused_though_it_is_here(tmp_path):
    computer = computer_in(tmp_path, max_blob_bytes=9)
    task = make_task().model_copy(update={"inputs": (computer.blobs.store.write(bytes(10)),)})
    with pytest.raises(TaskError, match="input of the task is over the job's limit"):
        await computer.run(SlowWorker(), task, FRESH_STATE, (), "data")
