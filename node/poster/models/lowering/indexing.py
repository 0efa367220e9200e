"""Lower the operators that look up, scatter and sort. An index out of range reads NaN or zero."""

import math
from collections.abc import Sequence

import numpy as np

from market.compute.program.building.functions import clamp, is_nan
from market.compute.program.building.indexing import (
    argsort,
    grid,
    pad,
    scatter_max,
    scatter_sum,
    select_rows,
    take,
    take_along,
)
from market.compute.program.building.tensor import Operand, Tensor, constant, full, iota, where
from market.compute.program.primitives import BOOL, FLOAT, INTEGER, ProgramError, Shape
from node.poster.models.lowering.copies import broadcast_into
from node.poster.models.lowering.reductions import product, turned_over
from node.poster.models.lowering.rules import Call, Rules, along, cut, with_axis

rule = Rules()
Indices = Sequence[Tensor | None]

rule.plain("index_select", lambda x, axis, index: select_rows(with_axis(x), axis, with_axis(index)))


@rule("gather")
def _gather(_: Call, x: Tensor, axis: int, index: Tensor, _sparse: bool) -> Tensor:
    return take_along(with_axis(x), axis, with_axis(index)) if index.size else index.to(x.type)


@rule("embedding")
def _embedding(
    _: Call, table: Tensor, index: Tensor, padding: int, by_frequency: bool, _sparse: bool
) -> Tensor:
    index = index.to(INTEGER)
    rows = select_rows(table, 0, index)

    def backward(g: Tensor) -> list[Tensor]:
        if by_frequency:
            g = g / take(_counts(table.shape[:1], [index], index.shape), [index])[..., None]
        return [g if padding < 0 else where(index.equals(padding)[..., None], 0.0, g)]

    return rows.with_gradient([rows], backward)


def _counts(shape: Shape, places: Sequence[Tensor], scattered: Shape) -> Tensor:
    return scatter_sum(shape, places, full(places[0].builder, scattered, 1, INTEGER))


