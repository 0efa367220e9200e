"""What the state machines share: their events, their actions, and the function that steps them.

`Machine.step` is pure. It copies the state and lets the rules change the copy, so every field of a
state must hold a value that is replaced and never changed in place. A driver carries out the
actions, reports each one's `Outcome`, and sends a `Tick` at the state's `wake_at`.
"""

import logging
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Generic, NamedTuple, TypeVar

from market.base.errors import PeerError, TensorbidError
from market.base.record import Record
from market.protocol.wire import CALL_SECONDS, Method

MAX_WAITING = 32
"""A peer may have this many requests waiting at one machine. Past that, its oldest is refused."""
_LONGEST_BACKOFF = 30
"""A pause between tries grows by half each time, to this many times the first."""


class Tick:
    """Event: nothing has happened but the passing of time."""


class ChainView(NamedTuple):
    """Event: what the node now sees of the chain."""

    is_past_deadline: bool = False
    is_readable: bool = True
    block_seconds: float = 0


@dataclass(eq=False)
class Asked:
    """Event: a request, which gets exactly one `Reply`. One with no method is the node's own."""

    request: Any
    at: float
    caller: str = ""
    method: Method[Any, Any] | None = None


@dataclass(eq=False)
class Start:
    """Action: begin some slow work. Only one piece of work runs under each key."""

    work: Any
    key: Hashable
    asked: Asked | None = None
    """The request that fails if the work does."""


class Outcome(NamedTuple):
    """Event: work has ended with a value or a `TensorbidError`, or has been cancelled."""

    start: Start
    result: Any


class Cancel(NamedTuple):
    """Action: stop some work. Its key is free again once its outcome has been reported."""

    start: Start


class Reply(NamedTuple):
    """Action: answer a request with a value, or refuse it with a `TensorbidError`."""

    asked: Asked
    result: Any


class Note(NamedTuple):
    """Action: write a line in the node's log."""

    text: str
    level: int = logging.INFO


class Send(NamedTuple):
    """Work: make a request of a peer. Its value is the peer's answer."""

    to: str
    method: Method[Any, Any]
    request: Record
    seconds: float = CALL_SECONDS


@dataclass(slots=True)
class Agenda:
    """What a machine has begun and not finished. Each step works on a copy of its own."""

    now: float = 0
    requests: list[Asked] = field(default_factory=list)
    running: dict[Hashable, Start | None] = field(default_factory=dict)
    """Work that has been cancelled is None here."""
    pauses: dict[Hashable, tuple[float, float]] = field(default_factory=dict)
    """When each key may be used again, and how long its latest pause was."""
    wake_at: float = math.inf
    actions: list[Any] = field(default_factory=list)


@dataclass(kw_only=True)
class MachineState:
    phase: Enum
    since: float = 0
    """When the phase began."""
    chain: ChainView = field(default_factory=ChainView)
    agenda: Agenda = field(default_factory=Agenda)

    def is_due(self, time: float) -> bool:
        """Return whether `time` has come. If it has not, the machine is woken then."""
        agenda = self.agenda
        if agenda.now < time < agenda.wake_at:
            agenda.wake_at = time
        return agenda.now >= time

    def is_running(self, key: Hashable) -> bool:
        return key in self.agenda.running

    def is_free(self, key: Hashable) -> bool:
        """Return whether nothing runs under `key`, and any pause that it was given is over."""
        agenda = self.agenda
        return key not in agenda.running and (
            key not in agenda.pauses or self.is_due(agenda.pauses[key][0])
        )

    def do(self, action: object) -> None:
        self.agenda.actions.append(action)

    def reply(self, asked: Asked, result: object) -> None:
        if asked in self.agenda.requests:
            self.agenda.requests.remove(asked)
            self.do(Reply(asked, result))

    def start(self, work: object, key: Hashable, asked: Asked | None = None) -> None:
        start = self.agenda.running[key] = Start(work, key, asked)
        self.do(start)

    def cancel(self, *keys: Hashable) -> None:
        for key in keys:
            if start := self.agenda.running.get(key):
                self.agenda.running[key] = None
                self.do(Cancel(start))

    def pause(self, key: Hashable, seconds: float) -> None:
        self.agenda.pauses[key] = self.agenda.now + seconds, 0

    def back_off(self, key: Hashable, first: float, most: float = math.inf) -> None:
        """Pause `key` for longer than the last time, unless `pause` has been called since."""
        last = self.agenda.pauses.get(key, (0, 0))[1]
        seconds = min(max(first, 1.5 * last), _LONGEST_BACKOFF * first, most)
        self.agenda.pauses[key] = self.agenda.now + seconds, seconds


S = TypeVar("S", bound=MachineState)


@dataclass(frozen=True)
class Transition(Generic[S]):
    """A machine in one of `sources` moves to `target` once `when` holds. It is also an action."""

    sources: tuple[Enum, ...]
    target: Enum
    reason: str
    when: Callable[[S], object]
    then: Callable[[S], None] | None = None


@dataclass(frozen=True, eq=False)
class Machine(Generic[S]):
    transitions: Sequence[Transition[S]]
    """The first of these that applies is taken."""
    requests: Mapping[object, Callable[[S, Asked], object]]
    """Each method, and each type of the node's own requests, has a rule. It is tried after every
    event, until it returns an answer or raises."""
    outcomes: Mapping[object, Callable[[S, Any, Any], None]]
    """Each method that is sent, and each other type of work, may have a rule for its result."""
    duties: Sequence[Callable[[S], None]]
    """These start whatever work is due."""

    def step(self, state: S, event: object, now: float) -> tuple[S, list[Any]]:
        """Return the state after `event`, and the actions to take. `state` is left as it was."""
        new, old = object.__new__(type(state)), state.agenda
        vars(new).update(vars(state))
        new.agenda = Agenda(now, old.requests.copy(), old.running.copy(), old.pauses.copy())
        if isinstance(event, Outcome):
            self._conclude(new, *event)
        elif isinstance(event, Asked):
            earlier = [each for each in old.requests if each.caller == event.caller]
            if event.method and len(earlier) >= MAX_WAITING:
                new.reply(earlier[0], PeerError("too many requests wait on this lease"))
            new.agenda.requests.append(event)
        elif isinstance(event, ChainView):
            new.chain = event
        before = None
        while vars(new) != before:
            before = vars(new).copy()
            self._apply_rules(new)
        return new, new.agenda.actions

    def _conclude(self, state: S, start: Start, result: object) -> None:
        work = start.work
        if state.agenda.running.pop(start.key) is None:
            return
        if start.asked and isinstance(result, TensorbidError):
            state.reply(start.asked, result)
        elif rule := self.outcomes.get(work.method if isinstance(work, Send) else type(work)):
            rule(state, work, result)

    def _apply_rules(self, state: S) -> None:
        for asked in state.agenda.requests.copy():
            try:
                result = self.requests[asked.method or type(asked.request)](state, asked)
            except TensorbidError as error:
                result = error
            if result is not None:
                state.reply(asked, result)
        for transition in self.transitions:
            if state.phase in transition.sources and transition.when(state):
                state.phase, state.since = transition.target, state.agenda.now
                state.do(transition)
                if transition.then:
                    transition.then(state)
                return
        for duty in self.duties:
            duty(state)
