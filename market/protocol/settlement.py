"""How a verifier ends a lease with the other members: with a final voucher, or with a slash."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from itertools import accumulate
from typing import NamedTuple

from market.base.errors import PeerError, TensorbidError
from market.protocol import verifier_lease as rules
from market.protocol import wire
from market.protocol.closing import Redeem, Slash
from market.protocol.delivering import StoreVoucher
from market.protocol.lease import Chain, Worklog, agreeing_finals, common_count
from market.protocol.machine import Asked, Machine, Note, Send, Transition
from market.protocol.messages import Verdict, Voucher
from market.protocol.miner_lease import Probe
from market.protocol.proofs import AuditProof, is_full_share, is_valid
from market.protocol.signing import Signed
from market.protocol.verifier_lease import AUDIT, Check, Fault, Judge, KeepResult, VerifierLease
from market.protocol.wire import ACCUSE, EVIDENCE, EXCHANGE, RELEASE, Holdings

_POLLS_BETWEEN_SUBMITTERS = 5
_SUBMIT = "submit"

VerifierPhase = Enum(
    "VerifierPhase",
    "OPEN RELEASING EXCHANGING CATCHING_UP CHECKING HEARING SIGNING REDEEMING ACCUSING SLASHING",
)
OPEN, RELEASING, EXCHANGING, CATCHING_UP, CHECKING, HEARING, *_ = VerifierPhase
*_, SIGNING, REDEEMING, ACCUSING, SLASHING = VerifierPhase
_EXCHANGING = (EXCHANGING, CATCHING_UP, CHECKING, HEARING, SIGNING, REDEEMING)


class FetchEvidence(NamedTuple):
    """Work: validate what a caller shows, and fetch its inputs. Its value is the caller's chain."""

    log: Worklog
    shown: Chain
    seconds: float


class Hear(NamedTuple):
    """Work: replay a caller's chain where it differs from the log. Its value is any `Fault`."""

    log: Worklog
    evidence: Chain


class Prove(NamedTuple):
    """Work: prove this verifier's replays so far. Its value is the `AuditProof`."""

    passed: int


@dataclass(kw_only=True)
class Settlement(VerifierLease):
    phase: VerifierPhase = OPEN
    is_asked_to_end: bool = False
    is_released: bool = False
    """Whether the miner has said that it is done, with all its results here."""
    absorbing: Mapping[str, Holdings] = field(default_factory=dict)
    """Answers whose results are still being taken or judged."""
    shown: Mapping[str, Holdings | None] = field(default_factory=dict)
    """Each member's latest answer, or None if it gave none."""
    finals: Mapping[str, Signed[Voucher]] = field(default_factory=dict)
    """Each member's latest final voucher, this one's included."""
    proofs: Mapping[str, AuditProof] = field(default_factory=dict)
    """The best valid proof of each member, this one included."""
    proved_at: int | None = None
    """How many tasks had passed when this verifier made its own proof."""
    progress_at: float = -math.inf
    """When a member last showed that it had passed more tasks."""
    seconded: frozenset[str] = frozenset()
    caller_evidence: Chain = ()
    verdicts: Mapping[str, Signed[Verdict] | None] = field(default_factory=dict)
    """Each member's answer to the accusation, or None if it is another verdict than ours."""
    unanswered: frozenset[str] = frozenset()
    """The members that have not yet answered the accusation, nor failed to."""
    transaction: Redeem | Slash | None = None

    @property
    def is_proving(self) -> bool:
        return self.log.domain.has_proofs and self.proved_at != self.passed

    @property
    def answers(self) -> list[Holdings]:
        return [holdings for holdings in self.shown.values() if holdings is not None]

    @property
    def final(self) -> Signed[Voucher] | None:
        return self.finals.get(self.party.address)


# The requests that only a lease that is ending gets.


def _answer_finish(state: Settlement, asked: Asked) -> wire.Finishing:
    rules.validate_caller(asked.caller, state.log.lease.terms.poster, state.log.lease.bid.miner)
    state.is_asked_to_end = True
    slash = _slash(state) if state.phase is SLASHING else None
    fraud = slash and wire.Fraud(result=slash.result, verdicts=dict(slash.verdicts))
    return wire.Finishing(final=state.final, fraud=fraud)


