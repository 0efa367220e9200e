"""Whatever a stranger hands the training runner, it refuses cleanly or repeats itself."""

import json
import random
from functools import partial

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

from market.base.errors import PeerError, TaskError
from market.compute.program.building.builder import Builder
from market.compute.program.building.randomness import uniform
from market.compute.program.building.tensor import finish, placeholder
from market.compute.program.devices import open_machine
from market.compute.program.encoding import encode_program
from market.compute.program.tensors import FORMAT_KEY, write_safetensors
from market.compute.training.checkpoint import derive
from market.compute.training.learning import Optimizer
from market.compute.training.optimizers import State
from market.compute.training.plan import Training, merge_step, pooled_step
from market.compute.training.trainer import Trainer
from market.settings.jobfile import TrainSection
from tests.compute.training.optimizer_cases import OPTIMIZERS

X = np.random.default_rng(0).standard_normal((48, 4, 6), np.float32)
Y = np.where(X[..., 3] > 0, X[..., :3].argmax(-1), -100)
NUMBERS = (0, 1, 2, 3, -1, 7, 0.5, 1e-30, 1e30, 10**7, 2**31, 2**63, None, True, "x", [])


@pytest.fixture(scope="module")
def rich_job(module_job):
    """The job has frozen tensors, buffers, compression, counted labels, parts and a pooled mean."""
    torch.manual_seed(0)
    frozen = nn.Linear(6, 48).requires_grad_(False)
    module = nn.Sequential(frozen, nn.Linear(48, 48), nn.BatchNorm1d(4), nn.Linear(48, 3))
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))
    settings = {"steps": 8, "round_steps": 2, "batch_size": 2, "accumulate": 2, "shards": 7}
    return module_job(module, X, Y, lambda out, y: loss(out.transpose(1, 2), y), **settings)


def outcome(act):
    """Return whether `act` gave a result, having checked that it does the same a second time."""
    results = []
    for _ in range(2):
        try:
            results.append(act())
        except (TaskError, PeerError) as error:
            results.append(type(error))
    assert results[0] == results[1]
    return not isinstance(results[0], type)


def reshaped(blob, generator):
    arrays = safetensors.numpy.load(blob)
    name = generator.choice(sorted(arrays.keys() - {FORMAT_KEY}))
    array = arrays.pop(name)
    flat = array.reshape(-1)
    changed = generator.choice(
        [
            {},
            {name: array, "extra": array},
            {name: array[None]},
            {name: flat[:-1] if len(flat) else np.zeros(1, array.dtype)},
            {name: np.concatenate([flat, flat, np.zeros(1, array.dtype)])},
            {name: array.astype(np.int8 if array.dtype.kind == "f" else np.float16)},
        ]
    )
    return write_safetensors(arrays | changed)


def refilled(blob, generator):
    """Return a blob of the right shapes with other values."""
    arrays = safetensors.numpy.load(blob)
    array = arrays[generator.choice(sorted(arrays.keys() - {FORMAT_KEY}))].reshape(-1)
    if array.dtype.kind == "f":
        values = [0, -0.0, 1e-45, 1e-8, 1, -1, 3.9, 1e9, -1e9, 1e29, 3e38, np.inf, np.nan]
    else:
        limits = np.iinfo(array.dtype)
        values = [0, 1, 3, 8, limits.min, limits.max]
    array[:: generator.choice([1, 3, 1000])] = generator.choice(values)
    return write_safetensors(arrays)


def uses_of_a_blob(job, kind, change):
    """Return what nodes do with the job's blob of this kind, after `change`."""
    training, blobs = job.training, dict(job.blobs)
    task = training.task(1, 0, job.first)
    update, state = job.run(task)
    digests = {
        "chunk": training.chunks[0][0].digest,
        "checkpoint": job.first,
        "frozen": training.frozen[0].digest,
    }
    if kind in digests:
        blobs[digests[kind]] = change(blobs[digests[kind]])
    state = change(state) if kind == "state" else state
    name = job.write(update)
    blobs[name] = update = change(update) if kind == "update" else update
    step = merge_step(1, [name, name], [1, 2])

    def trainer():
        return Trainer(training.encode(), blobs.__getitem__, "cpu")

    if kind == "mean":
        blobs[name] = change(trainer().pool(step))
        return [lambda: derive(training, blobs[job.first], [pooled_step(1, name)], blobs.get)]
    merging = [
        lambda: trainer().derive(blobs[job.first], (step,)),
        lambda: trainer().harm(task, update),
    ]
    if kind == "update":
        return [*merging, lambda: trainer().screen(update), lambda: trainer().pool(step)]
    return [lambda: trainer().run(task, state), *merging * (kind == "checkpoint")]


