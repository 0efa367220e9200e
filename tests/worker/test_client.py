import os
import sys

import psutil
import pytest
import trio

from market.base.errors import WorkerError
from market.protocol.arithmetic import EXACT
from node.blobs.store import BlobStore
from node.worker import client
from node.worker.calls import Run, WorkerCall
from node.worker.client import open_worker
from node.worker.folder import WorkerFolder
from tests.worker.harness import ERRANDS, send_on_errand
from tests.worker.jobs import architecture_job

MEMORY = 1 << 30
LOAD_EVERY_RUNNER = """
import pkgutil, sys
from market.protocol.kinds import KINDS
for kind in KINDS.values():
    pkgutil.resolve_name(kind.runner)
said = sorted(sys.modules.keys() & {"torch", "transformers"})
"""


@pytest.fixture
def store(tmp_path):
    return BlobStore(tmp_path / "blobs")


@pytest.fixture
def errands(monkeypatch):
    monkeypatch.setattr(client, "COMMAND", ERRANDS)


@pytest.mark.slow
async def test_going_past_a_limit_fails_that_call_alone(tmp_path, store, errands):
    def write(name, size):
        path = str(tmp_path / "worker/out" / name)
        return f"with open({path!r}, 'wb') as file: file.seek({size - 1}); file.write(b'x')\n"

    async with open_worker(tmp_path / "worker", memory=MEMORY) as worker:
        for source, seconds, complaint in [
            ("hoard = [bytes(1 << 26) for _ in range(64)]", 60, "out of memory"),
            ("while True: pass", 0.2, "took over 0.2 s"),
            (write("a", MEMORY) + write("b", 1) + "while True: pass", 60, "too much"),
        ]:
            with pytest.raises(WorkerError, match=complaint):
                await send_on_errand(worker, store, source, seconds=seconds)
            assert await send_on_errand(worker, store, "said = 6 * 7") == "42"
        assert await send_on_errand(worker, store, write("a", MEMORY + 1)) == "EFBIG"
        assert await send_on_errand(worker, store, f"mmap.mmap(-1, {2 * MEMORY})") == "ENOMEM"
        with pytest.raises(WorkerError, match=r"died \(KeyError: 'a bug'\)"):
            await send_on_errand(worker, store, "raise KeyError('a bug')")


@pytest.mark.slow
async def test_a_lazy_worker_is_as_advertised_and_loads_no_torch(tmp_path, store, errands):
    children = psutil.Process().children
    before = set(children())
    async with open_worker(tmp_path / "worker", "cpu:plain", threads=3, eager=False) as worker:
        assert set(children()) <= before
        ready = await worker.ready()
        assert (ready.arithmetic, ready.kernels, ready.threads) == (EXACT, "plain kernels", 3)
        limit = "said = resource.getrlimit(resource.RLIMIT_DATA)[1]"
        assert await send_on_errand(worker, store, limit) == str(psutil.virtual_memory().total // 2)
        assert await send_on_errand(worker, store, LOAD_EVERY_RUNNER) == "[]"
        (process,) = set(children()) - before
        # The other two are the main thread and the one that listens to the node.
        assert len(process.threads()) == 2 + 2
        for thread in process.threads():
            status = await trio.Path(f"/proc/{process.pid}/task/{thread.id}/status").read_text()
            assert "Seccomp:\t2" in status
    assert set(children()) <= before
    assert not (tmp_path / "worker").exists()


@pytest.mark.slow
async def test_a_device_that_fails_costs_its_process_and_is_no_fault_of_the_task(
    tmp_path, store, errands
):
    fail = "from market.compute.program.machines.interface import DeviceError as E; raise E('hot')"
    async with open_worker(tmp_path / "worker") as worker:
        first = await send_on_errand(worker, store, "said = os.getpid()")
        with pytest.raises(WorkerError, match=r"died \(cpu failed: hot\)"):
            await send_on_errand(worker, store, fail)
        assert await send_on_errand(worker, store, "said = os.getpid()") != first


@pytest.mark.slow
async def test_neither_the_sandbox_nor_threads_nor_kernels_change_a_bit(tmp_path, store):
    jobs = [architecture_job(name) for name in ("cnn", "lstm")]

    async def train(worker, job):
        blobs, state, found = [store.write(blob) for blob in job.blobs.values()], None, []
        for index in range(2):
            action = Run(task=job.training.task(index, 0, job.first, None), state=state)
            call = WorkerCall(kind="training", work=job.prepared.work, action=action)
            found.append((await worker.call(call, store, blobs, 60)).computed)
            blobs.append(state := found[-1].state)
        return found

    async with (
        open_worker(tmp_path / "inside", threads=3) as inside,
        open_worker(tmp_path / "outside", "cpu:plain", sandbox=False) as outside,
    ):
        for job in jobs:
            first, second = await train(inside, job)
            assert first != second
            assert [first, second] == await train(outside, job)


async def test_a_machine_without_a_sandbox_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "riscv64")
    with pytest.raises(WorkerError, match=r"cannot run in a sandbox: .*x86_64 or aarch64"):
        async with open_worker(tmp_path / "worker"):
            pass


@pytest.mark.slow
async def test_a_worker_does_not_run_with_a_thread_outside_its_sandbox(tmp_path, monkeypatch):
    program = (
        "import threading; threading.Thread(target=threading.Event().wait).start()\n"
        "from node.worker.__main__ import main; main()"
    )
    monkeypatch.setattr(client, "COMMAND", (sys.executable, "-c", program))
    async with open_worker(tmp_path / "worker") as worker:
        with pytest.raises(WorkerError, match=r"could not set up its sandbox.*started a thread"):
            await worker.ready()


@pytest.fixture
def folder(tmp_path):
    folder = WorkerFolder(tmp_path / "worker")
    folder.create().close()
    return folder


@pytest.mark.parametrize("leave", [os.symlink, os.link, lambda _, path: os.mkfifo(path)])
def test_only_a_plain_file_is_taken(tmp_path, store, folder, leave):
    (tmp_path / "key").write_text("secret")
    leave(tmp_path / "key", tmp_path / "worker/out/output")
    with pytest.raises(OSError, match=r"symbolic link|not a plain file"):
        folder.take(store, "output")
    assert not list(store.folder.iterdir())


def test_a_worker_cannot_change_an_output_that_was_taken(tmp_path, store, folder):
    with (tmp_path / "worker/out/output").open("wb", buffering=0) as kept:
        kept.write(b"as signed")
        blob = folder.take(store, "output")
        kept.write(b", and then some")
    assert store.read(blob) == b"as signed"
