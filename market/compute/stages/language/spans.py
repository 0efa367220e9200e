"""Work out what a span of a language model's layers reads, takes, gives and costs."""

import math
from collections.abc import Sequence

from market.base.errors import TaskError
from market.compute.program.cost import ELEMENT
from market.compute.program.primitives import Shape
from market.compute.program.tensors import TensorSpec
from market.compute.stages import calls
from market.compute.stages.calls import EMBEDDED, HIDDEN, IDS, LOGITS, LOSS, TARGETS, LayerSpan
from market.compute.stages.language_options import ADAPTER_TENSORS, Language
from market.compute.stages.units import BYTE, CALL, Efforts, backward_effort
from market.compute.stages.work import Holding

_LAYER_CALLS = 20
_LOADED_WEIGHT = 3 * ELEMENT
"""Reading a weight costs this much. With few tokens, memory is slower than the arithmetic."""
_ROUNDED_WEIGHT = 5 * ELEMENT
"""Turning a weight into a digit costs this much, which a sequence with a cache is spared."""
_SCORE = 16 * ELEMENT


class Skeleton:
    """This knows the tensors of a model's layers, and holds no weights."""

    def __init__(self, language: Language) -> None:
        self.language = language
        self.head = len(language.blocks) + 1
        """This is the number of the last layer."""
        self.specs: list[dict[str, TensorSpec]] = []
        """These are each layer's parameters, by their keys. A tied one is in two layers."""
        for layer in range(self.head + 1):
            shapes, names = language.shapes(language.kind_of(layer)), language.names(layer)
            self.specs.append({key: _floats(names[key], shape) for key, shape in shapes.items()})
        self.adapters = {
            spec
            for specs in self.specs
            for key, spec in specs.items()
            if key.endswith(ADAPTER_TENSORS)
        }
        matrices = [[s for s in specs.values() if len(s.shape) > 1] for specs in self.specs[1:]]
        self._weights = [0, *(sum(spec.size for spec in each) for each in matrices)]
        self._sides = [0, *(sum(sum(spec.shape) for spec in each) for each in matrices)]

    def layer_effort(self, layer: int, rows: int, length: int, past: int | None = None) -> int:
        """Return the cost of one layer. `past` counts the cached tokens, if there is a cache."""
        language, tokens = self.language, rows * length
        each_weight = 2 * tokens + _LOADED_WEIGHT + _ROUNDED_WEIGHT * (past is None)
        effort = _LAYER_CALLS * CALL + each_weight * self._weights[layer]
        effort += 6 * ELEMENT * tokens * (self._sides[layer] + language.width)
        if not 0 < layer < self.head:
            return effort
        keys = (past or 0) + length
        scores = tokens * keys * language.heads * (4 * language.head_width + _SCORE)
        return effort + scores + ELEMENT * rows * keys * self.cached_bytes

    @property
    def cached_bytes(self) -> int:
        """One token takes this many bytes in one block's cache."""
        return 2 * 4 * self.language.cached_heads * self.language.head_width


class Layers:
    """This is a span of a skeleton's layers, which a stage must hold."""

    def __init__(self, skeleton: Skeleton, span: LayerSpan, holding: Holding) -> None:
        self.skeleton, self.span = skeleton, span
        layers = skeleton.specs[span.start : span.stop]
        needed = {spec for layer in layers for spec in layer.values()}
        if not (span.start < span.stop <= skeleton.head + 1 and needed <= set(holding.parameters)):
            raise TaskError("the call names layers that the stage does not hold")
        names = {spec.name for spec in needed}
        self.reads = tuple(spec.name for spec in holding.parameters if spec.name in names)

    @property
    def has_head(self) -> bool:
        return self.span.stop > self.skeleton.head

    @property
    def blocks(self) -> range:
        """These are the numbers of the span's layers that are blocks."""
        return range(max(self.span.start, 1), min(self.span.stop, self.skeleton.head))

    def scored(self, length: int) -> int:
        return min(self.span.last or length, length)

    def effort(self, inputs: tuple[TensorSpec, ...], past: int | None = None) -> int:
        """Return the cost of a forward pass, or refuse inputs that do not fit."""
        skeleton, span = self.skeleton, self.span
        rows, length = self._size(inputs, past)
        effort = 4 * BYTE * sum(map(math.prod, self._output_shapes(inputs).values()))
        for layer in range(span.start, span.stop):
            tokens = self.scored(length) if layer == skeleton.head else length
            effort += skeleton.layer_effort(layer, rows, tokens, past)
        return effort

    def efforts(self, inputs: tuple[TensorSpec, ...], trained: Sequence[TensorSpec]) -> Efforts:
        """Return the cost of each pass. Adapters that learn alone repeat only their products."""
        forward = self.effort(inputs)
        if not self.skeleton.adapters.issuperset(trained):
            return Efforts(forward, backward_effort(forward, trained))
        tokens = math.prod(inputs[0].shape[:2])
        own = sum((2 * tokens + 3 * ELEMENT) * spec.size for spec in trained)
        own += 6 * ELEMENT * tokens * sum(sum(spec.shape) for spec in trained)
        return Efforts(forward, backward_effort(forward, ()) + own)

    def outputs(self, inputs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        return tuple(_floats(*item) for item in self._output_shapes(inputs).items())

    def _output_shapes(self, inputs: tuple[TensorSpec, ...]) -> dict[str, Shape]:
        language, (rows, length) = self.skeleton.language, inputs[0].shape[:2]
        if not self.has_head:
            return {f"{HIDDEN}.{self.span.stop}": (rows, length, language.width)}
        shapes: dict[str, Shape] = {}
        if self.span.gives_logits:
            shapes[LOGITS] = (rows, self.scored(length), language.vocabulary)
        if has_targets := any(spec.name == TARGETS for spec in inputs):
            shapes[LOSS] = ()
        if not shapes or (has_targets and self.scored(length) < length):
            raise TaskError("the head must give logits, or score the targets of every position")
        return shapes

    def _size(self, inputs: tuple[TensorSpec, ...], past: int | None) -> tuple[int, int]:
        """Return the number of rows and their length."""
        language, start = self.skeleton.language, self.span.start
        size = inputs[0].shape[:2] if inputs else ()
        tokens, vectors = ("int64", size), ("float32", (*size, language.width))
        firsts = {f"{HIDDEN}.{start}": vectors} if start else {IDS: tokens, EMBEDDED: vectors}
        others = {calls.MASK: ("bool", size), calls.POSITIONS: tokens, TARGETS: tokens}
        if len(size) != 2 or any(
            (others if place else firsts).get(spec.name) != (spec.dtype, spec.shape)
            for place, spec in enumerate(inputs)
        ):
            raise TaskError("the call's arrays are not those that the layers take")
        if not (size[0] and 0 < size[1] <= language.positions - (past or 0)):
            raise TaskError(f"a sequence must have from 1 to {language.positions} tokens")
        if past is not None and (len(inputs) > 1 or size[0] > 1):
            raise TaskError("a cache is for one sequence, with no mask")
        return size[0], size[1]


def _floats(name: str, shape: Shape) -> TensorSpec:
    return TensorSpec(name=name, dtype="float32", shape=shape)
