"""Make a loss divide by the labels of a whole step, or of all held-out rows, not of one batch.

`market.compute.training.means` says why, and `divisors.py` finds the means that need it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from market.compute.program import operators
from market.compute.program.effort import node_efforts
from market.compute.program.graph import Graph, Part, Value, numbered
from market.compute.program.tensors import Array, TensorSpec
from market.compute.training.batches import count_rows, cut
from market.compute.training.means import LabelCounter, totals_input, totals_spec
from market.compute.training.plan import Means
from node.poster.models.capture import Captured, capture, constant_name
from node.poster.models.dataset import Dataset, RowQueue
from node.poster.models.divisors import Mean, find_means
from node.poster.models.editing import GraphEditor, pruned
from node.poster.models.objective import Objective

_CPU = torch.device("cpu")
_SAMPLING_EFFORT = 2 * 10**9
"""At most this much effort is spent on estimating a batch's typical counts."""


@dataclass(frozen=True)
class Averaged:
    """The last input of `graph` is `TOTALS`, which `counter` computes."""

    graph: Graph
    counter: Part


def average_over_steps(
    captured: Captured, dataset: Dataset, objective: Objective
) -> tuple[Captured, Means | None]:
    """Return the graph to train with, and what its steps must count, if anything."""
    averaged = _averaged(captured, dataset, objective)
    if averaged is None:
        return captured, None
    size, counter = averaged.graph.batch[0].shape[0], averaged.counter
    affordable = max(_SAMPLING_EFFORT // sum(node_efforts(counter, ())), 1)
    count = min(max(count_rows(dataset.sample) // size, 1), affordable)
    batches = cut(dataset.batch(count * size), size)
    totals = LabelCounter(counter, captured.arrays, _CPU).count(batches)
    means = Means(counter=counter, typical=tuple(total / count for total in totals))
    return replace(captured, graph=averaged.graph), means


def capture_for_scoring(
    objective: Objective, dataset: Dataset, portions: Sequence[tuple[int, int]]
) -> list[Captured]:
    """Trace a graph for each portion of the held-out rows, given as its rows and its batch size.

    The mean of their losses, weighted by rows, is the loss of all held-out rows as one batch.
    """
    plain = [capture(objective.eval(), dataset.batch(size)) for _, size in portions]
    found = [each for captured in plain if (each := _averaged(captured, dataset, objective))]
    if len(found) < len(plain) or len({len(each.counter.outputs) for each in found}) > 1:
        return plain
    queue, counts = RowQueue(dataset.held_out.blocks()), []
    for captured, averaged, (rows, size) in zip(plain, found, portions, strict=True):
        batches = (queue.take(size) for _ in range(rows // size))
        counts.append(LabelCounter(averaged.counter, captured.arrays, _CPU).count(batches))
    totals = [sum(column) for column in zip(*counts, strict=True)]
    return [
        _with_fixed_totals(captured, averaged, totals_input(totals, dataset.held_out.count / size))
        for captured, averaged, (_, size) in zip(plain, found, portions, strict=True)
    ]


def _with_fixed_totals(captured: Captured, averaged: Averaged, totals: Array) -> Captured:
    """Make the totals a constant. As the first tensor, it leaves every value its number."""
    graph, name = averaged.graph, constant_name(totals)
    inputs = {"batch": graph.batch[:-1], "tensors": (TensorSpec.of(name, totals), *graph.tensors)}
    arrays = captured.arrays | {name: totals}
    return replace(captured, graph=graph.model_copy(update=inputs), arrays=arrays)


def _averaged(captured: Captured, dataset: Dataset, objective: Objective) -> Averaged | None:
    graph = captured.graph
    trained = {name for name, weight in objective.named_parameters() if weight.requires_grad}
    changing, means = trained | captured.written, {}
    for number, mean in find_means(graph, dataset.extremes).items():
        # The counts must be known before the step, and those of a random mask are not.
        counter = _counter(graph, {number: mean})
        is_drawn = any(node.operator in operators.RANDOM for node in counter.nodes)
        if not is_drawn and changing.isdisjoint(spec.name for spec in counter.tensors):
            means[number] = mean
    if not means:
        return None
    counter = _counter(graph, means)
    return Averaged(_dividing_by_totals(graph, means, totals_spec(counter)), counter)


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
    return Graph(
        batch=(*graph.batch, spec),
        tensors=graph.tensors,
        nodes=tuple(editor.nodes),
        loss=editor.moved(graph.loss),
        hits=graph.hits and editor.moved(graph.hits),
    )
