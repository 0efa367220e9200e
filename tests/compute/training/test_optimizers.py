"""Optimisers and schedules agree with `torch.optim`, and an opened state is held to its range."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn
from torch.optim import lr_scheduler

from market.base.errors import InputError, TaskError
from market.compute.program.devices import open_machine
from market.compute.program.tensors import pack
from market.compute.training.descent import Descent
from market.compute.training.learning import Optimizer
from market.compute.training.optimizers import State, apply_gradient, learning_rate
from market.settings.jobfile import TrainSection
from market.settings.reading import validate_settings
from tests.compute.training.optimizer_cases import OPTIMIZERS, small_training
from tests.poster.models.test_architectures import TABLE, examples, head

CPU = open_machine("cpu")


def reference(keys, parameters, lr):
    """Torch's own defaults apply, but for the momentum of SGD."""
    name, options = keys["optimizer"], {"lr": lr, "weight_decay": 0.1, **keys}
    del options["optimizer"]
    if name == "sgd":
        options.setdefault("momentum", 0.9)
    if name == "adafactor" and "eps" in options:
        options["eps"] = (options["eps"], 1e-3)
    (kind,) = (kind for kind in torch.optim.__all__ if kind.lower() == name)
    return getattr(torch.optim, kind)(parameters, **options)


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"muon"}))
def test_steps_equal_torch_optim_through_carried_states(name):
    training = small_training(70, **OPTIMIZERS[name], clip=20)
    optimizer, places = training.optimizer, training.layout.places()
    torch.manual_seed(0)
    start = torch.randn(training.layout.parameters)
    weights, expected, state = CPU.put(start.numpy()), start.clone(), State.fresh(training, CPU)
    descent = Descent(CPU, optimizer, training.layout.shapes)
    parameters = [expected[place].view(spec.shape) for spec, place in places]
    theirs = reference(OPTIMIZERS[name], parameters, optimizer.lr)
    for step in range(training.steps):
        gradient = torch.randn_like(start) / (1 + step % 4)
        gradient[:53] = 0
        for parameter, (spec, place) in zip(parameters, places, strict=True):
            parameter.grad = gradient[place].view(spec.shape).clone()
        torch.nn.utils.clip_grad_norm_(parameters, optimizer.clip, foreach=False)
        theirs.step()
        apply_gradient(descent, optimizer.lr, weights, CPU.put(3 * gradient.numpy()), 3, state)
        if step % 10 == 0:
            state = State.decode(training, state.encode(), CPU)
    assert (torch.tensor(weights) - expected).norm() < 1e-5 * (expected - start).norm()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_honest_state_is_in_range_and_an_inflated_one_is_not(name):
    training = small_training(2, **OPTIMIZERS[name])
    state = State.fresh(training, CPU)
    weights = CPU.put(np.full(training.layout.parameters, 1e6))
    descent = Descent(CPU, training.optimizer, training.layout.shapes)
    for _ in range(3):
        apply_gradient(descent, 1e-3, weights, np.ones_like(weights), 1, state)
    blob = state.encode()
    assert State.decode(training, blob, CPU).steps == 2
    for key in ("steps", *state.moments):
        arrays = safetensors.numpy.load(blob)
        del arrays[".format"]
        arrays[key][-1] = 10_000
        with pytest.raises(TaskError, match="out of range"):
            State.decode(training, pack("state", arrays, 2), CPU)


def test_muon_steps_matrices_as_torchs_does_and_the_rest_as_adamw():
    training = small_training(30, optimizer="muon", clip=0)
    optimizer, places = training.optimizer, training.layout.places()
    torch.manual_seed(0)
    start = torch.randn(training.layout.parameters)
    weights, expected, state = CPU.put(start.numpy()), start.clone(), State.fresh(training, CPU)
    descent = Descent(CPU, optimizer, training.layout.shapes)
    matrix, *rest = parameters = [expected[place].view(spec.shape) for spec, place in places]
    kernel, options = rest.pop().view(3, 10), {"lr": optimizer.lr, "weight_decay": 0.1}
    parameters[-1] = kernel
    muon = torch.optim.Muon([matrix, kernel], adjust_lr_fn="match_rms_adamw", **options)
    adamw = torch.optim.AdamW(rest, **options)
    for _ in range(training.steps):
        gradient = torch.randn_like(start)
        for parameter, (_, place) in zip(parameters, places, strict=True):
            parameter.grad = gradient[place].view(parameter.shape).clone()
        muon.step()
        adamw.step()
        apply_gradient(descent, optimizer.lr, weights, CPU.put(gradient.numpy()), 1, state)
    # torch orthogonalises in bfloat16.
    for (_, place), error in zip(places, (0.02, 1e-4, 1e-4, 0.02), strict=True):
        moved = (expected - start)[place].norm()
        assert (torch.tensor(weights) - expected)[place].norm() < error * moved


