"""Rewrite a program so that it needs less memory and gives the same bits.

A program is pure, so any value can be dropped and computed again. The limits are constants, so a
task takes the same memory on a miner as on its verifiers.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import cast

from market.compute.program.cost import unchanging
from market.compute.program.machines.interface import Buffer, Fixed, narrow_type
from market.compute.program.primitives import SOURCES, Node, Program, Type, View
from market.compute.program.views import dense

ELEMENT_BYTES = {"float32": 4, "int64": 8, "bool": 1, "digit": 2, "bfloat16": 2, "int8": 1}
MOST_DERIVED_BYTES = 1 << 30
"""What follows from frozen weights is kept between runs up to this size."""
MOST_SAVED_BYTES = 3 << 29
"""A forward pass saves up to this much for its backward pass."""
LEAST_DROPPED_SIZE = 1 << 16
_LONGEST_CHAIN = 16
_MOST_CUTS = 32
_EACH_RUN = "each run"
"""A node with a name does not count as unchanging, so one with this name is never kept."""


def economical(program: Program, fixed: Fixed) -> Program:
    """Return the program as a machine runs it. Inputs that are stored narrow stay so."""
    once = unchanging(program.nodes, fixed.arrays)
    for rewrite in (_recomputing_activations, _deriving_at_each_use):
        if (rewritten := rewrite(program, once)) is not program:
            program, once = rewritten, unchanging(rewritten.nodes, fixed.arrays)
    return program if fixed.is_lazy else _widening_at_each_use(program, fixed.arrays, once)


class _Rewriter:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.nodes: list[Node] = []
        self.moved: dict[int, int] = {}
        """This gives the new number of each value that has been written."""

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def view(self, view: View, copies: Mapping[int, int]) -> View:
        value = copies[view.value] if view.value in copies else self.moved[view.value]
        return view._replace(value=value)

    def copy(self, number: int, copies: Mapping[int, int], name: str = "") -> int:
        """Write a node that reads its operands' `copies` where they have any."""
        node = self._program.nodes[number]
        operands = tuple(self.view(view, copies) for view in node.operands)
        return self.add(node._replace(operands=operands, name=node.name or name))

    def copy_operands(
        self, number: int, dropped: Collection[int], copies: dict[int, int], name: str = ""
    ) -> None:
        """Compute again the `dropped` values that a node needs, and that `copies` lacks."""
        nodes, waiting, missing = self._program.nodes, [number], set[int]()
        while waiting:
            for value in (view.value for view in nodes[waiting.pop()].operands):
                if value in dropped and value not in copies and value not in missing:
                    missing.add(value)
                    waiting.append(value)
        for value in sorted(missing):
            copies[value] = self.copy(value, copies, name)

    def finish(self) -> Program:
        outputs = {name: self.view(view, {}) for name, view in self._program.outputs.items()}
        return Program(tuple(self.nodes), outputs)


def _recomputing_activations(program: Program, once: set[int]) -> Program:
    """Recompute activations in the backward pass, if keeping them all would take too much memory.

    The forward pass is cut in a few places, and only the values that cross a cut are kept.
    """
    nodes = program.nodes
    given = once | {n for n, node in enumerate(nodes) if node.primitive in SOURCES}
    last = _last_readers(nodes)
    alive = _bytes_alive(nodes, {value: at for value, at in last.items() if value not in given})
    if max(alive, default=0) <= MOST_SAVED_BYTES:
        return program
    turn = alive.index(max(alive)) + 1
    early = {value: at for value, at in _last_readers(nodes[:turn]).items() if value not in given}
    saved = [_bytes(nodes[n]) * (n not in given and last.get(n, 0) >= turn) for n in range(turn)]
    cuts = _narrow_places(list(accumulate(saved)), _bytes_alive(nodes[:turn], early))
    dropped = {
        value
        for start, cut in pairwise([-1, *cuts])
        for value in range(start + 1, cut + 1)
        if early.get(value, turn) <= cut
    }
    rewriter, copies = _Rewriter(program), dict[int, int]()
    for number in range(len(nodes)):
        if number >= turn:
            rewriter.copy_operands(number, dropped, copies)
        rewriter.moved[number] = rewriter.copy(number, copies)
    return rewriter.finish()


