"""Starts, stops and describes a testnet."""

import logging
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal

from filelock import FileLock, Timeout

from ledger.chain.client import Chain, ChainError
from ledger.chain.committee import current_network
from ledger.keys import stated_address
from market.base.errors import InputError, TensorbidError
from market.base.files import write_file
from market.base.record import Record
from market.settings.network import Network, Timing
from node.operator.config import NodeFiles, load_network
from node.operator.deploy import free_ports, replace_network, with_market
from node.operator.status import read_status
from node.system.home import HOME_VARIABLE, Home
from node.system.processes import (
    ProcessId,
    last_words,
    start_process,
    stop_processes,
    uninterrupted,
)
from node.testnet.anvil import find_anvil
from node.testnet.genesis import TIMING, BlockTiming, Faucet, Size, create_network
from node.testnet.layout import NodeEntry, TestnetFiles, TestnetState

log = logging.getLogger(__name__)

_START_SECONDS = 60
_SECONDS_PER_NODE = 15
_SAVE_CHAIN_SECONDS = 5
_RUN_NODE = ("-m", "cli", "node", "run", "--config")


class _BlockTime(Record):
    version: Literal[1] = 1
    block_time: float


class NodeView(Record):
    role: Literal["miner", "verifier"]
    address: str
    wallet: str
    pid: int | None
    config: str
    cheats: bool


class TestnetView(Record):
    __test__ = False

    running: bool
    rpc_url: str
    chain_id: int
    block_time: float
    confirmations: int
    token: str
    market: str
    poster: str | None
    nodes: tuple[NodeView, ...]


