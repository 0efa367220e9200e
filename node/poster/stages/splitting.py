"""Shares a model's layers among stages, by the memory that miners offer. Needs no torch."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from market.base.errors import InputError
from market.compute.stages.work import MAX_STAGES

_TRAINING_COPIES = 8
"""A weight, its gradient and two moments, and all of them again while the state is written."""


@dataclass(frozen=True)
class TensorGroup:
    """Tensors that must be on one stage."""

    names: tuple[str, ...]
    memory: int
    effort: int


def tensor_memory(size: int, is_trained: bool) -> int:
    return size * _TRAINING_COPIES if is_trained else size


def split(
    blocks: Sequence[TensorGroup],
    offers: Sequence[int],
    room: int,
    stages: int | None,
    replicas: int,
) -> list[list[TensorGroup]]:
    """Runs of blocks that fit the largest `offers`, such that the slowest is as fast as can be.

    Each stage needs `room` beside its blocks. With no `stages`, there are as few as fit.
    """
    most = min(len(blocks), MAX_STAGES)
    if stages and stages > most:
        raise InputError(f"This model splits into at most {most} stages. Lower stages.")
    if not offers:
        raise InputError("No miner that can run this model is online. See `tensorbid resources`.")
    total = sum(block.effort for block in blocks)
    for count in [stages] if stages else range(1, min(len(offers), most) + 1):
        # A stage's replicas take the next largest seats, and the last of those must do.
        limits = _seats(offers, room, count * replicas)[replicas - 1 :: replicas]
        if _fill(blocks, limits, total):
            least = bisect_left(range(total), True, key=lambda e: bool(_fill(blocks, limits, e)))
            return _fill(blocks, limits, least)
    largest = max(blocks, key=lambda block: block.memory)
    fix = "Allow more stages" if stages and stages < min(len(offers), most) else "Wait for others"
    raise InputError(
        f"The model does not fit the miners online, who offer {_sizes(offers)} that the verifiers "
        f"can replay. It needs {_sizes([sum(block.memory for block in blocks)])} and "
        f"{_sizes([room])} more on each stage, and {largest.names[0]} with what must stay beside "
        f"it needs {_sizes([largest.memory])}. {fix}, or use a smaller model."
    )


def _seats(offers: Sequence[int], room: int, count: int) -> list[int]:
    """The memory of each, the largest first. Miners share out what seats they are too few for."""
    largest = sorted(offers, reverse=True)[:count]
    shares = [len(range(number, count, len(largest))) for number in range(len(largest))]
    pairs = zip(largest, shares, strict=True)
    return sorted(((offer - room) // n for offer, n in pairs for _ in range(n)), reverse=True)


def _fill(
    blocks: Sequence[TensorGroup], limits: Sequence[int], most_effort: int
) -> list[list[TensorGroup]]:
    """One run for each limit, or none if they do not fit."""
    runs, taken = [], 0
    for later, limit in zip(reversed(range(len(limits))), limits, strict=True):
        run, memory, effort = [], 0, 0
        for block in blocks[taken : len(blocks) - later]:
            memory, effort = memory + block.memory, effort + block.effort
            if memory > limit or effort > most_effort:
                break
            run.append(block)
        runs.append(run)
        taken += len(run)
    return runs if taken == len(blocks) and all(runs) else []


def _sizes(sizes: Sequence[int]) -> str:
    shown = ", ".join(f"{size / 2**20:,.0f}" for size in sorted(sizes, reverse=True)[:8])
    return f"{shown} MiB"
