"""Runs a node until it is told to stop."""

import logging
import os
import shutil
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Protocol

import trio
from eth_account.signers.local import LocalAccount
from filelock import FileLock, Timeout

from market.base.errors import InputError
from market.base.files import make_private
from market.protocol.arithmetic import EXACT
from market.protocol.lease import Lease
from market.settings.network import Network
from node.blobs.cache import BlobCache
from node.blobs.hub import Hub
from node.coordinator.backup import Backup
from node.coordinator.results import serve_results
from node.miner.miner import Miner
from node.net.overlay import open_overlay
from node.net.peers import Peers
from node.operator.config import NodeFiles
from node.operator.slots import open_slots
from node.operator.status import (
    NodeStatus,
    RecentWarnings,
    RigStatus,
    last_status,
    status_path,
    write_status,
)
from node.runtime.connection import Connection
from node.runtime.context import NodeContext, open_context
from node.runtime.relaying import follow_verifiers
from node.system.disk import lack_of_room, wait_for_room
from node.system.processes import ProcessId
from node.system.waiting import blocking, run_trio
from node.verifier.verifier import Verifier
from node.worker.rig.client import Rig
from node.worker.sandbox import sandbox_trouble

log = logging.getLogger(__name__)

_EXIT_SECONDS = 6
_METRICS_AT = "Metrics are at http://%s/metrics."


class NodeRole(Protocol):
    def serves(self, lease: Lease) -> bool: ...

    async def run(self) -> None: ...


RoleFactory = Callable[[NodeContext, NodeFiles], NodeRole]
_ROLES: dict[str, RoleFactory] = {
    "miner": Miner,
    "verifier": lambda node, files: Verifier(node, files.config, files.blobs),
}


def run_node(files: NodeFiles, connection: Connection, role: RoleFactory | None = None) -> None:
    """Run a node until SIGINT or SIGTERM. Leases that stay open are resumed at the next start."""
    if not files.config.sandbox:
        log.warning("The sandbox is off. Strangers' jobs run with this user's rights.")
    elif trouble := sandbox_trouble():
        raise InputError(
            f"This machine has no sandbox: {trouble.rstrip('.')}. To run strangers' jobs without "
            f"one, set sandbox = false in {files.path}."
        )
    service = _Service(files)
    service.run(partial(service.serve, connection, role or _ROLES[files.config.role]))


def run_relay(files: NodeFiles, network: Network, key: LocalAccount) -> None:
    """Run a relay until SIGINT or SIGTERM."""
    service = _Service(files)
    service.run(partial(service.relay, network, key))


