"""A market whose chain, verifier, miners and poster each have a host and a link of their own."""

import json
import os
import signal
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import tomli_w

from benchmarks.links import Host, open_hosts
from market.protocol.spec import Spec
from market.settings.jobfile import JobFile
from node.operator.config import NodeFiles
from node.operator.status import read_status
from node.poster.records.folder import JobFolder
from node.system.home import HOME_VARIABLE, Home
from node.testnet.anvil import find_anvil
from node.testnet.genesis import TIMING, Size
from node.testnet.testnet import Testnet

TENSORBID = (sys.executable, "-P", "-m", "cli")
ROLES = ("poster", "verifier", "miner")
_LOOK_SECONDS = 0.05
_SAMPLE_SECONDS = 1
_START_SECONDS = 600
_JOB_SECONDS = 7200
_HUB_PORT = 8000


@dataclass(frozen=True)
class Usage:
    """Of a party's node and workers together."""

    cpu_seconds: float
    node_seconds: float
    """The node's own part of `cpu_seconds`."""
    memory: int
    disk: int


@dataclass
class Run:
    summary: dict[str, Any] = field(default_factory=dict)
    folder: JobFolder | None = None
    seconds_to_start: float = 0
    """From the command until a miner's worker is handed its first task, the probe aside."""
    seconds: float = 0
    """This is the time from the command to its exit."""
    uploaded: int = 0
    """The poster sent so many bytes, as its interface counts them."""
    sent: int = 0
    """By every party, as their interfaces count it."""
    samples: list[tuple[int, dict[str, Usage]]] = field(default_factory=list)
    """While training: the rounds done, and each party's usage."""

    def cpu_seconds(self, role: str, part: str = "cpu_seconds") -> float:
        (_, first), (_, last) = self.samples[0], self.samples[-1]
        names = [name for name in last if name.startswith(role)]
        return sum(getattr(last[name], part) - getattr(first[name], part) for name in names)

    def breakdown(self) -> dict[str, float]:
        """Where the cores' seconds went while it trained."""
        parts = {"nodes": self.cpu_seconds("", "node_seconds")}
        for role in ROLES:
            workers = self.cpu_seconds(role) - self.cpu_seconds(role, "node_seconds")
            parts[f"{role}s' workers"] = workers
        parts["idle or other"] = os.cpu_count() * self.summary["train_seconds"] - self.cpu_seconds(
            ""
        )
        return {name: round(seconds, 1) for name, seconds in parts.items()}

    def peak_memory(self, role: str) -> int:
        usages = (item for _, usage in self.samples for item in usage.items())
        return max(each.memory for name, each in usages if name.startswith(role))


@contextmanager
def started(command: Sequence[str], log: Path, **variables: str) -> Iterator[psutil.Popen]:
    """Ends the process, and those that it started, on the way out."""
    with log.open("w") as file:
        env = os.environ | variables
        process = psutil.Popen(command, stdout=file, stderr=file, env=env, process_group=0)
    try:
        yield process
    finally:
        for each in family(process):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Those that it left behind.
        process.wait(60)


def family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


class Cluster:
    def __init__(self, home: Home, hosts: dict[str, Host], nodes: dict[str, psutil.Popen]) -> None:
        self.home, self.hosts, self.nodes = home, hosts, nodes

        self.variables = {HOME_VARIABLE: str(home.root)}
        """The poster's commands have these."""

    def submit(self, job: JobFile, *, weigh_disk: bool = False) -> Run:
        folder, poster, run = self._write(job), self.hosts["poster"], Run()
        command = [*TENSORBID, "job", "submit", folder, "--yes", "--json", "--out", folder / "out"]
        command += ["--listen", f"/ip4/{poster.address}/tcp/0"]
        before, sent, start = set(JobFolder.all(self.home)), self._sent(), time.monotonic()
        uploaded, record = poster.sent(), None
        with started(poster.command(command), folder / "log", **self.variables) as process:
            while process.poll() is None and time.monotonic() < start + _JOB_SECONDS:
                run.folder = run.folder or next(iter(set(JobFolder.all(self.home)) - before), None)
                if run.folder:
                    record, progress = record or run.folder.record(), run.folder.progress()
                    if not run.seconds_to_start and (
                        progress.rounds_done or self._has_begun(record.spec)
                    ):
                        run.seconds_to_start = time.monotonic() - start
                    is_training = not run.samples or run.samples[-1][0] < record.rounds
                    if progress.state == "running" and is_training:
                        usage = self._usage(process, run.folder, weigh_disk)
                        run.samples.append((progress.rounds_done, usage))
                time.sleep(_SAMPLE_SECONDS if run.seconds_to_start else _LOOK_SECONDS)
        lines = (folder / "log").read_text().splitlines()
        if process.returncode:
            sys.exit("\n".join(lines[-20:]))
        run.summary, run.sent = json.loads(lines[-1]), self._sent() - sent
        run.seconds, run.uploaded = time.monotonic() - start, poster.sent() - uploaded
        return run

    def _write(self, job: JobFile) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self.home.root))
        stated = job.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        (folder / "job.toml").write_text(tomli_w.dumps(stated))
        return folder

    def _has_begun(self, spec: Spec) -> bool:
        probed = {spec.work, *spec.inputs, *spec.probe.inputs}
        for folder in Testnet(self.home).files.root.glob("miner*/*.data/workers/*/in"):
            with suppress(FileNotFoundError):
                handed = {file.name for file in folder.iterdir()}
                if spec.work in handed and handed - probed:
                    return True
        return False

    def _sent(self) -> int:
        return sum(host.sent() for host in self.hosts.values())

    def _usage(self, poster: psutil.Process, job: JobFolder, weigh_disk: bool) -> dict[str, Usage]:
        places = {name: Testnet(self.home).files.config(name).parent for name in self.nodes}
        return {
            name: _measure(process, places.get(name, job.path) if weigh_disk else None)
            for name, process in (self.nodes | {"poster": poster}).items()
        }


