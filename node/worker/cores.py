"""A node's cores go to the calls that are under way, in equal shares."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

from node.system.cores import count_cores

Share = Callable[[], int]
"""Such a function returns how many threads a call may use at present."""

_MEMORY_SECONDS = 0.2
"""The load of other programs is averaged over about this much of the node's own computing."""
_STALE_SECONDS = 5


class Cores:
    """This shares a fixed number of cores among calls, however busy the machine is."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._calls: list[int] = []
        """This has the id of each call's process."""

    @contextmanager
    def sharing(self, process: int) -> Iterator[Share]:
        """Count a call as under way. Its share changes as other calls begin and end."""

        def share() -> int:
            each, spare = divmod(self._free(), len(self._calls))
            return max(1, each + (self._calls.index(process) < spare))

        self._set_calls([*self._calls, process])
        try:
            yield share
        finally:
            self._set_calls([each for each in self._calls if each != process])

    def _free(self) -> int:
        return self.count

    def _set_calls(self, calls: list[int]) -> None:
        self._calls = calls


class SpareCores(Cores):
    """These are the machine's cores, less those that other programs keep busy during calls.

    Threads that must take turns on a core wait for each other, and are slower than one thread.
    """

    def __init__(self) -> None:
        super().__init__(count_cores())
        self._processors = psutil.cpu_count() or self.count
        self._load = 0.0
        self._read_at, self._spent = -math.inf, 0.0

    def _free(self) -> int:
        if time.monotonic() > self._read_at + _MEMORY_SECONDS / 4:
            self._measure()
        return max(1, min(self.count, round(self._processors - self._load)))

    def _set_calls(self, calls: list[int]) -> None:
        if self._calls:
            self._measure()
        elif time.monotonic() > self._read_at + _STALE_SECONDS:
            self._load = 0
        self._calls = calls
        if calls:
            self._read_at, self._spent = time.monotonic(), _spent_outside(calls)

    def _measure(self) -> None:
        now, spent = time.monotonic(), _spent_outside(self._calls)
        if (seconds := now - self._read_at) > 0:
            weight = -math.expm1(-seconds / _MEMORY_SECONDS)
            load = self._load + weight * ((spent - self._spent) / seconds - self._load)
            self._load = min(max(load, 0), self._processors)
        self._read_at, self._spent = now, spent


def _spent_outside(processes: list[int]) -> float:
    """Return the seconds that the machine's processors have worked for all but these processes."""
    machine = psutil.cpu_times()
    # Programs of low priority are left out, since they give way.
    spent = machine.user + machine.system
    for process in processes:
        with suppress(psutil.Error):
            own = psutil.Process(process).cpu_times()
            spent -= own.user + own.system
    return spent
