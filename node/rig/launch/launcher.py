"""The launcher starts an agent on each host, directly or by ssh, and ends all when one fails."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, TextIO

from market.base.errors import InputError, TensorbidError
from market.base.text import printable
from node.rig.launch.hosts import is_local
from node.rig.launch.messages import HostOrder, LaunchReport, sift, versions
from node.rig.secret import new_secret
from node.system.processes import uninterrupted

_AGENT = (sys.executable, "-P", "-m", "node.rig.launch.agent")
_SSH_OPTIONS = ("BatchMode=yes", "ServerAliveInterval=15", "ServerAliveCountMax=4")
_TO_START_PYTHON = ("PYTHONPATH", "LD_LIBRARY_PATH")
_NOT_FORWARDED = re.compile(
    r"SSH_.*|XDG_.*|DBUS_.*|BASH_FUNC_.*|TENSORBID_(?!DEBUG).*"
    r"|HOME|USER|LOGNAME|HOSTNAME|SHELL|DISPLAY|TMPDIR|OLDPWD"
)
_CAUSE_FIRST = ("raised", "exited", "refused", "ended", "abandoned")
_SETTLING_SECONDS = 2
_DRAINING_SECONDS = 5
_STOPPING_SECONDS = 10


@dataclass(frozen=True)
class Rig:
    hosts: dict[str, int]
    """This says how many ranks run on each host."""
    start_seconds: int
    interface: str | None = None
    ssh_port: int | None = None
    ssh_identity: Path | None = None


def resolve_command(words: Sequence[str]) -> list[str]:
    """Return the command. A bare `python` means Tensorbid's own, which has `tensorbid.hvd`."""
    first, *rest = words
    if re.fullmatch(r"python(3(\.\d+)?)?", first) or first == sys.executable:
        rest = rest[rest[:1] == ["-u"] :]
    elif first.endswith(".py"):
        rest = [first, *rest]
    elif shutil.which(first):
        return [first, *rest]
    else:
        raise InputError(f"{first!r} is neither a .py file nor a program. Check the name.")
    if not rest:
        raise InputError("Name the script for Python to run.")
    if not rest[0].startswith("-") and not Path(rest[0]).exists():
        raise InputError(f"There is no script {rest[0]}. Check the path.")
    return [sys.executable, *rest]


def run_rig(rig: Rig, command: list[str], stdout: TextIO) -> None:
    """Run the command, and return when every rank has succeeded. Their output goes to `stdout`."""
    launch = _Launcher(rig, command, stdout)
    try:
        for name in rig.hosts:
            with uninterrupted():
                launch.start(name)
        launch.watch()
    finally:
        with uninterrupted():
            launch.stop()


