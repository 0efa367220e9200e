"""A verifier's machine and its auditor on one lease, with a stand-in for the worker."""

import math
from dataclasses import replace

from ledger.auditor import choose_auditor
from market.base.errors import OutOfMemoryError, PeerError, TaskError, TensorbidError, WorkerError
from market.protocol.delivering import StoreVoucher
from market.protocol.lease import Party, Worklog
from market.protocol.machine import Asked, Outcome, Start, Tick
from market.protocol.messages import FRESH_STATE
from market.protocol.proofs import make_proof
from market.protocol.settlement import VERIFIER_LEASE, Hear, Prove, Settlement, VerifierPhase
from market.protocol.verifier_lease import Check, Judge, KeepResult
from market.protocol.wire import ACCUSE, ACKNOWLEDGE, DELIVER, Accusation, Greeting
from tests.parties import (
    DOMAIN,
    MINER,
    VERIFIER,
    answer,
    computed,
    make_lease,
    make_spec,
    named,
    next_order,
)

GARBAGE = named("garbage")
HUGE = named("huge")
"""A blob that no worker has the memory for."""


def read(blob):
    if blob == GARBAGE:
        raise TaskError("not finite")
    if blob == HUGE:
        raise OutOfMemoryError


class FakeReplayer:
    """Like a worker, it can only start from a state that it was shown or has computed."""

    def __init__(self):
        self.states, self.replays = {FRESH_STATE}, []
        self.odd, self.crashes = (), []
        self.opens, self.has_inputs, self.glitches = True, True, False
        self.reads_its_heap = False

    async def looks_odd(self, delivery):
        read(delivery.result.message.output)
        return delivery.number in self.odd

    async def is_near(self, delivery, _replayed):
        read(delivery.result.message.output)
        return delivery.result.message.output != named("far")

    async def open_state(self, state):
        if not self.opens and state not in self.states:
            raise PeerError("the miner is silent")
        self.states.add(state)

    async def replay(self, order, *, afresh=False):
        if not self.has_inputs:
            raise PeerError("no peer has it")
        assert order.assignment.message.state in self.states
        read(order.assignment.message.state)
        if self.crashes[:1] == [order.assignment.message.number]:
            del self.crashes[0]
            raise WorkerError("it died")
        self.replays.append(order.assignment.message.number)
        result = computed(order)
        self.states.add(result.state)
        if self.glitches:
            return result._replace(output=named(len(self.replays)))
        if self.reads_its_heap:
            return result._replace(output=named(("heap", afresh)))
        return result

    async def record(self, delivery, replayed, secret):
        self.books.store_audit(delivery, replayed, secret)


def restore(books, log, **changes):
    """Return the state in which a verifier takes up a lease from its books."""
    values = {
        "party": Party(VERIFIER, VERIFIER.address, DOMAIN, (), poll=0.001),
        "posting": None,
        "log": log,
        "pays_enough": True,
        "memory": 1 << 30,
        "voucher": books.vouchers(log.lease.id, final=False).get(VERIFIER.address),
        "unsure_until": -math.inf,
        "takes_results": True,
    }
    return Settlement(**values | changes)


class Audit:
    """Each method does the audit's work until none is left, and raises any error of that work."""

    def __init__(self, log, books, replayer):
        replayer.books, self.books, self.replayer = books, books, replayer
        secrets = books.replay_secrets(log.lease.id)
        self.auditor = choose_auditor(log)(log, VERIFIER, replayer, secrets)
        self.state = restore(books, log)

    def __getattr__(self, name):
        return getattr(self.state, name)

    def insist(self, number):
        self.state = replace(self.state, insisted=(number,))

    async def advance(self):
        await self._tell(Tick())

    async def deliver(self, delivery):
        await self._tell(Asked(delivery, 0, MINER.address, DELIVER))

    async def honour(self, voucher):
        greeting = Greeting.model_construct(voucher=voucher)
        await self._tell(Asked(greeting, 0, MINER.address, ACKNOWLEDGE))

    async def judge(self, evidence):
        self.state = replace(self.state, judged={})
        accusation = Accusation.model_construct(evidence=tuple(evidence))
        await self._tell(Asked(accusation, 0, VERIFIER.address, ACCUSE))
        return self.state.judged[VERIFIER.address]

    async def hear(self, evidence):
        self.state = replace(
            self.state, phase=VerifierPhase.HEARING, caller_evidence=tuple(evidence)
        )
        await self.advance()

    async def final_voucher(self):
        if not self.state.conviction:
            self.state = replace(self.state, phase=VerifierPhase.SIGNING, takes_results=False)
        await self.advance()
        return self.state.final

    async def _tell(self, *events):
        events, now, error = list(events), self.state.agenda.now + 0.01, None
        while events:
            self.state, actions = VERIFIER_LEASE.step(self.state, events.pop(0), now)
            for start in (action for action in actions if isinstance(action, Start)):
                try:
                    events.append(Outcome(start, await self._carry_out(start.work)))
                except TensorbidError as raised:
                    events.append(Outcome(start, error := raised))
        if error:
            raise error

    async def _carry_out(self, work):
        match work:
            case Check():
                return await self.auditor.check(work)
            case Judge(evidence=evidence):
                return await self.auditor.judge(evidence)
            case Hear(log, evidence):
                return await self.auditor.hear(log, evidence)
            case Prove():
                return make_proof(self.state.party, self.state.log, self.auditor.secrets)
            case StoreVoucher(signer, voucher):
                self.books.store_voucher(signer, voucher)
            case KeepResult(delivery):
                self.books.store_delivery(delivery)
        return None


def history(tasks, lies=None, coverage=50_000, **bid):
    worklog = Worklog(make_lease(**bid), make_spec(coverage=coverage), DOMAIN)
    for number in range(tasks):
        worklog = worklog.extended(answer(next_order(worklog), **(lies or {}).get(number, {})))
    return worklog


async def audit(books, worklog, **replayer_state):
    replayer = FakeReplayer()
    vars(replayer).update(replayer_state)
    auditor = Audit(worklog, books, replayer)
    await auditor.advance()
    return auditor, replayer
