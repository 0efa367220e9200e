"""The node's side of its worker: starts it, feeds it one call at a time, and replaces it."""

import os
import subprocess
import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psutil
import trio

from market.errors import OutOfMemoryError as OutOfMemoryError
from market.errors import PeerError, TaskError
from market.errors import WorkerError as WorkerError
from market.record import Digest
from market.rigs import task_in_parts
from market.text import printable
from node.store import BlobStore
from node.waiting import blocking, shielded
from node.worker.calls import Answer, Call, Ready, Run
from node.worker.folder import WorkerFolder
from node.worker.launch import Launch
from node.worker.profiles import Profile, environment, portable_arithmetic
from node.worker.sandbox import sandbox_trouble

COMMAND = (sys.executable, "-P", "-m", "node.worker")
START_SECONDS = 180
_WATCH_SECONDS = 0.25
_MAX_LINE_BYTES = 1 << 20
_PASSED_ON = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_", "OPENBLAS_CORETYPE", "OPENBLAS_L2")


@dataclass(frozen=True)
class Product:
    blobs: dict[str, Digest]
    numbers: dict[str, int | float]
    reply: bytes | None = None
    """To a live call's `message`."""


class Worker:
    def __init__(self, launch: Launch) -> None:
        self.memory = launch.memory
        self._launch = launch
        self._folder = WorkerFolder(Path(launch.folder))
        self._process: trio.Process | None = None
        self._ready: Ready | None = None
        self._remembered: Ready | None = None
        self._used = 0.0
        self._lock = trio.StrictFIFOLock()

    @cached_property
    def in_parts(self) -> "Worker":
        """The same process, in the class that cuts each batch as the job allows."""
        return _InParts(self)

    def take_turns_with(self, other: "Worker") -> None:
        self._lock = other._lock

    async def ready(self) -> Ready:
        """A worker that is resting answers from memory."""
        return self._ready or self._remembered or await self.wake()

    async def wake(self) -> Ready:
        self._used = trio.current_time()
        if self._ready is not None:
            return self._ready
        async with self._lock:
            return await self._start()

    async def rest(self, seconds: float) -> None:
        """End the process if nothing has used it for `seconds`. The next call starts another."""
        if self._ready and not self._lock.locked() and trio.current_time() > self._used + seconds:
            async with self._lock:
                await self.stop()

    async def call(
        self,
        call: Call,
        store: BlobStore,
        inputs: Iterable[Digest],
        seconds: float,
        message: bytes | None = None,
    ) -> Product:
        """Raises `TaskError` if the inputs are at fault, and `WorkerError` if they may not be."""
        async with self._lock:
            await self._start()
            with _own_fault("hand the worker a blob"):
                await self._folder.prepare(store, inputs, message)
            line = await self._converse(call.encode() + b"\n", seconds)
            try:
                answer = Answer.decode(line)
            except PeerError as error:
                await self.stop()
                raise WorkerError(f"the worker gave a {error}") from None
            if answer.damaged is not None:
                store.discard(answer.damaged)
                raise WorkerError(f"the stored copy of blob {answer.damaged[:10]} was damaged")
            if answer.is_out_of_memory:
                raise OutOfMemoryError("the worker ran out of memory")
            if answer.rejected is not None:
                raise TaskError(printable(answer.rejected))
            if not answer.files:
                return Product({}, answer.numbers)
            with _own_fault("store the worker's output"):
                if message is not None:
                    return Product({}, answer.numbers, await self._folder.reply())
                return Product(await blocking(self._take, store, answer.files), answer.numbers)

    def command(self) -> tuple[list[str], dict[str, str]]:
        """With its environment."""
        # Variables such as MKL_CBWR change the bits, and others hold the operator's secrets.
        passed = {k: v for k, v in os.environ.items() if k.startswith(_PASSED_ON)}
        variables = passed | environment(self._launch.profile)
        return [*COMMAND, self._launch.encode().decode()], variables

    async def spawn(self) -> None:
        """Let the process load in the background."""
        command, variables = self.command()
        with _own_fault("start the worker"), self._folder.create() as log:
            self._process = await trio.lowlevel.open_process(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=variables,
                # Ctrl-C is for the node, which may still need its worker to wind down.
                start_new_session=True,
            )

    async def stop(self) -> None:
        process, self._process, self._ready = self._process, None, None
        if process is not None:
            process.kill()
            with shielded(10):
                await process.wait()
                for pipe in (process.stdin, process.stdout):
                    assert pipe is not None
                    await pipe.aclose()
        self._folder.remove()

    async def _start(self) -> Ready:
        if self._process is not None and self._process.returncode is not None and self._ready:
            await self.stop()
        if self._process is None:
            await self.spawn()
        if self._ready is None:
            self._ready = self._remembered = await self._greet()
        return self._ready

    async def _greet(self) -> Ready:
        return Ready.decode(await self._converse(b"", START_SECONDS))

    def _death(self) -> str:
        return (
            f"The worker process died ({self._folder.last_words() or 'it gave no reason'}). "
            "Check `devices` and `limits.memory` in the node's config."
        )

    async def _converse(self, request: bytes, seconds: float) -> bytes:
        assert self._process is not None
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        line = b""
        try:
            with trio.fail_after(seconds), _own_fault("watch the worker's folder"):
                await self._process.stdin.send_all(request)
                line = await self._receive_line(self._process.stdout)
        except trio.TooSlowError:
            raise WorkerError(f"the worker took over {seconds:g} s") from None
        except trio.BrokenResourceError:
            raise WorkerError(self._death()) from None
        finally:
            self._used = trio.current_time()
            if not line:
                await self.stop()
        return line

    async def _receive_line(self, pipe: trio.abc.ReceiveStream) -> bytes:
        line, most = b"", self._launch.memory
        while not line.endswith(b"\n"):
            with trio.move_on_after(_WATCH_SECONDS):
                part = await pipe.receive_some()
                if not part or len(line) > _MAX_LINE_BYTES:
                    raise trio.BrokenResourceError
                line += part
            if most is not None and self._folder.holds_more_than(most):
                raise WorkerError("the worker wrote too much")
        return line

    def _take(self, store: BlobStore, names: tuple[str, ...]) -> dict[str, Digest]:
        return {name: self._folder.take(store, name) for name in names}


