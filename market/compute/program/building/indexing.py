"""Join, pad, look up, scatter and sort the elements of tensors."""

import math
from collections.abc import Sequence
from itertools import accumulate, product

from market.compute.program import views
from market.compute.program.building.functions import is_nan
from market.compute.program.building.tensor import (
    TERM_BITS,
    Piece,
    Tensor,
    assemble,
    emit,
    full,
    iota,
    where,
)
from market.compute.program.primitives import BOOL, FLOAT, INTEGER, Shape, View

_NOWHERE = -(2**58)
"""A position stays out of range whatever is added to this, on as many axes as a view may have."""


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Join tensors of one type."""
    first = tensors[0]
    if len(tensors) == 1:
        return first
    axis %= first.ndim
    ends = list(accumulate(tensor.shape[axis] for tensor in tensors))
    shape = (*first.shape[:axis], ends[-1], *first.shape[axis + 1 :])
    pieces = [
        (
            [
                range(end - x.shape[n], end) if n == axis else range(size)
                for n, size in enumerate(shape)
            ],
            x,
        )
        for x, end in zip(tensors, ends, strict=True)
    ]
    return assemble(shape, pieces, views.memory_order(max(tensors, key=lambda x: x.size).view))


def pad(x: Tensor, widths: Sequence[tuple[int, int]], fill: float = 0) -> Tensor:
    """Add elements before and after each axis. A negative width removes some."""
    pairs = zip(x.shape, widths, strict=True)
    x = x.region([range(max(-before, 0), size - max(-after, 0)) for size, (before, after) in pairs])
    added = [(size, max(a, 0), max(b, 0)) for size, (a, b) in zip(x.shape, widths, strict=True)]
    shape = tuple(map(sum, added))
    if shape == x.shape:
        return x
    pieces = [([range(before, before + size) for size, before, _ in added], x)]
    if fill:
        pieces.insert(0, (list(map(range, shape)), full(x.builder, shape, fill, x.type)))
    return assemble(shape, pieces, views.memory_order(x.view))


def overwrite(x: Tensor, ranges: Sequence[range], new: Tensor) -> Tensor:
    """Return `x` with one region replaced."""
    order, whole = views.memory_order(x.view), list(map(range, x.shape))
    new = new.to(x.type).expand(tuple(map(len, ranges)))

    def backward(g: Tensor) -> list[Tensor]:
        return [overwrite(g, ranges, full(g.builder, (), 0)), g.region(ranges)]

    return assemble(x.shape, [(whole, x), (ranges, new)], order).with_gradient([x, new], backward)


def windows(x: Tensor, axis: int, size: int, step: int = 1, dilation: int = 1) -> Tensor:
    """Slide a window along `axis`, which then counts windows. A new last axis runs through each."""
    axis %= x.ndim
    count, stride = (x.shape[axis] - dilation * (size - 1) - 1) // step + 1, x.view.strides[axis]
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :], size)
    strides = (
        *x.view.strides[:axis],
        stride * step,
        *x.view.strides[axis + 1 :],
        stride * dilation,
    )

    def backward(g: Tensor) -> list[Tensor]:
        ranges, pieces = list(map(range, x.shape)), []
        for tap in range(size):
            ranges[axis] = range(tap * dilation, tap * dilation + count * step, step)
            pieces.append(Piece(x, tuple(ranges), g[..., tap]))
        return [Piece.total(pieces)]

    return x.restrided(shape, strides).with_gradient([x], backward)


def taps(x: Tensor, kernel: Shape, counts: Shape, stride: Shape, dilation: Shape) -> list[Tensor]:
    """Return what each element of a kernel meets as it slides over the last axes of `x`."""
    leading = list(map(range, x.shape[: x.ndim - len(kernel)]))
    axes = (
        [range(tap * gap, tap * gap + count * step, step) for tap in range(size)]
        for size, count, step, gap in zip(kernel, counts, stride, dilation, strict=True)
    )
    return [x.region([*leading, *ranges]) for ranges in product(*axes)]


def grid(x: Tensor) -> list[Tensor]:
    """Return the positions along each axis of `x`, shaped so that they broadcast."""
    return [iota(x.builder, size, x.ndim - 1 - axis) for axis, size in enumerate(x.shape)]


def take(x: Tensor, positions: Sequence[Tensor]) -> Tensor:
    """Return `x[positions]`, given one tensor of positions for each axis, which broadcast.

    A position that is negative or past the end gives NaN, zero or false.
    """
    flat = _flat_positions(x.shape, x.view.strides, positions)
    span = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.view.strides, strict=True))
    table = x.restrided((span if x.size else 0,), (1,))
    order = views.memory_order(flat.view)
    ordered = flat.permute(order)
    taken = emit("take", x.type, ordered.shape, table, ordered).permute(views.inverse(order))
    return taken.with_gradient([x], lambda g: [scatter_sum(x.shape, positions, g)])


def take_along(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """Look up along one axis, as `torch.gather` does."""
    places = grid(positions)
    places[axis] = positions
    return take(x, places)


def select_rows(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """Replace one axis of `x` with the axes of `positions`, as an embedding does."""
    axis %= x.ndim
    after, more = x.ndim - 1 - axis, positions.ndim - 1
    places = [
        iota(x.builder, size, x.ndim - 1 - n + more * (n < axis)) for n, size in enumerate(x.shape)
    ]
    places[axis] = positions.reshape(positions.shape + (1,) * after)
    return take(x, places)


def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    listed = x.axes(axes)
    places = [x.shape[n] - 1 - each if n in listed else each for n, each in enumerate(grid(x))]
    return take(x, places).with_gradient([x], lambda g: [flip(g, axes)])


def scatter_sum(shape: Shape, positions: Sequence[Tensor], x: Tensor) -> Tensor:
    """Add each element of `x` to zeros at its position, exactly. One out of range is dropped."""
    flat = _flat_positions(shape, views.dense_strides(shape), positions).expand(x.shape)
    if x.type != FLOAT:
        return emit("scatter_sum", INTEGER, shape, x.to(INTEGER), flat)
    unit = x.unit().reshape(())
    terms = x.detach() * (2.0**TERM_BITS / unit)
    total = emit("scatter_sum", FLOAT, shape, terms, flat) * (unit * 2.0**-TERM_BITS)
    return total.with_gradient(
        [x], lambda g: [where(flat < 0, 0.0, take(g, positions).expand(x.shape))]
    )


def scatter_max(shape: Shape, positions: Sequence[Tensor], x: Tensor) -> Tensor:
    """Return the largest element at each position, or the type's least. It has no gradient."""
    flat = _flat_positions(shape, views.dense_strides(shape), positions).expand(x.shape)
    return emit("scatter_max", x.type, shape, x, flat)


