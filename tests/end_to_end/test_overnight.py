"""One more miner on the shared market, run from a flat config.json and left alone."""

import json
import signal
import sys
from collections import Counter
from contextlib import suppress

import pytest
import trio

from ledger.keys import new_key, stated_address
from market.protocol.lease import LeaseState
from node.operator.config import NodeFiles
from node.operator.connecting import connect_node
from node.operator.rewards import claim_rewards
from node.operator.status import read_status
from node.poster.hiring.lease import PosterLeaseDriver
from node.system.home import HOME_VARIABLE
from node.system.processes import start_process, stop_processes
from tests.commands import ROOT, processes_under
from tests.markets import write_job
from tests.waiting import wait_for

pytestmark = pytest.mark.slow
HUNGRY = """import torch
class Hungry(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.pad(super().forward(x), (0, 75_000_000 * self.training))[:, :10]
build = lambda: Hungry(64, 10)
"""


class Owner:
    """Whoever runs the miner."""

    def __init__(self, market, folder):
        self.market, self.folder, self.wallet = market, folder, new_key().address
        self.config, self.log, self.id = folder / "config.json", folder / "log", None

    def start(self, program=("-m", "cli"), **settings):
        self.config.write_text(json.dumps({"wallet": self.wallet, **settings}))
        self.files = NodeFiles.load(self.config)
        command = [sys.executable, "-P", *program, "node", "run"]
        variables = {HOME_VARIABLE: str(self.market.home.root), "COUNTS": str(self.folder / "n")}
        self.id = start_process([*command, "--config", str(self.config)], self.log, variables)
        wait_for(lambda: self.status and self.status.hears_offers)
        self.address = stated_address(self.files.keystore)
        self.node = connect_node(self.market.home, self.files)

    def fund(self):
        self.market.testnet.faucet(self.address)
        self.node.account.stake(100 * 10**18)

    @property
    def status(self):
        return read_status(self.files.data)

    def ask(self, command, code=0):
        return self.market.terminal.json("node", command, "--config", self.config, code=code)

    def job(self, name, others=(), model=None, **train):
        path = write_job(self.folder / name, **{"shards": 1, "steps": 2} | train)
        only = [self.address, *(self.market.member(other).address for other in others)]
        path.write_text(f"{path.read_text()}[miners]\nonly = {json.dumps(only)}\n")
        if model:
            path.with_name("model.py").write_text(model)
        return self.market.file(path)

    def holdings(self):
        """Once it has put the last job away."""
        wait_for(lambda: not self.status.leases and not self.node.books.unarchived_leases())
        counts = self.folder / "n"
        counts.unlink(missing_ok=True)
        self.id.find().send_signal(signal.SIGUSR1)
        wait_for(counts.exists)
        files = sum("cache" not in path.parts for path in self.files.data.rglob("*"))
        descriptors = self.id.find().num_fds()
        return Counter(json.loads(counts.read_text()), files=files, descriptors=descriptors)


def around_task(monkeypatch, number, before, meanwhile=lambda: None):
    """Of the job's first lease."""

    async def hooked(hire, task):
        if len(hire.worklog) != number or not pending:
            return await perform(hire, task)
        pending.pop()()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.to_thread.run_sync, meanwhile)
            return await perform(hire, task)

    perform, pending = PosterLeaseDriver.perform, [before]
    monkeypatch.setattr(PosterLeaseDriver, "perform", hooked)


@pytest.fixture
def owner(market, tmp_path):
    owner = Owner(market, tmp_path)
    yield owner
    stop_processes([owner.id])
    # Other tests account for all that the contract holds.
    claim_rewards(owner.node, owner.wallet)
    owner.node.account.unstake(market.view.stake_of(owner.address).free)
    assert "Traceback" not in owner.log.read_text()
    assert not processes_under(tmp_path)


