"""A node measures and limits a worker's memory from outside, since it does not trust the worker."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil


class MemoryUse(NamedTuple):
    resident: int
    """The process holds these bytes, not counting the libraries that all processes share."""
    mapped: int
    """These bytes count toward its limit, whether or not it has touched them."""


def memory_of(pid: int) -> MemoryUse:
    try:
        used = psutil.Process(pid).memory_info()
    except psutil.NoSuchProcess:
        return MemoryUse(0, 0)
    return MemoryUse(used.rss - getattr(used, "shared", 0), getattr(used, "data", 0))


@contextmanager
def lowered_limit(pid: int, memory: int) -> Iterator[None]:
    """Within the block, hold a process to the limits that a launch with `memory` would set."""
    earlier: dict[int, tuple[int, int]] = {}
    if psutil.LINUX:
        with suppress(ProcessLookupError):
            data, addresses = resource.RLIMIT_DATA, resource.RLIMIT_AS
            limits = {kind: resource.prlimit(pid, kind) for kind in (data, addresses)}
            own, most = limits[data][0], limits[addresses][0]
            if own == resource.RLIM_INFINITY or memory < own:
                earlier[data] = resource.prlimit(pid, data, (memory, limits[data][1]))
            if most != resource.RLIM_INFINITY and memory < own < most:
                lower = most - (own - memory), limits[addresses][1]
                earlier[addresses] = resource.prlimit(pid, addresses, lower)
    try:
        yield
    finally:
        for kind, limit in earlier.items():
            with suppress(ProcessLookupError):
                resource.prlimit(pid, kind, limit)
