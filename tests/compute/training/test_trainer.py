import json
import random
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

from market.base.errors import TaskError
from market.compute.program.devices import machine_threads, open_machine
from market.compute.program.tensors import write_safetensors
from market.compute.training.checkpoint import Checkpoint
from market.compute.training.optimizers import State
from market.compute.training.parts import common_effort
from market.compute.training.trainer import Trainer
from node.blobs.packing import compressed
from tests.compute.program import mutations

FRESH_PROCESS = """
import sys
from pathlib import Path
from market.protocol.task import Task
from market.compute.training.trainer import Trainer

read = lambda name: Path(name).read_bytes()
finished = Trainer(read("work"), read, "cpu").run(Task.decode(read("task")), read("state"))
assert "torch" not in sys.modules
sys.stdout.buffer.write(b"".join(finished))
"""


def first_task(job, index=0, shard=0):
    return job.training.task(index, shard, job.first, None)


def with_program(job, change):
    program = json.loads(job.blobs[job.training.graph])
    change(program)
    return job.new_trainer(graph=job.write(json.dumps(program).encode()))


def input_of(program, name):
    return next(node for node in program["nodes"] if node[-1] == name)


def test_two_shards_learn_and_merge_their_buffers(job):
    checkpoint = job.train()
    assert job.score(job.first)["accuracy"] < 0.6
    assert job.score(checkpoint)["accuracy"] > 0.85
    buffers = Checkpoint.decode(job.training.layout, job.blobs[checkpoint]).buffers
    assert buffers["model.2.num_batches_tracked"] == 60
    assert not np.allclose(buffers["model.2.running_var"], 1)


def test_a_warm_trainer_answers_like_a_fresh_one(job):
    _, state = job.run(first_task(job))
    expected = job.finish(first_task(job, 1), state, job.new_trainer())
    job.run(first_task(job, 7, 1), state)
    job.score(job.first)
    with machine_threads(2):
        assert job.finish(first_task(job, 1), state) == expected


@pytest.mark.slow
def test_another_process_gives_the_same_bytes(job, tmp_path):
    _, state = job.run(first_task(job))
    task = first_task(job, 7)
    files = {"work": job.training.encode(), "task": task.encode(), "state": state}
    for name, content in (files | job.blobs).items():
        (tmp_path / name).write_bytes(content)
    output = subprocess.check_output([sys.executable, "-c", FRESH_PROCESS], cwd=tmp_path)
    assert output == b"".join(job.finish(task, state))


def test_every_task_has_its_own_output_within_the_stated_size(job):
    tasks = [first_task(job, index, shard) for index in (0, 1) for shard in (0, 1)]
    results = [job.finish(task) for task in [*tasks, job.training.probe(job.first)]]
    assert len({each.output for each in results}) == len({each.secret for each in results}) == 5
    for update, state, secret in results:
        assert len(secret) == 32
        assert secret not in update + state
        job.trainer.screen(update)
        assert len(update) == pytest.approx(job.prepared.update_bytes, rel=0.1)
        assert len(update) < len(state) <= job.prepared.max_blob_bytes


def test_one_step_has_more_to_its_secret_than_the_norm_that_its_stamp_hashes(module_job):
    def stamp_and_secret(sign):
        module = nn.Linear(4, 4, bias=False)
        nn.init.zeros_(module.weight)
        job = module_job(module, x, sign * x, "mse")
        update, _, secret = job.finish(job.training.task(0, 0, job.first, steps=range(1)))
        return safetensors.numpy.load(update)[".stamp"].tobytes(), secret

    x = np.random.default_rng(0).standard_normal((50, 4), np.float32)
    stamps, secrets = zip(stamp_and_secret(1), stamp_and_secret(-1), strict=True)
    assert (len(set(stamps)), len(set(secrets))) == (1, 2)


def test_a_faster_shard_goes_on_through_its_rows_at_the_rounds_rates(module_job):
    x = np.random.default_rng(0).standard_normal((50, 4), np.float32)
    settings = {"optimizer": "sgd", "momentum": 0, "lr": 0.1, "clip": 0, "warmup_steps": 0}
    module = nn.Linear(4, 4, bias=False)
    job = module_job(module, x, x, "mse", steps=12, round_steps=4, density=1, **settings)
    update, _ = job.run(job.training.task(1, 0, job.first, steps=range(5, 10)))
    weight = module.weight.detach().clone().requires_grad_()
    for (_, rows), scheduled in zip(job.batches()[5:10], (4, 4, 5, 6, 7), strict=True):
        batch = torch.tensor(rows["x"])
        (gradient,) = torch.autograd.grad((batch @ weight.T - batch).square().mean(), weight)
        weight = weight - 0.1 * (1 - scheduled / 12) * gradient
    change = safetensors.numpy.load(update)[".exact"].reshape(4, 4)
    np.testing.assert_allclose(change, (weight - module.weight).detach(), atol=3e-5)


