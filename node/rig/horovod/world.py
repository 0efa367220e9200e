"""The world holds this process's place among the ranks, and its calls in progress."""

import atexit
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from node.rig.exchange import unhook_all
from node.rig.fitting import fit_link
from node.rig.horovod.omissions import ADVICE, left_out
from node.rig.matching import CollectiveCall, Matcher, Note
from node.rig.peers import PATIENCE, RankPeers
from node.rig.planner import Link

_CLOSING_SECONDS = 5
_OTHER_LAUNCHERS = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_handles = count()


@dataclass
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    group: dist.ProcessGroup | None = None
    """This is None when the process is alone, and then it opens no socket."""
    peers: RankPeers | None = None
    matcher: Matcher | None = None
    owns_default_group: bool = False
    calls: dict[int, CollectiveCall] = field(default_factory=dict)
    _latest: dict[str, CollectiveCall] = field(default_factory=dict)
    _unnamed: Counter[str] = field(default_factory=Counter)
    _links: dict[str, Link] = field(default_factory=dict)

    def start(
        self, kind: str, name: str | None, note: Note, run: Callable[[list[Any]], Any]
    ) -> int:
        if name is None:
            self._unnamed[kind] += 1
        key = f"{kind} number {self._unnamed[kind]}" if name is None else f"{kind} {name!r}"
        if key in self._latest and not self._latest[key].result.done():
            raise ValueError(f"The {key} is still running. Give this one another name.")
        call = CollectiveCall(key, note, run)
        if self.matcher:
            self.matcher.submit(call)
        else:
            call.result.set_result(run([note.own]))
        self._latest[key] = call
        self.calls[handle := next(_handles)] = call
        return handle

    def finish(self, handle: int) -> Any:
        call = self.calls[handle]
        try:
            return call.wait()
        finally:
            if call.result.done():
                del self.calls[handle]
                if self._latest.get(call.name) is call:
                    del self._latest[call.name]

    def link(self, device: torch.device) -> Link:
        if device.type not in self._links:
            self._links[device.type] = fit_link(device)
        return self._links[device.type]


_world: World | None = None


def current() -> World:
    if _world is None:
        raise ValueError("Horovod has not been initialized: call hvd.init() first.")
    return _world


def init(comm: object = None, process_sets: Sequence[object] | None = None) -> None:
    """Join the ranks that `tensorbid rig` or `torchrun` started. Without them, run alone."""
    global _world
    if comm is not None or process_sets:
        raise left_out("ProcessSet")
    if _world is None:
        ranks = dist.get_world_size() if dist.is_initialized() else _variable("WORLD_SIZE", 1)
        if ranks == 1 and any(_variable(name, 1) > 1 for name in _OTHER_LAUNCHERS):
            raise left_out("horovodrun and mpirun", ADVICE["run"])
        _world = _join(ranks) if ranks > 1 else World()


def _join(ranks: int) -> World:
    local_ranks = _variable("LOCAL_WORLD_SIZE", 1)
    if local_ranks == ranks:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    is_ours = not dist.is_initialized()
    if is_ours:
        store, number, _ = next(dist.rendezvous("env://", timeout=PATIENCE))
        peers = RankPeers(store, number, ranks)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if nccl_built() and torch.cuda.is_available() else "gloo",
            store=peers.store,
            rank=number,
            world_size=ranks,
            timeout=PATIENCE,
        )
        assert dist.group.WORLD is not None
        peers.check(dist.group.WORLD)
    else:
        peers = RankPeers(dist.distributed_c10d._get_default_store(), dist.get_rank(), ranks)
    matcher = Matcher(peers)
    group = matcher.group
    # A rank that went on, and ended, would break the connections that others are still making.
    dist.all_reduce(torch.zeros(1, device="cpu"), group=group)
    local = _variable("LOCAL_RANK", 0)
    return World(dist.get_rank(), ranks, local, local_ranks, group, peers, matcher, is_ours)


@atexit.register
def shutdown() -> None:
    global _world
    world, _world = _world, None
    if world and world.matcher:
        unhook_all()
        if world.matcher.close(_CLOSING_SECONDS) and dist.is_initialized():
            dist.destroy_process_group(None if world.owns_default_group else world.group)


def _variable(name: str, default: int) -> int:
    return int(os.environ.get(name, default))


def is_initialized() -> bool:
    return _world is not None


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
