"""A loss that averages over scored labels gives each the same weight, however a step is cut."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from market.base.errors import InputError
from tests.compute.training.plain import Backwards, assert_trains_plainly, job_of, trained_state

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(61, 5, 4, generator=GENERATOR)
Y = X[..., :3].argmax(-1)
LENGTHS = torch.randint(6, (61, 1), generator=GENERATOR)
RAGGED = list(zip(X, Y.masked_fill(torch.arange(5) >= LENGTHS, -100), strict=True))
FULL = list(zip(X, Y, strict=True))
WEIGHTS = torch.tensor([1.0, 3, 9])


class Shares(nn.Module):
    """This model can learn only how common each of two classes is."""

    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return self.logits + 0 * x[..., None]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch_size", "accumulate", "shards"), [(16, 1, 1), (1, 16, 1), (1, 1, 16), (1, 4, 4)]
)
def test_a_rare_class_gets_its_share_of_the_labels(batch_size, accumulate, shards):
    common, rare = torch.tensor([0] * 19), torch.tensor([1] + [-100] * 18)
    items = [(torch.zeros(19), labels) for labels in (common, rare)] * 200
    sizes = {"batch_size": batch_size, "accumulate": accumulate, "shards": shards}
    settings = {"optimizer": "adamw", "clip": 1, "lr": 0.1, "steps": 100}
    job = job_of(Shares(), items, held_out=items, **sizes, **settings)
    assert trained_state(job)["logits"].softmax(0)[1] == pytest.approx(0.05, abs=0.015)


def entropy(output, y, **options):
    return F.cross_entropy(output.flatten(0, 1), y.flatten(), **options)


def hand_written(output, y):
    mask = (y >= 0).float()
    losses = entropy(output, y.clamp(min=0), reduction="none").view_as(y)
    return (losses * mask).sum() / mask.sum().clamp(min=1)


def summed(output, y):
    return entropy(output, y, reduction="sum") / (y != -100).sum()


def shifted_in_place(output, y):
    labels = torch.full_like(y, -100)
    labels[:, :-1] = y[:, 1:]
    return entropy(output, labels)


def three_terms(output, y):
    loss = 0.5 * entropy(output, y) + output.square().mean()
    loss += F.nll_loss(output[:, 0].log_softmax(1), y[:, 0], WEIGHTS) / 3
    return loss


CASES = {
    "ignored": (RAGGED, entropy),
    "class weights": (FULL, lambda output, y: entropy(output, y, weight=WEIGHTS)),
    "both, smoothed": (RAGGED, lambda o, y: entropy(o, y, weight=WEIGHTS, label_smoothing=0.1)),
    "another ignored label": (FULL, lambda output, y: entropy(output, y, ignore_index=1)),
    "hand-written": (RAGGED, hand_written),
    "summed": (RAGGED, summed),
    "shifted in place": (RAGGED, shifted_in_place),
    "three terms": (RAGGED, three_terms),
}


@pytest.mark.parametrize("name", CASES)
def test_accumulated_batches_train_and_score_as_one_batch(name):
    (items, loss), module = CASES[name], nn.Linear(4, 3)
    sizes = {"batch_size": 1, "accumulate": 8, "steps": 15, "held_out": items}
    job = job_of(module, items, loss, **sizes)
    whole = loss(module(X), torch.stack([y for _, y in items]))
    assert job.score(job.first)["loss"] == pytest.approx(whole.item(), rel=1e-5)
    assert_trains_plainly(module, items, loss, **sizes)


def test_a_rigs_ranks_weigh_their_parts_as_one_process_does():
    job = job_of(nn.Linear(4, 3), RAGGED, entropy, accumulate=4, shards=2)
    task = job.training.task(0, 0, job.first)
    assert job.finish(task) == job.trainer.run(task, None, Backwards())
    assert job.trainer.split(task).parts == 4


@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_row_with_no_scored_label_does_not_end_the_job(accumulate):
    items = [*FULL[1:], (X[0], torch.full((5,), -100))]
    settings = {"batch_size": 1, "accumulate": accumulate, "steps": 70, "held_out": FULL}
    assert_trains_plainly(nn.Linear(4, 3), items, entropy, **settings)


def test_data_that_is_mostly_unlabelled_is_accepted_and_data_with_no_label_is_not():
    unlabelled = [(x, torch.full((5,), -100)) for x in X]
    job = job_of(nn.Linear(4, 3), [*unlabelled, FULL[0]], held_out=FULL, batch_size=1, steps=70)
    assert job.score(job.train())["loss"] != job.score(job.first)["loss"]
    with pytest.raises(InputError, match="some labels are scored"):
        job_of(nn.Linear(4, 3), unlabelled, entropy)


def test_accuracy_skips_the_label_that_the_loss_skips():
    module = nn.Linear(4, 3)
    job = job_of(module, FULL, CASES["another ignored label"][1], held_out=FULL)
    expected = (module(X).argmax(-1) == Y)[Y != 1].float().mean()
    assert job.score(job.first)["accuracy"] == pytest.approx(expected.item())


def focal(output, y):
    loss = entropy(output, y)
    return (1 - (-loss).exp()) ** 2 * loss


def self_taught(output, y):
    sure = output.softmax(-1).amax(-1) > 0.4
    return entropy(output, torch.where(sure | (y == 0), y, -100))


@pytest.mark.parametrize(
    ("items", "loss"),
    [(FULL, entropy), (RAGGED, focal), (FULL, self_taught)],
    ids=["all scored", "not a plain term", "chosen by the model"],
)
def test_a_mean_that_cannot_or_need_not_be_counted_stays_as_it_is(items, loss):
    assert job_of(nn.Linear(4, 3), items, loss).training.means is None
