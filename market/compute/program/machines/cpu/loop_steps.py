"""Write the step of a loop, in the form that `loop.c` runs."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from market.compute.program.machines.cpu.fusion import MAPS, OUTPUT, Loop, cuts_of, streams
from market.compute.program.machines.cpu.plan import (
    ALIGNMENT,
    NOWHERE,
    Address,
    Plan,
    StepKind,
    rounded_up,
)
from market.compute.program.machines.economy import ELEMENT_BYTES
from market.compute.program.primitives import FLOAT, INTEGER, SCATTERS, Node, Shape, Type, View
from market.compute.program.views import merged, reduced_strides

_LANES, _TILE, _REGISTERS = 16, 1024, 48
_WORK_A_TASK = 1 << 16
"""A task has about this many elements times instructions. Less is not worth waking a thread."""
_MOST_TASKS = 256
_MOST_SCRATCH = 4 << 20
"""Larger running totals are kept once, and so by one thread."""
_SCALED = ("add", "multiply", "to_digit")
_NO_STREAM = (NOWHERE, 0, 0, 0, 0, 0)


class _Tiling(NamedTuple):
    cuts: Shape
    """An element's position along each axis, from the innermost, is a multiple of one of these."""
    inner: Shape
    """These are the sizes of a whole tile's axes, from the outermost."""
    counts: Shape
    last_tile: int

    @classmethod
    @lru_cache(maxsize=1024)
    def of(cls, cuts: Shape) -> "_Tiling":
        """Take as many inner axes as fit in a tile, and a part of the next."""
        sizes = [outer // inner for inner, outer in pairwise(cuts)] or [1]
        split = min(sum(cut <= _TILE for cut in cuts), len(sizes)) - 1
        within, length = cuts[split], sizes[split]
        most, step = _TILE // within, _LANES // math.gcd(_LANES, within)
        most -= most % step if step <= most else 0
        even = rounded_up(-(-length // -(-length // most)), step)
        taken = min(even, most, length)
        count = -(-length // taken)
        inner = (taken, *reversed(sizes[:split]))
        counts = (*reversed(sizes[split + 1 :]), count)
        return cls(cuts[: len(sizes)], inner, counts, (length - (count - 1) * taken) * within)


@lru_cache(maxsize=4096)
def _walk(tiling: _Tiling, shape: Shape, strides: Shape) -> tuple[int, int, Shape, Shape, Shape]:
    """Return a view's step and run, the shape and strides of its runs' starts, and its tiles'."""

    def offset(element: int) -> int:
        total = 0
        for size, stride in zip(reversed(shape), reversed(strides), strict=True):
            element, position = divmod(element, size)
            total += position * stride
        return total

    steps = tuple(map(offset, reversed(tiling.cuts)))
    split = len(steps) - len(tiling.inner)
    sizes, (inner,) = merged(tiling.inner, steps[split:])
    outer = (*steps[:split], steps[split] * tiling.inner[0])
    if sizes and inner[-1] <= 1:
        return inner[-1], sizes[-1], sizes[:-1], inner[:-1], outer
    return 1, 1, sizes, inner, outer


def _with_scaled_formulas(nodes: dict[int, Node], kept: Collection[int]) -> dict[int, Node]:
    """Join each multiplication of floats to the next node, if that alone reads it and can."""
    reads = Counter(view.value for node in nodes.values() for view in node.operands)
    joined = dict(nodes)
    for first, second in pairwise(nodes):
        product, reader = joined[first], joined[second]
        others = tuple(view for view in reader.operands if view.value != first)
        is_private = reads[first] == len(reader.operands) - len(others) == 1 and first not in kept
        if is_private and product[:2] == ("multiply", FLOAT) and reader.primitive in _SCALED:
            operands = joined.pop(first).operands + others
            joined[second] = Node(f"scaled_{reader.primitive}", reader.type, reader.size, operands)
    return joined


class LoopWriter:
    def __init__(self, plan: Plan, codes: Mapping[str, int], cuts: set[int]) -> None:
        self._plan, self._codes = plan, codes
        self._tiling = _Tiling.of(tuple(sorted(cuts | {1})))
        self._size = max(cuts, default=1)
        self._instructions: list[int] = []
        self._count = 0
        self._free = list(reversed(range(_REGISTERS)))
        self._totals: list[int] = []
        self._total_bytes = 0
        self._borrowed: list[Address] = []

    def write_nodes(self, loop: Loop, nodes: Sequence[Node], homes: Mapping[int, Address]) -> None:
        """Compute the nodes, and keep in memory those that have a home."""
        own = _with_scaled_formulas({number: nodes[number] for number in loop.nodes}, homes)
        last_reader = {view.value: n for n, node in own.items() for view in streams(node)}
        held: dict[int, int] = {}
        for number, node in own.items():
            walked, is_map = streams(node), nodes[number].primitive in MAPS
            is_formula = is_map and node.primitive != "take"
            loaded = {
                view: self._load(view, homes[view.value], nodes[view.value].type, is_formula)
                for view in dict.fromkeys(walked)
                if view.value not in held
            }
            operands = [loaded[view] if view in loaded else held[view.value] for view in walked]
            if is_map:
                kind = nodes[walked[-1].value].type
                held[number] = self._map(node, kind, operands, homes, number)
            else:
                self._reduce(node, operands, homes[number])
            touched = {number, *(view.value for view in walked)}
            done = [value for value in touched if last_reader.get(value, number) == number]
            self._free += [*loaded.values(), *(held.pop(value) for value in done if value in held)]
        self._finish()

    def write_move(
        self, source: View, home: Address, target: View, to: Address, kind: Type
    ) -> None:
        """Copy a view to a place of the same shape."""
        register = self._load(source, home, kind, False)
        self._add(f"store_{kind}", 0, [register], self._stream(to, target, kind))
        self._finish()

    def _add(self, name: str, result: int, operands: list[int], stream: Shape = _NO_STREAM) -> None:
        registers = (*operands, operands[-1], operands[-1])[:3]
        self._instructions += (self._codes[name], result, *registers, *stream)
        self._count += 1

    def _stream(self, home: Address, view: View, kind: Type) -> Shape:
        step, run, shape, strides, outer = _walk(self._tiling, view.shape, view.strides)
        starts, tiles = self._plan.add_offsets(shape, strides), self._plan.add_table(outer)
        return (*home.plus(view.offset, kind), step, run, starts, tiles)

    def _load(self, view: View, home: Address, kind: Type, may_repeat: bool) -> int:
        """Load a view. Only formulas can read a register that repeats its first lanes."""
        register, stream = self._free.pop(), self._stream(home, view, kind)
        self._add(f"load_{kind}", register, [0], stream)
        if may_repeat or stream[2]:
            return register
        spread = self._free.pop()
        self._add(f"copy_{kind}", spread, [register])
        self._free.append(register)
        return spread

    def _map(
        self, node: Node, kind: Type, operands: list[int], homes: Mapping[int, Address], number: int
    ) -> int:
        result, primitive = self._free.pop(), node.primitive
        whole = View(0, (self._size,), (1,))
        kept = self._stream(homes[number], whole, node.type) if number in homes else _NO_STREAM
        if primitive == "take":
            table = node.operands[0]
            at = homes[table.value].plus(table.offset, node.type)
            self._add(
                f"take_{node.type}", result, operands, (*at, *table.strides, *table.shape, 0, 0)
            )
        else:
            name = f"{'copy' if primitive == OUTPUT and kind != FLOAT else primitive}_{kind}"
            if node.type in (FLOAT, INTEGER):
                self._add(name, result, operands, kept)
                return result
            self._add(name, result, operands)
        if number in homes:
            self._add(f"store_{node.type}", 0, [result], kept)
        return result

    def _reduce(self, node: Node, operands: list[int], home: Address) -> None:
        name = f"{node.primitive}_{node.type}"
        kind: Type = INTEGER if "sum" in name else node.type
        size = rounded_up(node.size * ELEMENT_BYTES[kind], ALIGNMENT)
        if self._total_bytes + size <= _MOST_SCRATCH:
            running = self._plan.scratch(size, self._total_bytes)
        else:
            self._borrowed.append(running := self._plan.allocate(size))
        self._total_bytes += size
        self._totals += (self._codes[name.removeprefix("scatter_")], node.size, *running, *home)
        if node.primitive in SCATTERS:
            self._add(name, 0, operands, (*running, 0, node.size, 0, 0))
        else:
            shape = node.operands[0].shape
            targets = View(0, shape, reduced_strides(shape, node.numbers))
            self._add(name, 0, operands, self._stream(running, targets, kind))

    def _finish(self) -> None:
        plan, tiling, work = self._plan, self._tiling, self._size * self._count
        tiles = math.prod(tiling.counts)
        tasks = min(max(work // _WORK_A_TASK, 1), _MOST_TASKS, tiles)
        # Each thread's totals cost a pass to begin and to add up.
        threads = 1 if self._borrowed else min(tasks, max(work // (4 * self._total_bytes + 1), 1))
        words = (
            *(tiles, -(-tiles // tasks), threads, math.prod(tiling.inner), tiling.last_tile),
            *(len(tiling.counts), plan.add_table(tiling.counts)),
            *(self._count, plan.add_words(self._instructions)),
            *(len(self._totals) // 6, plan.add_words(self._totals)),
        )
        plan.add_step(StepKind.LOOP, words)
        for address in self._borrowed:
            plan.release(address)


def write_move(
    plan: Plan,
    codes: Mapping[str, int],
    kind: Type,
    source: tuple[Address, View],
    target: tuple[Address, View],
) -> None:
    """Add a step that copies one view to another of the same shape."""
    cuts = set().union(*(cuts_of(view.shape, view.strides) for _, view in (source, target)))
    LoopWriter(plan, codes, cuts).write_move(source[1], source[0], target[1], target[0], kind)
