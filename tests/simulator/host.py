"""A machine with its disk, the process that runs on it, and that process's state machines."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from types import CoroutineType

from market.base.errors import PeerError, TensorbidError
from market.protocol.closing import CLOSING, Closing, Redeem, Slash
from market.protocol.lease import Party, Worklog, reached_by
from market.protocol.machine import (
    Asked,
    Cancel,
    ChainView,
    Note,
    Outcome,
    Reply,
    Send,
    Start,
    Tick,
    Transition,
)
from tests.simulator.clock import Task, Wait
from tests.simulator.network import Request
from tests.simulator.scenario import AMPLE_DEADLINE, BLOCK_SECONDS, CLAIM_WINDOW, CLOSING_FEE, POLL
from tests.simulator.signatures import Key

TICK = Tick()
DISK_SECONDS = 0.01


@dataclass
class Disk:
    posting: object = None
    blobs: set = field(default_factory=set)
    records: dict = field(default_factory=dict)
    """Each value is replaced and never changed, so that a backup can share it."""

    def copy(self):
        return replace(self, blobs=self.blobs.copy(), records=self.records.copy())

    def append(self, key, value):
        self.records[key] = (*self.records.get(key, ()), value)

    def store_voucher(self, signer, signed):
        key = "finals" if signed.message.is_final else "vouchers", signed.message.lease
        self.records[key] = self.records.get(key, {}) | {signer: signed}


class Host:
    """What outlasts a crash."""

    def __init__(self, world, name, address, role):
        self.world, self.name, self.address, self.role = world, name, address, role
        self.key, self.lie = Key(address), world.scenario.lies.get(name)
        self.account = address
        """The address that sends its transactions."""
        self.disk, self.process = Disk(), None
        self.side, self.is_blind, self.has_left = 0, False, False

    def boot(self):
        if not self.process and not self.has_left:
            self.process = self.role(self)
            self.process.look_at_chain()

    def crash(self):
        if process := self.process:
            self.process, process.is_alive = None, False
            self.world.restarted.add(self.address)
            for request in process.serving:
                self.world.clock.after(0.2, request.end, "the connection broke")

    def leave(self):
        self.has_left = True
        self.crash()


class Process:
    """One run of a node. A subclass has `take_up` for each open lease, and `serve` for requests."""

    def __init__(self, host):
        self.host, self.world, self.disk, self.lie = host, host.world, host.disk, host.lie
        self.address, self.clock, self.random = host.address, host.world.clock, host.world.random
        self.is_alive, self.serving = True, {}
        self.leases = {}
        """The leases as this process last saw the chain."""
        self.drivers = defaultdict(list)
        """The machines that run until each lease is closed."""
        self.heap = self.random.random()
        self._trusted = [a for a in self.world.committee if a not in self.world.rekeyed]

    def party(self):
        verifiers = tuple(each for each in self._trusted if each != self.address)
        return Party(self.host.key, self.address, self.world.domain, verifiers, POLL, CLOSING_FEE)

    def worklog(self, lease):
        deliveries = self.disk.records.get(("deliveries", lease.id), ())
        return Worklog(lease, self.disk.posting.spec, self.world.domain, deliveries)

    def later(self, seconds, function, *arguments):
        self.clock.after(seconds, lambda: self.is_alive and function(*arguments))

    def sleep(self, seconds):
        return Wait(lambda resume: self.clock.after(seconds, resume, None))

    def spawn(self, coroutine, finish=lambda _: None):
        return Task(self, coroutine, finish)

    def call(self, to, method, body, seconds):
        return Wait(partial(Request, self, to, method, body, seconds))

    async def transact(self, call, *arguments):
        """Make a call from the host's account."""
        scenario = self.world.scenario
        # Where the members lack gas, a miner's key sometimes does too for a while.
        is_dry = scenario.without_gas and scenario.turn == 2 and self.host in self.world.miners
        is_dry = is_dry and self.clock.now < AMPLE_DEADLINE / 2
        if self.host.is_blind or self.host.name in scenario.without_gas or is_dry:
            await self.sleep(POLL)
            raise PeerError("the chain cannot be reached, or the key has no gas")
        arguments = self.host.account, *arguments
        try:
            await Wait(partial(self.world.chain.submit, self.host.name, call, arguments))
        finally:
            self.later(0, self.look_at_chain)

    async def fetch(self, blob, sources):
        if blob in self.disk.blobs:
            return
        for source in map(self.world.hosts.get, sources):
            await self.sleep(0.05)
            is_there = source.process and self.world.can_reach(self.host, source)
            if is_there and source.process.serves(blob, self.host) and not self.world.is_unlucky():
                self.disk.blobs.add(blob)
                return
        raise PeerError("no peer serves the blob")

    def serves(self, blob, _reader):
        return blob in self.disk.blobs

    def receive(self, request, is_repeat):
        def answer(result):
            if not is_repeat and self.serving.pop(request, False):
                request.answer(result)

        if not is_repeat:
            self.serving[request] = True
        try:
            self.serve(request.sender.address, request.method, request.body, answer)
        except TensorbidError as error:
            answer(error)

    def send(self, send, finish):
        Request(self, *send, finish)

    def open_lease(self, name):
        if name not in self.leases:
            self.look_at_chain()
        if name not in self.leases or not self.leases[name].is_open:
            raise PeerError("the lease is not open")
        return self.leases[name]

    def look_at_chain(self):
        chain = self.world.chain
        if not self.host.is_blind and self.leases is not chain.confirmed.leases:
            before, self.leases = self.leases, chain.confirmed.leases
            for lease in self.leases.values():
                if not lease.is_open:
                    for driver in self.drivers.pop(lease.id, ()):
                        driver.close()
                elif lease.id not in before:
                    self.take_up(replace(lease, block=chain.opened_in[lease.id]))
        view = self.chain_view()
        for drivers in list(self.drivers.values()):
            for driver in drivers:
                if driver.state.chain != view:
                    driver.tell(view)

    def chain_view(self):
        is_late = self.clock.now > self.world.scenario.deadline
        return ChainView(is_late, not self.host.is_blind, BLOCK_SECONDS)

    def drive(self, lease, machine, state, carry_out, act=None):
        """Return a driver that follows the chain until the lease is closed. It has not stepped."""
        state.chain = self.chain_view()
        driver = Driver(self, machine, state, carry_out, act, f"lease {lease.id[2:6]}")
        self.drivers[lease.id].append(driver)
        return driver

    def see_closed(self, lease):
        state = Closing(party=self.party(), lease=lease)
        driver = self.drive(lease, CLOSING, state, lambda _, work: self._close(lease, work))
        driver.tell(TICK)
        return driver

    async def _close(self, lease, work):
        if isinstance(work, Redeem):
            await self.transact("redeem", lease, work.finals)
            return
        if isinstance(work, Slash):
            await self.transact("slash", lease, *work)
            return
        await self.redeem_running(lease)
        if self.clock.now > lease.terms.deadline + CLAIM_WINDOW:
            await self.transact("expire", lease)

    async def redeem_running(self, lease):
        vouchers = self.disk.records.get(("vouchers", lease.id), {})
        vouched = reached_by(lease.terms.threshold, (v.message.earned for v in vouchers.values()))
        if vouched > self.world.chain.head.holds[lease.id].vouched:
            await self.transact("redeem", lease, vouchers)


