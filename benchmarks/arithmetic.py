"""Exact arithmetic beside plain PyTorch: a step's time, a gradient's error, and a hired miner.

    python -m benchmarks.arithmetic steps [wide smol resnet cnn lm lora]
    python -m benchmarks.arithmetic gradients
    python -m benchmarks.arithmetic hired

A step is the forward and backward passes, clipping and AdamW. The methods take turns, and each is
given its median.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.cluster import open_cluster
from benchmarks.plain import TUNED_TORCH, WORKLOADS, Blobs, Plain, load_job
from market.compute.program.building.builder import Builder
from market.compute.program.building.gradients import gradients
from market.compute.program.building.tensor import constant, finish, placeholder
from market.compute.program.devices import open_machine
from market.compute.program.machines.interface import Machine
from market.compute.program.machines.torch_machine import TorchMachine
from market.compute.training.checkpoint import Checkpoint
from market.compute.training.optimizers import State
from market.compute.training.plan import Training
from market.compute.training.steps import Stepper
from market.settings.jobfile import JobFile
from node.poster.models import prepare
from node.poster.models.capture import capture
from node.poster.models.lowering import lower

PRETRAINED = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
TEXT = WORKLOADS.parents[1] / "examples/data/bible-train.txt"
TOKENS = 128
TURNS = 3
SECONDS_A_TURN = 1.0

Turn = Callable[[], list[float]]
"""A turn takes a few steps, and returns the seconds of each."""


def timed(steps: Iterator[object], seconds: list[float]) -> Iterator[object]:
    """Yield at least one step, and more until the turn is over. Note how long each one took."""
    while sum(seconds) < SECONDS_A_TURN:
        start = time.perf_counter()
        yield next(steps)
        seconds.append(time.perf_counter() - start)


def plain_turn(plain: Plain, threads: int, *, in_bfloat16: bool = False) -> Turn:
    optimizer, batches = (
        plain.optimizer(),
        itertools.cycle(itertools.islice(plain.batches([0]), 50)),
    )
    module = _Autocast(plain.objective) if in_bfloat16 else plain.objective

    def turn() -> list[float]:
        torch.set_num_threads(threads)
        for rows in timed(batches, seconds := list[float]()):
            plain.step(module.train(), optimizer, 0, rows)
        return seconds

    return turn


class _Autocast(nn.Sequential):
    def forward(self, *columns: Tensor) -> tuple[Tensor, ...]:
        with torch.autocast("cpu", torch.bfloat16):
            return self[0](*columns)


def exact_turn(
    stepper: Stepper, machine: Machine, threads: int, first: Checkpoint, plain: Plain
) -> Turn:
    batches = itertools.cycle(itertools.islice(plain.batches([0]), 50))
    steps = ((rows, seed, 1e-5) for seed, rows in enumerate(batches))
    state = State.fresh(stepper.training, machine)

    def turn() -> list[float]:
        machine.threads = threads
        stepper.train(first, state, timed(steps, seconds := list[float]()))
        return seconds

    return turn


def measure_steps(name: str, methods: list[str]) -> None:
    job, blobs = load_job(name), Blobs()
    with tempfile.TemporaryDirectory() as scratch:
        prepared = prepare(job, blobs.write, Path(scratch))
    training, plain = Training.decode(blobs[prepared.work]), Plain(job)
    first = Checkpoint.decode(training.layout, blobs[prepared.checkpoint])

    def exact(machine: Machine, threads: int = 1) -> Turn:
        return exact_turn(
            Stepper(training, blobs.__getitem__, machine), machine, threads, first, plain
        )

    makers: dict[str, Callable[[], Turn]] = {
        "float32": lambda: plain_turn(plain, 1),
        "exact": lambda: exact(open_machine()),
        "two-threads": lambda: exact(open_machine(), 2),
        "avx2": lambda: exact(open_machine("cpu:avx2")),
        "bfloat16": lambda: plain_turn(plain, 1, in_bfloat16=True),
        "float64": lambda: exact(TorchMachine("cpu", "float64")),
    }
    turns = {method: makers[method]() for method in ("float32", *methods)}
    seconds: dict[str, list[float]] = {method: [] for method in turns}
    for number in range(1 + TURNS):
        for method, turn in turns.items():
            seconds[method] += turn() * bool(number)  # The first turn only warms up.
    medians = {method: statistics.median(each) for method, each in seconds.items()}
    ratios = {method: round(medians[method] / medians["float32"], 2) for method in methods}
    print(json.dumps({"job": name, "float32_ms": round(medians["float32"] * 1e3, 1), **ratios}))


class _NextToken(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> tuple[Tensor]:
        scores = self.model(tokens[:, :-1], use_cache=False).logits
        return (nn.functional.cross_entropy(scores[0].float(), tokens[0, 1:]),)


def measure_gradients(name: str) -> None:
    """Print the error of the gradient of all weights, relative to float32's."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    module = _NextToken(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)).eval()
    ids = AutoTokenizer.from_pretrained(name)(TEXT.read_text()[:2000]).input_ids
    batch, weights = {"x": np.array([ids[: TOKENS + 1]])}, dict(module.named_parameters())

    def eager(of: nn.Module) -> list[Tensor]:
        return list(torch.autograd.grad(of(torch.tensor(batch["x"]))[0], list(weights.values())))

    captured, builder = capture(module, batch), Builder()
    specs = (*captured.graph.batch, *captured.graph.tensors)
    inputs = {s.name: placeholder(builder, s.name, s.dtype, s.shape) for s in specs}
    inputs |= {key: inputs[key].learning() for key in weights}
    loss = lower(captured.graph, builder, inputs).results[0]
    found = gradients([(loss, constant(builder, 1.0))], [inputs[key] for key in weights])
    outputs = open_machine().load(finish(dict(zip(weights, found, strict=True))))(
        captured.arrays | batch
    )
    expected = eager(module)

    def error(others: list[Tensor]) -> str:
        wrong = sum(float((a - b).square().sum()) for a, b in zip(others, expected, strict=True))
        return f"{(wrong / sum(float(each.square().sum()) for each in expected)) ** 0.5:.2%}"

    errors = {"exact": error([torch.from_numpy(outputs[key]) for key in weights])}
    print(json.dumps({"model": name, **errors, "bfloat16": error(eager(_Autocast(module)))}))


