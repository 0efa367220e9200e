"""Copy a traced graph with calls added, replaced or left out, and renumber its values."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from market.compute.program.tensors import TensorSpec
from market.compute.training.plan import MODEL_PREFIX
from node.poster.models.graph import Argument, Atom, Graph, Node, Operations, Part, Value, numbered

AnyGraph = TypeVar("AnyGraph", bound=Operations)
_LEAST_SCALE = 1e-30


class GraphEditor:
    """This builds the nodes of a new graph from those of an old one."""

    def __init__(self, inputs: Sequence[int | None]) -> None:
        """`inputs` has the old number of each input of the new graph, or None for a new one."""
        self.nodes: list[Node] = []
        self._count = len(inputs)
        self._values = {old: Value(value=new) for new, old in enumerate(inputs) if old is not None}

    def moved(self, old: Value) -> Value:
        return self._values[old.value]

    def all_moved(self, old: Mapping[str, Value]) -> dict[str, Value]:
        return {name: self.moved(value) for name, value in old.items()}

    def arguments(self, node: Node) -> dict[str, Argument]:
        """Return an old node's arguments, with the new numbers of the values among them."""

        def atom(old: Atom) -> Atom:
            return self.moved(old) if isinstance(old, Value) else old

        return {
            key: tuple(map(atom, old)) if isinstance(old, tuple) else atom(old)
            for key, old in node.arguments.items()
        }

    def add(self, operator: str, shape: tuple[int, ...], /, **arguments: Argument) -> Value:
        return self.append(Node(operator=operator, arguments=arguments, shapes=(shape,)))

    def keep(self, number: int, node: Node) -> None:
        first = self.append(node.model_copy(update={"arguments": self.arguments(node)}))
        for offset in range(len(node.shapes)):
            self._values[number + offset] = Value(value=first.value + offset)

    def replace(self, number: int, value: Value) -> None:
        """Have later nodes read `value` in place of the old graph's value `number`."""
        self._values[number] = value

    def graph_like(self, old: Graph, batch: tuple[TensorSpec, ...]) -> Graph:
        """Return the new graph, which gives and writes what `old` does."""
        return Graph(
            batch=batch,
            tensors=old.tensors,
            nodes=tuple(self.nodes),
            loss=self.moved(old.loss),
            hits=old.hits and self.moved(old.hits),
            measures=self.all_moved(old.measures),
            written=self.all_moved(old.written),
        )

    def append(self, node: Node) -> Value:
        first = Value(value=self._count)
        self.nodes.append(node)
        self._count += len(node.shapes)
        return first


def without_dropout(graph: AnyGraph) -> AnyGraph:
    def changed(node: Node) -> Node:
        keys = ("p",) if "dropout" in node.operator else ("dropout", "dropout_p")
        rates = {key: 0.0 for key in keys if key in node.arguments}
        return node.model_copy(update={"arguments": node.arguments | rates})

    return graph.model_copy(update={"nodes": tuple(map(changed, graph.nodes))})


def with_balanced_features(graph: Graph) -> Graph:
    """Move each feature's size onto the weights, in the linear layers that read the data itself.

    A product then keeps as many bits of a small feature as of a large one beside it.
    """
    tensors, shapes = enumerate(graph.tensors, len(graph.batch)), graph.shapes()
    of_model = {number for number, spec in tensors if spec.name.startswith(MODEL_PREFIX)}
    editor = GraphEditor(range(len(graph.batch) + len(graph.tensors)))
    for number, node in numbered(graph):
        if not of_model.isdisjoint(node.reads()):
            of_model.update(range(number, number + len(node.shapes)))
        x, weight = node.arguments.get("input"), node.arguments.get("weight")
        if not (
            node.name == "linear"
            and isinstance(x, Value)
            and isinstance(weight, Value)
            and x.value not in of_model
            and len(shape := shapes[x.value]) > 1
        ):
            editor.keep(number, node)
            continue
        given, rows = editor.arguments(node), tuple(range(len(shape) - 1))
        sizes = editor.add("abs.default", shape, self=given["input"])
        sizes = editor.add("amax.default", shape[-1:], self=sizes, dim=rows)
        sizes = editor.add("clamp_min.default", shape[-1:], self=sizes, min=_LEAST_SCALE)
        given["input"] = editor.add("div.Tensor", shape, self=given["input"], other=sizes)
        matrix = shapes[weight.value]
        given["weight"] = editor.add("mul.Tensor", matrix, self=given["weight"], other=sizes)
        editor.replace(number, editor.append(node.model_copy(update={"arguments": given})))
    return editor.graph_like(graph, graph.batch)


def pruned(part: Part) -> Part:
    """Return `part` without the nodes and tensors that its outputs and writes do not need."""
    needed, kept = {value.value for value in (*part.results, *part.written.values())}, []
    for number, node in reversed(list(numbered(part))):
        if not needed.isdisjoint(range(number, number + len(node.shapes))):
            kept.append((number, node))
            needed.update(node.reads())
    specs = enumerate(part.tensors, len(part.batch))
    tensors: dict[int, TensorSpec] = {number: spec for number, spec in specs if number in needed}
    editor = GraphEditor([*range(len(part.batch)), *tensors])
    for number, node in reversed(kept):
        editor.keep(number, node)
    return Part(
        batch=part.batch,
        tensors=tuple(tensors.values()),
        nodes=tuple(editor.nodes),
        outputs=editor.all_moved(part.outputs),
        written=editor.all_moved(part.written),
    )
