"""A miner's side of one lease: which tasks it computes, and how it leaves."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from market.base.errors import PeerError, TensorbidError
from market.protocol import delivering
from market.protocol.delivering import OTHER_BITS, Delivering, MemberView, StoreVoucher
from market.protocol.lease import Delivery, Order, Party, Worklog, reached_by
from market.protocol.machine import Asked, Machine, Note, Transition
from market.protocol.messages import Voucher
from market.protocol.pricing import rented_seconds
from market.protocol.proofs import make_result
from market.protocol.signing import Signed
from market.protocol.spec import Posting
from market.protocol.task import Computed
from market.protocol.wire import ACKNOWLEDGE, ASSIGN, DELIVER, RELEASE, Done, Probed

MEMORY_MARGIN = 15 / 16
"""A task may use this share of the verifiers' memory, since no two heaps are alike."""
_POLLS_FOR_THE_POSTER = 5
_TASK = "task"
"""The key of the work on the task in hand."""

MinerPhase = Enum("MinerPhase", "PROBING WORKING FINISHING HANDING_OVER LINGERING STOPPED")
PROBING, WORKING, FINISHING, HANDING_OVER, LINGERING, STOPPED = MinerPhase


class Leave(NamedTuple):
    """Request: finish the task in hand, deliver it, and take no other."""

    reason: str


class Admit(NamedTuple):
    """Request: return the memory that a live call may use, once it is sure to be paid for."""

    order: Order | None
    """None asks whether the lease is ready for its first call."""


class Commit(NamedTuple):
    """Request: stake the bond on the result of a run of live calls, and deliver it."""

    order: Order
    computed: Computed


class Probe:
    """Work: run the job's probe. Its value is a `Probed`."""


class Compute(NamedTuple):
    """Work: compute a task within `memory` bytes. Its value is a `Computed`."""

    order: Order
    memory: int


class StoreResult(NamedTuple):
    """Work: put a signed result in the books, and its output on the disk."""

    delivery: Delivery


class SealCalls:
    """Work: commit the live calls that have been answered, and end the session."""


class AvoidClass:
    """Action: bid on this job in another arithmetic class, since the probes differed in this."""


@dataclass(kw_only=True)
class MinerLease(Delivering):
    phase: MinerPhase = PROBING
    leaving: str | None = None
    """Why the task in hand is the last."""
    skips_handover: bool = False
    """Whether nobody is waiting for the last result any more."""
    last_result_at: float = -math.inf
    left_at: float = 0

    @property
    def has_task_in_hand(self) -> bool:
        return self.is_running(_TASK) or self.is_running(SealCalls)

    @property
    def memory(self) -> int:
        """The bytes for a task. Work that the verifiers could not replay would never be paid."""
        memories = [each.memory for each in self.members.values()]
        return int(reached_by(self.threshold, memories) * MEMORY_MARGIN)


def take_up(
    party: Party,
    posting: Posting,
    log: Worklog,
    vouchers: Mapping[str, Signed[Voucher]],
    now: float,
) -> MinerLease:
    """Return a lease's first state, given the results and running vouchers in the books."""
    members = {each: MemberView(vouchers.get(each)) for each in party.verifiers}
    return MinerLease(party=party, posting=posting, log=log, members=members, since=now)


def _answer_assignment(state: MinerLease, asked: Asked) -> Done | None:
    """The answer names no digest, so a poster can get the work only from a verifier."""
    order, log = asked.request, state.log
    number = order.assignment.signed_by(log.lease.terms.poster, log.domain).number
    if log.spec.traits.is_live:
        raise PeerError(f"{log.spec.kind} tasks are made of live calls")
    is_done = number < len(log) and log.deliveries[number].order == order
    if is_done and state.is_held(number + 1):
        return Done()
    if state.is_due(asked.at + log.spec.task_seconds):
        raise _give_up(state, asked, is_done)
    if is_done and state.phase is STOPPED:
        raise PeerError(f"the miner has stopped: {state.leaving}")
    if not is_done and not state.is_running(_TASK) and _will_be_paid(state, order):
        state.start(Compute(order, state.memory), _TASK, asked)
    return None


