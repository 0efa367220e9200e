"""What a miner holds after many jobs, and uses while idle: `python -m benchmarks.overnight`.

The miner has a real network's default timing. While it idles, the chain makes a block every 2 s.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import psutil

from market.settings.network import Timing
from node.miner.miner import WARM_SECONDS
from node.operator.config import NodeFiles
from node.operator.deploy import write_network
from node.operator.status import read_status
from node.testnet.genesis import Size
from tests.markets import Market, open_market, write_job
from tests.waiting import wait_for

MINER = "miner-1"
BLOCK_SECONDS = 2


def restart_with_defaults(market: Market) -> NodeFiles:
    """The verifier and the poster keep the testnet's timing, so that the jobs come faster."""
    market.kill(MINER)
    config = market.testnet.files.config(MINER)
    network = market.testnet.network.model_copy(update={"timing": Timing()})
    write_network(config.with_name("network.toml"), network)
    wallet = json.dumps(market.member(MINER).wallet)
    config.write_text(f'wallet = {wallet}\nnetwork = "network.toml"\n')
    market.start(MINER)
    market.testnet.wait_until_ready()
    return NodeFiles.load(config)


def megabytes(processes: list[psutil.Process]) -> float:
    return sum(process.memory_info().rss for process in processes) / 1e6


def disk(data: Path) -> str:
    """SQLite's write-ahead log is reused once it reaches 4 MB."""
    sizes = {"books": 0, "log": 0, "rest": 0}
    for path in filter(Path.is_file, data.rglob("*")):
        kind = {".sqlite": "books", ".sqlite-wal": "log"}.get(path.suffix, "rest")
        sizes[kind] += path.stat().st_size
    return ", ".join(f"{kind} {size / 1e3:,.0f} kB" for kind, size in sizes.items())


def run_jobs(market: Market, node: psutil.Process, data: Path, count: int, folder: Path) -> None:
    for number in range(1, count + 1):
        job = write_job(folder / f"job-{number}", shards=1, steps=4, seed=number)
        summary = market.run(market.file(job))
        assert summary.state == "done", summary.error
        if number == 1 or number % 10 == 0:
            wait_for(lambda: not read_status(data).leases)
            workers = node.children(recursive=True)
            print(
                f"after {number} jobs: node {megabytes([node]):.1f} MB, {len(workers)} workers "
                f"{megabytes(workers):.1f} MB, {node.num_fds()} open files, "
                f"{node.num_threads()} threads, {disk(data)}",
                flush=True,
            )


def idle(market: Market, node: psutil.Process, seconds: float) -> None:
    market.view.chain.ask("evm_setIntervalMining", BLOCK_SECONDS)
    wait_for(lambda: not node.children(), 2 * WARM_SECONDS)
    before, start = node.cpu_times(), time.monotonic()
    time.sleep(seconds)
    after, elapsed = node.cpu_times(), time.monotonic() - start
    share = (sum(after[:4]) - sum(before[:4])) / elapsed
    print(
        f"idle for {elapsed:.0f} s: {share:.2%} of a core, "
        f"{megabytes([node, *node.children(recursive=True)]):.1f} MB, {node.num_fds()} open files"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=50)
    parser.add_argument("--idle", type=float, default=150, help="seconds; 0 leaves it out")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_market(Path(scratch, "home"), Size(miners=1)) as market,
    ):
        files = restart_with_defaults(market)
        node = market.member(MINER).process.find()
        run_jobs(market, node, files.data, arguments.jobs, Path(scratch))
        if arguments.idle:
            idle(market, node, arguments.idle)


if __name__ == "__main__":
    main()
