"""Neither party can hold up a verifier, by sending slowly, until their lease expires."""

import math
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock, patch

import pytest
import trio

from ledger.books import Books
from market.base.blobs import digest_of
from market.base.errors import PeerError
from market.protocol.lease import Worklog
from market.protocol.messages import FRESH_STATE
from market.protocol.task import Recipe, Step, Task
from market.protocol.wire import DELIVER
from node.blobs.job_blobs import JobBlobs
from node.blobs.packing import compressed
from node.blobs.store import BlobStore
from node.runtime.job_computer import JobComputer
from node.verifier.lease import VerifierLeaseDriver
from node.worker.process import Product
from tests.parties import (
    DOMAIN,
    VERIFIER,
    answer,
    make_lease,
    make_spec,
    make_terms,
    named,
    next_order,
)
from tests.verifier.audits import restore

SPEC = make_spec(task_seconds=120)
BLOBS = {digest_of(data): data for data in (str(n).encode() for n in range(400))}
POSTER, MINER = Mock(address="poster"), Mock(address="miner")


class Peers:
    """The poster answers just before each request would time out. The miner answers at once."""

    async def call(self, source, _method, name, seconds):
        await trio.sleep(seconds - 1 if source is POSTER else 0)
        if name.blob not in BLOBS:
            raise PeerError("the blob is not here")
        return compressed(BLOBS[name.blob])


async def at_once(function, *arguments, **options):
    """Stands in for a thread, which the jumping clock would not wait for."""
    return function(*arguments, **options)


@pytest.fixture
def replay(tmp_path, monkeypatch):
    """Gives the seconds that a task's replay takes on the jumping clock."""

    async def replay(task):
        start = trio.current_time()
        await computer.run(worker, task, FRESH_STATE, [POSTER, MINER], "audits")
        return trio.current_time() - start

    monkeypatch.setattr("node.blobs.transfer.blocking", at_once)
    store, posting = BlobStore(tmp_path), SimpleNamespace(spec=SPEC, terms=make_terms())
    computer = JobComputer(JobBlobs(named("job"), posting, store, Peers(), None, AsyncMock()), None)
    blobs = {"output": store.write(b"base"), "state": store.write(b"")}
    product = Product(blobs, {}, secret=named("secret"))
    worker = Mock(call=AsyncMock(return_value=product))
    return replay


async def test_a_poster_cannot_stall_a_replay_over_each_of_many_inputs(replay, autojump_clock):
    assert await replay(Task(units=1, inputs=tuple(BLOBS), parameters={})) < SPEC.quiet_seconds


async def test_a_poster_cannot_stall_a_replay_over_a_recipe_that_its_miner_never_followed(
    replay, autojump_clock
):
    step = Step(parts=tuple(named(("part", n)) for n in range(400)), parameters={})
    recipe = Recipe(target=min(BLOBS), base=digest_of(b"base"), step=step)
    task = Task(units=1, inputs=(recipe.target,), recipes=(recipe,), parameters={})
    assert await replay(task) < 2 * SPEC.quiet_seconds


async def test_a_miner_cannot_drip_an_output_for_ever(tmp_path, autojump_clock):
    """It may name any blob, and meanwhile no replay could fetch that one."""

    async def drip(*_):
        await trio.sleep_forever()

    node = Mock(key=VERIFIER, peers=Mock(verifiers={}), workers=Mock(kinds=[SPEC.kind], memory=1))
    worklog = Worklog(make_lease(), SPEC, DOMAIN)
    state = restore(Books(tmp_path / "books.sqlite"), worklog, posting=Mock(), since=math.inf)
    with patch("node.verifier.lease.Contact"):
        driver = VerifierLeaseDriver(node, Mock(blobs=Mock(fetch=drip)), state, set())
    driver.meet(miner := Mock(address=worklog.lease.bid.miner))
    async with driver.running():
        with trio.fail_after(SPEC.quiet_seconds), pytest.raises(PeerError, match="to fetch"):
            await driver.answer(miner, DELIVER, answer(next_order(worklog)))
