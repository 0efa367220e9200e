"""A node's worker takes one call at a time, and gives each poster a process of its own."""

import os
import secrets
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import cached_property
from itertools import count
from pathlib import Path

import psutil
import trio

from market.base.errors import OutOfMemoryError, WorkerError
from market.base.record import Digest
from market.protocol.kinds import TRAINING
from market.protocol.rigs import task_in_parts
from node.blobs.store import BlobStore
from node.worker.calls import Launch, Ready, Run, WorkerCall
from node.worker.cores import Cores
from node.worker.process import CallRequest, Product, WorkerProcess
from node.worker.sandbox import sandbox_trouble

COMMAND = (sys.executable, "-P", "-m", "node.worker")
ENVIRONMENT = {
    # The kernels have threads of their own. A library's would start before the sandbox.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc keeps a step's memory for the next, and asks for huge pages for larger tensors.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    # A CUDA build of torch would hand some operations to a compiler.
    "TORCH_DISABLE_NATIVE_JIT": "1",
}
_PASSED_ON = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_")


class Worker:
    """A process that has taken one poster's call never takes another's.

    A job that broke into its process could otherwise read later jobs, and falsify their results.
    """

    most_idle = 16
    """This many other posters' processes are kept, if they fit in half of the worker's memory."""
    process_type = WorkerProcess
    """A process of this class computes alone. A rig also uses it for calls in a fresh process."""

    def __init__(self, launch: Launch) -> None:
        self.memory = launch.memory
        self.cores = Cores(launch.threads)
        """The workers of one node may be given one `Cores`, and then share those cores."""
        self._launch = launch
        self._processes: dict[str | None, WorkerProcess] = {}
        """Each poster has its own process, under its address."""
        self._spare: WorkerProcess | None = None
        """This process has taken no call yet, so the next new poster can have it."""
        self._remembered: Ready | None = None
        self._lock = trio.StrictFIFOLock()

    @cached_property
    def in_parts(self) -> "Worker":
        """Return this worker in the arithmetic class that cuts each batch into the job's parts."""
        return _InParts(self)

    @cached_property
    def fresh(self) -> "Worker":
        """Return this worker with each call run in a new process, with other bytes in its heap.

        A result that depends on stray memory does not repeat there. No live session is disturbed.
        """
        return _Fresh(self)

    @property
    def known_speed(self) -> int:
        """Return the speed that its last process stated, or 0 if none has started."""
        return self._remembered.speed if self._remembered else 0

    def take_turns_with(self, other: "Worker") -> None:
        self._lock = other._lock

    async def ready(self) -> Ready:
        """Return the worker's class and speed, and start a process only if they are unknown."""
        return self._remembered or await self.wake()

    async def wake(self, poster: str | None = None) -> Ready:
        """Have a process ready for the poster's next call, while other posters' calls go on."""
        if (process := self._processes.get(poster)) and process.ready and process.is_running:
            process.last_used = trio.current_time()
            return process.ready
        return await self._start(self._ensure_spare())

    async def spawn(self) -> None:
        """Let the first process load in the background."""
        await self._ensure_spare().spawn()

    async def rest(self, seconds: float) -> None:
        """End the processes that nothing has used for `seconds`. A later call starts another."""
        if not self._lock.locked():
            async with self._lock:
                for process in self._all_processes():
                    await process.rest(seconds)

    async def stop(self) -> None:
        for process in self._all_processes():
            await process.stop()

    async def call(
        self,
        call: WorkerCall,
        store: BlobStore,
        inputs: Iterable[Digest],
        seconds: float,
        message: bytes | None = None,
    ) -> Product:
        """Run a call. Raise `TaskError` if its inputs are at fault, and otherwise `WorkerError`."""
        return await self._perform(CallRequest(call, store, inputs, seconds, message))

    def command(self, launch: Launch) -> tuple[list[str], dict[str, str]]:
        """Return the command line and the environment that start one of its processes."""
        # Other variables may hold the operator's secrets.
        passed = {k: v for k, v in os.environ.items() if k.startswith(_PASSED_ON)}
        return [*COMMAND, launch.encode().decode()], passed | ENVIRONMENT

    async def _perform(self, request: CallRequest) -> Product:
        async with self._lock:
            process = await self._process_for(request.call.poster)
            await self._make_room_for(process)
            await self._start(process)
            product = await process.call(request, self.cores)
            await self._bound_sessions(process)
            return product

    async def _start(self, process: WorkerProcess) -> Ready:
        try:
            self._remembered = await process.start()
        except WorkerError:
            # The device may have gone bad, so the node must not bid on what it once reported.
            self._remembered = None
            raise
        return self._remembered

    def _new_process(self, launch: Launch) -> WorkerProcess:
        return self.process_type(launch, self.command)

    def _all_processes(self) -> list[WorkerProcess]:
        return [*self._processes.values(), *filter(None, [self._spare])]

    def _ensure_spare(self) -> WorkerProcess:
        if self._spare is None:
            taken = {process.launch.folder for process in self._processes.values()}
            first = self._launch.folder
            folders = (f"{first}.{number}" if number else first for number in count())
            folder = next(each for each in folders if each not in taken)
            self._spare = self._new_process(self._launch.model_copy(update={"folder": folder}))
        return self._spare

    async def _process_for(self, poster: str | None) -> WorkerProcess:
        if (process := self._processes.get(poster)) and process.is_running:
            return process
        for owner, process in list(self._processes.items()):
            if not process.is_running:
                await process.stop()
                del self._processes[owner]
        self._processes[poster], self._spare = self._ensure_spare(), None
        return self._processes[poster]

    async def _make_room_for(self, process: WorkerProcess) -> None:
        """End the idle processes that were used longest ago. One with a live session stays."""
        others = (each for each in self._processes.values() if each is not process)
        idle = [each for each in others if each.is_running and not each.sessions]
        # What a process holds on a GPU is not measured, so none is kept there.
        places, room = 0 if self._launch.uses_cuda else self.most_idle, self._allowance // 2
        for other in sorted(idle, key=lambda each: each.last_used, reverse=True):
            if places and (used := other.memory_used()) <= room:
                places, room = places - 1, room - used
            else:
                await other.stop()

    async def _bound_sessions(self, process: WorkerProcess) -> None:
        """Hold all live sessions to one allowance, since the kernel limits each process alone."""
        holders = [each for each in self._processes.values() if each.sessions]
        is_sharing = process.sessions and len(holders) > 1
        if is_sharing and sum(each.memory_used() for each in holders) > self._allowance:
            await process.stop()
            raise OutOfMemoryError("the worker's live sessions ran out of memory")

    @property
    def _allowance(self) -> int:
        return self.memory or psutil.virtual_memory().total


