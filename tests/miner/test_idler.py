"""The idle script, with real processes."""

import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest
import trio

from market.base.errors import InputError
from node.miner import idler, process_reaper
from node.miner.idler import Idler
from node.operator.config import NodeFiles
from node.operator.mining_script import script_command
from node.system.processes import ProcessId
from tests.miner.stage import configured
from tests.waiting import wait_for

STUBBORN = """\
sleep 600 & echo $! >> pids
(setsid sleep 600 & echo $! >> pids)
setsid sh -c 'trap "" TERM; echo $$ >> pids; exec sleep 600' &
echo $$ >> pids
"""


def files_with(folder, script, name="idle.sh"):
    (folder / name).write_text(script)
    files = NodeFiles(folder / "node.toml", configured(mining=True, mining_script=name))
    files.data.mkdir(exist_ok=True)
    return files


def started(folder, count):
    pids = folder / "pids"
    wait_for(lambda: pids.exists() and len(pids.read_text().split()) == count, 30)
    found = [ProcessId.of(int(p)) for p in pids.read_text().split() if psutil.pid_exists(int(p))]
    pids.unlink()
    return found


@asynccontextmanager
async def idling(files):
    async with trio.open_nursery() as nursery:
        made = Idler(files, delay=0)
        made.want(True)
        nursery.start_soon(made.run)
        yield made
        nursery.cancel_scope.cancel()


@pytest.mark.slow
async def test_it_stops_with_all_its_children_and_starts_again(tmp_path):
    async with idling(files_with(tmp_path, STUBBORN + "wait")) as running:
        family = await trio.to_thread.run_sync(started, tmp_path, 4)
        assert [bool(each.find()) for each in family] == [True] * 4
        await running.make_way()
        assert not any(each.find() for each in family)
        (tmp_path / "idle.sh").write_text("echo $$ >> pids; exec sleep 600")
        running.want(True)
        (second,) = await trio.to_thread.run_sync(started, tmp_path, 1)
    assert (second.find(), running.trouble) == (None, None)


@pytest.mark.slow
def test_they_all_end_when_the_node_is_killed(tmp_path):
    (tmp_path / "idle.sh").write_text(STUBBORN + "exec sleep 600")
    with subprocess.Popen(["sleep", "600"], stdout=subprocess.PIPE) as node:
        command = [sys.executable, process_reaper.__file__, "sh", "idle.sh"]
        keeping = subprocess.Popen(command, stdin=node.stdout, cwd=tmp_path)
        try:
            family = started(tmp_path, 4)
        finally:
            node.kill()
        keeping.wait(30)
    assert len(family) == 4
    assert not any(each.find() for each in family)


@pytest.mark.slow
async def test_a_script_that_keeps_failing_backs_off_and_is_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(idler, "_LONGEST_PAUSE_SECONDS", 5)
    failing = Idler(files_with(tmp_path, "echo no pool answers; exit 3"), delay=0)
    failing.want(True)
    assert (await failing._run_once(), failing.trouble) == (1, None)
    assert [await failing._run_once() for _ in range(3)] == [2, 4, 5]
    assert "status 3 (no pool answers)" in failing.trouble
    assert caplog.text.count("keeps stopping") == 1


def test_a_script_runs_as_it_was_downloaded(tmp_path):
    def command(script, name):
        return script_command(files_with(tmp_path, script, name))

    assert command("echo", "my idle.sh") == ["/bin/sh", str(tmp_path / "my idle.sh")]
    assert command("print()", "idle.py")[0] == sys.executable
    assert command("#!/usr/bin/env bash\r\n", "idle")[:2] == ["/usr/bin/env", "bash"]

    def line(text):
        return script_command(NodeFiles(tmp_path / "node.toml", configured(mining_script=text)))

    assert line("idle.py -o 'a b'")[1:] == [str(tmp_path / "idle.py"), "-o", "a b"]
    assert Path(line("sleep 5")[0]).name == "sleep"
    with pytest.raises(InputError, match="not a file in"):
        line("missing.sh")
