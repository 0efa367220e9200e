"""A short form of `make test-arithmetic`."""

import platform
import sys

import pytest

from market.compute.program.machines.cpu.kernels import runnable_builds
from tests.everywhere.jobs import write_jobs
from tests.everywhere.places import INTEL, digests_by
from tests.everywhere.training import digests_on

pytestmark = pytest.mark.slow
STEPS = 3


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    write_jobs(folder := tmp_path_factory.mktemp("jobs"))
    return folder, digests_on(folder, STEPS, "cpu", 1)


@pytest.mark.parametrize(
    "name", [*(f"cpu:{each}" for each in runnable_builds()), "int8", "float64"]
)
def test_four_models_train_to_one_digest_on_every_machine(jobs, name):
    folder, expected = jobs
    assert len(set(expected.values())) == 4
    assert digests_on(folder, STEPS, name, 3) == expected


def test_an_emulated_processor_agrees(jobs):
    folder, expected = jobs
    emulator = INTEL if platform.machine() == "x86_64" else [f"qemu-{platform.machine()}"]
    assert digests_by([*emulator, sys.executable], folder, STEPS) == expected
