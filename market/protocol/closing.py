"""How a poster or a miner gets a lease closed, and secures its pay if the committee does not."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from market.base.errors import TensorbidError
from market.protocol.lease import Lease, Party, agreeing_finals
from market.protocol.machine import Asked, Machine, MachineState, Send, Transition
from market.protocol.messages import Result, Verdict, Voucher
from market.protocol.signing import Signed
from market.protocol.spec import Posting
from market.protocol.wire import FINISH, Finishing, Fraud, Introduction

_POLLS_BETWEEN_ASKS = 5
_TURNS_BEFORE_SUBMITTING = 12
"""By then every member of a committee has had its turn to submit."""

ClosingPhase = Enum("ClosingPhase", "WAITING ASKING SUBMITTING PAUSING")
WAITING, ASKING, SUBMITTING, PAUSING = ClosingPhase


class End(NamedTuple):
    """Request: have the committee end the lease."""

    posting: Posting


class Redeem(NamedTuple):
    """Work: submit final vouchers that agree, which closes the lease."""

    finals: Mapping[str, Signed[Voucher]]


class Slash(NamedTuple):
    """Work: submit a false result with a threshold of verdicts, which closes the lease."""

    result: Signed[Result]
    verdicts: Mapping[str, Signed[Verdict]]


class Secure:
    """Work: redeem this node's running vouchers, and expire the lease after its claim window."""


@dataclass(kw_only=True)
class Closing(MachineState):
    party: Party
    lease: Lease
    phase: ClosingPhase = WAITING
    introduction: Introduction | None = None
    finals: Mapping[str, Signed[Voucher]] = field(default_factory=dict)
    slash: Slash | None = None
    """A slash that a member has shown, and may lack the gas to submit."""
    submit_at: float | None = None
    """Once this node has the means to close the lease, its own turn comes at this time."""

    @property
    def interval(self) -> float:
        return _POLLS_BETWEEN_ASKS * self.party.poll

    @property
    def turn(self) -> float:
        """A member's turn lasts until its transaction can have been mined."""
        return self.interval + 2 * self.chain.block_seconds

    @property
    def agreed(self) -> dict[str, Signed[Voucher]]:
        return agreeing_finals(self.finals, self.lease.terms.threshold)

    @property
    def is_answered(self) -> bool:
        return not any(map(self.is_running, self.party.verifiers))


def _end(state: Closing, asked: Asked) -> bool:
    state.introduction = Introduction(lease=state.lease.id, posting=asked.request.posting)
    return True


def _ask(state: Closing) -> None:
    assert state.introduction is not None
    for verifier in state.party.verifiers:
        state.start(Send(verifier, FINISH, state.introduction), verifier)


def _take_final(state: Closing, send: Send, answer: Finishing | TensorbidError) -> None:
    final, domain = answer.final if isinstance(answer, Finishing) else None, state.party.domain
    if final and final.message.lease == state.lease.id and final.is_from(send.to, domain):
        state.finals = {**state.finals, send.to: final}
    if isinstance(answer, Finishing) and answer.fraud and _convicts(state, answer.fraud):
        state.slash = Slash(answer.fraud.result, answer.fraud.verdicts)
    if state.submit_at is None and (state.slash or state.agreed):
        # No member submits where it would earn nothing.
        has_work = state.slash or any(final.message.judged for final in state.agreed.values())
        turns = _TURNS_BEFORE_SUBMITTING if has_work or state.party.closing_fee else 0
        state.submit_at = state.agenda.now + turns * state.turn


def _convicts(state: Closing, fraud: Fraud) -> bool:
    """Return whether the contract would take this for a slash."""
    lease, domain, result = state.lease, state.party.domain, fraud.result.message
    said = {each.message for each in fraud.verdicts.values()}
    if len(said) != 1 or len(fraud.verdicts) < lease.terms.threshold:
        return False
    (verdict,) = said
    return (
        (lease.id, lease.id, verdict.assignment) == (result.lease, verdict.lease, result.assignment)
        and (verdict.output, verdict.signed_state) != (result.output, result.signed_state)
        and fraud.result.is_from(lease.bid.miner, domain)
        and fraud.verdicts.keys() <= set(lease.terms.committee)
        and all(each.is_from(member, domain) for member, each in fraud.verdicts.items())
    )


def _is_own_turn(state: Closing) -> bool:
    """Go by the clock, since one silent member makes each round of asking long."""
    is_due = state.submit_at is not None and state.agenda.now >= state.submit_at
    return is_due and state.is_answered and bool(state.slash or state.agreed)


def _submit(state: Closing) -> None:
    state.submit_at = state.agenda.now + _TURNS_BEFORE_SUBMITTING * state.turn
    state.start(state.slash or Redeem(state.agreed), Redeem)


def _is_rested(state: Closing) -> bool:
    return state.is_due(state.since + (state.interval if state.submit_at is None else state.turn))


def _secure_if_due(state: Closing) -> None:
    """Past the deadline, or with too few members in reach, nobody else will see to it."""
    is_due = state.chain.is_past_deadline or not state.party.can_close(state.lease)
    if is_due and state.is_free(Secure):
        state.start(Secure(), Secure)


# fmt: off
TRANSITIONS: list[Transition[Closing]] = [
    Transition((WAITING,), ASKING, "it is to end", lambda s: s.introduction, _ask),
    Transition((ASKING,), SUBMITTING, "a threshold agrees, and no member has submitted",
               _is_own_turn, _submit),
    Transition((ASKING,), PAUSING, "all have answered or failed", lambda s: s.is_answered),
    Transition((SUBMITTING,), PAUSING, "it has tried", lambda s: not s.is_running(Redeem)),
    Transition((PAUSING,), ASKING, "the lease is still open", _is_rested, _ask),
]
# fmt: on
CLOSING: Machine[Closing] = Machine(
    TRANSITIONS,
    requests={End: _end},
    outcomes={FINISH: _take_final, Secure: lambda s, *_: s.pause(Secure, s.interval)},
    duties=[_secure_if_due],
)
