"""Drives a batch job. Each shard takes the next group when it is free, and waits for no other."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path

import trio

from market.base.errors import TaskError
from market.base.record import Digest
from market.compute.batch.groups import group_task, pack_outcomes, unpack_outcomes
from market.compute.batch.work import read_work
from market.protocol.lease import Lease, LeaseState
from market.protocol.task import Task
from node.poster.batch.output import OutputFolder
from node.poster.batch.plan import BatchPlan, Finished
from node.poster.hiring.auctioneer import ShortageError
from node.poster.hiring.pool import UnworkableError
from node.poster.records.folder import Failure, JobState
from node.poster.scheduler import JobContext
from node.system.waiting import Signal, blocking

log = logging.getLogger(__name__)

_FAILURES_IN_A_SUMMARY = 20
_SPARE_FAILED_AUDITS = 2


class Backlog:
    """The groups that nobody is working on. Each shard's next is reserved, to be fetched early."""

    def __init__(self, units: Sequence[int], groups: Iterable[int]) -> None:
        self.units = 0
        self._sizes = units
        self._open: list[int] = []
        self._reserved: dict[int, int] = {}
        self.put_back(groups)

    def __len__(self) -> int:
        return len(self._open) + len(self._reserved)

    def put_back(self, groups: Iterable[int]) -> None:
        """Return groups to the backlog, ahead of the others."""
        returned = sorted(groups, reverse=True)
        self._open += returned
        self.units += sum(self._sizes[group] for group in returned)

    def take(self, shard: int) -> tuple[int, int | None]:
        """Return a group, and the shard's next one, which an idle shard may still take from it."""
        if shard in self._reserved:
            group = self._reserved.pop(shard)
        elif self._open:
            group = self._open.pop()
        else:
            group = self._reserved.pop(next(iter(self._reserved)))
        self.units -= self._sizes[group]
        if self._open:
            self._reserved[shard] = self._open.pop()
        return group, self._reserved.get(shard)


