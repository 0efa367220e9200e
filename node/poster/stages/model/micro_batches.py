"""Splits a traced model's batch by rows, where the parts' results add up to the whole batch's.

They do not if rows interact in the model, as in BatchNorm, or if it returns a number that is not a
plain mean. A mean over scored labels is joined by each part's count of them.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from node.poster.models.capture import Traced
from node.poster.models.divisors import LabelMean
from node.poster.models.editing import GraphEditor, pruned, without_dropout
from node.poster.models.graph import Node, Part, Value, numbered
from node.poster.models.lowering import LOSS_OPERATORS, RANDOM
from node.poster.stages.model.parts import LoweredPart, to_arrays

_MEAN = 1
_OVER_LABELS = ("cross_entropy_loss.default", "nll_loss_nd.default")
_TOLERANCE = 1e-4
_NOISE_SCALE = 0.1

Rows = tuple[int, Sequence[Tensor]]
"""A number of rows, and a call's tensors for them."""


class UnsplittableError(Exception):
    """The message says why the parts would not give the whole batch's results."""


@dataclass(frozen=True)
class RowSlice:
    """Some rows of a batch, with the graph that takes them."""

    traced: Traced
    inputs: Sequence[Tensor]
    rows: int

    @property
    def named_inputs(self) -> dict[str, Tensor]:
        names = (spec.name for spec in self.traced.part.batch)
        return dict(zip(names, self.inputs, strict=True))

    def run(self, part: LoweredPart, changed: Mapping[str, Tensor] | None = None) -> list[Tensor]:
        """Run `part` here on the inputs, with some of the model's tensors changed."""
        held = to_arrays({**self.traced.tensors, **(changed or {})})
        results = part.run(to_arrays(self.named_inputs), held).results
        return list(map(torch.from_numpy, results.values()))

    def weights(self, counters: Sequence[LoweredPart | None]) -> list[float]:
        """Return the number of rows or of scored labels behind each result."""
        return [float(self.run(each)[0]) if each else self.rows for each in counters]


def split_rows(tensors: Sequence[Tensor], count: int) -> list[Rows]:
    """Return the rows and the tensors of at most `count` parts. Other tensors go to each part."""
    rows = next((len(tensor) for tensor in tensors if tensor.ndim), 1)
    count = max(1, min(count, rows))
    columns = [
        each.tensor_split(count) if count > 1 and each.shape[:1] == (rows,) else [each] * count
        for each in tensors
    ]
    return [
        (rows // count + (number < rows % count), [column[number] for column in columns])
        for number in range(count)
    ]


def have_different_rows(parts: Sequence[Rows]) -> bool:
    """Whether the parts could show that rows interact. A warm-up batch of zeros could not."""
    pairs = zip(parts[0][1], parts[-1][1], strict=True)
    return any(
        first.ndim and not torch.equal(first[:1], last[-1:]) and first is not last
        for first, last in pairs
    )


def label_counters(piece: RowSlice, held: Collection[str]) -> list[LoweredPart | None]:
    """Return each result's counter, or raise `UnsplittableError`. `held` are on the stages."""
    part = piece.traced.part
    norms = (node for node in part.nodes if node.operator == "batch_norm.default")
    is_written = not piece.traced.written.keys().isdisjoint(piece.traced.tensors)
    if is_written or any(node.arguments.get("training") for node in norms):
        raise UnsplittableError("it takes statistics of its batch, as BatchNorm does")
    sources, shapes, counters = dict(numbered(part)), part.shapes(), []
    for result in part.results:
        node, shape = sources.get(result.value), shapes[result.value]
        if not (shape[:1] == (piece.rows,) or (shape == () and _is_mean(node))):
            raise UnsplittableError("it returns something other than rows and plain means")
        counters.append(_label_counter(part, result, node, held))
    return counters


def join(parts: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Return the whole batch's result from that of each part."""
    if parts[0].ndim:
        return torch.cat(list(parts))
    # The mean of a part with no scored label is NaN, and must not reach the sum or its gradient.
    pairs = zip(parts, weights, strict=True)
    terms = [part * (weight / sum(weights)) for part, weight in pairs if weight]
    return torch.stack(terms or list(parts)).sum()


def compare_with_whole(
    whole: RowSlice, pieces: Sequence[RowSlice], weights: list[list[float]], has_values: bool
) -> None:
    """Raise `UnsplittableError` unless the pieces' results join into the whole batch's.

    `weights` has those of each piece. Unless the model `has_values`, only shapes are compared.
    """
    noisy = _noise_for_zeros(whole.traced.tensors) if has_values else None
    expected, *found = (_results(each, noisy) for each in (whole, *pieces))
    columns = zip(zip(*found, strict=True), zip(*weights, strict=True), strict=True)
    for theirs, (parts, shares) in zip(expected, columns, strict=True):
        is_alike = all(part.shape[1:] == theirs.shape[1:] for part in parts)
        if not (is_alike and _is_close(join(parts, shares), theirs)):
            raise UnsplittableError("its results for some rows depend on the rest of the batch")


def _results(piece: RowSlice, noisy: Mapping[str, Tensor] | None) -> list[Tensor]:
    part = piece.traced.part
    if noisy is None:
        return [torch.zeros(()).expand(part.shapes()[result.value]) for result in part.results]
    # Each slice has the same seed, so random numbers other than dropout's set the results apart.
    return piece.run(LoweredPart(without_dropout(part), is_wide=True), noisy)


def _noise_for_zeros(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return noise for each weight that starts at zero, which would hide that rows interact."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: _NOISE_SCALE * torch.randn(tensor.shape, generator=generator)
        for name, tensor in tensors.items()
        if isinstance(tensor, torch.nn.Parameter) and not tensor.any()
    }


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    ours, theirs = (each.float().nan_to_num(0, 0, 0) for each in (found, expected))
    return bool((ours - theirs).norm() <= _TOLERANCE * theirs.norm())


def _is_mean(node: Node | None) -> bool:
    if node is None or node.operator not in LOSS_OPERATORS:
        return node is not None and node.operator == "mean.default"
    return node.arguments.get("reduction", _MEAN) == _MEAN


def _label_counter(
    part: Part, result: Value, node: Node | None, held: Collection[str]
) -> LoweredPart | None:
    """If `result` is a mean over labels, return a program that counts those labels."""
    if node is None or node.operator not in _OVER_LABELS or node.shapes != ((),):
        return None
    scores, target = node.arguments["self"], node.arguments["target"]
    assert isinstance(scores, Value)
    assert isinstance(target, Value)
    shapes = part.shapes()
    if shapes[scores.value] == shapes[target.value]:
        return None  # The target is probabilities, of which none is ignored.
    editor = GraphEditor(range(len(part.batch) + len(part.tensors)))
    for number, earlier in numbered(part):
        if number < result.value:
            editor.keep(number, earlier)
    outputs = {"count": LabelMean(node, shapes[target.value]).count(editor)}
    changes = {"nodes": tuple(editor.nodes), "outputs": outputs, "written": {}}
    counter = pruned(part.model_copy(update=changes))
    is_drawn = any(each.operator in RANDOM for each in counter.nodes)
    if is_drawn or any(spec.name in held for spec in counter.tensors):
        raise UnsplittableError("the labels that its loss counts depend on its own tensors")
    return LoweredPart(counter, is_wide=True)
