"""The node's side of a rig: one worker to the rest of the node, and a process for each rank."""

import logging
import os
import resource
import shlex
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

import trio

from market.errors import PeerError
from market.record import Digest
from node.rig.miner.settings import RigSettings
from node.store import BlobStore
from node.waiting import ungrouped
from node.worker.calls import Call, Ready, Run
from node.worker.client import COMMAND, START_SECONDS, Product, Worker, WorkerError
from node.worker.launch import RANKS_USED, Formed, Introductions, Launch, Seat
from node.worker.profiles import environment

log = logging.getLogger(__name__)

RETRY_SECONDS = 300
"""A rig that could not form works with its first rank alone for this long."""
_SSH = (
    *("ssh", "-T", "-a", "-x", "-oBatchMode=yes", "-oClearAllForwardings=yes"),
    *("-oConnectTimeout=10", "-oServerAliveInterval=5"),
)
_FOR_NCCL = {
    # It must connect before the sandbox closes, and cannot reach /dev/shm or the node's pipe.
    "NCCL_RUNTIME_CONNECT": "0",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}


class _Rank(Worker):
    def __init__(self, launch: Launch, settings: RigSettings, host: str | None = None) -> None:
        super().__init__(launch)
        self.settings = settings
        self._host = host

    @property
    def name(self) -> str:
        number = self._launch.seat.rank if self._launch.seat else 0
        return f"rank {number} ({self._launch.device}{f' on {self._host}' if self._host else ''})"

    def command(self) -> tuple[list[str], dict[str, str]]:
        command, variables = super().command()
        more = _FOR_NCCL if self.settings.backend == "nccl" else {}
        if self._host is None:
            return command, variables | more
        search = {key: variables[key] for key in ("PYTHONPATH",) if key in variables}
        settings = search | environment(self._launch.profile) | more
        words = [f"{key}={value}" for key, value in settings.items()]
        words += [self.settings.python, *COMMAND[1:], command[-1]]
        return [*_SSH, "--", self._host, f"exec env -i {shlex.join(words)}"], dict(os.environ)

    async def spawn(self) -> None:
        await super().spawn()
        if self._host and self._process and self._launch.sandbox and self.memory:
            # ssh writes the rank's log here, where the rank's own limit does not reach.
            with suppress(OSError):
                resource.prlimit(self._process.pid, resource.RLIMIT_FSIZE, (self.memory,) * 2)

    async def introduce(self, heard: bytes) -> Introductions | Ready:
        """One round of the ranks' meeting."""
        line = await self._converse(heard, START_SECONDS)
        for kind in (Introductions, Formed):
            with suppress(PeerError):
                return kind.decode(line)
        raise WorkerError(
            f"{self.name} printed {line.strip()!r:.80}. A host must run this release of Tensorbid, "
            "and its shell must print nothing at login"
        )

    def _death(self) -> str:
        return f"{self.name} stopped ({self._folder.last_words() or 'it gave no reason'})"

    def loss(self) -> str | None:
        """Why the process has ended, if it has."""
        return self._death() if self._process and self._process.returncode is not None else None


class Rig(_Rank):
    """The first rank takes every call, and brings in the others where that pays.

    If it loses one, it finishes the call alone with the same bits, and the next call restarts all.
    """

    def __init__(self, launch: Launch, settings: RigSettings) -> None:
        first, *others = _launches(launch, settings)
        super().__init__(first, settings)
        hosts = [host for host, _ in settings.places][1:]
        self.trouble: str | None = None
        self.tasks = 0
        """Of training, with probes."""
        self.shared_tasks = 0
        self._others = [_Rank(o, settings, host) for o, host in zip(others, hosts, strict=True)]
        self._seated = first
        self._retry_at = 0.0

    async def call(
        self,
        call: Call,
        store: BlobStore,
        inputs: Iterable[Digest],
        seconds: float,
        message: bytes | None = None,
    ) -> Product:
        product = await super().call(call, store, inputs, seconds, message)
        if call.kind == "training" and isinstance(call.action, Run):
            self.tasks += 1
            self.shared_tasks += RANKS_USED in product.numbers
        return product

    async def spawn(self) -> None:
        is_whole = self.trouble is None or trio.current_time() >= self._retry_at
        self._launch = self._seated if is_whole else self._seated.model_copy(update={"seat": None})
        await super().spawn()

    async def stop(self) -> None:
        await super().stop()
        for rank in self._others:
            await rank.stop()

    async def _start(self) -> Ready:
        if self._ready and (losses := list(filter(None, (each.loss() for each in self._others)))):
            log.warning("The rig starts again, since %s.", "; ".join(losses))
            await self.stop()
        if self._ready and self.trouble and trio.current_time() >= self._retry_at:
            await self.stop()
        return await super()._start()

    async def _greet(self) -> Ready:
        if self._launch.seat is None:
            return await super()._greet()
        try:
            ready = await self._meet()
        except WorkerError as error:
            self.trouble = f"The rig works with one rank, since {error}. Mend that, or [rig]."
            self._retry_at = trio.current_time() + RETRY_SECONDS
            log.warning("%s", self.trouble)
            await self.stop()
            await self.spawn()
            return await super()._greet()
        except BaseException:
            await self.stop()
            raise
        self.trouble = None
        return ready

    async def _meet(self) -> Ready:
        """Pass on what the ranks tell of their addresses, so that no store has to listen."""
        for rank in self._others:
            await rank.spawn()
        said: dict[_Rank, Introductions | Ready] = {}

        async def listen(rank: _Rank, heard: bytes) -> None:
            said[rank] = await rank.introduce(heard)

        heard = b""
        while True:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    for rank in (self, *self._others):
                        nursery.start_soon(listen, rank, heard)
            if isinstance(ready := said[self], Ready):
                return ready
            told = (each.entries for each in said.values() if isinstance(each, Introductions))
            entries = {key: value for each in told for key, value in each.items()}
            heard = Introductions(entries=entries).encode() + b"\n"


def _launches(launch: Launch, settings: RigSettings) -> Iterable[Launch]:
    places = settings.places
    for number, (host, device) in enumerate(places):
        seat = Seat(
            rank=number,
            ranks=len(places),
            neighbours=places.count((host, "cpu")),
            address=str(settings.address) if settings.hosts else "127.0.0.1",
            backend=settings.backend,
            min_gain=settings.min_gain,
        )
        folder = f"{launch.folder}-rank-{number}" if number else launch.folder
        yield launch.model_copy(update={"seat": seat, "device": device, "folder": folder})


@asynccontextmanager
async def open_rig(launch: Launch, settings: RigSettings) -> AsyncIterator[Rig]:
    """`launch` is that of a plain worker. Each rank gets its memory. They start when needed."""
    rig = Rig(launch, settings)
    try:
        yield rig
    finally:
        await rig.stop()
