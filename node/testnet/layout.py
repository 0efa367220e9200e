"""Stores which nodes a testnet has, and which processes are running them."""

from pathlib import Path
from typing import Literal

from market.base.errors import InputError
from market.base.files import write_file
from market.base.record import Record
from node.system.home import Home
from node.system.processes import ProcessId


class NodeEntry(Record):
    name: str
    role: Literal["miner", "verifier"]
    address: str
    wallet: str
    cheats: bool = False
    process: ProcessId | None = None


class TestnetState(Record):
    version: Literal[1] = 1
    port: int
    chain: ProcessId | None = None
    members: tuple[NodeEntry, ...] = ()
    is_deployed: bool = False


class TestnetFiles:
    __test__ = False

    def __init__(self, home: Home) -> None:
        self.root = home.testnet
        self.chain_state = self.root / "chain.json"
        self.block_time = self.root / "clock.json"
        self.faucet_key = self.root / "faucet.json"
        self.network = self.root / "network.toml"
        self.move = self.root / "move.json"
        self._state = self.root / "testnet.json"

    def config(self, name: str) -> Path:
        return self.root / name / "node.toml"

    def log(self, name: str) -> Path:
        return self.root / f"{name}.log"

    def exists(self) -> bool:
        return self._state.exists()

    def read(self) -> TestnetState:
        if not self.exists():
            raise InputError("There is no testnet here. Start one with `tensorbid testnet up`.")
        return TestnetState.decode(self._state.read_bytes())

    def write(self, state: TestnetState) -> None:
        write_file(self._state, state.encode())
