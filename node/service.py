"""Runs a miner or a verifier until it is told to stop."""

import logging
import os
import shutil
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

import trio
from filelock import FileLock, Timeout

from market.errors import InputError
from market.files import write_file
from market.lease import Lease
from node.cache import BlobCache
from node.config import NodeConfig, NodeFiles
from node.connection import Connection
from node.miner.miner import Miner
from node.party import Party, open_party
from node.processes import ProcessId
from node.status import NodeStatus, status_path
from node.verifier.verifier import Verifier
from node.waiting import blocking, run_trio
from node.worker.sandbox import sandbox_trouble
from node.workers import open_workers

log = logging.getLogger(__name__)


class Role(Protocol):
    def serves(self, lease: Lease) -> bool: ...

    async def run(self) -> None: ...


RoleFactory = Callable[[Party, NodeConfig, Path], Role]
_ROLES: dict[str, RoleFactory] = {"miner": Miner, "verifier": Verifier}


def run_node(files: NodeFiles, connection: Connection, role: RoleFactory | None = None) -> None:
    """Returns on SIGINT or SIGTERM. Open leases are taken up again at the next start."""
    if not files.config.sandbox:
        log.warning("The sandbox is off. Strangers' jobs run with this user's rights.")
    elif trouble := sandbox_trouble():
        raise InputError(
            f"This machine has no sandbox: {trouble.rstrip('.')}. To run strangers' jobs without "
            f"one, set sandbox = false in {files.path}."
        )
    lock = FileLock(files.data / "running.lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"The node of {files.path} is already running. Stop it first.") from None
    try:
        run_trio(partial(_run_until_signal, files, connection, role or _ROLES[files.config.role]))
    finally:
        status_path(files.data).unlink(missing_ok=True)
        lock.release()


async def _run_until_signal(files: NodeFiles, connection: Connection, role: RoleFactory) -> None:
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_serve, files, connection, role)
            await anext(signals)
            log.info("Stopping.")
            nursery.cancel_scope.cancel()


async def _serve(files: NodeFiles, connection: Connection, make_role: RoleFactory) -> None:
    config, blobs = files.config, files.data / "blobs"
    cache = await blocking(BlobCache, files.data / "cache", config.limits.cache)
    async with (
        open_workers(
            files.data / "workers",
            sandbox=config.sandbox,
            device=config.devices[0],
            memory=config.limits.memory,
            classes=config.classes,
        ) as workers,
        open_party(connection, workers, config.listen, cache=cache) as party,
    ):
        role = make_role(party, config, blobs)
        if party.watch.trouble is None:
            _sweep(blobs, {lease.bid.job for lease in party.watch.open_leases.values()})
        party.nursery.start_soon(role.run)
        ready = await workers.first.ready()
        log.info("The %s %s is running: %s.", config.role, party.address, ready.arithmetic)
        await _publish_status(files, party, role, ready.arithmetic)


def _sweep(blobs: Path, live_jobs: set[str]) -> None:
    """Remove the blobs of jobs that ended while the node was down."""
    for folder in blobs.glob("0x*"):
        if folder.name not in live_jobs:
            shutil.rmtree(folder, ignore_errors=True)


async def _publish_status(files: NodeFiles, party: Party, role: Role, arithmetic: str) -> None:
    process, published = ProcessId.of(os.getpid()), None
    while True:
        status = NodeStatus(
            process=process,
            peer=str(party.peers.host.get_addrs()[0]),
            arithmetic=arithmetic,
            verifiers=party.peers.connected_verifiers,
            hears_offers=party.gossip.has_listeners,
            leases=sum(role.serves(lease) for lease in party.watch.open_leases.values()),
            trouble=party.trouble,
        )
        if status != published:
            await blocking(write_file, status_path(files.data), status.encode())
            published = status
        await party.watch.signal.changed()
