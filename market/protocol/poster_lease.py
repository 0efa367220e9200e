"""A poster's side of one lease: it assigns a task, and takes the result from the committee."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, cast

from market.base.blobs import digest_of
from market.base.errors import PeerError, TensorbidError
from market.base.record import Digest
from market.base.text import printable
from market.protocol import wire
from market.protocol.lease import Contribution, Delivery, Order, Party, Worklog
from market.protocol.machine import Asked, Machine, MachineState, Send, Transition
from market.protocol.messages import FRESH_STATE, Assignment, Result
from market.protocol.pacing import SAMPLES
from market.protocol.signing import Signed
from market.protocol.spec import Posting
from market.protocol.task import Task
from market.protocol.wire import ASSIGN, COLLECT, TRY, Report, ResultName

GRACE_SECONDS = 2
"""A poster waits this much longer than a peer, so that the peer's account of a time-out arrives."""
_MOST_SHARDS_ASKING_EARLY = 8
"""Each request that waits at a verifier holds a stream, and only so many are kept open."""

PosterPhase = Enum("PosterPhase", "IDLE ASSIGNING COLLECTING FETCHING FAILED")
IDLE, ASSIGNING, COLLECTING, FETCHING, FAILED = PosterPhase


class Perform(NamedTuple):
    """Request: have a task done, and return its `Contribution` once the output is here."""

    order: Order


class Collect(NamedTuple):
    """Request: return the `Held` result of a live task. `units` run up to and including it."""

    name: ResultName
    units: int


class Extend(NamedTuple):
    """Request: add the result that a live lease's miner has given its caller to the log."""

    delivery: Delivery


class ConfirmRefusal(NamedTuple):
    """Request: return why a threshold of verifiers cannot run a task either, or else ""."""

    order: Order


class Held(NamedTuple):
    result: Signed[Result]
    holders: tuple[str, ...]


class FetchOutput(NamedTuple):
    """Work: get a result's output from the verifiers that hold it."""

    output: Digest
    holders: tuple[str, ...]


class NoteReport(NamedTuple):
    """Action: show the poster how far a verifier is with the lease's first `units`."""

    verifier: str
    report: Report
    units: int


class NoteTraffic(NamedTuple):
    """Action: show the poster how much the miner has downloaded."""

    traffic: wire.Traffic


@dataclass(kw_only=True)
class PosterLease(MachineState):
    party: Party
    posting: Posting
    log: Worklog
    phase: PosterPhase = IDLE
    paces: tuple[float, ...] = ()
    """The seconds that a unit took in its latest tasks."""
    asked: Asked | None = None
    """The request in hand. A lease takes one at a time."""
    collecting: Collect | None = None
    collecting_since: float = 0
    is_early: bool = False
    """Whether the collection began before the miner had answered."""
    answers: Mapping[str, object] = field(default_factory=dict)
    """What each verifier has answered for the request in hand."""
    held: Held | None = None
    error: TensorbidError | None = None

    @property
    def seconds(self) -> int:
        return self.log.spec.task_seconds + GRACE_SECONDS

    @property
    def is_answered(self) -> bool:
        return len(self.answers) == len(self.party.verifiers)

    @property
    def in_hand(self) -> Order:
        assert self.asked is not None
        return cast(Order, self.asked.request.order)

    @property
    def delivery(self) -> Delivery:
        assert self.held is not None
        return Delivery(order=self.in_hand, result=self.held.result)

    def order(self, task: Task, *, is_fresh: bool) -> Order:
        """Sign an order for `task` to be the lease's next, from no state if `is_fresh`."""
        assignment = Assignment(
            lease=self.log.lease.id,
            number=len(self.log),
            previous=self.log.head,
            task=digest_of(task.encode()),
            state=FRESH_STATE if is_fresh else self.log.state,
        )
        return Order(assignment=self.party.sign(assignment), task=task)


def capped(report: Report, tasks: int) -> Report:
    """Return one verifier's report with no count above `tasks`, which others have borne out."""
    counts = {"tasks": min(report.tasks, tasks), "audited": min(report.audited, tasks)}
    return report.model_copy(update=counts)


def _perform(state: PosterLease, asked: Asked) -> None:
    """The transitions do the work. After an error, the lease is of no more use."""
    if state.phase is FAILED:
        raise state.error or PeerError("the lease has failed")
    state.asked = asked


def _assign(state: PosterLease) -> None:
    """The verifiers are asked meanwhile, which saves the round a trip and a half."""
    lease = state.log.lease
    state.start(Send(lease.bid.miner, ASSIGN, state.in_hand, state.seconds), ASSIGN)
    state.held = None
    # Until the first result, a verifier may not know of the lease.
    if state.log and lease.terms.shards <= _MOST_SHARDS_ASKING_EARLY:
        _collect_next(state)
        state.is_early = True


def _take_assigned(state: PosterLease, _send: Send, answer: wire.Traffic | TensorbidError) -> None:
    if isinstance(answer, TensorbidError):
        state.error = answer
    else:
        state.do(NoteTraffic(answer))


def _collect_next(state: PosterLease) -> None:
    """A first task is always replayed, and waiting for that keeps crude cheats out."""
    log = state.log
    passed = not log and log.spec.traits.awaits_first_audit
    name = ResultName(lease=log.lease.id, number=len(log), passed=passed)
    _start_collecting(state, Collect(name, log.units + state.in_hand.task.units))


def _start_collecting(state: PosterLease, collect: Collect) -> None:
    state.collecting, state.collecting_since = collect, state.agenda.now
    state.answers, state.held, state.is_early = {}, None, False


