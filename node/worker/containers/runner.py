"""This module runs each of a container job's inputs in a container of its own."""

import os
import selectors
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import psutil

from market.base.blobs import ReadBlob
from market.base.errors import TaskError
from market.base.record import Digest
from market.base.text import printable
from market.compute.batch.groups import Outcome, Stop
from market.compute.batch.images import write_tar
from market.compute.batch.runners import ContainerRunner
from market.compute.batch.work import START_SECONDS, STDERR_BYTES, ContainerWork, memory_needed
from node.worker.containers.engine import Engine, EngineError
from node.worker.containers.settings import Containers

_KEPT_IMAGES = 2
_PIECE_BYTES = 1 << 16
_KILLED = 137
"""Only the kernel's limit on memory kills a container that the node has not stopped."""
_NOT_RUNNABLE = (126, 127)


class Images:
    """This makes each job's image, and keeps the most recently used."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._made: dict[Digest, str] = {}

    def prepare(self, work: ContainerWork, read_blob: ReadBlob) -> str:
        if work.files is None:
            return self._named(work)
        if work.files not in self._made:
            with tempfile.TemporaryFile() as tar:
                write_tar(read_blob(work.files), tar)
                tar.seek(0)
                self._made[work.files] = self.engine.load(tar)
        image = self._made[work.files] = self._made.pop(work.files)
        if len(self._made) > _KEPT_IMAGES:
            self.engine.forget(self._made.pop(next(iter(self._made))))
        return image

    def _named(self, work: ContainerWork) -> str:
        facts = self.engine.pull(str(work.image))
        if facts["Architecture"] != work.machine:
            raise TaskError(f"the image is not for {work.machine}")
        if (facts.get("Config") or {}).get("Volumes"):
            raise TaskError("the image has volumes, which could fill a disk. Send its archive")
        return str(facts["Id"])


class EngineRunner(ContainerRunner):
    """An `EngineError` is the node's own fault, so it is raised and never becomes an outcome."""

    def __init__(self, work: bytes, read_blob: ReadBlob, images: Images, memory: int) -> None:
        super().__init__(work, read_blob, "cpu")
        self._images = images
        self.memory = memory

    def run_all(self, group: Sequence[bytes]) -> list[Outcome]:
        if memory_needed(self.work, len(group), 0) > self.memory:
            raise MemoryError
        image = self._images.prepare(self.work, self._read)
        return [_Container(self._images.engine, image, self.work).run(stdin) for stdin in group]

    def _probe(self) -> Outcome:
        """Show only that the program starts, since probes are compared bit for bit."""
        super()._probe()
        return Outcome(0)


class _Container:
    def __init__(self, engine: Engine, image: str, work: ContainerWork) -> None:
        self._engine = engine
        self._work = work
        self._name, self._command = engine.command(image, work)
        self._stdout, self._stderr, self._stderr_bytes = bytearray(), b"", 0

    def run(self, stdin: bytes) -> Outcome:
        try:
            with _attached(self._command, stdin) as client:
                end = self._watch(client)
            if isinstance(end, int) and end:
                end = self._confirm(end)
        finally:
            self._engine.remove(self._name)
        if isinstance(end, int):
            return Outcome(end, bytes(self._stdout), self._stderr)
        return Outcome(None, stderr=self._stderr, stop=end)

    def _watch(self, client: "subprocess.Popen[bytes]") -> int | Stop:
        assert client.stdout is not None
        assert client.stderr is not None
        deadline = time.monotonic() + self._work.seconds
        latest = deadline + START_SECONDS
        with selectors.DefaultSelector() as pipes:
            pipes.register(client.stdout, selectors.EVENT_READ, self._stdout.extend)
            pipes.register(client.stderr, selectors.EVENT_READ, self._note)
            while pipes.get_map():
                if time.monotonic() >= deadline:
                    if (left := self._seconds_left(latest - time.monotonic())) <= 0:
                        return "time"
                    deadline = time.monotonic() + left
                for key, _ in pipes.select(deadline - time.monotonic()):
                    if piece := os.read(key.fd, _PIECE_BYTES):
                        key.data(piece)
                    else:
                        pipes.unregister(key.fd)
                if max(len(self._stdout), self._stderr_bytes) > self._work.output:
                    return "output"
        try:
            return client.wait(START_SECONDS)
        except subprocess.TimeoutExpired:
            raise EngineError("the engine does not end") from None

    def _note(self, piece: bytes) -> None:
        self._stderr = (self._stderr + piece)[-STDERR_BYTES:]
        self._stderr_bytes += len(piece)

    def _seconds_left(self, most: float) -> float:
        """Return the time left, counted from the program's start however slow the engine was."""
        with suppress(EngineError):
            state = self._engine.state(self._name)
            if state["Running"]:
                ran = time.time() - datetime.fromisoformat(state["StartedAt"]).timestamp()
                return min(most, self._work.seconds - ran)
        if most <= 0:
            raise EngineError(f"a container took over {START_SECONDS} s to start or to end")
        return min(most, 0.5)

    def _confirm(self, code: int) -> int | Stop:
        """Check that the exit code is the program's, since the engine's failures have codes too."""
        with suppress(EngineError):
            state = self._engine.state(self._name)
            if state["Status"] in ("exited", "stopped") and state["ExitCode"] == code:
                return "memory" if code == _KILLED else code
        reason = printable(self._stderr.decode(errors="replace").strip().rpartition("\n")[2])
        if code in _NOT_RUNNABLE:
            raise TaskError(f"the command cannot be run in the image: {reason}")
        raise EngineError(f"a container failed with code {code}: {reason}")


@contextmanager
def _attached(command: list[str], stdin: bytes) -> Iterator["subprocess.Popen[bytes]"]:
    """Run the command in a temporary folder, since podman leaves a file if memory runs out."""
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as place,
        tempfile.TemporaryFile() as file,
    ):
        file.write(stdin)
        file.seek(0)
        with subprocess.Popen(command, stdin=file, stdout=pipe, stderr=pipe, cwd=place) as client:
            try:
                yield client
            finally:
                client.kill()


@contextmanager
def local_runner(work: ContainerWork, read_blob: ReadBlob) -> Iterator[EngineRunner]:
    """Yield a runner for the poster's own machine. Raise `EngineError` if no engine there fits."""
    engine = _find_engine(work)
    try:
        yield EngineRunner(work.encode(), read_blob, Images(engine), psutil.virtual_memory().total)
    finally:
        engine.sweep()


def _find_engine(work: ContainerWork) -> Engine:
    registries = (work.image.partition("/")[0],) if work.image else ()
    reasons = []
    for name in ("podman", "docker"):
        settings = Containers.model_validate({"engine": name, "registries": registries})
        engine = Engine(settings, Path(tempfile.gettempdir()))
        try:
            if (machine := engine.check()) == work.machine:
                return engine
            reasons.append(f"{name} runs on {machine}, and the image is for {work.machine}")
        except EngineError as error:
            reasons.append(str(error))
    raise EngineError("; ".join(reasons))
