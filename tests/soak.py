"""Kills and restarts parties at random while real jobs run: `make soak`.

Afterwards no job is stuck, no miner is slashed, every delivered task is paid once, and the contract
holds exactly what it owes.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from market.protocol.lease import LeaseState, units_of
from node.operator.config import NodeFiles
from node.poster.output.verify import verify_output
from node.poster.records.history import job_summary
from node.system.processes import start_process, stop_processes
from node.testnet.genesis import TIMING, Size
from tests.commands import processes_under
from tests.markets import open_market, write_job
from tests.waiting import wait_for

VICTIMS = ("poster", "verifier", "miner", "miner", "worker")
LONGEST_PAUSE = 5
KILLS_A_JOB = 8


class Soak:
    def __init__(self, market, seed):
        self.market, self.random = market, random.Random(seed)
        self.kills, self.states = Counter(), Counter()
        self.members = [m for m in market.testnet.files.read().members if not m.cheats]

    def run(self, folder, kills, say=lambda _: None):
        while (left := kills - self.kills.total()) > 0:
            path = write_job(folder / str(self.states.total()), steps=100, coverage=0.2)
            job = self.market.file(path, waits=True)
            self.torment(job, min(left, KILLS_A_JOB))
            summary = self.examine(job)
            self.states[summary.state.value] += 1
            say(f"{summary.job[:10]} {summary.state} {summary.error or ''} {dict(self.kills)}")
        self.examine_contract()

    def torment(self, job, kills):
        def is_over():
            return job.progress().state.is_over

        self.start_poster(job)
        try:
            for _ in range(kills):
                # When a kill lands is what the seed varies, so this pause waits for nothing.
                time.sleep(self.random.uniform(0, LONGEST_PAUSE))
                if is_over():
                    break
                self.kill(self.random.choice(VICTIMS), job)
                self.revive_poster(job)
            wait_for(lambda: is_over() or self.revive_poster(job), seconds=240)
            wait_for(lambda: not self.poster.find())
        finally:
            stop_processes([self.poster])

    def kill(self, victim, job):
        self.kills[victim] += 1
        if victim == "poster":
            if process := self.poster.find():
                process.kill()
            wait_for(lambda: not self.poster.find())
            return
        member = self.random.choice([m for m in self.members if victim in (m.role, "worker")])
        if victim == "worker":
            self.market.testnet.wait_until_ready()
            folder = NodeFiles.load(self.market.testnet.files.config(member.name)).data / "workers"
            for worker in processes_under(folder):
                with suppress(psutil.NoSuchProcess):
                    worker.kill()
            return
        self.market.kill(member.name)
        self.market.start(member.name)
        if victim == "verifier":
            self.market.testnet.wait_until_ready()

    def start_poster(self, job):
        command = [sys.executable, "-P", "-m", "cli", "job", "resume", job.path.name]
        home = {"TENSORBID_HOME": str(self.market.home.root)}
        self.poster = start_process(command, job.path / "job.log", home)

    def revive_poster(self, job):
        if not self.poster.find() and not job.progress().state.is_over:
            self.start_poster(job)

    def examine(self, job):
        market = self.market
        summary = job_summary(market.home, job)
        market.assert_settled(summary)
        assert "Unexpected" not in (job.path / "job.log").read_text()
        verifiers = [market.node(m.name).books for m in self.members if m.role == "verifier"]
        for lease in market.leases(job):
            held = sorted(
                (units_of(books.deliveries(lease.id)) for books in verifiers), reverse=True
            )
            assert lease.state is LeaseState.FINISHED
            assert held[0] >= lease.sound >= held[lease.terms.threshold - 1]
        market.assert_paid(summary.paid, market.leases(job), seconds=3600)
        if summary.model:
            assert verify_output(Path(summary.model).parent).rounds == summary.rounds_done
        return summary

    def examine_contract(self):
        view, members = self.market.view, self.market.testnet.files.read().members
        owed = sum(view.stake_of(m.address).free + view.credit(m.wallet) for m in members)
        assert view.balance(view.network.market) == owed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verifiers", type=int, default=1)
    options = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Logs are in {root}, which is kept if the soak fails.")
    with open_market(root / "home", Size(3, options.verifiers), TIMING) as market:
        soak = Soak(market, options.seed)
        soak.run(root / "jobs", options.kills, print)
    print(f"{soak.kills.total()} kills; jobs: {dict(soak.states)}; nothing lost, nobody slashed.")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
