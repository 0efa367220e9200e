"""The checks run in one launch for each number of ranks. These tests read how each went."""

import re
import subprocess
import sys
from ast import literal_eval
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.commands import ROOT

pytestmark = pytest.mark.slow

SOURCES = [path.read_text() for path in sorted(Path(__file__).parent.glob("*_checks.py"))]
CHECKS = {
    name: literal_eval(re.search(r"^SIZES = (.*)", source, re.MULTILINE)[1])
    for source in SOURCES
    for name in re.findall(r"^def (check_\w+)", source, re.MULTILINE)
}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", "tests.rig.ranks", folder]
        process = psutil.Popen(command, cwd=ROOT, stdout=log, stderr=log)
    try:
        return folder, process.wait(200)
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [*process.children(), process]:
                each.kill()


@pytest.mark.parametrize("check", CHECKS)
def test_on_every_rank(launch, check):
    folder, _ = launch
    passed = [path.name for path in folder.glob("?-?") if check in path.read_text().split()]
    assert len(passed) == sum(CHECKS[check]) > 0, (folder / "log").read_text()


def test_the_ranks_end_cleanly_and_quietly(launch):
    folder, code = launch
    assert (code, (folder / "log").read_text()) == (0, "")


def test_a_script_alone_loads_no_network_and_opens_no_socket():
    script = (
        "import sys, psutil, tensorbid.hvd as hvd; hvd.init(); hvd.barrier();"
        "assert not psutil.Process().net_connections(); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "tensorbid.hvd" in loaded
    assert not {"web3", "libp2p", "trio", "sqlalchemy"} & set(loaded)
