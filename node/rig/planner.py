"""The planner groups gradients so that the last all-reduce ends soonest (MG-WFBP).

Gradients are listed in the order in which the backward pass yields them. A plan cuts that list
into messages, and is written as the index at which each message ends.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

Plan = tuple[int, ...]

_TIE_SECONDS = 1e-12


@dataclass(frozen=True)
class Cost:
    """A message costs alpha + beta * bytes, in seconds."""

    alpha: float = 0.0
    beta: float = 0.0

    def of(self, size: float, messages: int = 1) -> float:
        return self.alpha * messages + self.beta * size


@dataclass(frozen=True)
class Link:
    transfer: Cost
    """An all-reduce holds the link for this long. The link carries one at a time."""
    toll: Cost = Cost()
    """An all-reduce delays the backward pass by this much, since both use the same processor."""
    stall: float = 0.0
    """An all-reduce usually waits this long for a core as well. The next one goes meanwhile."""

    def widened(self, ranks: int, to: int) -> "Link":
        """Rescale for `to` ranks. A ring of n takes 2(n - 1) hops, each with 1/n of the bytes."""
        hops = (to - 1) / (ranks - 1)
        share = hops * ranks / to
        transfer, toll = (
            Cost(each.alpha * hops, each.beta * share) for each in (self.transfer, self.toll)
        )
        return Link(transfer, toll, self.stall * hops)


def spans(plan: Plan) -> list[range]:
    return [range(start, end) for start, end in pairwise((0, *plan))]


def finish_time(plan: Plan, sizes: Sequence[int], ready: Sequence[float], link: Link) -> float:
    """Return when the last message arrives, on the clock of `ready`."""
    free, sent = 0.0, 0
    for earlier, span in enumerate(spans(plan)):
        size = sum(sizes[span.start : span.stop])
        free = max(free, ready[span[-1]] + link.toll.of(sent, earlier)) + link.transfer.of(size)
        sent += size
    return free + link.stall


def best_plan(sizes: Sequence[int], ready: Sequence[float], link: Link) -> Plan:
    """Return the plan that finishes first, and of those the one with the fewest messages.

    `sizes` are bytes, and `ready` is when each gradient would exist if nothing were sent. The toll
    makes a message's start depend on how many went before it, so round k finds, for every j, the
    soonest that k messages can deliver the first j gradients.
    """
    if not sizes:
        return ()
    before = np.cumsum([0, *sizes], dtype=np.float64)
    is_forward = np.less.outer(*[np.arange(len(before))] * 2)
    transfers = link.transfer.alpha + link.transfer.beta * (before - before[:, None])
    transfers[~is_forward] = np.inf
    complete = np.array([0.0, *ready]) + link.toll.beta * before[:, None]

    soonest = np.array([0.0] + [np.inf] * len(sizes))
    starts = np.array([0])
    cuts: list[np.ndarray] = []
    count = 0
    while len(starts):
        ends = np.maximum(soonest[starts, None], complete[starts] + link.toll.alpha * len(cuts))
        ends += transfers[starts]
        cuts.append(starts[ends.argmin(axis=0)])
        # A prefix that fewer messages deliver as soon is never worth going on from.
        is_sooner = ends.min(axis=0) < soonest - _TIE_SECONDS
        soonest[is_sooner] = ends.min(axis=0)[is_sooner]
        count = len(cuts) if is_sooner[-1] else count
        starts = np.flatnonzero(is_sooner[:-1])

    plan = [len(sizes)]
    for cut in reversed(cuts[1:count]):
        plan.append(int(cut[plan[-1]]))
    return tuple(reversed(plan))
