"""Batch jobs, from the file or the call to the outputs and the money."""

import json
import os
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import trio
import wasmtime

from market.base.errors import TensorbidError
from market.protocol.lease import LeaseState
from node.poster.batch.output import BatchHistory
from node.poster.batch.plan import RECORD, BatchPlan
from node.poster.hiring.lease import PosterLeaseDriver
from node.poster.hiring.recruiter import Recruiter
from node.poster.output.verify import verify_any
from node.poster.records.history import job_summary
from node.poster.records.sealing import Sealed, seal_history
from tensorbid import Client
from tests.batches import ECHO, outputs_in, write_batch
from tests.compute.batch.builds import build_example
from tests.scripted import FIRST_FAKE, TURN

pytestmark = pytest.mark.slow
HONEST = ("miner-1", "miner-2", "miner-3", "miner-4")
CONTAINER_INPUTS, CONTAINER_COUNT = (
    ("*.txt", 1189) if os.environ.get("CONTAINERS") == "all" else ("Mat-00*.txt", 9)
)
"""Starting a container for each input takes minutes, so `make test-containers` does them all."""


def run_on_wasmtime(module, files, scratch):
    """With wasmtime's own WASI, so that none of the product is in the reference."""
    engine = wasmtime.Engine()
    linker, compiled = wasmtime.Linker(engine), wasmtime.Module.from_file(engine, module)
    linker.define_wasi()
    scratch.mkdir()
    for file in files:
        with wasmtime.Store(engine) as store:
            wasi = wasmtime.WasiConfig()
            wasi.stdin_file, wasi.stdout_file = file, scratch / file.name
            store.set_wasi(wasi)
            linker.instantiate(store, compiled).exports(store)["_start"](store)
    return outputs_in(scratch)


def give_head_start(monkeypatch, miner, tasks):
    """So that on a busy machine too the others do not take all the groups."""
    perform, reached = PosterLeaseDriver.perform, trio.Event()

    async def in_turn(hire, task):
        if hire.miner.address != miner:
            await reached.wait()
        elif len(hire.worklog) == tasks:
            reached.set()
        return await perform(hire, task)

    monkeypatch.setattr(PosterLeaseDriver, "perform", in_turn)


def hold_to_one_open_lease(monkeypatch, miner):
    """Faking takes no time, so a cheat can use up its lease before a busy verifier has replayed it.

    It would then be hired again, like any fast miner. Once its lease has closed, it may bid here.
    """
    fill = Recruiter.fill

    async def fill_with_others(recruiter, shards, size):
        if any(lease.bid.miner == miner for lease in recruiter._closer.open_leases()):
            size = replace(size, barred=size.barred | {miner})
        return await fill(recruiter, shards, size)

    monkeypatch.setattr(Recruiter, "fill", fill_with_others)


def with_second(market, out, choose):
    """Seal the record again, as a poster that lies could."""
    history = Sealed[BatchHistory].decode((out / RECORD).read_bytes()).opened()
    first, *others = history.entries
    changed = first.model_copy(update={"second": choose(first)})
    forged = history.model_copy(update={"entries": (changed, *others)})
    (out / RECORD).write_bytes(seal_history(forged, market.poster.key))
    return out


@pytest.mark.parametrize(("shards", "confirm"), [(None, "miner"), (1, "replay")])
def test_a_miner_that_fakes_one_output_in_a_thousand_never_gets_it_into_the_result(
    market, tmp_path, monkeypatch, shards, confirm
):
    def assert_all_true(_summary):
        for file in set(out.glob("[0-9]" * 4)) - seen:
            assert file.read_bytes() == contents[file.name]
            seen.add(file)

    cheat = market.member("cheater-1").address
    if not shards:
        give_head_start(monkeypatch, cheat, TURN)
    hold_to_one_open_lease(monkeypatch, cheat)
    contents, out, seen = {f"{n:04}": b"%d" % n for n in range(2000)}, tmp_path / "out", set()
    path = write_batch(tmp_path, contents, **({"shards": shards} if shards else {}))
    folder = market.file(path, miner="one_in_a_thousand")
    summary = market.run(folder, bidders=HONEST, watch=assert_all_true)

    assert (summary.state, outputs_in(out)) == ("done", contents)
    assert folder.plan(BatchPlan).confirm == confirm
    (slashed,) = market.leases(folder, "cheater-1")
    assert (slashed.state, 0 < slashed.sound <= FIRST_FAKE) == (LeaseState.SLASHED, True)
    verified = verify_any(out)
    assert verified.inputs_confirmed + verified.inputs_replayed == len(contents)
    assert (verified.inputs_confirmed > 1500) == (confirm == "miner")


