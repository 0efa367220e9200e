"""Measures what an all-reduce costs on a group's live links."""

import time
from itertools import cycle
from statistics import median

import torch
import torch.distributed as dist
from torch import Tensor

from node.rig.planner import Cost, Link

_SMALL_BYTES = 1 << 10
_LARGE_BYTES = (1 << 18, 1 << 20, 1 << 22)
_ENOUGH_SECONDS = 0.03
_BURST = 2


def fit_link(group: dist.ProcessGroup | None, device: torch.device) -> Link:
    """Every rank calls it, and gets the same link. It takes under a second from 100 Mbit/s up.

    Alpha is the best time of a tiny message, and beta the best rate of a large one.
    """
    # Larger than a core's cache, like a model: sending costs several times more from a cold one.
    work = torch.ones(64, 128, 128, dtype=torch.float32, device="cpu")
    small, small_tolls = _sample(group, device, work, _SMALL_BYTES, bursts=15)
    for size in _LARGE_BYTES:
        large, large_tolls = _sample(group, device, work, size, bursts=3)
        if min(large) > _ENOUGH_SECONDS:
            break
    transfer = Cost(min(small), min(large) / size)
    toll = Cost(median(small_tolls), max(median(large_tolls) - min(small_tolls), 0) / size)
    stall = (median(small) - min(small)) * _BURST
    return Link(transfer, toll if device.type == "cpu" else Cost(), stall)


def _sample(
    group: dist.ProcessGroup | None, device: torch.device, work: Tensor, size: int, bursts: int
) -> list[list[float]]:
    """A message's time in each burst, and its toll in each, as means over the ranks."""
    buffers = torch.zeros(_BURST, size, dtype=torch.uint8, device=device).view(torch.float32)
    measured = [_time_burst(group, buffers, work) for _ in range(bursts)]
    times = torch.tensor(measured, dtype=torch.float64, device=device)
    dist.all_reduce(times, group=group)
    return (times.clamp(min=0) / (dist.get_world_size(group) * _BURST)).T.tolist()


def _time_burst(
    group: dist.ProcessGroup | None, buffers: Tensor, work: Tensor
) -> tuple[float, float]:
    """Sends while computing, as training does. Returns the time taken, and that lost to sending."""
    squares, together = cycle(work), buffers.new_zeros(1)
    dist.all_reduce(together, group=group)
    together.item()
    work.mul_(1)
    start = time.perf_counter()
    flights = [dist.all_reduce(buffer, group=group, async_op=True) for buffer in buffers]
    own_start = time.thread_time()
    while not all(flight.is_completed() for flight in flights):
        torch.mm(next(squares), next(squares))
    taken, computed = time.perf_counter() - start, time.thread_time() - own_start
    for flight in flights:
        flight.wait()
    return taken, taken - computed
