"""Hands a job's tasks to the leases on its shards, and sees every lease closed."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from market.base.errors import PeerError, TaskError, TensorbidError
from market.base.record import Digest
from market.protocol.lease import Contribution
from market.protocol.poster_lease import GRACE_SECONDS
from market.protocol.task import Task
from market.protocol.wire import REPLAY, Done, RefusedError, TaskName
from node.poster.hiring.closer import LeaseCloser
from node.poster.hiring.committee import wait_for_committee
from node.poster.hiring.recruiter import Recruiter, Vacancy
from node.poster.records.tracker import Tracker
from node.runtime.context import NodeContext
from node.runtime.job_computer import JobComputer
from node.system.waiting import each

Check = Callable[[Task, Digest], Awaitable[object]]
"""A check raises `PeerError` or `TaskError` if a task's output is of no use."""


class UnworkableError(TensorbidError):
    """The verifiers cannot run a task either, so it is the job's fault."""


class LeasePool:
    def __init__(self, node: NodeContext, computer: JobComputer, tracker: Tracker) -> None:
        self._closer = closer = LeaseCloser(node, computer.blobs, tracker)
        self.open_leases, self.closed_leases = closer.open_leases, closer.closed_leases
        self.recruiter = Recruiter(node, computer.blobs, tracker, closer)
        self.retire_idle = self.recruiter.retire_idle
        self.check: Check = lambda _task, output: computer.screen(output)
        self._node = node
        self._terms = computer.blobs.posting.terms
        self._replay_seconds = computer.blobs.spec.quiet_seconds + GRACE_SECONDS

    async def perform(
        self,
        tasks: Mapping[int, Task],
        units_left: int,
        tasks_left: int,
        barred: frozenset[str] = frozenset(),
    ) -> dict[int, Contribution]:
        """Have each shard's task done, on as many leases as it takes, by nobody who is `barred`.

        Calls for different shards may run concurrently.
        """
        done: dict[int, Contribution] = {}
        while pending := {shard: task for shard, task in tasks.items() if shard not in done}:
            await self.staff(pending, units_left, tasks_left, barred)
            calls = [partial(self._perform, shard, task) for shard, task in pending.items()]
            for shard, outcome in zip(pending, await each(calls), strict=True):
                if isinstance(outcome, Contribution):
                    done[shard] = outcome
                    self.recruiter.note_task_done(shard)
                elif isinstance(outcome, PeerError | TaskError):
                    await self._replace(shard, pending[shard], outcome)
                else:
                    raise outcome
        return done

    async def staff(
        self,
        tasks: Mapping[int, Task],
        units_left: int,
        tasks_left: int,
        barred: frozenset[str] = frozenset(),
    ) -> None:
        """Make sure that each shard has an open lease with room for its task."""
        closed, leases = await self.closed_leases(), self.recruiter.leases
        for shard, task in tasks.items():
            if (driver := leases.get(shard)) is None:
                continue
            is_barred = barred & {driver.lease.bid.miner, driver.lease.bid.wallet}
            if is_barred or driver.lease.id in closed or not driver.worklog.has_room(task):
                self.recruiter.release(leases.pop(shard))
        await self.recruiter.hire(tasks.keys(), Vacancy(units_left, tasks_left, barred=barred))

    async def ask_for_replay(self, contribution: Contribution) -> bool:
        """Ask the committee to replay a doubted task, and return whether a threshold passed it."""
        node, delivery = self._node, contribution.delivery
        name = TaskName(lease=delivery.result.message.lease, number=delivery.number)
        if name.lease not in node.watch.open_leases:
            return False
        ask = partial(node.peers.call, method=REPLAY, request=name, seconds=self._replay_seconds)
        answers = await each(partial(ask, member) for member in node.committee(self._terms))
        return sum(isinstance(answer, Done) for answer in answers) >= self._terms.threshold

    def paces_and_reserves(self) -> tuple[list[tuple[float, ...]], list[int]]:
        """Return, for each shard, its miner's latest paces and the units left in its lease."""
        drivers = [self.recruiter.leases.get(shard) for shard in range(self._terms.shards)]
        # A miner computes its shards in turn, so the last to finish shows the pace of them all.
        by_pace = sorted(filter(None, drivers), key=lambda driver: sum(driver.state.paces))
        slowest = {driver.lease.bid.miner: driver.state.paces for driver in by_pace}
        paces = [slowest[driver.lease.bid.miner] if driver else () for driver in drivers]
        return paces, [each.lease.bid.units - each.worklog.units if each else 0 for each in drivers]

    def start_fresh(self) -> None:
        """Make the next task of every lease drop the carried state."""
        for driver in self.recruiter.leases.values():
            driver.starts_fresh = True

    async def disband(self) -> None:
        """End all leases, and wait until the chain shows them closed."""
        await self._node.watch.refresh()
        await self._closer.gather_reports(self.open_leases())
        self.recruiter.leases.clear()
        self.recruiter.held.clear()
        self.retire_idle()
        await self._closer.wait_for_retired()

    async def wait_for_committee(self) -> bool:
        """Return whether too few verifiers were working. Raise if they do not come back."""
        return await wait_for_committee(self._node, self._terms)

    async def _replace(self, shard: int, task: Task, error: PeerError | TaskError) -> None:
        """Give up a lease on which `task` failed, having found out whose fault that was."""
        driver = self.recruiter.leases.pop(shard)
        if isinstance(error, RefusedError) and error.blames_task:
            if reason := await driver.confirm_refusal(driver.order(task)):
                self.recruiter.release(driver)
                raise UnworkableError(f"Miners cannot run the job. {reason}")
        elif await self.wait_for_committee():
            self.recruiter.release(driver)
            return
        self.recruiter.dismiss(driver, shard, str(error))

    async def _perform(self, shard: int, task: Task) -> Contribution:
        contribution = await self.recruiter.leases[shard].perform(task)
        await self.check(task, contribution.output)
        return contribution
