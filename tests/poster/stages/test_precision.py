"""Traced models with the products that they get by default. The other tests widen them all."""

import pytest
import torch
from torch import nn

from market.base.errors import InputError
from tests.compute.stages.models import distance, gradients, rows, skip
from tests.poster.stages.test_traced import Reversed, layers, train

pytestmark = pytest.mark.slow


def test_narrow_products_train_nearly_as_float32_does(distribute):
    local, first = skip(), skip().state_dict()
    model, _ = distribute(local, stages=2, micro_batches=2)
    train(local, torch.optim.AdamW(local.parameters(), lr=0.01), range(20))
    train(model, model.create_optimizer(torch.optim.AdamW, lr=0.01), range(20))
    moved = distance(first, local.state_dict())
    assert 1e-5 < distance(model(rows()[0]), local(rows()[0])) < 1e-3
    assert distance(gradients(model), gradients(local)) < 1e-3
    assert distance(model.state_dict(), local.state_dict()) < moved / 1000


def test_a_rows_bits_do_not_depend_on_its_batch(distribute):
    model, _ = distribute(skip(), stages=2, training=False)
    assert torch.equal(model(rows()[0])[:3], model(rows()[0][:3]))


def test_features_of_unlike_sizes_get_wide_products(distribute):
    scales = torch.tensor([1e3, 1e-2, 1, 1, 1, 1])
    local, x = nn.Linear(6, 3), rows()[0] * scales
    local.weight.data /= scales
    model, _ = distribute(local, stages=1)
    assert distance(model(x), local(x)) < 1e-3


def test_rounding_hides_no_custom_backward_pass(distribute):
    def slightly(x, first, second):
        hidden = first(x)
        return second(0.99 * hidden + 0.01 * Reversed.apply(hidden))

    model, _ = distribute(layers(slightly), stages=1)
    with pytest.raises(InputError, match="does not compute like the module"):
        model(rows()[0])
