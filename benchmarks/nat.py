"""Paid jobs between a miner and a poster that are each behind a NAT of their own.

    python -m benchmarks.nat [--delay 0.05] [--loss 0.01] [SCENARIO ...]

Both have default settings, and a network.toml that gives one address: the bootstrap relay's. The
verifier is named by its peer id alone. Timing is a real network's, not the testnet's. It fails
unless every job is done and paid, on one lease, with nobody slashed.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

import psutil
import tomli_w

from benchmarks.cluster import TENSORBID, started
from benchmarks.links import Host, Household, open_hosts, open_household
from ledger.keys import load_key
from market.settings.network import Timing
from node.operator.config import NodeFiles, init_node
from node.operator.status import read_status
from node.poster.records.folder import JobFolder
from node.runtime.context import node_peer
from node.system.home import HOME_VARIABLE, Home
from node.testnet.anvil import find_anvil
from node.testnet.genesis import TIMING, Size
from node.testnet.testnet import Testnet

PARTITION_SECONDS = 30
_WAIT_SECONDS = 600
_LISTEN = "/ip4/{}/tcp/4801"


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Gave up waiting for {what}.")
        time.sleep(0.1)


def edit(path: Path, **changes: object) -> None:
    path.write_text(tomli_w.dumps(tomllib.loads(path.read_text()) | changes))


class Stage:
    """A deployed market whose parties can be put on any hosts."""

    def __init__(self, stack: ExitStack, folder: Path, chain: Host) -> None:
        self.testnet = Testnet(Home(folder), Home.default())
        self.home, self.files = self.testnet.home, self.testnet.files
        self.nodes: dict[str, psutil.Popen] = {}
        self._stack = stack
        try:
            self.testnet.start_chain(Size(miners=1), TIMING)
        finally:
            self.testnet.down()
        anvil = [find_anvil(Home.default().tools), "--host", chain.address, "--quiet"]
        anvil += ["--load-state", self.files.chain_state, "--accounts", "0"]
        stack.enter_context(started(chain.command(anvil), self.files.log("chain")))
        (verifier,) = tomllib.loads(self.files.network.read_text())["verifiers"]
        self.describe(
            rpc_url=f"http://{chain.address}:8545",
            timing=Timing().model_dump(),
            verifiers=[verifier | {"peer": verifier["peer"].rpartition("/")[2]}],
        )
        edit(self.files.config("verifier-1"), listen=_LISTEN.format("0.0.0.0"))

    def describe(self, **changes: object) -> None:
        for path in (self.files.network, self.home.network):
            edit(path, **changes)

    def start(self, name: str, host: Host) -> None:
        command = host.command([*TENSORBID, "node", "run", "--config", self.files.config(name)])
        self.nodes[name] = self._stack.enter_context(self._started(command, name))

    def stop(self, name: str) -> None:
        self.nodes[name].kill()
        self.nodes.pop(name).wait(_WAIT_SECONDS)

    def wait_for_miner(self) -> None:
        def is_ready() -> bool:
            for name, node in self.nodes.items():
                if node.poll() is not None:
                    sys.exit(self.files.log(name).read_text())
            return bool((status := read_status(data)) and status.hears_offers)

        data = NodeFiles.load(self.files.config("miner-1")).data
        wait_for(is_ready, "the miner to join")

    def ask(self, host: Host, *arguments: str | Path) -> Any:
        command = ["env", f"{HOME_VARIABLE}={self.home.root}", *TENSORBID, *arguments, "--json"]
        done = subprocess.run(host.command(command), capture_output=True, timeout=_WAIT_SECONDS)
        return json.loads(done.stdout or sys.exit(done.stderr.decode()))

    def submit(self, host: Host, midway: Callable[[], None] = lambda: None) -> dict[str, Any]:
        folder = Path(tempfile.mkdtemp(dir=self.home.root))
        digits = package_files("node.testnet") / "digits"
        job = tomllib.loads((digits / "job.toml").read_text())
        job["data"]["path"], job["train"]["shards"] = str(digits / "digits.csv"), 1
        (folder / "job.toml").write_text(tomli_w.dumps(job))
        command = [*TENSORBID, "job", "submit", folder, "--yes", "--json", "--out", folder / "out"]
        earlier, start = set(JobFolder.all(self.home)), time.monotonic()

        def is_midway() -> bool:
            jobs = set(JobFolder.all(self.home)) - earlier
            return any(2 * job.progress().rounds_done >= job.record().rounds for job in jobs)

        with self._started(host.command(command), "poster") as poster:
            wait_for(lambda: is_midway() or poster.poll() is not None, "the job's middle")
            midway()
            wait_for(lambda: poster.poll() is not None, "the job's end")
        log = self.files.log("poster").read_text()
        if poster.returncode:
            sys.exit(log)
        summary = json.loads(log.splitlines()[-1])
        is_clean = all(miner["slashed"] == "0" for miner in summary["miners"])
        if summary["paid"] == "0" or not is_clean or log.count("Hired ") != 1:
            sys.exit(log)
        figures = {name: summary[name] for name in ("state", "train_seconds", "paid")}
        return figures | {"seconds": round(time.monotonic() - start, 1)}

    def _started(self, command: list[str], name: str) -> Any:
        return started(command, self.files.log(name), **{HOME_VARIABLE: str(self.home.root)})


class Internet:
    def __init__(self, stack: ExitStack, folder: Path, delay: float, loss: float) -> None:
        chain, self.relay, self.verifier, *routers = stack.enter_context(open_hosts(5))
        self.miner, self.poster = (
            stack.enter_context(open_household(router, delay, loss)) for router in routers
        )
        self.stage = stage = Stage(stack, folder, chain)
        listen = _LISTEN.format(self.relay.address)
        values = {"role": "relay", "listen": listen, "network": "../network.toml"}
        relay = init_node(stage.files.config("relay"), values)
        stage.describe(bootstrap=[node_peer(load_key(relay.keystore), listen)])
        for name, host in (("relay", self.relay), ("verifier-1", self.verifier)):
            stage.start(name, host)
        stage.start("miner-1", self.miner.machine)
        stage.wait_for_miner()

    def job(self, midway: Callable[[], None] = lambda: None) -> dict[str, Any]:
        before = self.relay.sent()
        figures = self.stage.submit(self.poster.machine, midway)
        return figures | {"bytes_from_bootstrap": self.relay.sent() - before}

    def partitioned(self, *households: Household) -> dict[str, Any]:
        def cut() -> None:
            with ExitStack() as stack:
                for household in households:
                    stack.enter_context(household.cut_off())
                time.sleep(PARTITION_SECONDS)

        return self.job(cut)

    def doctor(self) -> Any:
        config = self.stage.files.config("miner-1")
        return self.stage.ask(self.miner.machine, "node", "doctor", "--config", config)


@contextmanager
def scratch() -> Iterator[tuple[ExitStack, Path]]:
    """The logs are shown if anything fails."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        try:
            yield stack, Path(folder)
        except BaseException:
            for log in sorted(Path(folder).rglob("*.log")):
                print(f"--- {log.name}\n{log.read_text()[-3000:]}", file=sys.stderr)
            raise


