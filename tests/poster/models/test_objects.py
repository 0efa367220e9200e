"""Test jobs whose modules and datasets come from Python."""

import copy
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

from market.base.errors import InputError
from market.settings.jobfile import TrainSection
from node.poster.models import prepare_objects

A, B = torch.randn(2, 12, 4, generator=torch.Generator().manual_seed(0))
Y = (A - B)[:, :3].argmax(1)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, a, b):
        return self.linear(a - 2 * b)


class Tupled(Pair):
    def forward(self, pair):
        return super().forward(*pair)


class Keyed(Pair):
    def forward(self, batch):
        return super().forward(batch["a"], batch["b"])


class OwnLoss(Pair):
    def forward(self, a, b, labels):
        return {"loss": F.cross_entropy(super().forward(a, b), labels)}


def job_of(local_job, module, items, loss=None):
    train = TrainSection(steps=4, batch_size=4)
    return local_job(partial(prepare_objects, module, items, items, loss, train))


@pytest.mark.parametrize(
    ("kind", "item", "loss"),
    [
        (Pair, lambda a, b, y: (a, b, y), None),
        (Pair, lambda a, b, y: ({"b": b, "a": a}, y), nn.CrossEntropyLoss()),
        (Tupled, lambda a, b, y: ((a, b), y), F.cross_entropy),
        (Keyed, lambda a, b, y: {"a": a, "b": b, "label": y}, "cross_entropy"),
        (OwnLoss, lambda a, b, y: {"a": a, "b": b, "labels": y}, None),
    ],
)
def test_several_inputs_reach_the_parameters_that_take_them(local_job, kind, item, loss):
    module = kind().eval()
    before, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    job = job_of(local_job, module, list(map(item, A, B, Y)), loss)
    assert not module.training
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(module.state_dict(), before)

    checkpoint, plain = job.train(), Pair()
    plain.load_state_dict(safetensors.torch.load(job.export(checkpoint)["model.safetensors"]))
    assert job.score(checkpoint)["loss"] == pytest.approx(F.cross_entropy(plain(A, B), Y).item())


@pytest.mark.parametrize(
    ("module", "item", "loss", "message"),
    [
        (Pair, lambda a, b, y: (a, b, y), None, "Give an nn.Module"),
        (Pair(), lambda a, b, y: (a, b, y), "hinge", "Use cross_entropy"),
        (Pair(), lambda a, b, y: (a, y), None, "Make the model fit the data"),
        (Pair(), lambda a, b, y: {"a": a, "b": b}, None, "no labels"),
        (Pair(), lambda a, b, y: (a, b, y / 2), "cross_entropy", "needs class numbers"),
    ],
)
def test_a_misfit_names_the_fix(local_job, module, item, loss, message):
    with pytest.raises(InputError, match=message):
        job_of(local_job, module, list(map(item, A, B, Y)), loss)
