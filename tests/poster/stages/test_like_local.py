"""A distributed model computes what its module does, however it is split or changed, or refuses."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from market.base.errors import InputError
from node.poster.stages.model import traced
from tests.compute.stages.models import (
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    language_model,
    rows,
    skip,
    tokens,
)
from tests.poster.stages.test_traced import layers, train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("wide")]


class Scored(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.loss = nn.Linear(6, 6), nn.Linear(6, 3), loss

    def forward(self, x, y):
        scores = self.second(self.first(x).tanh())
        return self.loss(scores, y), scores


def forwards_in_one_call(model, twin, *arguments):
    before = len(twin.actions("forward"))
    model(*arguments)
    return len(twin.actions("forward")) - before


@pytest.mark.parametrize("options", [{"micro_batches": 4}, {"replicas": 2}], ids=str)
def test_batch_norm_sees_the_whole_batch_and_only_its_eval_mode_is_split(
    distribute, options, caplog
):
    local, x = skip(norm=nn.BatchNorm1d), rows(seed=9)[0]
    model, twin = distribute(local, stages=2, **options)
    train(local, torch.optim.SGD(local.parameters(), lr=0.1), range(5))
    train(model, model.create_optimizer(torch.optim.SGD, lr=0.1), range(5))
    # This changes the statistics with no step after it.
    assert_close(model(3 * x), local(3 * x))
    assert_close(model.eval()(x), local.eval()(x))
    assert_same_weights(model, local)
    assert forwards_in_one_call(model, twin, x) == 2 * max(options.values())
    assert caplog.text.count("not split into micro-batches") == 1


def behind_a_closed_gate(x, first, second):
    return x + second(first(x).softmax(0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, first, second: second(first(x) - first(x).mean(0)),
        lambda x, first, second: second(first(x)) / len(x),
        lambda x, first, second: first(x) @ second(x).t(),
        behind_a_closed_gate,
    ],
)
def test_rows_that_meet_stay_together_though_the_first_batch_hides_that(distribute, function):
    local = layers(function)
    if function is behind_a_closed_gate:
        nn.init.zeros_(local.layers[1].weight)
    model, _ = distribute(local, stages=2, micro_batches=2)
    for x in (torch.zeros(8, 6), rows()[0], rows(seed=1)[0]):
        assert_close(model(x), local(x))
        for each in (model, local) if x.any() else ():
            nn.init.eye_(each.layers[1].weight)


@pytest.mark.parametrize(
    ("loss", "parts"),
    [
        (F.cross_entropy, 4),
        (lambda scores, y: F.cross_entropy(scores, y, torch.tensor([1.0, 9, 3])), 4),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 9, 3])), 1),
        (lambda scores, y: F.cross_entropy(scores, y, reduction="sum"), 1),
        (lambda scores, y: (scores[:, 0] * (y >= 0)).sum() / (y >= 0).sum(), 1),
    ],
    ids=["labels", "class weights", "held class weights", "sum", "masked mean"],
)
def test_a_loss_counts_the_labels_of_the_whole_batch(distribute, loss, parts):
    local, (x, y) = Scored(loss), rows()
    model, twin = distribute(local, stages=2, micro_batches=4)
    # The first batch has every label, and the next has a part with none.
    for labels in (y, y.masked_fill(torch.arange(8) < 3, -100)):
        found, expected = model(x, labels), local(x, labels)
        assert_close(found, expected)
        (found[0] + expected[0]).backward()
        assert_same_gradients(model, local)
    assert forwards_in_one_call(model, twin, x, y) == 2 * parts


class WarmsUp(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (2 if self.calls > 10 else 1)


class DropsLayers(nn.Linear):
    def forward(self, x):
        return x if random.random() < 1e-9 else super().forward(x)


@pytest.mark.parametrize(("kind", "what"), [(WarmsUp, "'calls'"), (DropsLayers, "random numbers")])
def test_python_state_that_a_trace_would_freeze_is_refused_before_hiring(distribute, kind, what):
    model, twin = distribute(kind(6, 6), stages=1)
    with pytest.raises(InputError, match=rf"{what} at .*test_like_local\.py, line"):
        model(rows()[0])
    assert twin.plan is None


class Tempered(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, 6), nn.LeakyReLU(0.1), nn.Linear(6, 3))
        self.temperature = 1.0

    def forward(self, x):
        return super().forward(x) / self.temperature


def test_settings_that_change_between_calls_are_followed(distribute):
    local, x = Tempered(), rows()[0]
    model, _ = distribute(local, stages=2)
    for change in (
        lambda each: None,
        lambda each: setattr(each, "temperature", each.temperature / 2),
        lambda each: setattr(each.get_submodule("1"), "negative_slope", 0.7),
        lambda each: each.register_module("1", nn.Tanh()),
    ):
        for each in (model, local):
            change(each)
        assert_close(model(x), local(x))


class Recurrent(nn.Module):
    """Its LSTM reads a batch's rows as time steps, and keeps a list of its own weights."""

    def __init__(self):
        super().__init__()
        self.lstm, self.last = nn.LSTM(6, 5), nn.Linear(5, 3)

    def forward(self, x):
        return self.last(self.lstm(x)[0])


