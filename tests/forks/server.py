"""Loads libraries once, then forks for each request: `python -m tests.forks.server KIND FD ROOM`.

ROOM is the space in which a fork writes its own command line.
"""

import ctypes
import gc
import json
import os
import runpy
import select
import socket
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from tests.forks.client import NUMBER, fork_from

_EVERYWHERE = "blake3 eth_keys eth_utils numpy pydantic.main safetensors.numpy"
_NODE = f"""
    {_EVERYWHERE} alembic.command alembic.config filelock libp2p libp2p.pubsub.gossipsub
    libp2p.pubsub.pubsub PIL.ImageDraw psutil rich.live rich.table sqlalchemy.dialects.sqlite
    platformdirs.unix sqlmodel trio typer web3
"""
LIBRARIES = {
    "worker": _EVERYWHERE,
    "rank": f"{_EVERYWHERE} torch",
    "node": _NODE,
    "poster": f"{_NODE} pyarrow.compute pyarrow.csv torch._dynamo torch.export._trace",
}
_MAX_REQUEST_BYTES = 1 << 18


def serve(listener, owner):
    """Returns only in a fork, with its command."""
    while owner not in select.select([listener, owner], [], [])[0]:
        line = listener.accept()[0]
        if not os.fork():
            listener.close()
            os.close(owner)
            return start(line)
        line.close()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def start(line):
    request, streams, *_ = socket.recv_fds(line, _MAX_REQUEST_BYTES, 3)
    if child := os.fork():
        try:
            for stream in streams:
                os.close(stream)
            attend(child, line)
        finally:
            os._exit(0)
    command, variables, place = json.loads(request)
    os.setsid()
    os.chdir(place)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    show_as(command)
    with line:
        line.send(NUMBER.pack(os.getpid()))
    return command


def attend(child, line):
    """Tells how the child ended. Its id stays taken until the client has done with it."""
    end = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    with suppress(OSError):
        line.send(NUMBER.pack(end.si_status if end.si_code == os.CLD_EXITED else -end.si_status))
        line.recv(1)
    os.waitpid(child, 0)


def show_as(command):
    """Tests find a process that was left behind by its command line."""
    first, last = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    text = b"\0".join(map(os.fsencode, command))
    ctypes.memmove(first, text.ljust(last - first, b"\0"), last - first)


def run(command):
    words = command[2:] if command[0] == sys.executable else command
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


def main():
    if os.fork():
        # An orphan, so that it is not ended with the family of whoever needed it first.
        os._exit(0)
    # As -P does. The project must be found as it is by a true process.
    del sys.path[0]
    listener = socket.socket(fileno=int(sys.argv[2]))
    folder = Path(listener.getsockname()).parent
    owner = os.pidfd_open(int((folder / "owner").read_text()))
    fork_from(folder)
    gc.disable()
    for name in LIBRARIES[sys.argv[1]].split():
        import_module(name)
    gc.freeze()
    gc.enable()
    run(serve(listener, owner))


if __name__ == "__main__":
    main()
