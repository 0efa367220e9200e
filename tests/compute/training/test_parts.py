"""Test which jobs a rig may share, and the program that lets it share a plain batch."""

import copy

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn
from torch.nn import functional

from market.base.errors import InputError
from market.compute.program.tensors import TensorSpec
from market.compute.training.plan import WeightLayout
from market.compute.training.rounds import even_phases
from market.protocol.rigs import task_in_parts
from node.poster.models import parting
from node.poster.models.compiling import LoweredStep
from node.poster.models.graph import Graph, Node, Value
from tests.compute.training.plain import Backwards

X = np.random.default_rng(0).standard_normal((60, 4), np.float32)
Y = X[:, :3].argmax(1)


class Counting(nn.Linear):
    """It keeps a count and a running mean that its output never depends on."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("level", torch.ones(4))

    def forward(self, x):
        self.calls += 1
        self.level.lerp_(x.abs().mean(0), 0.25)
        return super().forward(x)


def test_ranks_that_share_statistics_and_counts_get_the_bits_of_one_process(module_job):
    module = nn.Sequential(Counting(), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3))
    job = module_job(module, X, Y, accumulate=3)
    task = job.training.task(0, 0, job.first)
    assert job.prepared.split.parts == 3
    assert job.finish(task) == job.trainer.run(task, None, Backwards())


class Clamped(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.2, 0.2)
        return super().forward(x)


def test_parts_that_write_to_a_weight_are_not_shared(module_job):
    assert module_job(Clamped(4, 3), X, Y, accumulate=3).prepared.split is None


class Centred(nn.Linear):
    """Its output depends on a buffer that every batch moves."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.mean(0), 0.5)
        return super().forward(x - self.centre)


def test_dependent_parts_still_follow_one_another(module_job):
    module = Centred()
    job = module_job(copy.deepcopy(module), X, Y, shards=1, steps=1, accumulate=3)
    assert job.prepared.split is None
    for x in torch.tensor(job.batches()[0][1]["x"]).split(8):
        module(x)
    found = safetensors.numpy.load(job.export(job.train())["model.safetensors"])["centre"]
    np.testing.assert_allclose(found, module.centre, rtol=1e-5)


@pytest.fixture
def parted_job(module_job, monkeypatch):
    """Prepare a job in parts however small it is, as if it were long and heavy."""
    monkeypatch.setattr(parting, "_count_parts", lambda *_: 2)
    return lambda *layers, y=Y, **train: module_job(nn.Sequential(*layers), X, y, **train)


class Shifted(nn.Module):
    """This module has a constant in the shape of its batch."""

    def forward(self, x):
        return x + torch.from_numpy(np.ones(tuple(x.shape), np.float32))


def test_a_batch_in_parts_trains_as_it_does_whole(parted_job):
    frozen = nn.Linear(4, 8).requires_grad_(False)
    job = parted_job(frozen, Shifted(), nn.Linear(8, 3), density=1)
    assert (job.prepared.split.parts, job.prepared.split.is_optional) == (2, True)
    assert len(job.training.inputs) == 5, "the frozen weights travel once"
    task = job.training.task(0, 0, job.first)
    whole, in_parts = job.run(task), job.run(task_in_parts(task))
    assert job.trainer.split(task) is None
    assert whole == job.run(task, trainer=job.new_trainer(parted=None)) != in_parts
    assert job.trainer.distance(in_parts[0], whole[0]) < 1e-3


def test_parts_may_not_cost_far_more_than_the_job_pays(parted_job, monkeypatch):
    layers = [nn.Linear(4, 512), nn.Linear(512, 512).requires_grad_(False), nn.Linear(512, 3)]
    monkeypatch.setattr(parting, "_count_parts", lambda *_: 8)
    assert parted_job(*layers).training.parted is None
    monkeypatch.setattr(parting, "is_affordable", lambda *_: True)
    with pytest.raises(InputError, match="far more operations"):
        parted_job(*layers)


@pytest.mark.parametrize(
    ("steps", "batch_size", "parts"), [(600, 64, 8), (600, 54, 6), (100, 64, None), (600, 1, None)]
)
def test_only_a_long_and_heavy_job_is_traced_in_parts(job, steps, batch_size, parts):
    """The graph is one product, of 10^9 operations for each row."""
    shapes = {"x": (batch_size, 500, 1000), "weight": (1000, 1000)}
    rows, weight = (TensorSpec(name=n, dtype="float32", shape=s) for n, s in shapes.items())
    factors = {"input": Value(value=0), "weight": Value(value=1)}
    product = Node(operator="linear.default", arguments=factors, shapes=(rows.shape,))
    mean = Node(operator="mean.default", arguments={"self": Value(value=2)}, shapes=((),))
    graph = Graph(batch=(rows,), tensors=(weight,), nodes=(product, mean), loss=Value(value=3))
    sizes = {
        "layout": WeightLayout(weights=(weight,), buffers=()),
        "phases": even_phases(steps, 10),
    }
    training = job.training.model_copy(update=sizes | {"batch_size": batch_size})
    program = LoweredStep(graph, {"weight"}).program(training.layout)
    assert parting._count_parts(program, training) == parts


def test_dropout_does_not_keep_a_batch_whole(parted_job):
    assert parted_job(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3)).training.parted


def skipping_two(output, y):
    return functional.cross_entropy(output, y, ignore_index=2)


def weighted(output, y):
    return functional.cross_entropy(output, y, torch.tensor([1.0, 2, 4]))


@pytest.mark.parametrize(
    ("layer", "settings"),
    [
        (nn.BatchNorm1d(3), {}),
        (nn.BatchNorm1d(3, track_running_stats=False), {}),
        (nn.Identity(), {"loss": weighted}),
        (nn.Identity(), {"y": np.where(np.arange(60) == 30, -100, Y)}),
        (nn.Identity(), {"y": np.where(np.arange(60) == 30, 2, Y % 2), "loss": skipping_two}),
        (nn.Identity(), {"balance": False}),
    ],
    ids=["statistics", "untracked", "weighted", "ignored label", "another", "from the seed alone"],
)
def test_a_batch_whose_rows_affect_each_other_stays_whole(parted_job, layer, settings):
    job = parted_job(nn.Linear(4, 3), layer, **settings)
    assert (job.training.parted, job.prepared.split) == (None, None)
