"""This module measures what an all-reduce costs on the live links between a group's ranks."""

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
_TRIES = 30


def fit_link(device: torch.device, group: dist.ProcessGroup) -> Link:
    """Measure the link, with all ranks and to one result. It takes under 1 s from 100 Mbit/s up.

    Alpha is a tiny message's best time, plus what it costs a busy processor. Beta is a large one's
    best rate. Best times leave out the stalls, which would otherwise decide the plan by chance.
    """
    # Like a model, this overflows a core's cache. Sending from a cold cache costs far more.
    work = torch.ones(64, 128, 128, dtype=torch.float32, device="cpu")
    quickest = _quickest(device, group)
    small, small_tolls = _sample(device, group, work, _SMALL_BYTES, bursts=9)
    for size in _LARGE_BYTES:
        large, large_tolls = _sample(device, group, work, size, bursts=3)
        if min(large) > _ENOUGH_SECONDS:
            break
    toll = Cost(median(small_tolls), max(median(large_tolls) - min(small_tolls), 0) / size)
    toll = toll if device.type == "cpu" else Cost()
    transfer = Cost(quickest + toll.alpha, min(large) / size)
    return Link(transfer, toll, stall=max(median(small) - transfer.alpha, 0) * _BURST)


def _quickest(device: torch.device, group: dist.ProcessGroup) -> float:
    tiny, times = torch.zeros(1, dtype=torch.float64, device=device), []
    for _ in range(_TRIES):
        start = time.perf_counter()
        dist.all_reduce(tiny, group=group)
        tiny.item()
        times.append(time.perf_counter() - start)
    dist.all_reduce(tiny.fill_(min(times)), dist.ReduceOp.MAX, group)
    return tiny.item()


def _sample(
    device: torch.device, group: dist.ProcessGroup, work: Tensor, size: int, bursts: int
) -> list[list[float]]:
    """Return a message's time in each burst and its toll in each, as means over the ranks."""
    buffers = torch.zeros(_BURST, size, dtype=torch.uint8, device=device).view(torch.float32)
    measured = [_time_burst(group, buffers, work) for _ in range(bursts)]
    times = torch.tensor(measured, dtype=torch.float64, device=device)
    dist.all_reduce(times, group=group)
    return (times.clamp(min=0) / int(group.size()) / _BURST).T.tolist()


def _time_burst(group: dist.ProcessGroup, buffers: Tensor, work: Tensor) -> tuple[float, float]:
    """Send while computing, as training does. Return the time taken and that lost to sending."""
    squares, together = cycle(work), buffers.new_zeros(1)
    dist.all_reduce(together, group=group)
    together.item()
    work.mul_(1)
    start = time.perf_counter()
    works = [dist.all_reduce(buffer, group=group, async_op=True) for buffer in buffers]
    own_start = time.thread_time()
    while not all(each.is_completed() for each in works):
        torch.mm(next(squares), next(squares))
    taken, computed = time.perf_counter() - start, time.thread_time() - own_start
    for each in works:
        each.wait()
    return taken, taken - computed
