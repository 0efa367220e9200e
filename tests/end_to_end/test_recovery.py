"""A poster that is interrupted, or loses its files or its disk, does what the messages say."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from market.base.errors import TensorbidError
from node.poster.output.verify import verify_any
from node.poster.records.folder import JobFolder
from node.poster.records.history import job_summary
from node.poster.training.run import TrainingPlan
from tensorbid import Client, JobError
from tests.batches import outputs_in, write_batch
from tests.commands import TENSORBID, Terminal, finish
from tests.disks import MEBIBYTE, on_small_disk
from tests.ledger.chains import open_proxy
from tests.markets import write_job
from tests.waiting import wait_for

pytestmark = pytest.mark.slow
STEPS = 6


def paused(market, path):
    """A job that stopped with its escrow and its lease open, after some of its rounds."""
    folder, pause = market.file(write_job(path, shards=1, steps=STEPS)), threading.Event()

    def pause_soon(line):
        append(folder, line)
        if len(folder.rounds()) == 3:
            pause.set()
            raise TensorbidError("Stopped.")

    append = JobFolder.append_to_journal
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TensorbidError, match="Stopped"):  # noqa: PT012
        patch.setattr(JobFolder, "append_to_journal", lambda _, line: pause_soon(line))
        market.run(folder, pause=pause)
    assert market.view.is_job_open(folder.path.name)
    return folder


def suggested(message):
    """The commands in a message, each as the words after `tensorbid`."""
    return [shlex.split(words) for words in re.findall(r"`tensorbid (job [^`]*)`", message)]


def new_job(market, before):
    (folder,) = wait_for(lambda: set(JobFolder.all(market.home)) - before)
    return folder


def assert_paid_once(market, funds, summary):
    assert market.funds == funds - int(summary["paid"]) - int(summary["fees"])


@contextmanager
def frozen(market, name):
    process = market.member(name).process.find()
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def test_after_a_second_ctrl_c_only_what_will_work_is_suggested(market, tmp_path):
    funds, before = market.funds, set(JobFolder.all(market.home))
    wallet = Path(shutil.copy(market.home.wallet, tmp_path / "my wallet.json"))
    password = next(market.home.root.glob("wallet*.password"))
    flags = ["--keystore", str(wallet), "--password-file", str(password)]
    job = write_job(tmp_path, shards=1, steps=3000)
    submit = market.terminal.start("job", "submit", job, "-y", *flags)
    folder = new_job(market, before)
    wait_for(lambda: folder.progress().rounds_done)
    with frozen(market, "verifier-1"):
        submit.send_signal(signal.SIGINT)
        wait_for(lambda: market.view.is_job_open(folder.path.name) is False)
        submit.send_signal(signal.SIGINT)
        commands = suggested(finish(submit, code=1).stderr)
    assert commands == [["job", "cancel", folder.path.name[:10], *flags]]
    summary = market.terminal.json(*commands[0])
    assert summary["state"] == "cancelled"
    assert_paid_once(market, funds, summary)


def test_resume_carries_on_past_an_unmet_cancel_and_emptied_files(market, tmp_path):
    folder = paused(market, tmp_path)
    done = folder.rounds()
    folder.cancel_flag.touch()
    for name in ("job.json", "plan.json", "progress.json", "journal.jsonl"):
        (folder.path / name).write_bytes(b"")
    (listed,) = (j for j in market.terminal.json("job", "list") if j["job"] == folder.path.name)
    assert listed["state"] == "paused"
    summary = market.terminal.json("job", "resume", folder.path.name)
    assert (summary["state"], verify_any(tmp_path / "out").rounds) == ("done", STEPS)
    assert folder.rounds()[:3] == done


@pytest.mark.parametrize("lost", ["plan.json", "job.json", "blobs", "."])
def test_the_money_comes_back_whatever_is_lost(market, tmp_path, lost):
    funds, folder = market.funds, paused(market, tmp_path)
    job = folder.path.name
    shutil.rmtree(folder.path / "spare", ignore_errors=True)
    (folder.path / "progress.json").write_bytes(b"")
    if (folder.path / lost).is_dir():
        shutil.rmtree(folder.path / lost)
    else:
        (folder.path / lost).write_bytes(b'{"version":1,"\xff')
    (listed,) = (each for each in market.terminal.json("job", "list") if each["job"] == job)
    assert (listed["state"], listed["budget"]) == ("paused", str(100 * 10**18))
    (command,) = suggested(market.terminal.error("job", "resume", job[:10], code=1))
    assert market.view.is_job_open(job)
    summary = market.terminal.json(*command)
    assert summary["state"] == "cancelled"
    assert_paid_once(market, funds, summary)
    market.assert_settled(job_summary(market.home, folder))


@pytest.mark.parametrize("is_emptied", [False, True])
def test_a_job_that_lost_its_held_out_rows_can_be_ended(market, tmp_path, is_emptied):
    funds, folder = market.funds, paused(market, tmp_path)
    blob = folder.blobs / folder.plan(TrainingPlan).prepared.holdout
    blob.unlink()
    if is_emptied:
        blob.touch()
    summary = market.terminal.json("job", "cancel", folder.path.name)
    assert summary["state"] == "cancelled"
    assert_paid_once(market, funds, summary)


def test_an_old_update_that_is_lost_costs_the_record_and_not_the_model(market, tmp_path):
    folder = paused(market, tmp_path)
    (folder.blobs / folder.rounds()[0].contributions[0].output).unlink()
    done = market.terminal.run("job", "cancel", folder.path.name, "--json")
    assert Path(json.loads(done.stdout)["model"]).is_file()
    assert "`job verify` will refuse" in done.stderr


def test_the_money_comes_back_though_the_homes_disk_is_full(market, tmp_path):
    funds, folder = market.funds, paused(market, tmp_path)
    (stored := tmp_path / "stored" / "jobs").mkdir(parents=True)
    shutil.move(folder.path, stored)
    for file in (market.home.network, *market.home.root.glob("wallet*")):
        shutil.copy(file, stored.parent)
    terminal = Terminal(home := tmp_path / "home")
    script = 'cp -r "$0"/. "$1"; cat /dev/zero > "$1"/filler; exec "$2" job cancel "$3"'
    cancel = ["sh", "-c", script, stored.parent, home, TENSORBID, folder.path.name]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(on_small_disk(home, 8 * MEBIBYTE, cancel), env=terminal.env, **pipes)
    (command,) = suggested(finish(process, code=1).stderr)
    refunded = market.funds
    assert refunded > funds - 10**18
    summary = Terminal(stored.parent).json(*command)
    assert (summary["state"], verify_any(tmp_path / "out").rounds) == ("cancelled", 3)
    assert market.funds == refunded
    assert_paid_once(market, funds, summary)


def test_a_wallet_and_a_network_file_are_enough_to_take_the_money_back(market, tmp_path):
    funds, folder = market.funds, paused(market, tmp_path)
    (home := tmp_path / "new home").mkdir()
    for file in (market.home.network, *market.home.root.glob("wallet*")):
        shutil.copy(file, home)
    shutil.rmtree(folder.path)
    (job,) = (each for each in Client(home=home).jobs() if each.id == folder.path.name)
    with pytest.raises(JobError, match=r"no record of the job.*\n.* cancel\(\) ends it"):
        job.resume()
    status = job.cancel()
    assert status.state == "cancelled"
    shutil.rmtree(home / "poster")
    assert Client(home=home).job(job.id).status().spent == status.spent > 0
    assert market.funds == funds - int(status.spent * 10**18)


def test_an_output_that_does_not_fit_its_disk_goes_to_another(market, tmp_path):
    funds, folder = market.funds, market.file(write_job(tmp_path, shards=1, steps=2))
    command = on_small_disk(tmp_path / "out", 8192, [TENSORBID, "job", "resume", folder.path.name])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    message = finish(subprocess.Popen(command, env=market.terminal.env, **pipes), code=1).stderr
    assert "No space left on device" in message
    assert market.funds > funds - 10**18
    elsewhere = [tmp_path / "roomy" if word == "DIR" else word for word in suggested(message)[0]]
    summary = market.terminal.json(*elsewhere)
    assert (summary["state"], summary["out"]) == ("done", str(tmp_path / "roomy"))
    assert verify_any(tmp_path / "roomy").rounds == 2
    assert_paid_once(market, funds, summary)


def test_a_batch_job_is_refunded_though_its_output_cannot_be_written(market, tmp_path):
    contents = {"a": b"1", "b": b"22"}
    funds, folder = market.funds, market.file(write_batch(tmp_path, contents, shards=1))
    (tmp_path / "out").write_text("in the way")
    job = Client(home=market.home.root).job(folder.path.name)
    with pytest.raises(JobError, match=r"resume\(out=FOLDER\)"):
        job.resume().wait()
    with pytest.raises(JobError, match=r"money is back. cancel\(out=FOLDER\)"):
        job.cancel()
    assert market.funds == funds - int(job.status().spent * 10**18)
    done = job.cancel(out=tmp_path / "other").inputs_done
    assert len(job.result()) == len(outputs_in(tmp_path / "other")) == done > 0


def test_a_submit_that_is_killed_and_typed_again_escrows_once(market, tmp_path):
    funds, before = market.funds, set(JobFolder.all(market.home))
    # The wallet cannot pay this budget twice.
    job = write_job(tmp_path, budget=str(funds * 2 // 3 // 10**18), shards=1, steps=2)
    with frozen(market, "verifier-1"):
        submit = market.terminal.start("job", "submit", job, "-y")
        folder = new_job(market, before)
        wait_for(lambda: market.view.is_job_open(folder.path.name))
        submit.kill()
        submit.communicate()
    assert "this needs" in market.terminal.error("job", "submit", job, "-y", "--again", code=2)
    summary = market.terminal.json("job", "submit", job, "-y")
    assert (summary["job"], summary["state"]) == (folder.path.name, "done")
    assert_paid_once(market, funds, summary)
    assert market.terminal.json("job", "submit", job, "-y")["job"] != folder.path.name


def test_a_detached_submit_that_never_answered_is_not_posted_twice(market, tmp_path):
    before, job = set(JobFolder.all(market.home)), write_job(tmp_path, shards=1, steps=3000)
    submit = market.terminal.start("job", "submit", job, "-y", "--detach")
    # It ends when it tries to print the job's id.
    submit.stdout.close()
    submit.wait(200)
    first = new_job(market, before).path.name
    ids = [market.terminal.json("job", "submit", job, "-y", "--detach")["job"] for _ in range(2)]
    for each in {first, *ids}:
        market.terminal.run("job", "cancel", each)
    assert [each == first for each in ids] == [True, False]


def test_a_job_of_flags_that_fails_names_a_flag(market, tmp_path):
    write_batch(tmp_path, {"a": b"1"})
    flags = ["--wasm", tmp_path / "echo.wat", "--inputs", tmp_path / "in", "--out", tmp_path / "o"]
    cheap = ["--max-price", "0.000000000000000001", "--fuel", "1000000"]
    done = market.terminal.run("job", "submit", *flags, *cheap, "-y", code=1)
    assert "--max-price" in done.stderr.rpartition("Error: ")[2]
    assert "pay.max_price" not in done.stdout + done.stderr


def test_a_paused_job_follows_the_network_file_that_its_error_says_to_mend(market, tmp_path):
    terminal, url = Terminal(tmp_path), market.poster.network.rpc_url
    for file in market.home.root.glob("wallet*"):
        shutil.copy(file, tmp_path)
    text = market.home.network.read_text()
    with open_proxy(url) as proxy:
        (tmp_path / "network.toml").write_text(text.replace(url, proxy.url))
        submit = terminal.start("job", "submit", write_job(tmp_path, shards=1, steps=3000), "-y")
        (job,) = wait_for(lambda: list((tmp_path / "jobs").glob("0x*/progress.json")))
        wait_for(lambda: market.view.is_job_open(job.parent.name))
        submit.terminate()
        finish(submit, code=1)
    assert "network.toml" in terminal.error("job", "cancel", job.parent.name, code=1)
    (tmp_path / "network.toml").write_text(text)
    assert json.loads(terminal.run("job", "cancel", job.parent.name, "--json").stdout)["refunded"]
