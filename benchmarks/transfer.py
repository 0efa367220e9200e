"""Blobs between real nodes: one large blob on loopback, and a checkpoint over slow uplinks.

    python -m benchmarks.transfer [--blob-mb 500] [--checkpoint-mb 20] [--json FILE]

Every node is a process of its own. A fetch is timed from before its first dial until the blob is
flushed to disk. Extra memory is a process's peak over what it held just before.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import trio
from eth_account import Account

from benchmarks.links import Host, open_hosts
from benchmarks.memory import memory
from market.base.blobs import MAX_BLOB_BYTES, digest_of
from market.base.errors import PeerError, TensorbidError
from market.protocol.messages import Card
from market.protocol.signing import Signed
from market.protocol.wire import BlobName
from market.settings.network import Network, Verifier
from node.blobs.store import BlobStore, manifest_of_file
from node.blobs.transfer import fetch_blob, serve_blobs
from node.net.host import Contact, open_host, peer_id
from node.net.peers import Peers
from node.system.waiting import blocking

MB, MIB = 10**6, 1 << 20
JOB = digest_of(b"transfer")
FETCH_SECONDS = 600


def unused_network() -> Network:
    """Nodes need one to sign their cards for. Its chain and verifier are never contacted."""
    nobody = Account.create().address
    verifier = Verifier(address=nobody, peer=f"/ip4/127.0.0.1/tcp/0/p2p/{peer_id(bytes(32))}")
    contract = "0x" + "11" * 20
    return Network(
        rpc_url="http://127.0.0.1:1",
        chain_id=31337,
        token=contract,
        market=contract,
        threshold=1,
        verifiers=[verifier],
    )


class CountingPeers(Peers):
    received = 0

    async def call(self, *args):
        reply = await super().call(*args)
        self.received += len(reply) if isinstance(reply, bytes) else 0
        return reply


async def run_node(folder: Path, address: str) -> None:
    """Prints its card. Then each line of input asks for a fetch, or for figures alone."""

    async def store_for(_caller: Contact, _name: BlobName) -> BlobStore:
        return store

    async def no_others() -> list[Contact]:
        return []

    key, network, store = Account.create(), unused_network(), BlobStore(folder)
    async with open_host(bytes(key.key), f"/ip4/{address}/tcp/0") as host:
        peers = CountingPeers(host, key, network)
        serve_blobs(peers, store_for)
        # This forgets the peak that the imports reached.
        Path("/proc/self/clear_refs").write_text("5")
        idle_memory, idle_cpu = memory("VmRSS"), time.process_time()
        print(json.dumps(peers.card.encode().decode()), flush=True)
        while line := await blocking(sys.stdin.readline):
            order, started, error = json.loads(line), time.perf_counter(), None
            if order:
                cards = [Signed[Card].decode(card.encode()) for card in order["cards"]]
                sources = [Contact.from_card(card, network.domain) for card in cards]
                name = BlobName(job=JOB, blob=order["blob"])
                helpers = no_others if order.get("trades") else None
                try:
                    with trio.fail_after(FETCH_SECONDS):
                        await fetch_blob(peers, store, name, sources, MAX_BLOB_BYTES, helpers)
                except PeerError as failure:
                    error = str(failure)
            figures = {
                "seconds": time.perf_counter() - started,
                "cpu_seconds": time.process_time() - idle_cpu,
                "extra_mb": (memory("VmHWM") - idle_memory) / MB,
                "received": peers.received,
                "error": error,
            }
            print(json.dumps(figures), flush=True)


class Node:
    def __init__(self, process: subprocess.Popen, folder: Path) -> None:
        self.process = process
        self.store = BlobStore(folder)
        self.card = self.answer()

    def order(self, **order: object) -> None:
        print(json.dumps(order), file=self.process.stdin, flush=True)

    def answer(self):
        if not (line := self.process.stdout.readline()):
            raise TensorbidError("A node stopped.")
        return json.loads(line)

    def figures(self) -> dict:
        self.order()
        return self.answer()

    def fetch(self, blob: str, sources: list["Node"]) -> dict:
        self.order(blob=blob, cards=[source.card for source in sources])
        figures = self.answer()
        if figures["error"] or manifest_of_file(self.store.path(blob)).digest != blob:
            raise TensorbidError(f"The blob did not arrive whole: {figures['error']}")
        self.store.discard(blob)
        return figures


@contextmanager
def start_node(folder: Path, host: Host | None = None) -> Iterator[Node]:
    address = host.address if host else "127.0.0.1"
    argv = [sys.executable, "-m", "benchmarks.transfer", "--node", str(folder), address]
    with subprocess.Popen(
        host.command(argv) if host else argv,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield Node(process, folder)
        finally:
            process.kill()


def random_blob(folder: Path, size: int) -> str:
    store, path = BlobStore(folder), folder / "new"
    with path.open("wb") as file:
        for start in range(0, size, MIB):
            file.write(os.urandom(min(MIB, size - start)))
    blob = store.adopt(path)
    store.flush(blob)
    return blob


def measure_loopback(folder: Path, size: int) -> dict:
    blob = random_blob(folder / "held", size)
    with start_node(folder / "held") as server, start_node(folder / "fetched") as fetcher:
        fetched, served = fetcher.fetch(blob, [server]), server.figures()
        before_cut = cut_half_way(fetcher, server, blob, size) - fetched["received"]
    with start_node(folder / "held") as server, start_node(folder / "fetched") as fetcher:
        after_cut = fetcher.fetch(blob, [server])["received"]
    return {
        "blob_mb": size / MB,
        "mib_per_second": size / MIB / fetched["seconds"],
        "fetcher_extra_mb": fetched["extra_mb"],
        "server_extra_mb": served["extra_mb"],
        "fetcher_cpu_seconds": fetched["cpu_seconds"],
        "server_cpu_seconds": served["cpu_seconds"],
        "mb_before_cut": before_cut / MB,
        "mb_after_cut": after_cut / MB,
        # Of whole replies, the manifest included. The two that the cut broke off are not counted.
        "mb_fetched_twice": (before_cut + after_cut - size) / MB,
    }


def cut_half_way(fetcher: Node, server: Node, blob: str, size: int) -> int:
    """Kills the server. Returns all that the fetcher has ever received."""
    part = fetcher.store.path(blob).with_suffix(".part")
    fetcher.order(blob=blob, cards=[server.card])
    deadline = time.monotonic() + FETCH_SECONDS
    while blob not in fetcher.store and time.monotonic() < deadline:
        with suppress(FileNotFoundError):
            if part.stat().st_size >= size // 2:
                break
        time.sleep(0.002)
    server.process.kill()
    figures = fetcher.answer()
    if not figures["error"]:
        raise TensorbidError("The blob arrived before the cut. Give a larger --blob-mb.")
    return figures["received"]


def measure_uplinks(folder: Path, size: int, count: int, rate: float) -> dict:
    blob = random_blob(folder / "held", size)
    with open_hosts(count + 1, up=rate) as (newcomer, *hosts), ExitStack() as stack:
        servers = [stack.enter_context(start_node(folder / "held", host)) for host in hosts]

        def fetch_from(sources: list[Node]) -> tuple[float, float]:
            with start_node(folder / "fetched", newcomer) as fetcher:
                before = newcomer.received()
                return fetcher.fetch(blob, sources)["seconds"], (newcomer.received() - before) / MB

        (one, one_mb), (several, several_mb) = fetch_from(servers[:1]), fetch_from(servers)
    return {
        "checkpoint_mb": size / MB,
        "peers": count,
        "uplink_mbit": rate,
        "seconds_from_one": one,
        "seconds_from_all": several,
        "times_faster": one / several,
        "wire_mb_from_one": one_mb,
        "wire_mb_from_all": several_mb,
    }


def measure_trading(folder: Path, size: int, count: int, rate: float) -> dict:
    """Several peers fetch one blob at once, from its owner alone and then from each other too."""
    blob, figures = random_blob(folder / "held", size), {}
    with open_hosts(count + 1, rate, rate) as (first, *hosts), ExitStack() as stack:
        owner = stack.enter_context(start_node(folder / "held", first))
        peers = [stack.enter_context(start_node(folder / h.address, h)) for h in hosts]
        for way, trades in (("apart", False), ("trading", True)):
            before = first.sent()
            for peer in peers:
                others = [each.card for each in peers if trades and each is not peer]
                peer.order(blob=blob, cards=[owner.card, *others], trades=trades)
            answers = [peer.answer() for peer in peers]
            if errors := [each["error"] for each in answers if each["error"]]:
                raise TensorbidError(errors[0])
            figures[f"seconds_{way}"] = max(each["seconds"] for each in answers)
            figures[f"owners_copies_{way}"] = (first.sent() - before) / size
            for peer in peers:
                peer.store.discard(blob)
    return figures


TARGETS = {
    "mib_per_second": "at least 60",
    "fetcher_extra_mb": "under 200",
    "server_extra_mb": "under 200",
    "times_faster": "at least 2.3",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--blob-mb", type=float, default=500, help="0 leaves that part out")
    parser.add_argument("--checkpoint-mb", type=float, default=20, help="0 leaves that part out")
    parser.add_argument("--peers", type=int, default=3)
    parser.add_argument("--uplink", type=float, default=20, help="in Mbit/s")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--node", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.node:
        return trio.run(run_node, Path(options.node[0]), options.node[1])
    if min(options.blob_mb, options.checkpoint_mb) < 0 or options.peers < 1:
        parser.error("sizes cannot be negative, and there must be a peer")
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        if size := int(options.blob_mb * MB):
            figures |= measure_loopback(Path(folder, "loopback"), size)
        if size := int(options.checkpoint_mb * MB):
            figures |= measure_uplinks(Path(folder, "links"), size, options.peers, options.uplink)
            figures |= measure_trading(Path(folder, "trade"), size, options.peers, options.uplink)
    print(json.dumps(figures))
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2) + "\n")
    print("\n| Measure | Result | Target |\n|---|---|---|")
    for name, value in figures.items():
        print(f"| {name} | {round(value, 2):g} | {TARGETS.get(name, '')} |")
    return None


if __name__ == "__main__":
    try:
        main()
    except TensorbidError as error:
        sys.exit(str(error))
