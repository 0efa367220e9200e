import numpy as np
import pytest

from market.compute.program import conformance, devices
from market.compute.program.checker import check
from market.compute.program.machines.cpu.machine import CpuMachine
from market.compute.program.machines.interface import DeviceError
from market.compute.program.primitives import PRIMITIVES, SIGNATURES
from tests.compute.program.running import differing, every_machine, on_machine, on_reference

VECTORS = list(conformance.vectors())


def test_the_vectors_use_every_primitive_with_every_type():
    used = {
        (node.primitive, tuple(vector.program.nodes[view.value].type for view in node.operands))
        for vector in VECTORS
        for node in vector.program.nodes
    }
    assert {primitive for primitive, _ in used} | {"constant"} == set(PRIMITIVES)
    assert {(name, types) for name, each in SIGNATURES.items() for types in each} <= used


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector.name)
def test_every_machine_gives_the_bits_of_the_reference(vector):
    name, program, inputs = vector
    check(program)
    expected = on_reference(program, inputs)
    assert conformance.digest(expected) == conformance.DIGESTS[name]
    for machine in every_machine():
        for fixed in ((), list(inputs)[1::4], inputs):
            assert not differing(on_machine(machine, program, inputs, fixed), expected), (
                machine.name
            )


def test_a_thread_that_flushes_subnormals_still_gets_the_right_bits():
    import torch

    assert torch.set_flush_denormal(True)
    try:
        assert np.float32(1e-30) * np.float32(1e-10) == 0
        name, program, inputs = VECTORS[0]
        outputs = on_machine(devices.open_machine(), program, inputs)
    finally:
        torch.set_flush_denormal(False)
    assert conformance.digest(outputs) == conformance.DIGESTS[name]


def test_kernels_that_fail_the_vectors_give_way_to_others_or_are_named(monkeypatch):
    sound = {"plain kernels"}
    monkeypatch.setattr(CpuMachine, "get", lambda self, x: x if self.name in sound else x == 0)
    assert devices.open_machine.__wrapped__("cpu").name == "plain kernels"
    sound.clear()
    with pytest.raises(DeviceError, match="with plain kernels, its elementwise primitives and"):
        devices.open_machine.__wrapped__("cpu")
