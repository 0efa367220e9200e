"""Capture turns every write into pure calls, with PyTorch's values and gradients."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from market.base.errors import InputError
from tests.poster.lowering.comparing import Calling, compare_module


def through_slices(x):
    canvas = x.new_zeros(4, 8)
    early = canvas[1:]
    canvas[:, 0] = x[:, 1]
    canvas[:, 2::2] = x[:, :3]
    canvas[1][3:5].add_(x[0, :2])
    canvas[:, 7].copy_(x[0, 0])
    return [canvas, early * 2]


def through_every_view(x):
    y = x * 2
    first = y[:, :3]
    y.narrow(1, 3, 3).mul_(3)
    y.detach().chunk(2, 1)[1].add_(1)
    y.t()[1].add_(1)
    y.view(2, 12).unsqueeze(0).transpose(1, 2).add_(x.view(12, 2))
    y.diagonal(1).mul_(-2)
    y.flatten().masked_fill_(x.flatten() > 1, 0.5)
    y.unfold(1, 2, 3).sub_(x[:, :2, None])
    y.select(0, -1).pow_(2)
    wide = x[0] + 1
    wide.detach()[:2].expand(3, 2).fill_(4.0)
    return [y, first + 0, wide]


def only_where_memory_is_shared(x):
    y = x + 1
    y.t().reshape(-1).add_(1)
    y.t().contiguous().add_(2)
    y.double().add_(4)
    y.to(torch.float32, copy=True).add_(8)
    y[torch.tensor([0, 1])].add_(16)
    y.reshape(-1).mul_(2)
    y.contiguous().mul_(3)
    y.float().add_(32)
    y.type_as(x).add_(64)
    F.dropout(y, 0.5, training=False).mul_(5)
    torch.einsum("ij->ji", y)[0].zero_()
    return y


def unseen_by_autograd(x):
    y, z, w = x * 2, x * 3, x * 4
    row = y[0]
    with torch.no_grad():
        y.round_()
        z[1:].clamp_(-1, 1)
        same = w.float().contiguous()
    apart = w.detach()
    apart.add_(x)
    w[0] += 1
    return [y * x, row * x[1], z * x, same * x, apart * x]


def with_casts_and_rewrites(x):
    counts = (x > 0).to(torch.uint8)
    counts -= 3
    is_on = x > 0
    is_on &= x < 1
    y = x.abs() + 1
    y.add_(x.double()).addcmul_(x.detach(), x.detach(), value=2).abs_().sqrt_()
    z = torch.zeros(6, 4)
    z.t_().add_(x)
    z[is_on] = 7
    z[:, torch.tensor([0, 2])] += x[:, :2]
    return [counts, is_on, y, z]


def with_noise(x):
    y = F.dropout(x + 1, 0.3, inplace=True)
    y[0] += torch.empty(6).uniform_(-1, 1)
    return [y, torch.empty_like(x).bernoulli_(0.2) * x]


@pytest.mark.parametrize(
    "function",
    [
        through_slices,
        through_every_view,
        only_where_memory_is_shared,
        unseen_by_autograd,
        with_casts_and_rewrites,
        with_noise,
    ],
)
def test_writes_inside_a_module(function):
    torch.manual_seed(0)
    traced = compare_module(Calling(function), torch.randn(4, 6, requires_grad=True))
    assert not traced.written


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)
        self.register_buffer("level", torch.ones(3))
        self.register_buffer("untouched", torch.ones(6))

    def forward(self, x):
        x[:, 0] = 0
        before = self.level.sum()
        with torch.no_grad():
            self.layer.weight.clamp_(-0.2, 0.2)
            self.level[1:].lerp_(x[0, 1:3], 0.5)
        return [self.layer(x) * self.level[2] + before + self.untouched]


def test_written_columns_buffers_and_weights_have_their_final_values():
    traced = compare_module(Remembering(), torch.randn(4, 6))
    assert traced.written.keys() == {"x", "level", "layer.weight"}


@pytest.mark.parametrize("is_training", [True, False])
def test_norms_update_their_statistics_once_for_each_call(is_training):
    def twice(x, batch_norm, instance_norm):
        return [batch_norm(batch_norm(x).relu_() + x), instance_norm(x)]

    module = Calling(twice, nn.BatchNorm1d(3), nn.InstanceNorm1d(3, track_running_stats=True))
    traced = compare_module(module.train(is_training), torch.randn(4, 3, 5, requires_grad=True))
    assert len(traced.written) == (5 if is_training else 0)


def test_a_write_through_overlapping_windows_is_refused():
    with pytest.raises(InputError, match="writes through a view whose elements overlap"):
        compare_module(Calling(lambda x: (y := x + 1, y.unfold(0, 3, 1).mul_(2))[0]), torch.ones(5))
