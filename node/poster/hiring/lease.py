"""Drives a poster's state machine for one lease, with the job's blobs and its progress."""

from collections.abc import Iterable
from typing import Any

from market.base.record import Digest
from market.protocol import poster_lease
from market.protocol.lease import Contribution, Delivery, Lease, Order, Worklog
from market.protocol.poster_lease import POSTER_LEASE, Held, PosterLease
from market.protocol.task import Task
from market.protocol.wire import ResultName
from node.blobs.job_blobs import JobBlobs
from node.net.host import Contact
from node.poster.records.tracker import Tracker
from node.runtime.context import NodeContext
from node.runtime.driver import MachineDriver
from node.system.waiting import ungrouped


class PosterLeaseDriver(MachineDriver[PosterLease]):
    """This runs a lease's state machine, but only while a request is in progress.

    After a request is cancelled, the driver must not be used again.
    """

    def __init__(
        self, node: NodeContext, blobs: JobBlobs, tracker: Tracker, lease: Lease, miner: Contact
    ) -> None:
        worklog = Worklog(lease, blobs.spec, node.domain)
        state = PosterLease(party=node.party(lease), posting=blobs.posting, log=worklog)
        super().__init__(node, POSTER_LEASE, state)
        self.lease = lease
        self.miner = self.contacts[miner.address] = miner
        self.starts_fresh = True
        """Whether the next task drops the carried state."""
        self._blobs = blobs
        self._tracker = tracker

    @property
    def worklog(self) -> Worklog:
        return self.state.log

    def order(self, task: Task) -> Order:
        """Sign an order for `task` to be the lease's next, and let the miner fetch its inputs."""
        parts = (part for recipe in task.recipes for part in recipe.step.parts)
        self.grant((*task.inputs, *task.upcoming, *parts))
        return self.state.order(task, is_fresh=self.starts_fresh)

    def grant(self, blobs: Iterable[Digest]) -> None:
        """Let the miner fetch `blobs` from the poster."""
        self._blobs.access.grant(self.miner.address, blobs)

    async def perform(self, task: Task) -> Contribution:
        """On return the output is in the store. After an error, the lease is of no more use."""
        contribution: Contribution = await self._complete(poster_lease.Perform(self.order(task)))
        self.starts_fresh = False
        return contribution

    def append(self, delivery: Delivery) -> None:
        self.demand(poster_lease.Extend(delivery))
        self.starts_fresh = False

    async def collect(self, number: int, units: int, *, passed: bool) -> Held:
        name = ResultName(lease=self.lease.id, number=number, passed=passed)
        held: Held = await self._complete(poster_lease.Collect(name, units))
        return held

    async def confirm_refusal(self, order: Order) -> str:
        """Return why the task cannot be run, if the committee cannot run it either."""
        return str(await self._complete(poster_lease.ConfirmRefusal(order)))

    async def carry_out(self, work: poster_lease.FetchOutput) -> None:
        holders = [self.node.peers.verifiers[holder] for holder in work.holders]
        await self._blobs.fetch(work.output, holders, "updates")

    def act(self, action: poster_lease.NoteReport | poster_lease.NoteTraffic) -> None:
        if isinstance(action, poster_lease.NoteReport):
            self._tracker.note_report(action.verifier, self.lease.id, action.report, action.units)
        else:
            self._tracker.note_traffic(self.miner.address, action.traffic)

    async def _complete(self, request: object) -> Any:
        with ungrouped():
            async with self.running():
                try:
                    return await self.ask(request)
                finally:
                    await self.until(lambda state: not state.agenda.running)
