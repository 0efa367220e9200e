"""Collect the nodes of a program, each once, and leave out those that no output needs."""

from collections.abc import Mapping, Sequence

from market.compute.program.primitives import Node, Program, View


class Builder:
    def __init__(self, *, is_wide: bool = False) -> None:
        """If `is_wide`, every factor of a product gets two digits, which is finer than float32."""
        self.is_wide = is_wide
        self.nodes: list[Node] = []
        self.draws = 0
        """This counts the random tensors so far. Each has a stream of its own."""
        self.tracks_gradients = True
        self._numbers: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        """Return the number of a node, which is that of an equal one if there is any."""
        number = self._numbers.setdefault(node, len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append(node)
        return number


def pruned(nodes: Sequence[Node], outputs: Mapping[str, View]) -> Program:
    """Return the program of these outputs, without the nodes that they do not need."""
    needed = {view.value for view in outputs.values()}
    for number in range(max(needed, default=-1), -1, -1):
        if number in needed:
            needed.update(view.value for view in nodes[number].operands)
    numbers = {old: new for new, old in enumerate(sorted(needed))}

    def moved(view: View) -> View:
        return View(numbers[view.value], *view[1:])

    kept = (nodes[number] for number in numbers)
    return Program(
        tuple(Node(*node[:3], tuple(map(moved, node.operands)), *node[4:]) for node in kept),
        {name: moved(view) for name, view in outputs.items()},
    )
