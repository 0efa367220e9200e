import gc

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

from market.base.errors import InputError
from market.compute.stages.calls import StageState
from market.compute.stages.frames import read_frame
from node.poster.stages.interface import FalseWork
from node.poster.stages.model import transfers
from tensorbid.distributed import BudgetSpentError, FalseWorkError
from tests.compute.stages.models import (
    Skip,
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    rows,
    skip,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("wide")]


class Layers(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def layers(function, count=2):
    torch.manual_seed(0)
    return Layers(function, *(nn.Linear(6, 6) for _ in range(count)))


def train(model, optimizer, steps):
    for step in steps:
        x, y = rows(seed=step)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@pytest.mark.parametrize(
    "options",
    [
        {"stages": 2},
        {"stages": 3, "micro_batches": 4},
        {"stages": 2, "replicas": 2, "micro_batches": 2},
    ],
    ids=str,
)
def test_a_skip_connection_trains_as_on_one_machine(distribute, options, monkeypatch):
    monkeypatch.setattr(transfers, "CALL_ELEMENTS", 500)
    local = skip()
    model, twin = distribute(local, **options)
    train(local, torch.optim.AdamW(local.parameters(), lr=0.01), range(20))
    train(model, model.create_optimizer(torch.optim.AdamW, lr=0.01), range(20))
    assert model.placement["first.weight"] == 0
    assert model.placement["last.weight"] == options["stages"] - 1
    assert {shard for shard, _ in twin.actions("backward")} == set(range(len(twin.plan.stages)))
    assert_same_gradients(model, local)
    assert_same_weights(model, local)
    assert_close(model(rows()[0]), local(rows()[0]))


def test_batch_norm_follows_train_and_eval_at_any_batch_size(distribute):
    local = skip(norm=nn.BatchNorm1d)
    model, _ = distribute(local, stages=3, replays=True)
    for each in (model, local):
        first = each(rows(8)[0]).sum()
        frozen = each.eval()(rows(5)[0], gain=2).square().sum()
        each.train()(rows(8, seed=1)[0])
        (first + frozen if each is model else first).backward()
    # Autograd would use the statistics as the later pass left them, and a stage as they were.
    reference = skip(norm=nn.BatchNorm1d)
    reference(rows(8)[0]).sum().backward()
    reference.eval()(rows(5)[0], gain=2).square().sum().backward()
    assert_close(model.first.weight.grad.clone(), reference.first.weight.grad, 1e-4)
    assert_same_weights(model, local)
    assert model.norm.num_batches_tracked.item() == 2


def test_dropout_follows_the_seed_and_only_it_takes_from_the_callers_numbers(distribute):
    x, outputs = rows()[0], []
    one, other = (distribute(skip(dropout=0.5), stages=2, replays=True)[0] for _ in range(2))
    for model in (one, other, one):
        torch.manual_seed(3)
        outputs.append([model(x) for _ in range(2)])
        outputs[-1][0].sum().backward()
        assert not torch.equal(*outputs[-1])
        assert_close(outputs[-1], outputs[0], 0)
    before = torch.get_rng_state()
    one.eval()(x)
    assert torch.equal(before, torch.get_rng_state())


def shared(x, first, second):
    return {
        "twice": first(second(first(x).relu())),
        "bias": second.bias,
        "rest": (None, x.argmax(1)),
    }


def in_place(x, first, second, third):
    kept = first(x)
    kept += second(x)
    return third(x * torch.tensor([1.0, 2, 3, 4, 5, 6])) * kept


def turned(x, first, second):
    across = first(x).t()
    return second(x).view(-1) * across.t().view(-1)


def through_a_view(x, first, second):
    whole = first(x)
    part = whole[:, :3]
    part += second(x)[:, :3]
    return whole


@pytest.mark.parametrize(
    ("function", "count"), [(shared, 2), (in_place, 3), (turned, 2), (through_a_view, 2)]
)
def test_values_cross_the_cuts_however_they_are_used(distribute, function, count):
    local = layers(function, count)
    model, _ = distribute(local, stages=count, replays=True)
    inputs = [rows()[0].requires_grad_() for _ in range(2)]
    found, expected = model(inputs[0]), local(inputs[1])
    assert_close(found, expected)
    for output in (found, expected):
        parts = (output["twice"], output["bias"]) if function is shared else (output,)
        sum(part.square().sum() for part in parts).backward()
    assert_close(inputs[0].grad, inputs[1].grad)
    assert_same_gradients(model, local)


def test_a_result_that_gets_no_gradient_reaches_no_weight_and_spoils_none(distribute):
    def two(x, first, second):
        hidden = first(x)
        return hidden, (second(hidden) * 0).sqrt()

    local = layers(two)
    model, _ = distribute(local, stages=1, replays=True)
    for each in (model, local):
        each(rows()[0])[0].square().sum().backward()
    assert model.layers[1].weight.grad is None
    assert_same_gradients(model, local)


class Counting(nn.Module):
    """Its first layer's buffers have narrow types, and one is written after its second layer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.first.register_buffer("total", torch.zeros(6))
        self.first.register_buffer("calls", torch.tensor(254, dtype=torch.uint8))

    def forward(self, x, gain):
        self.first.calls.add_(1)
        self.first.total.mul_(0.5)
        y = self.second(self.first(x)) * gain.float()
        self.first.total.add_(y.detach().mean(0))
        return y.double(), (y > 0).int()


def test_buffers_are_written_from_any_stage_and_every_type_comes_back(distribute):
    local, gain = Counting(), torch.tensor(2, dtype=torch.int16)
    model, _ = distribute(local, stages=2, replays=True)
    for seed in range(3):
        assert_close(model(rows(seed=seed)[0], gain), local(rows(seed=seed)[0], gain))
    assert (model.placement["first.total"], model.placement["second.weight"]) == (0, 1)
    assert_same_weights(model, local)
    for each in (model, local):
        each.first.calls.fill_(7)
        each(rows()[0], gain)
    assert_same_weights(model, local)


def test_single_numbers_and_empty_tensors_train_too(distribute):
    def scaled(x, first, second):
        return second(torch.cat([first(x) * first.gain, first.nothing.expand(8, 0)], 1))[:, :3]

    local = layers(scaled)
    local.layers[0].gain = nn.Parameter(torch.tensor(0.5))
    local.layers[0].nothing = nn.Parameter(torch.zeros(0))
    model, _ = distribute(local, stages=2, replays=True)
    train(local, torch.optim.AdamW(local.parameters(), lr=0.01), range(2))
    train(model, model.create_optimizer(torch.optim.AdamW, lr=0.01), range(2))
    assert_same_weights(model, local)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, first, second: second(Reversed.apply(first(x))), "custom autograd.Function"),
        (lambda x, first, second: {first(x)}, "results include a set"),
    ],
)
def test_what_would_compute_otherwise_is_refused_before_hiring(distribute, function, message):
    model, twin = distribute(layers(function), stages=2)
    with pytest.raises(InputError, match=message):
        model(rows()[0])
    assert twin.plan is None


def test_autograd_treats_it_like_any_module(distribute):
    local, x = skip(), rows()[0].requires_grad_()
    model, twin = distribute(local, stages=2)
    for each in (model, local):
        each.first.requires_grad_(False)
        output = each(x)
        saliency = torch.autograd.grad(output.sum(), x, retain_graph=True)
        assert each.last.weight.grad is None
        output[:, 0].sum().backward(retain_graph=True)
        (output.square().sum() + each.last.weight.square().sum() + saliency[0].sum()).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            output.sum().backward()
    assert model.first.weight.grad is None
    assert_same_gradients(model, local)
    stale = model(x).sum()
    model.create_optimizer().step()
    with pytest.raises(InputError, match="weights have changed"):
        stale.backward()
    model(x)
    gc.collect()
    with torch.inference_mode():
        model(x)
    assert not any(read_frame(StageState, session.state())[0].tickets for session in twin.sessions)


def test_weights_are_read_and_written_like_local_ones(distribute, tmp_path):
    local, x = skip(), rows()[0]
    model, _ = distribute(local, stages=2, replicas=2)
    assert [name for name, _ in model.named_parameters()] == list(local.state_dict())
    assert all(isinstance(parameter, nn.Parameter) for parameter in model.to("cpu").parameters())
    for change in (
        lambda each: nn.init.constant_(each.first.bias, 0.5),
        lambda each: each.last.weight.data[0].zero_(),
        lambda each: each.load_state_dict({k: v / 2 for k, v in skip().state_dict().items()}),
    ):
        for each in (model, local):
            change(each)
        assert_close(model(x), local(x))
    model.close()
    model.save_pretrained(tmp_path)
    assert_close(load_file(tmp_path / "model.safetensors"), dict(local.state_dict()), 0)
    assert model.summary == "settled"
    with pytest.raises(InputError, match="is closed"):
        model(x)


def test_weights_come_from_a_file_of_any_kind_and_stay_fixed_unless_training(distribute, tmp_path):
    local = skip()
    torch.save({"state_dict": local.state_dict()}, tmp_path / "saved.pt")
    save_file(local.state_dict(), tmp_path / "model.safetensors")
    for path in (tmp_path / "saved.pt", str(tmp_path / "model.safetensors"), tmp_path):
        model, _ = distribute(path, module=Skip(), training=False)
        assert_same_weights(model, local, 0)
    assert not model(rows()[0]).requires_grad
    model.last.bias.data.zero_()
    with pytest.raises(InputError, match=r"last\.bias was changed"):
        model(rows()[0])
    assert_close(model(rows()[0]), local(rows()[0]))
    with pytest.raises(InputError, match="training=False"):
        model.create_optimizer()


def test_a_spent_budget_loses_no_training(distribute):
    local = skip()
    model, twin = distribute(local, stages=2)
    optimizer = model.create_optimizer(lr=0.01)
    train(model, optimizer, range(3))
    train(local, torch.optim.AdamW(local.parameters(), lr=0.01), range(3))
    twin.units_left = 0
    with pytest.raises(BudgetSpentError):
        train(model, optimizer, [3])
    assert optimizer.state_dict()["state"][0]["exp_avg"].any()
    model.close()
    assert_same_weights(model, local)


def test_the_caller_is_told_once_which_calls_were_false(distribute):
    model, twin = distribute(skip(), stages=2)
    optimizer = model.create_optimizer()
    train(model, optimizer, range(2))
    twin.false_work.append(FalseWork(1, "0xcheat", range(1, 5), "its replay differs"))
    with pytest.raises(FalseWorkError, match="0xcheat on stage 1") as caught:
        train(model, optimizer, [2])
    assert caught.value.found[0].calls == ("backward 1", "step 1", "gradients", "forward 2")
    train(model, optimizer, [2])
    assert model.false_calls == list(caught.value.found)
