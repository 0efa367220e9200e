"""The eager module draws what the program drew, and the program's draws are well spread."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from node.poster.models.lowering.draws import same_draws
from tests.poster.lowering.comparing import Calling, compare_module, one_call, run_lowered
from tests.poster.lowering.operator_cases import Numbers

MANY = Numbers((40_000,), 0.29, 0.31, has_gradient=False)
HALVES = np.array([0.25, 0.75], np.float32)


def test_dropout_inside_layers():
    def forward(x, attention, lstm, conv):
        hidden = attention(x, x, x)[0] + attention(x, x, x, need_weights=False)[0]
        images = conv(lstm(hidden)[0][:, None])
        return F.feature_alpha_dropout(F.dropout2d(F.dropout(images)), 0.2, training=True)

    torch.manual_seed(0)
    attention = nn.MultiheadAttention(6, 2, dropout=0.3, batch_first=True)
    lstm = nn.LSTM(6, 5, 2, dropout=0.3, batch_first=True)
    compare_module(Calling(forward, attention, lstm, nn.Conv2d(1, 3, 2)), torch.randn(3, 4, 6))


def test_a_checkpointed_block_draws_the_same_again():
    x = torch.ones(2, requires_grad=True)
    with same_draws([HALVES, HALVES[::-1].copy()]):
        y = checkpoint(F.dropout, x, use_reentrant=False)
        y.sum().backward()
        assert F.dropout(x).tolist() == [2, 0]
    assert y.tolist() == x.grad.tolist() == [0, 2]


def test_inference_mode_draws_the_same():
    with torch.inference_mode(), same_draws([HALVES]):
        assert F.dropout(torch.ones(2)).tolist() == [0, 2]


def test_a_module_that_draws_otherwise_gets_other_numbers():
    with same_draws([HALVES]):
        assert len(torch.rand(3).unique()) == 3
        assert torch.rand(2).tolist() != torch.rand(2).tolist()
    with same_draws([HALVES]):
        torch.manual_seed(5)
        assert torch.rand(2).tolist() != HALVES.tolist()


@pytest.mark.parametrize(
    ("name", "arguments", "mean", "spread"),
    [
        ("uniform_.default", (MANY, 2, 5), 3.5, 0.75**0.5),
        ("normal_.default", (MANY, 2, 5), 2, 5),
        ("exponential_.default", (MANY, 4), 0.25, 0.25),
        ("bernoulli.default", (MANY,), 0.3, 0.21**0.5),
        ("bernoulli_.float", (MANY, 0.3), 0.3, 0.21**0.5),
        ("randint.low", (-2, 3, MANY.shape), 0, 2**0.5),
        ("randint.default", (2**62, MANY.shape), 2**61, 2**62 / 12**0.5),
    ],
)
def test_draws_have_their_distribution(name, arguments, mean, spread):
    drawn = run_lowered(*one_call(name, arguments)[:2])[0]["result"][0].double()
    assert drawn.mean() == pytest.approx(mean, abs=0.02 * spread)
    assert drawn.std() == pytest.approx(spread, rel=0.03)


def test_a_permutation_follows_the_seed():
    graph, tensors, _ = one_call("randperm.default", (50,))
    first, again, other = (
        run_lowered(graph, tensors, s)[0]["result"][0].tolist() for s in (1, 1, 2)
    )
    assert first == again != other
    assert sorted(first) == list(range(50))
