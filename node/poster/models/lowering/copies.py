"""Lower the operators that copy, join, pad and fill tensors."""

import math
from collections.abc import Sequence

import numpy as np

from market.compute.program import views
from market.compute.program.building.indexing import concatenate, flip, pad
from market.compute.program.building.tensor import Operand, Tensor, constant, full, iota, where
from market.compute.program.primitives import BOOL, Node, ProgramError, View
from node.poster.models.lowering.rules import Call, Rules, cut, per_axis, promoted, with_axis

rule = Rules()

rule.plain(
    "_to_copy clone contiguous lift_fresh_copy to.device to.dtype to.dtype_layout", lambda x, *_: x
)
rule.plain("type_as", lambda x, other: x.to(other.type))
rule.plain("flip", lambda x, axes: flip(x, axes) if x.ndim else x)
rule("broadcast_tensors")(lambda call, tensors: [x.expand(call.shape) for x in tensors])


@rule("copy fill.Scalar fill.Tensor zero")
def _fill(_: Call, x: Tensor, source: Operand = 0, *_options: object) -> Tensor:
    return broadcast_into(x.shape, _like(x, source))


def broadcast_into(shape: Sequence[int], x: Tensor) -> Tensor:
    """Expand as an assignment does, which may also drop leading axes of size 1."""
    return x.reshape(x.shape[max(x.ndim - len(shape), 0) :]).expand(shape)


def _like(x: Tensor, source: Operand) -> Tensor:
    return source.to(x.type) if isinstance(source, Tensor) else constant(x.builder, source, x.type)


@rule("set_data")
def _set_data(_: Call, x: Tensor, data: Tensor) -> Tensor:
    """A write that autograd does not see changes a tensor's values and leaves its history."""
    return data.with_gradient([x], lambda g: [g])


def _put_strided(x: Tensor, source: Tensor, shape: list[int], steps: list[int], at: int) -> Tensor:
    """Return `x` with a view of its elements, as they lie row by row, replaced by `source`."""
    if not source.size:
        return x
    # PyTorch lets an expanded view be filled.
    source = source.region([range(n if step else 1) for n, step in zip(shape, steps, strict=True)])
    shape, reach = list(source.shape), 0
    for step, size in sorted(zip(steps, shape, strict=True)):
        if size > 1 and step <= reach:
            raise ProgramError("it writes through a view whose elements overlap")
        reach += (size - 1) * step
    places = (views.dense(0, x.shape), View(0, tuple(shape), tuple(steps), at))
    value = x.builder.add(Node("assemble", x.type, x.size, (x.view, source.view), places=places))
    whole = Tensor(x.builder, views.dense(value, (x.size,)), x.type).reshape(x.shape)

    def backward(g: Tensor) -> list[Tensor]:
        inside = g.laid_out(range(g.ndim)).restrided(tuple(shape), tuple(steps), at)
        return [_put_strided(g, full(g.builder, shape, 0), shape, steps, at), inside]

    return whole.with_gradient([x, source], backward)


rule.plain("as_strided_scatter", _put_strided)


@rule("where.Scalar where.ScalarOther where.ScalarSelf where.self")
def _where(_: Call, condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
    shapes = [each.shape for each in (condition, chosen, otherwise) if isinstance(each, Tensor)]
    return where(condition.to(BOOL), chosen, otherwise).expand(np.broadcast_shapes(*shapes))


@rule("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(_: Call, x: Tensor, mask: Tensor, filling: Operand) -> Tensor:
    return where(mask, _like(x, filling), x)


def _above_diagonal(x: Tensor) -> Tensor:
    return iota(x.builder, x.shape[-1]) - iota(x.builder, x.shape[-2], 1)


rule.plain("tril", lambda x, offset: where(_above_diagonal(x) > offset, _like(x, 0), x))
rule.plain("triu", lambda x, offset: where(_above_diagonal(x) < offset, _like(x, 0), x))


@rule("cat concat")
def _cat(call: Call, tensors: list[Tensor], axis: int) -> Tensor:
    tensors = promoted(tensors)
    filled = [x for x in tensors if x.size]
    return (
        concatenate(filled, axis) if filled else full(call.builder, call.shape, 0, tensors[0].type)
    )


def stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
    axis %= tensors[0].ndim + 1
    shape = (*tensors[0].shape[:axis], 1, *tensors[0].shape[axis:])
    return concatenate([x.reshape(shape) for x in promoted(tensors)], axis)


rule.plain("stack", stack)


def repeat_each(x: Tensor, counts: Sequence[int]) -> Tensor:
    """Repeat every element so many times along each axis. The axes keep their order in memory."""
    order = views.memory_order(x.view)
    pairs = [(x.shape[axis], counts[axis]) for axis in order]
    spaced = x.permute(order).reshape([n for size, _ in pairs for n in (size, 1)])
    grown = spaced.expand([n for pair in pairs for n in pair])
    return grown.reshape(list(map(math.prod, pairs))).permute(views.inverse(order))


@rule("repeat")
def _repeat(_: Call, x: Tensor, counts: list[int]) -> Tensor:
    pairs = list(zip(counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    spaced = x.reshape([n for _, size in pairs for n in (1, size)])
    return spaced.expand([n for pair in pairs for n in pair])


@rule("roll")
def _roll(_: Call, x: Tensor, shifts: list[int], axes: list[int]) -> Tensor:
    x, axes = (with_axis(x), axes) if axes else (x.reshape((x.size,)), [0])
    for shift, axis in zip(per_axis(shifts, 1), axes, strict=True):
        if x.size and (split := -shift % x.shape[axis]):
            x = concatenate([cut(x, axis, split, None), cut(x, axis, 0, split)], axis)
    return x


@rule("pixel_shuffle")
def _pixel_shuffle(call: Call, x: Tensor, factor: int) -> Tensor:
    blocks = x.reshape((math.prod(call.shape[:-2]), factor, factor, *x.shape[-2:]))
    return blocks.permute([0, 3, 1, 4, 2])


@rule("pad")
def _pad(_: Call, x: Tensor, widths: list[int], mode: str, fill: float | None) -> Tensor:
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2)
    pairs += reversed(list(zip(widths[::2], widths[1::2], strict=True)))
    if mode == "constant":
        return pad(x, pairs, fill or 0)
    removed = [(min(before, 0), min(after, 0)) for before, after in pairs]
    x = pad(x, removed) if mode == "circular" else x
    for axis, (before, after) in enumerate(pairs):
        if before > 0 or after > 0:
            first, last = _borders(x, axis, max(before, 0), max(after, 0), mode)
            x = concatenate([first, x, last], axis)
    return x if mode == "circular" else pad(x, removed)


rule("constant_pad_nd")(lambda call, x, widths, fill: _pad(call, x, widths, "constant", fill))


def _borders(x: Tensor, axis: int, before: int, after: int, mode: str) -> list[Tensor]:
    size = x.shape[axis]
    if mode == "circular":
        return [cut(x, axis, size - before, size), cut(x, axis, 0, after)]
    if mode == "reflect":
        inner = cut(x, axis, 1, before + 1), cut(x, axis, size - 1 - after, size - 1)
        return [flip(each, [axis]) if each.shape[axis] > 1 else each for each in inner]
    return [
        cut(x, axis, edge, edge + 1).expand((*x.shape[:axis], width, *x.shape[axis + 1 :]))
        for edge, width in ((0, before), (size - 1, after))
    ]
