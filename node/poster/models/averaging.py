"""Make a loss divide by the labels of a whole step, or of all held-out rows, not of one batch.

`market.compute.training.means` says why, and `divisors.py` finds the means that need it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from market.compute.program import cost
from market.compute.program.devices import open_machine
from market.compute.program.machines.interface import Fixed
from market.compute.program.primitives import Program
from market.compute.program.tensors import Array, Arrays, TensorSpec, vector
from market.compute.training.batches import count_rows, cut
from market.compute.training.means import LabelCounter, totals_input
from market.compute.training.programs import TOTALS
from node.poster.models.capture import Captured, capture
from node.poster.models.compiling import counting_program
from node.poster.models.dataset import Dataset, RowQueue
from node.poster.models.divisors import Mean, find_means
from node.poster.models.editing import GraphEditor, pruned
from node.poster.models.graph import Graph, Part, Value, numbered
from node.poster.models.lowering import RANDOM
from node.poster.models.objective import Objective

_SAMPLING_EFFORT = 2 * 10**9
"""At most this much effort is spent on estimating a batch's typical counts."""


@dataclass(frozen=True)
class Averaged:
    """The last input of `graph` is `TOTALS`, which `counter` computes."""

    graph: Graph
    counter: Program

    def load_counter(self, arrays: Arrays) -> LabelCounter:
        return LabelCounter(open_machine("cpu"), self.counter, Fixed(arrays))

    def typical(self, arrays: Arrays, dataset: Dataset) -> tuple[float, ...]:
        """Return the counts of an average batch."""
        size = self.graph.batch[0].shape[0]
        affordable = max(_SAMPLING_EFFORT // cost.effort(self.counter), 1)
        count = min(max(count_rows(dataset.sample) // size, 1), affordable)
        totals = self.load_counter(arrays).count(cut(dataset.batch(count * size), size))
        return tuple(total / count for total in totals)


def capture_for_scoring(
    objective: Objective, dataset: Dataset, portions: Sequence[tuple[int, int]]
) -> list[tuple[Captured, Array | None]]:
    """Trace a graph for each portion of the held-out rows, given as its rows and its batch size.

    Each comes with its `TOTALS`, if it takes them. The mean of their losses, weighted by rows, is
    the loss of all held-out rows as one batch.
    """
    measures = objective.measures.functions
    plain = [capture(objective.eval(), dataset.batch(size), measures) for _, size in portions]
    found = [each for captured in plain if (each := averaged(captured.graph, dataset, objective))]
    if len(found) < len(plain) or len({len(each.counter.outputs) for each in found}) > 1:
        return [(captured, None) for captured in plain]
    queue, counts = RowQueue(dataset.held_out.blocks()), []
    for captured, each, (rows, size) in zip(plain, found, portions, strict=True):
        batches = (queue.take(size) for _ in range(rows // size))
        counts.append(each.load_counter(captured.arrays).count(batches))
    totals = [sum(column) for column in zip(*counts, strict=True)]
    return [
        (replace(captured, graph=each.graph), totals_input(totals, dataset.held_out.count / size))
        for captured, each, (_, size) in zip(plain, found, portions, strict=True)
    ]


def averaged(graph: Graph, dataset: Dataset, objective: Objective) -> Averaged | None:
    """Return the graph that divides by totals, or None if its loss has nothing to count."""
    trained = {name for name, weight in objective.named_parameters() if weight.requires_grad}
    changing, means = trained | graph.written.keys(), {}
    for number, mean in find_means(graph, dataset.extremes).items():
        # The counts must be known before the step, and those of a random mask are not.
        counter = _counter(graph, {number: mean})
        is_drawn = any(node.operator in RANDOM for node in counter.nodes)
        if not is_drawn and changing.isdisjoint(spec.name for spec in counter.tensors):
            means[number] = mean
    if not means:
        return None
    divided = _dividing_by_totals(graph, means, vector(TOTALS, len(means) + 1))
    return Averaged(divided, counting_program(_counter(graph, means)))


def _counter(graph: Graph, means: dict[int, Mean]) -> Part:
    editor = GraphEditor(range(len(graph.batch) + len(graph.tensors)))
    outputs: dict[str, Value] = {}
    for number, node in numbered(graph):
        if number in means:
            outputs[str(len(outputs))] = means[number].count(editor)
        if len(outputs) == len(means):
            break
        editor.keep(number, node)
    nodes = tuple(editor.nodes)
    return pruned(Part(batch=graph.batch, tensors=graph.tensors, nodes=nodes, outputs=outputs))


def _dividing_by_totals(graph: Graph, means: dict[int, Mean], spec: TensorSpec) -> Graph:
    """Divide each mean by its total, and scale it by the number of batches that are averaged."""
    columns, totals = len(graph.batch), Value(value=len(graph.batch))
    editor = GraphEditor([*range(columns), None, *range(columns, columns + len(graph.tensors))])
    places = {number: place for place, number in enumerate(means)}
    for number, node in numbered(graph):
        if number not in means:
            editor.keep(number, node)
            continue
        total, batches = (
            editor.add("select.int", (), self=totals, dim=0, index=index)
            for index in (places[number], len(means))
        )
        share = means[number].divide(editor, total)
        editor.replace(number, editor.add("mul.Tensor", (), self=share, other=batches))
    return editor.graph_like(graph, (*graph.batch, spec))