def argmax(x: Tensor, axis: int) -> Tensor:
    """Return the position of the first largest element, where a NaN is larger than all."""
    x = x.detach().to(INTEGER) if x.type == BOOL else x.detach()
    is_largest = x.equals(x.max(axis)) | is_nan(x)
    return -where(is_largest, -grid(x)[axis], -x.shape[axis]).max(axis)


def argsort(x: Tensor, axis: int) -> Tensor:
    """Return the positions that sort `x`. Ties keep their order, and NaN comes last."""
    last = (x.to(INTEGER) if x.type == BOOL else x).detach().move_axis(axis, -1)
    rows = last.reshape((math.prod(last.shape[:-1]), last.shape[-1]))
    return emit("argsort", INTEGER, last.shape, rows).move_axis(-1, axis)


def _flat_positions(shape: Shape, strides: Shape, positions: Sequence[Tensor]) -> Tensor:
    terms = []
    for size, stride, place in zip(shape, strides, positions, strict=True):
        is_inside = _is_count(place, size)
        moved = place * stride
        terms.append(
            moved if is_inside else where((place < 0) | (place > size - 1), _NOWHERE, moved)
        )
    terms.sort(key=lambda term: term.size)
    return sum(terms[1:], terms[0])


def _is_count(place: Tensor, size: int) -> bool:
    view: View = place.view
    node = place.builder.nodes[view.value]
    return node.primitive == "iota" and node.size <= size
