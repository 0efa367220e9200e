"""Work with the shapes and strides of views."""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache

from market.compute.program.primitives import Shape, View


@lru_cache(maxsize=4096)
def dense_strides(shape: Shape) -> Shape:
    """Return the strides of an array whose last axis varies fastest."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def dense(value: int, shape: Shape) -> View:
    return View(value, shape, dense_strides(shape))


def reduced_strides(shape: Shape, axes: Collection[int]) -> Shape:
    """Return the strides at which each element of an operand finds its place in a reduction."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(0 if axis in axes else step for axis, step in enumerate(dense_strides(kept)))


@lru_cache(maxsize=4096)
def merged(shape: Shape, *strides: Shape) -> tuple[Shape, tuple[Shape, ...]]:
    """Return the same walk over several views, in as few axes as all of them allow."""
    sizes: list[int] = []
    steps: list[Shape] = []
    for size, *own in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        if steps and steps[-1] == tuple(step * size for step in own):
            size *= sizes.pop()
            steps.pop()
        sizes.append(size)
        steps.append(tuple(own))
    return tuple(sizes), tuple(tuple(each[n] for each in steps) for n in range(len(strides)))


def is_whole(view: View, size: int) -> bool:
    """Whether a view reads all of a value of this size, in its order."""
    return view.size == size and merged(view.shape, view.strides)[1] in (((1,),), ((),))


@lru_cache(maxsize=4096)
def reshaped_strides(shape: Shape, strides: Shape, wanted: Shape) -> Shape | None:
    """Return the strides that give the same elements the shape `wanted`, if any do."""
    sizes, (steps,) = merged(shape, strides)
    axes, found = list(zip(sizes, steps, strict=True)), []
    for size in reversed(wanted):
        left, step = axes.pop() if size > 1 else (1, 0)
        if left % size:
            return None
        if left > size:
            axes.append((left // size, step * size))
        found.append(step)
    return tuple(reversed(found))


def memory_order(view: View) -> list[int]:
    """Return the axes from the slowest in memory to the fastest. Repeated ones keep their place."""
    moving = [axis for axis, size in enumerate(view.shape) if size > 1 and view.strides[axis]]
    order = list(range(len(view.shape)))
    for place, axis in zip(moving, sorted(moving, key=lambda a: -view.strides[a]), strict=True):
        order[place] = axis
    return order


def permuted(numbers: Shape, order: Sequence[int]) -> Shape:
    return tuple(numbers[axis] for axis in order)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def strides_in_order(shape: Shape, order: Sequence[int]) -> Shape:
    """Return the strides of a dense array whose axes lie in memory in this order."""
    return permuted(dense_strides(permuted(shape, order)), inverse(order))
