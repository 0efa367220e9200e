"""A rank that has run out of data joins, and then adds zeros to what the other ranks reduce.

The matcher tells a joined rank of each call. An optimiser's gradients bypass the matcher, to save
its round trips, so each rank also posts in the store which step it has begun. Only joined ranks
read those posts.
"""

import time
from collections.abc import Mapping
from concurrent.futures import wait
from functools import partial
from itertools import count
from typing import Protocol
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist

from node.rig.horovod.handles import reduce_zeros
from node.rig.horovod.state import allgather_object
from node.rig.horovod.world import World, current
from node.rig.matching import JOIN, CollectiveCall, CollectiveError, Note

_PAUSE_SECONDS = 0.002


class JoinableOptimizer(Protocol):
    def count_trained(self) -> int: ...

    def is_sending(self) -> bool: ...

    def stand_in(self) -> None: ...


_numbers = count(1)
_optimizers: WeakValueDictionary[int, JoinableOptimizer] = WeakValueDictionary()


def register_optimizer(optimizer: JoinableOptimizer) -> int:
    """Return the optimiser's number, which is the same on ranks that make theirs in one order."""
    _optimizers[number := next(_numbers)] = optimizer
    return number


def announce_step(world: World, optimizer: int, trained: int) -> None:
    assert world.peers is not None
    world.steps += 1
    world.activity += 1
    world.peers.post(f"{world.steps} {optimizer} {trained}")


def join(device: int = -1) -> int:
    """Wait until every rank has joined, and return the rank that did so last.

    `device` is the GPU for the zeros that stand in for GPU tensors, by default the current one.
    """
    world = current()
    if world.size == 1:
        return world.rank
    if device < 0 and torch.cuda.is_available():
        device = torch.cuda.current_device()
    optimizers, activity, start = dict(_optimizers), world.activity, time.monotonic()
    stand_in = partial(reduce_zeros, world, device)
    call = CollectiveCall(JOIN, Note({}), lambda _: time.monotonic(), stand_in, awaited_at=start)
    world.submit(call)
    # The matcher ends the call when its deadline has passed.
    while not wait([call.result], _PAUSE_SECONDS).done:
        _follow_step(world, optimizers)
    # The last rank is the one that did most, or among equals the one that waited least.
    lateness = activity, start - call.wait()
    sending = {number: optimizer.is_sending() for number, optimizer in optimizers.items()}
    reports = allgather_object((lateness, sending), "the end of a join")
    world.restart_counts()
    for number, optimizer in sorted(optimizers.items()):
        # Gradients that only some ranks have begun to send would mix with those of the next step.
        if {states.get(number) for _, states in reports} == {True, False}:
            optimizer.stand_in()
    return max(world.ranks, key=lambda rank: reports[rank][0])


def _follow_step(world: World, optimizers: Mapping[int, JoinableOptimizer]) -> None:
    """Stand in for the next optimiser step, if another rank has begun it."""
    assert world.peers is not None
    try:
        posts = [world.peers.read_post(rank).split() for rank in world.ranks]
    except dist.DistError:
        # The store has ended with another rank. The join either is complete, or fails for that.
        return
    for step, number, trained in (map(int, post) for post in posts if post):
        if step > world.steps:
            world.steps = step
            _check_optimizer(world, optimizers.get(number), trained).stand_in()
            return


def _check_optimizer(
    world: World, optimizer: JoinableOptimizer | None, trained: int
) -> JoinableOptimizer:
    if optimizer is None:
        raise CollectiveError(
            f"Rank {world.rank} has joined, and lacks the optimizer that other ranks are using. "
            "All ranks must make the same optimizers in the same order, and keep them."
        )
    if (own := optimizer.count_trained()) != trained:
        raise CollectiveError(
            f"Rank {world.rank} has joined with {own} trained parameters, and other ranks now "
            f"train {trained}. Unfreeze parameters on all ranks at the same step."
        )
    return optimizer
