"""Measures what an all-reduce costs on a group's live links."""

import time
from typing import NamedTuple

import torch
import torch.distributed as dist

from node.rig.planner import Cost, Link

_SMALL_BYTES = 1 << 10
_LARGE_BYTES = (1 << 16, 1 << 18, 1 << 20, 1 << 22, 1 << 24)
_ENOUGH_SECONDS = 0.03


class _Sample(NamedTuple):
    size: int
    transfer: float
    toll: float


def fit_link(group: dist.ProcessGroup | None, device: torch.device) -> Link:
    """Every rank calls it, and gets the same link. It takes under a second from 100 Mbit/s up.

    Alpha is the time of a tiny message. Beta is the slope between two large ones, which a shaper's
    allowance for bursts does not flatter.
    """
    _sample(group, device, _SMALL_BYTES, messages=2, bursts=1)
    small = _sample(group, device, _SMALL_BYTES, messages=6, bursts=3)
    high = small
    for size in _LARGE_BYTES:
        low, high = high, _sample(group, device, size, messages=2, bursts=3)
        if high.transfer > _ENOUGH_SECONDS and low is not small:
            break
    step = high.size - low.size
    return Link(
        Cost(small.transfer, max(high.transfer - low.transfer, 0) / step),
        Cost(small.toll, max(high.toll - low.toll, 0) / step),
    )


def _sample(
    group: dist.ProcessGroup | None, device: torch.device, size: int, messages: int, bursts: int
) -> _Sample:
    buffers = torch.zeros(messages, size, dtype=torch.uint8, device=device).view(torch.float32)
    times = torch.tensor([_time_burst(group, buffers) for _ in range(bursts)], device=device)
    dist.all_reduce(times, group=group)
    transfer, toll = (times.median(0).values / dist.get_world_size(group) / messages).tolist()
    return _Sample(size, transfer, max(toll, 0) if device.type == "cpu" else 0)


def _time_burst(group: dist.ProcessGroup | None, buffers: torch.Tensor) -> tuple[float, float]:
    """Sends while computing, as training does. Returns the time taken, and that lost to sending."""
    square = torch.ones(192, 192, dtype=torch.float32)
    product = torch.empty_like(square)
    together = buffers.new_zeros(1)
    dist.all_reduce(together, group=group)
    together.item()
    start, own_start = time.perf_counter(), time.thread_time()
    works = [dist.all_reduce(buffer, group=group, async_op=True) for buffer in buffers]
    while not all(work.is_completed() for work in works):
        torch.mm(square, square, out=product)
    taken, own = time.perf_counter() - start, time.thread_time() - own_start
    for work in works:
        work.wait()
    return taken, taken - own
