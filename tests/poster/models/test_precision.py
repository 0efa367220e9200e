"""A job ships narrow products, unless they would change what its model learns."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from market.base.errors import InputError
from node.poster.models import shipping
from node.poster.models.model import Model
from node.poster.models.objective import Objective
from node.poster.models.rehearsal import time_plain_step
from tests.compute.training.plain import assert_trains_plainly, job_of, trained_state
from tests.poster.models.test_architectures import CLASSES, train_eagerly

X = torch.randn(200, 6, generator=torch.Generator().manual_seed(0))
Y = X[:, 1:].argmax(1)
SCALES = torch.tensor([1e5, 1e-2, 1e-2, 1e-2, 1e-2, 1e-2])
ILL_SCALED = list(zip(X * SCALES, Y, strict=True))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_columns_of_like_size_get_narrow_products():
    module = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, CLASSES))
    assert not job_of(module, list(zip(X, Y, strict=True)), batch_size=32).step.is_wide


def test_a_model_whose_output_needs_its_small_columns_trains_as_in_pytorch():
    module = nn.Linear(6, CLASSES)
    with torch.no_grad():
        module.weight /= SCALES
    job = job_of(module, ILL_SCALED, held_out=ILL_SCALED, optimizer="adam", lr=1e-7)
    assert job.step.is_wide
    expected = F.cross_entropy(module(X * SCALES), Y).item()
    assert job.score(job.first)["loss"] == pytest.approx(expected, rel=1e-5)
    train_eagerly(module, job, torch.optim.Adam(module.parameters()))
    torch.testing.assert_close(trained_state(job), dict(module.state_dict()), rtol=1e-5, atol=0)


def test_values_that_even_wide_products_lose_are_refused_with_the_remedy():
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x + 0 * self.bias[0])

    module = Shifted(6, CLASSES)
    with torch.no_grad():
        module.weight /= SCALES
    with pytest.raises(InputError, match="Bring its features to like sizes"):
        job_of(module, ILL_SCALED)


def test_small_columns_that_only_adam_would_notice_are_learnt_as_in_pytorch():
    """Their gradients are a ten-millionth of the whole, so no norm shows that they are lost."""
    module = nn.Linear(6, CLASSES)
    nn.init.zeros_(module.weight)
    job = job_of(module, ILL_SCALED, optimizer="adam", lr=1e-7, steps=20, batch_size=32)
    train_eagerly(module, job, torch.optim.Adam(module.parameters()))
    found, expected = trained_state(job)["weight"][:, 1:], module.weight[:, 1:]
    assert job.step.is_wide
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_a_hook_that_changes_a_gradient_by_a_little_is_still_refused():
    module = nn.Linear(6, CLASSES)
    module.weight.register_hook(lambda gradient: gradient * 1.003)
    with pytest.raises(InputError, match="the gradient of 'weight' differs"):
        job_of(module, list(zip(X, Y, strict=True)))


class Clamped(nn.Linear):
    def forward(self, x):
        if self.training:
            with torch.no_grad():
                self.weight.clamp_(-0.2, 0.2)
        return super().forward(x)


def test_a_forward_pass_may_change_a_trained_weight():
    rows = list(zip(X, Y, strict=True))
    assert_trains_plainly(Clamped(6, CLASSES), rows, F.cross_entropy, steps=20)


class Fields(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Embedding(3, CLASSES), nn.Embedding(50, CLASSES)

    def forward(self, x):
        return self.small(x[:, 0].long()) + self.large(x[:, 1].long())


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_an_index_outside_its_own_fields_table_is_found_before_training(module_job, dtype):
    x = np.stack([np.arange(2000) % 3, np.arange(2000) % 50], 1).astype(dtype)
    x[1234, 0] = 3
    with pytest.raises(InputError, match="index out of range"):
        module_job(Fields(), x, np.arange(2000) % CLASSES)


def test_a_negative_label_beside_ignored_ones_is_found_before_training(module_job):
    y = np.where(np.arange(2000) % 7, np.arange(2000) % CLASSES, -100)
    y[1234] = -1
    with pytest.raises(InputError, match="Target -1 is out of bounds"):
        module_job(nn.Linear(1, CLASSES), np.zeros((2000, 1), np.float32), y)


def test_the_local_time_is_what_plain_pytorch_takes(monkeypatch):
    real = shipping.rehearse
    monkeypatch.setattr(shipping, "rehearse", lambda *given: real(*given[:3], 100, given[4]))
    job = job_of(nn.Linear(6, CLASSES), list(zip(X, Y, strict=True)), shards=2, accumulate=3)
    assert job.prepared.local_seconds == pytest.approx(2 * 4 * 3 * 100, rel=1e-3)


def test_timing_on_a_device_leaves_the_module_as_it_was():
    module = nn.Sequential(nn.Linear(6, CLASSES), nn.BatchNorm1d(CLASSES))
    objective = Objective(Model(module, scaling=(np.float32(0), np.float32(1))), ["x", "y"])
    assert time_plain_step(objective, {"x": X.numpy(), "y": Y.numpy()}, "cpu") > 0
    assert (module[0].weight.grad, module[1].num_batches_tracked) == (None, 0)