def _places(x: Tensor, indices: Indices) -> tuple[list[Tensor], Shape]:
    """Return the positions along each axis that `x[indices]` reads, and its shape."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.type == BOOL for index in given.values()):
        raise ProgramError("the shape of its result depends on a mask")
    common = np.broadcast_shapes(*(index.shape for index in given.values()))
    whole = [axis for axis in range(x.ndim) if axis not in given]
    at = min(given) if max(given) - min(given) < len(given) else 0
    places = {
        axis: iota(x.builder, x.shape[axis], len(whole) - 1 - n + len(common) * (n < at))
        for n, axis in enumerate(whole)
    }
    for axis, index in given.items():
        wrapped = where(index < 0, index + x.shape[axis], index)
        places[axis] = wrapped.reshape(index.shape + (1,) * (len(whole) - at))
    sizes = [x.shape[axis] for axis in whole]
    return [places[axis] for axis in range(x.ndim)], (*sizes[:at], *common, *sizes[at:])


rule.plain("index.Tensor", lambda x, indices: take(x, _places(x, indices)[0]))


@rule("index_put")
def _index_put(_: Call, x: Tensor, indices: Indices, values: Tensor, is_added: bool) -> Tensor:
    values = values.to(x.type)
    (first, mask), *others = ((n, index) for n, index in enumerate(indices) if index is not None)
    after = x.ndim - first - mask.ndim
    if mask.type == BOOL and not others and math.prod(values.shape[: -after or None]) == 1:
        values = broadcast_into(x.shape[x.ndim - after :], values)
        return where(mask.reshape(mask.shape + (1,) * after), x + values if is_added else values, x)
    places, shape = _places(x, _without_masks(x, indices, values))
    values = broadcast_into(shape, values)
    return x + scatter_sum(x.shape, places, values) if is_added else _put(x, places, values)


def _without_masks(x: Tensor, indices: Indices, values: Tensor) -> Indices:
    """Replace each mask with the positions that it chooses, and then with some out of range."""
    spans = [index.ndim if index is not None and index.type == BOOL else 1 for index in indices]
    given = {n: index for n, index in enumerate(indices) if index is not None}
    at = min(given) if max(given) - min(given) < len(given) else 0
    after = x.ndim - sum(spans[n] for n in given) - at
    # The values or the other indices may show how many elements a mask chooses.
    lengths = [index.shape[-1] for index in given.values() if index.type != BOOL and index.ndim]
    lengths += values.shape[::-1][after : after + 1]
    sizes = [index.size for index in given.values() if index.type == BOOL]
    count = next((length for length in lengths if length != 1), max(sizes, default=0))
    listed: list[Tensor | None] = []
    for index in indices:
        listed += _chosen(index, count) if index is not None and index.type == BOOL else [index]
    return listed


def _chosen(mask: Tensor, count: int) -> list[Tensor]:
    flat, rank = mask.reshape((mask.size,)), iota(mask.builder, count)
    rest, places = take(argsort(~flat, 0), [rank]), []
    for size in reversed(mask.shape):
        places.append(where(rank < flat.sum(), rest - rest // size * size, size))
        rest = rest // size
    return places[::-1]


def _put(x: Tensor, places: Sequence[Tensor], values: Tensor) -> Tensor:
    """Overwrite elements. The last of several values stays, and all of them get its gradient."""
    last = scatter_max(x.shape, places, iota(x.builder, values.size).reshape(values.shape))
    is_kept = last < 0 if values.size else full(x.builder, x.shape, True, BOOL)
    result = where(is_kept, x, take(values.reshape((values.size,)), [last]))
    added = where(is_kept, x, scatter_sum(x.shape, places, values))
    return result.with_gradient([added], lambda g: [g])


def _scattered(x: Tensor, axis: int, index: Tensor, source: Operand) -> tuple[list[Tensor], Tensor]:
    """Return where `torch.scatter` puts each element, and those elements."""
    index = with_axis(index)
    places = grid(index)
    places[axis] = index
    if not isinstance(source, Tensor):
        return places, constant(x.builder, source, x.type).expand(index.shape)
    return places, with_axis(source).region(list(map(range, index.shape)))


@rule("scatter.src scatter.value")
def _scatter(_: Call, x: Tensor, axis: int, index: Tensor, source: Operand) -> Tensor:
    return _put(with_axis(x), *_scattered(x, axis, index, source)) if index.size else x


@rule("index_add")
def _index_add(
    _: Call, x: Tensor, axis: int, index: Tensor, source: Tensor, alpha: float
) -> Tensor:
    x, source = with_axis(x), with_axis(source)
    places = grid(source)
    places[axis] = along(index, axis, x.ndim)
    return x + scatter_sum(x.shape, places, source * alpha)


@rule("scatter_add scatter_reduce.two")
def _scatter_reduce(
    _: Call,
    x: Tensor,
    axis: int,
    index: Tensor,
    source: Tensor,
    way: str = "sum",
    has_self: bool = True,
) -> Tensor:
    if not index.size:
        return x
    x = with_axis(x)
    places, values = _scattered(x, axis, index, source)
    counts = _counts(x.shape, places, values.shape)
    is_untouched = counts.equals(0)
    if way in ("amax", "max"):
        return _largest(x, places, values, None if has_self else is_untouched)
    if way in ("amin", "min"):
        turned = _largest(
            turned_over(x), places, turned_over(values), None if has_self else is_untouched
        )
        return turned_over(turned)
    if way == "prod":
        factors = _products(x.shape, axis % x.ndim, places[axis], values)
        return (x if has_self else where(is_untouched, x, 1)) * factors
    total = (x if has_self else where(is_untouched, x, 0)) + scatter_sum(x.shape, places, values)
    if way == "sum":
        return total
    counts = counts + 1 if has_self else clamp(counts, 1)
    return total / counts if x.type == FLOAT else total // counts


def _largest(x: Tensor, places: list[Tensor], values: Tensor, counted: Tensor | None) -> Tensor:
    """Keep the largest value at each place. Given `counted`, `x` competes only there."""
    x, values = (x.to(INTEGER), values.to(INTEGER)) if x.type == BOOL else (x, values)
    found = scatter_max(x.shape, places, values)
    result = where(((x > found) | is_nan(x)) if counted is None else counted, x, found)

    def backward(g: Tensor) -> list[Tensor]:
        is_own, is_winner = x.equals(result), values.equals(take(result, places))
        share = g / (scatter_sum(x.shape, places, is_winner) + is_own)
        is_own = is_own if counted is None else counted
        return [where(is_own, share, 0), where(is_winner, take(share, places), 0)]

    return result.with_gradient([x, values], backward)


def _products(shape: Shape, axis: int, index: Tensor, values: Tensor) -> Tensor:
    """Multiply the values at each place. No primitive does, so every place looks at every value."""
    is_here = index[..., None].equals(iota(index.builder, shape[axis]))
    factors = product(where(is_here, values[..., None], 1), axis)
    factors = factors.move_axis(axis, -1)[..., 0].move_axis(-1, axis)
    return pad(factors, [(0, a - b) for a, b in zip(shape, factors.shape, strict=True)], 1)


def _sorted(x: Tensor, axis: int, is_falling: bool, count: int | None = None) -> list[Tensor]:
    x = with_axis(x)
    order = argsort(turned_over(x) if is_falling else x, axis)
    if is_falling and x.type == FLOAT:  # NaN is the largest, so it moves from the end to the front.
        ranks = cut(grid(x)[axis], 0, 0, count) - is_nan(x).sum(axis)
        order = take_along(order, axis, where(ranks < 0, ranks + x.shape[axis], ranks))
    order = cut(order, axis, 0, count)
    return [take_along(x, axis, order), order]


rule.plain("sort", _sorted)
rule.plain("sort.stable", lambda x, _, axis, is_falling: _sorted(x, axis, is_falling))
rule.plain("topk", lambda x, count, axis, is_falling, _: _sorted(x, axis, is_falling, count))
