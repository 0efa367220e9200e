"""One poster's calls share a process, and two posters' calls never do."""

from types import SimpleNamespace

import pytest

from market.base.blobs import digest_of
from market.base.errors import OutOfMemoryError, WorkerError
from market.protocol.messages import FRESH_STATE
from market.protocol.task import Task
from node.blobs.job_blobs import JobBlobs
from node.blobs.store import BlobStore
from node.runtime.job_computer import JobComputer
from node.worker import client
from node.worker.calls import Ask, Drop, Open, WorkerCall
from node.worker.client import open_worker
from tests.commands import processes_under
from tests.parties import make_spec, named
from tests.worker.harness import ERRANDS, send_on_errand

pytestmark = pytest.mark.slow

MEMORY = 1 << 30
PROCESS = "said = os.getpid()"
STRAY_BYTES = """
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
said = sorted(set(ctypes.string_at(libc.malloc(1 << 16), 1 << 16)))
"""


@pytest.fixture
def store(tmp_path):
    return BlobStore(tmp_path / "blobs")


@pytest.fixture
async def worker(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "COMMAND", ERRANDS)
    async with open_worker(tmp_path / "worker", memory=MEMORY) as worker:
        yield worker


class Caller:
    """This stands for a poster with one live session."""

    def __init__(self, worker, store, poster, lease="", memory=None):
        self.worker, self.store = worker, store
        self.fields = {"poster": poster, "memory": memory}
        self.session = digest_of(f"{poster}{lease}".encode())

    async def send(self, action, message=None):
        work = self.store.write(b"")
        call = WorkerCall(kind="errand", work=work, action=action, **self.fields)
        return (await self.worker.call(call, self.store, [work], 60, message)).reply

    async def open(self):
        await self.send(Open(session=self.session, state=None))
        return self

    async def ask(self, source):
        return await self.send(Ask(session=self.session, units=1), source.encode())


async def test_what_one_poster_leaves_in_its_process_reaches_no_other(worker, store, tmp_path):
    leave, look = "os.left = 'a secret'", "said = getattr(os, 'left', 'nothing')"
    await send_on_errand(worker, store, leave, poster="alice")
    assert await send_on_errand(worker, store, look, poster="bob") == "nothing"
    assert await send_on_errand(worker, store, look, poster="alice") == "a secret"
    listing = f"said = len(os.listdir({str(tmp_path / 'worker/in')!r}))"
    assert await send_on_errand(worker, store, listing, poster="alice") == "1"
    assert await send_on_errand(worker, store, listing, poster="bob") == "EACCES"
    await worker.wake("bob")
    assert len(processes_under(tmp_path / "worker")) == 2
    await worker.rest(0)
    assert not processes_under(tmp_path / "worker")


async def test_a_posters_jobs_share_a_process_that_no_other_job_enters(worker, store):
    async def process_of(poster, job):
        spec = make_spec(kind="errand", work=store.write(f"{PROCESS}  # {job}".encode()), inputs=())
        posting = SimpleNamespace(spec=spec, terms=SimpleNamespace(poster=poster))
        computer = JobComputer(JobBlobs(named(job), posting, store, None, None, None), worker)
        task = Task(units=1, inputs=(), parameters={})
        return (await computer.run(worker, task, FRESH_STATE, (), "data"))[0]

    first = await process_of("alice", "first")
    assert await process_of("bob", "second") != first
    assert await process_of("alice", "third") == first


async def test_a_session_outlives_other_posters_and_a_fresh_replay(worker, store, tmp_path):
    worker.most_idle = 0
    alice = await Caller(worker, store, "alice").open()
    own = await alice.ask("import os; kept = 42; said = os.getpid()")
    with pytest.raises(WorkerError, match="took over"):
        await send_on_errand(worker, store, "while True: pass", seconds=0.2, poster="bob")
    source = f"{STRAY_BYTES}\nsaid = os.getpid(), said"
    said = await send_on_errand(worker.in_parts.fresh, store, source, poster="alice")
    process, stray = eval(said)
    assert process != int(own)
    assert len(stray) == 1
    assert stray != [0]
    assert [each.pid for each in processes_under(tmp_path / "worker")] == [int(own)]
    assert await alice.ask("said = kept") == b"42"


async def test_posters_together_keep_to_the_workers_memory(worker, store, tmp_path):
    hoard = "import os; os.hoard = b'x' * (550 << 20); said = os.getpid()"
    alice = await Caller(worker, store, "alice").open()
    own = int(await alice.ask(hoard))
    bob = await Caller(worker, store, "bob").open()
    with pytest.raises(OutOfMemoryError):
        await bob.ask(hoard)
    assert await alice.ask("said = len(os.hoard) >> 20") == b"550"
    await alice.send(Drop(session=alice.session))
    await send_on_errand(worker, store, PROCESS, poster="bob")
    assert own not in [each.pid for each in processes_under(tmp_path / "worker")]


async def test_a_call_keeps_to_a_lower_limit_that_other_leases_do_not_use_up(worker, store):
    take, limit = "taken = bytes(600 << 20)", 600 << 20
    with pytest.raises(OutOfMemoryError):
        await send_on_errand(worker, store, take, memory=limit)
    assert await send_on_errand(worker, store, take) == "done"
    keep = "kept = bytes(300 << 20)"
    first, second = [await Caller(worker, store, "alice", n, limit).open() for n in (1, 2)]
    assert await first.ask(keep) == await second.ask(keep) == b"done"
    with pytest.raises(OutOfMemoryError):
        await second.ask("more = bytes(300 << 20)")
    assert await first.ask("said = len(kept) >> 20") == b"300"
