"""A verifier's side of one open lease: which results it takes, checks and vouches for.

The replays themselves are the auditor's, and `settlement.py` says how the lease ends.
"""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from market.base.errors import OutOfMemoryError, PeerError, TensorbidError
from market.base.record import Digest
from market.protocol.arithmetic import INEXACT
from market.protocol.delivering import StoreVoucher
from market.protocol.lease import Chain, Delivery, Lease, Order, Party, Worklog, units_of
from market.protocol.machine import Asked, MachineState, Note
from market.protocol.messages import FRESH_STATE, Result, Verdict, Voucher
from market.protocol.miner_lease import Probe
from market.protocol.runs import MAX_REJECTIONS
from market.protocol.signing import Signed
from market.protocol.spec import Posting
from market.protocol.wire import Acknowledgement, Collected, Done, Probed, Report, Trial

AUDIT = "audit"
"""The key of the auditor's work, and of storing the vouchers that follow from it."""


_FREE_REPLAYS = 3
_TASKS_FOR_A_FREE_REPLAY = 20
"""A poster may ask for a few replays, and for one more in so many tasks that carry no state.

Any other replay goes back to a state that the verifier computed, so the fee cannot pay for many.
"""


class Fault(NamedTuple):
    """What the auditor finds: the first task of a chain that does not replay true."""

    number: int
    replayed: Result | None
    """What two replays gave. If it is None the task goes unpaid, and nobody is convicted."""
    evidence: Chain = ()
    """The chain that it is in, if that is not this verifier's own log."""


class Conviction(NamedTuple):
    evidence: Chain
    """All of the lease's deliveries. The verdict's counts follow from them, so members agree."""
    bad: Delivery
    verdict: Signed[Verdict]


class KeepResult(NamedTuple):
    """Work: fetch a result's output from `source` within `seconds`, and put it in the books."""

    delivery: Delivery
    source: str
    seconds: float


class Check(NamedTuple):
    """Work: screen a task, and replay it if it is odd or sampled. Its value is any `Fault`."""

    log: Worklog
    number: int
    is_insisted: bool = False
    """Whether to replay it whatever the sample, unless that has been done."""
    is_suspect: bool = False
    """Whether its output looks odd to the poster, so that its miner's state is not believed."""


class Judge(NamedTuple):
    """Work: validate a chain, and replay it from its start. Its value is any `Fault`."""

    accuser: str
    evidence: Chain
    shown_by: str


class TryTask(NamedTuple):
    """Work: run a task that its miner refused. Its value is why it cannot be run, or None."""

    order: Order


@dataclass(kw_only=True)
class VerifierLease(MachineState):
    party: Party
    posting: Posting
    log: Worklog
    pays_enough: bool
    """Whether the job's fee is the network's."""
    memory: int
    """The bytes that this verifier gives a replay."""
    voucher: Signed[Voucher] | None
    """The highest running voucher that it has signed."""
    unsure_until: float
    """Until this time, the miner may hold vouchers that the books have lost."""
    takes_results: bool
    """Whether the miner may add results. A final voucher would void their pay."""
    last_result_at: float = -math.inf
    probed: Probed | None = None
    passed: int = 0
    """How many of the lease's first tasks have no check pending or failed."""
    earned: int = 0
    """The units of those tasks."""
    insisted: tuple[int, ...] = ()
    """Tasks to replay although the sample did not choose them."""
    requested: frozenset[int] = frozenset()
    """The tasks that the poster has asked it to replay."""
    stalled_since: float | None = None
    is_stopped: bool = False
    """Whether a task could be neither passed nor convicted, so that nothing from it on is paid."""
    conviction: Conviction | None = None
    judged: Mapping[str, Conviction | None] = field(default_factory=dict)
    """What came of each member's evidence. A look-back is dear, so each may ask for one."""
    tried: Mapping[Digest, str | None] = field(default_factory=dict)

    @property
    def has_failed(self) -> bool:
        return self.is_stopped or self.conviction is not None

    @property
    def is_behind(self) -> bool:
        return (self.passed < len(self.log) or bool(self.insisted)) and not self.has_failed

    @property
    def vouched(self) -> int:
        return self.voucher.message.earned if self.voucher else 0

    @property
    def report(self) -> Report:
        tasks, is_open = len(self.log), self.takes_results
        return Report(tasks=tasks, passed=self.passed, voucher=self.voucher, takes_results=is_open)

    def vouch(self, counts: Voucher) -> None:
        """Sign a voucher. Nobody is shown it until it is in the books."""
        self.start(StoreVoucher(self.party.address, self.party.sign(counts)), AUDIT)


