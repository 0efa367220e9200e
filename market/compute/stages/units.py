"""Count what a call is worth from shapes alone, so that the caller and the stage agree."""

from collections.abc import Sequence
from typing import NamedTuple

from market.base.errors import TaskError
from market.compute.program.cost import ELEMENT
from market.compute.program.tensors import TensorSpec
from market.compute.stages.calls import Action, Adjust, Get, Measure, Put, Step
from market.compute.training.descent import PARAMETER

UNIT = 10**7
"""One unit pays for this many operations."""
BYTE = 100
"""This is the cost of receiving, hashing and keeping a call's byte, or of sending a reply's."""
CALL = 250_000
"""This is the cost of starting one program."""
_ANSWER = 40 * CALL


class Efforts(NamedTuple):
    forward: int
    backward: int


def units_of(effort: int, call_bytes: int) -> int:
    return -(-(_ANSWER + effort + BYTE * call_bytes) // UNIT)


def upkeep_effort(action: Action, specs: Sequence[TensorSpec]) -> int:
    """Return the cost of what a call does to a stage's tensors, other than running the model."""

    def each(indices: Sequence[int], cost: int) -> int:
        if any(index >= len(specs) for index in indices):
            raise TaskError("the call names a tensor that the stage does not hold")
        return sum(CALL + cost * specs[index].size for index in indices)

    match action:
        case Step(rules=rules):
            return sum(each(rule.indices, PARAMETER) for rule in rules)
        case Adjust(dropped=dropped, scaled=scaled):
            return each(dropped, 0) + each(scaled, 2 * ELEMENT)
        case Measure(indices=indices):
            return each(indices, 6 * ELEMENT)
        case Get(pieces=pieces):
            elements = sum(abs(piece.stop - piece.start) for piece in pieces)
            return each([piece.index for piece in pieces], 0) + 4 * BYTE * elements
        case Put(pieces=pieces):
            zeroed = sum(piece.size for piece in pieces if not piece.start)
            return each([piece.index for piece in pieces], 0) + ELEMENT * zeroed
    return 0


def backward_effort(forward: int, trained: Sequence[TensorSpec]) -> int:
    """Return the cost of the backward pass through a language model's layers.

    A product's backward pass is one more product for each factor that needs a gradient.
    """
    return (2 if trained else 1) * forward + 3 * ELEMENT * sum(spec.size for spec in trained)
