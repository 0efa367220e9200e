"""A program that is rewritten for less memory gives the same bits, on every machine."""

import numpy as np
import pytest

from market.compute.program.building.builder import Builder
from market.compute.program.building.functions import tanh
from market.compute.program.building.gradients import gradients
from market.compute.program.building.products import linear
from market.compute.program.building.tensor import constant, emit, finish, placeholder
from market.compute.program.conformance import digest
from market.compute.program.devices import open_machine
from market.compute.program.machines import economy
from market.compute.program.machines.interface import BFLOAT16, Fixed, widened
from market.compute.program.machines.torch_machine import TorchMachine
from market.compute.program.primitives import FLOAT, INTEGER, ProgramError
from tests.gpu.models import noise

LAYERS, ROWS, WIDTH = 24, 96, 32
MACHINES = {"kernels": open_machine, "torch": lambda: TorchMachine("cpu", "float64")}


def halves(array):
    return array.astype(np.float32).view(np.uint16)[..., 1::2].copy().view(BFLOAT16)


@pytest.fixture(scope="module")
def deep():
    """Give a residual network whose frozen layers are bfloat16 or 8-bit, and its inputs."""
    builder, fixed = Builder(), {"table": halves(noise((50,), 0))}
    indices = placeholder(builder, "indices", INTEGER, (ROWS, WIDTH))
    table = placeholder(builder, "table", FLOAT, (50,))
    bias = placeholder(builder, "bias", FLOAT, (WIDTH,)).learning()
    x = emit("take", FLOAT, (ROWS, WIDTH), table, indices) + bias
    for layer in range(LAYERS):
        values = noise((WIDTH, WIDTH), layer)
        fixed[f"{layer}"] = halves(values / 8) if layer % 2 else (values * 60).astype(np.int8)
        weight = placeholder(builder, f"{layer}", FLOAT if layer % 2 else INTEGER, (WIDTH, WIDTH))
        x = x + tanh(linear(x, weight if layer % 2 else weight.to(FLOAT).transposed * 0.002))
    loss = (x * x).mean().reshape(())
    (gradient,) = gradients([(loss, constant(builder, 1.0))], [bias])
    inputs = {"indices": np.arange(ROWS * WIDTH).reshape(ROWS, -1) % 50, "bias": noise((WIDTH,), 1)}
    return finish({"loss": loss, "gradient": gradient}), fixed, inputs


def set_limits(monkeypatch, limits):
    monkeypatch.setattr(economy, "LEAST_DROPPED_SIZE", WIDTH * WIDTH)
    for limit in limits:
        monkeypatch.setattr(economy, limit, 0)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    "limits",
    [
        (),
        ("MOST_DERIVED_BYTES",),
        ("MOST_SAVED_BYTES",),
        ("MOST_DERIVED_BYTES", "MOST_SAVED_BYTES"),
    ],
)
def test_the_bits_are_those_of_wide_weights_and_saved_activations(
    deep, monkeypatch, machine, limits
):
    program, fixed, inputs = deep
    expected = open_machine().load(program)(inputs | {n: widened(a) for n, a in fixed.items()})
    set_limits(monkeypatch, limits)
    found = (running := MACHINES[machine]()).load(program, Fixed(fixed))(inputs)
    assert np.abs(expected["gradient"]).min() > 0
    assert digest({name: running.get(each) for name, each in found.items()}) == digest(expected)


def test_each_limit_saves_the_memory_that_it_names(deep, monkeypatch):
    def kept_and_arena():
        (loaded := open_machine().load(program, given := Fixed(fixed)))(inputs)
        (plan,) = loaded._plans.values()
        return sum(each.nbytes for each in given.derived.values()), plan.arena_bytes

    program, fixed, inputs = deep
    kept, arena = kept_and_arena()
    set_limits(monkeypatch, ["MOST_DERIVED_BYTES", "MOST_SAVED_BYTES"])
    assert kept > 4 * LAYERS * WIDTH * WIDTH
    assert np.less(kept_and_arena(), (kept / 5, 0.6 * arena)).all()


@pytest.mark.parametrize("machine", MACHINES)
def test_a_narrow_table_gives_what_a_wide_one_does_for_any_index(machine):
    builder, indices = Builder(), np.array([-1, 0, 2, 3])
    at = placeholder(builder, "at", INTEGER, (4,))
    tables = {
        "f": placeholder(builder, "f", FLOAT, (3,)),
        "i": placeholder(builder, "i", INTEGER, (3,)),
    }
    program = finish({n: emit("take", each.type, (4,), each, at) for n, each in tables.items()})
    fixed = {"f": halves(np.array([-0.0, 1, -np.inf])), "i": np.array([-128, 1, 127], np.int8)}
    found = (running := MACHINES[machine]()).load(program, Fixed(fixed))({"at": indices})
    expected = open_machine().load(program)({"at": indices} | fixed)
    assert digest({name: running.get(each) for name, each in found.items()}) == digest(expected)
    assert expected["i"].tolist() == [0, -128, 127, 0]
    with pytest.raises(ProgramError, match="was given"):
        running.load(program, Fixed(fixed | {"f": fixed["f"][:2]}))({"at": indices})