class BatchRun:
    def __init__(self, context: JobContext) -> None:
        self._context = context
        self._pool, self._tracker, self._store = context.pool, context.tracker, context.blobs.store
        record = context.tracker.record
        self._plan = context.folder.plan(BatchPlan)
        self._work = read_work(record.spec.kind, self._store.read(record.spec.work))
        self._output = OutputFolder(Path(record.out), self._plan, self._work, self._store)
        self._sizes = [len(group.inputs) for group in self._plan.groups]
        self._done = {line.group: line for line in context.folder.journal(Finished)}
        self._failures: dict[int, list[Failure]] = {}
        self._inputs_done = self._inputs_failed = 0
        self._is_restored = False
        self._closed: Mapping[Digest, Lease] = {}
        self._backlog = Backlog(self._sizes, ())
        self._shards: set[int] = set()
        self._started = 0.0
        self._recording = trio.StrictFIFOLock()
        self._signal = Signal()
        context.folder.write_journal(self._done.values())
        context.pool.check = self._check

    @property
    def is_complete(self) -> bool:
        return len(self._done) == len(self._plan.groups)

    async def work(self) -> None:
        await self.drop_false_work()
        if self.is_complete:
            return
        self._validate_audits()
        waiting = [group for group in range(len(self._sizes)) if group not in self._done]
        self._backlog = Backlog(self._sizes, waiting)
        self._shards = set(range(min(self._tracker.record.terms.shards, len(waiting))))
        firsts = dict.fromkeys(self._shards, self._task(waiting[0]))
        try:
            await self._pool.staff(firsts, *self._lease_size(0))
        except ShortageError:
            if not self._pool.open_leases():  # Fewer miners than were wanted will do.
                raise
        self._started = trio.current_time() - self._tracker.progress.train_seconds
        self._tracker.update(state=JobState.RUNNING)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_watching)
            for shard in self._shards:
                nursery.start_soon(self._keep_busy, shard, nursery)
            await self._signal.until(lambda: self.is_complete)
            nursery.cancel_scope.cancel()

    async def drop_false_work(self) -> bool:
        closed = await self._pool.closed_leases()
        if self._is_restored and len(closed) == len(self._closed):
            return False
        with trio.CancelScope(shield=True):
            async with self._recording:
                self._closed = dict(closed)
                if not self._is_restored:
                    # A crash can leave the journal ahead of the files.
                    self._is_restored = True
                    for line in list(self._done.values()):
                        await self._write(line)
                lines = self._done.values()
                false = [line.group for line in lines if line.contribution.is_false(self._closed)]
                if false:
                    await self._drop(false)
        return bool(false)

    async def write_output(self) -> Path | None:
        if not self._done:
            return None
        lines = [self._done[group] for group in sorted(self._done)]
        failures = list(chain.from_iterable(self._failures.values()))
        record, key = self._tracker.record, self._context.node.key
        return await blocking(self._output.finish, record, lines, failures, key)

    async def _keep_watching(self) -> None:
        while True:
            await self._context.node.watch.signal.changed()
            await self.drop_false_work()
            self._validate_audits()

    def _validate_audits(self) -> None:
        """Fail the job if many leases fail their audits with nobody slashed.

        That is what a nondeterministic program does, and its fees would otherwise run on.
        """
        counts, unpaid = self._tracker.progress.leases, 0
        for lease in self._closed.values():
            if lease.state is LeaseState.FINISHED and (count := counts.get(lease.id)):
                unpaid += lease.sound < max(count.units, count.tasks)
        if unpaid > self._tracker.record.terms.shards + _SPARE_FAILED_AUDITS:
            raise UnworkableError(
                f"Replays disagreed with the miners of {unpaid} leases. Check that the program "
                "gives the same stdout and exit code each time, and is well within its limits."
            )

    async def _keep_busy(self, shard: int, nursery: trio.Nursery) -> None:
        while True:
            await self._signal.until(lambda: self._backlog)
            group, upcoming = self._backlog.take(shard)
            task = self._task(group, upcoming)
            self._pool.start_fresh()
            try:
                done = await self._pool.perform({shard: task}, *self._lease_size(task.units))
            except ShortageError:
                self._shards.remove(shard)
                if not self._shards:
                    raise
                self._backlog.put_back([group])
                self._signal.notify()
                return
            nursery.start_soon(self._record, Finished(group=group, contribution=done[shard]))

    def _task(self, group: int, upcoming: int | None = None) -> Task:
        groups = self._plan.groups
        ahead = [] if upcoming is None else [groups[upcoming].blob]
        return group_task(groups[group].blob, self._sizes[group], ahead)

    def _lease_size(self, taken: int) -> tuple[int, int]:
        """Return the number of inputs and the most tasks for a new lease.

        A miner that has used up a lease is faster than the rest, so it gets over an even share.
        """
        left, shards = self._backlog.units + taken, self._tracker.record.terms.shards
        ample = min(left, len(self._plan.names) // (2 * shards)) if taken else 0
        units = max(math.ceil(left / len(self._shards)), ample, taken)
        return units, min(2 * units, len(self._backlog) + bool(taken))

    async def _check(self, task: Task, output: Digest) -> None:
        """Require the canonical form, since the signed record rebuilds an output from its files."""
        blob = await blocking(self._store.read, output)
        if pack_outcomes(unpack_outcomes(blob, self._work, task.units)) != blob:
            raise TaskError("the output is not in its canonical form")

    async def _record(self, line: Finished) -> None:
        with trio.CancelScope(shield=True):
            async with self._recording:
                if line.contribution.is_false(self._closed):
                    self._backlog.put_back([line.group])
                else:
                    await blocking(self._context.folder.append_to_journal, line)
                    await self._write(line)
                    self._tracker.update(train_seconds=trio.current_time() - self._started)
        self._tracker.note_traffic("poster", self._context.blobs.traffic)
        self._signal.notify()

    async def _write(self, line: Finished) -> None:
        if failures := await blocking(self._output.write, line):
            self._failures[line.group] = failures
        self._done[line.group] = line
        self._count(self._sizes[line.group], len(failures))

    async def _drop(self, groups: list[int]) -> None:
        """Remove the files first, so that a crash leaves no file that the journal has forgotten."""
        inputs = sum(self._sizes[group] for group in groups)
        log.warning("Discarding %d outputs that the verifiers did not stand behind.", inputs)
        for group in groups:
            await blocking(self._output.remove, group)
            del self._done[group]
            self._count(-self._sizes[group], -len(self._failures.pop(group, ())))
        await blocking(self._context.folder.write_journal, self._done.values())
        self._backlog.put_back(groups)
        self._signal.notify()

    def _count(self, done: int, failed: int) -> None:
        self._inputs_done += done
        self._inputs_failed += failed
        first = islice(chain.from_iterable(self._failures.values()), _FAILURES_IN_A_SUMMARY)
        self._tracker.update(
            inputs_done=self._inputs_done, inputs_failed=self._inputs_failed, failures=tuple(first)
        )
