"""Shares a model's layers among stages, by the memory that miners offer. Needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from market.errors import InputError
from market.work.stages.work import MAX_STAGES

_TRAINING_COPIES = 8
"""A weight, its gradient and two moments, and all of them again while the state is written."""


@dataclass(frozen=True)
class Block:
    """Tensors that must be on one stage."""

    names: tuple[str, ...]
    memory: int
    effort: int


def tensor_memory(size: int, is_trained: bool) -> int:
    return size * _TRAINING_COPIES if is_trained else size


def split(
    blocks: Sequence[Block], offers: Sequence[int], room: int, stages: int | None, replicas: int
) -> list[list[Block]]:
    """Runs of blocks that fit the largest `offers`, such that the slowest is as fast as can be.

    Each stage needs `room` beside its blocks. With no `stages`, there are as few as fit.
    """
    # A stage's replicas take the next largest offers, and the last of those must do.
    limits = [offer - room for offer in sorted(offers, reverse=True)[replicas - 1 :: replicas]]
    most = min(len(blocks), MAX_STAGES)
    if stages and stages > most:
        raise InputError(f"This model splits into at most {most} stages. Lower stages.")
    if len(limits) < (stages or 1):
        raise InputError(
            f"The model needs {(stages or 1) * replicas} miners, and {len(offers)} that can run it "
            "are online. Ask for fewer stages or replicas, or see `tensorbid resources`."
        )
    total = sum(block.effort for block in blocks)
    for count in [stages] if stages else range(1, min(len(limits), most) + 1):
        if _fill(blocks, limits[:count], total):
            low, high = 0, total
            while low < high:
                middle = (low + high) // 2
                low, high = (
                    (low, middle) if _fill(blocks, limits[:count], middle) else (middle + 1, high)
                )
            return _fill(blocks, limits[:count], high)
    largest = max(blocks, key=lambda block: block.memory)
    fix = "Allow more stages" if stages and stages < min(len(limits), most) else "Wait for others"
    raise InputError(
        f"The model does not fit the miners online, who offer {_sizes(offers)}. It needs "
        f"{_sizes([sum(block.memory for block in blocks)])} and {_sizes([room])} more on each "
        f"stage, and {largest.names[0]} with what must stay beside it needs "
        f"{_sizes([largest.memory])}. {fix}, or use a smaller model."
    )


def _fill(blocks: Sequence[Block], limits: Sequence[int], most_effort: int) -> list[list[Block]]:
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
