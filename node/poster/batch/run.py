"""Drives a batch job. Each shard takes the next run when it is free, and waits for no other."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import trio

from market.base.errors import TaskError
from market.base.record import Digest
from market.compute.batch.groups import group_task, pack_outcomes, unpack_outcomes
from market.compute.batch.work import read_work
from market.protocol import confirming
from market.protocol.confirming import AwaitReplay, Claim, Claims, Dispute, Run
from market.protocol.lease import Contribution, Lease, LeaseState
from market.protocol.task import Task
from node.poster.batch.backlog import Addresses, Backlog
from node.poster.batch.output import answer_in
from node.poster.batch.plan import BatchPlan
from node.poster.batch.replays import ReplayWatcher
from node.poster.batch.results import Results
from node.poster.hiring.auctioneer import NoMoneyError, ShortageError
from node.poster.hiring.pool import UnworkableError
from node.poster.records.folder import JobState
from node.poster.scheduler import JobContext
from node.system.waiting import Signal, blocking, every

log = logging.getLogger(__name__)

_SPARE_FAILED_AUDITS = 2
_MOST_UNSETTLED_DISPUTES = 3
_MUST_REPEAT = (
    "Check that the program gives the same stdout and exit code each time, and is well within "
    "its limits."
)
_NO_SECOND_MINER = (
    "No second miner bid to confirm the job's outputs. It must have another key and another wallet "
    'than the first. Submit the job again with audit.confirm = "replay", which needs only one.'
)


class BatchRun:
    def __init__(self, context: JobContext) -> None:
        self._context = context
        self._pool, self._tracker, self._store = context.pool, context.tracker, context.blobs.store
        record = context.tracker.record
        self._plan = context.folder.plan(BatchPlan)
        self._work = read_work(record.spec.kind, self._store.read(record.spec.work))
        self._sizes = [len(group.inputs) for group in self._plan.groups]
        self._runs, self._shards = confirming.count_runs(self._plan.confirm), record.terms.shards
        self._results = Results(context, self._plan, self._work)
        self._replays = ReplayWatcher(context.node, context.blobs.posting)
        self._closed: Mapping[Digest, Lease] | None = None
        self._backlog = Backlog(self._sizes, self._runs, self._shards)
        self._busy: set[int] = set()
        """These groups are in the backlog, with a miner or before the verifiers."""
        self._unsettled: Counter[int] = Counter()
        self._started = 0.0
        self._recording = trio.StrictFIFOLock()
        self._signal = Signal()
        context.pool.check = self._check

    @property
    def is_complete(self) -> bool:
        return self._results.is_complete

    async def work(self) -> None:
        """Return once no group needs a miner. The last replays may be known only at closing."""
        await self.drop_false_work()
        while not self.is_complete:
            self._validate_audits()
            await self._work_until_idle()
            if not any(isinstance(self._results.needs(g), Run) for g in range(len(self._sizes))):
                return

    async def drop_false_work(self) -> bool:
        return bool(await self._follow_closings())

    async def write_output(self) -> Path | None:
        return await self._results.finish()

    async def _work_until_idle(self) -> None:
        self._backlog, self._busy = Backlog(self._sizes, self._runs, self._shards), set()
        async with trio.open_nursery() as nursery:
            for group in reversed(range(len(self._sizes))):
                self._advance(group, nursery)
            shards = range(min(self._shards, math.ceil(self._backlog.tasks / self._runs)))
            await self._staff(shards)
            self._started = trio.current_time() - self._tracker.progress.train_seconds
            self._tracker.update(state=JobState.RUNNING)
            nursery.start_soon(self._keep_watching, nursery)
            for shard in shards or range(1):
                self._start_shard(shard, nursery)
            await self._signal.until(lambda: not self._busy)
            nursery.cancel_scope.cancel()

    async def _staff(self, shards: range) -> None:
        if not shards:
            return
        firsts, barred = dict.fromkeys(shards, self._task(0)), self._backlog.barred_from_all
        try:
            await self._pool.staff(firsts, *self._lease_size(0, len(shards)), barred)
        except ShortageError as error:
            if not self._pool.open_leases():  # Fewer miners than were wanted will do.
                raise _explained(error, barred) from None

    def _start_shard(self, shard: int, nursery: trio.Nursery) -> None:
        self._backlog.owners[shard] = frozenset(self._owners(shard))
        nursery.start_soon(self._keep_busy, shard, nursery)

    def _advance(self, group: int, nursery: trio.Nursery) -> None:
        """Start the next step of a group that has none under way."""
        self._busy.add(group)
        match self._results.needs(group):
            case Run(barred):
                self._backlog.put(group, barred)
            case AwaitReplay(claim):
                nursery.start_soon(self._await_replay, group, claim, nursery)
            case Dispute(claims):
                nursery.start_soon(self._settle, group, claims, nursery)
            case None:
                self._busy.remove(group)
        self._signal.notify()

    async def _keep_busy(self, shard: int, nursery: trio.Nursery) -> None:
        backlog = self._backlog
        while True:
            await self._signal.until(lambda: backlog.has_work_for(shard))
            owners = backlog.owners[shard]
            group, barred, upcoming = backlog.take(shard)
            is_stranded, task = bool(barred & owners), self._task(group, upcoming)
            size = self._lease_size(task.units, len(backlog.owners))
            self._pool.start_fresh()
            try:
                done = await self._pool.perform({shard: task}, *size, barred)
            except ShortageError as error:
                backlog.leave(shard)
                if is_stranded or not backlog.owners:
                    raise _explained(error, barred) from None
                backlog.put(group, barred)
                self._signal.notify()
                return
            signers = self._owners(shard)
            backlog.owners[shard] = frozenset(signers)
            nursery.start_soon(self._take_result, group, done[shard], signers, nursery)
            # A shard that worked alone would have to change its miner for every second run.
            if is_stranded and len(backlog.owners) == 1:
                self._start_shard((shard + 1) % self._shards, nursery)

    async def _take_result(
        self, group: int, result: Contribution, owners: tuple[str, ...], nursery: trio.Nursery
    ) -> None:
        with trio.CancelScope(shield=True):
            answer = await blocking(self._answer, result.output, group)
            claim = Claim(contribution=result, owners=owners, answer=answer)
            await self._record(group, partial(confirming.with_claim, claim=claim))
        self._tracker.update(train_seconds=trio.current_time() - self._started)
        self._tracker.note_traffic("poster", self._context.blobs.traffic)
        self._advance(group, nursery)

    async def _await_replay(self, group: int, claim: Claim, nursery: trio.Nursery) -> None:
        if await self._replays.has_passed(claim.contribution):
            await self._record(group, partial(confirming.after_replays, passed=[claim]))
        if isinstance(self._results.needs(group), AwaitReplay):
            self._busy.remove(group)
            self._signal.notify()
        else:
            self._advance(group, nursery)

    async def _settle(self, group: int, claims: Claims, nursery: trio.Nursery) -> None:
        """Have both claims replayed: one to be used, and the other to be caught."""
        name = self._plan.names_in(group)[0]
        log.warning("Two miners disagree on the group of %r. The verifiers will replay it.", name)
        ask = self._pool.ask_for_replay
        verdicts = await every(partial(ask, claim.contribution) for claim in claims)
        passed = [claim for claim, is_true in zip(claims, verdicts, strict=True) if is_true]
        await self._record(group, partial(confirming.after_replays, passed=passed))
        self._unsettled[group] += not passed
        if self._unsettled[group] > _MOST_UNSETTLED_DISPUTES:
            raise UnworkableError(
                f"Miners keep disagreeing on the group of {name!r}, and no replay agrees with "
                f"any of them. {_MUST_REPEAT}"
            )
        self._advance(group, nursery)

    async def _record(self, group: int, change: Callable[[Claims], Claims]) -> None:
        with trio.CancelScope(shield=True):
            async with self._recording:
                before = self._results.claims(group)
                after = confirming.after_closings(
                    self._plan.confirm, change(before), self._closed or {}
                )
                if after != before:
                    await self._results.update({group: after})

    async def _keep_watching(self, nursery: trio.Nursery) -> None:
        while True:
            for group in await self._follow_closings():
                if group not in self._busy:
                    self._advance(group, nursery)
            self._validate_audits()
            await self._context.node.watch.signal.changed()

    async def _follow_closings(self) -> list[int]:
        """Return the groups that have lost a claim to a lease that closed since the last call."""
        closed = await self._pool.closed_leases()
        if self._closed is not None and len(closed) == len(self._closed):
            return []
        with trio.CancelScope(shield=True):
            async with self._recording:
                self._closed = dict(closed)
                lost = await self._results.follow(self._closed)
        return lost

    def _validate_audits(self) -> None:
        """Fail the job if many leases fail their audits with nobody slashed.

        That is what a nondeterministic program does, and its fees would otherwise run on.
        """
        counts, unpaid = self._tracker.progress.leases, 0
        for lease in (self._closed or {}).values():
            if lease.state is LeaseState.FINISHED and (count := counts.get(lease.id)):
                unpaid += lease.sound < max(count.units, count.tasks)
        if unpaid > self._shards + _SPARE_FAILED_AUDITS:
            raise UnworkableError(
                f"Replays disagreed with the miners of {unpaid} leases. {_MUST_REPEAT}"
            )

    def _owners(self, shard: int) -> tuple[str, ...]:
        driver = self._pool.recruiter.leases.get(shard)
        return (driver.lease.bid.miner, driver.lease.bid.wallet) if driver else ()

    def _task(self, group: int, upcoming: int | None = None) -> Task:
        groups = self._plan.groups
        ahead = [] if upcoming is None else [groups[upcoming].blob]
        return group_task(groups[group].blob, self._sizes[group], ahead)

    def _lease_size(self, taken: int, shards: int) -> tuple[int, int]:
        """Return the number of runs and the most tasks for a new lease.

        A miner that has used up a lease is faster than the rest, so it gets over an even share.
        """
        left, planned = self._backlog.units + taken, self._runs * len(self._plan.names)
        ample = min(left, planned // (2 * self._shards)) if taken else 0
        units = max(math.ceil(left / shards), ample, taken)
        return units, min(2 * units, self._backlog.tasks + bool(taken))

    def _answer(self, output: Digest, group: int) -> Digest:
        return answer_in(self._store.read(output), self._work, self._sizes[group])

    async def _check(self, task: Task, output: Digest) -> None:
        """Require the canonical form, since the signed record rebuilds an output from its files."""
        blob = await blocking(self._store.read, output)
        if pack_outcomes(unpack_outcomes(blob, self._work, task.units)) != blob:
            raise TaskError("the output is not in its canonical form")


def _explained(error: ShortageError, barred: Addresses) -> ShortageError:
    is_second = barred and not isinstance(error, NoMoneyError)
    return ShortageError(_NO_SECOND_MINER) if is_second else error
