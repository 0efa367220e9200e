"""A miner: the real machines, a stand-in for its worker and its live calls, and its lies."""

from market.base.errors import PeerError, TaskError, WorkerError
from market.protocol import miner_lease, wire
from market.protocol.arithmetic import INEXACT
from market.protocol.attestation import attestation
from market.protocol.closing import End
from market.protocol.delivering import DropStates, StoreVoucher
from market.protocol.lease import Delivery
from market.protocol.machine import Transition
from market.protocol.messages import FRESH_STATE, Bid
from market.protocol.miner_lease import MINER_LEASE, MinerPhase
from market.protocol.task import Computed
from market.protocol.terms import validate_committee, validate_offer
from tests.simulator.host import TICK, Process
from tests.simulator.scenario import TASK_SECONDS
from tests.simulator.work import FALSE_REPLY, PROBED, blob

_FAKERS = ("fakes", "hides_its_states", "stalls_one_member", "redeems_early", "sends_garbage")


def _traffic_if_done(result):
    return wire.Traffic() if isinstance(result, wire.Done) else result


class Miner(Process):
    def __init__(self, host):
        super().__init__(host)
        self._working, self._hidden, self._outputs = {}, set(), set()
        self._is_draining = False

    def bid(self, offer, posting):
        """Return a signed bid, unless the terms are refused."""
        world = self.world
        if self._is_draining or self.host.is_blind or self.world.rekeyed:
            return None
        try:
            chain = world.chain.confirmed
            validate_committee(posting.terms, chain.committee, chain.threshold, is_on_chain=True)
            validate_offer(offer, posting, world.rate)
        except PeerError:
            return None
        self.disk.posting = posting
        bid = Bid(
            job=offer.job,
            miner=self.address,
            wallet=self.address,
            price=world.going_price // (2 if self.lie else 1),
            units=offer.units,
            bond=offer.bond,
            speed=1,
            arithmetic=INEXACT if world.scenario.is_inexact else blob("class"),
            expiry=offer.expiry,
            salt=blob(self.random.random()),
        )
        return self.party().sign(bid)

    def drain(self, seconds):
        self._is_draining = True
        self.later(seconds, setattr, self, "_is_draining", False)
        for driver in self._working.values():
            driver.request(miner_lease.Leave("it is told to stop"))

    def take_up(self, lease):
        if lease.bid.miner != self.address:
            return
        closing, party, posting = self.see_closed(lease), self.party(), self.disk.posting
        if posting is None or not party.can_close(lease):
            return

        def act(_driver, action):
            if isinstance(action, Transition) and action.target is MinerPhase.STOPPED:
                closing.request(End(posting))
            elif isinstance(action, DropStates):
                self.disk.blobs -= {each.result.message.state for each in action.deliveries}

        log, vouchers = self.worklog(lease), self.disk.records.get(("vouchers", lease.id), {})
        state = miner_lease.take_up(party, posting, log, vouchers, self.clock.now)
        driver = self._working[lease.id] = self.drive(lease, MINER_LEASE, state, self._do, act)
        if log.spec.traits.is_live and (log or self._owed(driver)):
            driver.request(miner_lease.Leave("its session was lost in a restart"))
        driver.tell(TICK)

    def serve(self, caller, method, body, answer):
        order = body if method is wire.ASSIGN else getattr(body, "order", None)
        lease = self.open_lease(order.assignment.message.lease if order else body.lease)
        if (driver := self._working.get(lease.id)) is None:
            raise PeerError("this node has no record of the lease's job")
        if method is wire.CALL:
            self.spawn(self._answer_call(driver, order), answer)
        elif method is wire.SEAL:
            self.spawn(self._seal_for(driver, body.number), answer)
        elif method is wire.ASSIGN:
            driver.request(body, lambda result: answer(_traffic_if_done(result)), caller, method)
        else:
            driver.request(body, answer, caller, method)

    def send(self, send, finish):
        is_turn = send.method is wire.DELIVER and send.request.number == self.world.scenario.turn
        if self.lie == "is_two_faced" and is_turn and send.to == self.world.committee[0]:
            self.disk.blobs.add(output := blob("the other face"))
            false = self.party().sign(
                send.request.result.message.model_copy(update={"output": output})
            )
            send = send._replace(request=Delivery(order=send.request.order, result=false))
        super().send(send, finish)

    def serves(self, name, reader):
        is_stalled = self.lie == "stalls_one_member" and reader.address == self.world.committee[0]
        if name in self._hidden or (is_stalled and name not in self._outputs):
            return False
        return name in self.disk.blobs

    def _do(self, driver, work):
        kind, lease = type(work), driver.state.log.lease
        if kind is StoreVoucher:
            self.disk.store_voucher(*work)
            self.world.promises.note_vouchers(self.host, lease)
            if self.lie == "redeems_early":
                self.spawn(self.redeem_running(lease))
        elif kind is miner_lease.StoreResult:
            self.disk.append(("deliveries", lease.id), work.delivery)
            self.world.promises.note_result(self.host, driver, work.delivery)
        elif kind is miner_lease.Compute:
            return self._compute(work.order)
        elif kind is miner_lease.Probe:
            return self._probe()
        else:
            return self._seal(driver)
        return None

    async def _probe(self):
        await self.fetch(self.disk.posting.spec.work, self._sources)
        await self.sleep(0.3)
        is_other = self.lie == "has_other_bits"
        return PROBED.model_copy(update={"output": blob("other")}) if is_other else PROBED

    @property
    def _sources(self):
        return [self.disk.posting.terms.poster, *self.world.committee]

    async def _compute(self, order):
        world, assignment = self.world, order.assignment.message
        lie = self.lie if assignment.number >= world.scenario.turn else None
        await self.fetch(order.task.inputs[0], self._sources)
        seconds = self.random.uniform(0.1, 0.4) * order.task.units
        await self.sleep(
            self.random.uniform(3, 1.5 * TASK_SECONDS) if lie == "is_slow" else seconds
        )
        if lie == "vanishes":
            self.clock.after(0.3, self.host.leave)
        if lie == "refuses":
            raise TaskError("the loss diverged")
        is_lost = assignment.state != FRESH_STATE and assignment.state not in self.disk.blobs
        if is_lost or world.is_unlucky(0.3):
            raise WorkerError("the worker died")
        output, state, secret = world.work.run(order, self.heap)
        is_turn = assignment.number == world.scenario.turn
        if lie in _FAKERS or (lie == "fakes_once" and is_turn):
            output = blob("fake", output)
        elif lie == "forges_a_state" and is_turn:
            state = blob("forged", state)
        elif lie == "forges_a_witness":
            secret = blob("forged", secret)
        elif world.scenario.is_inexact:
            world.work.near[blob("near", output)] = output
            output, secret = blob("near", output), blob("near", secret)
        if lie == "sends_garbage":
            world.work.garbage.add(output)
        if self.lie == "hides_its_states":
            self._hidden.add(state)
        if lie == "drips_its_output":
            self._hidden.add(output)
        self._outputs.add(output)
        self.disk.blobs |= {output, state}
        return Computed(output, state, secret)

    # A live task has one call here. The real server's sessions, logs and retries are left out.

    def _owed(self, driver):
        log = driver.state.log
        owed = self.disk.records.get(("owed", log.lease.id))
        return owed if owed and owed.order.assignment.message.number == len(log) else None

    async def _answer_call(self, driver, order):
        if self._owed(driver):
            raise PeerError("the task must be sealed first")
        await driver.ask(miner_lease.Admit(order))
        computed = await self._compute(order)
        # The real server holds a lock meanwhile, for which the sealing of a lease waits.
        await driver.ask(miner_lease.Admit(order))
        self.disk.records["owed", driver.state.log.lease.id] = miner_lease.Commit(order, computed)
        output = computed.output
        is_turn = order.assignment.message.number >= self.world.scenario.turn
        if is_turn and self.lie in ("attests_falsely", "attests_falsely_and_leaves"):
            output = FALSE_REPLY
            if self.lie == "attests_falsely_and_leaves":
                driver.request(miner_lease.Leave("it has cheated"))
        return self.party().sign(attestation(order, output, self.world.domain))

    async def _seal(self, driver):
        if owed := self._owed(driver):
            await driver.ask(owed)

    async def _seal_for(self, driver, number):
        await self._seal(driver)
        if number >= len(driver.state.log):
            raise PeerError("no call of that task was answered")
        return driver.state.log.deliveries[number].result
