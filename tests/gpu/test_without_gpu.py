"""Check what can be checked of the GPU's path on a machine that has none."""

import subprocess
import sys

import pytest
from torch._subclasses import FakeTensorMode

from market.compute.program import conformance
from market.compute.program.devices import open_machine
from market.compute.program.machines import torch_machine
from market.compute.program.machines.interface import DeviceError
from market.compute.program.machines.torch_machine import TorchMachine
from tests.gpu.checks import DIGESTS, loss_gap, trained_digest

ONLY_TORCH_AND_NUMPY = """
import sys
sys.modules.update(dict.fromkeys(["pydantic", "blake3", "py_ecc", "pytest"]))
import tests.gpu.__main__
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", DIGESTS)
def test_the_digests_that_a_gpu_must_match_are_a_processor_s(name):
    assert trained_digest(name, open_machine()) == DIGESTS[name]
    machines = open_machine(), TorchMachine("cpu", "int8", least_int8=0)
    assert len({trained_digest(name, machine, 3) for machine in machines}) == 1


def test_exact_training_follows_float32():
    assert loss_gap(open_machine(), "cpu") < 0.001


@pytest.mark.slow
def test_the_checks_need_only_torch_and_numpy():
    subprocess.run([sys.executable, "-c", ONLY_TORCH_AND_NUMPY], check=True, timeout=120)


@pytest.mark.slow
@pytest.mark.parametrize("products", ["float64", "int8"])
def test_every_primitive_stays_on_the_device(products):
    machine = TorchMachine("meta", products, least_int8=0)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            for _, program, inputs in conformance.vectors():
                outputs = machine.load(program)(inputs)
                assert {each.device for each in outputs.values()} == {machine.device}
    finally:
        torch_machine._number.cache_clear()


def test_a_missing_gpu_is_the_machine_s_fault():
    with pytest.raises(DeviceError, match=r"CUDA|NVIDIA"):
        open_machine("cuda:99")
