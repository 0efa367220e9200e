"""Check that a job's program fits its description, and take the steps of a task with it."""

from collections.abc import Callable, Iterable
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np

from market.base.blobs import ReadBlob
from market.base.errors import TaskError
from market.base.text import printable
from market.compute.program import cost
from market.compute.program.building.builder import pruned
from market.compute.program.building.randomness import SEED
from market.compute.program.building.tensor import type_of
from market.compute.program.machines.interface import Buffer, Fixed, Loaded, Machine
from market.compute.program.primitives import FLOAT, Program, Shape, Type
from market.compute.program.tensors import Array, Arrays
from market.compute.training import parts
from market.compute.training.batches import cut
from market.compute.training.checkpoint import Checkpoint
from market.compute.training.descent import Descent
from market.compute.training.frozen import HeldTensors, read_frozen
from market.compute.training.means import LabelCounter
from market.compute.training.optimizers import State, apply_gradient
from market.compute.training.parts import Separated, Team
from market.compute.training.plan import Training, WeightLayout, end_to_end
from market.compute.training.programs import LOSS, gradient_name, read_program

Buffers = dict[str, Buffer]
AddUp = Callable[[list[Buffers]], tuple[Buffer, list[Buffer]]]
"""This takes the inputs of a step's parts, and gives their summed gradient and each one's loss."""


def step_effort(program: Program, frozen: Iterable[str], layout: WeightLayout) -> int:
    """Return the cost of one step of one batch."""
    return parts.common_effort(layout) + cost.effort(program, set(frozen))


