"""A miner whose disk fills up waits for room, and then works again."""

import json
import sys
from pathlib import Path

import pytest

from ledger.keys import new_key, stated_address
from node.operator.config import NodeFiles
from node.operator.status import read_status
from node.system.home import HOME_VARIABLE
from node.system.processes import start_process, stop_processes
from tests.disks import MEBIBYTE, on_small_disk
from tests.markets import write_job
from tests.waiting import wait_for

pytestmark = pytest.mark.slow


def fill(path):
    with path.open("wb", buffering=0) as file, pytest.raises(OSError, match="No space"):  # noqa: PT012
        while True:
            file.write(bytes(MEBIBYTE))


def test_a_miner_outlasts_a_full_disk_and_says_so(market, tmp_path):
    config, log = tmp_path / "node.toml", tmp_path / "log"
    market.terminal.run("node", "init", "--config", config, "--wallet", new_key().address)
    files = NodeFiles.load(config)
    market.testnet.faucet(address := stated_address(files.keystore))
    market.terminal.run("stake", "add", "100", "--config", config)
    command = [sys.executable, "-P", "-m", "cli", "node", "run", "--config", str(config)]
    variables = {HOME_VARIABLE: str(market.home.root)}
    node = start_process(on_small_disk(files.data, 64 * MEBIBYTE, command), log, variables)
    # The folder as the node sees it.
    data = Path(f"/proc/{node.pid}/root{files.data}")

    def status():
        assert node.find(), log.read_text()
        return read_status(data)

    def job(name, steps):
        path = write_job(tmp_path / name, shards=1, steps=steps)
        path.write_text(f"{path.read_text()}[miners]\nonly = {json.dumps([address])}\n")
        return market.file(path)

    def fill_in_mid_job(_summary):
        fill(data / "filler")
        wait_for(lambda: (now := status()) and "Free some space" in (now.trouble or ""))
        first.cancel_flag.touch()

    try:
        wait_for(lambda: (now := status()) and now.hears_offers)
        assert data.stat().st_mode & 0o777 == 0o700
        first = job("first", 3000)
        assert market.run(first, at_round=2, act=fill_in_mid_job).paid > 0
        (data / "filler").unlink()
        wait_for(lambda: (now := status()) and not now.trouble and not now.leases)
        assert market.run(job("second", 2)).state == "done"
    finally:
        stop_processes([node])
    # Later tests expect the market to hold only its own members' money.
    market.terminal.run("stake", "withdraw", "100", "--config", config)
    market.terminal.run("rewards", "claim", "--config", config)
