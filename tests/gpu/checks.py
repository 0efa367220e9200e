"""Check a device against the exact class, and time it, with nothing but torch and NumPy."""

import time

import torch

from market.compute.program.conformance import digest
from tests.gpu.models import ExactRun, ResNet, TorchRun, Transformer

STEPS = 200
SMALL = {
    "transformer": lambda rate: Transformer(32, 2, 4, 16, rate),
    "ResNet": lambda rate: ResNet(1, 4, 8, rate),
}
DIGESTS = {
    "transformer": "7e027b65e750d40934687c709ef47bb1",
    "ResNet": "47f68870f77aeb4a2a531b00b50c9296",
}
"""A processor's kernels give these after `STEPS` steps with dropout. `make test` checks that."""


def trained_digest(name, machine, steps=STEPS):
    run = ExactRun(SMALL[name](0.1), machine)
    for step in range(steps):
        run.step(step)
    return digest({key: machine.get(buffer) for key, buffer in run.state.items()})


def loss_gap(machine, device):
    """Return how far the loss is from float32 torch's, at its furthest in twenty steps."""
    model = SMALL["transformer"](0.0)
    ours, theirs = ExactRun(model, machine), TorchRun(model, device)
    return max(abs(ours.step(step) / theirs.step(step) - 1) for step in range(20))


def step_seconds(machine, device, model):
    """Return the least time of a step, by arithmetic. Reading the loss waits for the device."""
    runs = {
        "exact": lambda: ExactRun(model, machine),
        "float32": lambda: TorchRun(model, device),
        "bfloat16": lambda: TorchRun(model, device, torch.bfloat16),
    }
    seconds = {}
    for name, start_run in runs.items():
        run, times = start_run(), []
        for step in range(6):
            start = time.perf_counter()
            run.step(step)
            times.append(time.perf_counter() - start)
        seconds[name] = min(times)
        del run
    return seconds
