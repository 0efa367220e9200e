"""A tensor is a view of a value in a program that is being built. Nothing is computed here.

It also remembers how to pass a gradient back to the tensors that it came from. As in PyTorch, a
result lies in memory in the order of its largest operand, so images keep their channels last.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, NamedTuple, Protocol

import numpy as np

from market.compute.program import views
from market.compute.program.building.builder import Builder, pruned
from market.compute.program.primitives import (
    BOOL,
    DIGIT,
    ELEMENTWISE,
    FLOAT,
    INTEGER,
    Node,
    Program,
    ProgramError,
    Shape,
    Type,
    View,
)

Axes = int | Iterable[int] | None
Index = int | slice | EllipsisType | None
TERM_BITS = 29
"""A sum's unit becomes 2 to this power, so that its terms stay within `LARGEST_TERM`."""
_WIDENING = (BOOL, INTEGER, FLOAT)
_births = itertools.count()


class Deferred(Protocol):
    """This is a term of a gradient that costs less if it is added up with others of its class."""

    @classmethod
    def total(cls, terms: Sequence[Any]) -> "Tensor": ...


Backward = Callable[["Tensor"], Sequence["Tensor | Deferred | None"]]


@dataclass(eq=False, slots=True)
class Tensor:
    builder: Builder
    view: View
    type: Type
    learns: bool = False
    """Whether a gradient passes through this tensor."""
    parents: Sequence["Tensor"] = ()
    backward: Backward | None = None
    birth: int = field(default_factory=_births.__next__)

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def ndim(self) -> int:
        return len(self.view.shape)

    @property
    def size(self) -> int:
        return self.view.size

    def axes(self, axes: Axes) -> list[int]:
        """Return axes in order and counted from the front. None stands for all."""
        listed = range(self.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
        return sorted({axis % self.ndim for axis in listed}) if self.ndim else []

    def detach(self) -> "Tensor":
        return Tensor(self.builder, self.view, self.type)

    def learning(self) -> "Tensor":
        """Return this value as a tensor whose gradient can be asked for."""
        return Tensor(self.builder, self.view, self.type, learns=True)

    def with_gradient(self, parents: Sequence["Tensor"], backward: Backward) -> "Tensor":
        """Return this value, such that `backward` turns its gradient into those of `parents`."""
        is_tracked = self.builder.tracks_gradients and self.type == FLOAT
        if is_tracked and any(parent.learns for parent in parents):
            return Tensor(self.builder, self.view, self.type, True, parents, backward)
        return self.detach()

    def restrided(self, shape: Shape, strides: Shape, skipped: int = 0) -> "Tensor":
        """Return another view of the same value, with no gradient."""
        if 0 in shape:
            return full(self.builder, shape, 0, self.type)
        steps = tuple(step if size > 1 else 0 for size, step in zip(shape, strides, strict=True))
        view = View(self.view.value, shape, steps, self.view.offset + skipped)
        return Tensor(self.builder, view, self.type)

    def permute(self, order: Sequence[int]) -> "Tensor":
        order = [axis % self.ndim for axis in order]
        shape, strides = (views.permuted(each, order) for each in (self.shape, self.view.strides))
        moved = self.restrided(shape, strides)
        return moved.with_gradient([self], lambda g: [g.permute(views.inverse(order))])

    def move_axis(self, source: int, target: int) -> "Tensor":
        order = [axis for axis in range(self.ndim) if axis != source % self.ndim]
        order.insert(target % self.ndim, source)
        return self.permute(order)

    @property
    def transposed(self) -> "Tensor":
        """The last two axes change places."""
        return self.move_axis(-1, -2)

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        known = math.prod(size for size in shape if size != -1)
        wanted = tuple(self.size // known if size == -1 else size for size in shape)
        if wanted == self.shape:
            return self
        if math.prod(wanted) != self.size:
            raise ProgramError(f"a tensor of shape {self.shape} cannot take the shape {wanted}")
        if not self.size:
            return full(self.builder, wanted, 0, self.type)
        strides = views.reshaped_strides(self.shape, self.view.strides, wanted)
        if strides is None:
            return self.laid_out(range(self.ndim)).reshape(wanted)
        moved = self.restrided(wanted, strides)
        return moved.with_gradient([self], lambda g: [g.reshape(self.shape)])

    def laid_out(self, order: Iterable[int]) -> "Tensor":
        """Return the same elements, dense in memory with their axes in this order."""
        order = list(order)
        strides = views.strides_in_order(self.shape, order)
        if not self.size or self.restrided(self.shape, strides).view == self.view:
            return self
        source = self.permute(order).view
        value = self.builder.add(Node("copy", self.type, self.size, (source,)))
        copy = Tensor(self.builder, views.dense(value, source.shape), self.type)
        own = views.memory_order(self.view)
        return copy.permute(views.inverse(order)).with_gradient([self], lambda g: [g.laid_out(own)])

    def expand(self, shape: Sequence[int]) -> "Tensor":
        shape = tuple(shape)
        if shape == self.shape:
            return self
        padded = self.reshape((1,) * (len(shape) - self.ndim) + self.shape)
        grown = [
            n for n, pair in enumerate(zip(padded.shape, shape, strict=True)) if len({*pair}) > 1
        ]
        if any(padded.shape[axis] != 1 for axis in grown):
            raise ProgramError(f"a tensor of shape {self.shape} cannot expand to {shape}")
        strides = tuple(0 if n in grown else step for n, step in enumerate(padded.view.strides))
        return padded.restrided(shape, strides).with_gradient([padded], lambda g: [g.sum(grown)])

    def __getitem__(self, index: Index | tuple[Index, ...]) -> "Tensor":
        """Index as NumPy does, with integers, rising slices, None and an ellipsis."""
        items = list(index) if isinstance(index, tuple) else [index]
        rest = [slice(None)] * (self.ndim - sum(isinstance(each, int | slice) for each in items))
        at = items.index(...) if ... in items else len(items)
        ranges: list[range] = []
        shape = []
        for item in [*items[:at], *rest, *items[at + 1 :]]:
            if isinstance(item, int | slice):
                chosen = range(self.shape[len(ranges)])[item]
                ranges.append(range(chosen, chosen + 1) if isinstance(chosen, int) else chosen)
            if not isinstance(item, int):
                shape.append(1 if item is None else len(ranges[-1]))
        return self.region(ranges).reshape(shape)

    def region(self, ranges: Sequence[range]) -> "Tensor":
        """Return the elements at a rising range of positions on each axis."""
        if tuple(map(len, ranges)) == self.shape:
            return self
        part = self.restrided(*_region(ranges, self.view.strides))
        return part.with_gradient([self], lambda g: [Piece(self, tuple(ranges), g)])

    def to(self, kind: Type) -> "Tensor":
        if kind == self.type:
            return self
        if kind == BOOL:
            return ~self.equals(0)
        return apply({FLOAT: "to_float", INTEGER: "to_integer"}.get(kind, "to_digit"), self)

    def __add__(self, other: "Operand") -> "Tensor":
        a, b = alike(self, other)
        return apply("add", a, b).with_gradient([a, b], lambda g: [g, g])

    def __sub__(self, other: "Operand") -> "Tensor":
        a, b = alike(self, other)
        return apply("subtract", a, b).with_gradient(
            [a, b], lambda g: [g, -g if b.learns else None]
        )

    def __mul__(self, other: "Operand") -> "Tensor":
        if isinstance(other, int | float) and other == 1 and self.type == FLOAT:
            return self
        a, b = alike(self, other)
        return apply("multiply", a, b).with_gradient(
            [a, b], lambda g: [g * b if a.learns else None, g * a if b.learns else None]
        )

    def __truediv__(self, other: "Operand") -> "Tensor":
        a, b = alike(self, other, FLOAT)
        ratio = apply("divide", a, b)
        return ratio.with_gradient(
            [a, b], lambda g: [g / b, -(g / b) * ratio if b.learns else None]
        )

    def __floordiv__(self, other: "Operand") -> "Tensor":
        ratio = apply("divide", *alike(self, other))
        return apply("floor", ratio) if ratio.type == FLOAT else ratio

    def __radd__(self, other: float) -> "Tensor":
        return self + other

    def __rmul__(self, other: float) -> "Tensor":
        return self * other

    def __rsub__(self, other: float) -> "Tensor":
        return constant(self.builder, other) - self

    def __rtruediv__(self, other: float) -> "Tensor":
        return constant(self.builder, float(other)) / self

    def __neg__(self) -> "Tensor":
        return self * -1

    def __lt__(self, other: "Operand") -> "Tensor":
        return apply("less", *alike(self, other))

    def __gt__(self, other: "Operand") -> "Tensor":
        return apply("less", *reversed(alike(self, other)))

    def __le__(self, other: "Operand") -> "Tensor":
        return (self < other) | self.equals(other)

    def __ge__(self, other: "Operand") -> "Tensor":
        return (self > other) | self.equals(other)

    def equals(self, other: "Operand") -> "Tensor":
        return apply("equal", *alike(self, other))

    def __and__(self, other: "Operand") -> "Tensor":
        return apply("and", *alike(self, other, BOOL))

    def __or__(self, other: "Operand") -> "Tensor":
        return apply("or", *alike(self, other, BOOL))

    def __xor__(self, other: "Operand") -> "Tensor":
        return apply("xor", *alike(self, other, BOOL))

    def __invert__(self) -> "Tensor":
        return self ^ (True if self.type == BOOL else -1)

    def unit(self, axes: Axes = None) -> "Tensor":
        """Return the largest power of two in any element. Reductions keep their axes, at size 1."""
        return self._reduce("unit", axes)

    def sum(self, axes: Axes = None, *, unit: "Operand | None" = None) -> "Tensor":
        """Add exactly, after rounding floats to 30 bits. A known `unit` saves finding it."""
        listed = [axis for axis in self.axes(axes) if self.shape[axis] != 1]
        x = self.to(INTEGER) if self.type == BOOL else self
        if not listed or not self.size or x.type == INTEGER:
            return x._reduce("sum", listed) if listed else x
        unit = x.unit(listed) if unit is None else unit
        total = (x.detach() * (2.0**TERM_BITS / unit))._reduce("sum", listed)
        total = total * (unit * 2.0**-TERM_BITS)
        return total.with_gradient([x], lambda g: [g.expand(x.shape)])

    def mean(self, axes: Axes = None) -> "Tensor":
        return self.sum(axes) / math.prod(self.shape[axis] for axis in self.axes(axes))

    def max(self, axes: Axes = None) -> "Tensor":
        """Return the largest element. Those that tie share its gradient."""
        if self.type == BOOL:
            return self.to(INTEGER).max(axes).to(BOOL)
        largest = self._reduce("max", axes)

        def backward(g: Tensor) -> list[Tensor]:
            is_largest = self.equals(largest)
            return [where(is_largest, g / is_largest.sum(axes), 0)]

        return largest.with_gradient([self], backward)

    def _reduce(self, primitive: str, axes: Axes) -> "Tensor":
        listed = self.axes(axes)
        shape = tuple(1 if axis in listed else size for axis, size in enumerate(self.shape))
        if not self.size:
            return full(self.builder, shape, 0, self.type)
        pairs = enumerate(zip(self.shape, self.view.strides, strict=True))
        walked = tuple(size if step or axis in listed else 1 for axis, (size, step) in pairs)
        order = views.memory_order(self.view)
        source = self.restrided(walked, self.view.strides).permute(order).view
        places = tuple(place for place, axis in enumerate(order) if axis in listed)
        kept = tuple(map(min, shape, walked))
        value = self.builder.add(Node(primitive, self.type, math.prod(kept), (source,), places))
        return _result(self.builder, value, self.type, kept, order).expand(shape)


Operand = Tensor | float


class Piece(NamedTuple):
    """This is the gradient of one region of a tensor."""

    whole: Tensor
    ranges: tuple[range, ...]
    gradient: Tensor

    @classmethod
    def total(cls, terms: Sequence["Piece"]) -> Tensor:
        layers: list[list[Piece]] = [[]]
        for piece in terms:
            if any(piece.may_overlap(other) for other in layers[-1]):
                layers.append([])
            layers[-1].append(piece)
        whole = terms[0].whole
        order = views.memory_order(whole.view)
        first, *others = (
            assemble(whole.shape, [(piece.ranges, piece.gradient) for piece in layer], order)
            for layer in layers
        )
        return sum(others, first)

    def may_overlap(self, other: "Piece") -> bool:
        return all(
            a
            and b
            and a[0] <= b[-1]
            and b[0] <= a[-1]
            and (a[0] - b[0]) % math.gcd(a.step, b.step) == 0
            for a, b in zip(self.ranges, other.ranges, strict=True)
        )


def placeholder(builder: Builder, name: str, dtype: str, shape: Sequence[int]) -> Tensor:
    """Return an input. Any NumPy float arrives as float32, and any integer as int64."""
    kind, shape = type_of(dtype), tuple(shape)
    if 0 in shape:
        return full(builder, shape, 0, kind)
    value = builder.add(Node("input", kind, math.prod(shape), numbers=shape, name=name))
    return _result(builder, value, kind, shape)


def type_of(dtype: Any) -> Type:
    kind = np.dtype(dtype).kind
    return FLOAT if kind == "f" else BOOL if kind == "b" else INTEGER


def constant(builder: Builder, elements: Any, kind: Type | None = None) -> Tensor:
    """Return a number or a small array that travels inside the program."""
    array = np.asarray(elements)
    kind = kind or type_of(array.dtype)
    if not array.size:
        return full(builder, array.shape, 0, kind)
    with np.errstate(over="ignore"):
        array = array.astype(kind)
    numbers = array.view(np.uint32) if kind == FLOAT else array.astype(np.int64)
    value = builder.add(Node("constant", kind, array.size, numbers=tuple(numbers.ravel().tolist())))
    return _result(builder, value, kind, array.shape)


def full(builder: Builder, shape: Sequence[int], number: float, kind: Type = FLOAT) -> Tensor:
    one = constant(builder, float(number)).to(DIGIT) if kind == DIGIT else None
    value = (one or constant(builder, number, kind)).view.value
    return Tensor(builder, View(value, tuple(shape), (0,) * len(shape)), kind)


def iota(builder: Builder, size: int, trailing: int = 0) -> Tensor:
    """Return the integers from 0 to below `size`, with `trailing` more axes of size 1."""
    shape = (size,) + (1,) * trailing
    if not size:
        return full(builder, shape, 0, INTEGER)
    return _result(builder, builder.add(Node("iota", INTEGER, size)), INTEGER, shape)


def emit(
    primitive: str, kind: Type, shape: Shape, *operands: Tensor, numbers: Shape = ()
) -> Tensor:
    """Add any primitive, and return its result with this shape and no gradient."""
    builder, read = operands[0].builder, tuple(operand.view for operand in operands)
    if not (math.prod(shape) and all(view.size for view in read)):
        return full(builder, shape, 0, kind)
    value = builder.add(Node(primitive, kind, math.prod(shape), read, numbers))
    return _result(builder, value, kind, shape)


def apply(primitive: str, *operands: Tensor) -> Tensor:
    """Apply an elementwise primitive to tensors of one shape. The result has no gradient."""
    builder, shape, read = operands[0].builder, operands[0].shape, [x.view for x in operands]
    kind = ELEMENTWISE[primitive].get(tuple(operand.type for operand in operands))
    if kind is None:
        raise ProgramError(f"{primitive} does not take {' and '.join(x.type for x in operands)}")
    if 0 in shape:
        return full(builder, shape, 0, kind)
    # An axis along which every operand repeats itself is computed once.
    walked = tuple(size if any(v.strides[n] for v in read) else 1 for n, size in enumerate(shape))
    order = views.memory_order(max(read, key=_distinct_elements))
    strides = (views.permuted(view.strides, order) for view in read)
    sizes, steps = views.merged(views.permuted(walked, order), *strides)
    read = [
        View(view.value, sizes, own, view.offset) for view, own in zip(read, steps, strict=True)
    ]
    value = builder.add(Node(primitive, kind, math.prod(sizes), tuple(read)))
    return _result(builder, value, kind, walked, order).expand(shape)


def alike(first: Tensor, second: Operand, least: Type = INTEGER) -> tuple[Tensor, Tensor]:
    """Bring two operands to one shape, and to the widest of their types and `least`."""
    if not isinstance(second, Tensor):
        is_float = FLOAT in (first.type, least)
        second = constant(first.builder, float(second) if is_float else second)
    kind = max(first.type, second.type, least, key=_WIDENING.index)
    shape = first.shape if not second.ndim else np.broadcast_shapes(first.shape, second.shape)
    return first.to(kind).expand(shape), second.to(kind).expand(shape)


def where(condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
    if not isinstance(chosen, Tensor):
        chosen = constant(condition.builder, chosen)
    a, b = alike(chosen, otherwise, BOOL)
    if a.type == BOOL:
        return (condition & a) | (~condition & b)
    shape = np.broadcast_shapes(condition.shape, a.shape)
    a, b = a.expand(shape), b.expand(shape)
    return apply("select", condition.expand(shape), a, b).with_gradient(
        [a, b], lambda g: [where(condition, g, 0), where(condition, 0.0, g) if b.learns else None]
    )


def assemble(
    shape: Shape, pieces: Sequence[tuple[Sequence[range], Tensor]], order: Sequence[int]
) -> Tensor:
    """Write each piece to its region of zeros, in turn. `order` is the result's in memory."""
    first, strides = pieces[0][1], views.strides_in_order(shape, order)
    pieces = [(ranges, piece) for ranges, piece in pieces if piece.size]
    if not pieces:
        return full(first.builder, shape, 0, first.type)
    read = tuple(piece.detach().permute(order).view for _, piece in pieces)
    regions = (_region(ranges, strides) for ranges, _ in pieces)
    places = tuple(
        View(0, views.permuted(sizes, order), views.permuted(steps, order), offset)
        for sizes, steps, offset in regions
    )
    value = first.builder.add(Node("assemble", first.type, math.prod(shape), read, places=places))
    return _result(first.builder, value, first.type, shape, order).with_gradient(
        [piece for _, piece in pieces], lambda g: [g.region(ranges) for ranges, _ in pieces]
    )


def finish(outputs: Mapping[str, Tensor]) -> Program:
    """Return the program that computes these tensors. It takes only the inputs that they need."""
    builder = next(iter(outputs.values())).builder
    return pruned(builder.nodes, {name: tensor.view for name, tensor in outputs.items()})


def _result(
    builder: Builder, value: int, kind: Type, shape: Shape, order: Sequence[int] | None = None
) -> Tensor:
    strides = views.dense_strides(shape) if order is None else views.strides_in_order(shape, order)
    return Tensor(builder, View(value, (), ()), kind).restrided(shape, strides)


def _region(ranges: Sequence[range], strides: Shape) -> tuple[Shape, Shape, int]:
    pairs = list(zip(ranges, strides, strict=True))
    steps = tuple(each.step * stride for each, stride in pairs)
    return tuple(map(len, ranges)), steps, sum(each.start * stride for each, stride in pairs)


def _distinct_elements(view: View) -> int:
    return math.prod(size for size, step in zip(view.shape, view.strides, strict=True) if step)
