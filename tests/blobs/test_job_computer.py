"""No task that a miner could compute is beyond its verifier's own bookkeeping."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from market.base.blobs import digest_of
from market.base.errors import OutOfMemoryError
from market.protocol.messages import FRESH_STATE
from market.protocol.task import Recipe, Step, Task
from node.blobs.job_blobs import JobBlobs
from node.blobs.store import BlobStore
from node.runtime.job_computer import JobComputer
from node.worker.calls import Derive
from node.worker.process import Product
from tests.parties import make_spec, make_terms, named


class Worker:
    """This derives a blob by appending a step's letter. It can be too small for shortcuts."""

    has_room = True

    async def call(self, call, store, _blobs, *_):
        if isinstance(action := call.action, Derive):
            name = bytes([action.steps[0].parameters["letter"]])
            return Product({"target": store.write(store.read(action.base) + name)}, {})
        if action.takes_shortcuts and not self.has_room:
            raise OutOfMemoryError("no room")
        output = store.write(b"".join(map(store.read, action.task.inputs)))
        return Product({"output": output, "state": output}, {}, secret=named("secret"))


@pytest.fixture
def computer(tmp_path):
    posting = SimpleNamespace(spec=make_spec(), terms=make_terms())
    blobs = JobBlobs(named("job"), posting, BlobStore(tmp_path), None, None, AsyncMock())
    return JobComputer(blobs, Worker())


async def test_a_tasks_derived_inputs_do_not_evict_each_other(computer):
    base, names = computer.blobs.store.write(b"+"), "abcdef"
    recipes = tuple(
        Recipe(
            target=digest_of(b"+" + name.encode()),
            base=base,
            step=Step(parts=(base,), parameters={"letter": ord(name)}),
        )
        for name in names
    )
    task = Task(units=1, inputs=tuple(r.target for r in recipes), parameters={})
    computer.blobs.learn(recipes)
    computed = await computer.run(Worker(), task, FRESH_STATE, [], "audits")
    assert computed.output == digest_of(b"+a+b+c+d+e+f")


async def test_calls_are_replayed_one_by_one_once_a_batch_of_them_has_not_fitted(computer):
    worker, log = Worker(), computer.blobs.store.write(b"calls")
    worker.has_room, task = False, Task(units=1, inputs=(log,), parameters={})
    with pytest.raises(OutOfMemoryError):
        await computer.run(worker, task, FRESH_STATE, [], "audits")
    assert (await computer.run(worker, task, FRESH_STATE, [], "audits")).output == log
