"""Print digests of what this processor computes in the portable class, as JSON.

    python -m tests.worker.fingerprints JOBS DTYPE...

JOBS is a folder that `save_job` has filled. Each operator runs in each floating-point DTYPE.
"""

import json
import sys
from itertools import cycle
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from blake3 import blake3

from market.base.blobs import digest_of
from market.compute.program.graph import Node, Value
from market.compute.program.interpreter import _bind, _look_up
from market.compute.training.optimizers import State, apply_gradient, learning_rate
from market.compute.training.plan import merge_step
from market.compute.training.trainer import Trainer
from market.settings.jobfile import ScheduleName
from node.worker.arithmetic import fix_arithmetic
from tests.compute.training.optimizer_cases import OPTIMIZERS, small_training
from tests.worker.operator_cases import CASES, Numbers

CPU = torch.device("cpu")


def save_job(folder, blobs, work, checkpoint):
    folder.mkdir()
    for name, blob in blobs.items():
        (folder / name).write_bytes(blob)
    (folder / "start.json").write_text(json.dumps([work, checkpoint]))


def draw(numbers, dtype, generator):
    values = numbers.low + (numbers.high - numbers.low) * generator.random(numbers.shape)
    values = np.floor(values) if numbers.dtype else values
    tensor = torch.tensor(np.asarray(values).astype(numbers.dtype or dtype))
    return tensor.requires_grad_(numbers.has_gradient)


def digest(tensors):
    return blake3(b"".join(t.detach().contiguous().numpy().tobytes() for t in tensors)).hexdigest(8)


def compute(operator, arguments, dtype, *, is_turned=False):
    """Bind through the interpreter, so that any stand-in for the operator is what is checked."""
    generator, leaves = np.random.default_rng(0), []

    def refer(argument):
        if isinstance(argument, list):
            return tuple(map(refer, argument))
        if not isinstance(argument, Numbers):
            return argument
        leaves.append(draw(argument, dtype, generator))
        return Value(value=len(leaves) - 1)

    name, overload = operator.split(".")
    schema = getattr(getattr(torch.ops.aten, name), overload)._schema
    keys = [parameter.name for parameter in schema.arguments]
    named = dict(zip(keys, map(refer, arguments), strict=False))
    call = _bind(Node(operator=operator, arguments=named, shapes=((),)), CPU, is_turned)
    layouts = {4: torch.channels_last} if is_turned else {}
    values = [t.clone(memory_format=layouts.get(t.ndim, torch.preserve_format)) for t in leaves]
    variables = {key: _look_up(argument, values) for key, argument in call.variables.items()}
    torch.default_generator.manual_seed(0)
    returned = call.function(**call.constants, **variables)
    results = [returned] if torch.is_tensor(returned) else returned
    found = {"forward": [*results, *values]}
    weighted = [
        (result * draw(Numbers(result.shape, has_gradient=False), dtype, generator)).sum()
        for result in results
        if result.requires_grad
    ]
    if weighted:
        sources = [leaf for leaf in leaves if leaf.requires_grad]
        found["backward"] = torch.autograd.grad(sum(weighted), sources, materialize_grads=True)
    return found


def run_operators(dtype):
    for number, (operator, arguments) in enumerate(CASES):
        try:
            found = {k: digest(v) for k, v in compute(operator, arguments, dtype).items()}
        except NotImplementedError:
            if dtype != "float16":
                raise
            found = {"forward": "not implemented"}
        for direction, value in found.items():
            yield f"{operator} {dtype} {direction}, case {number}", value


def run_optimizer(keys, schedule):
    """Take enough steps for RAdam to finish its warm-up."""
    training, generator = small_training(8, **keys, schedule=schedule), np.random.default_rng(0)
    numbers = Numbers((training.layout.parameters,), has_gradient=False)
    weights, state = draw(numbers, "float32", generator), State.fresh(training, CPU)
    for step in range(training.steps):
        gradient = draw(numbers, "float32", generator)
        apply_gradient(
            training.optimizer, learning_rate(training, step), weights, gradient.split(101), state
        )
    return digest([weights, *state.moments.values()])


def run_job(folder):
    """Run two rounds on every shard, with their carried states and merges."""
    blobs = {file.name: file.read_bytes() for file in folder.iterdir()}
    work, checkpoint = json.loads(blobs["start.json"])
    trainer = Trainer(blobs[work], blobs.__getitem__, "cpu")
    training, found = trainer.training, blake3()
    states = [None] * training.shards

    def keep(blob):
        blobs[name := digest_of(blob)] = blob
        found.update(blob)
        return name

    for index in range(2):
        updates = []
        for shard, state in enumerate(states):
            update, states[shard] = trainer.run(
                training.task(index, shard, checkpoint, None), state
            )
            updates.append(keep(update))
            keep(states[shard])
        checkpoint = keep(
            trainer.derive(blobs[checkpoint], (merge_step(index, updates, [1] * len(updates)),))
        )
    return found.hexdigest(8)


def main():
    jobs, *dtypes = sys.argv[1:]
    found = {"class": fix_arithmetic("cpu", "portable").arithmetic}
    for dtype in dtypes:
        found |= run_operators(dtype)
    for (name, keys), schedule in zip(OPTIMIZERS.items(), cycle(get_args(ScheduleName))):
        found[f"optimizer {name}"] = run_optimizer(keys, schedule)
    found |= {f"job {folder.name}": run_job(folder) for folder in Path(jobs).iterdir()}
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main()
