"""Shares a model's layers among stages, by the memory that miners offer. It needs no torch."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from market.base.errors import InputError
from market.compute.stages.work import MAX_STAGES

_TRAINING_COPIES = 8
"""Training holds a weight, its gradient and two moments, and a copy of each while it saves."""


@dataclass(frozen=True)
class TensorGroup:
    """Tensors that must be on one stage."""

    names: tuple[str, ...]
    memory: int
    effort: int


Run = list[TensorGroup]
"""A run is the consecutive groups that one stage holds."""


def tensor_memory(size: int, is_trained: bool) -> int:
    return size * _TRAINING_COPIES if is_trained else size


def split(
    groups: list[TensorGroup], offers: Sequence[int], room: int, stages: int | None, replicas: int
) -> list[Run]:
    """Split `groups` into runs that fit the largest `offers`, with the slowest as fast as can be.

    Each stage needs `room` beside its groups. With no `stages`, there are as few as fit.
    """
    most = min(len(groups), MAX_STAGES)
    if stages and stages > most:
        raise InputError(f"This model splits into at most {most} stages. Lower stages.")
    if not offers:
        raise InputError("No miner that can run this model is online. See `tensorbid resources`.")
    total = sum(group.effort for group in groups)
    for count in [stages] if stages else range(1, min(len(offers), most) + 1):
        # A stage's replicas take the next largest limits, so the stage must fit the last of them.
        limits = _memory_limits(offers, room, count * replicas)[replicas - 1 :: replicas]
        if _fill(groups, limits, total):
            least = bisect_left(range(total), True, key=lambda e: bool(_fill(groups, limits, e)))
            return _fill(groups, limits, least)
    largest = max(groups, key=lambda group: group.memory)
    fix = "Allow more stages" if stages and stages < min(len(offers), most) else "Wait for others"
    raise InputError(
        f"The model does not fit the miners online, who offer {_sizes(offers)} that the verifiers "
        f"can replay. It needs {_sizes([sum(group.memory for group in groups)])} and "
        f"{_sizes([room])} more on each stage, and {largest.names[0]} with what must stay beside "
        f"it needs {_sizes([largest.memory])}. {fix}, or use a smaller model."
    )


def _memory_limits(offers: Sequence[int], room: int, count: int) -> list[int]:
    """Return the memory of `count` shards, the largest first. Too few miners each take several."""
    largest = sorted(offers, reverse=True)[:count]
    shares = [len(range(number, count, len(largest))) for number in range(len(largest))]
    pairs = zip(largest, shares, strict=True)
    return sorted(((offer - room) // n for offer, n in pairs for _ in range(n)), reverse=True)


def _fill(groups: Sequence[TensorGroup], limits: Sequence[int], most_effort: int) -> list[Run]:
    """Return one run for each limit, or no runs if the groups do not fit."""
    runs, taken = [], 0
    for later, limit in zip(reversed(range(len(limits))), limits, strict=True):
        run, memory, effort = [], 0, 0
        for group in groups[taken : len(groups) - later]:
            memory, effort = memory + group.memory, effort + group.effort
            if memory > limit or effort > most_effort:
                break
            run.append(group)
        runs.append(run)
        taken += len(run)
    return runs if taken == len(groups) and all(runs) else []


def _sizes(sizes: Sequence[int]) -> str:
    shown = ", ".join(f"{size / 2**20:,.0f}" for size in sorted(sizes, reverse=True)[:8])
    return f"{shown} MiB"
