"""Choose the fastest machine for a device, among those that pass the conformance vectors."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from market.compute.program.conformance import failed_vectors
from market.compute.program.machines.cpu.kernels import runnable_builds
from market.compute.program.machines.cpu.machine import CpuMachine
from market.compute.program.machines.interface import DeviceError, Machine


@cache
def open_machine(device: str = "cpu") -> Machine:
    """Return this process's machine for "cpu", "cuda:0" or the like, or raise `DeviceError`.

    "cpu:avx2" or "cpu:plain" asks for those kernels, and not the fastest.
    """
    faults = []
    for trial, machine in _candidates(device):
        if not (failed := failed_vectors(trial)):
            return machine
        faults.append(f"with {machine.name}, its {' and '.join(failed)} are wrong")
    raise DeviceError(f"{device} does not give the bits of the exact class: {'; '.join(faults)}")


@contextmanager
def machine_threads(count: int) -> Iterator[Machine]:
    """Let this process's programs use so many cores, until the block ends."""
    machine = open_machine("cpu")
    before, machine.threads = machine.threads, count
    try:
        yield machine
    finally:
        machine.threads = before


def _candidates(device: str) -> Iterator[tuple[Machine, Machine]]:
    """Yield each machine after the one that stands for it in the vectors, which are small."""
    kind, _, build = device.partition(":")
    if kind == "cpu":
        if build and build not in runnable_builds():
            raise DeviceError(
                f"this processor can run only {' or '.join(runnable_builds())} kernels"
            )
        yield from ((CpuMachine(each),) * 2 for each in ([build] if build else runnable_builds()))
        return
    from market.compute.program.machines.torch_machine import TorchMachine

    if not failed_vectors(plain := TorchMachine(device, "float64")):
        yield TorchMachine(device, "int8", least_int8=0), TorchMachine(device, "int8")
    yield plain, plain
