"""What a trace would freeze or drop is refused before the escrow, with the line at fault."""

import itertools
import logging
import random
import re
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from market.base.errors import InputError
from tests.compute.training.plain import job_of

X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
ROWS = list(zip(X, X[:, :3].argmax(1), strict=True))
SOURCE = Path(__file__).read_text().splitlines()
CALLS = 0


class Model(nn.Linear):
    """This module passes its output through `after(self, output)`."""

    def __init__(self, after, **attributes):
        super().__init__(4, 3)
        self.after = after
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.after(self, super().forward(x))


def refusal(module, loss=None):
    with pytest.raises(InputError) as caught:
        job_of(module, ROWS, loss)
    return str(caught.value)


def assert_blames(message, text):
    named = re.findall(r"test_untraceable\.py, line (\d+)", message)
    assert named, message
    assert text in SOURCE[int(named[0]) - 1], message


def switch(self, output):
    self.calls += 1
    return output * 2 if self.calls > self.limit else output


def every_thousandth(self, output):
    self.state["inner"].calls += 1
    return output * 2 if self.state["inner"].calls % 1000 == 0 else output


def annealed(self, output):
    self.temperature *= 0.9999999
    return output / self.temperature


def passed_on(self, output):
    output = output * (1 + self.level)
    self.calls += 1
    self.level = self.calls // 5000
    return output


def by_global(self, output):
    global CALLS
    CALLS += 1
    return output * 2 if CALLS > 10_000 else output


def by_class(self, output):
    Model.total = getattr(Model, "total", 0) + 1
    return output * 2 if Model.total > 10_000 else output


