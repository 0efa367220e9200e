"""These background processes outlive the command that starts them, and are ended by their ids."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import psutil

from market.base.record import Record

_GRACE_SECONDS = 15


class ProcessId(Record):
    """A pid is stored with its start time, so that a reused pid is never taken for ours."""

    pid: int
    started: float

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(pid=pid, started=_start(psutil.Process(pid)))

    def find(self) -> psutil.Process | None:
        try:
            process = psutil.Process(self.pid)
            is_ours = abs(_start(process) - self.started) < 1.5
            return process if is_ours and _is_alive(process) else None
        except (psutil.NoSuchProcess, psutil.AccessDenied):
            return None


def _start(process: psutil.Process) -> float:
    # Count from boot, because the wall clock can be set while a node runs.
    return process.create_time() - psutil.boot_time()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back, so that no process is started unrecorded or left half stopped."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = threading.Event()
    handler = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed.is_set():
            signal.raise_signal(signal.SIGINT)


def start_process(command: Sequence[str], log: Path, variables: Mapping[str, str]) -> ProcessId:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        process = psutil.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, **variables},
            cwd=log.parent,
            start_new_session=True,
        )
    return ProcessId.of(process.pid)


def stop_processes(ids: Iterable[ProcessId]) -> None:
    """Send SIGTERM first, so that state is saved. Then kill what is left, children included."""
    running = [process for process in (each.find() for each in ids) if process]
    family = list(running)
    for process in running:
        with suppress(psutil.NoSuchProcess):
            family += process.children(recursive=True)
            process.terminate()
    for process in _outlasting(running) + _outlasting(family, seconds=0):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    _outlasting(family)


def last_words(log: Path) -> str:
    lines = log.read_text(errors="replace").strip().splitlines()
    return lines[-1] if lines else "it wrote nothing"


def _outlasting(
    processes: list[psutil.Process], seconds: float = _GRACE_SECONDS
) -> list[psutil.Process]:
    """Wait, and return the survivors. A zombie counts as ended, since nothing may ever reap it."""
    deadline = time.monotonic() + seconds
    while (left := [p for p in processes if _is_alive(p)]) and time.monotonic() < deadline:
        psutil.wait_procs(left, timeout=0.05)
    return left


def _is_alive(process: psutil.Process) -> bool:
    """A process shows as a zombie once its first thread ends, while others still hold its ports."""
    try:
        is_zombie = process.status() == psutil.STATUS_ZOMBIE
        return process.is_running() and (not is_zombie or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False
