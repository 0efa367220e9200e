"""The matcher pairs the ranks' collective calls by name, where torch pairs them by order.

One thread tells the other ranks what this one has asked for, and runs each call once all have.
Since they also compare notes, a call that differs between ranks is an error and not a crash.
"""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from market.base.errors import TensorbidError
from node.rig.peers import PATIENCE, RankPeers

DEADLOCK_SECONDS = 60.0
JOIN = "join"
"""While a rank has an open call of this name, the other ranks go on without it."""
_PAUSE_SECONDS = 0.005


class CollectiveError(TensorbidError, RuntimeError):
    """The ranks disagree about a call, or one of them has gone."""


class WhenJoined(Enum):
    """This says what becomes of a call that some ranks have not made, because they have joined."""

    FAIL = auto()
    STAND_IN = auto()
    """It runs, and each joined rank takes part through its join's `stand_in`."""
    WAIT = auto()
    """It waits, since the joined ranks will make it too."""


class Note(NamedTuple):
    common: Mapping[str, object]
    """These values must be the same on all ranks."""
    own: Any = None
    when_joined: WhenJoined = WhenJoined.FAIL


@dataclass
class CollectiveCall:
    name: str
    note: Note
    run: Callable[[list[Any]], Any]
    """This is called with the `Note.own` of every rank that made the call."""
    stand_in: Callable[[Any], None] | None = None
    """A join has this. It is called with the first `Note.own` of a call that other ranks made."""
    result: Future[Any] = field(default_factory=Future)
    made_at: float = field(default_factory=time.monotonic)
    awaited_at: float | None = None

    def wait(self) -> Any:
        self.awaited_at = time.monotonic()
        return self.result.result()

    def is_overdue(self) -> bool:
        return self.awaited_at is not None and time.monotonic() > self.awaited_at + DEADLOCK_SECONDS


class _RankReport(NamedTuple):
    notes: dict[str, Note]
    is_stuck: bool
    has_given_up: bool


class Matcher:
    def __init__(self, peers: RankPeers) -> None:
        self._peers, self.group = peers, peers.new_group()
        self._inbox: SimpleQueue[CollectiveCall | None] = SimpleQueue()
        self._calls: dict[str, CollectiveCall] = {}
        self._notes: dict[str, dict[int, Note]] = {}
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="collectives", daemon=True)
        self._thread.start()

    def submit(self, call: CollectiveCall) -> None:
        self._inbox.put(call)

    def close(self, seconds: float) -> bool:
        """Ask the thread to end, and return whether it did. It cannot while it awaits a rank."""
        self._inbox.put(None)
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        while not self._is_closed:
            new = self._take_new()
            try:
                if self._calls and (new or not self._is_closed):
                    self._compare_with_ranks(new)
            except RuntimeError as error:
                self._fail_all(f"Another rank has ended or cannot be reached: {error}")
        self._fail_all("The rank was shut down before the others made this call.")

    def _take_new(self) -> dict[str, Note]:
        """Return the notes of new calls. With no call open, sleep until there is one."""
        new = {}
        with suppress(Empty):
            call = self._inbox.get(timeout=_PAUSE_SECONDS if self._calls else None)
            while call is not None:
                self._calls[call.name], new[call.name] = call, call.note
                call = self._inbox.get_nowait()
            self._is_closed = True
        return new

    def _compare_with_ranks(self, new: dict[str, Note]) -> None:
        calls = self._calls.values()
        waited = time.monotonic() - min(call.made_at for call in calls)
        own = _RankReport(
            new, any(map(CollectiveCall.is_overdue, calls)), waited > PATIENCE.total_seconds()
        )
        reports: list[_RankReport] = self._peers.gather(own, self.group)
        for rank, report in zip(self._peers.ranks, reports, strict=True):
            for name, note in report.notes.items():
                self._notes.setdefault(name, {})[rank] = note
        matched = [name for name in self._notes if self._is_matched(name)]
        # A join ends last, since its ranks may have to stand in for the other calls.
        for name in sorted(matched, key=lambda name: name == JOIN):
            self._run(name, dict(sorted(self._notes.pop(name).items())))
        is_deadlock = all(report.is_stuck for report in reports)
        if not matched and (is_deadlock or any(report.has_given_up for report in reports)):
            waits = "; ".join(f"{name} on ranks {sorted(on)}" for name, on in self._notes.items())
            self._fail_all(f"The ranks wait for different calls: {waits}. All must make each call.")

    def _is_matched(self, name: str) -> bool:
        notes, ranks = self._notes[name], len(self._peers.ranks)
        if any(note.when_joined is WhenJoined.WAIT for note in notes.values()):
            return len(notes) == ranks
        return len(notes.keys() | self._notes.get(JOIN, {}).keys()) == ranks

    def _run(self, name: str, notes: dict[int, Note]) -> None:
        fault = _find_fault(name, notes, self._peers.ranks)
        owns = [note.own for note in notes.values()]
        if (call := self._calls.pop(name, None)) is None:
            if not fault and (stand_in := self._calls[JOIN].stand_in):
                stand_in(owns[0])
        elif fault:
            call.result.set_exception(CollectiveError(fault))
        else:
            try:
                call.result.set_result(call.run(owns))
            except Exception as error:  # noqa: BLE001 - the thread that waits for the call raises it
                call.result.set_exception(CollectiveError(f"{name} failed: {error}"))

    def _fail_all(self, reason: str) -> None:
        for call in self._calls.values():
            call.result.set_exception(CollectiveError(reason))
        self._calls.clear()
        self._notes.clear()


def _find_fault(name: str, notes: dict[int, Note], ranks: list[int]) -> str | None:
    """Return why the call cannot run, or None if it can. Every rank comes to the same answer."""
    first_rank, first = next(iter(notes.items()))
    joined = [rank for rank in ranks if rank not in notes]
    if joined and first.when_joined is WhenJoined.FAIL:
        return f"Ranks {joined} have called join(), and cannot take part in {name}."
    for rank, note in notes.items():
        for key, value in first.common.items():
            if (other := note.common.get(key)) != value:
                return (
                    f"Mismatched {key} in {name}: rank {first_rank} has {value}, "
                    f"and rank {rank} has {other}."
                )
    return None
