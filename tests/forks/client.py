"""Starts commands, nodes and workers by forking a server that has their libraries loaded.

Loading web3, libp2p and torch is most of what a process costs. A fork is a process like any other,
with its own id, arguments, variables, streams and exit code, and it imports the project afresh. It
differs in its parent, which is not the process that asked for it, and in sharing its hash seed.
"""

import fcntl
import hashlib
import inspect
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import Popen

NUMBER = struct.Struct("i")
LONGEST_COMMAND = 4096
_READ_AT_LOAD = (
    *("PYTHON", "LD_", "LANG", "LC_", "HOME", "LIBP2P_"),
    *("OMP_", "MKL_", "OPENBLAS_", "ATEN_", "CUDA_"),
)
_NOT_FORKED = ("executable", "preexec_fn", "pass_fds", "shell", "uid", "gid", "gids")
_NODE_SCRIPTS = ("scripted.py", "counted.py")
_START_SECONDS = 180


class Fork(Popen):
    """Stands in for `subprocess.Popen`, which it still is for any other program."""

    folder = None
    """Holds the servers' sockets. Without it, nothing is forked."""
    _line = None

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        ends = given["p2cread"], given["c2pwrite"], given["errwrite"]
        streams = [number if end == -1 else end for number, end in enumerate(ends)]
        is_special = any(given[key] for key in _NOT_FORKED) or any(map(os.isatty, streams))
        command = [] if is_special else [str(part) for part in given["args"]]
        if self.folder is None or (kind := kind_of(command)) is None:
            super()._execute_child(*arguments)
            return
        variables = dict(os.environ if given["env"] is None else given["env"])
        place = str(Path(given["cwd"] or ".").absolute())
        self._line = _reach_server(self.folder, kind, variables)
        request = json.dumps([command, variables, place], default=os.fspath)
        socket.send_fds(self._line, [request.encode()], streams)
        self.pid = self._hear()
        pipes = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
        self._close_pipe_fds(*(given[key] for key in pipes))

    def poll(self):
        if self._line is None:
            return super().poll()
        return self._collect(0)

    def wait(self, timeout=None):
        if self._line is None:
            return super().wait(timeout)
        if self._collect(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def __del__(self):
        if self._line is not None:
            self._line.close()
        super().__del__()

    def _collect(self, seconds):
        if self.returncode is None:
            self._line.settimeout(seconds and max(seconds, 0))
            with suppress(TimeoutError, BlockingIOError):
                self.returncode = self._hear()
                self._line.close()
        return self.returncode

    def _hear(self):
        heard = self._line.recv(NUMBER.size)
        assert heard, f"The fork server died. {(self.folder / 'log').read_text()}"
        return NUMBER.unpack(heard)[0]


def kind_of(command):
    """Which libraries a command needs, or None unless it is one of the project's programs."""
    if sum(len(os.fsencode(part)) + 1 for part in command) >= LONGEST_COMMAND:
        return None
    match command:
        case [sys.executable, "-P", "-m", "node.worker", launch]:
            return "rank" if json.loads(launch).get("seat") else "worker"
        case [sys.executable, "-P", "-m", _, *words]:
            pass
        case [sys.executable, "-P", script, *words] if Path(script).name in _NODE_SCRIPTS:
            pass
        case [script, *words] if script == str(Path(sys.executable).with_name("tensorbid")):
            pass
        case _:
            return None
    drafts = words[:1] == ["demo"] or words[:2] in (["job", "submit"], ["job", "check"])
    return "poster" if drafts else "node"


@contextmanager
def forking():
    """For this process and its forks. The servers start when needed, and end with this process."""
    if sys.platform != "linux":
        yield
        return
    with tempfile.TemporaryDirectory(prefix="forks-") as folder:
        Path(folder, "owner").write_text(str(os.getpid()))
        fork_from(Path(folder))
        try:
            yield
        finally:
            fork_from(None)


@contextmanager
def not_forking():
    """What starts here is the true executable, and so is all that it starts."""
    folder, Fork.folder = Fork.folder, None
    try:
        yield
    finally:
        Fork.folder = folder


def fork_from(folder):
    Fork.folder, subprocess.Popen = folder, Fork if folder else Popen


def _reach_server(folder, kind, variables):
    """Libraries read some variables as they load, so each set of those has its own server."""
    is_worker = kind in ("worker", "rank")
    fixed = {k: v for k, v in variables.items() if is_worker or k.startswith(_READ_AT_LOAD)}
    name = hashlib.sha256(repr(sorted(fixed.items())).encode()).hexdigest()[:8]
    address = folder / f"{kind}-{name}"
    with (folder / "log").open("a") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        if not address.exists():
            _start_server(address, kind, fixed, log)
        fcntl.flock(log, fcntl.LOCK_UN)
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    line.settimeout(_START_SECONDS)
    line.connect(str(address))
    return line


def _start_server(address, kind, variables, log):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(address))
        listener.listen()
        room = " " * LONGEST_COMMAND
        command = [sys.executable, "-m", "tests.forks.server", kind, str(listener.fileno()), room]
        how = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "env": variables}
        root = Path(__file__).parents[2]
        Popen(command, cwd=root, pass_fds=[listener.fileno()], start_new_session=True, **how).wait()