def test_a_miner_that_holds_every_shard_confirms_nothing(market, tmp_path):
    path = write_batch(
        tmp_path, {f"{n:02}": b"%d" % n for n in range(40)}, confirm="miner", shards=2
    )
    # The scripted miner bids on no job without a script.
    named = [market.member(name).address for name in ("miner-1", "cheater-1")]
    path.write_text(f"{path.read_text()}\n[miners]\nonly = {json.dumps(named)}\n")
    folder = market.file(path)
    summary = market.run(folder)
    assert (summary.state, summary.inputs_done) == ("failed", 0)
    assert 'audit.confirm = "replay"' in summary.error
    assert outputs_in(tmp_path / "out") == {}
    assert [lease.bid.miner for lease in market.leases(folder)] == named[:1] * 2


def test_the_wasm_example_equals_a_local_run_though_a_miner_turns_to_faking(
    market, tmp_path, monkeypatch
):
    give_head_start(monkeypatch, market.member("cheater-1").address, TURN)
    hold_to_one_open_lease(monkeypatch, market.member("cheater-1").address)
    path = build_example(tmp_path, "wasm")
    # With four shards the cheat has three honest miners beside it, and it cannot escape a replay.
    text = path.read_text().replace("shards = 3", "shards = 4")
    path.write_text(f"{text}\n[audit]\ncoverage = 1\n")
    folder = market.file(path, miner="late")
    summary = market.run(folder, bidders=HONEST)

    files = sorted((tmp_path / "data" / "chapters").iterdir())
    local = run_on_wasmtime(path.with_name("features.wasm"), files, tmp_path / "local")
    assert (summary.state, summary.inputs_done, summary.inputs_failed) == ("done", 1189, 0)
    assert outputs_in(Path(summary.out)) == local
    assert len(set(local.values())) == 1189

    (slashed,) = market.leases(folder, "cheater-1")
    assert (slashed.state, summary.compensation > 0) == (LeaseState.SLASHED, True)
    assert sum(lease.sound for lease in market.leases(folder)) == 1189
    signed = verify_any(Path(summary.out)).miners
    assert signed.pop(slashed.bid.miner) == slashed.sound > 0
    assert len(signed) >= 3


def test_the_container_example_equals_a_local_run_though_a_miner_fakes(market, tmp_path):
    path = build_example(tmp_path, "container")
    path.write_text(path.read_text().replace("*.txt", CONTAINER_INPUTS))
    folder = market.file(path, miner="fake")
    summary = market.run(folder, bidders=HONEST)

    program, source = tmp_path / "features", tmp_path / "wasm" / "features.c"
    subprocess.run(["cc", "-O2", "-o", program, source, "-lm"], check=True)
    files = (tmp_path / "data" / "chapters").glob(CONTAINER_INPUTS)
    local = {f.name: subprocess.check_output([program], input=f.read_bytes()) for f in files}
    assert (summary.state, outputs_in(Path(summary.out))) == ("done", local)
    (faked,) = market.leases(folder, "cheater-1")
    assert (faked.state, faked.sound, summary.compensation) == (LeaseState.FINISHED, 0, 0)
    assert verify_any(Path(summary.out)).inputs_confirmed == len(local) == CONTAINER_COUNT


