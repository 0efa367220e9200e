"""Test what a job's folder gives when its files are damaged, and what its owner is told to type."""

import json
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from market.base.errors import InputError, TensorbidError
from market.protocol.confirming import Claim
from node.poster.batch.plan import Finished
from node.poster.records.folder import JobFolder
from node.poster.records.history import job_summary
from node.poster.submit.background import Background
from node.system.home import Home
from tensorbid import Client
from tests.commands import TENSORBID, Terminal
from tests.frozen.record import STORED


@pytest.fixture
def home(tmp_path):
    """Unpack a home as the first release left it, so its jobs' files have no spare copies."""
    shutil.unpack_archive(STORED / "1.tar.xz", tmp_path)
    home = Home((tmp_path / "chain").rename(tmp_path / "my home"))
    text, url = home.network.read_text(), JobFolder.all(home)[0].record().network.rpc_url
    home.network.write_text(text.replace(url, "http://127.0.0.1:1"))
    return home


def paused_job(home):
    return next(each for each in JobFolder.all(home) if not each.progress().state.is_over)


@pytest.mark.parametrize("damage", [b"", b"\0" * 99, b'{"version":1,"state":"ru', b"[]", None])
def test_progress_is_counted_again_from_the_journal(home, damage):
    for folder in JobFolder.all(home):
        before, path = job_summary(home, folder), folder.path / "progress.json"
        rounds = len(folder.rounds()) if before.rounds else 0
        path.unlink() if damage is None else path.write_bytes(damage)
        after = job_summary(home, folder)
        assert (after.state, after.inputs_done) == (before.state, before.inputs_done)
        assert after.rounds_done == rounds
        if before.state.is_over:
            assert after.spent == before.spent


def test_a_group_that_two_miners_ran_is_counted_again_once_with_both_leases(home):
    folder = next(each for each in JobFolder.all(home) if each.record().inputs)
    firsts, other = folder.journal(Finished), f"0x{'7' * 64}"
    folder.write_journal(firsts)
    for line in firsts:
        lease = line.contribution.delivery.result.message.lease
        second = Claim.decode(line.claims[0].encode().replace(lease.encode(), other.encode()))
        folder.append_to_journal(Finished.of(line.group, (*line.claims, second)))
    (folder.path / "progress.json").unlink()
    progress = folder.progress()
    assert progress.inputs_done == folder.record().inputs
    assert other in progress.leases


def test_a_journal_is_read_up_to_its_first_damaged_line(home):
    folder = paused_job(home)
    rounds, journal = folder.rounds(), folder.path / "journal.jsonl"
    journal.write_bytes(journal.read_bytes() + b"\0\0\n" + rounds[0].encode() + b"\n")
    assert folder.rounds() == rounds


def test_two_who_ask_whether_a_job_runs_do_not_take_each_other_for_it(home):
    folder = paused_job(home)
    with folder.lock():
        assert folder.is_running()
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(lambda _: folder.is_running(), range(2000)))


def test_what_a_newer_release_wrote_is_not_taken_for_damage(home):
    folder = paused_job(home)
    folder.write_progress(folder.progress())
    (folder.path / "progress.json").write_text('{"version": 3}')
    with pytest.raises(TensorbidError, match="newer Tensorbid"):
        folder.progress()


@pytest.mark.slow
def test_jobs_are_listed_with_the_chain_down_though_records_are_damaged(home):
    folder, ids = paused_job(home), {each.path.name for each in JobFolder.all(home)}
    (folder.path / "job.json").write_bytes(b"")
    (stray := home.jobs / f"0x{'0' * 64}").mkdir()
    (stray / "job.json").write_bytes(b"")
    done = Terminal(home.root).run("job", "list", "--json")
    assert {each["job"] for each in json.loads(done.stdout)} == ids
    assert f"tensorbid job cancel {folder.path.name[:10]}" in done.stderr
    assert f"{stray / 'job.json'} is missing or damaged" in done.stderr


@pytest.mark.slow
def test_a_command_that_python_suggests_acts_on_the_clients_own_home(home, tmp_path):
    with pytest.raises(InputError) as refusal:
        Client(home=home.root).job("none")
    command = str(refusal.value).split("`")[1].replace(" tensorbid ", f" {TENSORBID} ")
    elsewhere = Terminal(tmp_path / "default").env
    listed = subprocess.run(["sh", "-c", command], env=elsewhere, capture_output=True, check=True)
    assert paused_job(home).path.name[:10].encode() in listed.stdout


def test_a_suggested_command_has_the_flags_that_it_needs_but_no_secret(home, monkeypatch):
    monkeypatch.setenv("TENSORBID_HOME", str(home.root))
    folder, listen = paused_job(home), "/ip4/127.0.0.1/tcp/9"
    job = folder.path.name[:10]
    flags = Background(home, listen, rpc_url="http://127.0.0.1:2")
    assert shlex.split(flags.spell(folder, "resume").strip("`"))[2:] == [
        *("resume", job, "--listen", listen, "--rpc-url", "http://127.0.0.1:2")
    ]
    flags = Background(home, listen, rpc_url="http://127.0.0.1:2/secret")
    assert flags.spell(folder, "cancel") == f"`tensorbid job cancel {job}` with the same --rpc-url"
    home.wallet.unlink()
    poster = folder.record().terms.poster
    assert Background(home).spell(folder, "cancel").endswith(f"with the --keystore of {poster}")
