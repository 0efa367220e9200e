"""Collect the nodes of a program, each once, and leave out those that no output needs."""

from collections.abc import Iterable, Mapping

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

    def finish(self, outputs: Mapping[str, View]) -> Program:
        kept = sorted(needed_by(self.nodes, (view.value for view in outputs.values())))
        numbers = {old: new for new, old in enumerate(kept)}

        def moved(view: View) -> View:
            return View(numbers[view.value], *view[1:])

        nodes = (self.nodes[number] for number in kept)
        return Program(
            tuple(node._replace(operands=tuple(map(moved, node.operands))) for node in nodes),
            {name: moved(view) for name, view in outputs.items()},
        )


def needed_by(nodes: list[Node], values: Iterable[int]) -> set[int]:
    """Return `values` and all that they are computed from."""
    needed = set(values)
    for number in range(max(needed, default=-1), -1, -1):
        if number in needed:
            needed.update(view.value for view in nodes[number].operands)
    return needed
