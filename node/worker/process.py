"""The node starts a worker process here, sends it calls, and watches its limits."""

import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import trio

from market.base.errors import OutOfMemoryError, PeerError, TaskError, WorkerError
from market.base.record import Digest
from market.base.text import printable
from market.protocol.bound import Findings
from market.protocol.task import Computed
from node.blobs.store import BlobStore
from node.system.waiting import blocking, shielded
from node.worker.calls import Answer, Drop, Launch, Live, Open, Ready, WorkerCall
from node.worker.cores import Cores, Share
from node.worker.folder import WorkerFolder
from node.worker.memory import lowered_limit, memory_of

START_SECONDS = 180
_WATCH_SECONDS = 0.1
_MAX_LINE_BYTES = 1 << 20

Command = Callable[[Launch], tuple[list[str], dict[str, str]]]
"""Such a function returns the command line and the environment that start a process."""


class CallRequest(NamedTuple):
    call: WorkerCall
    store: BlobStore
    inputs: Iterable[Digest]
    seconds: float
    message: bytes | None


@dataclass(frozen=True)
class Product:
    blobs: dict[str, Digest]
    numbers: dict[str, int | float]
    reply: bytes | None = None
    """This is the reply to a live call's `message`."""
    secret: Digest | None = field(default=None, repr=False)
    findings: Findings | None = None

    @property
    def computed(self) -> Computed:
        """Return what a `Run` gave."""
        if self.secret is None or not self.blobs.keys() >= {"output", "state"}:
            raise WorkerError("the worker left out a task's output, state or secret")
        return Computed(self.blobs["output"], self.blobs["state"], self.secret)