def test_a_glance_scores_only_the_first_held_out_rows(module_job):
    x = np.random.default_rng(0).standard_normal((500, 4), np.float32)
    job = module_job(nn.Linear(4, 4), x, x, "mse", batch_size=1)
    whole = job.score(job.first)["loss"]
    blobs = job.blobs[job.first], job.blobs[job.prepared.holdout]
    assert whole != job.trainer.score(*blobs, glance=True)["loss"] == pytest.approx(whole, rel=0.5)


def test_a_task_names_the_chunks_that_the_next_one_adds(module_job):
    x = np.random.default_rng(0).standard_normal((40, 50_000), np.float32)
    job = module_job(nn.Linear(50_000, 2), x, np.arange(40) % 2, batch_size=2, steps=8)
    tasks = [first_task(job, index) for index in range(len(job.training.rounds))]
    added = [{*later.inputs} - {*task.inputs} for task, later in pairwise(tasks)]
    assert [{*task.upcoming} for task in tasks] == [*added, set()]
    assert any(added)


def test_the_probe_shows_a_difference_in_the_last_bit(job):
    probe = job.training.probe(job.first)
    _, state = job.run(probe)
    arrays = safetensors.numpy.load(state)
    arrays["residual"][np.abs(arrays["residual"][:4096]).argmin()] += 1e-9
    assert job.run(probe, state)[0] != job.run(probe, write_safetensors(arrays))[0]


def test_effort_is_one_number_for_a_job_and_follows_its_arithmetic(job, module_job):
    job.visible = set(job.training.inputs)
    tasks = (first_task(job), first_task(job, 7, 1), job.training.probe(job.first))
    assert {job.new_trainer().effort(task) for task in tasks} == {job.prepared.effort}
    x = np.zeros((10, 512), np.float32)
    wide = module_job(nn.Linear(512, 512), x, x, "mse", batch_size=512)
    assert 1 < (wide.prepared.effort - common_effort(wide.training.layout)) / (2 * 512**3) < 1.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda task: {"units": 99}, "99 units, but . steps"),
        (lambda task: {"parameters": task.parameters | {"start": -1}}, "does not name"),
        (lambda task: {"inputs": task.inputs[:1]}, "inputs lack"),
        (lambda task: {"inputs": task.inputs[1:]}, "inputs lack"),
        (lambda task: {"parameters": {}}, "does not name"),
        (lambda task: {"parameters": task.parameters | {"shard": -1}}, "does not name"),
        (lambda task: {"parameters": task.parameters | {"round": 999}}, "does not name"),
        (lambda task: {"parameters": task.parameters | {"probe": 1}}, "does not name"),
    ],
)
def test_bad_tasks_are_refused(job, change, message):
    task = first_task(job)
    with pytest.raises(TaskError, match=message):
        job.run(task.model_copy(update=change(task)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p.update(version=2), "version is not 1"),
        (lambda p: p["nodes"][-1].__setitem__(0, "from_file"), "is no primitive"),
        (lambda p: p["nodes"][-1].__setitem__(2, 10**6), "another size"),
        (lambda p: p["outputs"][".loss"].__setitem__(0, 10**6), "does not exist"),
        (lambda p: p["outputs"].pop(".gradient/model.5.bias"), "disagree on '.gradient/model.5"),
        (lambda p: p["outputs"].pop("model.2.running_var"), "disagree on 'model.2.running_var'"),
        (lambda p: p["outputs"].update({".loss": p["outputs"]["model.2.running_var"]}), ".loss"),
        (lambda p: p["outputs"].update({"model.5.bias": p["outputs"][".loss"]}), "model.5.bias"),
        (lambda p: p["outputs"].update({"model.0.bias": p["outputs"]["model.2.running_var"]}), "0"),
        (lambda p: input_of(p, "x")[4].reverse(), r"takes float32 \[6, 8\] as 'x'"),
        (lambda p: input_of(p, "model.0.weight")[4].reverse(), "as 'model.0.weight'"),
        (lambda p: input_of(p, "x").__setitem__(-1, "z"), "reads 'z'"),
    ],
)
def test_bad_programs_are_refused(job, change, message):
    with pytest.raises(TaskError, match=message):
        job.run(first_task(job), None, with_program(job, change))


@pytest.mark.parametrize(
    ("name", "value"),
    [("square", 1e6), ("square", -1), ("mean", np.nan), ("residual", 1e20), ("steps", 0)],
)
def test_a_state_out_of_range_is_refused(job, name, value):
    arrays = safetensors.numpy.load(job.run(first_task(job))[1])
    arrays[name][0] = value
    with pytest.raises(TaskError, match="out of range"):
        job.run(first_task(job, 1), write_safetensors(arrays))