class Driver:
    """Does for a machine what `MachineDriver` does on trio.

    `carry_out(driver, work)` returns the work's value, or a coroutine that will.
    """

    def __init__(self, process, machine, state, carry_out, act, subject):
        self.process, self.state, self.is_open = process, state, True
        self._machine, self._carry_out, self._act, self._subject = machine, carry_out, act, subject
        self._world, self._clock = process.world, process.clock
        self._replies, self._running, self._wake_at = {}, {}, math.inf

    def tell(self, event):
        if not (self.is_open and self.process.is_alive):
            return
        world, phase = self._world, self.state.phase
        world.steps += 1
        self.state, actions = self._machine.step(self.state, event, self._clock.now)
        if world.trace is not None:
            world.trace.step(self.process.host.name, self._subject, event, actions)
        if (wake_at := self.state.agenda.wake_at) < self._wake_at:
            self._wake_at = wake_at
            self._clock.at(wake_at, self._wake, wake_at)
        for action in actions:
            kind = type(action)
            if kind is Start:
                self._start(action)
            elif kind is Reply:
                self._replies.pop(action.asked)(action.result)
            elif kind is Transition:
                world.reached.add((phase, action.target, action.reason))
                phase = action.target
                if self._act:
                    self._clock.after(0, self._act, self, action)
            elif kind is Cancel:
                if task := self._running.get(action.start):
                    task.cancel()
                self._clock.after(0, self._finish, action.start, None)
            elif kind is not Note and self._act:
                self._act(self, action)

    def request(self, request, finish=lambda _: None, caller="", method=None):
        if not self.is_open:
            self._clock.after(0, finish, PeerError("the lease is closed"))
            return
        asked = Asked(request, self._clock.now, caller, method)
        self._replies[asked] = finish
        self.tell(asked)

    def ask(self, request):
        def begin(resume):
            self.request(request, lambda result: self._clock.after(0, resume, result))

        return Wait(begin)

    def close(self):
        self.is_open = False
        for task in filter(None, self._running.values()):
            task.cancel()
        for finish in self._replies.values():
            self._clock.after(0, finish, PeerError("the lease is closed"))

    def _wake(self, time):
        if time == self._wake_at:
            self._wake_at, due = math.inf, self.state.agenda.wake_at
            if due <= time:
                self.tell(TICK)
            elif due < math.inf:
                self._wake_at = due
                self._clock.at(due, self._wake, due)

    def _start(self, start):
        self._running[start], finish = None, partial(self._finish, start)
        if type(work := start.work) is Send:
            self.process.send(work, finish)
            return
        result = self._carry_out(self, work)
        if isinstance(result, CoroutineType):
            self._running[start] = self.process.spawn(
                result, lambda value: self._clock.after(0, finish, value)
            )
        else:
            self._clock.after(DISK_SECONDS, finish, result)

    def _finish(self, start, result):
        if start in self._running:
            del self._running[start]
            self.tell(Outcome(start, result))
