"""Turn a job's traced graphs into checked programs, with the names that a worker expects."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from functools import cached_property

from market.base.errors import InputError
from market.compute.program.building.builder import Builder
from market.compute.program.building.gradients import gradients
from market.compute.program.building.tensor import Tensor, constant, finish, full, placeholder
from market.compute.program.checker import check
from market.compute.program.devices import open_machine
from market.compute.program.machines.interface import Loaded
from market.compute.program.primitives import Program, ProgramError
from market.compute.program.tensors import Array, Arrays
from market.compute.training.plan import WeightLayout
from market.compute.training.programs import HITS, LOSS, TOTALS, gradient_name
from node.poster.models.editing import with_balanced_features
from node.poster.models.graph import Graph, Operations, Part
from node.poster.models.lowering import lower
from node.poster.models.lowering.draws import same_draws


class LoweredStep:
    """This is a graph with its backward pass to the tensors that are named in `trainable`."""

    def __init__(self, graph: Graph, trainable: Collection[str], *, is_wide: bool = False) -> None:
        self.graph, self.is_wide = graph, is_wide
        builder = Builder(is_wide=is_wide)
        graph = with_balanced_features(graph) if is_wide else graph
        inputs = _inputs(graph, builder)
        self._weights = {name: x.learning() for name, x in inputs.items() if name in trainable}
        self._lowered = lower(graph, builder, inputs | self._weights)
        seed = (self._lowered.results[0], constant(builder, 1.0))
        found = zip(self._weights, gradients([seed], list(self._weights.values())), strict=True)
        self._gradients = {name: gradient for name, gradient in found if gradient is not None}
        self._programs: dict[WeightLayout, Program] = {}

    @property
    def learning(self) -> frozenset[str]:
        """These weights get a gradient."""
        return frozenset(self._gradients)

    def drawing(self, inputs: Arrays) -> AbstractContextManager[None]:
        """Return a context in which the module draws the numbers of a step with these inputs."""
        return same_draws(self._draws(inputs).values() if self._lowered.draws else ())

    @cached_property
    def _draws(self) -> Loaded:
        draws = {str(number): draw for number, draw in enumerate(self._lowered.draws)}
        return open_machine("cpu").load(_checked(draws))

    def program(self, layout: WeightLayout) -> Program:
        """Return the program of a job that changes the tensors of `layout`."""
        if layout not in self._programs:
            self._programs[layout] = _checked(self._outputs(layout))
        return self._programs[layout]

    def _outputs(self, layout: WeightLayout) -> dict[str, Tensor]:
        loss, written, changing = self._lowered.results[0], self._lowered.written, layout.names
        outputs = {LOSS: loss} | {name: new for name, new in written.items() if name in changing}
        for spec in layout.weights:
            zeros = full(loss.builder, spec.shape, 0)
            outputs[gradient_name(spec.name)] = self._gradients.get(spec.name, zeros)
        return outputs


def scoring_program(graph: Graph, totals: Array | None = None, *, is_wide: bool) -> Program:
    """Return the loss and any measures. A graph that divides by totals gets them as a constant."""
    builder = Builder(is_wide=is_wide)
    graph = with_balanced_features(graph) if is_wide else graph
    fixed = {} if totals is None else {TOTALS: constant(builder, totals)}
    results = lower(graph, builder, _inputs(graph, builder) | fixed).results
    names = (LOSS, *([HITS] if graph.hits else []), *graph.measures)
    return _checked(dict(zip(names, results, strict=True)))


def predicting_program(forward: Part, name: str, *, is_wide: bool) -> Program:
    """Return a program with one output, `name`, which is the second result of `forward`."""
    builder, (total, scores) = Builder(is_wide=is_wide), forward.results
    graph = Graph(
        batch=forward.batch,
        tensors=forward.tensors,
        nodes=forward.nodes,
        loss=total,
        measures={name: scores},
    )
    graph = with_balanced_features(graph) if is_wide else graph
    return _checked({name: lower(graph, builder, _inputs(graph, builder)).results[1]})


def counting_program(counter: Part) -> Program:
    builder = Builder(is_wide=True)
    results = lower(counter, builder, _inputs(counter, builder)).results
    return _checked(dict(zip(counter.outputs, results, strict=True)))


def _checked(outputs: Mapping[str, Tensor]) -> Program:
    try:
        check(program := finish(outputs))
    except ProgramError as error:
        raise InputError(
            f"The job is over a limit ({error}). Use a smaller model or batch."
        ) from None
    return program


def _inputs(graph: Operations, builder: Builder) -> dict[str, Tensor]:
    specs = (*graph.batch, *graph.tensors)
    return {spec.name: placeholder(builder, spec.name, spec.dtype, spec.shape) for spec in specs}
