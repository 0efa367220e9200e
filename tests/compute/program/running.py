"""Run programs on the reference and on every machine of this host."""

import numpy as np

from market.compute.program import reference
from market.compute.program.building.builder import Builder
from market.compute.program.building.gradients import gradients
from market.compute.program.building.tensor import finish, placeholder
from market.compute.program.checker import check
from market.compute.program.devices import open_machine
from market.compute.program.machines.cpu.kernels import runnable_builds
from market.compute.program.machines.cpu.machine import CpuMachine
from market.compute.program.machines.interface import Fixed, widened


def every_machine():
    from market.compute.program.machines.torch_machine import TorchMachine

    on_torch = [TorchMachine("cpu", "float64"), TorchMachine("cpu", "int8", least_int8=0)]
    return [*map(CpuMachine, runnable_builds()), *on_torch]


def on_reference(program, inputs):
    lists = {name: widened(array).ravel().tolist() for name, array in inputs.items()}
    outputs = {}
    for name, elements in reference.run(program, lists).items():
        view = program.outputs[name]
        array = np.array(elements, program.nodes[view.value].type).reshape(view.shape)
        outputs[name] = (
            np.where(np.isnan(array), np.nan, array) if array.dtype.kind == "f" else array
        )
    return outputs


def on_machine(machine, program, inputs, fixed=()):
    loaded = machine.load(program, Fixed({name: inputs[name] for name in fixed}))
    return {name: machine.get(buffer) for name, buffer in loaded(inputs).items()}


def differing(found, expected):
    """Return the names of the outputs whose bits differ."""
    assert found.keys() == expected.keys()
    return [name for name in expected if found[name].tobytes() != expected[name].tobytes()]


def with_gradients(function, arrays, seed, *, is_wide=False):
    """Return the program and inputs for `function`'s result and its gradients from `seed`."""
    builder = Builder(is_wide=is_wide)
    inputs = {str(number): array for number, array in enumerate(arrays)}
    tensors = [placeholder(builder, n, a.dtype.name, a.shape) for n, a in inputs.items()]
    tensors = [each.learning() if each.type == "float32" else each for each in tensors]
    result = function(*tensors)
    found = gradients([(result, placeholder(builder, "seed", "float32", seed.shape))], tensors)
    outputs = {str(n): gradient for n, gradient in enumerate(found) if gradient is not None}
    program = finish({"result": result, **outputs})
    check(program)
    return program, inputs | {"seed": seed}


def run(program, inputs):
    return on_machine(open_machine(), program, inputs)