class _Service:
    def __init__(self, files: NodeFiles) -> None:
        self._files = files
        self._process = ProcessId.of(os.getpid())
        self._warnings = RecentWarnings()
        self._miner: Miner | None = None
        self._published: NodeStatus | None = None
        # A thread that waits for the chain cannot be cancelled. Its journal makes exiting safe.
        self._forced_exit = threading.Timer(_EXIT_SECONDS, self._exit)

    def run(self, serve: Callable[[], Awaitable[None]]) -> None:
        files = self._files
        make_private(files.data)
        try:
            lock = FileLock(files.data / "running.lock", blocking=False).acquire()
        except Timeout:
            raise InputError(
                f"The node of {files.path} is already running. Stop it first."
            ) from None
        with lock, self._warnings.recording():
            if last_status(files.data):
                log.warning("The last run ended without being stopped, as in a crash or power cut.")
            try:
                run_trio(partial(self._run_until_signal, serve))
            finally:
                self._forced_exit.cancel()
            status_path(files.data).unlink(missing_ok=True)

    async def serve(self, connection: Connection, make_role: RoleFactory) -> None:
        files, config = self._files, self._files.config
        opening = open_slots(config, files.data / "workers", sandbox=config.sandbox)
        cache = await blocking(BlobCache, files.data / "cache", config.limits.cache)
        await blocking(shutil.rmtree, files.data / "workers", ignore_errors=True)
        await blocking(cache.make_room)
        await wait_for_room(files.data)
        hub = Hub(config.hub) if isinstance(config.hub, str) else None
        async with (
            opening as workers,
            open_context(
                connection, workers, config.listen, cache=cache, presence=files.presence, hub=hub
            ) as node,
        ):
            role = make_role(node, files)
            self._miner = role if isinstance(role, Miner) else None
            backup = Backup(node, files.blobs)
            if config.role == "verifier":
                serve_results(node)
                await backup.start()
            if node.watch.trouble is None and not node.watch.is_searching:
                _remove_old_blobs(files.blobs, node.watch.open_leases.values(), backup.kept)
            if config.metrics:
                # A node with no metrics does not load the HTTP server.
                from node.web.metrics import serve_metrics
                from node.web.readings import node_readings

                wallet, trouble = files.payout(node.address), partial(self._trouble, node)
                read = partial(node_readings, node, config.role, wallet, trouble)
                log.info(_METRICS_AT, await node.nursery.start(serve_metrics, config.metrics, read))
            if config.coordinator:
                # Other nodes do not load the poster's records.
                from node.coordinator.coordinator import Coordinator

                await Coordinator(node, files, config.coordinator).start()
            node.nursery.start_soon(role.run)
            await workers.working()
            if workers.trouble and not workers.rig:
                log.warning("%s", workers.trouble)
            ready = await workers.first.ready()
            log.info("The %s %s is running, with %s.", config.role, node.address, ready.kernels)
            while True:
                if lack_of_room(files.data):
                    await blocking(cache.make_room)
                await self._publish(self._status(node, role))
                with trio.move_on_after(node.network.timing.poll):
                    await node.watch.signal.changed()

    async def relay(self, network: Network, key: LocalAccount) -> None:
        config = self._files.config
        async with (
            open_overlay(key, network, config.listen, self._files.presence) as overlay,
            trio.open_nursery() as nursery,
        ):
            if config.metrics:
                from node.web.metrics import serve_metrics
                from node.web.readings import relay_readings

                read = partial(relay_readings, overlay, key.address)
                log.info(_METRICS_AT, await nursery.start(serve_metrics, config.metrics, read))
            nursery.start_soon(follow_verifiers, overlay)
            log.info("The relay is running at %s.", overlay.peers.host.get_addrs()[0])
            while True:
                await self._publish(self._peer_status(overlay.peers, overlay.trouble))
                await trio.sleep(network.timing.poll)

    async def _run_until_signal(self, serve: Callable[[], Awaitable[None]]) -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(serve)
                await anext(signals)
                log.info("Stopping.")
                if self._miner:
                    await _drain(self._miner, self._files.config.limits.drain, signals)
                self._forced_exit.start()
                nursery.cancel_scope.cancel()

    def _exit(self) -> None:
        """Exit at once. Workers and the mining script end by themselves when the node is gone."""
        status_path(self._files.data).unlink(missing_ok=True)
        os._exit(0)

    def _trouble(self, node: NodeContext) -> str | None:
        miners = self._miner.troubles if self._miner else ()
        troubles = (lack_of_room(self._files.data), node.trouble, node.workers.trouble, *miners)
        return " ".join(filter(None, troubles)) or None

    def _status(self, node: NodeContext, role: NodeRole) -> NodeStatus:
        miner, rig = self._miner, node.workers.rig
        work = {
            "hears_offers": node.gossip.has_listeners,
            "arithmetic": EXACT,
            "leases": sum(role.serves(lease) for lease in node.watch.open_leases.values()),
            "activity": miner.activity if miner else None,
            "rate": miner.bidder.rate() if miner else None,
            "rig": _rig_status(rig) if rig else None,
        }
        return self._peer_status(node.peers, self._trouble(node)).model_copy(update=work)

    def _peer_status(self, peers: Peers, trouble: str | None) -> NodeStatus:
        return NodeStatus(
            process=self._process,
            peer=self._published.peer if self._published else str(peers.host.get_addrs()[0]),
            verifiers=peers.connected_verifiers,
            trouble=trouble,
            warnings=tuple(self._warnings.lines),
        )

    async def _publish(self, status: NodeStatus) -> None:
        if status != self._published and await blocking(write_status, self._files.data, status):
            self._published = status


def _rig_status(rig: Rig) -> RigStatus:
    ranks = 1 if rig.trouble else len(rig.settings.places)
    return RigStatus(ranks=ranks, tasks=rig.tasks, shared_tasks=rig.shared_tasks)


async def _drain(miner: Miner, seconds: float, signals: AsyncIterator[int]) -> None:
    async def drain() -> None:
        with trio.move_on_after(seconds) as waiting:
            await miner.drain()
        if waiting.cancelled_caught:
            log.warning("limits.drain is up. The verifiers will close what leases are left.")
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(drain)
        await anext(signals)
        nursery.cancel_scope.cancel()


def _remove_old_blobs(blobs: Path, open_leases: Iterable[Lease], kept: set[str]) -> None:
    """Remove the blobs of jobs that ended while the node was down."""
    live_jobs = kept | {lease.bid.job for lease in open_leases}
    for folder in blobs.glob("0x*"):
        if folder.name not in live_jobs:
            shutil.rmtree(folder, ignore_errors=True)
