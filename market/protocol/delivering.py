"""A miner's dealings with one lease's verifiers: results go out, and vouchers come back."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from market.base.errors import PeerError, TensorbidError
from market.protocol import wire
from market.protocol.arithmetic import INEXACT
from market.protocol.lease import Delivery, Party, Worklog, units_of
from market.protocol.machine import MachineState, Note, Send
from market.protocol.messages import Voucher
from market.protocol.signing import Signed
from market.protocol.spec import Posting
from market.protocol.wire import ACKNOWLEDGE, DELIVER, Acknowledgement, Greeting, Probed, Report

MAX_UNVOUCHED_TASKS = 16
OTHER_BITS = "a verifier computes other bits than this node"
_MAX_LAG = 64
"""Carried states are kept for a member that is at most this many deliveries behind."""


class StoreVoucher(NamedTuple):
    """Work: put a voucher in the books."""

    signer: str
    voucher: Signed[Voucher]


class DropStates(NamedTuple):
    """Action: delete the states that these results carried, which no verifier will ask for."""

    deliveries: tuple[Delivery, ...]


class MemberView(NamedTuple):
    """What a miner knows of one member of the committee."""

    voucher: Signed[Voucher] | None = None
    """The highest running voucher that it has signed."""
    tasks: int = -1
    """How many results it holds, or -1 until it has taken the lease on."""
    passed: int = 0
    memory: int = 0
    """The bytes that it gives a replay."""
    is_in_doubt: bool = True
    """Whether it must be greeted before the next delivery, since it may have lost its books."""
    is_ending: bool = False
    """Whether it has begun to end the lease. Its final voucher may then void any later work."""
    released_at: float = -math.inf
    """When it made the last request for release whose count of results was noted."""
    is_greeted_after_probe: bool = False
    acknowledgement: Acknowledgement | None = None
    """Its answer to a greeting, until this node's probe is there to compare with."""
    objection: str | None = None
    """Why it will not take the lease on."""
    failure: str | None = None
    """Why the last request to it failed."""

    @property
    def vouched(self) -> int:
        return self.voucher.message.earned if self.voucher else 0


@dataclass(kw_only=True)
class Delivering(MachineState):
    party: Party
    posting: Posting
    log: Worklog
    members: Mapping[str, MemberView]
    probed: Probed | None = None
    """What the probe gave on this machine."""
    dropped_states: int = 0

    @property
    def threshold(self) -> int:
        return self.log.lease.terms.threshold

    @property
    def is_vouching(self) -> bool:
        """Whether signed vouchers are near enough that little is lost if no more of them come."""
        wanted = self.log.units - units_of(self.log.deliveries[-MAX_UNVOUCHED_TASKS:])
        backers = (each for each in self.members.values() if each.tasks >= 0 and not each.is_ending)
        return sum(each.vouched >= wanted for each in backers) >= self.threshold

    @property
    def is_unwilling(self) -> bool:
        """Whether too few members are left who could take the lease on."""
        return sum(not each.objection for each in self.members.values()) < self.threshold

    @property
    def trouble(self) -> str:
        """Why the committee is not level with the log, for a person."""
        reasons = (each.objection or each.failure for each in self.members.values())
        return next(filter(None, reasons), "the committee does not answer")

    def is_held(self, tasks: int) -> bool:
        """Return whether a threshold has taken the lease on and holds `tasks` results."""
        return sum([each.tasks >= tasks for each in self.members.values()]) >= self.threshold

    def update(self, member: str, **changes: Any) -> None:
        self.members = {**self.members, member: self.members[member]._replace(**changes)}


