import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

from market.base.errors import InputError
from tensorbid.distributed import DistributedModel
from tests.compute.stages.conftest import wide_products
from tests.compute.stages.models import (
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    rows,
    skip,
)
from tests.compute.stages.twin import Twin

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hired():
    twin = Twin()
    with (
        wide_products(),
        DistributedModel(skip(), training=True, stages=2, marketplace=twin) as model,
    ):
        yield model, twin


@pytest.fixture
def pair(hired):
    """One model serves every test, since tracing it is most of what a test would cost."""
    (model, twin), local = hired, skip()
    model.load_state_dict(local.state_dict())
    model.zero_grad()
    twin.calls.clear()
    return model, local


def step(model, optimizer, seed):
    def closure():
        optimizer.zero_grad()
        x, y = rows(seed=seed)
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss

    return optimizer.step(closure)


class Sign(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for group in self.param_groups:
            for p in group["params"]:
                mean = self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(p.grad, 0.5)
                p.sub_(mean.tanh(), alpha=group["lr"])


ON_MINERS = [
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.Adam, {"weight_decay": 0.1, "amsgrad": True}),
    (optim.Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    (optim.RMSprop, {"momentum": 0.5}),
    *((kind, {}) for kind in (optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam)),
    *((kind, {}) for kind in (optim.Adagrad, optim.Adadelta, optim.Adafactor)),
]
HERE = [(Sign, {}), (optim.RMSprop, {"centered": True}), (optim.LBFGS, {"max_iter": 2})]


@pytest.mark.parametrize(("kind", "options"), ON_MINERS + HERE)
def test_an_optimiser_steps_as_its_class_does_and_swaps_state_with_it(pair, hired, kind, options):
    model, local = pair
    ours = model.create_optimizer(kind, lr=0.01, **options)
    theirs = kind(local.parameters(), lr=0.01, **options)
    assert isinstance(ours, optim.Optimizer)
    for seed in range(4):
        if seed == 2:
            states = copy.deepcopy((ours.state_dict(), theirs.state_dict()))
            ours = model.create_optimizer(kind, lr=1, **options)
            ours.load_state_dict(states[1])
            theirs.load_state_dict(states[0])
        step(model, ours, seed)
        step(local, theirs, seed)
    assert ours.steps_on_miners == ((kind, options) in ON_MINERS) == bool(hired[1].actions("step"))
    assert_same_weights(model, local)
    assert_same_gradients(model, local)


@pytest.mark.parametrize("kind", [optim.AdamW, type("Own", (optim.AdamW,), {})])
def test_groups_schedules_accumulation_and_clipping(pair, hired, kind):
    model, local = pair
    for each, create in ((model, partial(model.create_optimizer, kind)), (local, kind)):
        groups = [{"params": each.middle.parameters(), "weight_decay": 0.5}]
        optimizer = create([*groups, {"params": each.first.parameters()}], betas=(0.8, 0.9))
        optimizer.add_param_group({"params": each.last.parameters(), "eps": 1e-3})
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.02, 0.03], total_steps=5)
        norms = []
        for seed in range(4):
            optimizer.zero_grad(set_to_none=seed % 2 == 0)
            for x, y in (rows(seed=seed), rows(seed=seed + 9)):
                F.cross_entropy(each(x), y).backward()
            norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.5))
            optimizer.step()
            schedule.step()
        each.norms = norms
    assert bool(hired[1].actions("get")) == (kind is not optim.AdamW)
    assert min(local.norms) > 0.5
    assert_close(model.norms, local.norms)
    assert_same_weights(model, local)


def test_gradients_that_are_edited_here_reach_the_step(pair):
    for each in pair:
        each(rows()[0]).square().sum().backward()
        nn.utils.clip_grad_value_(each.parameters(), 0.1)
        each.first.bias.grad = torch.ones(16)
        each.last.weight.grad[0] = 3
        each.last.bias.grad /= 4
        each.norm.weight.grad = None
    pair[0].create_optimizer("sgd", lr=0.1).step()
    optim.SGD(pair[1].parameters(), lr=0.1).step()
    assert_same_weights(*pair)


def test_a_plain_optimiser_and_a_local_head_work_too(pair):
    for each in pair:
        step(each, optim.SGD(each.parameters(), lr=0.1), 0)
        each.gain = nn.Parameter(torch.ones(3))
        create = each.create_optimizer if each is pair[0] else lambda kind, params: kind(params)
        optimizer = create(optim.Adam, each.parameters())
        (each(rows()[0]) * each.gain).sum().backward()
        optimizer.step()
        assert (each.gain != 1).all()
        del each.gain
    assert_same_weights(*pair)


def test_what_the_miners_cannot_do_is_said(pair):
    model, _ = pair
    with pytest.raises(InputError, match="not an optimiser"):
        model.create_optimizer("adamv")
    first, second = model.create_optimizer(), model.create_optimizer()
    step(model, first, 0)
    step(model, second, 0)
    with pytest.raises(InputError, match="Another optimiser has since stepped"):
        first.step()
    second.param_groups[0]["maximize"] = True
    with pytest.raises(InputError, match="cannot step AdamW"):
        second.step()