def _measure(process: psutil.Process, folder: Path | None) -> Usage:
    seconds, memory, sizes = [], 0, {}
    for each in family(process):
        with suppress(psutil.NoSuchProcess):
            seconds.append(sum(each.cpu_times()[:2]))
            memory += each.memory_info().rss
    for file in folder.rglob("*") if folder else ():
        with suppress(FileNotFoundError):
            status = file.stat()
            sizes[status.st_ino] = status.st_size
    return Usage(sum(seconds), sum(seconds[:1]), memory, sum(sizes.values()))


@contextmanager
def open_cluster(
    miners: int, rate: float | None, hub: Path | None = None, **limits: object
) -> Iterator[Cluster]:
    """A testnet is deployed on loopback, stopped, and started again across the hosts.

    The chain's host also stands in for a model hub, if `hub` is its folder. Nodes have `limits`.
    """
    with ExitStack() as stack:
        testnet = Testnet(Home(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        try:
            testnet.start_chain(Size(miners=miners), TIMING)
        finally:
            testnet.down()
        members = [member.name for member in testnet.files.read().members]
        names = ["chain", "poster", *members]
        rates = [None, *[rate] * (len(names) - 1)]
        hosts = dict(
            zip(names, stack.enter_context(open_hosts(len(names), rates, rates)), strict=True)
        )
        hub_url = f"http://{hosts['chain'].address}:{_HUB_PORT}"
        _move(testnet, hosts, hub is not None and hub_url, limits)
        if hub:
            serving = [sys.executable, "-m", "tests.hubs", hub, hosts["chain"].address, _HUB_PORT]
            stack.enter_context(started(hosts["chain"].command(serving), testnet.files.log("hub")))
        anvil = [find_anvil(testnet.home.tools), "--host", hosts["chain"].address, "--quiet"]
        anvil += ["--load-state", testnet.files.chain_state, "--accounts", "0"]
        stack.enter_context(started(hosts["chain"].command(anvil), testnet.files.log("chain")))
        nodes, variables = {}, {HOME_VARIABLE: str(testnet.home.root)}
        for name in members:
            command = [*TENSORBID, "node", "run", "--config", testnet.files.config(name)]
            node = started(hosts[name].command(command), testnet.files.log(name), **variables)
            nodes[name] = stack.enter_context(node)
        _wait_for_miners(testnet, nodes)
        cluster = Cluster(testnet.home, hosts, nodes)
        cluster.variables |= {"HF_ENDPOINT": hub_url} if hub else {"HF_HUB_OFFLINE": "1"}
        yield cluster


def _move(testnet: Testnet, hosts: dict[str, Host], hub: str | bool, limits: dict) -> None:
    network = tomllib.loads(testnet.files.network.read_text())
    network["rpc_url"] = f"http://{hosts['chain'].address}:8545"
    (verifier,) = network["verifiers"]
    verifier["peer"] = verifier["peer"].replace("127.0.0.1", hosts["verifier-1"].address)
    for path in (testnet.files.network, testnet.home.network):
        path.write_text(tomli_w.dumps(network))
    for member in testnet.files.read().members:
        config = tomllib.loads((path := testnet.files.config(member.name)).read_text())
        listen = config.get("listen", "/ip4/127.0.0.1/tcp/0")
        config["listen"] = listen.replace("127.0.0.1", hosts[member.name].address)
        config |= {"hub": hub, "limits": config["limits"] | limits}
        path.write_text(tomli_w.dumps(config))


def _wait_for_miners(testnet: Testnet, nodes: dict[str, psutil.Popen]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    for name, process in nodes.items():
        data = NodeFiles.load(testnet.files.config(name)).data
        while not ((status := read_status(data)) and (status.hears_offers or "verifier" in name)):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(testnet.files.log(name).read_text())
            time.sleep(0.2)
