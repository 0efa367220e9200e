"""These functions connect this process to the other ranks, and disconnect it."""

import atexit
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

from node.rig.horovod.omissions import ADVICE, left_out
from node.rig.horovod.process_sets import ProcessSet, add_process_set, reset_process_sets
from node.rig.horovod.world import GLOBAL_ID, World, calls, is_initialized, nccl_built, worlds
from node.rig.peers import PATIENCE, RankPeers

_OTHER_LAUNCHERS = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def init(comm: object = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Connect to the ranks that `tensorbid rig` or `torchrun` started. Without them, run alone.

    `process_sets` are added at once. It may also be "dynamic", which changes nothing, since a set
    can always be added later.
    """
    if comm is not None:
        raise left_out("init(comm=...)", "Give process_sets=[hvd.ProcessSet(ranks)].")
    is_dynamic = isinstance(process_sets, str) and process_sets.lower() == "dynamic"
    wanted: list[ProcessSet] = []
    for each in () if is_dynamic else process_sets or ():
        if not isinstance(each, ProcessSet):
            raise ValueError(
                f'process_sets must be "dynamic" or a list of hvd.ProcessSet, not {process_sets!r}.'
            )
        wanted.append(each)
    if not is_initialized():
        ranks = dist.get_world_size() if dist.is_initialized() else _variable("WORLD_SIZE", 1)
        if ranks == 1 and any(_variable(name, 1) > 1 for name in _OTHER_LAUNCHERS):
            raise left_out("horovodrun and mpirun", ADVICE["run"])
        worlds[GLOBAL_ID] = _connect(ranks) if ranks > 1 else World([0])
        reset_process_sets(ranks)
    for process_set in wanted:
        if process_set.process_set_id is None:
            add_process_set(process_set)


def _connect(ranks: int) -> World:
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
    local = _variable("LOCAL_RANK", 0)
    return World(peers.ranks, dist.get_rank(), peers, local, local_ranks, is_ours)


@atexit.register
def shutdown() -> None:
    closing = list(worlds.values())
    worlds.clear()
    calls.clear()
    reset_process_sets(0)
    closed = [world.close() for world in closing]
    if all(closed) and any(world.owns_default_group for world in closing) and dist.is_initialized():
        dist.destroy_process_group()


def _variable(name: str, default: int) -> int:
    return int(os.environ.get(name, default))
