"""Run programs with torch's own operations, one at a time, on any device that torch has.

Each operation used here is exact or is one of IEEE 754, on every device. Operands are always
tensors on the device, since CUDA divides by a Python number through its reciprocal.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Literal

import torch
from numpy.typing import NDArray
from torch import Tensor

from market.compute.program import composites
from market.compute.program.cost import unchanging
from market.compute.program.machines.economy import economical
from market.compute.program.machines.interface import (
    Buffer,
    DeviceError,
    Fixed,
    check_input,
    constant_array,
    given,
    is_narrow,
    keys_of,
    widened,
)
from market.compute.program.primitives import (
    BOOL,
    CANONICAL_NAN,
    DIGIT,
    FLOAT,
    INTEGER,
    LARGEST_DIGIT,
    LARGEST_INTEGER,
    LARGEST_TERM,
    RANDOM_STEPS,
    SMALLEST_UNIT,
    Node,
    Program,
    ProgramError,
    View,
    product_shapes,
)

Products = Literal["int8", "float64"]
_DTYPES = {FLOAT: torch.float32, INTEGER: torch.int64, BOOL: torch.bool, DIGIT: torch.int16}
_OUT_OF_MEMORY = re.compile("can't allocate memory|bad_alloc|out of memory|ALLOC_FAILED")
_INT8_TERMS = 1 << 16
"""A sum of this many products of two halves fits in 32 bits."""
_INT8_MULTIPLE = 32
"""CUDA multiplies int8 matrices only if their sides are large and round enough."""
_LEAST_INT8_WORK = 1 << 24


class TorchMachine:
    def __init__(self, device: str, products: Products, least_int8: int = _LEAST_INT8_WORK) -> None:
        """Products of fewer than `least_int8` multiplications each use float64 in any case."""
        self.name = f"torch {torch.__version__} on {device}, {products} products"
        self.device = torch.device(device)
        self.least_int8 = least_int8 if products == "int8" else math.inf

    @property
    def threads(self) -> int:
        return torch.get_num_threads()

    @threads.setter
    def threads(self, count: int) -> None:
        torch.set_num_threads(count if self.device.type == "cpu" else 1)

    def put(self, array: NDArray[Any]) -> Buffer:
        with _device_errors():
            return torch.from_numpy(widened(array, copy=True)).to(self.device)

    def get(self, buffer: Buffer) -> NDArray[Any]:
        with _device_errors():
            array: NDArray[Any] = buffer.cpu().numpy()
        return array

    def empty(self, size: int) -> Buffer:
        with _device_errors():
            return torch.empty(size, device=self.device)

    def load(self, program: Program, fixed: Fixed | None = None) -> "LoadedProgram":
        with _device_errors():
            return LoadedProgram(self, program, fixed or Fixed())


class LoadedProgram:
    def __init__(self, machine: TorchMachine, program: Program, fixed: Fixed) -> None:
        program = economical(program, fixed)
        self._machine, self._program = machine, program
        nodes, once = program.nodes, unchanging(program.nodes, fixed.arrays)
        self._wanted = [number for number in range(len(nodes)) if number not in once]
        self._returned = {view.value for view in program.outputs.values()}
        read = {view.value for number in self._wanted for view in nodes[number].operands}
        needed, keys = once & (read | self._returned), keys_of(nodes, once)
        known = {n: each for n in once if (each := fixed.derived.get(keys[n])) is not None}
        reached = set(needed)
        for number in sorted(once - known.keys(), reverse=True):
            if number in reached:
                reached.update(view.value for view in nodes[number].operands)
        values = self._compute(sorted(reached - known.keys()), known, fixed.arrays, needed)
        self._kept = {number: values[number] for number in needed}
        fixed.derived.update({keys[number]: value for number, value in self._kept.items()})

    def __call__(
        self, inputs: Mapping[str, Buffer], into: Mapping[str, Buffer] | None = None
    ) -> dict[str, Buffer]:
        with _device_errors():
            values = self._compute(self._wanted, self._kept, inputs, self._returned)
            outputs = {n: _returned(values, view) for n, view in self._program.outputs.items()}
            for name in outputs.keys() & (into := into or {}).keys():
                if (into[name].dtype, into[name].numel()) != (
                    outputs[name].dtype,
                    outputs[name].numel(),
                ):
                    raise ProgramError(f"the program's output {name!r:.80} does not fit its buffer")
                outputs[name] = into[name].copy_(outputs[name].view(into[name].shape))
        return outputs

    def _compute(
        self,
        wanted: list[int],
        known: dict[int, Tensor],
        inputs: Mapping[str, Buffer],
        kept: set[int],
    ) -> dict[int, Tensor]:
        nodes, values = self._program.nodes, dict(known)
        last_reader = {view.value: number for number in wanted for view in nodes[number].operands}
        for number in wanted:
            node = nodes[number]
            operands = [_read(values, view) for view in node.operands]
            values[number] = self._value(node, operands, inputs).contiguous().view(-1)
            for view in node.operands:
                if last_reader[view.value] == number and view.value not in kept:
                    values.pop(view.value, None)
        return values

    def _value(self, node: Node, operands: list[Tensor], inputs: Mapping[str, Buffer]) -> Tensor:
        machine = self._machine
        match node.primitive:
            case "input" if is_narrow(node):
                stored = torch.from_numpy(inputs[node.name].reshape(-1).view("uint8").copy())
                return stored.view(getattr(torch, node.type)).to(machine.device)
            case "copy":
                return operands[0].to(_DTYPES[node.type], copy=True)
            case "input":
                found = given(inputs, node)
                tensor: Tensor = found if isinstance(found, Tensor) else machine.put(found)
                check_input(node, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
                return tensor
            case "constant" | "iota":
                return torch.from_numpy(constant_array(node)).to(machine.device)
            case "product":
                return _product(node, operands[0], operands[1], machine.least_int8)
        if node.primitive in _ELEMENTWISE:
            return _apply(node.primitive, *operands)
        return _OTHERS[node.primitive](node, *operands)


@contextmanager
def _device_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(reason):
            raise MemoryError(reason) from None
        raise DeviceError(reason) from error


def _read(values: Mapping[int, Tensor], view: View) -> Tensor:
    value = values[view.value]
    return value.as_strided(view.shape, view.strides, value.storage_offset() + view.offset)


def _returned(values: Mapping[int, Tensor], view: View) -> Tensor:
    tensor = _read(values, view).clone(memory_format=torch.contiguous_format)
    if tensor.is_floating_point():
        tensor.view(torch.int32).masked_fill_(tensor.isnan(), CANONICAL_NAN)
    return tensor


@lru_cache(maxsize=256)
def _number(number: float, device: torch.device) -> Tensor:
    return torch.tensor(number, dtype=torch.float32, device=device)


def _apply(primitive: str, *operands: Tensor) -> Tensor:
    return _ELEMENTWISE[primitive](*operands)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a / b
    is_trivial = (b == 0) | (b == -1)
    return torch.where(
        is_trivial, a * b, a.div(b.masked_fill(is_trivial, 1), rounding_mode="floor")
    )


def _sqrt(x: Tensor) -> Tensor:
    """A float64 root is within a last bit on every device, and so rounds to the right float32."""
    return x.double().sqrt().float()


def _exponent_bits(x: Tensor) -> Tensor:
    return x.view(torch.int32) & 0x7F800000


def _power_of_two(x: Tensor) -> Tensor:
    return ((x.nan_to_num(-127).clamp(-127, 128).int() + 127) << 23).view(torch.float32)


def _clamped(x: Tensor, largest: int) -> Tensor:
    return x.nan_to_num(0).clamp_(-float(largest), float(largest))


def _random(bits: Tensor) -> Tensor:
    def shifted(bits: Tensor, shift: int) -> Tensor:
        return (bits >> shift) & ((1 << (64 - shift)) - 1)

    for shift, factor in RANDOM_STEPS:
        bits = (bits ^ shifted(bits, shift) if shift else bits) * (factor - 2**64)
    return shifted(bits, 40).float() * 2.0**-24


_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "copy": Tensor.clone,
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": _divide,
    "sqrt": _sqrt,
    "round": torch.round,
    "floor": torch.floor,
    "exponent": lambda x: ((_exponent_bits(x) >> 23) - 127).float(),
    "power_of_two": _power_of_two,
    "exp": lambda x: composites.exp(x, _apply, lambda number: _number(number, x.device)),
    "less": torch.lt,
    "equal": torch.eq,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "select": torch.where,
    "to_float": Tensor.float,
    "to_integer": lambda x: (_clamped(x, LARGEST_INTEGER) if x.is_floating_point() else x).long(),
    "to_digit": lambda x: _clamped(x, LARGEST_DIGIT).round_().short(),
    "random": _random,
}


def _terms(x: Tensor) -> Tensor:
    return _clamped(x, LARGEST_TERM).round_().long() if x.is_floating_point() else x


def _to_keys(x: Tensor) -> Tensor:
    """Return integers in the order of the elements, where both zeros are one and NaN is last."""
    if not x.is_floating_point():
        return x
    bits = x.view(torch.int32)
    return torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).masked_fill_(x.isnan(), CANONICAL_NAN)


def _from_keys(keys: Tensor) -> Tensor:
    if keys.dtype == torch.int64:
        return keys
    return torch.where(keys < 0, -keys | -(2**31), keys).view(torch.float32)


def _across(reduce: Callable[..., Tensor], node: Node, x: Tensor) -> Tensor:
    """Reduce the node's axes. Given none, torch would reduce them all."""
    return reduce(x, node.numbers) if node.numbers else x.clone()


