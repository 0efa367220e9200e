"""Honest miners are paid, and are not blamed, whatever their verifier or their poster suffers."""

import json
import shutil
import threading
from contextlib import contextmanager

import pytest

from market.base.errors import TensorbidError
from market.protocol.lease import LeaseState
from node.operator.config import NodeFiles
from node.poster.records.history import job_summary
from node.poster.scheduler import Draft
from node.runtime.context import NodeContext
from node.testnet.genesis import Size
from tests.batches import ECHO, write_batch
from tests.markets import SHORT_TASK_SECONDS, open_market, write_job
from tests.parties import STRANGER
from tests.scripted import FULL_DISK

pytestmark = pytest.mark.slow
VERIFIER = "verifier-1"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """The `market` fixture uses this market here, since two of its miners must be scripted."""
    with open_market(tmp_path_factory.mktemp("owed"), Size(miners=2, cheaters=2)) as market:
        yield market


def data_of(market, name):
    return NodeFiles.load(market.testnet.files.config(name)).data


def only(market, job, name):
    job.write_text(f'{job.read_text()}[miners]\nonly = "{market.member(name).address}"\n')
    return job


def vouched(market, lease, name="miner-1"):
    vouchers = market.node(name).books.vouchers(lease.id, final=False).values()
    return max((each.message.earned for each in vouchers), default=0)


@contextmanager
def edited(market, name, path, old, new):
    """Runs a node with one of its settings changed."""
    before = path.read_text()
    assert old in before
    market.kill(name)
    path.write_text(before.replace(old, new))
    try:
        market.start(name)
        yield
    finally:
        market.kill(name)
        path.write_text(before)


def with_spec(monkeypatch, **lies):
    spec = Draft.spec
    monkeypatch.setattr(Draft, "spec", lambda *given: spec(*given).model_copy(update=lies))


def pause_at(market, folder, rounds):
    pause = threading.Event()
    with pytest.raises(TensorbidError, match="Stopped"):
        market.run(folder, at_round=rounds, act=lambda _: pause.set(), pause=pause)
    (lease,) = market.leases(folder)
    return lease


@pytest.mark.parametrize("has_backup", [False, True], ids=["lost", "restored"])
def test_a_verifier_that_loses_its_books_in_mid_job_catches_up(
    market, tmp_path, caplog, has_backup
):
    data, backup, steps, done = data_of(market, VERIFIER), tmp_path / "backup", 300, []
    begun = set()

    def meddle(summary):
        if has_backup and summary.rounds_done >= 1 and not backup.exists():
            market.kill(VERIFIER)
            shutil.copytree(data, backup, ignore=shutil.ignore_patterns("workers"))
            market.start(VERIFIER)
        elif summary.rounds_done >= 120 and not done:
            done.append(summary.rounds_done)
            # On a busy machine, the stop for the backup may already have ended a lease.
            begun.update(each.id for each in market.poster.books.leases_of_job(summary.job))
            market.kill(VERIFIER)
            shutil.rmtree(data)
            if has_backup:
                backup.rename(data)
            market.start(VERIFIER)

    folder = market.file(write_job(tmp_path, shards=1, steps=steps))
    summary = market.run(folder, watch=meddle)
    leases = market.leases(folder)
    assert (summary.state, 120 <= done[0] < steps) == ("done", True)
    assert sum(lease.sound for lease in leases if lease.id in begun) >= done[0]
    assert sum(lease.sound for lease in leases) >= steps
    market.assert_paid(summary.paid, leases)
    assert "Going back" not in caplog.text


def test_a_verifier_with_no_books_waits_for_the_miner_before_it_closes_a_lease(market, tmp_path):
    job = only(market, write_job(tmp_path, shards=1, steps=2000), "miner-1")
    folder = market.file(job, waits=True)
    lease = pause_at(market, folder, 20)
    miner = market.member("miner-1").process.find()
    miner.suspend()
    owed = vouched(market, lease)
    market.kill(VERIFIER)
    shutil.rmtree(data_of(market, VERIFIER))
    market.start(VERIFIER)
    # The poster asks for the lease to end while the miner is away for longer than a task.
    away = threading.Timer(3 * SHORT_TASK_SECONDS, miner.resume)
    away.start()
    folder.cancel_flag.touch()
    summary = market.run(folder)
    away.join()
    assert summary.paid >= owed * lease.bid.price > 0


