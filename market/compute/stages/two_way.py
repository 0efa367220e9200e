"""Split a program that computes results and their gradients into a forward and a backward one.

Such a program reads "given/NAME" from a call, "held/NAME" from the stage, `SEED`, and
"gradient/result/NAME" for each result that has a gradient. It gives "result/NAME", "held/NAME" for
a buffer's new value, and "gradient/given/NAME" or "gradient/held/NAME".
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from market.compute.program import views
from market.compute.program.building.builder import Builder, pruned
from market.compute.program.building.gradients import gradients
from market.compute.program.building.tensor import Tensor, constant, placeholder
from market.compute.program.cost import unchanging
from market.compute.program.machines.interface import Buffer, Fixed, Loaded, Machine
from market.compute.program.primitives import (
    DIGIT,
    ELEMENTWISE,
    FLOAT,
    SOURCES,
    Node,
    Program,
    ProgramError,
    Shape,
    View,
)
from market.compute.stages.recent import Recent

GIVEN, HELD, RESULT, GRADIENT = "given/", "held/", "result/", "gradient/"
_SAVED = "saved/"
_KEPT_BACKWARDS = 4

Buffers = dict[str, Buffer]
_Choice = tuple[frozenset[str], bool]
"""These are the results whose gradients arrive, and whether those of held tensors are added up."""


def named(prefix: str, items: Mapping[str, Buffer]) -> Buffers:
    """Return the items whose names have this prefix, without it."""
    return {name[len(prefix) :]: each for name, each in items.items() if name.startswith(prefix)}


def with_gradients(
    builder: Builder,
    results: Mapping[str, Tensor],
    leaves: Mapping[str, Tensor],
    written: Mapping[str, Tensor] | None = None,
) -> Program:
    """Finish a program. `leaves` are the inputs that need a gradient, under their full names."""
    seeds = [
        (result, placeholder(builder, GRADIENT + RESULT + name, FLOAT, result.shape))
        for name, result in results.items()
        if result.learns
    ]
    found = zip(leaves, gradients(seeds, list(leaves.values())), strict=True)
    outputs = {RESULT + name: result.view for name, result in results.items()}
    outputs |= {HELD + name: value.view for name, value in (written or {}).items()}
    return pruned(
        builder.nodes, outputs | {GRADIENT + n: g.view for n, g in found if g is not None}
    )


class TwoWayProgram:
    """The forward pass computes all that needs no gradient, and saves what the other reads."""

    def __init__(self, whole: Program) -> None:
        self._nodes = nodes = whole.nodes
        inputs = {node.name: number for number, node in enumerate(nodes) if node.name}
        self._seeds: dict[str, int] = named(GRADIENT + RESULT, inputs)
        self.differentiable: dict[str, Shape] = {
            name: nodes[number].numbers for name, number in self._seeds.items()
        }
        self._late = _following(nodes, self._seeds.values())
        early = {n: view for n, view in whole.outputs.items() if not n.startswith(GRADIENT)}
        if any(view.value in self._late for view in early.values()):
            raise ProgramError("a result of the program depends on a gradient")
        self._gradients = {n: v for n, v in whole.outputs.items() if v.value in self._late}
        self._computed, self._saved = self._divide([n for n in inputs if n.startswith(HELD)])
        saved = {f"{_SAVED}{n}": views.dense(n, (nodes[n].size,)) for n in sorted(self._saved)}
        self.forward = pruned(nodes, early | saved)
        self._backwards = Recent[_Choice, Program](_KEPT_BACKWARDS)

    def backward(self, choice: _Choice | None = None) -> Program:
        """Return the backward pass, by default that of all results.

        It adds each held tensor's gradient to the input of the same name.
        """
        return self._backwards.get(choice or (frozenset(self._seeds), True), self._write_backward)

    def _divide(self, held: Collection[str]) -> tuple[set[int], set[int]]:
        """Return the values that the backward pass computes, and those that are saved for it.

        It computes again what follows from the stage's tensors alone, what is larger than its
        operands, and digits, which cannot leave a program.
        """
        nodes, repeated = self._nodes, unchanging(self._nodes, held) | self._late
        needed, saved = {view.value for view in self._gradients.values()}, set[int]()
        for number in reversed(range(len(nodes))):
            if number not in needed:
                continue
            node, read = nodes[number], {view.value for view in nodes[number].operands}
            spreads = node.primitive in ELEMENTWISE and sum(nodes[n].size for n in read) < node.size
            if number in repeated or spreads or node.primitive in SOURCES or node.type == DIGIT:
                needed |= read
                if node.type == DIGIT:
                    repeated |= {n for n in read if nodes[n].primitive == "multiply"}
            else:
                saved.add(number)
        return needed - saved, saved

    def _write_backward(self, choice: _Choice) -> Program:
        """What follows only from gradients that do not arrive is zero, and reaches nothing."""
        (seeds, accumulates), builder = choice, Builder()
        absent = self._late - _following(self._nodes, (self._seeds[name] for name in seeds))
        wanted, outputs = defaultdict[int, list[str]](list), {}
        for name, view in self._gradients.items():
            if view.value not in absent and (accumulates or not name.startswith(GRADIENT + HELD)):
                wanted[view.value].append(name)
        numbers: dict[int, int] = {}

        def moved(view: View) -> View:
            kind = self._nodes[view.value].type
            if view.value in absent and kind != DIGIT:
                return View(
                    constant(builder, 0, kind).view.value, view.shape, (0,) * len(view.shape)
                )
            return View(numbers[view.value], *view[1:])

        for number in sorted(self._computed | self._saved):
            node = self._nodes[number]
            if number in self._saved:
                node = Node(
                    "input", node.type, node.size, (), (node.size,), (), f"{_SAVED}{number}"
                )
            numbers[number] = builder.add(node._replace(operands=tuple(map(moved, node.operands))))
            # Adding a gradient as soon as it exists lets its memory go.
            for name in wanted[number]:
                gradient = Tensor(builder, moved(self._gradients[name]), node.type)
                if name.startswith(GRADIENT + HELD):
                    gradient = placeholder(builder, name, FLOAT, gradient.shape) + gradient
                outputs[name] = gradient.view
        return pruned(builder.nodes, outputs)


class LoadedTwoWay:
    def __init__(self, machine: Machine, program: TwoWayProgram, fixed: Fixed | None) -> None:
        self.program = program
        self._machine, self._fixed = machine, fixed
        self._forward = machine.load(program.forward, fixed)
        self._backwards = Recent[_Choice, Loaded](_KEPT_BACKWARDS)

    def forward(
        self, given: Buffers, others: Buffers | None = None, into: Buffers | None = None
    ) -> "Tape":
        """`others` are inputs under their full names. `into` may have buffers for results."""
        inputs = {GIVEN + name: each for name, each in given.items()} | (others or {})
        targets = {RESULT + name: each for name, each in (into or {}).items()}
        return Tape(self, inputs, self._forward(inputs, targets))

    def backward(self, choice: _Choice) -> Loaded:
        def load(choice: _Choice) -> Loaded:
            return self._machine.load(self.program.backward(choice), self._fixed)

        return self._backwards.get(choice, load)


@dataclass(frozen=True)
class Tape:
    """This holds what a forward pass read and gave. A backward pass changes none of it."""

    loaded: LoadedTwoWay
    inputs: Buffers
    outputs: Buffers

    @cached_property
    def results(self) -> Buffers:
        return named(RESULT, self.outputs)

    @property
    def differentiable(self) -> dict[str, Shape]:
        return self.loaded.program.differentiable

    def backward(self, seeds: Buffers, total_of: Callable[[str], Buffer] | None) -> Buffers:
        """Return the gradients of given arrays, and add each held tensor's to `total_of` it."""
        choice = frozenset(seeds), total_of is not None
        reached = named(GRADIENT + HELD, self.loaded.program.backward(choice).outputs)
        totals = {GRADIENT + HELD + name: total_of(name) for name in reached if total_of}
        inputs = self.inputs | {n: each for n, each in self.outputs.items() if n.startswith(_SAVED)}
        inputs |= totals | {GRADIENT + RESULT + name: seed for name, seed in seeds.items()}
        return named(GRADIENT + GIVEN, self.loaded.backward(choice)(inputs, totals))


def _following(nodes: Sequence[Node], sources: Iterable[int]) -> set[int]:
    """Return `sources` and all that is computed from any of them."""
    found = set(sources)
    for number in range(min(found, default=len(nodes)), len(nodes)):
        if any(view.value in found for view in nodes[number].operands):
            found.add(number)
    return found