def by_closure():
    calls = 0

    def after(self, output):
        nonlocal calls
        calls += 1
        return output * min(calls // 10_000 + 1, 2)

    return after


def by_history(self, output):
    self.history.append(None)
    return output * 2 if len(self.history) > 10_000 else output


def by_plain_tensor(self, output):
    self.seen.add_(1)
    return torch.where(self.seen > 10_000, output * 2, output)


def by_iterator(self, output):
    return output * 2 if next(self.numbers) > 10_000 else output


def by_own_generator(self, output):
    return output * 2 if self.generator.random() < 1e-6 else output


@pytest.mark.parametrize(
    ("after", "attributes", "blamed"),
    [
        (switch, {"calls": 0, "limit": 10}, "self.calls > self.limit"),
        (switch, {"calls": 0, "limit": 10_000}, "self.calls > self.limit"),
        (every_thousandth, {"state": {"inner": SimpleNamespace(calls=0)}}, "% 1000"),
        (annealed, {"temperature": 1.0}, "output / self.temperature"),
        (passed_on, {"calls": 0, "level": 0}, "1 + self.level"),
        (by_global, {}, "CALLS > 10_000"),
        (by_class, {}, "Model.total > 10_000"),
        (by_closure(), {}, "min(calls"),
        (by_history, {"history": []}, "len(self.history)"),
        (by_plain_tensor, {"seen": torch.zeros(())}, "self.seen > 10_000"),
        (by_iterator, {"numbers": itertools.count()}, "next(self.numbers)"),
        (by_own_generator, {"generator": np.random.default_rng(0)}, "self.generator.random()"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_python_value_that_changes_between_calls_is_refused(after, attributes, blamed):
    message = refusal(Model(after, **attributes))
    assert "changes from call to call" in message
    assert_blames(message, blamed)


class WarmingLoss:
    def __init__(self):
        self.steps = 0

    def __call__(self, output, y):
        self.steps += 1
        smoothing = 0.1 if self.steps > 500 else 0
        return F.cross_entropy(output, y, label_smoothing=smoothing)


def test_a_loss_that_counts_its_calls_is_refused_and_stays_usable():
    loss = WarmingLoss()
    assert_blames(refusal(nn.Linear(4, 3), loss), "self.steps > 500")
    assert isinstance(loss.steps, int)


@pytest.mark.parametrize(
    ("after", "source", "blamed"),
    [
        (lambda _, y: y * 2 if random.random() < 1e-6 else y, "Python's random", "random.random"),
        (lambda _, y: y * 2 if random.randrange(10**6) < 1 else y, "Python's random", "randrange"),
        (lambda _, y: y * 2 if np.random.rand() < 1e-6 else y, "NumPy's random", "np.random.rand"),
        (
            lambda _, y: y * 2 if np.random.default_rng().random() < 1e-9 else y,
            "random numbers",
            "default_rng()",
        ),
        (lambda _, y: y * 2 if time.time() < 0 else y, "the clock", "time.time()"),
    ],
    ids=["random", "randrange", "numpy", "fresh generator", "clock"],
)
def test_a_value_from_outside_torch_is_refused_however_rarely_it_matters(after, source, blamed):
    message = refusal(Model(after))
    assert source in message
    assert_blames(message, blamed)


def clipped(gradient):
    return gradient.clamp(-50, 50)


def clipped_in_forward(self, output):
    if output.requires_grad:
        output.register_hook(clipped)
    return output


def test_a_hook_that_only_clips_large_gradients_is_refused():
    assert_blames(refusal(Model(clipped_in_forward)), "def clipped(")


def test_a_hook_on_a_parameter_is_not_lost_with_the_copy():
    module = nn.Linear(4, 3)
    module.bias.register_hook(lambda gradient: gradient * 0.5)
    message = refusal(module)
    assert "the gradient of 'bias' differs" in message
    assert_blames(message, "gradient * 0.5")


def test_a_hook_behind_a_layer_that_starts_at_zero_is_refused():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    nn.init.zeros_(module[1].weight)
    module[1].register_full_backward_hook(lambda _, inputs, outputs: (-inputs[0],))
    assert "does not train like the module" in refusal(module)


def test_a_loss_that_reads_the_callers_module_is_refused():
    module = nn.Linear(4, 3)

    def penalised(output, y):
        return F.cross_entropy(output, y) + module.weight.square().sum()

    assert_blames(refusal(module, penalised), "module.weight.square()")
    assert module.weight.grad is None


def test_weights_that_are_tied_only_by_their_memory_are_refused():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3))
    module[1].weight = nn.Parameter(module[0].weight.T)
    assert "'1.weight' is another tensor than '0.weight'" in refusal(module)


def set_up_once(self, output):
    if self.training and not self.is_ready:
        self.is_ready = True
        with torch.no_grad():
            self.bias.copy_(-output.mean(0))
    return output.clone()


def test_a_module_that_sets_itself_up_is_accepted_once_it_has():
    module = Model(set_up_once, is_ready=False)
    assert "call it once first" in refusal(module)
    module(X)
    job_of(module, ROWS)


def reassigned(self, output):
    self.mean = 0.9 * self.mean + 0.1 * output.detach().mean(0)
    return output - self.mean


def test_a_buffer_that_is_given_a_new_tensor_is_refused():
    module = Model(reassigned)
    module.register_buffer("mean", torch.zeros(3))
    assert "'mean' differs. Change a weight or buffer only in place" in refusal(module)


def test_a_torch_generator_is_refused():
    module = Model(lambda self, y: y + torch.rand(3, generator=self.own), own=torch.Generator())
    assert "with no generator" in refusal(module)


def reseeded(self, output):
    torch.manual_seed(0)
    return F.dropout(output)


def test_a_module_that_seeds_torch_is_refused():
    assert "Do not seed torch" in refusal(Model(reseeded))


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_a_model_of_another_precision_is_told_so_and_the_fix_works(dtype):
    module = nn.Linear(4, 3).to(getattr(torch, dtype))
    message = refusal(module)
    assert f"'weight' is {dtype}" in message
    assert "module.float()" in message
    job_of(module.float(), ROWS)


def test_a_frozen_float64_layer_is_named_when_the_model_fails():
    module = nn.Sequential(nn.Linear(4, 4).double().requires_grad_(False), nn.Linear(4, 3))
    assert "'0.weight' is float64. Convert the model with module.float()" in refusal(module)


def test_a_batch_that_does_not_fit_in_memory_is_told_so():
    message = refusal(Model(lambda _, output: output + torch.zeros(2**55).sum()))
    assert "too little memory" in message
    assert "batch_size" in message


def reporting(self, output):
    self.calls += 1
    if self.training and self.calls % 1000 == 0:
        print(f"{self.calls} calls")
    if not self.calls % 500:
        logging.getLogger(__name__).info("%d calls", self.calls)
    return output


def reporting_and_switching(self, output):
    self.calls += 1
    if self.calls > 1000:
        print("warmed up")
        output = output * 2
    return output


def test_a_counter_may_decide_when_to_print_but_nothing_beside_that():
    job_of(Model(reporting, calls=0), ROWS)
    assert_blames(refusal(Model(reporting_and_switching, calls=0)), "self.calls > 1000")


def made_from_a_kept_tensor(after):
    module = Model(after, first=torch.eye(3))
    module.mix = nn.Parameter(module.first)
    return module


def test_the_tensor_that_a_parameter_was_made_from_may_be_kept_but_not_read():
    job_of(made_from_a_kept_tensor(lambda self, y: y @ self.mix), ROWS)
    message = refusal(made_from_a_kept_tensor(lambda self, y: y @ self.mix @ self.first.T))
    assert "reads 'mix'" in message
    assert_blames(message, "self.first.T")