def _answer_exchange(state: Settlement, asked: Asked) -> Holdings:
    rules.validate_caller(asked.caller, *state.log.lease.terms.committee)
    if state.unsure_until == math.inf:
        raise PeerError("this verifier has lost its books, and has not heard from the miner")
    return Holdings(
        deliveries=state.log.deliveries,
        passed=state.passed,
        takes_results=state.takes_results,
        final=state.final,
        proofs=tuple(state.proofs.values()),
        is_proving=state.is_proving,
    )


# Releasing the miner.


def _is_over(state: Settlement) -> bool:
    return state.is_asked_to_end or not state.takes_results or state.has_failed or _is_quiet(state)


def _is_quiet(state: Settlement) -> bool:
    quiet_at = max(state.since, state.last_result_at) + state.log.spec.quiet_seconds
    return state.chain.is_past_deadline or state.is_due(quiet_at)


def _ask_for_release(state: Settlement) -> None:
    if state.phase is RELEASING and not state.has_failed and state.is_free(RELEASE):
        request = wire.Release(lease=state.log.lease.id, tasks=len(state.log))
        seconds = state.log.spec.task_seconds / 3  # A lost request is repeated within the wait.
        state.start(Send(state.log.lease.bid.miner, RELEASE, request, seconds), RELEASE)


def _take_release(state: Settlement, _send: Send, answer: object) -> None:
    if isinstance(answer, TensorbidError):
        state.pause(RELEASE, 2 * state.party.poll)
    else:
        state.is_released, state.unsure_until = True, -math.inf


def _has_waited_a_task(state: Settlement) -> bool:
    return state.is_due(state.since + state.log.spec.task_seconds)


def _is_miner_given_up(state: Settlement) -> bool:
    """The miner is asked while results keep coming, and while it may hold a lost voucher."""
    is_silent = _has_waited_a_task(state) and state.last_result_at <= state.since
    is_pointless = state.has_failed and not state.is_running(RELEASE)
    return (is_silent or is_pointless) and state.is_due(state.unsure_until)


def _stop_taking_results(state: Settlement) -> None:
    state.takes_results = False
    state.cancel(RELEASE)


# Exchanging logs with the other members.


def _keep_exchanging(state: Settlement) -> None:
    if state.phase not in _EXCHANGING:
        return
    for member in state.party.verifiers:
        if member in state.absorbing:
            _absorb(state, member)
        elif state.is_free((EXCHANGE, member)):
            introduction = wire.Introduction(lease=state.log.lease.id, posting=state.posting)
            state.start(Send(member, EXCHANGE, introduction), (EXCHANGE, member))


def _take_holdings(state: Settlement, send: Send, answer: Holdings | TensorbidError) -> None:
    if isinstance(answer, Holdings):
        state.absorbing = {**state.absorbing, send.to: answer}
        _absorb(state, send.to)
    else:
        _end_exchange(state, send.to, None)


def _absorb(state: Settlement, member: str) -> None:
    """Take the results that a member has and this verifier lacks, before its word counts."""
    holdings, me = state.absorbing[member], state.party.address
    ours, theirs = state.log.deliveries, holdings.deliveries
    # Each assignment names the result before it, so two logs that end alike are alike.
    last = min(len(ours), len(theirs)) - 1
    if last >= 0 and ours[last].result.message != theirs[last].result.message:
        # The miner signed two histories, and at most one of them can be right.
        if rules.is_judged(state, Judge(member, theirs, member)) and (
            state.judged[member] or rules.is_judged(state, Judge(me, ours, member))
        ):
            _end_exchange(state, member, holdings)
    elif len(theirs) <= len(ours):
        _end_exchange(state, member, holdings)
    elif not state.is_running(KeepResult):
        try:
            rules.keep_result(state, theirs[len(ours)], member)
        except PeerError:
            _end_exchange(state, member, None)


def _end_exchange(state: Settlement, member: str, holdings: Holdings | None) -> None:
    if holdings and holdings.final and holdings.final != state.finals.get(member):
        if holdings.final.is_from(member, state.log.domain):
            state.finals = {**state.finals, member: holdings.final}
        else:
            holdings = None
    if holdings and (before := state.shown.get(member)) and holdings.passed > before.passed:
        state.progress_at = state.agenda.now
    for proof in holdings.proofs if holdings else ():
        _take_proof(state, proof)
    state.absorbing = {other: each for other, each in state.absorbing.items() if other != member}
    state.shown = {**state.shown, member: holdings or state.shown.get(member)}
    state.back_off((EXCHANGE, member), state.party.poll)


def _take_kept(state: Settlement, work: KeepResult, result: object) -> None:
    if isinstance(result, TensorbidError):
        _end_exchange(state, work.source, None)
    else:
        state.log, state.last_result_at = state.log.extended(work.delivery), state.agenda.now


