"""Try a machine on every primitive, with edge cases and the worst operands for its products.

A machine is used only if it gives the digests that the reference gives.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from market.compute.program.building.builder import Builder
from market.compute.program.building.indexing import pad
from market.compute.program.building.tensor import Tensor, apply, emit, finish, iota, placeholder
from market.compute.program.machines.interface import Fixed, Machine
from market.compute.program.primitives import (
    BOOL,
    DIGIT,
    ELEMENTWISE,
    FLOAT,
    INTEGER,
    REDUCTIONS,
    SCATTERS,
    Program,
    Shape,
    Type,
)

Arrays = dict[str, NDArray[Any]]

DIGESTS = {
    "elementwise primitives": "c86a9ac0639ded82f75a106639671832",
    "reductions": "eafa9bf2866699410cf383b9901b35f4",
    "indexing": "0e0dde6fee002d7eb7becd33bbe14aa7",
    "products": "5befd6efe1ac4b61bd8e891c8200293f",
}
"""A test compares these with the reference."""

_SIZES = (0.0, 1e-45, 3e-39, 2.0**-126, 1e-25, 0.49999997, 0.5, 1.0, 1.5, 2.5, 87.5, 88.5, 126.5)
_LARGE = (127.5, 16383.5, 2.0**23 + 1, 2.0**30, 2.0**62, 1e19, 3.4028235e38, math.inf, math.nan)
EDGES: dict[Type, NDArray[Any]] = {
    FLOAT: np.array([x * sign for x in _SIZES + _LARGE for sign in (1, -1)], np.float32),
    INTEGER: np.array(
        [0, 1, -1, 2, -7, 2**24 + 1, 2**31, -(2**32), 2**60 + 2**36 + 1, 2**63 - 1, -(2**63)]
    ),
    BOOL: np.array([False, True]),
}
_PRODUCTS = ((1, 1, 1, 1), (2, 9, 17, 7), (1, 8, 50, 130), (1, 2, 3, 4200))
"""These give the batch, rows, columns and terms of each product."""
_OVERFLOWING_TERMS = 140_000
"""So many products of the largest halves of digits overflow 32 bits."""


class Vector(NamedTuple):
    name: str
    program: Program
    inputs: Arrays


class _Case:
    """This makes a program's inputs, from a hash and not from any library's random numbers."""

    def __init__(self) -> None:
        self.builder = Builder()
        self.inputs: Arrays = {}

    def given(self, array: NDArray[Any]) -> Tensor:
        self.inputs[name := str(len(self.inputs))] = array
        return placeholder(self.builder, name, array.dtype.name, array.shape)

    def drawn(self, kind: Type, shape: Shape) -> NDArray[Any]:
        """Return numbers of many sizes and both signs."""
        noise = hashlib.shake_128(f"{len(self.inputs)}{shape}".encode()).digest(
            8 * math.prod(shape)
        )
        words = np.frombuffer(noise, "<i8").reshape(shape)
        if kind == FLOAT:
            return np.asarray((words >> 40) / 2.0 ** (8 + (words & 31)), np.float32)
        return np.asarray(words >> (words & 63) if kind == INTEGER else words < 0)


def _elementwise(case: _Case) -> Iterator[Tensor]:
    for primitive, signatures in ELEMENTWISE.items():
        for kinds in signatures:
            given: list[Type] = [FLOAT if kind == DIGIT else kind for kind in kinds]
            edges = [EDGES[kind][:: 7 if len(kinds) > 2 and kind != BOOL else 1] for kind in given]
            grids = np.meshgrid(*edges)
            operands = [
                case.given(np.concatenate([grid.ravel(), case.drawn(kind, (203,))])).to(wanted)
                for grid, kind, wanted in zip(grids, given, kinds, strict=True)
            ]
            result = apply(primitive, *operands)
            yield result.to(FLOAT) if result.type == DIGIT else result


def _reductions(case: _Case) -> Iterator[Tensor]:
    for primitive, signatures in REDUCTIONS.items():
        for (kind,) in signatures:
            pairs = case.given(np.stack(np.meshgrid(EDGES[kind], EDGES[kind]), -1))
            yield emit(primitive, kind, pairs.shape[:2], pairs, numbers=(2,))
            x = case.given(case.drawn(kind, (3, 37, 19)))
            for axes in ((), (0,), (2,), (0, 2), (0, 1, 2)):
                shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
                yield emit(primitive, kind, shape, x, numbers=axes)


def _indexing(case: _Case) -> Iterator[Tensor]:
    indices = case.given(np.concatenate([EDGES[INTEGER], case.drawn(INTEGER, (89,)) % 40]))
    yield iota(case.builder, 5)
    for kind in (FLOAT, INTEGER, BOOL):
        x = case.given(np.concatenate([EDGES[kind], case.drawn(kind, (100,))])[:100])
        yield emit("take", kind, indices.shape, x[1:70:2], indices)
        yield pad(x.reshape((10, 10)).transposed, ((1, 2), (3, -1)))
        if kind != BOOL:
            yield from (emit(primitive, kind, (45,), x, indices) for primitive in SCATTERS)
            yield emit("argsort", INTEGER, (2, 50), x.reshape((2, 50)))


def _products(case: _Case) -> Iterator[Tensor]:
    def product(a: Tensor, b: Tensor) -> Tensor:
        shape = (*a.shape[:2], b.shape[1])
        return emit("product", FLOAT, shape, a, b, numbers=(1, 1))

    for (batch, rows, columns, terms), is_turned in itertools.product(_PRODUCTS, (False, True)):
        shapes = [(batch, terms, n) if is_turned else (batch, n, terms) for n in (rows, columns)]
        a, b = (case.given(case.drawn(FLOAT, shape)).to(DIGIT) for shape in shapes)
        yield product(a.transposed, b.transposed) if is_turned else product(a, b)
    # The largest digits, and those with the largest low halves, would saturate a lesser kernel.
    worst = case.given(np.array([[[16383], [-16383], [16256]]], np.float32)).to(DIGIT)
    for terms in (64, 4096, _OVERFLOWING_TERMS):
        yield product(*[worst.expand((1, 3, terms))] * 2)


_CASES: dict[str, Callable[[_Case], Iterator[Tensor]]] = dict(
    zip(DIGESTS, (_elementwise, _reductions, _indexing, _products), strict=True)
)


def vectors() -> Iterator[Vector]:
    for name, write in _CASES.items():
        case = _Case()
        outputs = {str(number): tensor for number, tensor in enumerate(write(case))}
        yield Vector(name, finish(outputs), case.inputs)


def digest(outputs: Mapping[str, NDArray[Any]]) -> str:
    hasher = hashlib.sha256()
    for name in sorted(outputs):
        hasher.update(outputs[name].tobytes())
    return hasher.hexdigest()[:32]


def failed_vectors(machine: Machine) -> list[str]:
    """Return the names of the vectors for which a machine gives other bits than the reference."""
    failed = []
    for name, program, inputs in vectors():
        # Some inputs are fixed, so that what is computed once is tried too.
        fixed = Fixed(dict(list(inputs.items())[1::4]))
        outputs = machine.load(program, fixed)(inputs)
        if digest({key: machine.get(each) for key, each in outputs.items()}) != DIGESTS[name]:
            failed.append(name)
    return failed
