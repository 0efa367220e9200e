"""A running testnet, with a poster in the test's own process so that it can act mid-job."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import tomli_w
import trio

from ledger.keys import load_key
from market.protocol.pricing import rent
from market.settings.reading import read_settings
from market.settings.request import Request
from node.net.places import LOOPBACK
from node.operator.config import NodeFiles
from node.operator.connecting import connect_node
from node.poster.hiring.auctioneer import Auctioneer
from node.poster.job import run_job
from node.poster.submit.draft import draft_job, file_job
from node.runtime.connection import Connection
from node.system.home import Home
from node.system.processes import stop_processes
from node.system.waiting import Signal
from node.testnet.demo import JOB_FILE
from node.testnet.genesis import TIMING
from node.testnet.testnet import Testnet
from tests.commands import ROOT, Terminal, processes_under
from tests.waiting import wait_for

QUICK = TIMING.model_copy(update={"bids": 10, "auction": 0.6})
SHORT_TASK_SECONDS = 6
BUSY_BIDDER_SECONDS = 5


def write_job(folder, budget="100", max_price=None, coverage=0.05, inexact=False, **train):
    """A linear classifier of the digits, one step a round."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(64, 10)\n")
    job = {
        "model": {"factory": "model.py:build"},
        "data": {"path": str(JOB_FILE.with_name("digits.csv")), "label": "digit"},
        "train": {"shards": 2, "steps": 40, "round_steps": 1, "lr": 0.01, "balance": False} | train,
        "audit": {"coverage": coverage, "inexact": inexact},
        "pay": {"budget": budget, **({"max_price": max_price} if max_price else {})},
    }
    (folder / "job.toml").write_text(tomli_w.dumps(job))
    return folder / "job.toml"


def start_member(testnet, name):
    """The first verifier and the cheaters follow a script in the jobs that give them one."""
    scripted = [str(ROOT / "tests" / "scripted.py"), str(testnet.files.config(name))]
    testnet.start_member(name, scripted if name.startswith(("verifier-1", "cheater")) else None)


class Market:
    def __init__(self, testnet):
        self.testnet, self.home = testnet, testnet.home
        self.terminal = Terminal(self.home.root)
        key = load_key(self.home.wallet)
        self.poster = Connection.open(self.home, testnet.network, key, self.home.poster_data)
        self.view = self.poster.view

    def member(self, name):
        return next(member for member in self.testnet.files.read().members if member.name == name)

    def node(self, name):
        return connect_node(self.home, NodeFiles.load(self.testnet.files.config(name)))

    def kill(self, name):
        process = self.member(name).process
        if running := process.find():
            running.kill()
        stop_processes([process])

    def file(self, path, miner=None, verifier=None, waits=False):
        """`miner` and `verifier` name what the scripted nodes do in this job.

        A test that `waits` for a silent party gets short time limits.
        """
        poster, network = self.poster, self.poster.network
        if waits:
            timing = network.timing.model_copy(update={"task": SHORT_TASK_SECONDS})
            poster = replace(poster, network=network.model_copy(update={"timing": timing}))
        with draft_job(self.home, Request.load(path).job, poster.network) as draft:
            folder = file_job(self.home, draft, poster, "test", lambda _: path.parent / "out")
        for role, script in (("miner", miner), ("verifier", verifier)):
            if script:
                (folder.path / role).write_text(script)
        return folder

    def leases(self, folder, name=None):
        self.poster.books.follow(self.view)
        leases = self.poster.books.leases_of_job(folder.path.name)
        return [each for each in leases if not name or each.bid.miner == self.member(name).address]

    def assert_paid(self, paid, leases, seconds=240):
        """Each lease is paid for its work, or the rent of up to `seconds` if that is more."""
        fee, work = self.poster.network.closing_cost, [x.sound * x.bid.price for x in leases]
        rents = (rent(each.bid.bond, fee, seconds) for each in leases)
        assert sum(work) <= paid <= sum(map(max, work, rents))

    def start(self, name):
        start_member(self.testnet, name)

    def run(self, folder, at_round=None, act=None, pause=None, watch=lambda _: None, bidders=()):
        """`act(summary)` is called once, when the job has done `at_round` rounds or inputs.

        The first auction waits for the `bidders`, by name or address, and for the scripted miner
        if it has a script. Later ones do not close on the scripted miner's bid alone, if another
        comes soon.
        """
        acts = [act] if act else []

        def show(summary):
            watch(summary)
            if acts and summary.count.done >= at_round:
                acts.pop()(summary)

        async def take_together(auctioneer, caller, signed):
            if caller.address in scripted - awaited:
                with trio.move_on_after(BUSY_BIDDER_SECONDS):
                    await arrived.until(lambda: auctioneer._bids and auctioneer._bids.taken)
            awaited.discard(caller.address)
            arrived.notify()
            await arrived.until(lambda: not awaited)
            try:
                return await take_bid(auctioneer, caller, signed)
            finally:
                arrived.notify()

        # So that who wins does not depend on how busy the machine is.
        scripted = {self.member("cheater-1").address} if (folder.path / "miner").exists() else set()
        awaited = {name if name.startswith("0x") else self.member(name).address for name in bidders}
        awaited |= scripted
        take_bid, arrived = Auctioneer._take_bid, Signal()
        with patch.object(Auctioneer, "_take_bid", take_together):
            summary = run_job(folder, self.poster, LOOPBACK, show, pause)
        assert not acts, "the job ended before the test could act"
        self.assert_settled(summary)
        assert summary.paid + summary.fees - summary.compensation <= folder.record().max_cost
        return summary

    def assert_settled(self, summary):
        assert summary.budget + summary.compensation == (
            summary.paid + summary.fees + summary.refunded
        )
        assert self.view.escrow(summary.job) == self.view.credit(self.poster.key.address) == 0
        assert not any(
            self.view.stake_of(miner.address).bonded for miner in self.testnet.view().nodes
        )

    @property
    def funds(self):
        return self.view.balance(self.poster.key.address)


@contextmanager
def open_market(root, size, timing=QUICK, blocks=None, settings=None):
    """`settings` has changes to the configs of members, by their names."""
    testnet = Testnet(Home(Path(root)))
    try:
        testnet.start_chain(size, timing, blocks)
        for name, changes in (settings or {}).items():
            config = testnet.files.config(name)
            config.write_text(tomli_w.dumps(read_settings(config) | changes))
        for member in testnet.files.read().members:
            start_member(testnet, member.name)
        testnet.wait_until_ready()
        yield Market(testnet)
    finally:
        testnet.down()
    # A node's janitor removes its containers after the node has gone.
    wait_for(lambda: not processes_under(root))
    for log in testnet.files.root.glob("*.log"):
        assert "Traceback" not in log.read_text(), log.read_text()
