"""What a caller keeps to restore a shard, as its leases close well or badly."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from market.base.errors import PeerError
from market.protocol.lease import LeaseState
from market.protocol.runs import log_entry, log_header, reply_digest
from node.blobs.job_blobs import JobBlobs
from node.blobs.store import BlobStore
from node.poster.stages.history import FalseStartError, LoggedTask, ShardHistory, StageSnapshot
from tests.parties import make_lease, make_spec, named

CALLS_A_TASK = 2


class Shard:
    """Call n is the byte n, is worth one unit, and is its own reply."""

    def __init__(self, folder):
        self.store, self.found, self.units = BlobStore(folder), [], {}
        posting = SimpleNamespace(spec=make_spec(kind="stage"))
        blobs = JobBlobs(named("job"), posting, self.store, None, None, None)
        self.history = ShardHistory(0, blobs, None, self.found.append)

    def serve(self, name, tasks, saves=True, confirmed=None, **bid):
        history, lease = self.history, replace(make_lease(**bid), id=named(name))
        position = start = history.begin(lease).position
        for number in range(tasks):
            positions = range(position, position := position + CALLS_A_TASK)
            for at in positions:
                if at == history.answered:
                    history.record(lease.id, 1, reply_digest(bytes([at])))
            entries = (log_entry(bytes([at])) for at in positions)
            log = self.store.write(log_header(lease.id, number) + b"".join(entries))
            history.add(LoggedTask(lease.id, position - start, positions, log))
            if confirmed is None or number < confirmed:
                history.confirm(lease.id, position)
            if saves:
                state = self.store.write(f"{name} {position}".encode())
                rests_on = {**history.rests_on(lease.id), lease.id: position - start}
                history.save(StageSnapshot(state, position, rests_on))
        return replace(lease, state=LeaseState.FINISHED, sound=position - start)

    def replay(self):
        start, calls = self.history.latest.position, []
        while start + len(calls) < self.history.answered:
            calls += self.history.calls_from(start + len(calls))
        return [call.data[0] for call in calls]

    @property
    def files(self):
        return len(list(self.store.folder.iterdir()))


@pytest.fixture
def shard(tmp_path):
    return Shard(tmp_path)


def test_a_replacement_gets_the_calls_since_the_last_snapshot(shard):
    shard.history.settle(shard.serve("first", 2))
    shard.history.settle(shard.serve("dead", 2, saves=False))
    shard.serve("dead in its replay", 1, saves=False)
    assert shard.store.read(shard.history.latest.state) == b"first 4"
    assert (shard.replay(), shard.found) == ([4, 5, 6, 7], [])


def test_nothing_grows_with_the_number_of_leases(shard):
    closing = shard.serve("0", 3)
    for number in range(1, 30):
        closing, earlier = shard.serve(str(number), 3), closing
        shard.history.settle(earlier)
        assert shard.files == 3 + 2
    shard.history.settle(closing)
    shard.history.confirm(shard.serve("last", 0).id, shard.history.answered)
    assert (shard.files, len(shard.history._spans)) == (1, 1)
    assert not any((shard.history._notes, shard.history._tasks))


def test_a_slash_is_reported_from_its_first_bad_task_and_no_false_state_is_kept(shard):
    shard.history.settle(shard.serve("honest", 1))
    cheat, successor = shard.serve("cheat", 3), shard.serve("successor", 1)
    shard.history.settle(replace(cheat, state=LeaseState.SLASHED, sound=CALLS_A_TASK))
    assert [each.calls for each in shard.found] == [range(4, 8), range(8, 10)]
    with pytest.raises(FalseStartError):
        shard.history.validate(successor.id)
    shard.history.settle(successor)
    assert shard.store.read(shard.history.latest.state) == b"honest 2"
    assert shard.replay() == list(range(2, 10))
    shard.history.compare(5, reply_digest(b"the true reply"))
    assert len(shard.found) == 2
    with pytest.raises(PeerError, match="closed"):
        shard.history.validate(cheat.id)


def test_a_replay_exposes_replies_that_were_never_sealed(shard):
    shard.serve("gone", 2, saves=False)
    shard.history.compare(0, reply_digest(bytes([0])))
    assert not shard.found
    for position in (1, 2):
        shard.history.compare(position, reply_digest(b"other"))
    assert [each.calls for each in shard.found] == [range(1, 4)]


@pytest.mark.parametrize(("replayed", "calls"), [(0, [range(2, 4)]), (3, [range(3, 4)]), (4, [])])
def test_replies_that_nobody_checked_are_reported_at_the_end(shard, replayed, calls):
    """This holds even if they were paid, since the verifiers may have been shown other ones."""
    shard.history.settle(shard.serve("gone", 2, saves=False, confirmed=1))
    for position in range(replayed):
        shard.history.compare(position, reply_digest(bytes([position])))
    shard.history.conclude()
    assert [each.calls for each in shard.found] == calls


def test_a_snapshot_that_cannot_be_opened_gives_way_to_the_one_before(shard):
    shard.history.settle(shard.serve("honest", 1))
    shard.history.settle(shard.serve("forger", 1))
    for _ in range(2):
        shard.history.distrust_latest()
        assert shard.store.read(shard.history.latest.state) == b"honest 2"
    assert shard.replay() == [2, 3]


def test_replies_in_other_arithmetic_are_not_compared(shard):
    shard.serve("gone", 1, saves=False)
    shard.history.begin(make_lease(arithmetic=named("another class")))
    shard.history.compare(0, reply_digest(b"rounded otherwise"))
    assert not shard.found


def test_replies_are_compared_again_once_the_other_arithmetic_is_behind_a_safe_snapshot(shard):
    shard.history.settle(shard.serve("other", 1, arithmetic=named("another class")))
    shard.serve("gone", 1, saves=False)
    shard.history.compare(2, reply_digest(b"the true reply"))
    assert [each.calls for each in shard.found] == [range(2, 4)]


def test_replies_are_judged_once_confirmed_or_once_their_failed_lease_is_closed(shard):
    gone = shard.serve("gone", 2, saves=False, confirmed=1)
    assert (shard.history.is_judged(2), shard.history.is_judged(4)) == (True, False)
    shard.serve("successor", 2, saves=False)
    assert not shard.history.is_judged(4)
    shard.history.settle(gone)
    assert shard.history.is_judged(4)