def test_failing_inputs_are_reported_and_any_name_comes_back(market, tmp_path):
    names = ("a", "sub/a", "receipt.json", "-rf *", "new\nline", "\x1b[2J", os.fsdecode(b"caf\xe9"))
    good = {name: os.fsencode(name) + b"\r\n\0\xff" for name in names} | {"empty": b""}
    bad = {"sub/bad": b"!no such \x1b[31mword", "endless": b"@"}
    path = write_batch(tmp_path, good | bad, shards=2)
    tensorbid, out = market.terminal, tmp_path / "results"
    done = tensorbid.run("job", "submit", path, "--yes", "--out", out, "--json")
    summary = json.loads(done.stdout)
    assert (summary["state"], summary["inputs_done"], summary["inputs_failed"]) == ("done", 10, 2)
    assert outputs_in(out) == good
    assert sorted((f["input"], f["exit_code"], f["stderr"]) for f in summary["failures"]) == [
        ("endless", None, ""),
        ("sub/bad", 3, "!no such \x1b[31mword"),
    ]
    told = tensorbid.run("job", "status", summary["job"]).stderr
    assert "On 'sub/bad' the program exited with code 3: !no such  [31mword" in told
    assert "ran out of fuel (task.fuel is 1,000,000)" in told

    receipt = json.loads((out / ".tensorbid" / "receipt.json").read_text())
    assert sum(lease["units"] for lease in receipt["leases"]) == 10
    assert tensorbid.json("job", "verify", out)["inputs_failed"] == 2
    (out / "sub" / "a").write_text("changed")
    with pytest.raises(TensorbidError, match="has been changed"):
        verify_any(out)


@pytest.mark.parametrize(("confirm", "runs"), [("replay", 1), ("miner", 2)])
def test_a_resumed_job_mends_its_folder_and_does_only_what_is_left(market, tmp_path, confirm, runs):
    contents = {f"{number:03}": b"%d" % number for number in range(120 // runs)}
    # So much fuel makes each input a task.
    folder = market.file(write_batch(tmp_path, contents, confirm=confirm, shards=2, fuel=10**10))
    pause, out = threading.Event(), tmp_path / "out"
    with pytest.raises(TensorbidError, match="Stopped"):
        market.run(folder, at_round=1, act=lambda _: pause.set(), pause=pause)
    early = outputs_in(out)
    assert job_summary(market.home, folder).state == "paused"
    assert 0 < len(early) < len(contents)
    (out / next(iter(early))).write_bytes(b"torn")

    assert market.run(folder).state == "done"
    assert outputs_in(out) == contents
    # A task that was in hand at the pause is paid for twice.
    assert sum(lease.sound for lease in market.leases(folder)) <= runs * len(contents) + 2


def test_a_killed_miner_is_paid_and_its_inputs_go_to_another(market, tmp_path):
    def kill_a_miner(_summary):
        market.kill(next(name for name in HONEST if market.leases(folder, name)))

    contents = {f"{number:03}": b"%d" % number for number in range(60)}
    folder = market.file(write_batch(tmp_path, contents, shards=2, fuel=10**9), waits=True)
    assert market.run(folder, at_round=10, act=kill_a_miner).state == "done"
    assert outputs_in(tmp_path / "out") == contents
    assert [lease.state for lease in market.leases(folder)][:3] == [LeaseState.FINISHED] * 3


def test_a_cancelled_job_keeps_the_outputs_that_are_confirmed(market, tmp_path):
    contents = {f"{number:03}": b"%d" % number for number in range(200)}
    folder = market.file(write_batch(tmp_path, contents, shards=3, fuel=10**10))
    summary = market.run(folder, at_round=1, act=lambda _: folder.cancel_flag.touch())
    kept = outputs_in(tmp_path / "out")
    assert (summary.state, kept.items() < contents.items()) == ("cancelled", True)
    assert verify_any(tmp_path / "out").inputs_confirmed == summary.inputs_done == len(kept) > 0

    with pytest.raises(TensorbidError, match="does not confirm the first"):
        verify_any(with_second(market, tmp_path / "out", lambda entry: entry.contribution))
    with pytest.raises(TensorbidError, match="nothing confirms"):
        verify_any(with_second(market, tmp_path / "out", lambda _: None))


def test_map_gives_outputs_in_the_order_of_its_inputs(market, tmp_path):
    (tmp_path / "echo.wat").write_text(ECHO)
    inputs = [b"x" * size for size in range(11)] + [b"!wrong"]
    with pytest.warns(UserWarning, match="1 of the 12 inputs that were tried here failed"):
        job = Client(home=market.home.root).map(
            tmp_path / "echo.wat",
            inputs,
            budget=1,
            confirm="sample",
            shards=1,
            out=tmp_path / "out",
        )
    outputs = job.wait(timeout=120)
    assert list(outputs.values()) == inputs[:-1]
    assert (outputs.failures["11"].exit_code, outputs.failures["11"].stderr) == (3, "!wrong")
    assert (job.status().inputs_done, outputs.costs.paid > 0) == (12, True)
    assert "done, input 12/12" in repr(job)
