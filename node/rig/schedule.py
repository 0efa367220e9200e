"""Times the backward pass, and turns the times into a plan that every rank shares."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median

import torch
import torch.distributed as dist

from node.rig.planner import Link, Plan, best_plan, finish_time

Planner = Callable[[Sequence[int], Sequence[float], Link], Plan]

TIMED_STEPS = 5


@dataclass(frozen=True)
class Schedule:
    ranks: int
    link: Link
    order: tuple[int, ...]
    """The parameters' numbers, first ready first. `sizes`, `ready` and `plan` are in this order."""
    sizes: tuple[int, ...]
    ready: tuple[float, ...]
    plan: Plan

    @property
    def added_seconds(self) -> float:
        """How much longer a step is expected to take than with no communication."""
        return finish_time(self.plan, self.sizes, self.ready, self.link) - self.ready[-1]

    def projected(self, ranks: int) -> "Schedule":
        """For more ranks of the same speed, on the same links and with the same batch each."""
        link = self.link.widened(self.ranks, ranks)
        return replace(self, ranks=ranks, link=link, plan=best_plan(self.sizes, self.ready, link))


class Stopwatch:
    def __init__(self, count: int) -> None:
        self._count = count
        self._laps: list[dict[int, float]] = [{}]

    def note(self, number: int, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        self._laps[-1][number] = time.perf_counter()

    def end_step(self) -> bool:
        """Whether enough steps have been timed."""
        self._laps.append({})
        return len(self._laps) > TIMED_STEPS

    def ready(self) -> list[float]:
        """Seconds after the step's first gradient. Infinite for one that some step did without."""
        laps = [(lap, min(lap.values())) for lap in self._laps if lap]
        return [
            median(lap[number] - start for lap, start in laps)
            if laps and all(number in lap for lap, _ in laps)
            else math.inf
            for number in range(self._count)
        ]


def agree_on_schedule(
    sizes: Sequence[int],
    ready: Sequence[float],
    link: Link,
    planner: Planner,
    group: dist.ProcessGroup,
) -> Schedule:
    """A message leaves when the slowest rank has it. Gradients that may never come go last."""
    slowest = torch.tensor(ready, dtype=torch.float64, device="cpu")
    dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
    chosen: list[Schedule | None] = [None]
    if group.rank() == 0:
        times, order = (part.tolist() for part in slowest.sort(stable=True))
        end = max(filter(math.isfinite, times), default=0.0)
        times = [min(each, end) for each in times]
        sizes = [sizes[number] for number in order]
        plan = planner(sizes, times, link)
        chosen = [Schedule(group.size(), link, tuple(order), tuple(sizes), tuple(times), plan)]
    dist.broadcast_object_list(chosen, group=group, group_src=0)
    assert chosen[0] is not None
    return chosen[0]