def test_a_miner_whose_file_names_another_verifier_finds_its_own_and_is_paid(market, tmp_path):
    folder = market.file(only(market, write_job(tmp_path, shards=1, steps=2000), "miner-1"))
    lease = pause_at(market, folder, 20)
    owed, network = vouched(market, lease), market.testnet.files.network
    with edited(market, "miner-1", network, market.member(VERIFIER).address, STRANGER.address):
        market.testnet.wait_until_ready()
        folder.cancel_flag.touch()
        assert market.run(folder).state == "cancelled"
    assert market.view.paid_units(lease.id) >= owed > 0


def test_a_miner_stops_for_a_verifier_that_says_passed_and_shows_no_voucher(market, tmp_path):
    job = write_job(tmp_path, shards=1, steps=25)
    folder = market.file(job, verifier="hides_its_vouchers", waits=True)
    market.run(folder)
    assert [lease.sound for lease in market.leases(folder)] == [17, 8]


def test_a_poster_learns_nothing_of_an_output_that_is_over_its_own_limit(
    market, tmp_path, monkeypatch
):
    async def noting(node, caller, name):
        if not (folder.blobs / name.blob).exists():
            learnt.append(name.blob)
        return await store_for(node, caller, name)

    job = write_batch(tmp_path, {"a": b"a"}, shards=1)
    # It writes 50,000 bytes, however few it read.
    write = "(drop (call $write"
    long = ECHO.replace(write, f"(i32.store (i32.const 4) (i32.const 50000)) {write}")
    job.with_name("echo.wat").write_text(long)
    with_spec(monkeypatch, max_blob_bytes=10_000)
    store_for, learnt = NodeContext._store_for, []
    monkeypatch.setattr(NodeContext, "_store_for", noting)
    folder = market.file(job, waits=True)

    def stop_if_learnt(_summary):
        if learnt:
            folder.cancel_flag.touch()

    summary = market.run(folder, watch=stop_if_learnt)
    assert not learnt
    # Its miners get the rent of their time, and no unit's price.
    assert (summary.state, {lease.sound for lease in market.leases(folder)}) == ("failed", {0})
    assert "output is over the job's limit" in summary.error


def test_a_miner_signs_no_task_that_its_verifier_lacks_the_memory_to_replay(
    market, tmp_path, monkeypatch
):
    def stop_if_signed(summary):
        if summary.inputs_done:
            folder.cancel_flag.touch()

    with_spec(monkeypatch, replay_memory=0)
    config, job = market.testnet.files.config(VERIFIER), tmp_path / "job.toml"
    # The probe needs the module's memory, and the task needs room for its input too.
    write_batch(tmp_path, {"a": bytes(120 << 20)}, shards=1, memory="340MiB")
    with edited(market, VERIFIER, config, "workers = 1", 'workers = 1\nmemory = "512MiB"'):
        market.testnet.wait_until_ready()
        folder = market.file(only(market, job, "miner-1"), waits=True)
        summary = market.run(folder, watch=stop_if_signed)
    assert (summary.state, summary.inputs_done) == ("failed", 0)
    assert "more memory than the verifiers" in summary.error
    assert [lease.state for lease in market.leases(folder)] == [LeaseState.FINISHED]


def test_two_miners_that_give_the_same_false_excuse_do_not_fail_a_job(market, tmp_path):
    folder = market.file(write_job(tmp_path, shards=1, steps=3), miner="refuses")
    summary = market.run(folder, bidders=["cheater-2", "miner-1"])
    assert summary.state == "done"
    assert [lease.sound for lease in market.leases(folder)] == [0, 0, 3]


def test_a_miner_gets_no_data_that_its_tasks_do_not_read(market, tmp_path):
    folder = market.file(write_job(tmp_path, shards=3, steps=3), miner="copies_the_data")
    assert market.run(folder, bidders=["cheater-2", "miner-1"]).state == "done"
    tries = [json.loads(path.read_text()) for path in folder.path.glob("copied-*")]
    assert {is_copied for each in tries for is_copied in each.values()} == {False}


@pytest.mark.parametrize("trouble", ["does not answer", "says that its disk is full"])
def test_a_job_pauses_and_blames_no_miner_when_its_verifier_cannot_work(
    market, tmp_path, caplog, trouble
):
    def break_it(_summary):
        full.touch() if "disk" in trouble else market.kill(VERIFIER)

    full, verifier = market.home.root / FULL_DISK, market.member(VERIFIER).address
    folder = market.file(write_job(tmp_path, shards=1, steps=150), waits=True)
    with pytest.raises(TensorbidError, match=f"verifiers work: {verifier:.10} {trouble}"):
        market.run(folder, at_round=1, act=break_it)
    assert "Replacing" not in caplog.text
    assert job_summary(market.home, folder).state == "paused"
    full.unlink(missing_ok=True)
    market.start(VERIFIER)
    assert market.run(folder).state == "done"