class Stepper:
    """This keeps a job's loaded programs between tasks. No task can change a later one."""

    def __init__(self, training: Training, read_blob: ReadBlob, machine: Machine) -> None:
        self.training = training
        self._read_blob, self._machine = read_blob, machine
        self._derived: WeakValueDictionary[bytes, Buffer] = WeakValueDictionary()
        self.held: HeldTensors = WeakValueDictionary()

    @cached_property
    def effort(self) -> int:
        """This is the cost of one step of one batch."""
        frozen = self.training.frozen_names
        counting = cost.effort(self._counting, frozen) if self._counting else 0
        return step_effort(self._program, frozen, self.training.layout) + counting

    @cached_property
    def separated(self) -> Separated | None:
        return parts.separate(self._program, self.training.layout)

    def fixed(self) -> Fixed:
        """Read the frozen tensors that no loaded program keeps as they are stored."""
        return Fixed(read_frozen(self.training.frozen, self._read_blob, self.held), self._derived)

    def loss(self, checkpoint: Checkpoint, rows: Arrays, seed: int) -> float:
        """Return the loss of the first batch of `rows`."""
        batch = next(cut(rows, self.training.batch_size))
        if self._counter:
            (batch,) = self._counter.with_totals([batch])
        inputs = checkpoint.tensors(self.training.layout) | batch | {SEED: np.array(seed)}
        return float(self._machine.get(self._forward(inputs)[LOSS]))

    def train(
        self,
        checkpoint: Checkpoint,
        state: State,
        steps: Iterable[tuple[Arrays, int, float]],
        team: Team | None = None,
    ) -> tuple[Array, Arrays]:
        """Take steps, each with its rows, seed and learning rate. Return the weights and buffers.

        A `team` needs a program that can be `separated`.
        """
        training, machine, layout = self.training, self._machine, self.training.layout
        weights = machine.put(checkpoint.weights)
        buffers = {name: machine.put(array) for name, array in checkpoint.buffers.items()}
        tensors = {
            s.name: weights[place].reshape(s.shape) for s, place in layout.places()
        } | buffers
        written = {name: each for name, each in tensors.items() if name in self._program.outputs}
        add_up = self._adding_with(team, buffers) if team else self._adding_alone(written)
        others = (training.shards - 1) * training.accumulate
        for rows, seed, lr in steps:
            batches = list(cut(rows, training.batch_size))
            if self._counter and training.means:
                batches = self._counter.with_totals(batches, others, training.means.typical)
            seeds = np.array([seed]) + np.arange(len(batches))
            total, losses = add_up([tensors | b | {SEED: seeds[n]} for n, b in enumerate(batches)])
            apply_gradient(self._descent, lr, weights, total, len(batches), state)
            state.losses += (machine.get(loss).item() for loss in losses)
        with np.errstate(over="ignore"):
            changed = {s.name: machine.get(buffers[s.name]).astype(s.dtype) for s in layout.buffers}
        return machine.get(weights), changed

    def _adding_alone(self, written: Buffers) -> AddUp:
        """Return a function that adds the gradients of a step's parts, and updates `written`."""
        total, *later = self._vectors
        targets = [self._gradients_in(vector) | written for vector in (total, *later)]

        def add_up(inputs: list[Buffers]) -> tuple[Buffer, list[Buffer]]:
            losses = [self._step(inputs[0], targets[0])[LOSS]]
            for own in inputs[1:]:
                losses.append(self._step(own, targets[1])[LOSS])
                with np.errstate(all="ignore"):
                    total[:] += later[0]
            return total, losses

        return add_up

    def _adding_with(self, team: Team, buffers: Buffers) -> AddUp:
        """Return a function that has the `team` add a step's parts, and updates `buffers`.

        Each part's statistics and loss have a place of their own after the gradient. The other
        parts have minus zero there, which changes no number that it is added to.
        """
        assert self.separated is not None
        sizes, count = self.separated.statistics | {LOSS: 1}, self.training.accumulate
        size, width = self.training.layout.parameters, sum(sizes.values())
        places = dict(zip(sizes, end_to_end(sizes.values()), strict=True))
        first_half, second_half = self._halves

        def statistics_in(vector: Buffer, number: int) -> Buffers:
            return {name: vector[size + number * width :][place] for name, place in places.items()}

        def add_up(inputs: list[Buffers]) -> tuple[Buffer, list[Buffer]]:
            def part(number: int) -> Buffer:
                vector = self._machine.empty(size + count * width)
                vector[size:] = -0.0
                first_half(
                    inputs[number], self._gradients_in(vector) | statistics_in(vector, number)
                )
                return vector

            total = team.add_up(part, count, size + count * width)
            for number in range(count if buffers else 0):
                second_half(buffers | statistics_in(total, number), buffers)
            return total[:size], [statistics_in(total, number)[LOSS] for number in range(count)]

        return add_up

    def _gradients_in(self, vector: Buffer) -> Buffers:
        return {gradient_name(s.name): vector[place] for s, place in self.training.layout.places()}

    def _load(self, program: Program) -> Loaded:
        return self._machine.load(program, self.fixed())

    @cached_property
    def _program(self) -> Program:
        if self.training.version == 1:
            raise TaskError("the job is from the first release, and its poster must upgrade it")
        program = read_program(self.training.graph, self._read_blob)
        _check_outputs(program, self.training.layout)
        return program

    @cached_property
    def _counting(self) -> Program | None:
        if not (means := self.training.means):
            return None
        program = read_program(means.counter, self._read_blob)
        if [view.shape for view in program.outputs.values()] != [()] * len(means.typical):
            raise TaskError("each count must be one number, and have a typical value")
        return program

    @cached_property
    def _counter(self) -> LabelCounter | None:
        counting = self._counting
        return LabelCounter(self._machine, counting, self.fixed()) if counting else None

    @cached_property
    def _step(self) -> Loaded:
        return self._load(self._program)

    @cached_property
    def _forward(self) -> Loaded:
        return self._load(pruned(self._program.nodes, {LOSS: self._program.outputs[LOSS]}))

    @cached_property
    def _halves(self) -> tuple[Loaded, Loaded]:
        assert self.separated is not None
        return self._load(self.separated.gradients), self._machine.load(self.separated.buffers)

    @cached_property
    def _vectors(self) -> list[Buffer]:
        """These take a step's gradient and each later part's. Fresh pages would slow each task."""
        count = min(self.training.accumulate, 2)
        return [self._machine.empty(self.training.layout.parameters) for _ in range(count)]

    @cached_property
    def _descent(self) -> Descent:
        return Descent(self._machine, self.training.optimizer, self.training.layout.shapes)


def _check_outputs(program: Program, layout: WeightLayout) -> None:
    """Refuse other outputs than the job's. The machine checks the inputs as it is given them."""
    expected: dict[str, tuple[Type, Shape]] = {LOSS: (FLOAT, ())}
    expected |= {gradient_name(spec.name): (FLOAT, spec.shape) for spec in layout.weights}
    expected |= {spec.name: (type_of(spec.dtype), spec.shape) for spec in layout.buffers}
    # A forward pass may also change a trained weight, as one that clamps it does.
    expected |= {s.name: (FLOAT, s.shape) for s in layout.weights if s.name in program.outputs}
    found = {n: (program.nodes[view.value].type, view.shape) for n, view in program.outputs.items()}
    for name in sorted(found.keys() | expected.keys()):
        if found.get(name) != expected.get(name):
            raise TaskError(printable(f"the program and the job disagree on {name!r:.80}"))
