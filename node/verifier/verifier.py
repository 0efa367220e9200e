"""Takes up each lease that names this verifier, and routes requests to its state machine."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import trio

from market.base.errors import PeerError
from market.base.record import Digest
from market.protocol import wire
from market.protocol.lease import Delivery, Lease, Worklog
from market.protocol.pricing import verifier_fee
from market.protocol.proofs import make_proof
from market.protocol.settlement import VERIFIER_LEASE, Settlement
from market.protocol.spec import Posting
from market.protocol.verifier_lease import Recollection, validate_caller
from node.net.host import Contact
from node.operator.config import NodeConfig
from node.private.log_server import serve_log
from node.runtime.context import NodeContext
from node.system.disk import lack_of_room
from node.system.waiting import Signal, blocking
from node.verifier.lease import VerifierLeaseDriver
from node.verifier.listings import ListingRegistry

log = logging.getLogger(__name__)

_OPENING_SECONDS = 10


class Verifier:
    def __init__(self, node: NodeContext, config: NodeConfig, blobs: Path) -> None:
        self._node = node
        self._blobs = blobs
        self._leases: dict[Digest, VerifierLeaseDriver] = {}
        self._introduced: set[Digest] = set()
        self._recollection = Recollection()
        self._signal = Signal()
        self._listings = ListingRegistry(node)
        serve_log(node.peers, node.connection.view)
        node.peers.handle(wire.CLASSES, self._classes)
        node.peers.handle(wire.REPORT, self._report)
        for method in VERIFIER_LEASE.requests:
            assert isinstance(method, wire.Method)
            node.peers.handle(method, partial(self._answer, method))

    def serves(self, lease: Lease) -> bool:
        return self._node.address in lease.terms.committee

    async def run(self) -> None:
        self._node.nursery.start_soon(self._attend)
        async for announcement in self._node.gossip.listen():
            log.debug("Passed on an offer for job %.10s.", announcement.offer.message.job)

    async def _attend(self) -> None:
        node, watch = self._node, self._node.watch
        await watch.signal.until(lambda: watch.trouble is None)
        self._recollection.first_block = watch.block
        await node.attend(self.serves, self._hold)

    async def _hold(self, lease: Lease) -> None:
        node = self._node
        posting = await self._wait_for_posting(lease)
        if posting is None:
            return
        state = await self._restore(lease, posting)
        secrets = await blocking(node.books.replay_secrets, lease.id)
        with node.join_job(posting, self._blobs / lease.bid.job) as computer:
            driver = self._leases[lease.id] = VerifierLeaseDriver(node, computer, state, secrets)
            self._signal.notify()
            try:
                await driver.run()
            finally:
                del self._leases[lease.id]
        self._recollection.held.discard(lease.id)
        log.info("Lease %.10s is closed after %d tasks.", lease.id, len(driver.state.log))

    async def _restore(self, lease: Lease, posting: Posting) -> Settlement:
        node, books, terms = self._node, self._node.books, lease.terms
        deliveries = await blocking(books.deliveries, lease.id)
        running = await blocking(books.vouchers, lease.id, final=False)
        finals = await blocking(books.vouchers, lease.id, final=True)
        is_gift = terms.is_free and node.network.takes_free_jobs
        return Settlement(
            party=node.party(lease),
            posting=posting,
            log=await blocking(Worklog, lease, posting.spec, node.domain, deliveries),
            pays_enough=is_gift or terms.fee >= verifier_fee(node.network.going_rate, posting.spec),
            memory=node.workers.memory,
            voucher=running.get(node.address),
            takes_results=node.address not in finals,
            unsure_until=self._recollection.take_up(lease, posting, trio.current_time()),
            since=trio.current_time(),
        )

    async def _wait_for_posting(self, lease: Lease) -> Posting | None:
        """Return None if the lease closes first. One whose job nobody shows is left to expire."""
        node, job = self._node, lease.bid.job
        if not await blocking(node.books.posting, job):
            await node.watch.signal.until(
                lambda: lease.id in self._introduced or lease.id not in node.watch.open_leases
            )
        self._introduced.discard(lease.id)
        return await blocking(node.books.posting, job)

    async def _answer(self, method: wire.Method[Any, Any], caller: Contact, request: Any) -> Any:
        is_result = isinstance(request, Delivery)
        name = wire.LeaseName(lease=request.result.message.lease) if is_result else request
        return await (await self._find(caller, name)).answer(caller, method, request)

    async def _find(self, caller: Contact, name: wire.LeaseName) -> VerifierLeaseDriver:
        node = self._node
        lease = await node.watch.open_lease(name.lease)
        validate_caller(caller.address, lease.terms.poster, lease.bid.miner, *lease.terms.committee)
        if not self.serves(lease):
            raise PeerError("this verifier is not on the job's committee")
        if lease.id not in self._leases and isinstance(name, wire.Introduction):
            if not await blocking(node.books.posting, lease.bid.job):
                self._recollection.note_unknown_job(lease.bid.job, node.watch.open_leases.values())
            await node.store_posting(lease.bid.job, name.posting)
            self._introduced.add(lease.id)
            node.watch.signal.notify()
        with trio.move_on_after(_OPENING_SECONDS):
            await self._signal.until(lambda: lease.id in self._leases)
            self._leases[lease.id].meet(caller)
            return self._leases[lease.id]
        raise PeerError("this verifier has not been shown the job")

    async def _classes(self, _caller: Contact, _request: wire.Done) -> wire.Classes:
        workers = self._node.workers
        await workers.working()
        return wire.Classes(
            names=workers.classes,
            kinds=workers.kinds,
            memory=workers.memory,
            trouble=self._trouble(),
        )

    def _trouble(self) -> str | None:
        """Strangers are told what is wrong, but not the paths and URLs that the operator sees."""
        if lack_of_room(self._blobs):
            return "its disk is full"
        return "it cannot read the chain" if self._node.watch.trouble else None

    async def _report(self, caller: Contact, name: wire.LeaseName) -> wire.Account:
        """Account for a lease from the books, since its poster also asks once it is closed."""
        node, books = self._node, self._node.books
        lease = await blocking(books.lease, name.lease)
        if lease is None or (posting := await blocking(books.posting, lease.bid.job)) is None:
            raise PeerError("this verifier has not been shown the job")
        validate_caller(caller.address, lease.terms.poster, lease.bid.miner, *lease.terms.committee)
        deliveries = await blocking(books.deliveries, lease.id)
        worklog = await blocking(Worklog, lease, posting.spec, node.domain, deliveries)
        secrets = await blocking(books.replay_secrets, lease.id)
        proof = await blocking(make_proof, node.party(lease), worklog, secrets)
        driver = self._leases.get(lease.id)
        report = driver.report() if driver else wire.Report(tasks=len(worklog))
        results = tuple(deliveries[number].result for number in proof.tasks)
        return wire.Account(report=report, proof=proof, results=results)