def _keep_collecting(state: PosterLease) -> None:
    if state.collecting:
        for verifier in state.party.verifiers:
            if verifier not in state.answers and state.is_free(verifier):
                state.start(Send(verifier, COLLECT, state.collecting.name, state.seconds), verifier)


def _take_collected(
    state: PosterLease, send: Send, answer: wire.Collected | TensorbidError
) -> None:
    """Only a result that a threshold holds is used, so what is used is what is audited."""
    assert state.collecting is not None
    if isinstance(answer, TensorbidError):
        is_late = state.agenda.now > state.collecting_since + state.seconds
        if is_late or isinstance(answer, wire.RefusedError):
            state.answers = {**state.answers, send.to: answer}
        else:
            # A verifier that is restarting is not the miner's fault.
            state.pause(send.to, state.party.poll)
        return
    name, units = state.collecting
    state.do(NoteReport(send.to, capped(answer.report, name.number + 1), units))
    state.answers = {**state.answers, send.to: answer.result}
    holders = tuple(member for member, each in state.answers.items() if each == answer.result)
    if len(holders) >= state.log.lease.terms.threshold:
        state.held = Held(answer.result, holders)
        _stop_collecting(state)


def _stop_collecting(state: PosterLease) -> None:
    state.collecting = None
    state.cancel(*state.party.verifiers)


def _collection_error(state: PosterLease) -> TensorbidError:
    errors = (each for each in state.answers.values() if isinstance(each, TensorbidError))
    return next(errors, PeerError("it gave the verifiers different results"))


def _settle_collection(state: PosterLease) -> None:
    """Ask again if an early collection has failed, since the miner was not done then."""
    if state.phase is COLLECTING and not state.held:
        if not state.collecting or (state.is_answered and state.is_early):
            _collect_next(state)
        elif state.is_answered:
            state.error = _collection_error(state)


def _fetch(state: PosterLease) -> None:
    assert state.asked is not None
    assert state.held is not None
    try:
        state.log.validate_delivery(state.delivery)
    except PeerError as error:
        state.error = error
        return
    if state.log:  # The first task also waits for the probe and its audit.
        pace = (state.agenda.now - state.asked.at) / state.in_hand.task.units
        state.paces = (*state.paces, pace)[-SAMPLES:]
    state.start(FetchOutput(state.held.result.message.output, state.held.holders), FetchOutput)


def _take_fetched(state: PosterLease, _work: FetchOutput, result: object) -> None:
    if isinstance(result, TensorbidError):
        state.error = result


def _contribute(state: PosterLease) -> None:
    assert state.asked is not None
    state.log = state.log.extended(delivery := state.delivery)
    state.reply(state.asked, Contribution(delivery=delivery, units=state.log.units))
    state.asked = None


def _fail(state: PosterLease) -> None:
    _stop_collecting(state)
    state.cancel(ASSIGN)


def _collect(state: PosterLease, asked: Asked) -> Held | None:
    if state.asked is not asked:
        state.asked = asked
        _start_collecting(state, asked.request)
    if not state.held and state.is_answered:
        _stop_collecting(state)
        raise _collection_error(state)
    return state.held


def _extend(state: PosterLease, asked: Asked) -> bool:
    state.log = state.log.extended(asked.request.delivery)
    return True


def _confirm_refusal(state: PosterLease, asked: Asked) -> str | None:
    """A task that starts from a carried state is not confirmed, since that may be forged.

    A live call is the exception: it has no other start, and forging its state puts the bond at
    risk.
    """
    log, order = state.log, asked.request.order
    if order.assignment.message.state != FRESH_STATE and not log.spec.traits.is_live:
        return ""
    if state.asked is not asked:
        state.asked, state.answers = asked, {}
        refusal = wire.Refusal(lease=log.lease.id, posting=state.posting, order=order)
        for verifier in state.party.verifiers:
            state.start(Send(verifier, TRY, refusal, log.spec.quiet_seconds), (TRY, verifier))
    if not state.is_answered:
        return None
    trials = (each for each in state.answers.values() if isinstance(each, wire.Trial))
    reasons = Counter(trial.reason for trial in trials if trial.reason)
    is_confirmed = reasons.total() >= log.lease.terms.threshold
    return printable(reasons.most_common()[0][0]) if is_confirmed else ""


def _take_trial(state: PosterLease, send: Send, answer: wire.Trial | TensorbidError) -> None:
    state.answers = {**state.answers, send.to: answer}


# fmt: off
TRANSITIONS: list[Transition[PosterLease]] = [
    Transition((ASSIGNING, COLLECTING, FETCHING), FAILED,
               "the miner refuses or is late, or no threshold gives one result and its output",
               lambda s: s.error, _fail),
    Transition((IDLE,), ASSIGNING, "it has a task",
               lambda s: s.asked and isinstance(s.asked.request, Perform), _assign),
    Transition((ASSIGNING,), COLLECTING, "the miner has delivered",
               lambda s: not s.is_running(ASSIGN)),
    Transition((COLLECTING,), FETCHING, "a threshold holds a result", lambda s: s.held, _fetch),
    Transition((FETCHING,), IDLE, "the output is here",
               lambda s: not s.is_running(FetchOutput), _contribute),
]
# fmt: on
POSTER_LEASE: Machine[PosterLease] = Machine(
    TRANSITIONS,
    requests={
        Perform: _perform,
        Collect: _collect,
        Extend: _extend,
        ConfirmRefusal: _confirm_refusal,
    },
    outcomes={
        ASSIGN: _take_assigned,
        COLLECT: _take_collected,
        FetchOutput: _take_fetched,
        TRY: _take_trial,
    },
    duties=[_settle_collection, _keep_collecting],
)