class Testnet:
    __test__ = False

    def __init__(self, home: Home, tools: Home | None = None) -> None:
        """`tools` is the home that keeps a fetched anvil, if not this one."""
        self.home = home
        self.files = TestnetFiles(home)
        self._tools = (tools or home).tools

    @property
    def network(self) -> Network:
        self.files.read()
        return load_network(self.home, self.files.network)

    def up(
        self, size: Size | None = None, timing: Timing = TIMING, blocks: BlockTiming | None = None
    ) -> None:
        with self.starting(size, timing, blocks):
            pass

    @contextmanager
    def starting(
        self, size: Size | None = None, timing: Timing = TIMING, blocks: BlockTiming | None = None
    ) -> Iterator[None]:
        """Start whatever is not running. The caller's block runs while the nodes load.

        If anything fails, Ctrl-C included, a testnet that was down goes down again.
        """
        with self._exclusively():
            self._validate(size)
            self._validate_blocks(blocks)
            was_up = self.files.exists() and self.view().running
            try:
                self.start_chain(size or Size(), timing, blocks)
                for member in self.files.read().members:
                    self.start_member(member.name)
                yield
                self.wait_until_ready()
            except BaseException:
                if not was_up:
                    self._stop()
                raise

    def down(self, *, wipe: bool = False) -> None:
        with self._exclusively():
            self._stop()
            if wipe:
                if self._owns_network_file():
                    self.home.network.unlink(missing_ok=True)
                shutil.rmtree(self.files.root, ignore_errors=True)

    def faucet(self, address: str) -> int:
        return Faucet(self.home, self.network).pour(address)

    def view(self) -> TestnetView:
        state, network = self.files.read(), self.network
        return TestnetView(
            running=_pid(state.chain) is not None,
            rpc_url=network.rpc_url,
            chain_id=network.chain_id,
            block_time=self._block_time(),
            confirmations=network.confirmations,
            token=str(network.token),
            market=network.market,
            poster=stated_address(self.home.wallet) if self.home.wallet.exists() else None,
            nodes=tuple(
                NodeView(
                    **member.model_dump(include={"role", "address", "wallet", "cheats"}),
                    pid=_pid(member.process),
                    config=str(self.files.config(member.name)),
                )
                for member in state.members
            ),
        )

    def start_chain(self, size: Size, timing: Timing, blocks: BlockTiming | None = None) -> None:
        """Start the chain unless it is running. The first call deploys what the arguments say."""
        self._start_anvil()
        state, blocks = self.files.read(), blocks or BlockTiming()
        if not state.is_deployed:
            log.info("Deploying the contracts and funding the nodes.")
            members = create_network(self.home, _rpc_url(state), size, timing, blocks)
            write_file(self.files.block_time, _BlockTime(block_time=blocks.block_time).encode())
            self.files.write(state.model_copy(update={"members": members, "is_deployed": True}))
            if blocks.block_time:
                # Restart anvil, since only its command line takes fractions of a second.
                self._stop()
                self._start_anvil()
        if self.network.has_first_contract:
            self._move()
        self.files.move.unlink(missing_ok=True)
        if not self.home.network.exists():
            write_file(self.home.network, self.files.network.read_bytes())
        elif self.network.previous and (own := load_network(self.home)).has_first_contract:
            replace_network(self.home.network, with_market(own, self.network))

    def _move(self) -> None:
        # This import loads libp2p, which the other testnet commands do not need.
        from node.testnet.move import move_market, validate_no_job_runs

        validate_no_job_runs(self.home)
        log.info("Moving the testnet to the new market contract.")
        stop_processes(member.process for member in self.files.read().members if member.process)
        network = move_market(self.home, self.network)
        # Anvil saves its state as it stops, so the file never names a market that could be lost.
        self._stop()
        self._start_anvil()
        replace_network(self.files.network, network)
        log.info("Moved. `tensorbid job cancel` returns what a paused job has in the old market.")

    @uninterrupted()
    def start_member(self, name: str, command: list[str] | None = None) -> None:
        """Start a node unless it is running. `command` replaces its usual arguments to Python."""
        state, config = self.files.read(), str(self.files.config(name))
        member = next(member for member in state.members if member.name == name)
        if _pid(member.process):
            return
        usual = ["-m", "node.testnet.cheat", config] if member.cheats else [*_RUN_NODE, config]
        process = self._start([sys.executable, "-P", *(command or usual)], name)
        started = member.model_copy(update={"process": process})
        members = tuple(started if each is member else each for each in state.members)
        self.files.write(state.model_copy(update={"members": members}))

    def wait_until_ready(self) -> None:
        members = self.files.read().members
        seconds = _START_SECONDS + _SECONDS_PER_NODE * len(members)
        # Its users may have changed the verifiers, and the testnet starts only its own.
        own = {member.address for member in members}
        verifiers = own & set(current_network(self.network).committee)
        for member in members:
            is_ready = partial(self._is_ready, member, len(verifiers - {member.address}))
            self._wait_for(member.name, member.process, is_ready, seconds)

    def _is_ready(self, member: NodeEntry, verifiers: int) -> bool:
        status = read_status(NodeFiles.load(self.files.config(member.name)).data)
        if status is None or status.process.pid != _pid(member.process):
            return False
        return status.verifiers >= verifiers and (status.hears_offers or not verifiers)

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        try:
            lock = FileLock(self.home.locks / "testnet.lock", timeout=_START_SECONDS).acquire()
        except Timeout:
            raise TensorbidError("Another command is starting the testnet. Wait for it.") from None
        with lock:
            yield

    def _validate(self, size: Size | None) -> None:
        if self.files.exists() and not self.files.read().is_deployed:
            self._stop()
        if not self._owns_network_file():
            raise InputError(
                f"{self.home.network} is another network's. Move it away, or set "
                f"{HOME_VARIABLE} to a new folder for the testnet."
            )
        if size is not None and self.files.exists():
            members = self.files.read().members
            cheaters = sum(member.cheats for member in members)
            verifiers = sum(member.role == "verifier" for member in members)
            table = NodeFiles.load(self.files.config(members[0].name)).config.containers
            engine = table.engine if table else None
            found = Size(len(members) - cheaters - verifiers, verifiers, cheaters, engine)
            if found != size:
                containers = f"--containers {engine}" if engine else "no --containers"
                raise InputError(
                    f"This testnet has --miners {found.miners} --verifiers {found.verifiers} "
                    f"--cheaters {found.cheaters} and {containers}. Leave them out to resume it, "
                    "or delete it with `tensorbid testnet down --wipe`."
                )

    def _validate_blocks(self, blocks: BlockTiming | None) -> None:
        if blocks is not None and self.files.exists():
            block_time, confirmations = self._block_time(), self.network.confirmations
            if (block_time, confirmations) != (blocks.block_time, blocks.confirmations):
                raise InputError(
                    f"This testnet has --block-time {block_time:g} --confirmations "
                    f"{confirmations}. Leave them out to resume it, or delete it with "
                    "`tensorbid testnet down --wipe`."
                )

    def _block_time(self) -> float:
        path = self.files.block_time
        return _BlockTime.decode(path.read_bytes()).block_time if path.exists() else 0

    def _owns_network_file(self) -> bool:
        if not self.home.network.exists():
            return True
        if not self.files.network.exists():
            return False
        ours = self.network
        before = ours.previous_network if ours.previous else ours
        return load_network(self.home).domain in (ours.domain, before.domain)

    def _start_anvil(self) -> None:
        state = self.files.read() if self.files.exists() else TestnetState(port=free_ports(1)[0])
        if _pid(state.chain):
            return
        command = [str(find_anvil(self._tools)), "--host", "127.0.0.1", "--port", str(state.port)]
        command += ["--quiet", "--no-cors", "--accounts", "0", "--prune-history", "64"]
        command += ["--state", str(self.files.chain_state)]
        command += ["--state-interval", str(_SAVE_CHAIN_SECONDS)]
        if block_time := self._block_time():
            command += ["--block-time", str(block_time)]
        with uninterrupted():
            process = self._start(command, "chain")
            self.files.write(state.model_copy(update={"chain": process}))
        self._wait_for("chain", process, partial(_answers, _rpc_url(state)), _START_SECONDS)

    def _start(self, command: list[str], name: str) -> ProcessId:
        return start_process(command, self.files.log(name), {HOME_VARIABLE: str(self.home.root)})

    @uninterrupted()
    def _stop(self) -> None:
        """Stop every process, and delete a testnet that was never fully deployed."""
        if self.files.exists():
            state = self.files.read()
            stop_processes(member.process for member in state.members if member.process)
            stop_processes([state.chain] if state.chain else [])
            if not state.is_deployed:
                shutil.rmtree(self.files.root)

    def _wait_for(
        self, name: str, process: ProcessId | None, is_ready: Callable[[], bool], seconds: float
    ) -> None:
        deadline = time.monotonic() + seconds
        while not is_ready():
            if _pid(process) is None or time.monotonic() > deadline:
                path = self.files.log(name)
                raise TensorbidError(f"The testnet's {name} did not start: {last_words(path)}")
            time.sleep(0.05)


def _pid(process: ProcessId | None) -> int | None:
    return process.pid if process and process.find() else None


def _rpc_url(state: TestnetState) -> str:
    return f"http://127.0.0.1:{state.port}"


def _answers(rpc_url: str) -> bool:
    try:
        Chain(rpc_url).chain_id()
    except ChainError:
        return False
    return True
