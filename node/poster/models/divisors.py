"""Find the means in a loss whose divisor changes from batch to batch.

They are a cross-entropy with ignored labels or class weights, and a hand-written
`losses.sum() / mask.sum()`. Only a mean that is a plain term of the loss counts. The batches of any
other loss do not add up to one larger batch, in a job or in PyTorch.
"""

from dataclasses import dataclass

from market.compute.program import operators
from market.compute.program.effort import bases_of
from market.compute.program.graph import Argument, Graph, Node, Symbol, Value, numbered
from market.compute.program.tensors import Arrays
from market.compute.training.columns import IGNORED_LABEL, LABEL, TOKENS
from node.poster.models.editing import GraphEditor

_MEAN, _SUM = 1, 2
_OVER_LABELS = ("cross_entropy_loss.default", "nll_loss_nd.default")
_SUMS = ("sum.default", "sum.dim_IntList")
_CASTS = frozenset({"_to_copy.default", "to.device", "to.dtype", "to.dtype_layout"})
_COPIES = operators.VIEWS | _CASTS | {"clone.default", "contiguous.default"}
_PRODUCTS = ("mul.Tensor", "mul_.Tensor")
_QUOTIENTS = ("div.Tensor", "div_.Tensor")
_ADDITIVE = _COPIES.union(
    ("add.Tensor", "add_.Tensor", "sub.Tensor", "sub_.Tensor", "rsub.Scalar", "neg.default"),
    ("stack.default", "cat.default", "mean.default", "mean.dim", *_SUMS),
)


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
        if node.operator in _OVER_LABELS and isinstance(target, Value):
            mean, scores = LabelMean(node, shapes[target.value]), _first(node)
            has_classes = scores is not None and shapes[scores.value] != mean.target_shape
            is_mean = node.arguments.get("reduction", _MEAN) == _MEAN
            if has_classes and is_mean and _may_vary(mean, graph, sources, extremes):
                means[number] = mean
        elif node.operator in _QUOTIENTS and node.shapes == ((),):
            quotient = _quotient(node, sources)
            if quotient and quotient.counted.value in from_rows:
                means[number] = quotient
    return means


def ignored_label(graph: Graph) -> int:
    """Return the label that the loss skips, which accuracy must skip too."""
    nodes = (node for node in graph.nodes if node.operator in _OVER_LABELS)
    ignored = next((node.arguments.get("ignore_index") for node in nodes), None)
    return ignored if isinstance(ignored, int) else IGNORED_LABEL


def _first(node: Node) -> Value | None:
    first = node.arguments.get("self")
    return first if isinstance(first, Value) else None


def _values_from_rows(graph: Graph) -> set[int]:
    """Return the values that depend on the batch, also by a write through a view."""
    bases, memory = bases_of(graph), set(range(len(graph.batch)))
    for number, node in numbered(graph):
        if any(bases[read] in memory for read in node.reads()):
            memory.add(bases[number])
    return {number for number, base in enumerate(bases) if base in memory}


def _terms_of_loss(graph: Graph, from_rows: set[int]) -> set[int]:
    """Return the values in which the loss is linear."""
    linear, otherwise = {graph.loss.value}, set[int]()
    for number, node in reversed(list(numbered(graph))):
        results = range(number, number + len(node.shapes))
        if otherwise.isdisjoint(results) and linear.isdisjoint(results):
            continue
        varying = [read for read in node.reads() if read in from_rows]
        is_scaling = len(varying) == 1 and (
            node.operator in _PRODUCTS
            or (node.operator in _QUOTIENTS and _first(node) == Value(value=varying[0]))
        )
        is_linear = otherwise.isdisjoint(results) and (is_scaling or node.operator in _ADDITIVE)
        (linear if is_linear else otherwise).update(varying)
    return linear - otherwise


def _traced_back(
    value: Value, sources: dict[int, Node], through: frozenset[str]
) -> tuple[Value, list[Node]]:
    """Follow `value` back through calls on one tensor. Return their input and the calls."""
    passed: list[Node] = []
    while (node := sources.get(value.value)) and node.operator in through:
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
    bases = bases_of(graph)
    is_written = any(
        node.is_in_place and bases[number] == bases[target.value]
        for number, node in sources.items()
    )
    labels = extremes.get(name)
    return is_written or labels is None or bool(labels.min() <= mean.ignored <= labels.max())


def _quotient(node: Node, sources: dict[int, Node]) -> Quotient | None:
    dividend, divisor = _first(node), node.arguments.get("other")
    if dividend is None or not isinstance(divisor, Value):
        return None
    counted, guards = _traced_back(divisor, sources, operators.ARITHMETIC | _CASTS)
    added, _ = _traced_back(dividend, sources, _CASTS | {"neg.default", *_PRODUCTS, *_QUOTIENTS})
    top, bottom = sources.get(added.value), sources.get(counted.value)
    if top is None or bottom is None or any(guard.is_in_place for guard in guards):
        return None
    is_sum = top.operator in _SUMS or top.arguments.get("reduction") == _SUM
    is_count = bottom.operator in _SUMS and bottom.shapes == ((),)
    return Quotient(dividend, counted, tuple(guards)) if is_sum and is_count else None