class _Launcher:
    def __init__(self, rig: Rig, command: list[str], stdout: TextIO) -> None:
        self._rig, self._command, self._stdout = rig, command, stdout
        self._remote = [name for name in rig.hosts if not is_local(name)]
        self._agents: dict[str, subprocess.Popen[bytes]] = {}
        self._listeners: list[threading.Thread] = []
        self._reports: SimpleQueue[tuple[str, LaunchReport]] = SimpleQueue()
        self._running = set(rig.hosts)
        self._secret = new_secret()
        if self._remote and not shutil.which("ssh"):
            raise InputError("Other hosts need ssh: sudo apt-get install openssh-client")

    def start(self, name: str) -> None:
        # Only an agent that this launcher reached through ssh may believe that variable.
        variables = {key: value for key, value in os.environ.items() if key != "SSH_CONNECTION"}
        self._agents[name] = subprocess.Popen(
            self._through_ssh(name) if name in self._remote else _AGENT,
            stdin=subprocess.PIPE,
            # ssh makes its stdout non-blocking, which would fail the prints of local ranks.
            stdout=subprocess.PIPE if name in self._remote else self._stdout,
            stderr=subprocess.PIPE,
            env=variables,
            start_new_session=True,
        )
        self._listeners.append(_in_background(self._listen, name))

    def watch(self) -> None:
        first, *others = self._rig.hosts
        starting = set(self._rig.hosts)
        deadline = time.monotonic() + self._rig.start_seconds
        while self._running:
            try:
                name, report = self._next(deadline if starting else None)
            except Empty:
                raise TensorbidError(
                    f"{', '.join(sorted(starting))} did not start in {self._rig.start_seconds} s. "
                    "Check that ssh logs in with no question, or raise --start-timeout."
                ) from None
            if report.kind == "ready":
                if report.text != (ours := versions()):
                    raise TensorbidError(
                        f"{name} has {printable(report.text)}, and this host has {ours}. "
                        "Install the same."
                    )
                starting.discard(name)
                if not starting:
                    self._order(first, None)
            elif report.kind == "listening":
                for other in others:
                    self._order(other, report.text)
            elif _is_failure(report):
                raise explain([(name, report), *self._settle(report)])

    def stop(self) -> None:
        for agent in self._agents.values():
            assert agent.stdin
            with suppress(OSError):
                agent.stdin.close()
        deadline = time.monotonic() + _STOPPING_SECONDS
        for agent in self._agents.values():
            try:
                agent.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                agent.kill()
                agent.wait()
        for listener in self._listeners:
            listener.join(_SETTLING_SECONDS)

    def _through_ssh(self, name: str) -> list[str]:
        options = [word for option in _SSH_OPTIONS for word in ("-o", option)]
        if self._rig.ssh_port:
            options += ["-p", str(self._rig.ssh_port)]
        if self._rig.ssh_identity:
            options += ["-i", str(self._rig.ssh_identity)]
        variables = [f"{key}={os.environ[key]}" for key in _TO_START_PYTHON if key in os.environ]
        return ["ssh", "-T", *options, "--", name, shlex.join(["env", *variables, *_AGENT])]

    def _order(self, name: str, meeting: str | None) -> None:
        forwarded = {k: v for k, v in os.environ.items() if not _NOT_FORWARDED.fullmatch(k)}
        is_spread = self._remote and len(self._rig.hosts) > 1
        order = HostOrder(
            command=self._command,
            folder=str(Path.cwd()),
            variables=forwarded if name in self._remote else {},
            number=list(self._rig.hosts).index(name),
            hosts=len(self._rig.hosts),
            ranks=self._rig.hosts[name],
            start_seconds=self._rig.start_seconds,
            interface=self._rig.interface,
            towards=self._remote[0].rpartition("@")[2] if is_spread else None,
            secret=self._secret,
            meeting=meeting,
        )
        stdin = self._agents[name].stdin
        assert stdin
        # If the agent has gone, its listener says so.
        with suppress(BrokenPipeError):
            stdin.write(order.encode())
            stdin.flush()

    def _listen(self, name: str) -> None:
        agent = self._agents[name]
        pumps = [_in_background(each, name) for each in (self._pump_stderr, self._pump_stdout)]
        code = agent.wait()
        for pump in pumps:
            # A process that the script left behind may hold the pipe open for ever.
            pump.join(_DRAINING_SECONDS)
        self._reports.put((name, LaunchReport("ended", self._describe_end(name, code))))

    def _pump_stderr(self, name: str) -> None:
        for report in sift(_chunks(self._agents[name].stderr), partial(_show, sys.stderr)):
            self._reports.put((name, report))

    def _pump_stdout(self, name: str) -> None:
        for chunk in _chunks(self._agents[name].stdout):
            _show(self._stdout, chunk)

    def _describe_end(self, name: str, code: int) -> str:
        if not code:
            return ""
        if name not in self._remote:
            return f"torchrun ended with code {code}."
        return (
            f"ssh ended with code {code}. It must log in with no question, and find "
            f"Tensorbid under {sys.executable}."
        )

    def _next(self, deadline: float | None) -> tuple[str, LaunchReport]:
        seconds = None if deadline is None else max(deadline - time.monotonic(), 0)
        name, report = self._reports.get(timeout=seconds)
        if report.kind == "ended":
            self._running.discard(name)
        return name, report

    def _settle(self, first: LaunchReport) -> Iterator[tuple[str, LaunchReport]]:
        """Yield more reports, since others may notice a rank's end before its own host says why."""
        deadline = time.monotonic() + _SETTLING_SECONDS
        with suppress(Empty):
            while self._running and first.kind in ("raised", "exited", "abandoned"):
                yield self._next(deadline)


def _in_background(work: Callable[[str], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=work, args=[name], daemon=True)
    thread.start()
    return thread


def _chunks(pipe: IO[bytes] | None) -> Iterator[bytes]:
    while pipe and (chunk := os.read(pipe.fileno(), 1 << 16)):
        yield chunk


def _show(stream: TextIO, data: bytes) -> None:
    with suppress(OSError):
        while data:
            data = data[os.write(stream.fileno(), data) :]


def _is_failure(report: LaunchReport) -> bool:
    return report.kind in _CAUSE_FIRST and bool(report.text)


def explain(reports: list[tuple[str, LaunchReport]]) -> TensorbidError:
    """Return the root cause from each rank's first report, or its host's if no rank has one."""
    firsts: dict[int | str, tuple[str, LaunchReport]] = {}
    for name, report in reports:
        has_spoken = any(name == host for host, _ in firsts.values())
        if _is_failure(report) and not (report.rank is None and has_spoken):
            firsts.setdefault(name if report.rank is None else report.rank, (name, report))
    name, cause = min(firsts.values(), key=lambda each: _CAUSE_FIRST.index(each[1].kind))
    text = printable(cause.text)
    if cause.kind == "abandoned":
        text = f"Another rank ended first. Do all make the same calls? {text}"
    who = f"Host {name}" if cause.rank is None else f"Rank {cause.rank} on {name}"
    return TensorbidError(f"{who} failed. {text}")