class _View(Worker):
    """A view has no process of its own. It changes how another worker runs a call."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker._launch)
        self._worker = worker

    async def ready(self) -> Ready:
        return await self._worker.ready()

    async def wake(self, poster: str | None = None) -> Ready:
        return await self._worker.wake(poster)


class _InParts(_View):
    @cached_property
    def fresh(self) -> Worker:
        return self._worker.fresh.in_parts

    async def _perform(self, request: CallRequest) -> Product:
        call = request.call
        if call.kind == TRAINING and isinstance(action := call.action, Run):
            marked = Run(task=task_in_parts(action.task), state=action.state)
            call = call.model_copy(update={"action": marked})
        return await self._worker._perform(request._replace(call=call))


class _Fresh(_View):
    async def _perform(self, request: CallRequest) -> Product:
        worker, fill = self._worker, 1 + secrets.randbelow(254)
        changes = {"folder": f"{self._launch.folder}.fresh", "heap_fill": fill}
        process = worker.process_type(self._launch.model_copy(update=changes), worker.command)
        if isinstance(action := request.call.action, Run):
            plain = {"action": action.model_copy(update={"takes_shortcuts": False})}
            request = request._replace(call=request.call.model_copy(update=plain))
        async with worker._lock:
            await worker._make_room_for(process)
            try:
                await process.start()
                return await process.call(request, worker.cores)
            finally:
                await process.stop()


def plan_launch(
    folder: Path, device: str, memory: int | None, threads: int, sandbox: bool
) -> Launch:
    """Return a worker's settings. In a sandbox, `memory` defaults to half the machine's."""
    if sandbox and (trouble := sandbox_trouble()):
        raise WorkerError(f"The worker cannot run in a sandbox: {trouble}.")
    memory = memory or (psutil.virtual_memory().total // 2 if sandbox else None)
    return Launch(
        folder=str(folder), device=device, threads=threads, sandbox=sandbox, memory=memory
    )


@asynccontextmanager
async def open_worker(
    folder: Path,
    device: str = "cpu",
    memory: int | None = None,
    *,
    threads: int = 1,
    sandbox: bool = True,
    eager: bool = True,
) -> AsyncIterator[Worker]:
    """Run a worker. It must have `folder` to itself, on the file system of the blob stores.

    Unless `eager`, the process starts when it is first needed.
    """
    worker = Worker(plan_launch(folder, device, memory, threads, sandbox))
    try:
        if eager:
            await worker.spawn()
        yield worker
    finally:
        await worker.stop()
