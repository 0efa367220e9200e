"""How a batch job deals out and confirms its groups, with a stand-in market and a mock clock."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import count
from random import Random
from types import SimpleNamespace

import pytest
import trio
from trio.testing import MockClock

from market.base.errors import TaskError
from market.compute.batch.groups import Outcome, pack_outcomes, unpack_inputs
from market.compute.batch.work import ContainerWork
from market.protocol.lease import LeaseState
from market.protocol.wire import Traffic
from market.settings.network import Tariff
from market.settings.request import Request
from node.poster.batch import results, run
from node.poster.batch.output import answer_in
from node.poster.batch.plan import BatchPlan, Finished
from node.poster.hiring.auctioneer import ShortageError
from node.poster.hiring.pool import UnworkableError
from node.poster.records.folder import LeaseCounts, Progress
from node.poster.submit.draft import draft_job
from node.system.home import Home
from node.system.waiting import Signal, ungrouped
from tests.batches import address, closed_lease, contribution, outputs_in, write_batch
from tests.parties import named

CONTENTS = {f"{number:02}": b"%d" % number for number in range(60)}
LIE = b"a lie"


@dataclass(eq=False)
class Miner:
    name: str
    seconds: float = 1
    lies: float = 0
    """The share of its groups in which it fakes one output."""
    wallet: str = ""

    @property
    def bid(self):
        return SimpleNamespace(
            miner=address(self.name), wallet=address(self.wallet or f"{self.name}'s")
        )


class FakePool:
    """It hires the miner with the fewest leases, and slashes one whose lie it replays."""

    def __init__(self, store, miners, seed):
        self.store, self.miners, self.random = store, miners, Random(seed)
        self.recruiter, self.signal = SimpleNamespace(leases={}), Signal()
        self.hired, self.closed, self.done, self.refusals = {}, {}, Counter(), 0
        self.has_room_for_each = True

    async def staff(self, tasks, _units, _tasks, barred):
        def may_work(miner):
            return miner in self.miners and not barred & {*vars(miner.bid).values()}

        leases = self.recruiter.leases
        for shard in tasks:
            held = leases.pop(shard, None)
            if not held or not may_work(held.miner) or held.id in self.closed:
                busy = Counter(each.miner for each in leases.values())
                free = [
                    m
                    for m in self.miners
                    if may_work(m) and (self.has_room_for_each or not busy[m])
                ]
                if not free:
                    raise ShortageError("nobody")
                miner, name = min(free, key=busy.__getitem__), named(len(self.hired))
                held = SimpleNamespace(id=name, miner=miner, lease=miner, units=0, first_lie=None)
                self.hired[name] = held
            leases[shard] = held

    async def perform(self, tasks, units, most, barred):
        ((shard, task),) = tasks.items()
        await self.staff(tasks, units, most, barred)
        held = self.recruiter.leases[shard]
        await trio.sleep(held.miner.seconds * task.units)
        outputs = unpack_inputs(self.store.read(task.inputs[0]), task.units)
        if self.random.random() < held.miner.lies:
            outputs[-1] = LIE
            held.first_lie = held.units if held.first_lie is None else held.first_lie
        held.units += task.units
        self.done[held.miner.name] += task.units
        output = self.store.write(pack_outcomes([Outcome(0, each) for each in outputs]))
        return {shard: contribution(held.id, output, held.units)}

    async def ask_for_replay(self, result):
        await trio.sleep(2)
        held = self.hired[result.delivery.result.message.lease]
        if held.id in self.closed or self.random.random() < self.refusals:
            return False
        if LIE in self.store.read(result.output):
            self.close(held, held.first_lie, LeaseState.SLASHED)
            self.miners = [miner for miner in self.miners if miner is not held.miner]
        return held.id not in self.closed

    def close(self, held, sound, state=LeaseState.FINISHED):
        self.closed[held.id] = closed_lease(held.id, sound, state)
        self.signal.notify()

    def open_leases(self):
        return list(self.recruiter.leases)

    async def closed_leases(self):
        return self.closed

    def start_fresh(self):
        pass


class Job:
    """A job that can be stopped and resumed. It stands in for its own tracker."""

    def __init__(self, draft, out, confirm, miners, seed=0):
        self.pool, self.out, self.journal = FakePool(draft.store, miners, seed), out, []
        self.plan, self.progress = draft.plan.model_copy(update={"confirm": confirm}), Progress()
        self.record = SimpleNamespace(spec=draft.spec(Tariff()), terms=SimpleNamespace(shards=3))
        self.record.out = out
        self.resume()

    def resume(self):
        folder = SimpleNamespace(plan=lambda _: self.plan, journal=lambda _: self.journal)
        folder.append_to_journal = self.journal.append
        folder.write_journal = partial(self.journal.__setitem__, slice(None))
        blobs = SimpleNamespace(store=self.pool.store, traffic=Traffic(), posting=None)
        node = SimpleNamespace(watch=self.pool, has_passed=self.pool.ask_for_replay)
        context = SimpleNamespace(
            folder=folder, blobs=blobs, pool=self.pool, tracker=self, node=node
        )
        self.run = run.BatchRun(context)

    def update(self, **changes):
        self.progress = self.progress.model_copy(update=changes)

    def note_traffic(self, *_):
        pass

    def work(self, seconds=10**6):
        async def main():
            with trio.move_on_after(seconds), ungrouped():
                await self.run.work()

        trio.run(main, clock=MockClock(autojump_threshold=0))

    def finish(self):
        self.work()
        assert self.run.is_complete
        assert outputs_in(self.out) == CONTENTS
        assert self.progress.inputs_done == len(CONTENTS)
        return self.progress.train_seconds


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    folder = tmp_path_factory.mktemp("draft")
    with draft_job(Home(folder), Request.load(write_batch(folder, CONTENTS, shards=3)).job) as made:
        yield made


@pytest.fixture
def make_job(draft, tmp_path, monkeypatch):
    async def at_once(function, *arguments):
        await trio.lowlevel.checkpoint()
        return function(*arguments)

    def write_quickly(path, data):
        assert data != LIE, "a false output reached the folder"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    monkeypatch.setattr(run, "blocking", at_once)
    monkeypatch.setattr(results, "blocking", at_once)
    monkeypatch.setattr(run, "ReplayWatcher", lambda node, _: node)
    monkeypatch.setattr("node.poster.batch.output.write_file", write_quickly)
    numbers = count()
    return lambda *arguments: Job(draft, tmp_path / str(next(numbers)), *arguments)


def three_miners(**first):
    return [Miner("a", **first), Miner("b"), Miner("c")]


@pytest.mark.parametrize(("confirm", "runs"), [("sample", 1), ("replay", 1), ("miner", 2)])
def test_a_slow_miner_holds_up_nobody(make_job, confirm, runs):
    job = make_job(confirm, three_miners(seconds=4))
    in_even_shares = 4 * runs * len(CONTENTS) / 3
    assert job.finish() <= in_even_shares / 2
    assert (job.pool.done.total(), len(job.pool.hired)) == (runs * len(CONTENTS), 3)


def test_a_shard_that_finds_no_miner_leaves_its_groups_to_the_others(make_job):
    job = make_job("sample", three_miners()[:2])
    job.pool.has_room_for_each = False
    assert job.finish() <= len(CONTENTS) / 2 + 1


def test_the_job_fails_once_no_shard_has_a_miner(make_job):
    with pytest.raises(ShortageError, match="nobody"):
        make_job("sample", []).work()


@pytest.mark.parametrize("names", ["a", "abc"])
def test_a_job_with_one_owner_on_every_shard_fails_before_it_has_spent_much(make_job, names):
    job = make_job("miner", [Miner(name, wallet="shared") for name in names])
    with pytest.raises(ShortageError, match=r'No second miner .* audit\.confirm = "replay"'):
        job.work()
    assert (outputs_in(job.out), job.pool.done.total() <= 2 * 3) == ({}, True)


def test_a_shard_changes_its_miner_if_all_shards_have_one_owner(make_job):
    job = make_job("miner", [*(Miner(name, wallet="shared") for name in "abc"), Miner("d")])
    job.finish()
    assert (job.pool.done["d"], len(job.pool.hired)) == (len(CONTENTS), 4)


def test_a_fast_miner_runs_only_a_little_ahead_of_its_confirmations(make_job):
    job = make_job("miner", three_miners(seconds=0.001))
    job.work(seconds=0.9)
    assert 0 < len(job.journal) <= 2 * 3 + 2 < len(job.plan.groups)


@pytest.mark.parametrize(("confirm", "runs"), [("sample", 1), ("replay", 1), ("miner", 2)])
def test_outputs_leave_the_folder_with_their_lease_and_only_its_runs_are_done_again(
    make_job, confirm, runs
):
    job = make_job(confirm, three_miners())
    job.finish()
    false = job.pool.done["a"]
    job.pool.close(job.pool.hired[named(0)], 0, LeaseState.SLASHED)
    job.pool.miners.pop(0)
    assert trio.run(job.run.drop_false_work)
    assert len(outputs_in(job.out)) == job.progress.inputs_done == len(CONTENTS) - false
    job.finish()
    assert job.pool.done.total() == runs * len(CONTENTS) + false


@pytest.mark.parametrize("seed", range(12))
def test_no_lie_reaches_the_folder_through_pauses_refusals_and_unpaid_leases(make_job, seed):
    random = Random(seed)
    miners = [Miner(name, seconds=random.uniform(0.2, 3)) for name in "abc"]
    miners.insert(0, Miner("liar", seconds=0.5, lies=random.choice((0.1, 0.5, 1))))
    job = make_job(("miner", "miner", "replay")[seed % 3], miners, seed)
    job.pool.refusals = 0.15 * (job.plan.confirm == "miner")
    for _ in range(3):
        job.work(seconds=random.uniform(3, 12))
        for held in job.pool.hired.values():
            is_judged = job.plan.confirm == "replay" and held.first_lie is not None
            sound = held.first_lie if is_judged else held.units
            if held.id not in job.pool.closed:
                job.pool.close(held, random.choice((sound, sound, random.randint(0, sound))))
        job.resume()
    job.finish()


def test_a_disagreement_costs_the_liar_its_lease_and_the_job_no_third_run(make_job):
    job = make_job("miner", [*three_miners(lies=1), Miner("d")])
    job.finish()
    assert [each.state for each in job.pool.closed.values()] == [LeaseState.SLASHED]
    assert any(line.is_replayed for line in job.journal)


def test_a_group_that_no_replay_settles_ends_its_job(make_job):
    job = make_job("miner", [Miner("a", lies=1), Miner("b")])
    job.pool.refusals = 1
    with pytest.raises(UnworkableError, match="keep disagreeing"):
        job.work()
    assert outputs_in(job.out) == {}


def test_a_replay_that_is_not_heard_of_counts_once_its_lease_is_paid(make_job):
    job = make_job("replay", three_miners())
    job.pool.refusals = 1
    job.work()
    assert (job.run.is_complete, outputs_in(job.out)) == (False, {})
    for held in job.pool.hired.values():
        job.pool.close(held, held.units)
    assert not trio.run(job.run.drop_false_work)
    assert (job.run.is_complete, outputs_in(job.out)) == (True, CONTENTS)


def test_a_job_of_the_first_release_goes_on_with_samples_alone(make_job):
    job = make_job("sample", three_miners())
    job.work(seconds=10)
    stored = job.plan.model_copy(update={"version": 1}).encode()
    assert b"confirm" not in stored
    job.plan = BatchPlan.decode(stored)
    lines = [Finished(version=1, group=e.group, contribution=e.contribution) for e in job.journal]
    job.journal[:] = lines
    job.resume()
    job.finish()
    assert (len(lines) > 3, job.pool.done.total()) == (True, len(CONTENTS))


def test_a_program_that_no_replay_agrees_with_ends_its_job(make_job):
    job = make_job("sample", three_miners())
    job.pool.closed = {name: closed_lease(name) for name in "abcdef"}
    job.update(leases=dict.fromkeys("abcdef", LeaseCounts(tasks=1)))
    with pytest.raises(UnworkableError, match="gives the same stdout"):
        job.work()


def test_containers_may_differ_in_stderr_alone():
    work = ContainerWork.model_construct(output=100)
    outcomes = (
        Outcome(0, b"a", b"1 s"),
        Outcome(0, b"a", b"2 s"),
        Outcome(1, b"a"),
        Outcome(0, b"b"),
    )
    first, same, *others = (answer_in(pack_outcomes([each]), work, 1) for each in outcomes)
    assert first == same not in others


def test_an_output_in_another_spelling_is_refused(make_job):
    pool = make_job("sample", []).pool
    spaced = pack_outcomes([Outcome(0)])[4:] + b" "
    blob = pool.store.write(len(spaced).to_bytes(4) + spaced)
    with pytest.raises(TaskError, match="canonical"):
        trio.run(pool.check, SimpleNamespace(units=1), blob)
