"""A run of calls, answered live and replayed as a task, on a session that adds numbers."""

import tracemalloc

import pytest

from market.base.blobs import CHUNK_BYTES, digest_of
from market.base.errors import TaskError
from market.protocol.kinds import KINDS, TaskKind
from market.protocol.runs import (
    RunOfCalls,
    RunSecret,
    Tally,
    log_entry,
    log_header,
    read_log,
    reply_digest,
)
from market.protocol.seating import seat_stages
from market.protocol.task import Step
from market.protocol.wire import Parcel
from node.blobs.call_log import CallLog
from node.blobs.store import BlobStore
from node.worker.calls import MESSAGE_FILE, REPLY_FILE, Ask, Drop, Open, Pool, Save, WorkerCall
from node.worker.dispatch import Dispatcher
from tests.parties import named

LEASE = named("lease")


class Adder:
    inputs = ()

    def __init__(self, *_, total=0):
        self.total = total

    def effort(self, task):
        return 1

    def open(self, state):
        return Adder(total=int(state or 0))

    def answer(self, call, most_units):
        if len(call) > most_units:
            raise TaskError(f"worth {len(call)} units, and {most_units} were ordered")
        self.total += len(call)
        if call == b"bad":
            raise TaskError("bad call")
        return self.state(), len(call)

    def state(self):
        return str(self.total).encode()


@pytest.mark.parametrize(
    "sizes", [(), (0, 1), (CHUNK_BYTES - 62, 0), (CHUNK_BYTES - 62,), (5, 2 * CHUNK_BYTES, 5)]
)
def test_a_tally_names_the_log_wherever_its_chunks_end(sizes):
    calls, tally = [bytes([n]) * size for n, size in enumerate(sizes)], Tally.start(LEASE, 3)
    for call in calls:
        tally.with_call(b"one that is taken back", 9)
        tally = tally.with_call(call, 2)
    log = log_header(LEASE, 3) + b"".join(map(log_entry, calls))
    assert (tally.manifest.digest, tally.units) == (digest_of(log), 2 * len(calls))
    assert list(read_log(log)) == calls


@pytest.mark.parametrize("log", [b"", b"junk" * 20, log_header(LEASE, 0) + log_entry(b"abc")[:-1]])
def test_a_damaged_log_is_a_bad_task(log):
    with pytest.raises(TaskError, match="log of calls"):
        list(read_log(log))


async def test_a_replay_gives_the_transcript_and_state_of_the_live_calls(tmp_path):
    store = BlobStore(tmp_path)
    log, session = CallLog(store, LEASE, 0), Adder(total=7)
    for call in (b"a", b"bcd"):
        reply, units = session.answer(call, len(call))
        await log.add(call, log.tally.with_call(call, units), reply_digest(reply))
    task, runner = log.tally.task(store.write(b"7"), ()), RunOfCalls(Adder(), store.read)
    assert log.finish() == task.inputs[0]
    assert runner.run(task, None)[:2] == (log.transcript, b"11")
    with pytest.raises(TaskError, match="worth 3 units, and 2 were ordered"):
        runner.run(task.model_copy(update={"units": 3}), None)


def test_a_runs_secret_follows_from_each_reply_and_where_it_ends():
    def secret_of(*replies):
        secret = RunSecret()
        for reply in replies:
            secret.add(reply)
        return secret.digest()

    runs = [(b"a", b"b"), (b"b", b"a"), (b"a", b"c"), (b"ab",), (b"ab", b"")]
    assert len({reply_digest(b"ab"), *(secret_of(*replies) for replies in runs)}) == 6


def test_a_worker_keeps_a_session_only_while_its_calls_succeed(tmp_path, monkeypatch):
    def do(action, message=b""):
        (tmp_path / "in" / MESSAGE_FILE).write_bytes(message)
        return dispatcher.answer(WorkerCall(kind="stage", work=work, action=action))

    monkeypatch.setitem(KINDS, "stage", TaskKind(f"{__name__}:Adder", is_live=True))
    (tmp_path / "out").mkdir()
    work, dispatcher = BlobStore(tmp_path / "in").write(b""), Dispatcher(tmp_path, "cpu")
    ask, save = Ask(session=LEASE, units=3), Save(session=LEASE)
    for ending, message in ((ask, b"bad"), (ask, b"dear"), (Drop(session=LEASE), b"")):
        do(Open(session=LEASE, state=None))
        assert do(ask, b"ab").files == do(ask, b"c").files == (REPLY_FILE,)
        assert do(save).files == ("state",)
        assert {file.read_bytes() for file in (tmp_path / "out").iterdir()} == {b"3"}
        assert bool(do(ending, message).rejected) == bool(message)
        assert do(ask).files == do(save).files == ()
    assert "no `pool`" in do(Pool(step=Step(parts=(), parameters={}))).rejected


def test_a_parcel_carries_any_bytes_as_they_are():
    parcel = Parcel(data=bytes(range(256)) + b"\n{}\n")
    assert Parcel.decode(parcel.encode()) == parcel
    assert parcel.encode().endswith(parcel.data)


@pytest.mark.parametrize(
    ("needs", "rooms", "burdens", "miners"),
    [
        ((1, 1), {"a": 9, "b": 9, "c": 9}, {}, "ab"),
        ((1, 1), {"a": 9, "b": 9, "c": 9}, {"a": 1}, "bc"),
        ((2, 8), {"a": 3, "b": 9}, {}, "ab"),
        ((4, 4), {"a": 3, "b": 8}, {}, "bb"),
        ((6, 5, 5), {"a": 10, "b": 6}, {}, "baa"),
        ((4, 4), {"a": 3, "b": 7}, {}, None),
        ((1,), {}, {}, None),
        ((2,) * 41, {str(n): 4 + n % 2 for n in range(20)}, {}, None),
    ],
)
def test_stages_are_seated_within_each_miners_memory(needs, rooms, burdens, miners):
    seats = seat_stages(dict(enumerate(needs)), rooms, burdens)
    assert seats == (miners and dict(enumerate(miners)))


def test_a_replay_holds_no_more_than_the_live_session_did():
    """A miner measures its calls against the verifiers' memory, so a replay must fit as well."""
    size, held = 1 << 20, []

    class Measuring(Adder):
        def open(self, state):
            return self

        def answer(self, call, most_units):
            held.append(tracemalloc.get_traced_memory()[0])
            return bytes(size), 1

    log = log_header(LEASE, 1) + log_entry(bytes(size)) + log_entry(b"")
    task = Tally.start(LEASE, 1).with_call(b"", 2).task(None, ())
    runner = RunOfCalls(Measuring(), lambda _: bytes(bytearray(log)))
    tracemalloc.start()
    try:
        runner.run(task, bytes(size))
    finally:
        tracemalloc.stop()
    assert [each // size for each in held] == [1, 0]
