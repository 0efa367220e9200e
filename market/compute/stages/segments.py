"""A forward call runs a segment: a stretch of a traced model, or layers of a language model."""

import base64
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from market.base.errors import TaskError
from market.compute.program import cost
from market.compute.program.building.randomness import SEED
from market.compute.program.encoding import decode_program, encode_program
from market.compute.program.machines.interface import Buffer, Fixed
from market.compute.program.primitives import FLOAT, INTEGER, Program, Shape
from market.compute.program.tensors import Arrays, TensorSpec
from market.compute.stages.calls import MAX_CROSSING, Forward
from market.compute.stages.stage_tensors import StageTensors
from market.compute.stages.two_way import (
    GIVEN,
    GRADIENT,
    HELD,
    RESULT,
    LoadedTwoWay,
    Tape,
    TwoWayProgram,
    named,
)
from market.compute.stages.units import BYTE, Efforts

MAX_PROGRAM_BYTES = 64 << 20
_MOST_UNPAID = 4
"""What follows from fixed tensors is computed once, and is free.

But any call may bring a new program, so a pass costs at least its whole effort divided by this.
"""
_MAX_AXES, _MAX_NAME = 12, 512
"""A reply's arrays keep to these limits of a `TensorSpec`."""

_Form = tuple[str, Shape]


@dataclass(frozen=True)
class Pass:
    """This holds the results of a forward pass, and the function that runs its backward pass."""

    outputs: Arrays
    written: dict[int, Buffer]
    differentiable: dict[str, Shape]
    backward: Callable[[Arrays, bool], Arrays]
    """This takes the gradients of outputs and `accumulates`, and returns those of inputs."""


def to_text(program: Program) -> str:
    """Compress a program, since it travels with every call."""
    return base64.b64encode(zlib.compress(encode_program(program))).decode()


def efforts_of(program: TwoWayProgram, fixed: Collection[str]) -> Efforts:
    """Return the cost of each pass, where the held tensors with these names never change."""

    def effort(each: Program, sent: str) -> int:
        paid = cost.effort(each, {HELD + name for name in fixed})
        paid += 4 * BYTE * sum(view.size for view in named(sent, each.outputs).values())
        return max(paid, sum(map(cost.node_effort, each.nodes)) // _MOST_UNPAID)

    return Efforts(effort(program.forward, RESULT), effort(program.backward(), GRADIENT + GIVEN))


class ProgramSegment:
    def __init__(self, text: str, held: StageTensors, fixed: Fixed | None) -> None:
        """`fixed` has the stage's parameters, if they never change."""
        self._held, self._fixed = held, fixed
        whole = decode_program(_from_text(text))
        inputs = {name: (node.type, node.numbers) for name, node in whole.inputs.items()}
        outputs = {n: (whole.nodes[v.value].type, v.shape) for n, v in whole.outputs.items()}
        self._given: dict[str, _Form] = named(GIVEN, inputs)
        self._reads = self._indices(named(HELD, inputs))
        self._writes = self._indices(named(HELD, outputs))
        self._trained = self._indices(named(GRADIENT + HELD, outputs))
        self._wanted: dict[str, _Form] = named(GRADIENT + GIVEN, outputs)
        if any(index < held.parameters for index in self._writes.values()):
            raise TaskError("the program writes to a parameter")
        _check_names(inputs, outputs)
        self.buffers = tuple(index for index in self._reads.values() if index >= held.parameters)
        """The segment reads the buffers with these indices."""
        self._program = TwoWayProgram(whole)
        parameters = [name for name, index in self._reads.items() if index < held.parameters]
        self._efforts = efforts_of(self._program, parameters if fixed else ())

    def efforts(self, action: Forward, inputs: tuple[TensorSpec, ...]) -> Efforts:
        """Return the cost of each pass, or refuse a call that does not fit."""
        forms = {spec.name: (spec.dtype, spec.shape) for spec in inputs}
        if not (self._given.items() <= forms.items() and self._wanted.items() <= forms.items()):
            raise TaskError("the call's arrays are not those that the program takes")
        is_asked = self._wanted.keys() <= set(action.wanted)
        if not (is_asked and set(self._trained.values()) <= set(action.trained)):
            raise TaskError("the program computes a gradient that the call does not ask for")
        self._held.require_writable(self._writes.values())
        return self._efforts

    def forward(self, action: Forward, arrays: Arrays, buffers: Mapping[int, Buffer]) -> Pass:
        held, inputs = self._held, {SEED: np.array(action.seed)}
        for name, index in self._reads.items():
            if index in buffers or not self._fixed:
                inputs[HELD + name] = buffers[index] if index in buffers else held.value(index)
        tape = self._loaded.forward(arrays, inputs)
        outputs = {name: held.machine.get(result) for name, result in tape.results.items()}
        written = {index: tape.outputs[HELD + name] for name, index in self._writes.items()}
        return Pass(outputs, written, tape.differentiable, partial(self._backward, tape))

    def _backward(self, tape: Tape, gradients: Arrays, accumulates: bool) -> Arrays:
        totals = partial(self._held.gradient_of, self._trained) if accumulates else None
        found = tape.backward(gradients, totals)
        return {name: self._held.machine.get(gradient) for name, gradient in found.items()}

    @cached_property
    def _loaded(self) -> LoadedTwoWay:
        """Loading computes, so it waits until the call is known to be paid for."""
        return LoadedTwoWay(self._held.machine, self._program, self._fixed)

    def _indices(self, forms: Mapping[str, _Form]) -> dict[str, int]:
        indices, specs = self._held.indices, self._held.specs
        for name, form in forms.items():
            if name not in indices or form != ((spec := specs[indices[name]]).dtype, spec.shape):
                raise TaskError("the program names a tensor that the stage does not hold")
        return {name: indices[name] for name in forms}


def _from_text(text: str) -> bytes:
    reader = zlib.decompressobj()
    try:
        blob = reader.decompress(base64.b64decode(text, validate=True), MAX_PROGRAM_BYTES)
    except (ValueError, zlib.error):
        raise TaskError("the call's program is not compressed JSON") from None
    if not reader.eof:
        raise TaskError(f"the call's program is cut short, or has over {MAX_PROGRAM_BYTES:,} bytes")
    return blob


def _check_names(inputs: Mapping[str, _Form], outputs: Mapping[str, _Form]) -> None:
    seeds, results = named(GRADIENT + RESULT, inputs), named(RESULT, outputs)
    taken = GIVEN, HELD, GRADIENT + RESULT
    given = RESULT, HELD, GRADIENT + GIVEN, GRADIENT + HELD
    strays = [item for item in inputs.items() if not item[0].startswith(taken)]
    if strays not in ([], [(SEED, (INTEGER, ()))]) or not all(n.startswith(given) for n in outputs):
        raise TaskError("the program has an input or an output that belongs to nothing")
    if not seeds.items() <= results.items() or any(kind != FLOAT for kind, _ in seeds.values()):
        raise TaskError("the program takes a gradient that fits no result")
    if len(results) > MAX_CROSSING or not all(
        0 < len(name) <= _MAX_NAME and len(shape) <= _MAX_AXES
        for name, (_, shape) in results.items()
    ):
        raise TaskError("the program has too many results, or one that a reply cannot hold")
