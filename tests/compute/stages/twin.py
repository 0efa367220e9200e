"""A marketplace whose stages are sessions in this process."""

import threading
from concurrent.futures import Future
from pathlib import Path
from tempfile import TemporaryDirectory

from market.base.errors import TaskError
from market.compute.stages.calls import StageCall
from market.compute.stages.frames import read_frame
from market.compute.stages.runner import StageRunner
from node.blobs.store import BlobStore
from node.poster.stages.interface import BudgetSpentError, PipelineClosedError


class Twin:
    """With `replays`, a session that is opened afresh must agree with every answer and state."""

    job = "0x" + "ab" * 32

    def __init__(self, offers=(8 << 30,) * 6, *, replays=False):
        self._folder = TemporaryDirectory()
        self.store = BlobStore(Path(self._folder.name))
        self.offers, self.replays = list(offers), replays
        self.plan, self.is_closed = None, False
        self.units_left = float("inf")
        self.false_work = []
        self.pending = []
        """What the audits will find once they are waited for."""
        self.calls = []
        """The shard and action of each call that was answered."""
        self._lock = threading.Lock()

    def offered_memory(self):
        return self.offers

    def open(self, plan):
        self.plan = plan
        self.blobs = [set(stage.blobs) for stage in plan.stages]
        self.sessions = [
            self.reopen(shard, self.store.read(stage.state))
            for shard, stage in enumerate(plan.stages)
        ]
        return self

    def reopen(self, shard, state):
        def read(blob):
            if blob not in self.blobs[shard]:
                raise TaskError("the blob is not among the task's inputs")
            return self.store.read(blob)

        return StageRunner(self.store.read(self.plan.work), read, "cpu").open(state)

    def call(self, shard, data, units):
        future = Future()
        with self._lock:
            try:
                future.set_result(self._answer(shard, data, units))
            except (TaskError, PipelineClosedError) as error:
                future.set_exception(error)
        return future

    def wait_for_audits(self):
        self.false_work += self.pending
        self.pending = []

    def snapshot(self, shard):
        return self.sessions[shard].state()

    def close(self):
        self.wait_for_audits()
        self.is_closed = True
        self._folder.cleanup()
        return "settled"

    def actions(self, kind):
        return [(shard, action) for shard, action in self.calls if action.do == kind]

    def _answer(self, shard, data, units):
        if units > self.units_left:
            self.units_left = 0
            raise BudgetSpentError("The budget is spent.")
        session = self.sessions[shard]
        verifier = self.replays and self.reopen(shard, session.state())
        answer = session.answer(data, units)
        if verifier:
            assert verifier.answer(data) == answer
            assert verifier.state() == session.state()
        assert answer[1] == units <= self.plan.call_units
        self.units_left -= units
        self.calls.append((shard, read_frame(StageCall, data)[0].action))
        return answer[0]
