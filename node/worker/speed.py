"""Measure a machine's speed on the forward and backward pass of one layer."""

import time

import numpy as np

from market.compute.program.building.builder import Builder
from market.compute.program.building.functions import relu
from market.compute.program.building.gradients import gradients
from market.compute.program.building.products import linear
from market.compute.program.building.tensor import finish, placeholder
from market.compute.program.cost import effort
from market.compute.program.machines.interface import Machine
from market.compute.program.primitives import FLOAT, Program

_WIDTH = 512
_ROWS_A_THREAD = 128
_MOST_ROWS = 4096
_SIZE_ON_A_GPU = 2048
"""A GPU spends a smaller layer's time on starting kernels."""
_MOST_RUNS = 12
_SECONDS = 0.1


def measure_speed(machine: Machine, *, is_gpu: bool = False) -> int:
    """Return the operations a second, as prices count them, with the machine's present threads."""
    rows = min(_ROWS_A_THREAD * machine.threads, _MOST_ROWS)
    program = _layer(_SIZE_ON_A_GPU, _SIZE_ON_A_GPU) if is_gpu else _layer(rows, _WIDTH)
    inputs = {
        node.name: machine.put(np.ones(node.numbers, np.float32))
        for node in program.nodes
        if node.primitive == "input"
    }
    run = machine.load(program)
    outputs, seconds = run(inputs), list[float]()
    while len(seconds) < _MOST_RUNS and sum(seconds) < _SECONDS:
        start = time.perf_counter()
        # Reading a result waits for a GPU to finish.
        machine.get(run(inputs, outputs)["weight"][0])
        seconds.append(time.perf_counter() - start)
    return int(effort(program) / min(seconds))


def _layer(rows: int, width: int) -> Program:
    builder = Builder()
    x = placeholder(builder, "x", FLOAT, (rows, width)).learning()
    weight = placeholder(builder, "weight", FLOAT, (width, width)).learning()
    result = relu(linear(x, weight))
    of_x, of_weight = gradients([(result, result.detach())], [x, weight])
    assert of_x is not None
    assert of_weight is not None
    return finish({"x": of_x, "weight": of_weight})