class _InParts(Worker):
    """Has no process. It hands its calls to another worker, with their tasks marked."""

    def __init__(self, whole: Worker) -> None:
        super().__init__(whole._launch)
        self._whole = whole

    async def wake(self) -> Ready:
        return await self._whole.wake()

    async def call(
        self,
        call: Call,
        store: BlobStore,
        inputs: Iterable[Digest],
        seconds: float,
        message: bytes | None = None,
    ) -> Product:
        if call.kind == "training" and isinstance(action := call.action, Run):
            marked = Run(task=task_in_parts(action.task), state=action.state)
            call = call.model_copy(update={"action": marked})
        return await self._whole.call(call, store, inputs, seconds, message)


@contextmanager
def _own_fault(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WorkerError(f"cannot {action}: {error.strerror or error}") from None


def plan_launch(
    folder: Path, device: str, memory: int | None, profile: Profile, sandbox: bool
) -> Launch:
    """In a sandbox, `memory` defaults to half of the machine's."""
    if sandbox and (trouble := sandbox_trouble()):
        raise WorkerError(f"The worker cannot run in a sandbox: {trouble}.")
    if profile == "portable" and (device != "cpu" or portable_arithmetic() is None):
        raise WorkerError("The portable class needs the device `cpu`, on x86-64 Linux with AVX2.")
    memory = memory or (psutil.virtual_memory().total // 2 if sandbox else None)
    return Launch(
        folder=str(folder), device=device, profile=profile, sandbox=sandbox, memory=memory
    )


@asynccontextmanager
async def open_worker(
    folder: Path,
    device: str = "cpu",
    memory: int | None = None,
    *,
    profile: Profile = "native",
    sandbox: bool = True,
    eager: bool = True,
) -> AsyncIterator[Worker]:
    """`folder` is this worker's alone, and on the file system of the stores that it will read.

    Unless `eager`, the process starts when it is first needed.
    """
    worker = Worker(plan_launch(folder, device, memory, profile, sandbox))
    try:
        if eager:
            await worker.spawn()
        yield worker
    finally:
        await worker.stop()