def _give_up(state: MinerLease, asked: Asked, is_done: bool) -> PeerError:
    if is_done:
        # The reason may quote the output's digest, so it is not for the poster.
        text = f"Cannot deliver on lease {state.log.lease.id:.10}: {state.trouble}"
        state.do(Note(text, logging.WARNING))
        return PeerError("too few verifiers took the result")
    start = state.agenda.running.get(_TASK)
    if start and start.asked is asked:
        state.cancel(_TASK)
    return PeerError(f"the task took the miner over {state.log.spec.task_seconds} s")


def _will_be_paid(state: MinerLease, order: Order | None) -> bool:
    """Return False while the committee's vouchers are too far behind. Raise if it never will be."""
    if order:
        state.log.validate_order(order)
    if state.leaving:
        # The poster's next order shows that it has collected the last result.
        state.skips_handover = True
        raise PeerError(f"the miner has stopped: {state.leaving}")
    if not state.is_vouching:
        return False
    if order and not state.chain.is_readable:
        raise PeerError("the miner cannot see the chain, so it cannot be sure of its pay")
    if order and state.chain.is_past_deadline:
        raise PeerError("the job's deadline has passed")
    return True


def _admit_call(state: MinerLease, asked: Asked) -> int | None:
    if state.is_due(asked.at + state.log.spec.quiet_seconds):
        raise PeerError(state.trouble)
    return state.memory if _will_be_paid(state, asked.request.order) else None


def _commit_calls(state: MinerLease, asked: Asked) -> Done | None:
    order, computed = asked.request
    if order.assignment.message.number < len(state.log):
        return Done()
    if not state.is_running(_TASK):
        state.start(_sign_result(state, order, computed), _TASK, asked)
    return None


def _take_computed(state: MinerLease, work: Compute, computed: Computed) -> None:
    state.start(_sign_result(state, work.order, computed), _TASK)


def _sign_result(state: MinerLease, order: Order, computed: Computed) -> StoreResult:
    result = make_result(order, computed, state.log.domain)
    return StoreResult(Delivery(order=order, result=state.party.sign(result)))


def _take_stored(state: MinerLease, work: StoreResult, result: object) -> None:
    """Only a result that is in the books is delivered, so no restart can sign another for it."""
    if not isinstance(result, TensorbidError):
        state.log, state.last_result_at = state.log.extended(work.delivery), state.agenda.now
        return
    for asked in state.agenda.requests.copy():
        if asked.method is ASSIGN:
            state.reply(asked, result)


def _answer_release(state: MinerLease, asked: Asked) -> Done | None:
    """Once a threshold asks, stop, and answer each member when it holds every result."""
    address, tasks = asked.caller, asked.request.tasks
    if address not in state.members:
        raise PeerError("only the committee ends a lease")
    state.update(address, is_ending=True)
    if sum(each.is_ending for each in state.members.values()) >= state.threshold:
        state.leaving, state.skips_handover = state.leaving or "the lease is ending", True
    if state.phase is STOPPED and not state.has_task_in_hand:
        if (member := state.members[address]).released_at < asked.at:
            state.update(address, released_at=asked.at)
            if tasks < member.tasks:
                state.update(address, tasks=tasks, passed=0, is_in_doubt=True)
        if max(tasks, state.members[address].tasks) >= len(state.log):
            return Done()
    if state.is_due(asked.at + state.log.spec.task_seconds):
        raise PeerError("the miner is not done with the lease")
    return None


def _leave(state: MinerLease, asked: Asked) -> Done:
    _start_leaving(state, asked.request.reason, logging.INFO)
    return Done()


def _start_leaving(state: MinerLease, reason: str, level: int) -> None:
    if not state.leaving:
        state.do(Note(f"Leaving lease {state.log.lease.id:.10}: {reason.rstrip('.')}.", level))
        state.leaving = reason


