"""What is rewritten computes as the operator that it replaces."""

import pytest
import torch
from torch.nn import functional as F

from market.base.errors import InputError
from node.poster.models.capture import trace
from tests.poster.lowering.comparing import Calling, compare_module

LABELS = torch.tensor([1, 0, 3, 3, 2, 5])


def assignments(x):
    canvas = x.new_empty(x.shape).fill_(0.5)
    canvas[:, 1:] = x[:, :-1]
    canvas[LABELS[:3]] = x[:3]
    canvas[x > 0.5] = 0
    return canvas.clamp_(0.1, 1.5).sqrt_().clone().unsqueeze_(0).squeeze_(0)


def without_autocast(x):
    with torch.autocast("cpu", enabled=False):
        torch._assert_async(x.isfinite().all())
        return x.diff()


def bags(x):
    offsets = torch.tensor([0, 2, 2, 6])
    return [
        F.embedding_bag(LABELS.view(2, 3), x),
        F.embedding_bag(LABELS, x, offsets, mode="max", padding_idx=-5),
        F.embedding_bag(LABELS, x, offsets, mode="mean", include_last_offset=True, padding_idx=5),
        F.embedding_bag(LABELS, x, offsets, mode="sum", per_sample_weights=x[0]),
    ]


def losses(x):
    signs = (torch.arange(8) % 2 * 2 - 1).float()
    return [
        F.triplet_margin_loss(x, x.flip(0), x.flip(1)),
        F.cosine_embedding_loss(x, x.flip(0), signs),
        F.margin_ranking_loss(x[:, 0], x[:, 1], signs),
        F.poisson_nll_loss(x.exp(), x.detach().abs(), log_input=False),
        F.hinge_embedding_loss(x[:, 0], signs),
    ]


FAMILIES = {
    "writes": lambda x: [assignments(x), without_autocast(x), x * F.one_hot(LABELS, 6).sum(0)],
    "distances": lambda x: [F.cosine_similarity(x, x.flip(0)), torch.cdist(x, x[:3] + 1)],
    "layers": lambda x: [F.bilinear(x[:, :2], x, x.view(4, 2, 6), x[0, :4]), *bags(x)],
    "losses": losses,
    "powers": lambda x: [(10.0 ** torch.arange(6)).long(), x.abs().pow_(1.5)],
    "random": lambda x: [
        torch.distributions.Normal(x, x.exp(), validate_args=False).rsample(),
        F.gumbel_softmax(x, hard=True),
    ],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_rewritten_operators_give_the_same_results_and_gradient(family):
    torch.manual_seed(0)
    compare_module(Calling(FAMILIES[family]), torch.randn(8, 6, requires_grad=True))


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (torch.arctan, "aten.arctan.default"),
        (lambda x: x[x > 0].sum(), "aten.index.Tensor with a shape that depends on values"),
    ],
)
def test_what_cannot_be_rewritten_is_refused_by_its_own_name(function, named):
    with pytest.raises(InputError, match=f"do not run: .*{named}"):
        trace(Calling(function), {"x": torch.ones(3)})
