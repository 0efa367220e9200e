"""What a miner does about calls that it has answered and their caller leaves open."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import trio

from market.base.blobs import digest_of
from market.base.errors import PeerError, TaskError
from market.protocol.lease import Worklog
from market.protocol.runs import RunOfCalls, Tally
from market.protocol.task import Computed
from market.protocol.wire import LiveCall, RunName, Seat
from node.blobs.job_blobs import JobBlobs
from node.blobs.store import BlobStore
from node.miner.live_calls import LiveCallServer
from node.runtime.job_computer import JobComputer
from node.worker.calls import Open
from node.worker.process import Product
from tests.parties import DOMAIN, MINER, answer, make_lease, make_spec, named, next_order
from tests.protocol.test_runs import Adder

CALL = b"call"


class FakeDriver:
    """Its worker answers any call, and has no state to save, so each task is run again."""

    is_leaving, sources, slot = False, (None,), SimpleNamespace(memory=1 << 30)
    minding_memory = nullcontext
    node = SimpleNamespace(key=MINER, network=SimpleNamespace(timing=SimpleNamespace(task=0)))

    def __init__(self, folder, can_seal):
        store, self.can_seal = BlobStore(folder), can_seal
        spec = make_spec(kind="stage", work=store.write(b"work"), task_seconds=86_400)
        spec = spec.model_copy(update={"max_blob_bytes": 1 << 30})
        posting = SimpleNamespace(spec=spec, terms=SimpleNamespace(poster="poster"))
        self.blobs = JobBlobs(named("job"), posting, store, *[None] * 3)
        self.computer = JobComputer(self.blobs, self)
        self.worklog = Worklog(make_lease(), spec, DOMAIN)
        self.is_done, self.refusal = trio.Event(), None

    async def admit(self, _order):
        pass

    async def worker(self):
        return self

    async def call(self, *_):
        return Product({}, {})

    async def answer(self, *_):
        return b"reply"

    async def compute(self, order):
        if not self.can_seal:
            raise TaskError("the state cannot be saved")
        return Computed(named("output"), named("state"), named("secret"))

    async def commit(self, order, *_):
        self.worklog = self.worklog.extended(answer(order))
        self.is_done.set()

    def refuse_job(self, reason):
        self.refusal = reason
        self.is_done.set()


class AddingDriver(FakeDriver):
    """Its worker has a true session, and it replays a task as a verifier would."""

    def __init__(self, folder):
        super().__init__(folder, can_seal=True)
        self.store, self.sealed, self.replays = self.blobs.store, [], 0
        self.runner = RunOfCalls(Adder(), self.store.read)

    async def call(self, call, *_):
        if isinstance(action := call.action, Open):
            self.session = self.runner.open(action.state and self.store.read(action.state))
        return Product({"state": self.store.write(self.session.state())}, {})

    async def answer(self, _blobs, call, units):
        return self.session.answer(call, units)[0]

    async def compute(self, order):
        self.replays += 1
        start = order.assignment.message.state
        *blobs, secret = self.runner.run(
            order.task, self.store.read(start) if self.sealed else None
        )
        return Computed(*map(self.store.write, blobs), "0x" + secret.hex())

    async def commit(self, order, computed):
        assert computed == await self.compute(order)
        self.sealed.append(computed)
        self.worklog = self.worklog.extended(answer(order, state=computed.state))

    def leave(self, _reason):
        pass


async def seated(driver):
    server, lease = LiveCallServer(driver), driver.worklog.lease.id
    await server.take_seat(
        Seat(lease=lease, shard=0, snapshot=None, blobs=(), memory=0, worker_memory=0)
    )
    return server


async def make_call(server, driver, before, data):
    task = (tally := before.with_call(data, 3)).task(None, ())
    order = next_order(driver.worklog, task=digest_of(task.encode()))
    await server.call(
        LiveCall(order=order.model_copy(update={"task": task}), after=None, data=data)
    )
    return tally


async def test_calls_cannot_add_up_to_a_log_that_a_verifier_has_no_memory_for(tmp_path):
    """The miner holds one call at a time, and a replay holds them all."""
    server = await seated(driver := FakeDriver(tmp_path, can_seal=True))
    tally = await make_call(
        server, driver, Tally.start(driver.worklog.lease.id, 0), bytes(16 << 20)
    )
    with pytest.raises(PeerError, match="log would be too long"):
        await make_call(server, driver, tally, CALL)


@pytest.mark.parametrize(
    ("can_seal", "outcome"), [(True, (3, None)), (False, (0, "the state cannot be saved"))]
)
async def test_an_open_run_is_sealed_by_the_miners_own_clock_or_the_job_is_refused(
    tmp_path, can_seal, outcome
):
    driver = FakeDriver(tmp_path, can_seal)
    server = await seated(driver)
    await make_call(server, driver, Tally.start(driver.worklog.lease.id, 0), CALL)
    with trio.fail_after(60):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(server.run)
            await driver.is_done.wait()
            nursery.cancel_scope.cancel()
    assert (driver.worklog.units, driver.refusal) == outcome
    assert server._owed is None


@pytest.mark.parametrize("restarts", [0, 1])
async def test_a_live_session_has_the_secrets_of_its_replays_and_stores_none(tmp_path, restarts):
    server = await seated(driver := AddingDriver(tmp_path))
    lease = driver.worklog.lease.id
    for number in range(2):
        tally = Tally.start(lease, number)
        for data in (b"a", b"bc"):
            tally = await make_call(server, driver, tally, data)
        if number and restarts:
            await LiveCallServer(driver).finish()
        else:
            await server.seal_for(RunName(lease=lease, number=number))
    secrets = {each.secret[2:] for each in driver.sealed}
    assert (len(secrets), driver.replays) == (2, 2 + restarts)
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert not any(bytes.fromhex(each) in stored or each.encode() in stored for each in secrets)
