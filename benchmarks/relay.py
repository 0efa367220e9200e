"""One blob between two nodes that nobody can dial, through a relay on loopback.

    python -m benchmarks.relay [--blob-mb 100] [--bandwidth BYTES_A_SECOND]

Each of the three is a process of its own. `--bandwidth` is the relay's `limits.bandwidth`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import trio

from market.base.blobs import MAX_BLOB_BYTES
from market.protocol.messages import Card
from market.protocol.signing import Signed
from market.protocol.wire import BlobName
from market.settings.network import Network
from node.blobs.store import BlobStore
from node.blobs.transfer import fetch_blob, serve_blobs
from node.net.host import Contact
from node.net.overlay import open_overlay
from node.net.presence import Presence
from node.operator.deploy import free_ports
from node.runtime.context import node_peer
from tests.parties import MINER, NETWORK, POSTER, STRANGER, named


def network_at(listen: str) -> Network:
    return NETWORK.model_copy(update={"bootstrap": [node_peer(STRANGER, listen)]})


async def serve(role: str, listen: str, folder: str, bandwidth: int | None) -> None:
    """Prints a line once it can be reached."""

    async def store_for(_caller: Contact, _name: BlobName) -> BlobStore:
        return BlobStore(Path(folder))

    relay = (STRANGER, network_at(listen), listen, Presence(relay=True, bandwidth=bandwidth))
    source = (POSTER, network_at(listen), None, Presence())
    async with open_overlay(*(relay if role == "relay" else source)) as overlay:
        serve_blobs(overlay.peers, store_for)
        while role == "source" and not overlay.relay_count:  # noqa: ASYNC110
            await trio.sleep(0.05)
        print(overlay.peers.card.encode().decode(), flush=True)
        await trio.sleep_forever()


async def measure(folder: Path, size: int) -> None:
    listen = f"/ip4/127.0.0.1/tcp/{free_ports(1)[0]}"
    name = BlobName(job=named("job"), blob=BlobStore(folder / "source").write(os.urandom(size)))
    async with (
        trio.open_nursery() as nursery,
        open_overlay(MINER, network_at(listen), None, Presence()) as overlay,
    ):
        for role in ("relay", "source"):
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:]]
            command += ["--serve", role, listen, str(folder / role)]
            run = partial(trio.run_process, command, stdout=subprocess.PIPE, check=False)
            card = await (await nursery.start(run)).stdout.receive_some()
        source = Contact.from_card(Signed[Card].decode(card), NETWORK.domain)
        start = time.perf_counter()
        await fetch_blob(overlay.peers, BlobStore(folder / "copy"), name, [source], MAX_BLOB_BYTES)
        print(json.dumps({"mb_a_second": round(size / 1e6 / (time.perf_counter() - start), 2)}))
        nursery.cancel_scope.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blob-mb", type=int, default=100)
    parser.add_argument("--bandwidth", type=int)
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return trio.run(serve, *arguments.serve, arguments.bandwidth)
    with tempfile.TemporaryDirectory() as folder:
        return trio.run(measure, Path(folder), arguments.blob_mb * 10**6)


if __name__ == "__main__":
    main()
