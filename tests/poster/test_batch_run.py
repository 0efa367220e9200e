"""How a batch job deals out its groups, with a stand-in for the lease pool and a mock clock."""

from collections import Counter
from types import SimpleNamespace

import pytest
import trio
from trio.testing import MockClock

from market.base.errors import TaskError
from market.compute.batch.groups import Outcome, pack_outcomes, unpack_inputs
from market.protocol.lease import LeaseState
from market.protocol.wire import Traffic
from market.settings.network import Tariff
from market.settings.request import Request
from node.poster.batch import run as module
from node.poster.batch.run import BatchRun
from node.poster.hiring.auctioneer import ShortageError
from node.poster.hiring.pool import UnworkableError
from node.poster.records.folder import LeaseCounts, Progress
from node.poster.submit.draft import draft_job
from node.system.home import Home
from node.system.waiting import Signal
from tests.batches import outputs_in, write_batch

CONTENTS = {f"{number:02}": b"%d" % number for number in range(60)}


class FakePool:
    """Each shard takes its own time for an input, or finds no miner if that time is None."""

    def __init__(self, store, seconds):
        self.store, self.seconds, self.done, self.closed = store, seconds, Counter(), {}

    async def perform(self, tasks, _units, _tasks):
        ((shard, task),) = tasks.items()
        if self.seconds[shard] is None:
            raise ShortageError("nobody")
        await trio.sleep(self.seconds[shard] * task.units)
        self.done[shard] += task.units
        inputs = unpack_inputs(self.store.read(task.inputs[0]), task.units)
        output = self.store.write(pack_outcomes([Outcome(0, each) for each in inputs]))
        return {shard: SimpleNamespace(output=output, is_false=lambda closed: shard in closed)}

    async def closed_leases(self):
        return self.closed

    async def staff(self, *_):
        pass

    def start_fresh(self):
        pass


@pytest.fixture
def batch(tmp_path, monkeypatch):
    async def at_once(function, *arguments):
        return function(*arguments)

    def update(**changes):
        tracker.progress = tracker.progress.model_copy(update=changes)

    monkeypatch.setattr(module, "blocking", at_once)
    monkeypatch.setattr(module, "Finished", SimpleNamespace)
    job = Request.load(write_batch(tmp_path, CONTENTS, shards=3)).job
    with draft_job(Home(tmp_path), job) as draft:
        terms, out = SimpleNamespace(shards=3), tmp_path / "out"
        record = SimpleNamespace(spec=draft.spec(Tariff()), terms=terms, out=out)
        tracker = SimpleNamespace(record=record, progress=Progress(), update=update)
        tracker.note_traffic = lambda *_: None
        folder = SimpleNamespace(plan=lambda _: draft.plan, journal=lambda _: [])
        folder.write_journal = folder.append_to_journal = lambda _: None
        blobs = SimpleNamespace(store=draft.store, traffic=Traffic())
        pool = FakePool(draft.store, [1, 1, 1])
        context = SimpleNamespace(folder=folder, blobs=blobs, pool=pool, tracker=tracker)
        context.node = SimpleNamespace(watch=SimpleNamespace(signal=Signal()))
        yield SimpleNamespace(run=BatchRun(context), pool=pool, tracker=tracker, out=out)


def closed(name, state):
    return SimpleNamespace(id=name, state=state, sound=0)


def work(batch):
    trio.run(batch.run.work, clock=MockClock(autojump_threshold=0))
    assert outputs_in(batch.out) == CONTENTS
    assert batch.tracker.progress.inputs_done == len(CONTENTS)
    return batch.tracker.progress.train_seconds


def test_a_slow_miner_holds_up_nobody(batch):
    batch.pool.seconds = [1, 1, 4]
    in_even_shares = 4 * len(CONTENTS) / 3
    assert work(batch) <= in_even_shares / 2
    assert batch.pool.done.total() == len(CONTENTS)


def test_a_shard_that_finds_no_miner_leaves_its_groups_to_the_others(batch):
    batch.pool.seconds = [1, None, 1]
    assert work(batch) <= len(CONTENTS) / 2 + 1


def test_the_job_fails_once_no_shard_has_a_miner(batch):
    batch.pool.seconds = [None] * 3
    with pytest.RaisesGroup(ShortageError):
        work(batch)


def test_false_outputs_leave_the_folder_and_only_their_inputs_are_done_again(batch):
    work(batch)
    false, batch.pool.closed, batch.pool.seconds[0] = (
        batch.pool.done[0],
        {0: closed(0, LeaseState.SLASHED)},
        None,
    )
    assert trio.run(batch.run.drop_false_work)
    assert len(outputs_in(batch.out)) == batch.tracker.progress.inputs_done == len(CONTENTS) - false
    work(batch)
    assert batch.pool.done.total() == len(CONTENTS) + false


def test_a_program_that_no_replay_agrees_with_ends_its_job(batch):
    batch.pool.closed = {name: closed(name, LeaseState.FINISHED) for name in "abcdef"}
    batch.tracker.update(leases=dict.fromkeys("abcdef", LeaseCounts(tasks=1)))
    with pytest.raises(UnworkableError, match="gives the same stdout"):
        work(batch)


def test_an_output_in_another_spelling_is_refused(batch):
    spaced = pack_outcomes([Outcome(0)])[4:] + b" "
    blob = batch.pool.store.write(len(spaced).to_bytes(4) + spaced)
    with pytest.raises(TaskError, match="canonical"):
        trio.run(batch.pool.check, SimpleNamespace(units=1), blob)
