"""Stores one of every format as real runs write it: `python -m tests.frozen.record NAME`.

Run it when a format changes, and keep the older samples. Its keys guard nothing but play money.
"""

import json
import shutil
import sqlite3
import sys
import tarfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ledger.chain.client import ChainError
from ledger.keys import load_key
from market.base.errors import TensorbidError
from node.operator.config import load_network
from node.operator.deploy import free_ports
from node.poster.records.advice import stop_for
from node.poster.records.folder import JobFolder
from node.runtime.connection import Connection
from node.system.home import Home
from tests.commands import Terminal, finish
from tests.waiting import wait_for

STORED = Path(__file__).with_name("stored")
PLACE = Path("/tmp/tensorbid-sample")
"""Job records name their output folders in full."""
LEFT_OUT = (
    "*.log",
    "*.lock",
    "*-shm",
    "*-wal",
    "*.png",
    "tools",
    "miner-2",
    "work*",
    "chain.json",
    "__pycache__",
)
TABLE = "a,b,kind\n" + "".join(f"{n % 7},{n % 5},{'xy'[n % 7 > 3]}\n" for n in range(60))
JOB = """
[model]
factory = "model.py:build"
[data]
path = "table.csv"
label = "kind"
[train]
shards = 2
steps = {steps}
round_steps = 1
batch_size = 4
[pay]
budget = "10"
"""


def write_training(name, steps):
    (folder := PLACE / name).mkdir(parents=True)
    (folder / "model.py").write_text(
        "import torch\n\n\ndef build():\n    return torch.nn.Linear(2, 2)\n"
    )
    (folder / "table.csv").write_text(TABLE)
    (folder / "job.toml").write_text(JOB.format(steps=steps))
    return folder


def submit(terminal, job, *flags):
    return terminal.json("job", "submit", job, "--yes", "--out", job / "out", *flags)


def pause_a_job(terminal, home):
    def folder():
        return next((f for f in JobFolder.all(home) if f not in earlier and f.rounds()), None)

    earlier = JobFolder.all(home)
    poster = terminal.start("job", "submit", write_training("paused", 400), "--yes")
    while not folder():
        assert poster.poll() is None
        time.sleep(0.01)
    poster.kill()
    poster.communicate()
    folder().write_stop(stop_for(folder(), TensorbidError("Stopped.")))


def on_a_chain(home):
    terminal = Terminal(home.root)
    terminal.run("testnet", "up", "--miners", 2)
    try:
        submit(terminal, write_training("training", 2))
        terminal.run("job", "new", "wasm", PLACE / "batch")
        for page in (PLACE / "batch" / "pages").iterdir():
            page.unlink()
        for count in range(3):
            (PLACE / "batch" / "pages" / f"{count}.txt").write_text("word " * count)
        submit(terminal, PLACE / "batch")
        held = submit(terminal, write_training("handed-off", 2), "--hand-off")
        terminal.run("job", "watch", held["job"])
        pause_a_job(terminal, home)
        jobs = terminal.json("job", "list")
        leave_a_transaction(home)
    finally:
        terminal.run("testnet", "down")
    return jobs


def leave_a_transaction(home):
    network = load_network(home)
    hasty = network.model_copy(update={"timing": network.timing.model_copy(update={"chain": 1})})
    poster = Connection.open(home, hasty, load_key(home.wallet), home.poster_data)
    poster.view.chain.web3.provider.make_request("evm_setAutomine", [False])
    with suppress(ChainError):
        poster.account.stake(1)


@contextmanager
def running(terminal, *flags):
    node = terminal.start("node", "run", *flags)
    try:
        yield
    finally:
        node.terminate()
        finish(node)


def with_no_chain(keeper_home, home):
    keeper, miner = Terminal(keeper_home.root), Terminal(home.root)
    flags = miner.run("network", "join").stdout.split()
    keeper.run("network", "create", "--port", free_ports(1)[0], *flags)
    shutil.copy(keeper_home.network, home.network)
    with running(keeper), running(miner):
        wait_for(lambda: list(home.root.glob("*.data/peers-*.json")))
        submit(miner, write_training("free", 1))
        return miner.json("job", "list")


def keep_formats(member):
    return None if any(map(Path(member.name).match, LEFT_OUT)) else member


def main():
    target = STORED / f"{sys.argv[1]}.tar.xz"
    PLACE.mkdir()
    try:
        jobs = {
            "chain": on_a_chain(Home(PLACE / "chain")),
            "member": with_no_chain(Home(PLACE / "keeper"), Home(PLACE / "member")),
        }
        for path in PLACE.rglob("*.sqlite"):
            with closing(sqlite3.connect(path)) as database:
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        (PLACE / "jobs.json").write_text(json.dumps(jobs, indent=1))
        with tarfile.open(target, "x:xz") as archive:
            archive.add(PLACE, ".", filter=keep_formats)
    finally:
        shutil.rmtree(PLACE)


if __name__ == "__main__":
    main()