@dataclass
class Recollection:
    """Which leases a verifier's books may have forgotten, as far as one process can tell."""

    first_block: float = math.inf
    """The chain's last block at the start. Leases up to it began before this process did."""
    held: set[Digest] = field(default_factory=set)
    """Open leases that have been taken up. One is taken up again only after an error."""
    blank_jobs: set[Digest] = field(default_factory=set)
    """Jobs with a lease of either kind, of which the books knew nothing."""

    def note_unknown_job(self, job: Digest, open_leases: Iterable[Lease]) -> None:
        if any(lease.bid.job == job and self._may_have_forgotten(lease) for lease in open_leases):
            self.blank_jobs.add(job)

    def take_up(self, lease: Lease, posting: Posting, now: float) -> float:
        """Return until when the lease's miner is waited for before the books are believed.

        Nothing shows that books come from a backup, so after any start the miner gets time to say
        so. With no books at all, only the miner can tell what was vouched for.
        """
        is_old = self._may_have_forgotten(lease)
        self.held.add(lease.id)
        if not is_old:
            return -math.inf
        return math.inf if lease.bid.job in self.blank_jobs else now + posting.spec.quiet_seconds

    def _may_have_forgotten(self, lease: Lease) -> bool:
        return lease.block <= self.first_block or lease.id in self.held


def validate_caller(caller: str, *allowed: str) -> None:
    if caller not in allowed:
        raise PeerError(f"{caller} may not ask that about this lease")


def answer_greeting(state: VerifierLease, asked: Asked) -> Acknowledgement | None:
    """Stand by any voucher that this verifier signed and has since lost."""
    _validate_miner(state, asked.caller)
    shown: Signed[Voucher] | None = asked.request.voucher
    if shown and shown != state.voucher:
        counts = shown.signed_by(state.party.address, state.log.domain)
        if counts.lease != state.log.lease.id or counts.is_final:
            raise PeerError("the voucher is not a running one for this lease")
        if counts.earned > state.vouched:
            if not state.is_running(StoreVoucher):
                state.start(StoreVoucher(state.party.address, shown), StoreVoucher, asked)
            return None
    state.unsure_until = -math.inf
    if not shown and not state.probed:
        if not state.is_running(Probe):
            state.start(Probe(), Probe, asked)
        return None
    probed = None if shown else state.probed
    return Acknowledgement(probed=probed, memory=state.memory, report=state.report)


def answer_delivery(state: VerifierLease, asked: Asked) -> Report | None:
    """A result counts once its output is here, where the poster can get it."""
    _validate_miner(state, asked.caller)
    if asked.request.number < len(state.log):
        return state.report
    if not state.is_running(KeepResult):
        if not state.takes_results or state.has_failed:
            raise PeerError("the lease takes no more results")
        keep_result(state, asked.request, asked.caller, asked)
    return None


def keep_result(
    state: VerifierLease, delivery: Delivery, source: str, asked: Asked | None = None
) -> None:
    state.log.validate_delivery(delivery)
    # A cheat could name a blob that its audit needs, and drip it. A retry resumes.
    seconds = state.log.spec.quiet_seconds // 2
    state.start(KeepResult(delivery, source, seconds), KeepResult, asked)


def answer_collect(state: VerifierLease, asked: Asked) -> Collected | None:
    name = asked.request
    if state.has_failed:
        raise PeerError("the lease has failed its audit")
    if name.number < (state.passed if name.passed else len(state.log)):
        return Collected(result=state.log.deliveries[name.number].result, report=state.report)
    if state.is_due(asked.at + state.log.spec.task_seconds):
        raise PeerError("the result has not arrived")
    return None


def answer_replay(state: VerifierLease, asked: Asked) -> Done | None:
    """Replay a task that the poster doubts, and answer once it has passed."""
    validate_caller(asked.caller, state.log.lease.terms.poster)
    number, tasks = asked.request.number, len(state.log)
    if state.has_failed:
        raise PeerError("the lease has failed its audit")
    if number < tasks and number not in state.requested:
        is_cheap = state.log.deliveries[number].order.assignment.message.state == FRESH_STATE
        if not is_cheap and state.log.lease.bid.arithmetic == INEXACT:
            # A verifier cannot make that state again, and waiting for it would stop the lease.
            raise PeerError("an inexact miner keeps no state from before a vouched task")
        allowed = _FREE_REPLAYS + is_cheap * tasks // _TASKS_FOR_A_FREE_REPLAY
        if len(state.requested) >= allowed or not (state.takes_results and state.pays_enough):
            raise PeerError("this verifier makes no more replays on request for this lease")
        state.requested |= {number}
        state.insisted += (number,)
    if number < state.passed and number not in state.insisted:
        return Done()
    if state.is_due(asked.at + state.log.spec.quiet_seconds):
        raise PeerError("the task has not been replayed yet")
    return None


