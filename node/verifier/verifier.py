"""Opens a case for each lease that names this verifier, and routes requests to it."""

import logging
import math
from pathlib import Path

import trio

from market.base.errors import PeerError
from market.base.record import Digest
from market.protocol import wire
from market.protocol.lease import Delivery, Lease, Worklog
from market.protocol.messages import Verdict
from market.protocol.signing import Signed
from market.protocol.spec import Posting
from node.net.host import Contact
from node.operator.config import NodeConfig
from node.private.log_server import serve_log
from node.runtime.context import NodeContext
from node.system.disk import lack_of_room
from node.system.waiting import Signal, blocking
from node.verifier.lease import VerifierLeaseDriver
from node.verifier.listings import ListingRegistry
from node.verifier.settlement import Settlement
from node.worker.offers import offered_classes

log = logging.getLogger(__name__)

_OPENING_SECONDS = 10


class Verifier:
    def __init__(self, node: NodeContext, config: NodeConfig, blobs: Path) -> None:
        self._node = node
        self._blobs = blobs
        self._cases: dict[Digest, tuple[VerifierLeaseDriver, Settlement]] = {}
        self._introduced: set[Digest] = set()
        self._first_block = math.inf
        """The chain's last block at the start. Leases up to it began before this process did."""
        self._held: set[Digest] = set()
        """Open leases that have had a case. They get another only after an error."""
        self._forgotten: set[Digest] = set()
        """The jobs of either kind of lease that the books knew nothing of."""
        self._signal = Signal()
        self._board = ListingRegistry(node)
        serve_log(node.peers, node.connection.view)
        node.peers.handle(wire.CLASSES, self._classes)
        node.peers.handle(wire.ACKNOWLEDGE, self._acknowledge)
        node.peers.handle(wire.DELIVER, self._deliver)
        node.peers.handle(wire.COLLECT, self._collect)
        node.peers.handle(wire.TRY, self._try)
        node.peers.handle(wire.REPORT, self._report)
        node.peers.handle(wire.FINISH, self._finish)
        node.peers.handle(wire.EXCHANGE, self._exchange)
        node.peers.handle(wire.ACCUSE, self._accuse)

    def serves(self, lease: Lease) -> bool:
        return self._node.address in lease.terms.committee

    async def run(self) -> None:
        self._node.nursery.start_soon(self._attend)
        async for announcement in self._node.gossip.listen():
            log.debug("Passed on an offer for job %.10s.", announcement.offer.message.job)

    async def _attend(self) -> None:
        node, watch = self._node, self._node.watch
        await watch.signal.until(lambda: watch.trouble is None)
        self._first_block = watch.block
        await node.attend(self.serves, self._hold)

    def _may_be_forgotten(self, lease: Lease) -> bool:
        """Return whether the books may have been lost or replaced since the lease was opened."""
        return lease.block <= self._first_block or lease.id in self._held

    def _doubt(self, lease: Lease, posting: Posting) -> float:
        """Return until when the miner of a lease is waited for before the books are believed.

        Nothing shows that books come from a backup, so after any start the miner gets time to say
        so. With no books at all, only the miner can tell what was vouched for.
        """
        if not self._may_be_forgotten(lease):
            return -math.inf
        if lease.bid.job in self._forgotten:
            return math.inf
        return trio.current_time() + posting.spec.quiet_seconds

    async def _hold(self, lease: Lease) -> None:
        node = self._node
        posting = await self._wait_for_posting(lease)
        if posting is None:
            return
        deliveries = await blocking(node.books.deliveries, lease.id)
        worklog = Worklog(lease, posting.spec, node.domain, deliveries)
        with node.join_job(posting, self._blobs / lease.bid.job) as computer:
            case = await blocking(
                VerifierLeaseDriver, node, computer, worklog, self._doubt(lease, posting)
            )
            settlement = Settlement(case)
            self._cases[lease.id] = case, settlement
            self._held.add(lease.id)
            self._signal.notify()
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(case.audit)
                    nursery.start_soon(settlement.run)
                    await node.watch.closing(lease.id)
                    nursery.cancel_scope.cancel()
            finally:
                del self._cases[lease.id]
                case.close()
        self._held.discard(lease.id)
        log.info("Lease %.10s is closed after %d tasks.", lease.id, len(worklog))

    async def _wait_for_posting(self, lease: Lease) -> Posting | None:
        """None if the lease closes first. One whose job nobody shows us is left to expire."""
        node, job = self._node, lease.bid.job
        if not await blocking(node.books.posting, job):
            await node.watch.signal.until(
                lambda: lease.id in self._introduced or lease.id not in node.watch.open_leases
            )
        self._introduced.discard(lease.id)
        return await blocking(node.books.posting, job)

    async def _case(
        self, caller: Contact, name: wire.LeaseName
    ) -> tuple[VerifierLeaseDriver, Settlement]:
        node = self._node
        lease = await node.watch.open_lease(name.lease)
        _validate_caller(caller, lease.terms.poster, lease.bid.miner, *lease.terms.committee)
        if not self.serves(lease):
            raise PeerError("this verifier is not on the job's committee")
        if lease.id not in self._cases and isinstance(name, wire.Introduction):
            siblings = (e for e in node.watch.open_leases.values() if e.bid.job == lease.bid.job)
            is_old = any(map(self._may_be_forgotten, siblings))
            if is_old and not await blocking(node.books.posting, lease.bid.job):
                self._forgotten.add(lease.bid.job)
            await node.store_posting(lease.bid.job, name.posting)
            self._introduced.add(lease.id)
            node.watch.signal.notify()
        with trio.move_on_after(_OPENING_SECONDS):
            await self._signal.until(lambda: lease.id in self._cases)
            bench = self._cases[lease.id][0].bench
            if caller.address == lease.bid.miner:
                bench.miner = caller
            if caller.address == lease.terms.poster:
                bench.poster = caller
            return self._cases[lease.id]
        raise PeerError("this verifier has not been shown the job")

    async def _classes(self, _caller: Contact, _request: wire.Done) -> wire.Classes:
        workers = self._node.workers
        names = await offered_classes(workers)
        return wire.Classes(
            names=names, kinds=workers.kinds, memory=workers.memory, trouble=self._trouble()
        )

    def _trouble(self) -> str | None:
        """Strangers are told what is wrong, but not the paths and URLs that the operator sees."""
        if lack_of_room(self._blobs):
            return "its disk is full"
        return "it cannot read the chain" if self._node.watch.trouble else None

    async def _acknowledge(self, caller: Contact, request: wire.Greeting) -> wire.Acknowledgement:
        case, _ = await self._case(caller, request)
        return await case.acknowledge(caller, request.voucher)

    async def _deliver(self, caller: Contact, delivery: Delivery) -> wire.Report:
        case, _ = await self._case(caller, wire.LeaseName(lease=delivery.result.message.lease))
        await case.deliver(caller, delivery)
        return case.report

    async def _collect(self, caller: Contact, name: wire.ResultName) -> wire.Collected:
        case, _ = await self._case(caller, name)
        result = await case.collect(name.number, passed=name.passed)
        return wire.Collected(result=result, report=case.report)

    async def _try(self, caller: Contact, refusal: wire.Refusal) -> wire.Trial:
        case, _ = await self._case(caller, refusal)
        _validate_caller(caller, case.lease.terms.poster)
        return wire.Trial(reason=await case.try_task(refusal.order))

    async def _report(self, caller: Contact, name: wire.LeaseName) -> wire.Report:
        if name.lease in self._cases:
            return (await self._case(caller, name))[0].report
        books = self._node.books
        audited = {audit.number for audit in await blocking(books.audits, name.lease)}
        tasks = await blocking(books.count_deliveries, name.lease)
        return wire.Report(tasks=tasks, audited=len(audited))

    async def _finish(self, caller: Contact, request: wire.Introduction) -> wire.Finishing:
        case, settlement = await self._case(caller, request)
        _validate_caller(caller, case.lease.terms.poster, case.lease.bid.miner)
        case.end()
        return wire.Finishing(final=settlement.final)

    async def _exchange(self, caller: Contact, request: wire.Introduction) -> wire.Holdings:
        case, settlement = await self._case(caller, request)
        _validate_caller(caller, *case.lease.terms.committee)
        if case.is_blank:
            raise PeerError("this verifier has lost its books, and has not heard from the miner")
        return settlement.holdings

    async def _accuse(self, caller: Contact, accusation: wire.Accusation) -> Signed[Verdict]:
        case, _ = await self._case(caller, accusation)
        _validate_caller(caller, *case.lease.terms.committee)
        conviction = await case.judge(caller.address, accusation.evidence)
        if conviction is None:
            raise PeerError("this verifier's replay agrees with the miner")
        return conviction.verdict


def _validate_caller(caller: Contact, *allowed: str) -> None:
    if caller.address not in allowed:
        raise PeerError(f"{caller.address} may not ask that about this lease")
