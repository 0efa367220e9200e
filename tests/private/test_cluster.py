"""A network with no chain is set up as its manual says, with a home for each machine."""

import csv
import json
import shutil
import sys

import pytest

from node.operator.deploy import free_ports
from node.poster.records.folder import JobFolder
from node.system.home import HOME_VARIABLE, Home
from node.system.processes import start_process, stop_processes
from tests.commands import Terminal, finish, processes_under
from tests.markets import write_job
from tests.waiting import wait_for

pytestmark = pytest.mark.slow
ROUNDS = 12


class Machine(Terminal):
    def __init__(self, root):
        super().__init__(root)
        self.home, self.log, self.process = Home(root), root / "node.log", None

    def boot(self, *command):
        command = [sys.executable, "-P", "-m", *(command or ("cli", "node", "run"))]
        self.process = start_process(command, self.log, {HOME_VARIABLE: str(self.home.root)})

    def crash(self):
        self.process.find().kill()
        stop_processes([self.process])


@pytest.fixture
def machines(tmp_path):
    made = [Machine(tmp_path / name) for name in ("log_server", "miner", "cheat")]
    yield made
    stop_processes(machine.process for machine in made if machine.process)
    wait_for(lambda: not processes_under(tmp_path))
    for log in tmp_path.glob("*/node.log"):
        assert "Traceback" not in log.read_text(), log.read_text()


def test_a_job_outlasts_a_cheat_and_a_crash_of_the_log_server(machines, tmp_path):
    log_server, miner, cheat = machines
    flags = [flag for m in (miner, cheat) for flag in m.run("network", "join").stdout.split()]
    log_server.run("network", "create", "--port", free_ports(1)[0], *flags)
    for machine in (miner, cheat):
        shutil.copy(log_server.home.network, machine.home.network)
    miner.boot()
    cheat.boot("node.testnet.cheat", str(cheat.home.node_config))
    log_server.boot()
    wait_for(lambda: len(miner.json("resources")) == 2 if log_server_is_up(log_server) else None)

    job = write_job(tmp_path / "job", steps=ROUNDS)
    job.write_text(job.read_text().partition("[pay]")[0])
    poster = miner.start("job", "submit", job, "--out", tmp_path / "out", "--json")
    wait_for(lambda: poster.poll() is not None or rounds_done(miner.home) >= 2)
    log_server.crash()
    log_server.boot()
    summary = json.loads(finish(poster).stdout)

    assert (summary["state"], summary["rounds_done"]) == ("done", ROUNDS)
    assert (summary["budget"], summary["gas_used"]) == ("0", 0)
    assert cheat.json("job", "verify", tmp_path / "out")["updates"] == {flags[1]: 2 * ROUNDS}
    rows = csv.DictReader((tmp_path / "out" / "receipt.csv").read_text().splitlines())
    leases = {(row["miner"], row["state"]) for row in rows if row["item"] == "lease"}
    assert leases == {(flags[1], "finished"), (flags[5], "slashed")}
    assert "no chain" in miner.error("stake", "add", "1", code=2)
    assert "never overwritten" in log_server.error("network", "create", code=2)


def log_server_is_up(log_server):
    return "is running" in log_server.log.read_text()


def rounds_done(home):
    return sum(folder.progress().rounds_done for folder in JobFolder.all(home))