def _take_judgement(state: Settlement, work: Judge, result: Fault | TensorbidError | None) -> None:
    if isinstance(result, TensorbidError):
        _end_exchange(state, work.shown_by, None)
    else:
        state.judged = {**state.judged, work.accuser: result and rules.act_on(state, result)}


def _has_heard_enough(state: Settlement) -> bool:
    """All were asked, and enough answered to have shown every result that a threshold holds."""
    terms = state.log.lease.terms
    needed = len(terms.committee) - terms.threshold
    return len(state.shown) == len(state.party.verifiers) and len(state.answers) >= needed


def _has_every_result(state: Settlement) -> bool:
    """The miner may be working on with the others, and a final voucher cannot be withdrawn."""
    is_taken = any(each.takes_results for each in state.answers)
    return state.is_released or not is_taken or _is_quiet(state)


def _are_checks_over(state: Settlement) -> bool:
    """A member that has not checked every result, or has yet to prove that, would lose its fee."""
    tasks = len(state.log)
    is_checking = any((h.passed < tasks or h.is_proving) and not h.final for h in state.answers)
    spec, last = state.log.spec, max(state.since, state.progress_at)
    give_up = min(last + spec.task_seconds, state.since + spec.quiet_seconds)
    return not is_checking or state.is_due(give_up)


# Proving the replays. Only members whose proofs a threshold holds are paid.


def _keep_proving(state: Settlement) -> None:
    """Prove at once, since a long replay may outlast the others' wait, and again when done."""
    is_checked = state.passed == len(state.log) or state.has_failed
    is_due = state.is_proving and (is_checked or state.proved_at is None)
    if is_due and not state.takes_results and not state.is_running(Prove):
        state.start(Prove(state.passed), Prove)


def _take_own_proof(state: Settlement, work: Prove, proof: AuditProof) -> None:
    state.proved_at = work.passed
    _take_proof(state, proof)


def _take_proof(state: Settlement, proof: AuditProof) -> None:
    """Keep the better of two proofs by an order that every member shares."""
    log, member, tasks = state.log, proof.audit.message.member, proof.tasks

    def rank(tasks: tuple[int, ...]) -> tuple[bool, int, tuple[int, ...]]:
        return is_full_share(tasks, state.passed, log.spec.coverage), len(tasks), tasks

    held = state.proofs.get(member)
    if held and (held.tasks == tasks or rank(held.tasks) > rank(tasks)):
        return
    results = [log.deliveries[number].result.message for number in tasks if number < len(log)]
    if is_valid(proof, results, log.lease, log.spec, log.domain):
        state.proofs = {**state.proofs, member: proof}


def _proved_members(state: Settlement, earned: int) -> int:
    """Return a bit for each member that has replayed its share of the tasks that are paid."""
    log = state.log
    if not (log and log.lease.terms.fee):
        return 0
    sums = accumulate(each.order.task.units for each in log.deliveries)
    tasks, coverage = sum(units <= earned for units in sums), log.spec.coverage
    return sum(
        1 << place
        for place, member in enumerate(log.lease.terms.committee)
        if member in state.proofs and is_full_share(state.proofs[member].tasks, tasks, coverage)
    )


# Hearing a live lease's caller. Replies go straight to the caller, so only it can show that they
# differ from what the committee was given. One that is silent or lies only delays the closing.


def _ask_caller(state: Settlement) -> None:
    log = state.log
    if log.spec.traits.is_live:
        name = wire.LeaseName(lease=log.lease.id)
        state.start(Send(log.lease.terms.poster, EVIDENCE, name, log.spec.quiet_seconds), EVIDENCE)


def _take_evidence(state: Settlement, work: object, result: object) -> None:
    """Take the caller's answer, then its validated chain, and then what the replay found."""
    if isinstance(work, Hear):
        state.caller_evidence = ()
    if isinstance(result, TensorbidError):
        lease = state.log.lease.id
        state.do(Note(f"Lease {lease:.10} closes without its caller's evidence: {result}"))
    elif isinstance(result, wire.Evidence):
        if result.deliveries:
            seconds = state.since + state.log.spec.quiet_seconds - state.agenda.now
            state.start(FetchEvidence(state.log, result.deliveries, max(seconds, 0)), EVIDENCE)
    elif isinstance(result, Fault):
        rules.act_on(state, result)
    elif isinstance(result, tuple):
        state.caller_evidence = result


