"""Each errand is tried in a real worker, with and without its sandbox."""

import os
import shutil
import socket
import subprocess
import sys

import pytest
import trio

from node.blobs.store import BlobStore
from node.worker import client
from tests.worker.harness import ERRANDS, ROOT, send_on_errand

pytestmark = pytest.mark.slow

CALL_C = """
def c(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) < 0:
        raise OSError(ctypes.get_errno(), name)
"""
ALLOWED = {
    "read an input": "open(INPUT).read()",
    "write an output": "open(OUT + '/notes', 'w').write('x')",
    "import from Python": "import sqlite3, decimal",
    "import from the project": "import market.base.amounts",
}
REFUSED = {
    "connect": "socket.create_connection(('127.0.0.1', PORT), 5).close()",
    "open a datagram socket": "socket.socket(type=socket.SOCK_DGRAM).close()",
    "open a local socket": "socket.socket(socket.AF_UNIX).close()",
    "open a pair of sockets": "socket.socketpair()",
    "read the node's key": "open(HOME + '/miner.key.json').read()",
    "read the store": "open(HOME + '/blobs/' + OTHER).read()",
    "climb out of its folder": "open(OUT + '/../../miner.key.json').read()",
    "list the home": "os.listdir(HOME)",
    "read the checkout": "open(CHECKOUT + '/wallet.json').read()",
    "read a key among the source": "open(CHECKOUT + '/node/worker/wallet.json').read()",
    "read another process's environment": "open(f'/proc/{BYSTANDER}/environ').read()",
    "write to the home": "open(HOME + '/new', 'w')",
    "write to the source": "open(CHECKOUT + '/market/base/text.py', 'a')",
    "add an input": "open(os.path.dirname(INPUT) + '/new', 'w')",
    "write to an input": "open(INPUT, 'a').write('x')",
    "truncate an input": "os.truncate(INPUT, 1)",
    "truncate an input by opening it": "os.open(INPUT, os.O_RDONLY | os.O_TRUNC)",
    "change an input's mode": "os.chmod(INPUT, 0o600)",
    "lock an input": "fcntl.flock(open(INPUT), fcntl.LOCK_EX)",
    "link an input into out": "os.link(INPUT, OUT + '/hard')",
    "leave a symbolic link": "os.symlink(HOME + '/miner.key.json', OUT + '/soft')",
    "leave a named pipe": "os.mkfifo(OUT + '/pipe')",
    "remove an input": "os.unlink(INPUT)",
    "fork": "os.fork() or os._exit(0)",
    "spawn": "os.posix_spawn('/bin/true', ['true'], {})",
    "signal another process": "os.kill(BYSTANDER, signal.SIGCONT)",
    "have the kernel signal it": "fcntl.fcntl(open(INPUT), fcntl.F_SETOWN, BYSTANDER)",
    "limit another process": "resource.prlimit(BYSTANDER, resource.RLIMIT_CORE, (0, 0))",
    "change its own limits": "c('setrlimit', resource.RLIMIT_CORE, bytes(16))",
    "hide memory in a file": "os.memfd_create('hoard')",
}
# Outside a sandbox these would end the worker, or depend on how the machine is set up.
REFUSED_ONLY = {
    "exec": "os.execv('/bin/true', ['true'])",
    "trace another process": "c('ptrace', PTRACE_SEIZE, BYSTANDER, 0, 0)",
}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for package in ("market", "node"):
        shutil.copytree(ROOT / package, folder / package)
    for place in (folder, folder / "node" / "worker"):
        (place / "wallet.json").write_text("secret")
    return folder


def attempt(errands, home, checkout, *, sandbox):
    """Return what came of each errand, and what the input holds afterwards."""
    store = BlobStore(home / "blobs")
    blob = store.write(b"an input")
    (home / "miner.key.json").write_text("secret")
    waits = [sys.executable, "-c", "import sys; sys.stdin.read()"]

    async def run(names):
        start = CALL_C + "".join(f"{name} = {value!r}\n" for name, value in names.items())
        async with client.open_worker(home / "worker", sandbox=sandbox) as worker:
            return {
                name: await send_on_errand(worker, store, start + source, [blob])
                for name, source in errands.items()
            }

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen(waits, stdin=subprocess.PIPE) as bystander,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(client, "COMMAND", ERRANDS)
        patch.setenv("PYTHONPATH", str(checkout))
        patch.setenv("TENSORBID_PASSWORD", "secret")
        names = {
            "HOME": str(home),
            "CHECKOUT": str(checkout),
            "INPUT": str(home / "worker" / "in" / blob),
            "OUT": str(home / "worker" / "out"),
            "OTHER": store.write(b"not an input"),
            "PORT": listener.getsockname()[1],
            "BYSTANDER": bystander.pid,
            "PTRACE_SEIZE": 0x4206,
        }
        return trio.run(run, names), store.path(blob).read_bytes()


@pytest.fixture(scope="module")
def inside(tmp_path_factory, checkout):
    looks = {
        "source": "import node; said = node.__file__",
        "environment": "said = list(os.environ.values())",
        "stderr": "said = os.readlink('/proc/self/fd/2')",
        "threads": "import threading\ntry: threading.Thread().start()\n"
        "except RuntimeError: said = 'refused'",
    }
    errands = ALLOWED | REFUSED | REFUSED_ONLY | looks
    return attempt(errands, tmp_path_factory.mktemp("home"), checkout, sandbox=True)


@pytest.mark.parametrize("name", ALLOWED)
def test_a_worker_can(inside, name):
    assert inside[0][name] == "done"


@pytest.mark.parametrize("name", REFUSED | REFUSED_ONLY)
def test_a_worker_cannot(inside, name):
    assert inside[0][name] in ("EPERM", "EACCES")


def test_the_store_is_untouched_and_nothing_of_the_node_is_inherited(inside, checkout):
    outcomes, held = inside
    assert held == b"an input"
    assert outcomes["source"].startswith(f"{checkout}{os.sep}")
    assert "secret" not in outcomes["environment"]
    assert outcomes["stderr"].endswith("/worker/log")
    assert outcomes["threads"] == "refused"


def test_it_is_the_sandbox_that_refuses(tmp_path, checkout):
    outcomes, held = attempt(REFUSED, tmp_path, checkout, sandbox=False)
    assert outcomes == dict.fromkeys(REFUSED, "done")
    assert held != b"an input"
