"""The other tests would prove less if a fork did not act as a true process does."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.commands import processes_under
from tests.forks.client import not_forking

pytestmark = pytest.mark.slow
PROGRAM = """
import atexit, os, sys
atexit.register(print, "left", file=sys.stderr)
print(sys.argv[1:], os.getcwd(), os.getenv("WORD"), sys.path, os.listdir("/proc/self/fd"))
print([name for name in sys.modules if name.startswith(("cli.", "node.", "market."))], flush=True)
sys.exit(int(input()))
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "scripted.py").write_text(PROGRAM)
    command = [sys.executable, "-P", str(tmp_path / "scripted.py"), "two words"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return lambda: subprocess.Popen(command, cwd=tmp_path, text=True, **pipes)


def test_a_fork_sees_and_says_what_a_true_process_does(start, monkeypatch):
    monkeypatch.setenv("WORD", "given")
    with start() as fork, not_forking(), start() as true:
        assert psutil.Process(fork.pid).ppid() != psutil.Process(true.pid).ppid() == os.getpid()
        assert fork.communicate("3\n", timeout=60) == true.communicate("3\n", timeout=60)
    assert fork.returncode == true.returncode == 3


def test_a_fork_is_found_by_its_command_line_and_killed_by_its_id(start, tmp_path):
    with start() as fork:
        assert processes_under(tmp_path) == [psutil.Process(fork.pid)]
        with pytest.raises(subprocess.TimeoutExpired):
            fork.wait(0.01)
        fork.kill()
        assert fork.wait(60) == -signal.SIGKILL
    assert not processes_under(tmp_path)
