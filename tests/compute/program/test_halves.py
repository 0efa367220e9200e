"""Test that the halves of a step, which a rig runs, refuse what the whole does."""

import numpy as np
import pytest

from market.compute.program.primitives import Node, Program, ProgramError, View
from market.compute.program.tensors import TensorSpec
from market.compute.training.parts import separate
from market.compute.training.plan import WeightLayout
from market.compute.training.programs import LOSS, gradient_name
from tests.compute.program.running import run

LAYOUT = WeightLayout(weights=(TensorSpec(name="w", dtype="float32", shape=()),), buffers=())
NODES = tuple(Node("input", "float32", 1, name=name) for name in ("w", "absent"))


def step_with_loss(value):
    return Program(NODES, {LOSS: View(value, (), ()), gradient_name("w"): View(0, (), ())})


def test_a_missing_input_that_only_the_loss_reads_is_refused():
    with pytest.raises(ProgramError, match="'absent'"):
        run(separate(step_with_loss(1), LAYOUT).gradients, {"w": np.zeros(())})


def test_a_program_with_an_input_that_nothing_reads_is_not_cut():
    assert separate(step_with_loss(0), LAYOUT) is None