KINDS = ("chunk", "checkpoint", "frozen", "state", "update", "mean")


@pytest.mark.parametrize("kind", KINDS)
def test_a_blob_with_mismatched_shapes_is_refused(rich_job, kind):
    generator = random.Random(kind)
    for _ in range(20):
        for act in uses_of_a_blob(rich_job, kind, lambda blob: reshaped(blob, generator)):
            assert not outcome(act)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_blob_with_forged_values_is_refused_or_repeats(rich_job, kind):
    generator = random.Random(kind)
    results = [
        outcome(act)
        for _ in range(25)
        for act in uses_of_a_blob(rich_job, kind, lambda blob: refilled(blob, generator))
    ]
    assert set(results) == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimisers_forged_state_is_refused_or_repeats(job, name):
    generator, task = random.Random(name), job.training.task(1, 0, job.first)
    for clip in (0, 1):
        optimizer = Optimizer.of(TrainSection(clip=clip, **OPTIMIZERS[name]))
        trainer = job.new_trainer(optimizer=optimizer)
        _, honest = job.run(task, None, trainer)
        for _ in range(10):
            forged = refilled(refilled(honest, generator), generator)
            if outcome(partial(job.run, task, forged, trainer)):
                update, state = job.run(task, forged, trainer)
                trainer.screen(update)
                State.decode(trainer.training, state, open_machine("cpu"))


def numbers_in(tree):
    """Yield the container and key of every number and of every list."""
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(value, int | float | list):
            yield tree, key
        if isinstance(value, dict | list):
            yield from numbers_in(value)


@pytest.mark.slow
def test_a_plan_with_a_false_number_is_refused_or_repeats(rich_job):
    generator, results = random.Random(0), []
    task = rich_job.training.task(1, 0, rich_job.first)

    def run(work):
        trainer = Trainer(work, rich_job.blobs.__getitem__, "cpu")
        effort, split = trainer.effort(task), trainer.split(task)
        if effort > 100 * rich_job.prepared.effort:
            return effort  # It is priced, and so it may be slow.
        update, state, secret = trainer.run(task, None)
        read = {rich_job.first: update}.get
        step = merge_step(1, [rich_job.first], [1])
        merged = derive(Training.decode(work), rich_job.blobs[rich_job.first], [step], read)
        return split, update, state, secret, merged, trainer.harm(task, update)

    for _ in range(400):
        work = json.loads(rich_job.training.encode())
        section = generator.choice(sorted(work))
        inside = [(work, section)]
        inside += numbers_in(work[section]) if isinstance(work[section], dict | list) else ()
        holder, key = generator.choice(inside)
        holder[key] = generator.choice(NUMBERS)
        results.append(outcome(partial(run, json.dumps(work).encode())))
    assert 30 < sum(results) < 300


@pytest.mark.parametrize("name", ["x", ".totals"])
def test_a_column_cannot_take_the_place_of_another_input(rich_job, name):
    work = json.loads(rich_job.training.encode())
    work["columns"][1]["name"] = name
    with pytest.raises(PeerError, match="repeated or reserved"):
        Training.decode(json.dumps(work))


@pytest.mark.parametrize(
    ("count", "message"),
    [
        (lambda builder: uniform(builder, ()), "reads '.seed'"),
        (lambda builder: placeholder(builder, "model.3.bias", "float32", (3,))[0], "model.3.bias"),
        (lambda builder: placeholder(builder, "y", "int64", (2, 4)), "must be one number"),
    ],
)
def test_a_counter_gives_one_number_from_the_rows_and_frozen_tensors(rich_job, count, message):
    counter = rich_job.write(encode_program(finish({"0": count(Builder())})))
    means = rich_job.training.means.model_copy(update={"counter": counter})
    task = rich_job.training.task(0, 0, rich_job.first)
    with pytest.raises(TaskError, match=message):
        rich_job.run(task, trainer=rich_job.new_trainer(means=means))


def test_no_forged_state_makes_a_task_independent_of_its_rows(module_job):
    """Sums of squares that are this large swallow every gradient, so no weight moves."""
    module, settings = nn.Linear(6, 3), {"optimizer": "adagrad", "clip": 0}
    nn.init.constant_(module.weight, 0.5)
    results = set()
    for x in (X[:, 0], X[:, 1]):
        job = module_job(module, x, x[:, :3].argmax(1), **settings)
        state = safetensors.numpy.load(job.run(job.training.task(0, 0, job.first))[1])
        state["square"][:] = 1e30
        update, after = job.run(job.training.task(1, 0, job.first), write_safetensors(state))
        assert job.trainer.screen(update)[0] == 0
        results.add((update, after))
    assert len(results) == 2