def _hear_caller(state: Settlement) -> None:
    if state.phase is HEARING and state.caller_evidence and not state.is_running(AUDIT):
        state.start(Hear(state.log, state.caller_evidence), AUDIT)


# Signing and submitting.


def _sign_final(state: Settlement) -> None:
    """Sign whenever the counts change. Any threshold on one count may close the lease.

    A member that is submitting signs too. It may have no gas, and the rest may need its voucher.
    """
    if state.phase is SIGNING:
        _second_stalled_checks(state)
    elif state.phase is not REDEEMING:
        return
    if state.is_behind or state.is_proving or state.is_running(AUDIT) or not state.is_free(Check):
        return
    if (keeping := state.agenda.running.get(KeepResult)) and keeping.asked:
        return  # The miner was not refused this result, so it must be counted.
    earned, judged = final_counts(state)
    lease, proved = state.log.lease.id, _proved_members(state, earned)
    counts = Voucher(lease=lease, earned=earned, judged=judged, is_final=True, proved=proved)
    if not state.final or state.final.message != counts:
        state.vouch(counts)


def final_counts(state: Settlement) -> tuple[int, int]:
    """Return the units that the miner has earned, and those that the fee covers."""
    log, me = state.log, state.party.address
    if state.voucher and log.units < state.vouched:
        return state.vouched, state.voucher.message.judged
    # A count from before a member had all the results says nothing about them.
    finals = (final.message for member, final in state.finals.items() if member != me)
    others = [final.earned for final in finals if final.judged == log.units]
    return common_count(state.earned, others, log.lease.terms), log.units


def _second_stalled_checks(state: Settlement) -> None:
    """Replay the task that a member is stuck on or stopped at, once for each member.

    A cheat sees who asks for its state. It must not be able to stall that one member and close the
    lease with the rest.
    """
    for member, holdings in state.shown.items():
        if holdings and holdings.passed < len(holdings.deliveries) and member not in state.seconded:
            state.seconded |= {member}
            if holdings.passed < len(state.log):
                state.insisted += (holdings.passed,)


def _take_stored_voucher(state: Settlement, work: StoreVoucher, result: object) -> None:
    if isinstance(result, TensorbidError):
        rules.stall(state, result)
    elif work.voucher.message.is_final:
        state.finals = {**state.finals, work.signer: work.voucher}
    elif work.voucher.message.earned > state.vouched:
        state.voucher = work.voucher
        if not state.is_running(AUDIT):
            rules.pass_vouched_tasks(state)


def _can_redeem(state: Settlement) -> bool:
    """Only for a fee, or a stranger could spend the committee's gas on empty leases."""
    if not state.final:
        return False
    has_fee = state.final.message.judged and state.pays_enough
    if not (has_fee or state.party.closing_fee):
        return False
    is_checked = not state.is_behind and not state.is_running(AUDIT)
    return is_checked and state.party.address in _agreed(state)


def _agreed(state: Settlement) -> dict[str, Signed[Voucher]]:
    return agreeing_finals(state.finals, state.log.lease.terms.threshold)


def _take_turn(state: Settlement, transaction: Redeem | Slash | None) -> None:
    """Members take turns to submit, so that only one pays the gas. Those with no fee come last."""
    lease, party = state.log.lease, state.party
    committee = lease.terms.committee
    place = committee.index(party.address)
    turn = (place + int(lease.id, 16)) % len(committee)
    proved = state.final.message.proved if state.final and isinstance(transaction, Redeem) else 0
    if proved and not proved >> place & 1:
        turn += len(committee)
    seconds = _POLLS_BETWEEN_SUBMITTERS * party.poll + 2 * state.chain.block_seconds
    state.transaction = transaction
    state.pause(_SUBMIT, turn * seconds)


def _keep_submitting(state: Settlement) -> None:
    if state.transaction and state.is_free(_SUBMIT):
        state.start(state.transaction, _SUBMIT)


# Slashing.


def _accuse(state: Settlement) -> None:
    assert state.conviction is not None
    lease, number = state.log.lease, state.conviction.bad.number
    text = f"Task {number} of lease {lease.id:.10} by {lease.bid.miner} is false."
    state.do(Note(text, logging.WARNING))
    state.verdicts, state.transaction = {state.party.address: state.conviction.verdict}, None
    state.unanswered = frozenset(state.party.verifiers)
    state.cancel(RELEASE, EVIDENCE, *((EXCHANGE, member) for member in state.party.verifiers))


