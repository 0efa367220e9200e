"""What is rewritten computes as the operator that it replaces, and effort follows the gradients."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from market.base.errors import InputError
from market.compute.program.effort import step_effort
from market.compute.program.graph import Graph
from market.compute.program.stand_ins import stand_in
from tests.poster.models.test_architectures import TABLE, Forward, examples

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
        F.embedding_bag(LABELS, x, offsets, mode="max", padding_idx=3),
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
    "random": lambda x: [
        torch.distributions.Normal(x, x.exp(), validate_args=False).rsample(),
        F.gumbel_softmax(x, hard=True),
    ],
}


def joined(function):
    def forward(x, first, last):
        return last(torch.cat([part.flatten() for part in function(first(x))])) * x[:, :5]

    return Forward(forward, nn.Linear(6, 6), nn.LazyLinear(5))


@pytest.mark.slow
def test_rewritten_operators_give_the_same_loss_and_gradient(module_job):
    """Preparing a job refuses a graph whose step differs from the module's."""
    torch.manual_seed(0)
    module = joined(lambda x: [part for family in FAMILIES.values() for part in family(x)])
    job = module_job(module, *examples(TABLE))
    operators = {node.operator for node in Graph.decode(job.blobs[job.training.graph]).nodes}
    assert {"scatter_reduce.two", "index_put.default", "sqrt.default"} <= operators


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (torch.arctan, "aten.arctan.default"),
        (lambda x: x[x > 0].sum(), "aten.index.Tensor with a shape that depends on values"),
    ],
)
def test_what_cannot_be_rewritten_is_refused_by_its_own_name(module_job, function, named):
    with pytest.raises(InputError, match=f"do not run: .*{named}"):
        module_job(joined(lambda x: [function(x)]), *examples(TABLE))


def test_effort_counts_only_the_gradients_that_are_needed(module_job):
    def through_a_view(x, first, second):
        hidden = torch.zeros_like(x)
        hidden[:, :] = first(x)
        return second(hidden)

    x = torch.zeros(10, 512).numpy()
    module = Forward(through_a_view, nn.Linear(512, 512), nn.Linear(512, 512))
    job = module_job(module, x, x, "mse", batch_size=512)
    graph = Graph.decode(job.blobs[job.training.graph])

    def products(*names):
        return step_effort(graph, {f"model.layers.{name}" for name in names}) // (2 * 512**3)

    assert products("1.bias") == 2
    assert products("0.bias") == products("1.weight") == 3
    assert products("0.weight") == 4
    assert products("0.weight", "1.weight", "1.bias") == 5


def test_a_weight_that_passes_through_no_grad_unchanged_is_still_priced(module_job):
    def forward(x, layer):
        with torch.no_grad():
            layer.weight.mul_(1)
        return layer(x)

    x = torch.zeros(10, 512).numpy()
    job = module_job(Forward(forward, nn.Linear(512, 512, bias=False)), x, x, "mse", batch_size=512)
    assert job.prepared.effort // (2 * 512**3) == 2


def test_integers_cannot_pass_for_a_mask():
    index_put, _ = stand_in("index_put", print, {})
    target, one = torch.zeros(1, 9), torch.ones(())
    assert index_put(target, [target == 0], one).sum() == 9
    with pytest.raises(TypeError, match="shape of a mask"):
        index_put(target, [target.long()], one)
