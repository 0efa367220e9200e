"""`node doctor` where things are broken, the systemd unit, and the log."""

import logging
import shlex
import subprocess
import sys
import time
from unittest.mock import Mock

import pytest

from market.base.errors import WorkerError
from node.operator import doctor
from node.operator.config import NodeFiles, init_node
from node.operator.deploy import write_network
from node.operator.doctor import Doctor
from node.operator.unit import systemd_unit
from node.system.home import Home
from tests.commands import Terminal
from tests.miner.stage import configured
from tests.parties import NETWORK, WALLET


@pytest.mark.slow
def test_one_failure_hides_no_check_that_can_run(tmp_path):
    home = Home(tmp_path)
    init_node(home.node_config, {"wallet": WALLET})
    home.node_config.write_text(f'walet = "{WALLET}"')
    write_network(home.network, NETWORK)
    found = Terminal(tmp_path).json("node", "doctor", code=1)
    states = {each["check"]: each["state"] for each in found["checks"]}
    assert states == {
        **dict.fromkeys(("config", "chain", "reachability"), "failed"),
        **dict.fromkeys(("key", "sandbox", "device"), "ok"),
        **dict.fromkeys(("gas", "stake", "clock"), "skipped"),
    }
    for fix in ("Did you mean 'wallet'?", "Check rpc_url", "firewall", " kernels on "):
        assert any(fix in each["detail"] for each in found["checks"])


@pytest.mark.parametrize(
    ("ahead", "confirmations", "state"),
    [(-90, 0, "failed"), (-5, 2, "ok"), (30, 2, "ok"), (300, 2, "failed"), (300, 0, "ok")],
)
def test_the_clock_is_judged_by_the_latest_block(tmp_path, ahead, confirmations, state):
    examiner = Doctor(Home(tmp_path), tmp_path / "node.toml", None, Mock())
    view = examiner._view = Mock(network=Mock(confirmations=confirmations))
    view.chain.block().time = time.time() - ahead
    verdict, detail = examiner._check_clock()
    assert (verdict, "timedatectl" in detail) == (state, state == "failed")


@pytest.mark.slow
def test_a_device_that_fails_the_vectors_is_explained(tmp_path, monkeypatch):
    program = (
        "from market.compute.program.conformance import DIGESTS; DIGESTS['products'] = ''\n"
        "from node.worker.__main__ import main; main()"
    )
    monkeypatch.setattr("node.worker.client.COMMAND", (sys.executable, "-c", program))
    examiner = Doctor(Home(tmp_path), tmp_path / "node.toml", None, Mock())
    examiner._files = NodeFiles(tmp_path / "node.toml", configured(devices="cpu:plain"))
    with pytest.raises(WorkerError, match="with plain kernels, its products are wrong"):
        examiner._check_device()


def test_a_missing_sandbox_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "sandbox_trouble", lambda: "the kernel offers no Landlock")
    state, detail = Doctor(Home(tmp_path), tmp_path / "node.toml", None, Mock())._check_sandbox()
    assert state == "failed"
    assert "no Landlock" in detail


def test_the_unit_leaves_time_to_drain_and_keeps_odd_paths_whole(tmp_path):
    files = NodeFiles(tmp_path / 'my "5%" $rig/node.toml', configured(limits={"drain": "5m"}))
    lines = systemd_unit(Home(tmp_path), files).splitlines()
    unit = dict(line.split("=", 1) for line in lines if "=" in line)
    assert (unit["KillMode"], unit["TimeoutStopSec"]) == ("mixed", "315")
    assert shlex.split(unit["ExecStart"])[-1] == f'{tmp_path}/my "5%%" $$rig/node.toml'


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_unit_makes_a_gpus_device_files_before_it_gives_up_the_right_to(tmp_path, device):
    unit = systemd_unit(Home(tmp_path), NodeFiles(tmp_path / "n.toml", configured(devices=device)))
    assert ("ExecStartPre=-+nvidia-modprobe" in unit) == (device == "cuda")


@pytest.mark.slow
def test_a_nodes_log_has_no_repeats_and_no_libraries():
    script = f"""
import logging, warnings
from cli.output import set_up_logging
set_up_logging(unattended=True)
for name in ("urllib3", "node.runtime.watch", "node.runtime.watch", "web3.manager"):
    logging.getLogger(name).log({logging.ERROR}, "from %s", name)
warnings.warn("deprecated")
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert [line.split()[-1] for line in done.stderr.splitlines()] == ["node.runtime.watch"]