def measure_hired(job: JobFile) -> None:
    """Compare one hired miner, with escrow and audits, to plain PyTorch on every core."""
    with open_cluster(1, None) as cluster:
        run = cluster.submit(job)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    plain = Plain(job)
    optimizer, start = plain.optimizer(), time.perf_counter()
    for number, rows in enumerate(plain.batches([0])):
        plain.step(plain.objective.train(), optimizer, number, rows)
    alone, hired = time.perf_counter() - start, run.summary["train_seconds"]
    facts = {"hired": round(hired, 1), "plain": round(alone, 1), "ratio": round(hired / alone, 2)}
    facts |= {"seconds_to_start": round(run.seconds_to_start, 1), "tasks": run.summary["rounds"]}
    facts |= {"replays": run.summary["miners"][0]["audited"], "core_seconds": run.breakdown()}
    print(json.dumps(facts))


def main() -> None:
    others = ["exact", "two-threads", "avx2", "bfloat16", "float64"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["steps", "gradients", "hired"])
    parser.add_argument("jobs", nargs="*", default=["wide", "smol", "resnet", "cnn", "lm", "lora"])
    parser.add_argument("--methods", nargs="+", choices=others, default=others)
    arguments = parser.parse_args()
    allocator = {key: value for key, value in TUNED_TORCH.items() if "THREADS" not in key}
    if not allocator.items() <= os.environ.items():  # The C library reads these as it starts.
        os.execve(sys.executable, sys.orig_argv, os.environ | allocator)
    if arguments.measure == "hired":
        measure_hired(load_job("hired"))
    for name in PRETRAINED if arguments.measure == "gradients" else ():
        measure_gradients(name)
    for name in arguments.jobs if arguments.measure == "steps" else ():
        measure_steps(name, arguments.methods)


if __name__ == "__main__":
    main()
