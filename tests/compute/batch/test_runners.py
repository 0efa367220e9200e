"""One suite tests every runner in a miner's own worker: each misdeed fails alone."""

import socket
import subprocess
from functools import partial

import pytest

from market.base.errors import WorkerError
from market.compute.batch.work import WasmWork
from market.protocol.arithmetic import class_digest
from market.protocol.kinds import program_class
from node.worker import client
from node.worker.pool import open_workers
from tests.compute.batch.calls import PODMAN, run_group
from tests.worker.harness import ERRANDS, send_on_errand

pytestmark = pytest.mark.slow

MEMORY = 1 << 30
IN_PYTHON = {
    "echo": "said = {!r}",
    "loop": "while True: pass",
    "hoard": "hoard = []\nwhile True: hoard.append(bytes(1 << 26))",
    "babble": "file = open({!r}, 'wb', 0)\nwhile True: file.seek(1 << 26, 1); file.write(b'x')",
    "read": "said = open({!r}).read()",
    "connect": "socket.create_connection(('127.0.0.1', int({!r})), 5)",
}
"""No graph can say these. So the native worker runs them as code, as if it were broken into."""
FAILURES = {
    "native": {
        "loop": "took over",
        "hoard": "out of memory",
        "babble": "EFBIG",
        "read": "EACCES",
        "connect": "EPERM",
    },
    "wasm": {
        "loop": "out of fuel",
        "hoard": "out of memory",
        "babble": "limit of output",
        "read": "code 1: read: ",
        "connect": "code 1: connect: Bad file descriptor",
    },
    "container": {
        "loop": "out of time",
        "hoard": "out of memory",
        "babble": "limit of output",
        "read": "code 1: read: No such file",
        "connect": "code 1: connect: Connection refused",
    },
}


async def natively(slot, store, out, deeds):
    said = []
    for word, detail in deeds:
        source = IN_PYTHON[word].format(str(out / "flood") if word == "babble" else detail)
        try:
            seconds = 0.3 if word == "loop" else 60
            said.append(await send_on_errand(slot.worker, store, source, seconds=seconds))
        except WorkerError as error:
            said.append(str(error))
    return said


async def as_program(slot, store, work, deeds):
    worker = slot.find(class_digest(program_class(work.kind)))
    if work.kind == "container" and ("loop", "") in deeds:
        work = work.model_copy(update={"seconds": 2})
    outcomes = await run_group(worker, store, work, [" ".join(deed).encode() for deed in deeds])
    return [
        f"{each.failure}: {each.stderr.decode()}" if each.failure else each.stdout.decode()
        for each in outcomes
    ]


@pytest.mark.parametrize("runner", FAILURES)
async def test_a_misdeed_fails_alone_and_the_miner_carries_on(
    runner, tmp_path, monkeypatch, store, module, binary, contained
):
    if runner == "native":
        monkeypatch.setattr(client, "COMMAND", ERRANDS)
    (secret := tmp_path / "secret").write_text("the node's key")
    containers = PODMAN if runner == "container" else None
    options = {"sandbox": True, "memory": MEMORY, "containers": containers}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        details = {"read": str(secret), "connect": str(listener.getsockname()[1])}
        assert _unconfined(binary, "read", details["read"]) == b"the node's key"
        _unconfined(binary, "connect", details["connect"])
        listener.accept()[0].close()

        async with open_workers(tmp_path / "workers", **options) as workers:
            (slot,) = workers.slots
            wasm = WasmWork(module=store.write(module), fuel=10**8, memory=8 << 20)
            perform = {
                "native": partial(natively, slot, store, tmp_path / "workers/worker-0/out"),
                "wasm": partial(as_program, slot, store, wasm),
                "container": partial(as_program, slot, store, contained),
            }[runner]
            for misdeed, failure in FAILURES[runner].items():
                said, after = await perform([(misdeed, details.get(misdeed, "")), ("echo", "well")])
                assert failure in said
                assert after == "well"

        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def _unconfined(binary, *words):
    """This shows that it is the runner that stops a misdeed."""
    stdin = " ".join(words).encode()
    return subprocess.run([binary], input=stdin, capture_output=True, check=True, timeout=30).stdout
