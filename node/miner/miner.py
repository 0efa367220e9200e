"""Takes up the leases that a miner's bids win, and leaves them when it must."""

import logging
from contextlib import ExitStack
from functools import partial

import trio

from market.base.errors import PeerError
from market.base.record import Digest
from market.protocol.lease import Lease, Order, Worklog
from market.protocol.spec import Posting
from market.protocol.wire import (
    ASSIGN,
    CALL,
    RELEASE,
    SEAL,
    SEAT,
    Done,
    LiveCall,
    LiveReply,
    Release,
    RunName,
    Sealed,
    Seat,
    Traffic,
)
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
from node.runtime.closing import outlast, secure_if_due
from node.runtime.context import NodeContext
from node.system.waiting import Signal, blocking

log = logging.getLogger(__name__)

WARM_SECONDS = 60
"""A worker that has had nothing to do for this long is let go."""
_JOBS_A_WORKER = 4
_POLLS_BEFORE_IDLING = 5
_POLLS_FOR_A_HIRE = 5


class Miner:
    bidder_class: type[Bidder] = Bidder
    shift_class: type[MinerLeaseDriver] = MinerLeaseDriver

    def __init__(self, node: NodeContext, files: NodeFiles) -> None:
        config, network, slots = files.config, node.network, node.workers.slots
        assert config.wallet is not None
        self._node = node
        min_rate = self.asking(network.parse(config.min_rate or network.rate))
        self._blobs = files.blobs
        self._policy = Policy(config, network)
        self._commitments = Commitments(
            node, config.limits.jobs or _JOBS_A_WORKER * len(slots), self._is_working
        )
        self.bidder = self.bidder_class(
            node, config.wallet, min_rate, self._policy, self._commitments, files.data
        )
        self._lister = Lister(node, slots[0].device, min_rate, self._policy.hours)
        self._bookkeeper = Bookkeeper(node.connection, config.wallet, config.claim)
        delay = _POLLS_BEFORE_IDLING * network.timing.poll
        self._idler = Idler(files, delay) if config.mining else None
        self._shifts: dict[Digest, MinerLeaseDriver] = {}
        self._over: set[Digest] = set()
        """Leases that are still open, and will bring no more work."""
        self._changed = Signal()
        node.peers.handle(ASSIGN, self._assign)
        node.peers.handle(RELEASE, self._release)
        node.peers.handle(SEAT, self._seat)
        node.peers.handle(CALL, self._call)
        node.peers.handle(SEAL, self._seal)

    def asking(self, rate: int) -> int:
        """The least rate to list and to bid, given the configured one."""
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
        nursery.start_soon(self._keep_house)
        nursery.start_soon(self._bookkeeper.run)
        if self._idler:
            nursery.start_soon(self._idler.run)
        for verifier in self._node.peers.verifiers.values():
            nursery.start_soon(self._lister.keep_listed, verifier)
        await self.bidder.run()

    async def drain(self) -> None:
        """Bid no more, and return once every lease is left and closed, or no verifier is there."""
        node, timing = self._node, self._node.network.timing
        self._policy.is_stopping = True
        self._changed.notify()

        def is_awaited() -> bool:
            made = self._commitments.last_bid
            hiring = _POLLS_FOR_A_HIRE * timing.poll + node.watch.confirmation_seconds
            patience = timing.auction + hiring
            may_win = made is not None and trio.current_time() < made + patience
            return may_win or bool(self._shifts or self._commitments.leases)

        if is_awaited():
            log.info("Finishing the task in hand and leaving. Signal again to stop at once.")
        while is_awaited() and node.peers.connected_verifiers >= node.network.threshold:
            with trio.move_on_after(timing.poll):
                await self._changed.changed()

    def _is_working(self, lease: Lease) -> bool:
        is_dormant = lease.id in self._shifts and self._shifts[lease.id].is_dormant
        return self.serves(lease) and lease.id not in self._over and not is_dormant

    async def _keep_house(self) -> None:
        """Whatever follows from the load and the time of day."""
        node = self._node
        while True:
            for shift in self._shifts.values():
                self._review(shift)
            self._lister.ask(self.bidder.rate())
            if self._idler:
                self._idler.want(self._policy.is_on_duty and not self._commitments.leases)
            with trio.move_on_after(node.network.timing.poll):
                await self._changed.changed()
            if self._commitments.last_bid is None:
                await node.workers.rest(WARM_SECONDS)

    def _review(self, shift: MinerLeaseDriver) -> None:
        held = trio.current_time() - shift.started
        if reason := self._policy.reason_to_leave(shift.worklog.lease.terms, held):
            shift.leave(reason)

    async def _hold(self, lease: Lease) -> None:
        """See a lease through, also one from before a restart."""
        node = self._node
        log.info("Holding lease %.10s of job %.10s.", lease.id, lease.bid.job)
        # This comes first, so that no failure of the work keeps its vouchers from the chain.
        await secure_if_due(node, lease)
        try:
            posting = await blocking(node.books.posting, lease.bid.job)
            if posting is None or not node.can_close(lease):
                self._over.add(lease.id)
                await outlast(node, lease)
            else:
                await self._work(lease, posting)
        finally:
            self._over.discard(lease.id)
            self._shifts.pop(lease.id, None)
            self._changed.notify()
        self._bookkeeper.nudge()
        if ended := await blocking(node.books.lease, lease.id):
            earned = node.network.show(ended.sound * lease.bid.price)
            log.info("Lease %.10s is %s. It earned %s.", lease.id, ended.state, earned)

    async def _work(self, lease: Lease, posting: Posting) -> None:
        node, bid = self._node, lease.bid
        deliveries = await blocking(node.books.deliveries, lease.id)
        worklog = Worklog(lease, posting.spec, node.domain, deliveries)
        slot = await node.workers.choose(bid.arithmetic, node.workers.fitting(posting.spec))
        worker = await slot.find(bid.arithmetic) or slot.first

        async def run_on_slot() -> None:
            if self._idler:
                await self._idler.make_way()
            nursery.start_soon(shift.run)
            await shift.until_stopped()
            binding.close()
            self._over.add(lease.id)
            self._changed.notify()

        with ExitStack() as binding, node.join_job(posting, self._blobs / bid.job, worker) as ws:
            binding.enter_context(slot.bound())
            other_bits = partial(self.bidder.unreproduced.append, (bid.job, bid.arithmetic))
            too_large = partial(self.bidder.too_large.append, bid.job)
            shift = self.shift_class(node, ws, worklog, slot, other_bits, too_large)
            self._admit(shift)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(run_on_slot)
                await outlast(node, lease)
                nursery.cancel_scope.cancel()
            await shift.close()

    def _admit(self, shift: MinerLeaseDriver) -> None:
        """A poster can hire on a bid that seemed lost, so the limits are checked once more."""
        lease = shift.worklog.lease
        self._leave_unless_room(shift)
        self._review(shift)
        self._commitments.note_lease(lease.bid.job)
        self._shifts[lease.id] = shift
        self._changed.notify()

    def _leave_unless_room(self, shift: MinerLeaseDriver) -> None:
        busy = (each for each in self._shifts.values() if not (each.is_leaving or each.is_dormant))
        if len({each.blobs.job for each in (shift, *busy)}) > self._commitments.most_jobs:
            shift.leave("the node has as many jobs as limits.jobs")

    async def _shift(self, lease: Digest) -> MinerLeaseDriver:
        if not self.serves(await self._node.watch.open_lease(lease)):
            raise PeerError("the lease is another miner's")
        with trio.move_on_after(5):
            await self._changed.until(lambda: self._shifts.get(lease))
        if (shift := self._shifts.get(lease)) is None:
            raise PeerError("this node has no record of the lease's job")
        return shift

    async def _assign(self, _caller: Contact, order: Order) -> Traffic:
        shift = await self._shift(order.assignment.message.lease)
        if shift.is_dormant:
            self._leave_unless_room(shift)
        return await shift.assign(order)

    async def _desk(
        self, caller: Contact, lease: Digest
    ) -> tuple[MinerLeaseDriver, LiveCallServer]:
        shift = await self._shift(lease)
        if shift.desk is None or caller.address != shift.worklog.lease.terms.poster:
            raise PeerError("only the poster of a live job makes calls")
        if shift.is_dormant:
            self._leave_unless_room(shift)
        return shift, shift.desk

    async def _seat(self, caller: Contact, seat: Seat) -> Done:
        shift, desk = await self._desk(caller, seat.lease)
        for other, held in self._seats(beside=shift):
            if (other.blobs.job, held.shard) == (shift.blobs.job, seat.shard):
                await other.make_way()
        seats = [seat, *(held for other, held in self._seats(shift) if other.slot is shift.slot)]
        needed = sum(each.memory for each in seats) + max(each.worker_memory for each in seats)
        if needed > shift.slot.memory:
            shift.leave("its stage does not fit in the memory that is left")
            raise PeerError("the stage does not fit in the memory that the miner has left")
        await desk.take_seat(seat)
        return Done()

    def _seats(self, beside: MinerLeaseDriver) -> list[tuple[MinerLeaseDriver, Seat]]:
        others = (each for each in self._shifts.values() if each is not beside)
        return [(each, seat) for each in others if each.desk and (seat := each.desk.seat)]

    async def _call(self, caller: Contact, call: LiveCall) -> LiveReply:
        _, desk = await self._desk(caller, call.order.assignment.message.lease)
        return await desk.call(call)

    async def _seal(self, caller: Contact, name: RunName) -> Sealed:
        _, desk = await self._desk(caller, name.lease)
        return await desk.seal_for(name)

    async def _release(self, caller: Contact, request: Release) -> Done:
        await (await self._shift(request.lease)).release(caller.address, request.tasks)
        return Done()
