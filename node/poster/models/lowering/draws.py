"""Make an eager module use a program's random draws, so that the two can be compared."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from market.compute.program.tensors import Array
from node.poster.models.rewrites import rule_for

_FROM_DRAW: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(
        ("rand", "rand_like", "randn", "randn_like", "randint", "randperm", "bernoulli"),
        lambda draw, *_: draw,
    ),
    "randint.low": lambda draw, low, *_: draw + low,
    "uniform_": lambda draw, _, low=0, high=1: draw * (high - low) + low,
    "normal_": lambda draw, _, mean=0, spread=1: draw * spread + mean,
    "exponential_": lambda draw, _, rate=1: draw / rate,
    "bernoulli.p": lambda draw, _, chance: draw >= 1 - chance,
    "bernoulli_.float": lambda draw, _, chance=0.5: draw >= 1 - chance,
}
"""These make an operator's result as `randomness.py` does. Every dropout calls the last one."""


@contextmanager
def same_draws(arrays: Iterable[Array]) -> Iterator[None]:
    """Have PyTorch draw `arrays`, which are the values of `Lowered.draws`, in their order.

    Once the module draws otherwise than the graph, it gets PyTorch's own numbers. The same holds if
    PyTorch is seeded inside the block, as it is by a module that seeds itself.
    """
    with torch.random.fork_rng(devices=[]):
        draws = {_next_key(): array for array in arrays}
    if not draws:
        yield
        return
    with _SameDraws(draws):
        yield


def _next_key() -> int:
    """Name a draw by the generator's state, so that a checkpointed block gets it again."""
    return int(torch.randint(2**62, ()))


class _SameDraws(TorchDispatchMode):
    def __init__(self, draws: dict[int, Array]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws = draws

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags or kwargs.get("generator"):
            return func(*args, **kwargs)
        name = str(func).removeprefix("aten.").removesuffix(".default")
        if name not in _FROM_DRAW:
            # A fused attention kernel is marked as random, but the CPU's takes no dropout.
            rule = None if "flash_attention" in name else rule_for(func)
            if rule is None:
                return func(*args, **kwargs)
            with self:
                return rule(*args, **kwargs)
        draw = self._draws.get(_next_key())
        with torch.random.fork_rng(devices=[]):
            result = func(*args, **kwargs)
        if draw is not None and draw.size == result.numel():
            result.copy_(_FROM_DRAW[name](torch.tensor(draw).reshape(result.shape), *args))
        return result