def _narrow_places(saved: Sequence[int], flowing: Sequence[int]) -> list[int]:
    """Return the nodes after which to cut the forward pass.

    `saved` is the running total of the bytes kept for the backward pass, and the cuts divide it
    about evenly. Each cut goes where `flowing`, the bytes that later forward nodes read, is least.
    """
    narrow = sorted(flowing)[len(flowing) // 10]
    count = min(max(math.isqrt(saved[-1] // max(narrow, 1)), 2), _MOST_CUTS)
    edges = [bisect_left(saved, saved[-1] * (2 * n + 1) // (2 * count)) for n in range(count)]
    return [min(range(a, b), key=flowing.__getitem__) for a, b in pairwise(edges) if a < b]


def _deriving_at_each_use(program: Program, once: set[int]) -> Program:
    """Turn large frozen weights into digits at each use, if all the digits would not fit."""
    nodes = program.nodes
    read = {v.value for n, node in enumerate(nodes) if n not in once for v in node.operands}
    derived = {n for n in once if nodes[n].primitive not in SOURCES}
    if sum(_bytes(nodes[n]) for n in derived & read) <= MOST_DERIVED_BYTES:
        return program
    chains: dict[int, int] = {}
    for number in sorted(derived - {view.value for view in program.outputs.values()}):
        node = nodes[number]
        length = 1 + sum(chains.get(view.value, 0) for view in node.operands)
        is_cheap = length <= _LONGEST_CHAIN and node.primitive not in ("product", "argsort")
        if is_cheap and node.size >= LEAST_DROPPED_SIZE:
            chains[number] = length
    rewriter = _Rewriter(program)
    for number in (n for n in range(len(nodes)) if n not in chains):
        copies: dict[int, int] = {}
        rewriter.copy_operands(number, chains, copies, "" if number in once else _EACH_RUN)
        rewriter.moved[number] = rewriter.copy(number, copies)
    return rewriter.finish()


def _widening_at_each_use(program: Program, fixed: Mapping[str, Buffer], once: set[int]) -> Program:
    """Give narrow inputs the type that they are stored in, and each reader a wide copy."""
    nodes, returned = program.nodes, {view.value for view in program.outputs.values()}
    narrow = {
        number: cast(Type, stored)
        for number in once - returned
        if nodes[number].primitive == "input"
        and (stored := narrow_type(nodes[number], fixed[nodes[number].name]))
    }
    if not narrow:
        return program
    rewriter = _Rewriter(program)

    def wide(view: View, kind: Type, name: str) -> View:
        return dense(rewriter.add(Node("copy", kind, view.size, (view,), name=name)), view.shape)

    for number, node in enumerate(nodes):
        name = "" if number in once else _EACH_RUN
        table = node.operands[0].value if node.primitive == "take" else None
        operands = tuple(
            wide(rewriter.view(view, {}), nodes[view.value].type, name)
            if view.value in narrow and (place or table is None)
            else rewriter.view(view, {})
            for place, view in enumerate(node.operands)
        )
        kind = narrow.get(number if table is None else table, node.type)
        made = rewriter.add(node._replace(type=kind, operands=operands))
        is_narrow_row = table in narrow
        rewriter.moved[number] = (
            wide(dense(made, (node.size,)), node.type, name).value if is_narrow_row else made
        )
    return rewriter.finish()


def _last_readers(nodes: Iterable[Node]) -> dict[int, int]:
    return {view.value: number for number, node in enumerate(nodes) for view in node.operands}


def _bytes_alive(nodes: Sequence[Node], last_readers: Mapping[int, int]) -> list[int]:
    """Return, for each node, the size of the values up to it that a later one reads."""
    changes = [0] * len(nodes)
    for value, reader in last_readers.items():
        changes[value] += _bytes(nodes[value])
        changes[reader] -= _bytes(nodes[value])
    return list(accumulate(changes))


def _bytes(node: Node) -> int:
    return node.size * ELEMENT_BYTES[node.type]
