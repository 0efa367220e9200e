"""Put a program's nodes in the order in which they run, with as many as possible in each loop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import mul

from market.compute.program.primitives import ELEMENTWISE, REDUCTIONS, SCATTERS, Node, Shape, View
from market.compute.program.views import is_whole, merged, reduced_strides

OUTPUT = "output"
"""The planner adds this primitive, which copies a view to one of the caller's buffers."""
MAPS = frozenset({*ELEMENTWISE, "take", OUTPUT})
"""These primitives compute each element from the same element of each of their `streams`."""
MOST_LIVE = 40
"""A loop has registers for this many values at once, beside the operands that it is loading."""
_MOST_NODES = 200


def streams(node: Node) -> tuple[View, ...]:
    """Return the operands that a loop walks through. A table is not one."""
    return node.operands[1:] if node.primitive == "take" else node.operands


def cuts_of(shape: Shape, strides: Shape) -> set[int]:
    """Return the counts of elements after which a walk through this view jumps."""
    return set(accumulate(reversed(merged(shape, strides)[0]), mul))


@dataclass(eq=False)
class Loop:
    """These nodes walk through the same number of elements, side by side."""

    size: int
    cuts: set[int]
    """Each cut divides the next larger one, so one nest of axes walks through every view."""
    nodes: list[int] = field(default_factory=list)
    read: set[int] = field(default_factory=set)
    """The loop reads these values whole from memory."""


def schedule(nodes: Sequence[Node], wanted: Sequence[int]) -> Iterator[Loop | int]:
    """Yield loops, and the numbers of other nodes. Values that are not `wanted` exist already."""
    scheduler = _Scheduler(nodes, wanted)
    for number in wanted:
        scheduler.add(number)
        yield from scheduler.take_ready()
    scheduler.close_all()
    yield from scheduler.take_ready()


class _Scheduler:
    """A loop stays open, and can grow, until something needs one of its values in memory.

    An open loop depends only on closed ones, so joining two can make no cycle.
    """

    def __init__(self, nodes: Sequence[Node], wanted: Sequence[int]) -> None:
        self._nodes = nodes
        self._last_reader = {view.value: n for n in wanted for view in nodes[n].operands}
        self._open: dict[int, Loop] = {}
        self._reading: dict[int, Loop] = {}
        self._ready: list[Loop | int] = []

    def take_ready(self) -> list[Loop | int]:
        ready, self._ready = self._ready, []
        return ready

    def close_all(self) -> None:
        while self._open:
            self._close(next(iter(self._open.values())))

    def add(self, number: int) -> None:
        node = self._nodes[number]
        is_looped = (
            node.primitive in MAPS or node.primitive in REDUCTIONS or node.primitive in SCATTERS
        )
        walked = streams(node) if is_looped else ()
        for place, view in enumerate(node.operands):
            source = self._nodes[view.value]
            is_walked = place >= len(node.operands) - len(walked)
            is_fusable = is_walked and source.primitive in MAPS and is_whole(view, source.size)
            if view.value in self._open and not is_fusable:
                self._close(self._open[view.value])
        if not is_looped:
            self._ready.append(number)
            return
        shape = walked[0].shape
        cuts = set().union(*(cuts_of(shape, view.strides) for view in walked))
        if node.primitive in REDUCTIONS:
            cuts |= cuts_of(shape, reduced_strides(shape, node.numbers))
        read = {view.value for view in walked if is_whole(view, self._nodes[view.value].size)}
        loop = Loop(walked[0].size, cuts, [number], read)
        for value in sorted(read):
            if (source_loop := self._open.get(value)) and not self._join(loop, source_loop):
                self._close(source_loop)
            elif (sibling := self._reading.get(value)) and loop.size > 1:
                self._join(loop, sibling)
        self._open.update(dict.fromkeys(loop.nodes, loop))
        self._reading.update(dict.fromkeys(loop.read, loop))
        if all(self._last_reader.get(each, 0) <= number for each in reversed(loop.nodes)):
            self._close(loop)

    def _join(self, loop: Loop, other: Loop) -> bool:
        """Move the nodes of `other` into `loop`, if they can walk together."""
        if not other.nodes or other is loop:
            return True
        cuts, nodes = loop.cuts | other.cuts, sorted(loop.nodes + other.nodes)
        is_nested = all(outer % inner == 0 for inner, outer in pairwise(sorted(cuts)))
        if not is_nested or len(nodes) > _MOST_NODES or self._most_live(nodes) > MOST_LIVE:
            return False
        loop.cuts, loop.nodes, other.nodes = cuts, nodes, []
        loop.read |= other.read
        return True

    def _most_live(self, numbers: list[int]) -> int:
        if len(numbers) <= MOST_LIVE:
            return len(numbers)
        members, live, most = set(numbers), set[int](), 0
        for number in reversed(self._in_running_order(numbers)):
            live.update(v.value for v in self._nodes[number].operands if v.value in members)
            most = max(most, len(live))
            live.discard(number)
        return most

    def _close(self, loop: Loop) -> None:
        for number in loop.nodes:
            del self._open[number]
        for value in loop.read:
            if self._reading.get(value) is loop:
                del self._reading[value]
        loop.nodes = self._in_running_order(loop.nodes)
        self._ready.append(loop)

    def _in_running_order(self, numbers: list[int]) -> list[int]:
        """Put outputs last, since each may overwrite an input that the others read."""
        return sorted(numbers, key=lambda number: self._nodes[number].primitive == OUTPUT)