class WorkerProcess:
    """A process takes one call at a time. If it dies or is stopped, the next call restarts it."""

    def __init__(self, launch: Launch, command: Command) -> None:
        self.launch = launch
        self.ready: Ready | None = None
        """This is what the process reported when it started, and None once it has stopped."""
        self.sessions: dict[Digest, int] = {}
        """These are its live sessions, each with the bytes that its calls have added."""
        self.last_used = 0.0
        self._command = command
        self._folder = WorkerFolder(Path(launch.folder))
        self._child: trio.Process | None = None
        self._starting = trio.StrictFIFOLock()

    @property
    def is_running(self) -> bool:
        return self._child is not None and self._child.returncode is None

    def memory_used(self) -> int:
        """Return the bytes that it holds, without the libraries that all processes share."""
        return memory_of(self._child.pid).resident if self._child else 0

    async def spawn(self) -> None:
        """Let the process load in the background."""
        command, variables = self._command(self.launch)
        with _as_worker_error("start the worker"), self._folder.create() as log:
            self._child = await trio.lowlevel.open_process(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=variables,
                # Ctrl-C is for the node, which may still need its worker to wind down.
                start_new_session=True,
            )

    async def start(self) -> Ready:
        """Wait until the process can take a call."""
        async with self._starting:
            self.last_used = trio.current_time()
            if self.ready is not None and self._needs_restart():
                await self.stop()
            if self._child is None:
                await self.spawn()
            if self.ready is None:
                self.ready = await self._await_ready()
            return self.ready

    async def rest(self, seconds: float) -> None:
        """Stop if nothing has used it for `seconds`. No call may be under way."""
        if self.ready and trio.current_time() > self.last_used + seconds:
            async with self._starting:
                await self.stop()

    async def stop(self) -> None:
        child, self._child, self.ready = self._child, None, None
        self.sessions.clear()
        if child is not None:
            child.kill()
            with shielded(10):
                await child.wait()
                for pipe in (child.stdin, child.stdout):
                    assert pipe is not None
                    await pipe.aclose()
        self._folder.remove()

    async def call(self, request: CallRequest, cores: Cores) -> Product:
        """Run a call on the started process. Raise the errors that `Worker.call` describes."""
        call, store, inputs, seconds, message = request
        with _as_worker_error("hand the worker a blob"):
            await self._folder.prepare(store, inputs, message)
        assert self._child is not None
        pid, live = self._child.pid, call.action if isinstance(call.action, Live) else None
        before = memory_of(pid).mapped if live else 0
        with self._limited_to(call.memory, live), cores.sharing(pid) as share:
            line = await self._exchange_line(call.encode() + b"\n", seconds, share)
        try:
            answer = Answer.decode(line)
        except PeerError as error:
            await self.stop()
            raise WorkerError(f"the worker gave a {error}") from None
        if live:
            self._note_session(live, answer, memory_of(pid).mapped - before)
        if answer.damaged is not None:
            store.discard(answer.damaged)
            raise WorkerError(f"the stored copy of blob {answer.damaged[:10]} was damaged")
        if answer.is_out_of_memory:
            raise OutOfMemoryError("the worker ran out of memory")
        if answer.rejected is not None:
            raise TaskError(printable(answer.rejected))
        if not answer.files:
            return Product({}, answer.numbers, findings=answer.findings)
        with _as_worker_error("store the worker's output"):
            if message is not None:
                return Product({}, answer.numbers, await self._folder.reply())
            taken = await blocking(lambda: {n: self._folder.take(store, n) for n in answer.files})
            return Product(taken, answer.numbers, secret=answer.secret)

    def _limited_to(self, memory: int | None, live: Live | None) -> AbstractContextManager[None]:
        """Limit a call's memory. Other leases do not count, as a verifier replays each alone."""
        if memory is None:
            return nullcontext()
        assert self._child is not None
        own = live.session if live else None
        others = sum(size for session, size in self.sessions.items() if session != own)
        return lowered_limit(self._child.pid, memory + others)

    def _note_session(self, action: Live, answer: Answer, growth: int) -> None:
        """Track the session's memory. The process forgets a session when a call on it fails."""
        has_failed = answer.damaged or answer.is_out_of_memory or answer.rejected is not None
        if has_failed or isinstance(action, Drop):
            self.sessions.pop(action.session, None)
        elif isinstance(action, Open) or action.session in self.sessions:
            self.sessions[action.session] = max(0, self.sessions.get(action.session, 0) + growth)

    def _needs_restart(self) -> bool:
        return not self.is_running

    async def _await_ready(self) -> Ready:
        return Ready.decode(await self._exchange_line(b"", START_SECONDS))

    def _describe_death(self) -> str:
        return (
            f"The worker process died ({self._folder.last_words() or 'it gave no reason'}). "
            "Check `devices` and `limits.memory` in the node's config."
        )

    async def _exchange_line(
        self, request: bytes, seconds: float, share: Share | None = None
    ) -> bytes:
        line = b""
        try:
            with trio.fail_after(seconds), _as_worker_error("watch the worker's folder"):
                line = await self._converse(request, share)
        except trio.TooSlowError:
            raise WorkerError(f"the worker took over {seconds:g} s") from None
        except trio.BrokenResourceError:
            raise WorkerError(self._describe_death()) from None
        finally:
            self.last_used = trio.current_time()
            if not line:
                await self.stop()
        return line

    async def _converse(self, request: bytes, share: Share | None) -> bytes:
        """Send a request, and watch the worker's threads and files until it answers."""
        assert self._child is not None
        requests, pipe = self._child.stdin, self._child.stdout
        assert requests is not None
        assert pipe is not None
        line, most, told = b"", self.launch.memory, 0
        while not line.endswith(b"\n"):
            if share and (threads := share()) != told:
                request, told = b"%d\n%b" % (threads, request), threads
            if request:
                await requests.send_all(request)
                request = b""
            with trio.move_on_after(_WATCH_SECONDS):
                part = await pipe.receive_some()
                if not part or len(line) > _MAX_LINE_BYTES:
                    raise trio.BrokenResourceError
                line += part
            if most is not None and self._folder.holds_more_than(most):
                raise WorkerError("the worker wrote too much")
        return line


@contextmanager
def _as_worker_error(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WorkerError(f"cannot {action}: {error.strerror or error}") from None
