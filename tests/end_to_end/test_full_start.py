"""A node that is started on a full disk says so, and starts once there is room."""

import sys
from pathlib import Path

import pytest

from ledger.keys import new_key
from node.operator.config import NodeFiles
from node.operator.connecting import connect_node
from node.operator.report import make_report
from node.operator.status import read_status
from node.system.home import HOME_VARIABLE
from node.system.processes import start_process, stop_processes
from tests.disks import MEBIBYTE, on_small_disk
from tests.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def files(market, tmp_path):
    config = tmp_path / "node.toml"
    market.terminal.run("node", "init", "--config", config, "--wallet", new_key().address)
    return NodeFiles.load(config)


def test_a_miner_that_is_started_on_a_full_disk_waits_for_room(market, files, tmp_path):
    log, script = tmp_path / "log", 'cat /dev/zero > "$0"/filler; exec "$@"'
    run = [sys.executable, "-P", "-m", "cli", "node", "run", "--config", str(files.path)]
    command = on_small_disk(files.data, 64 * MEBIBYTE, ["sh", "-c", script, str(files.data), *run])
    node = start_process(command, log, {HOME_VARIABLE: str(market.home.root)})
    data = Path(f"/proc/{node.pid}/root{files.data}")
    try:
        wait_for(lambda: "once there is room" in log.read_text())
        (data / "filler").unlink()
        wait_for(lambda: (now := read_status(data)) and now.hears_offers)
    finally:
        stop_processes([node])


def test_the_report_names_a_disk_on_which_the_node_cannot_start(market, files, monkeypatch):
    monkeypatch.setattr("node.system.disk.RESERVE_BYTES", 1 << 60)
    troubles = make_report(files, connect_node(market.home, files)).troubles
    assert any("Free some space" in trouble for trouble in troubles)