def test_a_flat_config_mines_between_jobs_and_reports_in_the_morning(market, owner, monkeypatch):
    def script():
        return [p for p in processes_under(owner.folder) if "idle.sh" in " ".join(p.cmdline())]

    (owner.folder / "idle.sh").write_text("sleep 600")
    owner.start(mining=True, mining_script="idle.sh")
    checks = {each["check"]: each for each in owner.ask("doctor", code=1)["checks"]}
    assert [name for name in checks if checks[name]["state"] != "ok"] == ["gas", "stake"]
    assert f"testnet faucet {owner.address}" in checks["gas"]["detail"]
    assert "stake add" in owner.ask("status")["trouble"]
    owner.fund()

    before, during = wait_for(script), []
    around_task(monkeypatch, 1, lambda: during.append(script()))
    summary = market.run(owner.job("job"))
    assert during == [[]]
    assert not set(wait_for(script)) & set(before)

    wait_for(lambda: owner.status.activity == "running mining_script" and not owner.status.leases)
    report = owner.ask("status")
    done = {"jobs": 1, "tasks": 2, "earned": str(summary.paid)}
    assert (report["total"], report["last_day"]) == (done, done)
    assert (report["claimed"], report["claimable"]) == ("0", str(summary.paid))
    assert (report["trouble"], report["warnings"]) == (None, [])

    owner.id.find().kill()
    wait_for(lambda: not processes_under(owner.folder))
    assert "without being stopped" in owner.ask("status")["trouble"]


def test_sigterm_delivers_the_task_in_hand_and_leaves_cleanly(market, owner, monkeypatch, caplog):
    def freeze():
        worker.suspend()
        laid_out.update(inputs.iterdir())

    def stop():
        wait_for(lambda: set(inputs.iterdir()) != laid_out)
        owner.id.find().terminate()
        wait_for(lambda: "Leaving lease" in owner.log.read_text())
        worker.resume()

    owner.start(min_rate="0.25")
    owner.fund()
    (worker,) = processes_under(owner.files.data / "workers")
    inputs, laid_out = owner.files.data / "workers/worker-0/in", set()
    around_task(monkeypatch, 1, freeze, stop)
    job = owner.job("job", others=["miner-1"], steps=4)
    summary = market.run(job, bidders=["miner-1", owner.address])
    wait_for(lambda: not owner.id.find())

    (lease,) = (each for each in market.leases(job) if each.bid.miner == owner.address)
    assert (summary.state, lease.state) == ("done", LeaseState.FINISHED)
    assert lease.sound == 2
    assert sum(each.sound for each in market.leases(job)) == 4, "no task was lost or done twice"
    assert market.view.stake_of(owner.address).bonded == 0
    assert market.view.credit(owner.wallet) == lease.sound * lease.bid.price
    assert "did not answer" not in caplog.text
    assert owner.log.read_text().endswith("Stopped.\n")


def test_a_task_over_the_memory_limit_fails_alone_and_nothing_grows(market, owner):
    counted = [str(ROOT / "tests/miner/counted.py")]
    owner.start(counted, limits={"memory": "512MiB"}, claim={"coin_price": "0"})
    owner.fund()
    hungry = owner.job("hungry", model=HUNGRY, steps=1, batch_size=2)
    refusal = f"No bid on job {hungry.path.name[:10]}: its tasks need more"
    refused = market.run(
        hungry, watch=lambda _: refusal in owner.log.read_text() and hungry.cancel_flag.touch()
    )
    assert [(each.state, each.sound) for each in market.leases(hungry)] == [("finished", 0)]
    assert "raise limits.memory" in owner.status.warnings[0]

    def has_not_grown():
        """A count may catch a check of the books under way, but a leak shows in every count."""
        now = owner.holdings()
        growth.append(
            {name: now[name] - first[name] for name in now if now[name] >= first[name] + 3}
        )
        return not growth[-1]

    jobs, first = [owner.job(f"job-{number}", steps=1) for number in range(4)], None
    growth, paid = [], refused.paid  # This is the rent of its lease.
    for job in jobs:
        paid += market.run(job).paid
        wait_for(lambda paid=paid: market.view.balance(owner.wallet) == paid)
        first = first or owner.holdings()
    with suppress(AssertionError):
        wait_for(has_not_grown, 15)
    assert growth[-1] == {}
    assert refused.paid > 0
    assert owner.ask("status")["total"] == {"jobs": 4, "tasks": 4, "earned": str(paid)}
    assert not any(owner.node.books.posting(job.path.name) for job in jobs[:-1])
    assert not list(owner.files.blobs.iterdir())
