"""The machine of a processor keeps its buffers in NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from market.compute.program.cost import unchanging
from market.compute.program.machines.cpu.fusion import OUTPUT
from market.compute.program.machines.cpu.kernels import address_of, aligned_bytes, load_kernels
from market.compute.program.machines.cpu.plan import ABSOLUTE, FIRST_BUFFER, Address, Plan
from market.compute.program.machines.cpu.planner import Planner, bytes_of
from market.compute.program.machines.cpu.product_steps import PACK
from market.compute.program.machines.economy import economical
from market.compute.program.machines.interface import (
    Buffer,
    Fixed,
    check_input,
    constant_array,
    given,
    is_narrow,
    keys_of,
    widened,
)
from market.compute.program.primitives import DIGIT, SOURCES, Node, Program, ProgramError, View


class CpuMachine:
    def __init__(self, build: str) -> None:
        self.name = f"{build} kernels"
        self.kernels = load_kernels(build)
        self._threads = 1

    @property
    def threads(self) -> int:
        return self._threads

    @threads.setter
    def threads(self, count: int) -> None:
        """A sandbox forbids new threads, so ask for the most that will be needed before it."""
        self._threads = self.kernels.start_threads(count)

    def put(self, array: NDArray[Any]) -> Buffer:
        array = widened(array)
        buffer = _new(array.dtype.name, array.shape)
        buffer[...] = array
        return buffer

    def get(self, buffer: Buffer) -> NDArray[Any]:
        return np.asarray(buffer)

    def empty(self, size: int) -> Buffer:
        return _new("float32", (size,))

    def load(self, program: Program, fixed: Fixed | None = None) -> "LoadedProgram":
        return LoadedProgram(self, program, fixed or Fixed())


class LoadedProgram:
    def __init__(self, machine: CpuMachine, program: Program, fixed: Fixed) -> None:
        self._machine, self._arena = machine, machine.kernels.arena()
        program = economical(program, fixed)
        self._nodes = nodes = _with_planned_nodes(program, unchanging(program.nodes, fixed.arrays))
        self._outputs = {
            n: (program.nodes[v.value].type, v.shape) for n, v in program.outputs.items()
        }
        once = unchanging(nodes, fixed.arrays)
        self._inputs = [
            n for n, node in enumerate(nodes) if node.primitive == "input" and n not in once
        ]
        self._written = [n for n, node in enumerate(nodes) if node.primitive == OUTPUT]
        self._wanted = [
            n for n, node in enumerate(nodes) if n not in once and node.primitive != "input"
        ]
        read = {view.value for n in self._wanted for view in nodes[n].operands}
        self._kept = self._derive(once & read, once, fixed)
        self._plans: dict[int, Plan] = {}

    def __call__(
        self, inputs: Mapping[str, Buffer], into: Mapping[str, Buffer] | None = None
    ) -> dict[str, Buffer]:
        nodes, into, threads = self._nodes, into or {}, self._machine.threads
        arrays = [_adopted(nodes[number], inputs) for number in self._inputs]
        outputs = {n: into[n] if n in into else _new(*form) for n, form in self._outputs.items()}
        for number in self._written:
            node = nodes[number]
            arrays.append(buffer := outputs[node.name])
            is_usable = buffer.flags.c_contiguous and buffer.flags.behaved
            if not (is_usable and buffer.dtype == node.type and buffer.size == node.size):
                raise ProgramError(
                    f"the program's output {node.name!r:.80} does not fit its buffer"
                )
        if threads not in self._plans:
            homes = _homes_of(self._kept)
            homes |= {
                n: Address(b) for b, n in enumerate(self._inputs + self._written, FIRST_BUFFER)
            }
            self._plans[threads] = self._plan(homes, self._wanted)
        self._run(self._plans[threads], arrays)
        return outputs

    def _plan(self, homes: Mapping[int, Address], wanted: list[int]) -> Plan:
        machine = self._machine
        return Planner(self._nodes, homes, machine.kernels.codes, machine.threads).plan(wanted)

    def _run(self, plan: Plan, arrays: list[Buffer]) -> None:
        addresses = list(map(address_of, arrays))
        self._machine.kernels.run(plan, self._arena, addresses, self._machine.threads)

    def _derive(self, needed: set[int], once: set[int], fixed: Fixed) -> dict[int, Buffer]:
        """Return the `needed` values that never change, and compute those that `fixed` lacks."""
        nodes, keys = self._nodes, keys_of(self._nodes, once)
        arrays, reached, missing = {}, set(needed), []
        for number in sorted(once, reverse=True):
            node = nodes[number]
            if number not in reached:
                continue
            if node.primitive in SOURCES:
                arrays[number] = _adopted(node, fixed.arrays) if node.name else constant_array(node)
            elif (known := fixed.derived.get(keys[number])) is not None:
                arrays[number] = known
            else:
                missing.append(number)
                reached.update(view.value for view in node.operands)
        new = {number: aligned_bytes(bytes_of(nodes[number])) for number in needed - arrays.keys()}
        if missing:
            self._run(self._plan(_homes_of(arrays | new), missing[::-1]), [])
        fixed.derived.update({keys[number]: array for number, array in new.items()})
        return {number: array for number, array in (arrays | new).items() if number in needed}


def _with_planned_nodes(program: Program, once: set[int]) -> list[Node]:
    """Pack each fixed factor of columns, and copy each output as soon as its value exists."""
    nodes: list[Node] = []
    moved: list[int] = []
    outputs: dict[int, list[tuple[str, View]]] = {}
    for name, view in program.outputs.items():
        if view.size:
            outputs.setdefault(view.value, []).append((name, view))
    for number, node in enumerate(program.nodes):
        operands = [View(moved[view.value], *view[1:]) for view in node.operands]
        if node.primitive == "product" and node.operands[1].value in once and number not in once:
            nodes.append(Node(PACK, DIGIT, 1, (operands[1],), node.numbers))
            operands[1] = View(len(nodes) - 1, operands[1].shape, operands[1].strides)
        moved.append(len(nodes))
        nodes.append(Node(*node[:3], tuple(operands), *node[4:]))
        for name, view in outputs.get(number, ()):
            nodes.append(
                Node(OUTPUT, node.type, view.size, (View(moved[-1], *view[1:]),), name=name)
            )
    return nodes


def _adopted(node: Node, arrays: Mapping[str, Buffer]) -> Buffer:
    if is_narrow(node):
        return np.require(arrays[node.name], requirements=["C", "A"])
    array = widened(given(arrays, node))
    if array.dtype != node.type or array.shape != node.numbers:
        check_input(node, array.dtype.name, array.shape)
    return array


def _homes_of(arrays: Mapping[int, Buffer]) -> dict[int, Address]:
    return {number: Address(ABSOLUTE, address_of(array)) for number, array in arrays.items()}


def _new(dtype: str, shape: tuple[int, ...]) -> Buffer:
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    return aligned_bytes(size).view(dtype).reshape(shape) if size > 4096 else np.empty(shape, dtype)
