"""Keeps a lease on every shard, replaces those that fail, and sees them all closed."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from functools import partial

import trio

from ledger.chain.gas import Ceiling
from market.base.errors import PeerError, TaskError, TensorbidError
from market.base.record import Digest
from market.protocol.lease import Lease, LeaseState
from market.protocol.pacing import share_units
from market.protocol.task import Task
from market.protocol.wire import REPORT, LeaseName, Report
from node.net.peers import RefusedError
from node.poster.hiring.auctioneer import Auctioneer, Need, Pick, ShortageError
from node.poster.hiring.committee import wait_for_committee
from node.poster.hiring.lease import PosterLeaseDriver, capped
from node.poster.records.folder import Contribution
from node.poster.records.tracker import Tracker
from node.runtime.closing import keep_finishing, outlast
from node.runtime.context import NodeContext
from node.runtime.job_computer import JobComputer
from node.system.waiting import blocking, each

log = logging.getLogger(__name__)

_SPARE_AUCTIONS = 12
"""For one task. Each costs the poster gas."""
_REPORT_SECONDS = 3


class UnworkableError(TensorbidError):
    """The verifiers cannot run a task either, so it is the job's fault."""


class LeasePool:
    def __init__(self, node: NodeContext, computer: JobComputer, tracker: Tracker) -> None:
        self.auctioneer = Auctioneer(node, computer.blobs.posting, tracker)
        self.check: Callable[[Task, Digest], Awaitable[None]] = self._screen
        """Raises `PeerError` or `TaskError` if a task's output is of no use."""
        self.last_failure = ""
        """A sentence to add to an error."""
        self._node = node
        self._computer = computer
        self._blobs = computer.blobs
        self._tracker = tracker
        self._hires: dict[int, PosterLeaseDriver] = {}
        self._kept: dict[Digest, PosterLeaseDriver] = {}
        self._waiting: dict[int, tuple[int, int]] = {}
        """The units and tasks that each shard in `staff` has left."""
        self._staffing = trio.StrictFIFOLock()
        self._reading = trio.Lock()
        self._retired: set[Digest] = set()
        self._closed: dict[Digest, Lease] = {}
        self._seen_revision = -1
        self._failures: Counter[str] = Counter()
        self._auctions: Counter[int] = Counter()
        """For each shard, since its last task that was done."""

    async def perform(
        self, tasks: Mapping[int, Task], units_left: int, tasks_left: int
    ) -> dict[int, Contribution]:
        """Have each shard's task done, on as many leases as it takes.

        Calls for different shards may run side by side.
        """
        done: dict[int, Contribution] = {}
        while pending := {shard: task for shard, task in tasks.items() if shard not in done}:
            await self.staff(pending, units_left, tasks_left)
            calls = [partial(self._perform, shard, task) for shard, task in pending.items()]
            for shard, outcome in zip(pending, await each(calls), strict=True):
                if isinstance(outcome, Contribution):
                    done[shard] = outcome
                    del self._auctions[shard]
                    continue
                if not isinstance(outcome, PeerError | TaskError):
                    raise outcome
                await self._replace(shard, pending[shard], outcome)
        return done

    def share(self, units: int, units_left: int) -> list[int]:
        """How many units each shard takes in a round of `units`, by its miner's pace."""
        hires = [self._hires.get(shard) for shard in range(self._blobs.posting.terms.shards)]
        # A miner computes its shards in turn, so the last to finish shows the pace of them all.
        by_pace = sorted((hire for hire in hires if hire), key=lambda hire: sum(hire.paces))
        slowest = {hire.lease.bid.miner: hire.paces for hire in by_pace}
        paces = [slowest[hire.lease.bid.miner] if hire else () for hire in hires]
        spare = [h.lease.bid.units - h.worklog.units - units_left if h else 0 for h in hires]
        return share_units(units, paces, spare)

    def start_fresh(self) -> None:
        for hire in self._hires.values():
            hire.starts_fresh = True

    async def closed_leases(self) -> Mapping[Digest, Lease]:
        """As far as the chain has shown."""
        node = self._node
        async with self._reading:
            if self._seen_revision != (revision := node.watch.revision):
                for lease in await blocking(node.books.leases_of_job, self._blobs.job):
                    if not lease.is_open and lease.id not in self._closed:
                        self._closed[lease.id] = lease
                        await self._note_closing(lease)
                self._seen_revision = revision
        return self._closed

    def retire_idle(self) -> None:
        """End every open lease that is on no shard, such as those from before a restart."""
        for lease in self.open_leases():
            if lease.id not in self._kept:
                self._retire(lease)

    async def disband(self) -> None:
        """End all leases, and wait until the chain shows them closed."""
        await self._node.watch.refresh()
        await self._gather_reports(self.open_leases())
        self._hires.clear()
        self._kept.clear()
        await self._wait_for_idle_leases()

    async def staff(self, tasks: Mapping[int, Task], units_left: int, tasks_left: int) -> None:
        """Shards that wait at the same time for leases of the same size share an auction."""
        closed = await self.closed_leases()
        for shard, task in tasks.items():
            hire = self._hires.get(shard)
            if hire and (hire.lease.id in closed or not hire.worklog.has_room(task)):
                self.release(self._hires.pop(shard))
        size = units_left, tasks_left
        self._waiting.update(dict.fromkeys(tasks, size))
        try:
            while tasks.keys() - self._hires.keys():
                async with self._staffing:
                    if tasks.keys() - self._hires.keys():
                        await self._fill(size)
        finally:
            for shard in tasks:
                self._waiting.pop(shard, None)

    async def recruit(self, need: Need, pick: Pick | None = None) -> list[PosterLeaseDriver]:
        """Hold one auction, or wait for money to come free. Each hire lasts until it is released.

        Only one call may run at a time.
        """
        self.retire_idle()
        could_free_money = any(lease.id not in self._kept for lease in self.open_leases())
        try:
            return await self._hold_auction(need, pick)
        except ShortageError as error:
            if not could_free_money:
                raise type(error)(f"{error}{self.last_failure}") from None
        await self._wait_for_idle_leases()
        return []

    def release(self, hire: PosterLeaseDriver) -> None:
        self._kept.pop(hire.lease.id, None)
        self._retire(hire.lease)

    def dismiss(self, hire: PosterLeaseDriver, shard: int, reason: str) -> None:
        miner, reason = hire.lease.bid.miner, reason.rstrip(".")
        self.release(hire)
        self._failures[miner] += 1
        self.last_failure = f" The last miner dropped out: {reason}."
        log.warning("Replacing %.10s on shard %d: %s.", miner, shard, reason)

    def announce(self, hire: PosterLeaseDriver, shard: int) -> None:
        bid, unit = hire.lease.bid, self._blobs.spec.traits.unit
        price = self._node.network.show(bid.price)
        log.info("Hired %.10s for shard %d at %s a %s.", bid.miner, shard, price, unit)

    def has_failed(self, miner: str) -> bool:
        return miner in self._failures

    async def wait_for_committee(self) -> bool:
        """Return whether too few verifiers were working. Raise if they do not come back."""
        return await wait_for_committee(self._node, self._blobs.posting.terms)

    async def _replace(self, shard: int, task: Task, error: PeerError | TaskError) -> None:
        """Give up a lease on which `task` failed, having found out whose fault that was."""
        hire = self._hires.pop(shard)
        if isinstance(error, RefusedError) and error.blames_task:
            if reason := await hire.confirm_refusal(hire.order(task)):
                self.release(hire)
                raise UnworkableError(f"Miners cannot run the job. {reason}")
        elif await self.wait_for_committee():
            self.release(hire)
            return
        self.dismiss(hire, shard, str(error))

    async def _fill(self, size: tuple[int, int]) -> None:
        waiting = (shard for shard, wanted in self._waiting.items() if wanted == size)
        vacant = [shard for shard in waiting if shard not in self._hires]
        self._auctions.update(vacant)
        most = self._blobs.posting.terms.shards + _SPARE_AUCTIONS
        if any(self._auctions[shard] > most for shard in vacant):
            raise ShortageError(f"Miners keep failing. Submit the job again.{self.last_failure}")
        for shard, hire in zip(vacant, await self.recruit(Need(len(vacant), *size)), strict=False):
            self._hires[shard] = hire
            self.announce(hire, shard)

    async def _hold_auction(self, need: Need, pick: Pick | None) -> list[PosterLeaseDriver]:
        closed = (await self.closed_leases()).values()
        barred = {lease.bid.miner for lease in closed if lease.state is LeaseState.SLASHED}
        # A miner that has failed ranks below one that is already busy with every shard.
        shards = self._blobs.posting.terms.shards
        burdens = Counter(hire.lease.bid.miner for hire in self._kept.values())
        burdens.update({miner: shards * count for miner, count in self._failures.items()})
        hires = []
        for contact, lease in await self.auctioneer.hire(need, burdens, barred, pick):
            if lease is None:
                self._failures[contact.address] += 1
                self.last_failure = " The last winning bid had gone stale."
                continue
            hires.append(PosterLeaseDriver(self._node, self._blobs, self._tracker, lease, contact))
            self._kept[lease.id] = hires[-1]
        return hires

    async def _perform(self, shard: int, task: Task) -> Contribution:
        contribution = await self._hires[shard].perform(task)
        await self.check(task, contribution.output)
        return contribution

    async def _screen(self, _task: Task, output: Digest) -> None:
        await self._computer.screen(output)

    def _retire(self, lease: Lease) -> None:
        if lease.id not in self._retired:
            self._retired.add(lease.id)
            self._node.nursery.start_soon(self._see_closed, lease)

    def open_leases(self) -> list[Lease]:
        leases = self._node.watch.open_leases.values()
        return [lease for lease in leases if lease.bid.job == self._blobs.job]

    async def _wait_for_idle_leases(self) -> None:
        self.retire_idle()
        watch, spec = self._node.watch, self._blobs.spec
        # Time for a silent miner's last task, for a check that is retried, and for the chain.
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
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_finishing, self._node, lease, self._blobs.posting)
            await outlast(self._node, lease)
            nursery.cancel_scope.cancel()

    async def _note_closing(self, lease: Lease) -> None:
        if lease.state is LeaseState.SLASHED:
            bond = self._node.network.show(lease.bid.bond)
            log.warning("A replay caught %.10s cheating. It lost %s.", lease.bid.miner, bond)
        await self._gather_reports([lease])

    async def _gather_reports(self, leases: list[Lease]) -> None:
        await each(partial(self._gather_reports_on, lease) for lease in leases)

    async def _gather_reports_on(self, lease: Lease) -> None:
        """A member's counts are believed only as far as a threshold's go."""
        node, committee = self._node, self._node.committee(lease.terms)
        name = LeaseName(lease=lease.id)
        answers = await each(
            partial(node.peers.call, member, REPORT, name, _REPORT_SECONDS) for member in committee
        )
        answered = zip(committee, answers, strict=True)
        reports = {member.address: each for member, each in answered if isinstance(each, Report)}
        counts = sorted((report.tasks for report in reports.values()), reverse=True)
        tasks = counts[lease.terms.threshold - 1] if len(counts) >= lease.terms.threshold else 0
        for verifier, report in reports.items():
            self._tracker.note_report(verifier, lease.id, capped(report, tasks))