def test_a_large_models_state_travels_in_a_seventh_of_the_bytes_and_keeps_its_range(module_job):
    x = np.random.default_rng(0).standard_normal((50, 300), np.float32)
    job = module_job(nn.Linear(300, 300), x, x, "mse")
    wide = job.training.compression.model_copy(update={"rounds_state": False})
    trainers = job.trainer, job.new_trainer(compression=wide)
    states = [job.run(first_task(job), None, trainer)[1] for trainer in trainers]
    assert len(compressed(states[0])) < len(states[1]) / 7
    rounded, exact = (
        State.decode(trainer.training, state, open_machine())
        for state, trainer in zip(states, trainers, strict=True)
    )
    root = np.sqrt(rounded.moments["square"])
    errors = (rounded.moments["mean"] - exact.moments["mean"]) / root
    assert np.linalg.norm(errors) < 0.2 * np.linalg.norm(exact.moments["mean"] / root)
    np.testing.assert_allclose(rounded.moments["square"], exact.moments["square"], rtol=0.5)
    ratios = rounded.moments["square"] / exact.moments["square"]
    assert ratios.mean() == pytest.approx(1, abs=0.005)
    assert np.linalg.norm(rounded.residual - exact.residual) < 0.1 * np.linalg.norm(exact.residual)
    for name, scale in (("square", 300), ("square", 2**40), ("mean", 1e9), ("residual", np.nan)):
        arrays = safetensors.numpy.load(states[0])
        arrays[f"{name}.scale"][0] = scale
        with pytest.raises(TaskError, match="out of range"):
            job.run(first_task(job, 1), write_safetensors(arrays))


@pytest.mark.parametrize(
    ("optimizer", "moment"), [("sgd", "velocity"), ("muon", "mean"), ("adamax", "mean")]
)
def test_a_moment_that_no_root_divides_is_rounded_to_a_power_of_two(module_job, optimizer, moment):
    x = np.random.default_rng(0).standard_normal((50, 300), np.float32)
    job = module_job(nn.Linear(300, 300), x, x, "mse", optimizer=optimizer)
    wide = job.training.compression.model_copy(update={"rounds_state": False})
    rounded, exact = (
        State.decode(each.training, job.run(first_task(job), None, each)[1], open_machine())
        for each in (job.trainer, job.new_trainer(compression=wide))
    )
    np.testing.assert_allclose(rounded.moments[moment], exact.moments[moment], rtol=1 / 3 + 1e-6)
    assert set(np.abs(np.frexp(rounded.moments[moment])[0])) <= {0, 0.5}


def test_a_blob_of_the_wrong_kind_is_refused(job):
    update, state = job.run(first_task(job))
    with pytest.raises(TaskError, match="malformed Training"):
        Trainer(update, job.read, "cpu")
    with pytest.raises(TaskError, match="'update 2', where 'state 2'"):
        job.run(first_task(job), update)
    with pytest.raises(TaskError, match="not a readable"):
        job.run(first_task(job), b"")
    with pytest.raises(TaskError, match="'state 2', where 'update 2'"):
        job.trainer.screen(state)
    with pytest.raises(TaskError, match="'update 2', where 'checkpoint 1'"):
        job.run(job.training.probe(job.write(update)))


def test_divergence_names_the_fix(module_job):
    x = np.random.default_rng(0).standard_normal((50, 4), np.float32)
    job = module_job(nn.Linear(4, 4), x, x, "mse", optimizer="sgd", lr=100, clip=0, steps=100)
    with pytest.raises(TaskError, match="lower lr"):
        job.train()


def test_no_task_reads_a_private_blob(job):
    public = {*job.training.inputs, *(c.digest for shard in job.training.chunks for c in shard)}
    assert job.prepared.holdout in job.prepared.private
    assert not public & set(job.prepared.private)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_gives_the_bytes_of_a_cpu(job):
    task = first_task(job, 7)
    assert job.finish(task, None, job.new_trainer("cuda:0")) == job.finish(task)


@pytest.mark.slow
def test_a_scrambled_program_either_runs_or_fails_with_a_task_error(job):
    generator, refused = random.Random(0), 0

    def scramble(program):
        change = generator.choice((*mutations.KEEPING_FORM, mutations.change_anything))
        change(generator, program, generator.choice(program["nodes"]))

    for _ in range(150):
        trainer = with_program(job, scramble)
        job.visible = set(trainer.training.inputs)
        try:
            if trainer.effort(first_task(job)) < mutations.LARGEST_EFFORT:
                trainer.screen(job.run(first_task(job), None, trainer)[0])
        except TaskError:
            refused += 1
    assert 15 < refused < 135