def _scatter(node: Node, x: Tensor, indices: Tensor, reduction: str, nothing: int) -> Tensor:
    """Combine integers, whose result does not depend on the order. A spare place takes strays."""
    places = indices.masked_fill((indices < 0) | (indices >= node.size), node.size)
    totals = x.new_full((node.size + 1,), nothing)
    return totals.scatter_reduce_(0, places.reshape(-1), x.reshape(-1), reduction)[:-1]


def _scatter_max(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    least = -0x7F800000 if node.type == FLOAT else -(2**63)
    return _from_keys(_scatter(node, _to_keys(x), indices, "amax", least))


def _take(node: Node, table: Tensor, indices: Tensor) -> Tensor:
    is_outside = (indices < 0) | (indices >= len(table))
    found = table.index_select(0, indices.masked_fill(is_outside, 0).reshape(-1))
    return found.masked_fill_(is_outside.reshape(-1), math.nan if found.is_floating_point() else 0)


def _assemble(node: Node, *pieces: Tensor) -> Tensor:
    result = pieces[0].new_zeros(node.size)
    for piece, place in zip(pieces, node.places, strict=True):
        result.as_strided(place.shape, place.strides, place.offset).copy_(piece)
    return result


_OTHERS: dict[str, Callable[..., Tensor]] = {
    "sum": lambda node, x: _across(torch.sum, node, _terms(x)).to(x.dtype),
    "max": lambda node, x: _from_keys(_across(torch.amax, node, _to_keys(x))),
    "unit": lambda node, x: (
        _across(torch.amax, node, _exponent_bits(x)).view(torch.float32).clamp(min=SMALLEST_UNIT)
    ),
    "scatter_sum": lambda node, x, indices: _scatter(node, _terms(x), indices, "sum", 0).to(
        x.dtype
    ),
    "scatter_max": _scatter_max,
    "take": _take,
    "argsort": lambda _, x: _to_keys(x).argsort(dim=-1, stable=True),
    "assemble": _assemble,
}


def _product(node: Node, left: Tensor, right: Tensor, least_int8: float) -> Tensor:
    batch, rows, columns, inner = map(math.prod, product_shapes(node))
    left, right = left.reshape(batch, rows, inner), right.reshape(batch, columns, inner)
    if rows * columns * inner >= least_int8:
        return torch.stack([_product_of_halves(*pair) for pair in zip(left, right, strict=True)])
    # Some builds hand a product with one term to a compiler.
    sums = left.double() * right.double().mT if inner == 1 else left.double() @ right.double().mT
    return (sums + 0).float()


def _product_of_halves(left: Tensor, right: Tensor) -> Tensor:
    """Split each digit into 256 * high + low, and multiply the halves as int8 matrices."""
    total = left.new_zeros(len(left), len(right), dtype=torch.int64)
    for a, b in zip(left.split(_INT8_TERMS, 1), right.split(_INT8_TERMS, 1), strict=True):  # type: ignore[no-untyped-call]
        a, b = _halves(a), _halves(b)
        sums = torch._int_mm(a, b.T).view(2, len(a) // 2, 2, len(b) // 2)
        sums = sums[:, : len(left), :, : len(right)]
        total.add_(sums[1, :, 1]).add_(sums[0, :, 1] + sums[1, :, 0], alpha=1 << 8)
        total.add_(sums[0, :, 0], alpha=1 << 16)
    return total.float()


def _halves(digits: Tensor) -> Tensor:
    """Return the high halves of a matrix above the low ones, each filled with zeros."""
    lines, terms = (-(-size // _INT8_MULTIPLE) * _INT8_MULTIPLE for size in digits.shape)
    halves = digits.new_zeros(2, lines, terms, dtype=torch.int8)
    high = (digits + 128) >> 8
    halves[0, : len(digits), : digits.shape[1]] = high
    halves[1, : len(digits), : digits.shape[1]] = digits - (high << 8)
    return halves.view(2 * lines, terms)
