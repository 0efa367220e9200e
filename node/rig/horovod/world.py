"""A world holds this process's place among one process set's ranks, and its calls in progress."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist

from node.rig.exchange import unhook_all
from node.rig.fitting import fit_link
from node.rig.matching import CollectiveCall, Matcher, Note
from node.rig.peers import RankPeers, destroy_group
from node.rig.planner import Link

GLOBAL_ID = 0
_CLOSING_SECONDS = 5
_handles = count()

worlds: dict[int, "World"] = {}
"""This holds a world for each process set that includes this process, by the set's id."""
calls: dict[int, CollectiveCall] = {}
"""This holds the calls of all worlds by their handles, until they are synchronized."""


@dataclass(eq=False)
class World:
    ranks: list[int]
    """These are the members' numbers in the global process set."""
    rank: int = 0
    """This is this process's position in `ranks`."""
    peers: RankPeers | None = None
    """This is None when the process is alone, and then it opens no socket."""
    local_rank: int = 0
    local_size: int = 1
    owns_default_group: bool = False
    activity: int = 0
    """This counts the calls and optimiser steps of this rank since the last join."""
    steps: int = 0
    """This counts the optimiser steps that have been announced to joined ranks."""
    _latest: WeakValueDictionary[str, CollectiveCall] = field(default_factory=WeakValueDictionary)
    _unnamed: Counter[str] = field(default_factory=Counter)
    _links: dict[str, Link] = field(default_factory=dict)
    _fitting_group: dist.ProcessGroup | None = None

    def __post_init__(self) -> None:
        self.size = len(self.ranks)
        self._matcher = Matcher(self.peers) if self.peers else None
        self.group = self._matcher.group if self._matcher else None
        if self.group:
            # A rank that went on, and ended, would break the connections that others are making.
            dist.all_reduce(torch.zeros(1, device="cpu"), group=self.group)

    def start(
        self, kind: str, name: str | None, note: Note, run: Callable[[list[Any]], Any]
    ) -> int:
        if name is None:
            self._unnamed[kind] += 1
        key = f"{kind} number {self._unnamed[kind]}" if name is None else f"{kind} {name!r}"
        if (earlier := self._latest.get(key)) and not earlier.result.done():
            raise ValueError(f"The {key} is still running. Give this one another name.")
        self._latest[key] = call = CollectiveCall(key, note, run)
        self.activity += 1
        self.submit(call)
        calls[handle := next(_handles)] = call
        return handle

    def submit(self, call: CollectiveCall) -> None:
        if self._matcher:
            self._matcher.submit(call)
        else:
            call.result.set_result(call.run([call.note.own]))

    def restart_counts(self) -> None:
        """Number the unnamed calls anew, after a join that some ranks reached with fewer calls."""
        self._unnamed.clear()
        self.activity = 0

    def link(self, device: torch.device) -> Link:
        if device.type not in self._links:
            assert self.peers is not None
            # The matcher's thread may be using the world's own group.
            self._fitting_group = self._fitting_group or self.peers.new_group()
            self._links[device.type] = fit_link(device, self._fitting_group)
        return self._links[device.type]

    def close(self) -> bool:
        """Leave the other ranks. Return False if a call still waits for one, and so cannot end."""
        if self.peers and self._matcher:
            unhook_all(self.peers)
            if not self._matcher.close(_CLOSING_SECONDS):
                return False
        for group in filter(None, (self.group, self._fitting_group)):
            destroy_group(group)
        return True


def current() -> World:
    """Return the world of all the ranks."""
    if GLOBAL_ID not in worlds:
        raise ValueError("Horovod has not been initialized: call hvd.init() first.")
    return worlds[GLOBAL_ID]


def is_initialized() -> bool:
    return GLOBAL_ID in worlds


def rank() -> int:
    return current().rank


def size() -> int:
    return current().size


def local_rank() -> int:
    return current().local_rank


def local_size() -> int:
    return current().local_size


def gloo_built() -> bool:
    return bool(dist.is_gloo_available())


def nccl_built() -> bool:
    return bool(dist.is_nccl_available())


def cuda_built() -> bool:
    return torch.version.cuda is not None


def rocm_built() -> bool:
    return torch.version.hip is not None


def mpi_built() -> bool:
    return False


gloo_enabled = gloo_built
ccl_built = ddl_built = mpi_enabled = mpi_threads_supported = mpi_built