def test_a_model_that_has_not_changed_is_neither_traced_again_nor_fetched(distribute, monkeypatch):
    local = Recurrent()
    model, twin = distribute(local, stages=2, micro_batches=2)
    ours = model.create_optimizer(torch.optim.SGD, lr=0.1)
    train(model, ours, [0])
    monkeypatch.delattr(traced, "trace")
    train(model, ours, [1, 2])
    assert not twin.actions("get")
    train(local, torch.optim.SGD(local.parameters(), lr=0.1), range(3))
    assert_same_weights(model, local)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model, "last", nn.Linear(32, 5)), "last.weight was replaced"),
        (lambda model: model.middle.append(nn.Linear(16, 16)), "middle.3.bias, which was added"),
        (lambda model: model.first.register_forward_hook(print), "first has a new hook"),
        (lambda model: model.first.bias.register_hook(torch.neg), "first.bias has a new hook"),
    ],
)
def test_changes_that_the_stages_cannot_follow_are_refused(distribute, change, message):
    model, twin = distribute(skip(), stages=2)
    change(model)
    with pytest.raises(InputError, match=message):
        model(rows()[0])
    assert twin.plan is None


def test_a_gradient_hook_is_refused_and_not_lost_in_the_copy(distribute):
    local = skip()
    local.first.bias.register_hook(torch.neg)
    with pytest.raises(InputError, match=r"first\.bias has a gradient hook"):
        distribute(local)


def test_it_computes_in_float32_under_the_callers_autocast(distribute):
    local, x = skip(), rows()[0]
    model, _ = distribute(local, stages=2)
    with torch.autocast("cpu"):
        found = model(x)
    assert_close(found, local(x))


def test_a_layer_can_still_be_copied(distribute):
    local = skip()
    model, _ = distribute(local, stages=2)
    assert_same_weights(copy.deepcopy(model.middle), local.middle)


def test_a_language_model_that_its_config_does_not_describe_is_traced_as_it_is(distribute):
    local, ids = language_model(num_hidden_layers=1, resid_pdrop=0.5), tokens()
    for layer in local.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    model, _ = distribute(local, stages=2)
    assert_close(model(ids).logits, local(ids).logits)


def test_a_language_model_refuses_changes_that_its_miners_would_ignore(distribute):
    model, _ = distribute(language_model(resid_pdrop=0.5), stages=2)
    model.transformer.h[0].eval()
    with pytest.raises(InputError, match=r"transformer\.h\.0\.attn is in another mode"):
        model(tokens())
    model.train().transformer.ln_f.eps = 0.1
    with pytest.raises(InputError, match=r"transformer\.ln_f was changed"):
        model(tokens())
    model, _ = distribute(language_model("llama"), stages=2)
    model.model.layers[0].eval()
    model.value_head = nn.Linear(50, 1)
    model(tokens())
    model.model.rotary_emb.inv_freq.mul_(2)
    with pytest.raises(InputError, match="inv_freq was changed"):
        model(tokens())
