"""Find the means in a loss whose divisor changes from batch to batch.

They are a cross-entropy with ignored labels or class weights, and a hand-written
`losses.sum() / mask.sum()`. Only a mean that is a plain term of the loss counts. The batches of any
other loss do not add up to one larger batch, in a job or in PyTorch.
"""

from dataclasses import dataclass

from market.compute.program.tensors import Arrays
from market.compute.training.columns import IGNORED_LABEL, LABEL, TOKENS
from node.poster.models.editing import GraphEditor
from node.poster.models.graph import Argument, Graph, Node, Symbol, Value, numbered
from node.poster.models.lowering import ARITHMETIC, VIEWS

_MEAN, _SUM = 1, 2
_OVER_LABELS = ("cross_entropy_loss", "nll_loss_nd")
_CASTS = frozenset({"_to_copy", "to"})
_COPIES = _CASTS.union(("clone", "contiguous"), (name.partition(".")[0] for name in VIEWS))
_GUARDS = _CASTS.union(name.partition(".")[0] for name in ARITHMETIC)
_PRODUCT, _QUOTIENT = "mul.Tensor", "div.Tensor"
_ADDITIVE = _COPIES.union(("add", "sub", "rsub", "neg", "stack", "cat", "mean", "sum"))


@dataclass(frozen=True)
class LabelMean:
    """A cross-entropy divides by the number, or the total weight, of the labels that it scores."""

    node: Node
    target_shape: tuple[int, ...]

    @property
    def ignored(self) -> Argument:
        return self.node.arguments.get("ignore_index", IGNORED_LABEL)

    def count(self, editor: GraphEditor) -> Value:
        arguments, shape = editor.arguments(self.node), self.target_shape
        target, weights = arguments["target"], arguments.get("weight")
        counts = editor.add("ne.Scalar", shape, self=target, other=self.ignored)
        if weights is not None:
            classes = editor.add("mul.Tensor", shape, self=target, other=counts)
            classes = editor.add("to.dtype", shape, self=classes, dtype=Symbol(symbol="int64"))
            chosen = editor.add("index.Tensor", shape, self=weights, indices=(classes,))
            counts = editor.add("mul.Tensor", shape, self=chosen, other=counts)
        return editor.add("sum.default", (), self=counts)

    def divide(self, editor: GraphEditor, total: Value) -> Value:
        arguments = editor.arguments(self.node) | {"reduction": _SUM}
        added = editor.add(self.node.operator, (), **arguments)
        return editor.add("div.Tensor", (), self=added, other=total)


@dataclass(frozen=True)
class Quotient:
    """One sum is divided by another, which may first pass through guards such as `clamp(min=1)`."""

    dividend: Value
    counted: Value
    guards: tuple[Node, ...]

    def count(self, editor: GraphEditor) -> Value:
        return editor.moved(self.counted)

    def divide(self, editor: GraphEditor, total: Value) -> Value:
        for guard in self.guards:
            total = editor.add(guard.operator, (), **guard.arguments | {"self": total})
        return editor.add("div.Tensor", (), self=editor.moved(self.dividend), other=total)


Mean = LabelMean | Quotient


def find_means(graph: Graph, extremes: Arrays) -> dict[int, Mean]:
    """Return each such mean by its value's number. `extremes` are the dataset's."""
    sources = dict(numbered(graph))
    from_rows, shapes = _values_from_rows(graph), graph.shapes()
    means: dict[int, Mean] = {}
    for number in sorted(_terms_of_loss(graph, from_rows) & sources.keys()):
        node = sources[number]
        target = node.arguments.get("target")
        if node.name in _OVER_LABELS and isinstance(target, Value):
            mean, scores = LabelMean(node, shapes[target.value]), _first(node)
            has_classes = scores is not None and shapes[scores.value] != mean.target_shape
            is_mean = node.arguments.get("reduction", _MEAN) == _MEAN
            if has_classes and is_mean and _may_vary(mean, graph, sources, extremes):
                means[number] = mean
        elif node.operator == _QUOTIENT and node.shapes == ((),):
            quotient = _quotient(node, sources)
            if quotient and quotient.counted.value in from_rows:
                means[number] = quotient
    return means


def ignored_label(graph: Graph) -> int:
    """Return the label that the loss skips, which accuracy must skip too."""
    nodes = (node for node in graph.nodes if node.name in _OVER_LABELS)
    ignored = next((node.arguments.get("ignore_index") for node in nodes), None)
    return ignored if isinstance(ignored, int) else IGNORED_LABEL


def _first(node: Node) -> Value | None:
    first = node.arguments.get("self")
    return first if isinstance(first, Value) else None


def _values_from_rows(graph: Graph) -> set[int]:
    found = set(range(len(graph.batch)))
    for number, node in numbered(graph):
        if not found.isdisjoint(node.reads()):
            found.update(range(number, number + len(node.shapes)))
    return found


def _terms_of_loss(graph: Graph, from_rows: set[int]) -> set[int]:
    """Return the values in which the loss is linear."""
    linear, otherwise = {graph.loss.value}, set[int]()
    for number, node in reversed(list(numbered(graph))):
        results = range(number, number + len(node.shapes))
        if otherwise.isdisjoint(results) and linear.isdisjoint(results):
            continue
        varying = [read for read in node.reads() if read in from_rows]
        is_scaling = len(varying) == 1 and (
            node.operator == _PRODUCT
            or (node.operator == _QUOTIENT and _first(node) == Value(value=varying[0]))
        )
        is_linear = otherwise.isdisjoint(results) and (is_scaling or node.name in _ADDITIVE)
        (linear if is_linear else otherwise).update(varying)
    return linear - otherwise


def _traced_back(
    value: Value, sources: dict[int, Node], through: frozenset[str]
) -> tuple[Value, list[Node]]:
    """Follow `value` back through calls on one tensor. Return their input and the calls."""
    passed: list[Node] = []
    while (node := sources.get(value.value)) and node.name in through:
        first = _first(node)
        if first is None or len(list(node.reads())) > 1:
            break
        value, passed = first, [node, *passed]
    return value, passed


def _may_vary(mean: LabelMean, graph: Graph, sources: dict[int, Node], extremes: Arrays) -> bool:
    """Whether the divisor may be other than the number of labels in a batch."""
    target = mean.node.arguments["target"]
    assert isinstance(target, Value)
    origin = _traced_back(target, sources, _COPIES)[0].value
    name = graph.batch[origin].name if origin < len(graph.batch) else None
    if mean.node.arguments.get("weight") is not None or name not in (LABEL, TOKENS):
        return True
    labels = extremes.get(name)
    return labels is None or bool(labels.min() <= mean.ignored <= labels.max())


def _quotient(node: Node, sources: dict[int, Node]) -> Quotient | None:
    dividend, divisor = _first(node), node.arguments.get("other")
    if dividend is None or not isinstance(divisor, Value):
        return None
    counted, guards = _traced_back(divisor, sources, _GUARDS)
    added, _ = _traced_back(dividend, sources, _CASTS | {"neg", "mul", "div"})
    top, bottom = sources.get(added.value), sources.get(counted.value)
    if top is None or bottom is None:
        return None
    is_sum = top.name == "sum" or top.arguments.get("reduction") == _SUM
    is_count = bottom.name == "sum" and bottom.shapes == ((),)
    return Quotient(dividend, counted, tuple(guards)) if is_sum and is_count else None
