"""Fill, add, scale, measure and step a stage's tensors, each with a small program."""

import math
from collections.abc import Mapping
from typing import Literal

from market.compute.program.building.builder import Builder
from market.compute.program.building.functions import absolute, sqrt
from market.compute.program.building.tensor import Tensor, finish, full, placeholder, where
from market.compute.program.checker import check
from market.compute.program.machines.interface import Buffer, Loaded, Machine
from market.compute.program.primitives import FLOAT, Shape
from market.compute.program.tensors import Array
from market.compute.stages.calls import Order, Rule
from market.compute.stages.recent import Recent
from market.compute.training.descent import Descent
from market.compute.training.learning import Optimizer

_KEPT_PROGRAMS = 512
_Operation = Literal["zeros", "copy", "add", "scale", Order]
_Key = tuple[_Operation, Shape, str]


class Upkeep:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._programs = Recent[_Key, Loaded](_KEPT_PROGRAMS)
        self._descents = Recent[tuple[Optimizer, Shape], Descent](_KEPT_PROGRAMS)

    def zeros(self, shape: Shape) -> Buffer:
        return self._programs.get(("zeros", shape, FLOAT), self._load)({})["x"]

    def copy(self, target: Buffer, source: Array) -> None:
        self._change("copy", target, source, source.dtype.name)

    def add(self, target: Buffer, term: Buffer) -> None:
        self._change("add", target, term)

    def scale(self, target: Buffer, factor: Array) -> None:
        """A factor of zero also clears what is not finite."""
        self._change("scale", target, factor)

    def norm(self, buffer: Buffer, order: Order) -> Array:
        loaded = self._programs.get((order, tuple(buffer.shape), FLOAT), self._load)
        return self._machine.get(loaded({"x": buffer})["norm"])

    def descend(
        self, rule: Rule, weights: Buffer, gradient: Buffer, moments: Mapping[str, Buffer]
    ) -> None:
        if math.prod(shape := tuple(weights.shape)):
            descent = self._descents.get(
                (rule.optimizer, shape), lambda key: Descent(self._machine, key[0], (key[1],))
            )
            weights, gradient = weights.reshape(-1), gradient.reshape(-1)
            descent.take(weights, gradient, moments, rule.lr, rule.number, scale=1.0)

    def _change(self, name: _Operation, target: Buffer, other: Buffer, dtype: str = FLOAT) -> None:
        loaded = self._programs.get((name, tuple(target.shape), dtype), self._load)
        loaded({"x": target, "other": other}, {"x": target})

    def _load(self, key: _Key) -> Loaded:
        program = finish(_outputs(*key))
        check(program)
        return self._machine.load(program)


def _outputs(operation: _Operation, shape: Shape, dtype: str) -> dict[str, Tensor]:
    builder = Builder()
    x = placeholder(builder, "x", dtype, shape)
    other = placeholder(builder, "other", dtype, () if operation == "scale" else shape)
    match operation:
        case "zeros":
            return {"x": full(builder, shape, 0)}
        case "copy":
            return {"x": other}
        case "add":
            return {"x": x + other}
        case "scale":
            return {"x": where(other.equals(0), 0.0, x * other)}
        case "inf":
            return {"norm": absolute(x).max().reshape(())}
    # A sum rounds its terms at the scale of the largest, so each row is added up by itself first.
    total = (absolute(x) if operation == "1" else x * x).sum(-1).sum().reshape(())
    return {"norm": total if operation == "1" else sqrt(total)}
