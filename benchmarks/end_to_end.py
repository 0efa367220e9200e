"""Measures the product from outside, through its command: `make bench`.

It times `--help` and the demo, and counts a four-miner job's gas.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from web3 import HTTPProvider, Web3

ROOT = Path(__file__).resolve().parent.parent
TENSORBID = Path(sys.executable).with_name("tensorbid")
DEMO_RUNS = 3


def tensorbid(*arguments: object) -> Any:
    command = [str(part) for part in (TENSORBID, *arguments, "--json")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3600, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


@contextmanager
def two_miners() -> Iterator[Path]:
    """Run a testnet in a new home, and yield a folder that goes with it."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TENSORBID_HOME"] = f"{scratch}/home"
        try:
            tensorbid("testnet", "up", "--miners", 2)
            yield Path(scratch)
        finally:
            tensorbid("testnet", "down")


def seconds(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run([str(part) for part in command], capture_output=True, check=True, timeout=60)
    return time.perf_counter() - start


def measure_help() -> None:
    ours = statistics.median(seconds(TENSORBID, "--help") for _ in range(9))
    torch = seconds(sys.executable, "-c", "import torch")
    print(f"--help: {ours:.2f} s, {ours / torch:.2f} of the time to import torch")


def measure_demo() -> None:
    for _ in range(DEMO_RUNS):
        start = time.perf_counter()
        job = tensorbid("demo")
        took, accuracy = time.perf_counter() - start, job["metrics"]["accuracy"]
        print(f"demo: {took:.1f} s, {job['train_seconds'] / took:.0%} training, {accuracy:.1%}")


def measure_gas(folder: Path, testnet: dict[str, Any], rounds: int) -> int:
    """Every transaction on the chain, from the escrow's approval to the last claim."""
    digits = ROOT / "node/testnet/digits/digits.csv"
    (folder / "job.toml").write_text(
        f'[model]\nname = "mlp"\n[data]\npath = "{digits}"\nlabel = "digit"\n'
        f'[train]\nshards = 4\nsteps = {rounds}\nround_steps = 1\n[pay]\nbudget = "100"\n'
    )
    eth = Web3(HTTPProvider(testnet["rpc_url"])).eth
    first = eth.block_number + 1
    tensorbid("job", "submit", folder, "--yes")
    for node in testnet["nodes"]:
        tensorbid("rewards", "claim", "--config", node["config"])
    return sum(eth.get_block(number)["gasUsed"] for number in range(first, eth.block_number + 1))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["TENSORBID_HOME"] = str(folder / "home")
        measure_help()
        measure_demo()
        try:
            for rounds in (10, 200):
                # A new chain each time: a wallet's first tokens cost the most to store.
                gas = measure_gas(folder, tensorbid("testnet", "up", "--miners", 4), rounds)
                print(f"gas, 4 miners, {rounds} rounds: {gas:,}")
                tensorbid("testnet", "down", "--wipe")
        finally:
            tensorbid("testnet", "down")


if __name__ == "__main__":
    main()
