"""A rig looks like one worker to the rest of the node, and runs a process for each rank."""

import logging
import os
import resource
import shlex
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import trio

from market.base.errors import PeerError, WorkerError
from market.protocol.kinds import TRAINING
from node.system.waiting import ungrouped
from node.worker.calls import RANKS_USED, Formed, Introductions, Launch, Ready, RigPlace, Run
from node.worker.client import COMMAND, ENVIRONMENT, Worker
from node.worker.devices import is_cpu
from node.worker.process import START_SECONDS, CallRequest, Product, WorkerProcess
from node.worker.rig.settings import RigSettings

log = logging.getLogger(__name__)

RETRY_SECONDS = 300
"""A rig that could not form works with its first rank alone for this long."""
_SSH = (
    *("ssh", "-T", "-a", "-x", "-oBatchMode=yes", "-oClearAllForwardings=yes"),
    *("-oConnectTimeout=10", "-oServerAliveInterval=5"),
)
_FOR_NCCL = {
    # NCCL must connect before the sandbox closes, and cannot reach the node's pipe.
    "NCCL_RUNTIME_CONNECT": "0",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}


class Rig(Worker):
    """Each poster has ranks of its own. The first takes every call, and brings in the others.

    If it loses one, it finishes the call alone with the same bits, and the next call restarts all.
    """

    def __init__(self, launch: Launch, settings: RigSettings) -> None:
        super().__init__(launch)
        self.settings = settings
        self.trouble: str | None = None
        self.retry_at = 0.0
        self.tasks = 0
        """This counts training tasks, probes included."""
        self.shared_tasks = 0

    @property
    def should_form(self) -> bool:
        """Return whether the ranks should meet. After a failure they wait for `RETRY_SECONDS`."""
        return self.trouble is None or trio.current_time() >= self.retry_at

    async def _perform(self, request: CallRequest) -> Product:
        product = await super()._perform(request)
        if request.call.kind == TRAINING and isinstance(request.call.action, Run):
            self.tasks += 1
            self.shared_tasks += RANKS_USED in product.numbers
        return product

    def command(self, launch: Launch, host: str | None = None) -> tuple[list[str], dict[str, str]]:
        command, variables = super().command(launch)
        more = _FOR_NCCL if self.settings.backend == "nccl" else {}
        if host is None:
            return command, variables | more
        search = {key: variables[key] for key in ("PYTHONPATH",) if key in variables}
        settings = search | ENVIRONMENT | more
        words = [f"{key}={value}" for key, value in settings.items()]
        words += [self.settings.python, *COMMAND[1:], command[-1]]
        return [*_SSH, "--", host, f"exec env -i {shlex.join(words)}"], dict(os.environ)

    def _new_process(self, launch: Launch) -> WorkerProcess:
        return _FirstRankProcess(launch, self)


class _RankProcess(WorkerProcess):
    def __init__(self, launch: Launch, rig: Rig, host: str | None = None) -> None:
        super().__init__(launch, partial(rig.command, host=host))
        self._host = host

    @property
    def name(self) -> str:
        number = self.launch.seat.rank if self.launch.seat else 0
        return f"rank {number} ({self.launch.device}{f' on {self._host}' if self._host else ''})"

    async def spawn(self) -> None:
        await super().spawn()
        memory = self.launch.memory
        if self._host and self._child and self.launch.sandbox and memory:
            # ssh writes the rank's log here, where the rank's own limit does not reach.
            with suppress(OSError):
                resource.prlimit(self._child.pid, resource.RLIMIT_FSIZE, (memory, memory))

    async def introduce(self, heard: bytes) -> Introductions | Ready:
        """Send the rank what all ranks said in the last round, and return what it says next."""
        line = await self._exchange_line(heard, START_SECONDS)
        for kind in (Introductions, Formed):
            with suppress(PeerError):
                return kind.decode(line)
        raise WorkerError(
            f"{self.name} printed {line.strip()!r:.80}. A host must run this release of Tensorbid, "
            "and its shell must print nothing at login"
        )

    def _describe_death(self) -> str:
        return f"{self.name} stopped ({self._folder.last_words() or 'it gave no reason'})"

    def loss(self) -> str | None:
        """Return why the process has ended, if it has."""
        return self._describe_death() if self._child and not self.is_running else None


class _FirstRankProcess(_RankProcess):
    """The first rank's process starts and stops the other ranks with itself."""

    def __init__(self, launch: Launch, rig: Rig) -> None:
        first, *others = _launches(launch, rig.settings)
        super().__init__(first, rig)
        hosts = [host for host, _ in rig.settings.places][1:]
        self._rig = rig
        self._others = [_RankProcess(o, rig, host) for o, host in zip(others, hosts, strict=True)]
        self._with_ranks = first

    async def spawn(self) -> None:
        alone = self._with_ranks.model_copy(update={"seat": None})
        self.launch = self._with_ranks if self._rig.should_form else alone
        await super().spawn()

    async def stop(self) -> None:
        await super().stop()
        for rank in self._others:
            await rank.stop()

    def _needs_restart(self) -> bool:
        if super()._needs_restart():
            return True
        # A restart would lose the live sessions, which do not need the other ranks.
        if self.sessions:
            return False
        if losses := list(filter(None, (each.loss() for each in self._others))):
            log.warning("The rig starts again, since %s.", "; ".join(losses))
            return True
        return self.launch.seat is None and self._rig.should_form

    async def _await_ready(self) -> Ready:
        if self.launch.seat is None:
            return await super()._await_ready()
        rig = self._rig
        try:
            ready = await self._meet()
        except WorkerError as error:
            rig.trouble = f"The rig works with one rank, since {error}. Mend that, or [rig]."
            rig.retry_at = trio.current_time() + RETRY_SECONDS
            log.warning("%s", rig.trouble)
            await self.stop()
            await self.spawn()
            return await super()._await_ready()
        except BaseException:
            await self.stop()
            raise
        rig.trouble = None
        return ready

    async def _meet(self) -> Ready:
        """Pass the ranks' addresses between them, so that no store has to listen on a port."""
        for rank in self._others:
            await rank.spawn()
        said: dict[_RankProcess, Introductions | Ready] = {}

        async def listen(rank: _RankProcess, heard: bytes) -> None:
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
        place = RigPlace(
            rank=number,
            ranks=len(places),
            neighbours=sum(is_cpu(other) for there, other in places if there == host),
            address=str(settings.address) if settings.hosts else "127.0.0.1",
            backend=settings.backend,
            min_gain=settings.min_gain,
        )
        folder = f"{launch.folder}-rank-{number}" if number else launch.folder
        yield launch.model_copy(update={"seat": place, "device": device, "folder": folder})