def answer_try(state: VerifierLease, asked: Asked) -> Trial | None:
    """Say why a task that its miner refused cannot be run here either, if it cannot.

    Nobody pays for the run, so each lease gets one. A live lease goes on after a bad call, so it
    gets as many as its miner allows, for as long as they are indeed bad.
    """
    validate_caller(asked.caller, state.log.lease.terms.poster)
    order: Order = asked.request.order
    assignment, tried = order.assignment.message, state.tried
    if state.is_running(TryTask):
        return None
    if assignment.task in tried:
        return Trial(reason=tried[assignment.task])
    state.log.validate_order(order)
    if state.log.spec.traits.is_live:
        may_try = len(tried) < MAX_REJECTIONS and all(tried.values())
    else:
        may_try = not tried and assignment.state == FRESH_STATE
    if not (may_try and state.pays_enough):
        raise PeerError("a verifier tries one task of a paying lease, from no state")
    state.tried = {**tried, assignment.task: None}
    state.start(TryTask(order), TryTask, asked)
    return None


def answer_accusation(state: VerifierLease, asked: Asked) -> Signed[Verdict] | None:
    validate_caller(asked.caller, *state.log.lease.terms.committee)
    if not is_judged(state, Judge(asked.caller, asked.request.evidence, asked.caller), asked):
        return None
    if conviction := state.judged[asked.caller]:
        return conviction.verdict
    raise PeerError("this verifier's replay agrees with the miner")


def is_judged(state: VerifierLease, work: Judge, asked: Asked | None = None) -> bool:
    """Return whether `judged` has the accuser's case. If not, start on it when that is possible."""
    if work.accuser not in state.judged and not state.is_running(AUDIT):
        if state.conviction and state.conviction.evidence == work.evidence:
            state.judged = {**state.judged, work.accuser: state.conviction}
        else:
            state.start(work, AUDIT, asked)
    return work.accuser in state.judged


def take_probe(state: VerifierLease, _work: Probe, probed: Probed) -> None:
    state.probed = probed


def take_trial(state: VerifierLease, work: TryTask, reason: str | None) -> None:
    state.tried = {**state.tried, work.order.assignment.message.task: reason}


def keep_auditing(state: VerifierLease) -> None:
    log = state.log
    if not state.is_behind or state.is_running(AUDIT) or not state.is_free(Check):
        return
    if state.insisted and (number := state.insisted[0]) < state.passed:
        is_suspect = number in state.requested
        state.start(Check(log, number, is_insisted=True, is_suspect=is_suspect), AUDIT)
    elif not pass_vouched_tasks(state):
        state.start(Check(log, state.passed), AUDIT)


def pass_vouched_tasks(state: VerifierLease) -> bool:
    """Pass the next tasks that the running voucher covers, and return whether there were any."""
    before, deliveries = state.passed, state.log.deliveries
    while state.passed < len(deliveries) and not state.has_failed:
        earned = state.earned + deliveries[state.passed].order.task.units
        if earned > state.vouched:
            break
        state.passed, state.earned, state.stalled_since = state.passed + 1, earned, None
    return state.passed > before


def take_check(state: VerifierLease, work: Check, result: Fault | TensorbidError | None) -> None:
    if isinstance(result, TensorbidError):
        stall(state, result)
        return
    state.pause(Check, 0)
    if result:
        act_on(state, result)
    elif work.is_insisted:
        state.insisted, state.stalled_since = state.insisted[1:], None
    else:
        earned = state.earned + state.log.deliveries[work.number].order.task.units
        if earned > state.vouched and not state.has_failed:
            lease = state.log.lease.id
            state.vouch(Voucher(lease=lease, earned=earned, judged=earned, is_final=False))


def stall(state: VerifierLease, error: TensorbidError) -> None:
    """Inputs that nobody serves are the miner's loss in the end. A verifier's faults never are."""
    if state.stalled_since is None:
        state.stalled_since = state.agenda.now
        state.do(Note(f"Cannot check lease {state.log.lease.id:.10} yet: {error}", logging.WARNING))
        if isinstance(error, OutOfMemoryError):
            state.do(Note("Raise limits.memory, or its miner will go unpaid.", logging.WARNING))
    is_overdue = state.agenda.now - state.stalled_since > state.log.spec.quiet_seconds
    if is_overdue and isinstance(error, PeerError):
        state.is_stopped = True
    else:
        state.back_off(Check, 4 * state.party.poll)


def act_on(state: VerifierLease, fault: Fault) -> Conviction | None:
    """Convict the miner of a false result, or withhold pay from a task that cannot be judged."""
    evidence = fault.evidence or state.log.deliveries
    earned = units_of(evidence[: fault.number])
    if fault.replayed is None:
        state.is_stopped, state.passed, state.earned = True, fault.number, earned
        return None
    verdict = Verdict(**dict(fault.replayed), earned=earned, judged=units_of(evidence))
    conviction = Conviction(evidence, evidence[fault.number], state.party.sign(verdict))
    state.conviction = state.conviction or conviction
    return conviction


def _validate_miner(state: VerifierLease, caller: str) -> None:
    if caller != state.log.lease.bid.miner:
        raise PeerError("the lease is another miner's")
    if not state.pays_enough:
        raise PeerError("the job's fee is below the network's")