def _take_probe(state: MinerLease, _work: Probe, result: Probed | TensorbidError) -> None:
    if isinstance(result, Probed):
        state.probed = result
    else:
        _start_leaving(state, str(result), logging.WARNING)
        state.skips_handover = True


def _is_rejected(state: MinerLease) -> bool:
    is_unwilling = state.probed and state.is_unwilling
    return is_unwilling or state.is_due(state.since + state.log.spec.quiet_seconds)


def _leave_unproven(state: MinerLease) -> None:
    if any(each.objection == OTHER_BITS for each in state.members.values()):
        state.do(AvoidClass())
    _start_leaving(state, state.trouble, logging.WARNING)
    state.skips_handover = True
    state.cancel(Probe)
    _finish(state)


def _is_forgotten(state: MinerLease) -> bool:
    """Return whether the lease has brought no work for long, or has outlasted its rent.

    The committee ends a quiet lease sooner, but only the miner may want an empty one closed.
    """
    if state.is_due(state.since + rented_seconds(state.log.lease.bid, state.party.closing_fee)):
        return True
    return state.is_due(max(state.since, state.last_result_at) + 2 * state.log.spec.quiet_seconds)


def _leave_forgotten(state: MinerLease) -> None:
    _start_leaving(state, "it has brought too little work for too long", logging.INFO)
    _finish(state)


def _finish(state: MinerLease) -> None:
    state.left_at = state.agenda.now
    if state.log.spec.traits.is_live:
        state.start(SealCalls(), SealCalls)


def _needs_no_handover(state: MinerLease) -> bool:
    if state.is_due(state.left_at + state.log.spec.task_seconds):
        return True
    return not state.has_task_in_hand and (state.skips_handover or not state.log)


def _probe_and_deliver(state: MinerLease) -> None:
    if state.phase is PROBING and not state.probed and not state.is_running(Probe):
        state.start(Probe(), Probe)
    if state.log or not state.leaving:
        delivering.keep_level(state)


# fmt: off
TRANSITIONS: list[Transition[MinerLease]] = [
    Transition((PROBING, WORKING), FINISHING,
               "it is told to leave, its probe fails, or a threshold ends the lease",
               lambda s: s.leaving, _finish),
    Transition((PROBING,), WORKING, "a threshold has its probe's bits", lambda s: s.is_held(0)),
    Transition((PROBING,), FINISHING,
               "too many members refuse, or none answers for four task times",
               _is_rejected, _leave_unproven),
    Transition((WORKING,), FINISHING, "no task comes for eight task times, or its rent has stopped",
               _is_forgotten, _leave_forgotten),
    Transition((FINISHING, HANDING_OVER, LINGERING), STOPPED,
               "nobody waits for a result, or a task time has passed",
               _needs_no_handover),
    Transition((FINISHING,), HANDING_OVER, "no task is in hand", lambda s: not s.has_task_in_hand),
    Transition((HANDING_OVER,), LINGERING, "a threshold holds every result",
               lambda s: s.is_held(len(s.log))),
    Transition((LINGERING,), STOPPED, "the poster has had time to collect",
               lambda s: s.is_due(s.since + _POLLS_FOR_THE_POSTER * s.party.poll)),
]
# fmt: on
MINER_LEASE: Machine[MinerLease] = Machine(
    TRANSITIONS,
    requests={
        ASSIGN: _answer_assignment,
        RELEASE: _answer_release,
        Admit: _admit_call,
        Commit: _commit_calls,
        Leave: _leave,
    },
    outcomes={
        Probe: _take_probe,
        Compute: _take_computed,
        StoreResult: _take_stored,
        ACKNOWLEDGE: delivering.take_acknowledgement,
        DELIVER: delivering.take_delivery_report,
        StoreVoucher: delivering.take_stored_voucher,
    },
    duties=[_probe_and_deliver],
)
