"""Train four models on every kind of machine at hand, and compare the digests."""

import argparse
import sys
import tempfile
from pathlib import Path

import trio

from market.compute.program.machines.cpu.kernels import runnable_builds
from tests.everywhere.arm import SOURCE, arm_python
from tests.everywhere.jobs import STEPS, write_jobs
from tests.everywhere.places import INTEL, digests_by, digests_on_a_rig
from tests.everywhere.training import digests_on

EMULATED_STEPS = 20


def results(folder, other_python):
    for threads in (1, 2, 3):
        yield f"{threads} threads", STEPS, digests_on(folder, STEPS, "cpu", threads)
    for name in (*(f"cpu:{build}" for build in runnable_builds()[1:]), "int8", "float64"):
        yield name, STEPS, digests_on(folder, STEPS, name, 1)
    yield "a rig", STEPS, trio.run(digests_on_a_rig, folder, STEPS)
    for name in ("int8", "float64") if other_python else ():
        yield (
            f"{name} on the other torch",
            STEPS,
            digests_by([other_python], folder, STEPS, name, 1),
        )
    steps = EMULATED_STEPS
    yield "this processor", steps, digests_on(folder, steps, "cpu", 1)
    yield "emulated Intel", steps, digests_by([*INTEL, sys.executable], folder, steps)
    python, options = arm_python(SOURCE / "build" / "arm")
    yield "emulated ARM", steps, digests_by(python, folder, steps, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", help="a Python with Tensorbid's packages and another torch")
    given, first, is_equal = parser.parse_args(), {}, True
    with tempfile.TemporaryDirectory() as scratch:
        write_jobs(Path(scratch))
        for place, steps, found in results(Path(scratch), given.torch):
            print(f"{place:28} {steps:4} steps  {found}", flush=True)
            is_equal &= first.setdefault(steps, found) == found
    print("All are equal." if is_equal else "They DIFFER.")
    sys.exit(not is_equal)