def on_a_lan() -> dict[str, Any]:
    """No address at all is given, and every party finds the verifier by mDNS."""
    with scratch() as (stack, folder):
        chain, verifier, miner, poster = stack.enter_context(open_hosts(4))
        stage = Stage(stack, folder, chain)
        stage.describe(mdns=True)
        stage.start("verifier-1", verifier)
        stage.start("miner-1", miner)
        stage.wait_for_miner()
        return stage.submit(poster) | {"miners_listed": len(stage.ask(poster, "resources"))}


SCENARIOS: dict[str, Callable[[Internet], Any]] = {
    "doctor": Internet.doctor,
    "plain": Internet.job,
    "miner-cut-off": lambda net: net.partitioned(net.miner),
    "poster-cut-off": lambda net: net.partitioned(net.poster),
    "both-cut-off": lambda net: net.partitioned(net.miner, net.poster),
    "bootstrap-killed-midway": lambda net: net.job(lambda: net.stage.stop("relay")),
    "new-job-without-bootstrap": Internet.job,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=0.05, help="seconds, each way, each home")
    parser.add_argument("--loss", type=float, default=0.01, help="a share, each way, each home")
    parser.add_argument("scenarios", nargs="*", help=f"of {', '.join(SCENARIOS)} and lan")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    chosen = arguments.scenarios or [*SCENARIOS, "lan"]
    if unknown := set(chosen) - {*SCENARIOS, "lan"}:
        parser.error(f"unknown scenario {unknown.pop()}")
    if behind_nat := [name for name in SCENARIOS if name in chosen]:
        with scratch() as (stack, folder):
            net = Internet(stack, folder, arguments.delay, arguments.loss)
            for name in behind_nat:
                if name == "new-job-without-bootstrap" and "relay" in net.stage.nodes:
                    net.job(lambda: net.stage.stop("relay"))  # A poster has to have joined once.
                print(name, json.dumps(SCENARIOS[name](net)), flush=True)
    if "lan" in chosen:
        print("lan", json.dumps(on_a_lan()), flush=True)


if __name__ == "__main__":
    main()