def test_muon_leaves_embeddings_and_the_last_layer_to_adamw_and_is_paid_for(module_job):
    def job_with(optimizer):
        layers = [
            nn.Embedding(9, 64),
            nn.Flatten(),
            nn.Linear(128, 64),
            nn.ReLU(),
            nn.Linear(64, 9),
        ]
        torch.manual_seed(0)
        return module_job(nn.Sequential(*layers), x, x[:, 0], optimizer=optimizer, steps=60)

    x = np.random.default_rng(0).integers(9, size=(400, 2))
    muon, adamw = job_with("muon"), job_with("adamw")
    marked = zip(muon.training.layout.weights, muon.training.optimizer.matrices, strict=True)
    assert [spec.name for spec, is_matrix in marked if is_matrix] == ["model.2.weight"]
    assert muon.prepared.effort > adamw.prepared.effort + 10 * 64 * 64 * 128
    assert muon.score(muon.train())["accuracy"] > 0.9


def test_adafactor_keeps_rows_and_columns():
    state = State.fresh(small_training(2, optimizer="adafactor"), CPU)
    assert len(state.moments["square"]) == (37 + 53) + 53 + 1 + 3 * 2 * (5 + 1)


def test_the_largest_state_fits_the_jobs_bound(module_job):
    module = head(torch.nn.Linear(6, 5000))
    job = module_job(module, *examples(TABLE), steps=1, amsgrad=True, density=1)
    _, state = job.run(job.training.task(0, 0, job.first))
    assert 16 * job.prepared.parameters < len(state) <= job.training.max_blob_bytes


def rates(steps, **keys):
    training = small_training(steps, lr=1, **keys)
    return [learning_rate(training, step) for step in range(steps)]


@pytest.mark.parametrize(
    ("keys", "scheduler"),
    [
        ({"schedule": "linear"}, lambda sgd: lr_scheduler.LinearLR(sgd, 1, 0, 30)),
        ({"schedule": "cosine"}, lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 30)),
        ({"schedule": "step"}, lambda sgd: lr_scheduler.StepLR(sgd, 10)),
        (
            {"schedule": "step", "step_size": 4, "gamma": 0.5},
            lambda sgd: lr_scheduler.StepLR(sgd, 4, 0.5),
        ),
        (
            {"schedule": "exponential", "gamma": 0.9},
            lambda sgd: lr_scheduler.ExponentialLR(sgd, 0.9),
        ),
        (
            {"schedule": "one_cycle", "warmup_steps": None},
            lambda sgd: lr_scheduler.OneCycleLR(sgd, 1, 30, pct_start=1 / 3),
        ),
    ],
)
def test_a_schedule_equals_torchs(keys, scheduler):
    sgd = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs, expected = scheduler(sgd), []
    for _ in range(30):
        expected += theirs.get_last_lr()
        sgd.step()
        theirs.step()
    assert rates(30, **{"warmup_steps": 0, **keys}) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(
    ("name", "later"),
    [("constant", 1), ("linear", 0.5), ("exponential", 0.1), ("inverse_sqrt", 0.5)],
)
def test_a_schedule_starts_after_its_warmup(name, later):
    found = rates(27, schedule=name, warmup_steps=3)
    assert [*found[:4], found[15]] == pytest.approx([0.25, 0.5, 0.75, 1, later])


def test_a_default_rate_yields_to_the_job_and_serves_only_the_adam_family():
    assert Optimizer.of(TrainSection(optimizer="nadam"), 5e-5).lr == 5e-5
    assert Optimizer.of(TrainSection(lr=0.1), 5e-5).lr == 0.1
    assert Optimizer.of(TrainSection(optimizer="adadelta"), 5e-5).lr == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"momentum": 0}, "optimizer adamw takes no momentum. Remove it, or use sgd or rmsprop"),
        ({"optimizer": "sgd", "betas": [0.9, 0.99]}, "sgd takes no betas"),
        ({"optimizer": "sgd", "momentum": 0, "nesterov": True}, "momentum above 0"),
        ({"optimizer": "lion"}, "should be 'adamw', .* or 'sgd'"),
        ({"betas": [0.9, 1]}, "betas is 1, but it should be less than"),
        ({"betas": [0.9]}, "betas.*two numbers"),
        ({"betas": 0.9}, "betas.*two numbers"),
        ({"gamma": 0.5}, "schedule linear takes no gamma"),
    ],
)
def test_a_key_that_does_not_fit_is_named(keys, message):
    with pytest.raises(InputError, match=message):
        validate_settings(keys, TrainSection, source="job.toml", folder=Path())
