"""This module times the backward pass, and turns the times into a plan of messages."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import median

import torch

from node.rig.planner import Link, Plan, best_plan, finish_time

Planner = Callable[[Sequence[int], Sequence[float], Link], Plan]

TIMED_STEPS = 5
_MARGIN = 1.3


def cautious_plan(sizes: Sequence[int], ready: Sequence[float], link: Link) -> Plan:
    """Return the best plan for a backward pass that is somewhat slower than the one timed.

    A best plan has no slack: each message is ready just as the link falls free. A late one leaves
    the link idle, which costs far more than the one or two extra messages that guard against it.
    Overlap that would gain less than one stall is not worth the risk of a second.
    """
    plan, single = best_plan(sizes, [_MARGIN * each for each in ready], link), (len(sizes),)
    gain = finish_time(single, sizes, ready, link) - finish_time(plan, sizes, ready, link)
    return plan if gain > link.stall else single


@dataclass(frozen=True)
class Schedule:
    ranks: int
    link: Link
    order: tuple[int, ...]
    """The parameters' numbers are sorted by when they are ready, as are `sizes` and `ready`."""
    sizes: tuple[int, ...]
    ready: tuple[float, ...]
    plan: Plan
    packing: float
    """A step spends this many seconds on moving gradients into the buffers."""

    @property
    def added_seconds(self) -> float:
        """Return how much longer a step is expected to take than with no communication."""
        finish = finish_time(self.plan, self.sizes, self.ready, self.link)
        return self.packing + finish - self.ready[-1]

    def projected(self, ranks: int) -> "Schedule":
        """Return the schedule for `ranks` ranks with the same speed, links and batch each."""
        link = self.link.widened(self.ranks, ranks)
        return replace(
            self, ranks=ranks, link=link, plan=cautious_plan(self.sizes, self.ready, link)
        )


class Stopwatch:
    def __init__(self, count: int) -> None:
        self._count = count
        self._laps: list[dict[int, float]] = [{}]
        self.packing = 0.0

    @contextmanager
    def noting(self, number: int, device: torch.device) -> Iterator[None]:
        """Time the packing of a gradient, which counts as ready when that ends."""
        start = _now(device)
        yield
        self._laps[-1][number] = end = _now(device)
        self.packing += (end - start) / TIMED_STEPS

    def end_step(self) -> bool:
        """End a step, and return whether enough steps have been timed."""
        self._laps.append({})
        return len(self._laps) > TIMED_STEPS

    def ready(self) -> list[float]:
        """Return each gradient's seconds after the first, or infinity if some step lacked it."""
        laps = [(lap, min(lap.values())) for lap in self._laps if lap]
        return [
            median(lap[number] - start for lap, start in laps)
            if laps and all(number in lap for lap, _ in laps)
            else math.inf
            for number in range(self._count)
        ]


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return time.perf_counter()
