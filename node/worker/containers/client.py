"""This is the node's side of the worker that drives a container engine."""

import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from pathlib import Path

import psutil

from market.base.errors import InputError
from node.system.waiting import blocking, shielded
from node.worker.calls import Launch, Live
from node.worker.client import Worker, plan_launch
from node.worker.containers.engine import Engine, EngineError
from node.worker.containers.settings import Containers
from node.worker.process import WorkerProcess

log = logging.getLogger(__name__)

_SWEEPS = 3
_LAST_SWEEP_SECONDS = 30
_PASSED_ON = (
    *("PATH", "PYTHONPATH", "HOME", "TMPDIR", "XDG_", "DBUS_SESSION_BUS_ADDRESS"),
    *("DOCKER_", "CONTAINER", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"),
)


class _EngineProcess(WorkerProcess):
    def _limited_to(self, memory: int | None, live: Live | None) -> AbstractContextManager[None]:
        """Leave a call's limit to the process, since containers would inherit the kernel's."""
        return nullcontext()


class ContainerWorker(Worker):
    """This worker has no sandbox, since it starts the engine. The container is the sandbox."""

    most_idle = 2
    """Each process keeps its poster's images on the disk."""
    process_type = _EngineProcess

    def __init__(self, launch: Launch, settings: Containers, machine: str) -> None:
        super().__init__(launch)
        self.settings = settings
        self.machine = machine

    def command(self, launch: Launch) -> tuple[list[str], dict[str, str]]:
        arguments = launch.encode().decode(), self.settings.model_dump_json(), self._launch.folder
        passed = {k: v for k, v in os.environ.items() if k.startswith(_PASSED_ON)}
        return [sys.executable, "-P", "-m", "node.worker.containers.worker", *arguments], passed


@asynccontextmanager
async def open_container_worker(
    folder: Path, settings: Containers, memory: int | None = None
) -> AsyncIterator[ContainerWorker]:
    """Remove whatever a power cut left behind, and yield a worker that starts when first needed."""
    engine = Engine(settings, folder)
    try:
        machine = await blocking(engine.check)
    except EngineError as error:
        raise InputError(
            f"Containers cannot run here: {error}. Mend that, or remove [containers] from the "
            "node's config."
        ) from None
    await _sweep(engine)
    memory = memory or psutil.virtual_memory().total // 2
    launch = plan_launch(folder, "cpu", memory, 1, sandbox=False)
    worker = ContainerWorker(launch, settings, machine)
    try:
        yield worker
    finally:
        await worker.stop()
        # Whoever stops a node may kill its janitor the moment that the node has gone.
        with shielded(_LAST_SWEEP_SECONDS):
            await _sweep(engine)


async def _sweep(engine: Engine) -> None:
    """Remove the containers and images. Retry, since a janitor may be removing them as well."""
    for tries_left in reversed(range(_SWEEPS)):
        try:
            await blocking(engine.sweep, earlier=True)
            return
        except EngineError as error:
            if not tries_left:
                log.warning("Cannot remove this node's containers and images: %s", error)
