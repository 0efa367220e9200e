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
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from market.base.errors import TensorbidError
from node.rig.peers import PATIENCE, RankPeers

DEADLOCK_SECONDS = 60.0
_PAUSE_SECONDS = 0.005


class CollectiveError(TensorbidError, RuntimeError):
    """The ranks disagree about a call, or one of them has gone."""


class Note(NamedTuple):
    common: Mapping[str, object]
    """These values must be the same on all ranks."""
    own: Any = None


@dataclass
class CollectiveCall:
    name: str
    note: Note
    run: Callable[[list[Any]], Any]
    """This is called with every rank's `Note.own`."""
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
        for rank, report in enumerate(reports):
            for name, note in report.notes.items():
                self._notes.setdefault(name, {})[rank] = note
        matched = [name for name, notes in self._notes.items() if len(notes) == len(reports)]
        for name in matched:
            notes = self._notes.pop(name)
            _run(self._calls.pop(name), [notes[rank] for rank in range(len(reports))])
        is_deadlock = all(report.is_stuck for report in reports)
        if not matched and (is_deadlock or any(report.has_given_up for report in reports)):
            waits = "; ".join(f"{name} on ranks {sorted(on)}" for name, on in self._notes.items())
            self._fail_all(f"The ranks wait for different calls: {waits}. All must make each call.")

    def _fail_all(self, reason: str) -> None:
        for call in self._calls.values():
            call.result.set_exception(CollectiveError(reason))
        self._calls.clear()
        self._notes.clear()


def _run(call: CollectiveCall, notes: list[Note]) -> None:
    try:
        _compare(call.name, notes)
        call.result.set_result(call.run([note.own for note in notes]))
    except CollectiveError as error:
        call.result.set_exception(error)
    except Exception as error:  # noqa: BLE001 - the thread that waits for the call raises it
        call.result.set_exception(CollectiveError(f"{call.name} failed: {error}"))


def _compare(name: str, notes: list[Note]) -> None:
    for rank, note in enumerate(notes):
        for key, first in notes[0].common.items():
            if (other := note.common.get(key)) != first:
                raise CollectiveError(
                    f"Mismatched {key} in {name}: rank 0 has {first}, and rank {rank} has {other}."
                )