def _keep_accusing(state: Settlement) -> None:
    if state.phase is not ACCUSING or not state.conviction:
        return
    log, evidence = state.log, state.conviction.evidence
    for member in state.party.verifiers:
        if member not in state.verdicts and state.is_free((ACCUSE, member)):
            request = wire.Accusation(lease=log.lease.id, posting=state.posting, evidence=evidence)
            state.start(Send(member, ACCUSE, request, log.spec.quiet_seconds), (ACCUSE, member))


def _take_verdict(state: Settlement, send: Send, answer: Signed[Verdict] | TensorbidError) -> None:
    assert state.conviction is not None
    state.unanswered -= {send.to}
    if isinstance(answer, TensorbidError) or not answer.is_from(send.to, state.log.domain):
        state.back_off((ACCUSE, send.to), state.party.poll)
    else:
        is_same = answer.message == state.conviction.verdict.message
        state.verdicts = {**state.verdicts, send.to: answer if is_same else None}


def _slash(state: Settlement) -> Slash | None:
    verdicts = {member: verdict for member, verdict in state.verdicts.items() if verdict}
    if not state.conviction or len(verdicts) < state.log.lease.terms.threshold:
        return None
    return Slash(state.conviction.bad.result, verdicts)


def _can_slash(state: Settlement) -> bool:
    """Only the members whose verdicts are shown are paid, so each gets a task time to give one."""
    return bool(_slash(state)) and (not state.unanswered or _has_waited_a_task(state))


# fmt: off
TRANSITIONS: list[Transition[Settlement]] = [
    Transition((OPEN, RELEASING, *_EXCHANGING), ACCUSING, "a replay convicts the miner",
               lambda s: s.conviction, _accuse),
    Transition((OPEN,), RELEASING,
               "a party asks, a check fails, no result comes for four task times, or time is up",
               _is_over),
    Transition((RELEASING,), EXCHANGING, "the miner is done, and all its results are here",
               lambda s: s.is_released, _stop_taking_results),
    Transition((RELEASING,), EXCHANGING,
               "the miner is silent for a task time, and cannot hold a lost voucher",
               _is_miner_given_up, _stop_taking_results),
    Transition((RELEASING,), RELEASING, "results still come, or a voucher may be lost",
               _has_waited_a_task, lambda s: s.cancel(RELEASE)),
    Transition((EXCHANGING,), CATCHING_UP, "enough members have shown logs", _has_heard_enough),
    Transition((CATCHING_UP,), CHECKING, "no member can get more", _has_every_result),
    Transition((CHECKING,), HEARING, "the members' checks are over, or have stalled",
               _are_checks_over, _ask_caller),
    Transition((HEARING,), SIGNING, "any caller's evidence has been judged",
               lambda s: not s.is_running(EVIDENCE) and not s.caller_evidence),
    Transition((SIGNING,), REDEEMING, "a threshold's final vouchers agree with its own",
               _can_redeem, lambda s: _take_turn(s, Redeem(_agreed(s)))),
    Transition((ACCUSING,), SLASHING, "a threshold's verdicts agree, and the rest have had time",
               _can_slash, lambda s: _take_turn(s, _slash(s))),
]
# fmt: on
VERIFIER_LEASE: Machine[Settlement] = Machine(
    TRANSITIONS,
    requests={
        wire.ACKNOWLEDGE: rules.answer_greeting,
        wire.DELIVER: rules.answer_delivery,
        wire.COLLECT: rules.answer_collect,
        wire.REPLAY: rules.answer_replay,
        wire.TRY: rules.answer_try,
        wire.FINISH: _answer_finish,
        EXCHANGE: _answer_exchange,
        ACCUSE: rules.answer_accusation,
    },
    outcomes={
        Probe: rules.take_probe,
        rules.TryTask: rules.take_trial,
        Check: rules.take_check,
        Prove: _take_own_proof,
        KeepResult: _take_kept,
        Judge: _take_judgement,
        StoreVoucher: _take_stored_voucher,
        RELEASE: _take_release,
        EXCHANGE: _take_holdings,
        ACCUSE: _take_verdict,
        **dict.fromkeys((EVIDENCE, FetchEvidence, Hear), _take_evidence),
        **dict.fromkeys((Redeem, Slash), lambda s, *_: s.back_off(_SUBMIT, s.party.poll)),
    },
    duties=[
        _ask_for_release,
        _keep_exchanging,
        _hear_caller,
        _keep_proving,
        _sign_final,
        rules.keep_auditing,
        _keep_accusing,
        _keep_submitting,
    ],
)
