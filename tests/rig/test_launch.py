import json
import os
import re
import sys
from pathlib import Path

import psutil
import pytest

from market.base.errors import InputError
from node.rig.launch.hosts import parse_hosts, place_ranks, read_hostfile
from node.rig.launch.launcher import explain, resolve_command
from node.rig.launch.messages import LaunchReport, report, sift
from tests.commands import ROOT, TrueTerminal, finish

AWKWARD = ["$(touch made) `touch made`; touch made", "$$ ${local_rank}", "it's", "", "-np", "é\n"]
SCRIPT = """
import json, os, pathlib, signal, sys, time

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
print(json.dumps({"pid": os.getpid(), "words": sys.argv[2:], "note": os.getenv("NOTE")}))
pathlib.Path(f"rank{rank}").touch()
while len(list(pathlib.Path().glob("rank?"))) < ranks:
    time.sleep(0.05)
if rank == ranks - 1:
    exec(sys.argv[1])
time.sleep(200)
"""
# Like ssh, it gives its last argument to a shell, in another folder and with no variables.
SSH = """#!/bin/sh
for command; do :; done
case "$*" in *refused@*) exit 255;; esac
cd / && exec env -i PATH="$PATH" sh -c "$command"
"""


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    folder = tmp_path / "my 'work' $HOME"
    folder.mkdir()
    (folder / "train.py").write_text(SCRIPT)
    (tmp_path / "ssh").write_text(SSH)
    (tmp_path / "ssh").chmod(0o700)
    monkeypatch.chdir(folder)
    return TrueTerminal(tmp_path, PATH=f"{tmp_path}:{os.environ['PATH']}", NOTE=AWKWARD[0])


def run_to_failure(terminal, *arguments):
    """Return stderr's last lines. Each rank must have got the user's text intact, and ended."""
    process = terminal.start("rig", *arguments, *AWKWARD)
    stdout, stderr = process.communicate(timeout=100)
    assert process.returncode == 1, stderr
    ranks = list(map(json.loads, stdout.splitlines()))
    assert [(each["words"], each["note"]) for each in ranks] == [(AWKWARD, AWKWARD[0])] * 3
    assert not any(psutil.pid_exists(each["pid"]) for each in ranks)
    return stderr.splitlines()


@pytest.mark.slow
def test_the_example_trains_on_two_ranks(tmp_path):
    script = ROOT / "examples/horovod/fashion_mnist.py"
    options = "--epochs", 1, "--limit", 1200, "--batch-size", 16, "--lr", 0.005
    done = TrueTerminal(tmp_path).run("rig", "-np", 2, "--json", script, *options)
    assert json.loads(done.stdout)["hosts"] == {"localhost": 2}
    (accuracy,) = re.fullmatch(r"Epoch 1, 2 ranks: held-out accuracy (.*)\n", done.stderr).groups()
    assert float(accuracy) > 0.6


@pytest.mark.slow
def test_one_ranks_error_ends_the_rest(terminal):
    lines = run_to_failure(terminal, "-np", 3, "python", "train.py", "{}['lr']")
    assert lines[1].startswith(f'  File "{Path("train.py").absolute()}"')
    assert lines[-2:] == ["KeyError: 'lr'", "Error: Rank 2 on localhost failed. KeyError: 'lr'"]


@pytest.mark.slow
def test_a_rank_killed_on_another_host_ends_the_rest(terminal):
    hosts = "-np", 3, "-H", "localhost:1,me@127.0.0.1:4"
    (line,) = run_to_failure(terminal, *hosts, "train.py", "signal.raise_signal(9)")
    assert line.startswith("Error: Rank 2 on me@127.0.0.1 failed. It was ended by signal 9")


@pytest.mark.slow
def test_one_host_listens_on_loopback_and_ends_with_its_launcher(terminal):
    process = terminal.start("rig", "-np", 2, "train.py", "pass")
    try:
        assert all(process.stdout.readline() for _ in range(2))
        family = psutil.Process(process.pid).children(recursive=True)
        sockets = [each for member in family for each in member.net_connections()]
        assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]
    finally:
        process.kill()
    # Its stdout closes only when the agent and both ranks have gone.
    finish(process, code=-9)


@pytest.mark.slow
def test_a_host_that_refuses_the_login_is_named(terminal):
    message = terminal.error("rig", "-np", 1, "-H", "refused@127.0.0.1:1", "train.py", code=1)
    assert "Host refused@127.0.0.1 failed. ssh ended with code 255" in message


def test_the_cause_is_told_and_not_its_echoes():
    echo = ("a", LaunchReport("abandoned", "Connection closed by peer", 0))
    its_exit = ("a", LaunchReport("exited", "It exited with code 1.", 0))
    its_host = ("a", LaunchReport("ended", "torchrun ended with code 1."))
    for cause in (LaunchReport("raised", "Cause.", 1), LaunchReport("exited", "Cause.", 1)):
        error = explain([echo, its_exit, its_host, ("b", cause)])
        assert str(error) == "Rank 1 on b failed. Cause."
    assert "Rank 0 on a failed. Another rank ended first." in str(explain([echo, its_exit]))


@pytest.mark.parametrize("piece", [1, 7, 10_000])
def test_reports_are_taken_out_of_a_scripts_output(capfdbinary, piece):
    os.write(2, b"50%\r\0\0x\n\0")
    report("raised", "\N{GRINNING FACE}" * 999, 3)
    os.write(2, b"end\0")
    data, shown = capfdbinary.readouterr().err, bytearray()
    pieces = (data[start : start + piece] for start in range(0, len(data), piece))
    assert list(sift(pieces, shown.extend)) == [
        LaunchReport("raised", "\N{GRINNING FACE}" * 300, 3)
    ]
    assert shown == b"50%\r\0\0x\n\0end\0"


def test_hosts_are_filled_in_order(tmp_path):
    (path := tmp_path / "hosts").write_text("# rack\r\na slots=2\r\n\r\nme@b:4 # new\r\n", "utf-16")
    assert read_hostfile(path) == parse_hosts("a:1, me@b:4,a:1") == {"a": 2, "me@b": 4}
    assert place_ranks(3, parse_hosts("a:2,[fd00::1]:2,c:2")) == {"a": 2, "fd00::1": 1}
    with pytest.raises(InputError, match="7 ranks, and the hosts have 6 slots"):
        place_ranks(7, read_hostfile(path))


@pytest.mark.parametrize("hosts", ["a", "a:x", "a:-1", "-oProxyCommand=x:1", "a;b:1", "$(a):1"])
def test_a_malformed_host_is_refused(hosts):
    with pytest.raises(InputError, match="write HOST:SLOTS"):
        parse_hosts(hosts)


def test_commands_are_taken_as_horovodrun_takes_them(terminal):
    for words in (["train.py"], ["python3", "train.py"], ["python", "-u", "train.py"]):
        assert resolve_command([*words, "-x"]) == [sys.executable, "train.py", "-x"]
    assert resolve_command(["python", "-m", "train"]) == [sys.executable, "-m", "train"]
    assert resolve_command(["sh", "train.sh"]) == ["sh", "train.sh"]
    for words in (["trian.py"], ["python", "trian.py"], ["trian"]):
        with pytest.raises(InputError, match="trian"):
            resolve_command(words)
