"""Lower a stretch of a traced model to the program that a stage runs, and run one here."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from functools import cached_property

import numpy as np
from torch import Tensor

from market.base.errors import InputError
from market.compute.program.building.builder import Builder
from market.compute.program.building.randomness import SEED
from market.compute.program.building.tensor import finish, placeholder, type_of
from market.compute.program.checker import check
from market.compute.program.devices import open_machine
from market.compute.program.primitives import ProgramError
from market.compute.program.tensors import Array, Arrays, TensorSpec
from market.compute.stages.two_way import (
    GIVEN,
    HELD,
    LoadedTwoWay,
    Tape,
    TwoWayProgram,
    with_gradients,
)
from node.poster.models.graph import Part
from node.poster.models.lowering import lower
from node.poster.models.lowering.draws import same_draws


def to_array(tensor: Tensor) -> Array:
    """Return a tensor as an array, which may share its memory."""
    return tensor.detach().cpu().numpy()


def widened_spec(spec: TensorSpec) -> TensorSpec:
    """Return the spec of an array once it has one of the three types that programs use."""
    return spec.model_copy(update={"dtype": type_of(spec.dtype)})


class LoweredPart:
    """A part's batch is given with each call, and its tensors are held."""

    def __init__(
        self, part: Part, learning: Collection[str] = (), *, is_wide: bool, outer: str = ""
    ) -> None:
        """The `learning` inputs get a gradient. A held tensor's name loses the prefix `outer`."""
        builder, inputs, leaves = Builder(is_wide=is_wide), {}, {}
        given = {spec.name for spec in part.batch}
        for spec in (*part.batch, *part.tensors):
            name = GIVEN + spec.name if spec.name in given else HELD + spec.name.removeprefix(outer)
            inputs[spec.name] = placeholder(builder, name, spec.dtype, spec.shape)
            if spec.name in learning:
                inputs[spec.name] = leaves[name] = inputs[spec.name].learning()
        lowered = lower(part, builder, inputs)
        results = dict(zip(part.outputs, lowered.results, strict=True))
        written = {n.removeprefix(outer): x for n, x in lowered.written.items() if n not in given}
        self.whole, self._draws = with_gradients(builder, results, leaves, written), lowered.draws
        try:
            check(self.whole)
        except ProgramError as error:
            raise InputError(
                f"The model is over a limit ({error}). Use a smaller model or batch."
            ) from None
        self.program = TwoWayProgram(self.whole)

    def run(self, given: Arrays, held: Arrays) -> Tape:
        """Run the forward pass on this machine."""
        return self._loaded.forward(given, _others(held))

    def drawing(self, given: Arrays, held: Arrays) -> AbstractContextManager[None]:
        """Return a context in which a module draws the numbers that `run` does."""
        if not self._draws:
            return same_draws(())
        program = finish({str(number): draw for number, draw in enumerate(self._draws)})
        inputs = {GIVEN + name: array for name, array in given.items()} | _others(held)
        return same_draws(open_machine("cpu").load(program)(inputs).values())

    @cached_property
    def _loaded(self) -> LoadedTwoWay:
        return LoadedTwoWay(open_machine("cpu"), self.program, None)


def to_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: to_array(tensor) for name, tensor in tensors.items()}


def _others(held: Arrays) -> Arrays:
    return {HELD + name: array for name, array in held.items()} | {SEED: np.array(0)}
