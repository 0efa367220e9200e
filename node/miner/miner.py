"""Takes up the leases that a miner's bids win, and leaves them when it must."""

import logging
from contextlib import ExitStack
from functools import partial

import trio

from market.base.errors import PeerError
from market.base.record import Digest
from market.protocol import wire
from market.protocol.closing import End, Secure
from market.protocol.lease import Lease, Order, Worklog
from market.protocol.miner_lease import MinerPhase
from market.protocol.spec import Posting
from node.miner.bidder import Bidder
from node.miner.bookkeeper import Bookkeeper
from node.miner.commitments import Commitments
from node.miner.idler import Idler
from node.miner.lease import MinerLeaseDriver
from node.miner.lister import Lister
from node.miner.live_calls import LiveCallServer
from node.miner.policy import Policy
from node.net.host import Contact
from node.operator.config import NodeFiles
from node.runtime.closing import ClosingDriver
from node.runtime.context import NodeContext
from node.system.waiting import Signal, blocking

log = logging.getLogger(__name__)

WARM_SECONDS = 60
"""A worker that has had nothing to do for this long is let go."""
_JOBS_PER_WORKER = 4
_POLLS_BEFORE_IDLING = 5
_POLLS_TO_OPEN_A_LEASE = 5


class Miner:
    bidder_class: type[Bidder] = Bidder
    driver_class: type[MinerLeaseDriver] = MinerLeaseDriver
    server_class: type[LiveCallServer] = LiveCallServer

    def __init__(self, node: NodeContext, files: NodeFiles) -> None:
        config, network, slots = files.config, node.network, node.workers.slots
        assert config.wallet is not None
        self._node = node
        min_rate = self.asking(network.parse(config.min_rate or network.rate))
        self._blobs = files.blobs
        self._policy = Policy(config, network)
        self._commitments = Commitments(
            node, config.limits.jobs or _JOBS_PER_WORKER * len(slots), self._is_working
        )
        self.bidder = self.bidder_class(
            node, config.wallet, min_rate, self._policy, self._commitments, files.data
        )
        self._lister = Lister(node, min_rate, self._policy.hours)
        self._bookkeeper = Bookkeeper(node.connection, config.wallet, config.claim)
        delay = _POLLS_BEFORE_IDLING * network.timing.poll
        self._idler = Idler(files, delay) if config.mining else None
        self._drivers: dict[Digest, MinerLeaseDriver] = {}
        self._servers: dict[Digest, LiveCallServer] = {}
        self._over: set[Digest] = set()
        """These leases are still open, and will bring no more work."""
        self._changed = Signal()
        node.peers.handle(wire.ASSIGN, self._assign)
        node.peers.handle(wire.RELEASE, self._release)
        node.peers.handle(wire.SEAT, self._seat)
        node.peers.handle(wire.CALL, self._call)
        node.peers.handle(wire.SEAL, self._seal)

    def asking(self, rate: int) -> int:
        """Return the least rate to list and to bid, given the configured one."""
        return rate

    def serves(self, lease: Lease) -> bool:
        return lease.bid.miner == self._node.address

    @property
    def activity(self) -> str:
        if self._policy.is_stopping:
            return "stopping"
        if self._commitments.leases:
            return "working"
        if not self._policy.is_on_duty:
            return "outside working hours"
        return "running mining_script" if self._idler and self._idler.is_running else "waiting"

    @property
    def troubles(self) -> list[str]:
        parts = (self._bookkeeper, self._idler)
        return [part.trouble for part in parts if part and part.trouble]

    async def run(self) -> None:
        nursery = self._node.nursery
        nursery.start_soon(self._node.attend, self.serves, self._hold)
        nursery.start_soon(self._keep_adjusting)
        nursery.start_soon(self._bookkeeper.run)
        if self._idler:
            nursery.start_soon(self._idler.run)
        nursery.start_soon(self._lister.run)
        await self.bidder.run()

    async def drain(self) -> None:
        """Bid no more, and return once every lease is left and closed, or no verifier is there."""
        node, timing = self._node, self._node.network.timing
        self._policy.is_stopping = True
        self._changed.notify()

        def is_awaited() -> bool:
            made = self._commitments.last_bid
            hiring = _POLLS_TO_OPEN_A_LEASE * timing.poll + node.watch.confirmation_seconds
            patience = timing.auction + hiring
            may_win = made is not None and trio.current_time() < made + patience
            return may_win or bool(self._drivers or self._commitments.leases)

        if is_awaited():
            log.info("Finishing the task in hand and leaving. Signal again to stop at once.")
        while is_awaited() and node.peers.connected_verifiers >= node.network.threshold:
            with trio.move_on_after(timing.poll):
                await self._changed.changed()

    def _is_working(self, lease: Lease) -> bool:
        is_dormant = lease.id in self._drivers and self._drivers[lease.id].is_dormant
        return self.serves(lease) and lease.id not in self._over and not is_dormant

    async def _keep_adjusting(self) -> None:
        """Keep adjusting the leases, the rate and the idle work to the load and the time of day."""
        node = self._node
        while True:
            for driver in self._drivers.values():
                self._review(driver)
            self._lister.ask(self.bidder.rate())
            if self._idler:
                self._idler.want(self._policy.is_on_duty and not self._commitments.leases)
            with trio.move_on_after(node.network.timing.poll):
                await self._changed.changed()
            if self._commitments.last_bid is None:
                await node.workers.rest(WARM_SECONDS)

    def _review(self, driver: MinerLeaseDriver) -> None:
        held = trio.current_time() - driver.started
        if reason := self._policy.reason_to_leave(driver.lease.terms, held):
            driver.leave(reason)

    async def _hold(self, lease: Lease) -> None:
        """See a lease through to its close, even one from before a restart."""
        node = self._node
        log.info("Holding lease %.10s of job %.10s.", lease.id, lease.bid.job)
        closing = ClosingDriver(node, lease)
        try:
            async with closing.running() as nursery:
                # This comes first, so that no failure of the work keeps its pay from the chain.
                await closing.until(lambda state: not state.is_running(Secure))
                posting = await blocking(node.books.posting, lease.bid.job)
                if posting is None or not closing.state.party.can_close(lease):
                    self._over.add(lease.id)
                    await closing.follow(lease)
                else:
                    nursery.start_soon(closing.follow, lease)
                    await self._work(lease, posting, closing)
        finally:
            self._over.discard(lease.id)
            self._drivers.pop(lease.id, None)
            self._servers.pop(lease.id, None)
            self._changed.notify()
        self._bookkeeper.nudge()
        if ended := await blocking(node.books.lease, lease.id):
            earned = node.network.show(ended.sound * lease.bid.price)
            log.info("Lease %.10s is %s. It earned %s.", lease.id, ended.state, earned)

    async def _work(self, lease: Lease, posting: Posting, closing: ClosingDriver) -> None:
        node, bid = self._node, lease.bid
        deliveries = await blocking(node.books.deliveries, lease.id)
        vouchers = await blocking(node.books.vouchers, lease.id, final=False)
        worklog = Worklog(lease, posting.spec, node.domain, deliveries)
        slot = await node.workers.assign(posting.spec)
        worker = slot.find(bid.arithmetic) or slot.worker

        async def end_when_stopped() -> None:
            await driver.until(lambda state: state.phase is MinerPhase.STOPPED)
            closing.demand(End(posting))
            binding.close()
            self._over.add(lease.id)
            self._changed.notify()

        joining = node.join_job(posting, self._blobs / bid.job, worker)
        with ExitStack() as binding, joining as computer:
            binding.enter_context(slot.bound())
            avoid_class = partial(self.bidder.unreproduced.append, (bid.job, bid.arithmetic))
            avoid_job = partial(self.bidder.too_large.append, bid.job)
            driver = self.driver_class(
                node, computer, worklog, vouchers, slot, avoid_class, avoid_job
            )
            server = self.server_class(driver) if posting.spec.traits.is_live else None
            self._admit(driver)
            async with trio.open_nursery() as nursery:
                if server:
                    self._servers[lease.id] = server
                if server and not driver.is_leaving:
                    nursery.start_soon(server.run)
                nursery.start_soon(end_when_stopped)
                if self._idler:
                    await self._idler.make_way()
                await driver.run()
                nursery.cancel_scope.cancel()
            if server:
                await server.close()

    def _admit(self, driver: MinerLeaseDriver) -> None:
        """Register a lease, and check the limits again, since a bid that seemed lost can win."""
        lease = driver.lease
        self._leave_unless_room(driver)
        self._review(driver)
        self._commitments.note_lease(lease.bid.job)
        self._drivers[lease.id] = driver
        self._changed.notify()

    def _leave_unless_room(self, driver: MinerLeaseDriver) -> None:
        busy = (each for each in self._drivers.values() if not (each.is_leaving or each.is_dormant))
        if len({each.blobs.job for each in (driver, *busy)}) > self._commitments.most_jobs:
            driver.leave("the node has as many jobs as limits.jobs")

    async def _driver(self, lease: Digest) -> MinerLeaseDriver:
        if not self.serves(await self._node.watch.open_lease(lease)):
            raise PeerError("the lease is another miner's")
        with trio.move_on_after(5):
            await self._changed.until(lambda: self._drivers.get(lease))
        if (driver := self._drivers.get(lease)) is None:
            raise PeerError("this node has no record of the lease's job")
        return driver

    async def _assign(self, caller: Contact, order: Order) -> wire.Traffic:
        driver = await self._driver(order.assignment.message.lease)
        if driver.is_dormant:
            self._leave_unless_room(driver)
        return await driver.assign(caller.address, order)

    async def _server(self, caller: Contact, lease: Digest) -> LiveCallServer:
        driver = await self._driver(lease)
        if lease not in self._servers or caller.address != driver.lease.terms.poster:
            raise PeerError("only the poster of a live job makes calls")
        if driver.is_dormant:
            self._leave_unless_room(driver)
        return self._servers[lease]

    async def _seat(self, caller: Contact, seat: wire.Seat) -> wire.Done:
        server = await self._server(caller, seat.lease)
        driver, others = server.driver, [s for s in self._servers.values() if s is not server]
        for other in (each for each in others if each.driver.blobs is driver.blobs):
            if other.seat and other.seat.shard == seat.shard:
                other.driver.leave("another lease takes over its shard")
                await other.finish()
        seats = [seat, *(s.seat for s in others if s.seat and s.driver.slot is driver.slot)]
        needed = sum(each.memory for each in seats) + max(each.worker_memory for each in seats)
        if needed > driver.slot.memory:
            driver.leave("its stage does not fit in the memory that is left")
            raise PeerError("the stage does not fit in the memory that the miner has left")
        await server.take_seat(seat)
        return wire.Done()

    async def _call(self, caller: Contact, call: wire.LiveCall) -> wire.LiveReply:
        return await (await self._server(caller, call.order.assignment.message.lease)).call(call)

    async def _seal(self, caller: Contact, name: wire.RunName) -> wire.Sealed:
        return await (await self._server(caller, name.lease)).seal_for(name)

    async def _release(self, caller: Contact, request: wire.Release) -> wire.Done:
        await (await self._driver(request.lease)).ask(request, caller.address, wire.RELEASE)
        return wire.Done()
