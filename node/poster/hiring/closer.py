"""Ends a job's leases, and learns from the chain which of them are closed."""

import logging
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial

import trio

from ledger.chain.gas import Ceiling
from market.base.errors import TensorbidError
from market.base.record import Digest
from market.protocol.closing import End
from market.protocol.lease import Lease, LeaseState, reached_by
from market.protocol.poster_lease import capped
from market.protocol.proofs import is_valid
from market.protocol.wire import REPORT, Account, LeaseName
from node.blobs.job_blobs import JobBlobs
from node.poster.records.tracker import Tracker
from node.runtime.closing import ClosingDriver
from node.runtime.context import NodeContext
from node.system.waiting import blocking, each

log = logging.getLogger(__name__)

_REPORT_SECONDS = 3


class LeaseCloser:
    def __init__(self, node: NodeContext, blobs: JobBlobs, tracker: Tracker) -> None:
        self._node = node
        self._blobs = blobs
        self._tracker = tracker
        self._reading = trio.Lock()
        self._retired: set[Digest] = set()
        self._closed: dict[Digest, Lease] = {}
        self._seen_revision = -1

    def open_leases(self) -> list[Lease]:
        leases = self._node.watch.open_leases.values()
        return [lease for lease in leases if lease.bid.job == self._blobs.job]

    async def closed_leases(self) -> Mapping[Digest, Lease]:
        """Return the job's leases that the chain has shown to be closed so far."""
        node = self._node
        async with self._reading:
            if self._seen_revision != (revision := node.watch.revision):
                for lease in await blocking(node.books.leases_of_job, self._blobs.job):
                    if not lease.is_open and lease.id not in self._closed:
                        self._closed[lease.id] = lease
                        if lease.state is LeaseState.SLASHED:
                            miner, bond = lease.bid.miner, node.network.show(lease.bid.bond)
                            log.warning("A replay caught %.10s cheating. It lost %s.", miner, bond)
                        await self.gather_reports([lease])
                self._seen_revision = revision
        return self._closed

    def retire(self, lease: Lease) -> None:
        if lease.id not in self._retired:
            self._retired.add(lease.id)
            self._node.nursery.start_soon(self._see_closed, lease)

    async def wait_for_retired(self) -> None:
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

    async def gather_reports(self, leases: list[Lease]) -> None:
        await each(partial(self._gather_reports_on, lease) for lease in leases)

    async def _see_closed(self, lease: Lease) -> None:
        closing = ClosingDriver(self._node, lease)
        closing.demand(End(self._blobs.posting))
        async with closing.running():
            await closing.follow(lease)

    async def _gather_reports_on(self, lease: Lease) -> None:
        """Record each verifier's report, capped at the count of tasks that a threshold reports."""
        node, committee = self._node, self._node.committee(lease.terms)
        name = LeaseName(lease=lease.id)
        answers = await each(
            partial(node.peers.call, member, REPORT, name, _REPORT_SECONDS) for member in committee
        )
        answered = zip(committee, answers, strict=True)
        accounts = {member.address: each for member, each in answered if isinstance(each, Account)}
        tasks = reached_by(lease.terms.threshold, (each.report.tasks for each in accounts.values()))
        counts = []
        for verifier, account in accounts.items():
            self._tracker.note_report(verifier, lease.id, capped(account.report, tasks))
            counts.append(await blocking(self._count_proved, lease, account))
        # A miner can tell a dishonest member its secrets, so an honest one must reach the count.
        proved = reached_by(len(lease.terms.committee) - lease.terms.threshold + 1, counts)
        # A slash proves one replay, whose false result may have a false witness too.
        self._tracker.note_proved(lease.id, max(proved, int(lease.state is LeaseState.SLASHED)))

    def _count_proved(self, lease: Lease, account: Account) -> int:
        """Return how many replays of the miner's own results a verifier proves."""
        domain, results = self._node.domain, [each.message for each in account.results]
        is_signed = all(
            each.message.lease == lease.id and each.is_from(lease.bid.miner, domain)
            for each in account.results
        )
        return len(results) * (
            is_signed and is_valid(account.proof, results, lease, self._blobs.spec, domain)
        )
