"""Hands a job's tasks to the leases on its shards, and sees every lease closed."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from functools import partial

import trio

from ledger.chain.gas import Ceiling
from market.base.errors import PeerError, TaskError, TensorbidError
from market.base.record import Digest
from market.protocol.closing import End
from market.protocol.lease import Contribution, Lease, LeaseState, reached_by
from market.protocol.poster_lease import capped
from market.protocol.task import Task
from market.protocol.wire import REPORT, LeaseName, RefusedError, Report
from node.poster.hiring.committee import wait_for_committee
from node.poster.hiring.recruiter import LeaseClosing, Recruiter, Vacancy
from node.poster.records.tracker import Tracker
from node.runtime.closing import ClosingDriver
from node.runtime.context import NodeContext
from node.runtime.job_computer import JobComputer
from node.system.waiting import blocking, each

log = logging.getLogger(__name__)

_REPORT_SECONDS = 3


class UnworkableError(TensorbidError):
    """The verifiers cannot run a task either, so it is the job's fault."""


class LeasePool:
    def __init__(self, node: NodeContext, computer: JobComputer, tracker: Tracker) -> None:
        closing = LeaseClosing(
            self._retire, self.retire_idle, self._wait_for_idle_leases, self.closed_leases
        )
        self.recruiter = Recruiter(node, computer.blobs, tracker, closing)
        self.check: Callable[[Task, Digest], Awaitable[None]] = self._screen
        """This raises `PeerError` or `TaskError` if a task's output is of no use."""
        self._node = node
        self._computer = computer
        self._blobs = computer.blobs
        self._tracker = tracker
        self._reading = trio.Lock()
        self._retired: set[Digest] = set()
        self._closed: dict[Digest, Lease] = {}
        self._seen_revision = -1

    async def perform(
        self, tasks: Mapping[int, Task], units_left: int, tasks_left: int
    ) -> dict[int, Contribution]:
        """Have each shard's task done, on as many leases as it takes.

        Calls for different shards may run concurrently.
        """
        done: dict[int, Contribution] = {}
        while pending := {shard: task for shard, task in tasks.items() if shard not in done}:
            await self.staff(pending, units_left, tasks_left)
            calls = [partial(self._perform, shard, task) for shard, task in pending.items()]
            for shard, outcome in zip(pending, await each(calls), strict=True):
                if isinstance(outcome, Contribution):
                    done[shard] = outcome
                    self.recruiter.note_task_done(shard)
                    continue
                if not isinstance(outcome, PeerError | TaskError):
                    raise outcome
                await self._replace(shard, pending[shard], outcome)
        return done

    async def staff(self, tasks: Mapping[int, Task], units_left: int, tasks_left: int) -> None:
        """Make sure that each shard has an open lease with room for its task."""
        closed, leases = await self.closed_leases(), self.recruiter.leases
        for shard, task in tasks.items():
            driver = leases.get(shard)
            if driver and (driver.lease.id in closed or not driver.worklog.has_room(task)):
                self.recruiter.release(leases.pop(shard))
        await self.recruiter.hire(tasks.keys(), Vacancy(units_left, tasks_left))

    def paces_and_reserves(self) -> tuple[list[tuple[float, ...]], list[int]]:
        """Return, for each shard, its miner's latest paces and the units left in its lease."""
        shards = range(self._blobs.posting.terms.shards)
        drivers = [self.recruiter.leases.get(shard) for shard in shards]
        # A miner computes its shards in turn, so the last to finish shows the pace of them all.
        by_pace = sorted(filter(None, drivers), key=lambda driver: sum(driver.paces))
        slowest = {driver.lease.bid.miner: driver.paces for driver in by_pace}
        paces = [slowest[driver.lease.bid.miner] if driver else () for driver in drivers]
        return paces, [each.lease.bid.units - each.worklog.units if each else 0 for each in drivers]

    def start_fresh(self) -> None:
        """Make the next task of every lease drop the carried state."""
        for driver in self.recruiter.leases.values():
            driver.starts_fresh = True

    async def closed_leases(self) -> Mapping[Digest, Lease]:
        """Return the job's leases that the chain has shown to be closed so far."""
        node = self._node
        async with self._reading:
            if self._seen_revision != (revision := node.watch.revision):
                for lease in await blocking(node.books.leases_of_job, self._blobs.job):
                    if not lease.is_open and lease.id not in self._closed:
                        self._closed[lease.id] = lease
                        await self._note_closing(lease)
                self._seen_revision = revision
        return self._closed

    def open_leases(self) -> list[Lease]:
        leases = self._node.watch.open_leases.values()
        return [lease for lease in leases if lease.bid.job == self._blobs.job]

    def retire_idle(self) -> list[Lease]:
        """End and return the open leases that are on no shard, such as those before a restart."""
        held = {driver.lease.id for driver in self.recruiter.held}
        idle = [lease for lease in self.open_leases() if lease.id not in held]
        for lease in idle:
            self._retire(lease)
        return idle

    async def disband(self) -> None:
        """End all leases, and wait until the chain shows them closed."""
        await self._node.watch.refresh()
        await self._gather_reports(self.open_leases())
        self.recruiter.forget_leases()
        await self._wait_for_idle_leases()

    async def wait_for_committee(self) -> bool:
        """Return whether too few verifiers were working. Raise if they do not come back."""
        return await wait_for_committee(self._node, self._blobs.posting.terms)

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

    async def _screen(self, _task: Task, output: Digest) -> None:
        await self._computer.screen(output)

    def _retire(self, lease: Lease) -> None:
        if lease.id not in self._retired:
            self._retired.add(lease.id)
            self._node.nursery.start_soon(self._see_closed, lease)

    async def _wait_for_idle_leases(self) -> None:
        self.retire_idle()
        watch, spec = self._node.watch, self._blobs.spec
        # Allow time for a silent miner's last task, for a retried check, and for the chain.
        with trio.move_on_after(2 * spec.quiet_seconds + self._node.network.timing.chain):
            await watch.signal.until(lambda: not self._retired & watch.open_leases.keys())
            await self.closed_leases()
            return
        window = await blocking(self._node.connection.view.claim_window)
        until = datetime.fromtimestamp(self._blobs.posting.terms.deadline + window, UTC)
        ceiling = Ceiling(self._node.network.gas_ceiling)
        going = await blocking(self._node.connection.view.chain.gas_price)
        cause = f" {ceiling.explain(going)} They wait until it falls." * (going > ceiling.price)
        raise TensorbidError(
            f"The verifiers have not closed the job's leases.{cause} If they never close them, "
            f"what the leases have reserved comes back after {until:%Y-%m-%d %H:%M} UTC."
        )

    async def _see_closed(self, lease: Lease) -> None:
        closing = ClosingDriver(self._node, lease)
        closing.demand(End(self._blobs.posting))
        async with closing.running():
            await closing.follow(lease)

    async def _note_closing(self, lease: Lease) -> None:
        if lease.state is LeaseState.SLASHED:
            bond = self._node.network.show(lease.bid.bond)
            log.warning("A replay caught %.10s cheating. It lost %s.", lease.bid.miner, bond)
        await self._gather_reports([lease])

    async def _gather_reports(self, leases: list[Lease]) -> None:
        await each(partial(self._gather_reports_on, lease) for lease in leases)

    async def _gather_reports_on(self, lease: Lease) -> None:
        """Record each verifier's report, capped at the count of tasks that a threshold reports."""
        node, committee = self._node, self._node.committee(lease.terms)
        name = LeaseName(lease=lease.id)
        answers = await each(
            partial(node.peers.call, member, REPORT, name, _REPORT_SECONDS) for member in committee
        )
        answered = zip(committee, answers, strict=True)
        reports = {member.address: each for member, each in answered if isinstance(each, Report)}
        tasks = reached_by(lease.terms.threshold, (report.tasks for report in reports.values()))
        for verifier, report in reports.items():
            self._tracker.note_report(verifier, lease.id, capped(report, tasks))
