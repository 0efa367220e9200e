"""A rule turns one call of an ATen operator into primitives.

It takes a `Call` and then every argument in the order of the operator's schema, with defaults
filled in. Its results are reshaped and cast to what the node states, so no rule handles `keepdim`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from market.compute.program.building.builder import Builder
from market.compute.program.building.tensor import Tensor, type_of
from market.compute.program.primitives import BOOL, FLOAT, INTEGER, Shape, Type

Rule = Callable[..., Tensor | Sequence[Tensor]]
AnyRule = TypeVar("AnyRule", bound=Rule)


@dataclass(frozen=True)
class Call:
    builder: Builder
    shapes: tuple[Shape, ...]
    """These are the shapes of the results."""
    dtype: str | None
    """This is NumPy's name for the type of the first result, if the node states it."""
    draws: list[Tensor]
    """A rule adds each random tensor here, in the order in which PyTorch would draw it."""

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def type_or(self, default: Type) -> Type:
        return type_of(self.dtype) if self.dtype else default


class Rules(dict[str, Rule]):
    """This maps operators to their rules. A bare name means the `default` overload."""

    def __call__(self, names: str) -> Callable[[AnyRule], AnyRule]:
        def register(rule: AnyRule) -> AnyRule:
            self.update({n if "." in n else f"{n}.default": rule for n in names.split()})
            return rule

        return register

    def plain(self, names: str, function: Rule) -> None:
        """Add a rule that takes no `Call`."""
        self(names)(lambda _, *arguments: function(*arguments))


def cast(x: Tensor, dtype: str) -> Tensor:
    """Convert as PyTorch does. A narrow integer wraps around, and every float is float32."""
    x = x.to(type_of(dtype))
    if x.type != INTEGER or dtype == "int64":
        return x
    limits = np.iinfo(dtype)
    return ((x - limits.min) & (limits.max - limits.min)) + limits.min


def promoted(tensors: Sequence[Tensor]) -> list[Tensor]:
    kind = max((x.type for x in tensors), key=(BOOL, INTEGER, FLOAT).index)
    return [x.to(kind) for x in tensors]


def with_axis(x: Tensor) -> Tensor:
    """Give a single number one axis, since PyTorch lets `dim` be 0 or -1 for it."""
    return x if x.ndim else x.reshape((1,))


def cut(x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
    ranges = list(map(range, x.shape))
    ranges[axis] = ranges[axis][start:stop:step]
    return x.region(ranges)


def along(x: Tensor, axis: int, ndim: int) -> Tensor:
    """Lay a vector along one of `ndim` axes, so that it broadcasts."""
    return x.reshape((x.size,) + (1,) * (ndim - 1 - axis % ndim))


def per_axis(numbers: int | Sequence[int], count: int) -> Shape:
    """Spell out a size that ATen lets one number give for all `count` axes."""
    listed = (numbers,) if isinstance(numbers, int) else tuple(numbers)
    return listed * count if len(listed) == 1 else listed