def keep_level(state: Delivering) -> None:
    """Deliver each member's next result, and keep greeting it while there is none.

    It may owe a voucher. Or it may have lost its books, and must learn that before it closes the
    lease.
    """
    log = state.log
    for address, member in state.members.items():
        if member.objection or not state.is_free(address):
            continue
        if member.acknowledgement:
            if state.probed or log:
                _compare_probes(state, address, member.acknowledgement)
        elif not member.is_in_doubt and member.tasks < len(log):
            delivery = log.deliveries[member.tasks]
            state.start(Send(address, DELIVER, delivery, log.spec.task_seconds), address)
        elif member.is_in_doubt or state.is_free((ACKNOWLEDGE, address)):
            greeting = Greeting(lease=log.lease.id, posting=state.posting, voucher=member.voucher)
            # Only a probe takes long. A restored member waits just four task times for its voucher.
            seconds = log.spec.task_seconds if member.voucher else log.spec.quiet_seconds
            state.start(Send(address, ACKNOWLEDGE, greeting, seconds), address)
            if state.probed and not member.is_greeted_after_probe:
                state.update(address, is_greeted_after_probe=True)


def take_acknowledgement(
    state: Delivering, send: Send, answer: Acknowledgement | TensorbidError
) -> None:
    member = state.members[send.to]
    # A member may refuse only because this node cannot serve the probe's inputs yet. And results
    # that are already signed must be delivered, whatever it takes.
    may_object = member.is_greeted_after_probe and member.tasks < 0 and not state.log
    if isinstance(answer, wire.RefusedError) and may_object:
        state.update(send.to, objection=f"a verifier refuses the lease: {answer}")
    elif isinstance(answer, TensorbidError):
        _note_failure(state, send.to, answer)
    elif state.probed or state.log:
        _compare_probes(state, send.to, answer)
    else:
        state.update(send.to, acknowledgement=answer)


def take_delivery_report(state: Delivering, send: Send, answer: Report | TensorbidError) -> None:
    assert isinstance(send.request, Delivery)
    if isinstance(answer, TensorbidError):
        _note_failure(state, send.to, answer)
    elif answer.tasks <= send.request.number:
        _note_failure(state, send.to, PeerError("its count of tasks is wrong"))
    else:
        state.pause((ACKNOWLEDGE, send.to), 0)
        _take_report(state, send.to, answer)


def take_stored_voucher(state: Delivering, work: StoreVoucher, result: object) -> None:
    if isinstance(result, TensorbidError):
        state.do(Note(f"Cannot store a voucher: {result}", logging.WARNING))
        _note_failure(state, work.signer, result)
    else:
        state.update(work.signer, voucher=work.voucher)


def _compare_probes(state: Delivering, address: str, answer: Acknowledgement) -> None:
    """Risk the bond only where the member computes the same bits."""
    is_exact = state.log.lease.bid.arithmetic != INEXACT
    if is_exact and not state.log and answer.probed != state.probed:
        state.update(address, objection=OTHER_BITS)
        return
    if state.members[address].is_in_doubt:
        state.pause((ACKNOWLEDGE, address), 0)
    changes = {"memory": answer.memory, "is_in_doubt": False, "acknowledgement": None}
    _take_report(state, address, answer.report, **changes)


def _take_report(state: Delivering, address: str, report: Report, **changes: Any) -> None:
    log, signed = state.log, report.voucher
    changes["is_ending"] = state.members[address].is_ending or not report.takes_results
    state.update(address, tasks=report.tasks, passed=report.passed, failure=None, **changes)
    state.back_off((ACKNOWLEDGE, address), state.party.poll, log.spec.task_seconds)
    if signed and signed.message.earned > state.members[address].vouched:
        if not signed.is_from(address, log.domain):
            _note_failure(state, address, PeerError(f"the Voucher is not signed by {address}"))
        elif _would_be_paid(signed.message, log):
            state.start(StoreVoucher(address, signed), address)
    near = (each for each in state.members.values() if max(each.tasks, 0) >= len(log) - _MAX_LAG)
    needed = min(report.passed, len(log), *(each.passed for each in near if not each.objection)) - 1
    if needed > state.dropped_states:
        state.do(DropStates(log.deliveries[state.dropped_states : needed]))
        state.dropped_states = needed


def _would_be_paid(voucher: Voucher, log: Worklog) -> bool:
    is_sane = voucher.earned <= voucher.judged <= log.lease.bid.units
    return voucher.lease == log.lease.id and is_sane and not voucher.is_final


def _note_failure(state: Delivering, address: str, error: TensorbidError) -> None:
    state.update(address, failure=str(error), is_in_doubt=True)
    state.pause(address, 2 * state.party.poll)
